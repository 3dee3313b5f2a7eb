"""`make pretrained`: writing the mean of finished runs as the packaged model."""

import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from fg_dist import pretrained
from fg_dist.models.serialization import FORMAT_VERSION, MODEL_FILE_NAME, get_model_info, load_model
from fg_dist.utils.storage import save_tensors


def package_runs(runs: Sequence[Path], directory: Path) -> None:
    """Save the mean weights of `runs`, each of which continues the previous one.

    The weights are fp16, and omit the ViT, which `load_model` downloads.
    """
    models = [load_model(run) for run in runs]
    states = [model.state_dict() for model in models]
    names = [name for name in states[0] if not name.startswith("backbone.")]
    tensors = {name: torch.stack([state[name] for state in states]).mean(dim=0).half() for name in names}
    save_tensors(directory / MODEL_FILE_NAME, tensors, get_model_info(models[-1]), version=FORMAT_VERSION)
    (directory / "trained_on.json").write_bytes((runs[-1] / "trained_on.json").read_bytes())


if __name__ == "__main__":
    package_runs([Path(x) for x in sys.argv[1:]], pretrained.DIRECTORY)
