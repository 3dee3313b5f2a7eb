"""Reading third-party weight files. Only tensors and primitives are loaded, so no file can run code."""

import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from fg_dist.utils.errors import InputError

_MODEL_KEYS = ("teacher", "state_dict_ema", "model_ema", "state_dict", "model")
"""The keys under which a training checkpoint may store its model, in order of preference."""
_FILE_PATTERNS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model*.bin")
"""The single-file or sharded weights in a model's directory, in order of preference."""


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read the tensors of a safetensors or PyTorch file, or the model's from a training checkpoint."""
    # Checkpoints also store an argparse `Namespace`, and a learning rate as a NumPy scalar, whose type has
    # different names in NumPy 1 and 2.
    scalar = np.float64().__reduce__()[0]
    required: list[Any] = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, np.dtypes.Float64DType]
    # On exit, `safe_globals` also removes the types that the calling program has allowed.
    allowed = torch.serialization.get_safe_globals()
    missing = [x for x in (*required, Namespace) if x not in allowed]
    with path.open("rb") as file, torch.serialization.safe_globals(missing):
        try:
            is_safetensors = path.suffix == ".safetensors"
            content = load_file(path) if is_safetensors else torch.load(file, "cpu", weights_only=True)
        except Exception as error:  # Each kind of corruption raises a different exception type.
            problem = "is corrupt, or contains objects other than tensors and numbers"
            raise InputError(f"{path} {problem}") from error
    if isinstance(content, dict):
        content = next((content[x] for x in _MODEL_KEYS if isinstance(content.get(x), dict)), content)
    if not isinstance(content, dict) or not all(isinstance(x, Tensor) for x in content.values()):
        raise InputError(f"{path} contains no model weights")
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): x for name, x in content.items()}


def read_vit_weights(path: Path) -> dict[str, Tensor]:
    """Read a ViT's weights from a file, or from a directory that `save_pretrained` wrote.

    DINO and DINOv2 checkpoints store them under `backbone.`, and their heads are dropped.
    """
    files = _find_weight_files(path) if path.is_dir() else [path]
    tensors = {name: x for file in files for name, x in read_weights(file).items()}
    names = [name for name in tensors if name.startswith("backbone.")]
    return {name.removeprefix("backbone."): tensors[name] for name in names} or tensors


def _find_weight_files(directory: Path) -> list[Path]:
    for pattern in _FILE_PATTERNS:
        if files := sorted(directory.glob(pattern)):
            return files
    raise InputError(f"backbone.weights: {directory} has none of {', '.join(_FILE_PATTERNS)}")
