"""`model.safetensors`: a trained model with all its weights. Loading it runs no code and is offline."""

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fg_dist import pretrained
from fg_dist.config.registry import UnknownPluginError
from fg_dist.layers.backbone import Backbone
from fg_dist.layers.config import BackboneConfig
from fg_dist.models import zero_shot
from fg_dist.models.base import Model
from fg_dist.models.fused import FusedModel
from fg_dist.models.indicator import Indicator
from fg_dist.utils import storage
from fg_dist.utils.errors import InputError, format_one_line
from fg_dist.utils.seeding import PrivateGenerator

FORMAT_VERSION = 1
MODEL_FILE_NAME = "model.safetensors"

_MAX_VIT_TENSORS = 200
"""The allowance for the tensors that the packaged model's file omits."""
_MODEL_CLASSES: dict[str, type[Model]] = {Indicator.stage: Indicator, FusedModel.stage: FusedModel}


def get_model_info(model: Model) -> dict[str, Any]:
    """Return the metadata that `build_model` needs in addition to the tensors."""
    return {"stage": model.stage, "description": model.get_description()}


def save_model(model: Model, run_directory: Path, *, collapse_reasons: Sequence[str] = ()) -> None:
    """Save `model` with its `collapse_reasons`, since the file may be published without its run."""
    info = get_model_info(model) | {"collapse_reasons": list(collapse_reasons)}
    storage.save_tensors(run_directory / MODEL_FILE_NAME, model.state_dict(), info, version=FORMAT_VERSION)


def require_empty_directory(output_directory: Path) -> None:
    """Raise `InputError` unless `output_directory` is absent or empty."""
    if not output_directory.is_dir() or any(output_directory.iterdir()):
        storage.require_absent(output_directory)


def save_new_model(model: Model, output_directory: Path, *, collapse_reasons: Sequence[str] = ()) -> None:
    """Save `model`, creating `output_directory` if needed. Never overwrite a file."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with storage.write_atomically(output_directory / MODEL_FILE_NAME, overwrite=False) as temporary_path:
        save_model(model, temporary_path.parent, collapse_reasons=collapse_reasons)


def require_model(run_directory: Path) -> None:
    if run_directory.name == zero_shot.NAME and not run_directory.exists():
        raise InputError(
            f"{zero_shot.NAME} has no trained weights, so it cannot be exported or used as a parent run; "
            "pass a run directory, or use it by name in `segment`, `eval`, `slots` or `fg_dist.load`"
        )
    if not run_directory.exists():
        raise InputError(f"{run_directory} does not exist")
    if not (run_directory / MODEL_FILE_NAME).is_file():
        raise InputError(
            f"{run_directory} has no {MODEL_FILE_NAME}; pass a finished run or an exported checkpoint"
        )


def load_meta_model(run_directory: Path) -> Model:
    """Build the model of `run` on the meta device, with its config but no weights."""
    require_model(run_directory)
    info = storage.read_info(path := run_directory / MODEL_FILE_NAME, version=FORMAT_VERSION)
    with _wrap_load_errors(path), safe_open(path, "pt") as file:
        return _build_meta_model(
            info, _MAX_VIT_TENSORS * (run_directory == pretrained.DIRECTORY) + len(file.keys())
        )


def load_model(run_directory: Path) -> Model:
    require_model(run_directory)
    path = run_directory / MODEL_FILE_NAME
    tensors, info = storage.load_tensors(path, version=FORMAT_VERSION)
    if run_directory == pretrained.DIRECTORY:
        backbone = Backbone(BackboneConfig(info["description"]["model"]["backbone"]["name"]), pretrained=True)
        tensors = {name: x.float() for name, x in tensors.items()} | backbone.state_dict(prefix="backbone.")
    return build_model(tensors, info, source=path)


def build_model(tensors: dict[str, Tensor], info: Any, *, source: Path) -> Model:
    """Validate `tensors` against the metadata `info` of the file `source`, and build the model."""
    with _wrap_load_errors(source):
        meta_model = _build_meta_model(info, len(tensors))
        _match_position_grid(meta_model, tensors)
        storage.require_shapes(tensors, meta_model.state_dict())
    # Building on the meta device would leave non-persistent buffers, and a plug-in's attributes, empty.
    with PrivateGenerator(0):
        model = meta_model.from_description(info["description"])
    _match_position_grid(model, tensors)
    model.load_state_dict(tensors)
    return model.eval()


def _match_position_grid(model: Model, tensors: dict[str, Tensor]) -> None:
    """Resize the position embeddings, since `backbone.weights` may have another size than timm's."""
    if model.backbone:
        model.backbone.match_position_grid(tensors.get("backbone.vit.pos_embed"))


def _build_meta_model(info: Any, num_tensors: int) -> Model:
    stage, description = info.get("stage"), info.get("description")
    if not isinstance(stage, str) or stage not in _MODEL_CLASSES:
        raise InputError(f"stage must be {' or '.join(_MODEL_CLASSES)}; got {reprlib.repr(stage)}")
    if not isinstance(description, dict):
        raise InputError("the metadata has no description")
    # Tensors on the meta device allocate no memory, whatever sizes the description specifies.
    with torch.device("meta"), _TensorLimit(2 * num_tensors + 64):
        return _MODEL_CLASSES[stage].from_description(description)


@contextmanager
def _wrap_load_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Torch, timm and diffusers raise different types for a bad architecture.
        reason = error if isinstance(error, UnknownPluginError) else format_one_line(error)
        raise InputError(f"{path} is not a valid model for this fg-dist version: {reason}") from error


class _TensorLimit(TorchFunctionMode):
    """Raise if this thread allocates more than `max_count` uninitialised tensors, as each layer does.

    Tensors on the meta device take no memory, but each layer still takes time to build.
    """

    def __init__(self, max_count: int) -> None:
        super().__init__()
        self.remaining_count = max_count

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.remaining_count -= function is torch.empty
        if self.remaining_count < 0:
            raise InputError("the description has more layers than the file has tensors")
        return function(*args, **kwargs or {})
