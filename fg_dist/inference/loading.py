"""`fg_dist.load`."""

import os
from pathlib import Path

import torch

from fg_dist.config.model_names import resolve_model_name
from fg_dist.config.schema import from_values, validate_value
from fg_dist.engine.hardware import Precision, get_default_device, resolve_precision
from fg_dist.inference.segmenter import Segmenter
from fg_dist.layers.config import MAX_CLUSTERED_SIZE
from fg_dist.layers.merging import NumMasks
from fg_dist.models import zero_shot
from fg_dist.models.base import Model, SizeOverrides
from fg_dist.models.serialization import MODEL_FILE_NAME
from fg_dist.run_directory.model_loading import open_model
from fg_dist.utils.errors import InputError
from fg_dist.utils.seeding import PrivateGenerator

Location = str | os.PathLike[str]


def load(
    run: Location,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    ensemble: bool = False,
    num_slots: NumMasks | None = None,
    image_size: int | None = None,
    precision: Precision = "auto",
) -> Segmenter:
    """Load a run, a checkpoint, an export or a hub name onto `device`, by default a GPU if there is one.

    An unfinished run loads its newest checkpoint. "pretrained" loads the packaged model, and "zero-shot"
    clusters a ViT's keys without any training. `revision` is a branch, a tag or a commit on the hub.
    `num_slots` and `image_size` override the saved values, if the weights allow that. With `ensemble`, a SPOT
    host averages over all patch orders. `precision` is that of the arithmetic, as in training.
    The weights require no gradient until `requires_grad_()` is called.
    """
    sizes = from_values(SizeOverrides, {"num_slots": num_slots, "image_size": image_size})
    precision, path = (
        validate_value("precision", Precision, precision),
        Path(resolve_model_name(run, revision)),
    )
    model: Model
    if os.fspath(run) == zero_shot.NAME and not (path / MODEL_FILE_NAME).exists():
        model, directory, step = zero_shot.ZeroShot(zero_shot.ZeroShotConfig()), None, None
        collapse_reasons: list[str] = []
    else:
        model, directory, step, _, collapse_reasons = open_model(path)
    with PrivateGenerator(0):  # Resizing may rebuild the host.
        model = model.apply_size_overrides(sizes)
    if model.has_free_sizes and model.image_size > MAX_CLUSTERED_SIZE:
        raise InputError(
            f"{run} has image_size {model.image_size}, but a model that clusters is limited to "
            f"{MAX_CLUSTERED_SIZE}; pass a smaller image_size"
        )
    if ensemble:
        model.use_ensemble()
    model = model.requires_grad_(False).to(device or get_default_device())
    resolve_precision(precision, on_cpu=model.device.type != "cuda")  # This rejects an unsupported one.
    return Segmenter(model, precision=precision, run=directory, step=step, collapse_reasons=collapse_reasons)
