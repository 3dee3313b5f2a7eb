"""`tuning.json`: the resolved values of a run's `auto` fields, which a resumed run reuses."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from fg_dist.utils.distributed import run_on_main_rank
from fg_dist.utils.storage import read_json, write_text

TUNING_FILE = "tuning.json"


@dataclass
class AutotuneState:
    device: str
    """The name of rank 0's GPU, or `cpu`."""
    kernels: dict[str, str] = field(default_factory=dict)
    """The kernel that `--kernel auto` selected for each slot attention signature."""
    paths: dict[str, str] = field(default_factory=dict)
    """The choices of `--decode auto` under `decode`, and of `--compile auto` under `graphs`."""
    compiled: bool | None = None
    """Whether torch.compile succeeded, or None if it was not attempted."""

    @classmethod
    def read(cls, run_directory: Path, device: torch.device) -> "AutotuneState":
        """Read the run's saved choices, unless they were made on another device type. All ranks call this."""

        def read_file() -> "AutotuneState":
            name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
            path = run_directory / TUNING_FILE
            saved = read_json(path, dict[str, Any]) if path.exists() else {}
            if saved.get("device") != name:
                return cls(name)
            return cls(name, saved.get("kernels", {}), saved.get("paths", {}), saved.get("compiled"))

        return run_on_main_rank(read_file)

    def write(self, run_directory: Path) -> None:
        """Save the choices, if the run made any. All ranks call this."""
        if self.kernels or self.paths or self.compiled is not None:
            text = json.dumps(asdict(self), indent=2)
            run_on_main_rank(lambda: write_text(run_directory / TUNING_FILE, text))
