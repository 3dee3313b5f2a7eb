"""The files that `fg-dist segment` writes."""
