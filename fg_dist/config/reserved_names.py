"""Names that a plug-in cannot use, since its config section is in the same namespace.

Registration cannot import the trainers' configs from this layer, so a test compares this list with them.
"""

RESERVED_NAMES = frozenset({
    "allow_collapsed_indicator", "backbone", "batch_size", "cache_gib", "checkpoint_every",
    "cluster_teacher", "compile", "data", "decode", "epochs", "eval_every", "eval_images", "extra_loss",
    "fusion", "head", "host", "image_size", "indicator", "init_from", "keep_checkpoints", "kernel",
    "least_steps", "log_every", "log_with", "loss", "masks", "micro_batch_size", "mode", "num_slots",
    "optimizer", "out", "paste", "precision", "preset", "regions", "scenes_per_image", "seed", "steps",
    "teacher", "teacher_margin", "teacher_size", "threads", "token_cache", "token_folder", "view", "views",
    "vit_indicator", "warm_start", "workers",
})  # fmt: skip
"""The trainers' top-level config fields, and the stage names that prefix them in a sweep file."""
