"""Training both stages in one process."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from data_shards.reader import Split
from fg_dist.evaluation.visualization import visualize_masks
from fg_dist.inference.loading import load
from fg_dist.run_directory.metadata import RESULTS
from fg_dist.training.parent_models import read_parent_meta_model
from fg_dist.training.run import run_stage
from fg_dist.training.stages import STAGES, SegmentingConfig, parse_overrides, resolve_stage
from fg_dist.transforms.geometry import crop_square_image
from fg_dist.utils.distributed import run_on_main_rank
from fg_dist.utils.storage import OutputDirectory
from fg_dist.utils.visualization import save_visualization

log = logging.getLogger(__name__)

VISUALIZATION_FILE, VISUALIZED_IMAGE_COUNT = "masks.png", 8
_COMMAND = "fit"


def plan_stages(
    output_directory: Path, flags: Sequence[str] = (), **defaults: object
) -> dict[str, SegmentingConfig]:
    """Return the config of each stage that must train on `output_directory/shards/train`."""
    overrides = [parse_overrides(flags), {"data.train": str(output_directory / "shards/train")}]

    def resolve_config(stage: str, **values: str) -> Any:
        return resolve_stage(stage, defaults, *overrides, {"out": str(output_directory / stage), **values})

    indicator, fusion = resolve_config("indicator"), resolve_config("fusion")
    is_fusable = fusion.init_from and not fusion.model.host_config.finds_objects
    if is_fusable and not read_parent_meta_model(fusion.init_from).indicator:
        defaults["mode"] = "features"  # Fuse the new indicator, instead of inheriting `none`.
        fusion = resolve_config("fusion")
    if not fusion.model.needs_indicator or fusion.indicator:
        return {"fusion": fusion}
    return {"indicator": indicator, "fusion": resolve_config("fusion", indicator=indicator.out)}


def require_writable_visualization(output_directory: Path) -> None:
    """Raise `InputError` if an unfinished run would overwrite a user's `VISUALIZATION_FILE`."""
    if not (output_directory / "fusion" / RESULTS).exists():
        OutputDirectory(output_directory, _COMMAND).require_writable(VISUALIZATION_FILE)


def run_pipeline(
    output_directory: Path, configs: dict[str, SegmentingConfig], *, visualized_split: str
) -> str:
    """Train each stage, and visualize the masks. Return a summary line, or "" if no file was written."""
    for stage, config in configs.items():
        log.info("Training the %s, with the preset '%s'", stage.replace("fusion", "host"), config.preset)
        run_stage(STAGES[stage].build, config)
    is_written = run_on_main_rank(lambda: _visualize_masks(output_directory, visualized_split))
    return f"\nMask visualization: {output_directory / VISUALIZATION_FILE}" if is_written else ""


def _visualize_masks(output_directory: Path, split_name: str) -> bool:
    model, split = load(output_directory / "fusion").model, Split(output_directory / "shards" / split_name)
    samples = split.read_spaced(VISUALIZED_IMAGE_COUNT)
    images = torch.stack([crop_square_image(x.photo(), model.image_size) for x in samples])
    return save_visualization(visualize_masks(model, images), output_directory / VISUALIZATION_FILE, _COMMAND)
