"""The outcomes of checks, kept on disk for each GPU model and set of library versions."""

import hashlib
import json
import os
import platform
import shutil
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch
from platformdirs import user_cache_path
from pydantic import TypeAdapter

from fg_dist.autotune.checks import Check, Outcome
from fg_dist.utils.storage import write_text
from fg_dist.utils.version import get_code_version

DIRECTORY_VARIABLE = "FG_DIST_AUTOTUNE_CACHE"
FAULT_EXPIRY_SECONDS = 3600
"""A fault may be transient, as when another job held the GPU's memory, so it is checked again."""

DRIVER_FILE = Path("/proc/driver/nvidia/version")


def get_cache_path(check: Check, batch_size: int, device: torch.device) -> Path:
    key = (
        type(check).__name__,
        check.get_cache_key(),
        batch_size,
        torch.cuda.get_device_name(device),
        DRIVER_FILE.read_text() if DRIVER_FILE.exists() else None,
        get_code_version(),
        platform.python_version(),
        torch.__version__,
        [_get_version(name) for name in ("triton", "torchcodec", "timm", "accelerate")],
        # Triton needs a C compiler, which a job may lack on a node where another job had it.
        shutil.which(os.environ.get("CC", "gcc")),
        os.environ.get("TRITON_INTERPRET"),
    )
    directory = Path(os.environ.get(DIRECTORY_VARIABLE) or user_cache_path("fg-dist") / "autotune")
    return directory / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}.json"


def read_outcomes(path: Path) -> dict[str, Outcome]:
    """Return the cached outcomes, or none if the file is missing, corrupt or expired."""
    with suppress(OSError, ValueError):
        outcomes = TypeAdapter(dict[str, Outcome]).validate_json(path.read_bytes())
        is_expired = time.time() - path.stat().st_mtime > FAULT_EXPIRY_SECONDS
        if not (is_expired and any(outcome.fault for outcome in outcomes.values())):
            return outcomes
    return {}


def write_outcomes(path: Path, outcomes: dict[str, Outcome]) -> None:
    with suppress(OSError):  # The home directory may be read-only, or another rank may be writing the file.
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(outcomes))


def _get_version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None
