"""Self-training of the `instances` host: pseudo-masks from a teacher, pasted into scenes."""
