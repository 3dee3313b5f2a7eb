"""Config dataclasses, resolved from presets, files and flags. Nothing here imports torch."""
