"""The run directory: locking, resume checks, metadata and model loading."""
