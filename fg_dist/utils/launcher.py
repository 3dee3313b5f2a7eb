"""The environment variables that a launcher sets. This module does not import torch."""

import os

_LAUNCHER_VARIABLE_PREFIXES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHELASTIC_", "ACCELERATE_")


def has_launcher() -> bool:
    """Return whether Accelerate or torchrun started this process."""
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def get_launched_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main_process() -> bool:
    """Return whether this is rank 0, even before the process group is initialized."""
    return os.environ.get("RANK", "0") == "0"


def get_environment_without_launcher() -> dict[str, str]:
    """Return the environment for a subprocess that must not join this job's process group."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_LAUNCHER_VARIABLE_PREFIXES) or name == "ACCELERATE_USE_CPU"
    }
