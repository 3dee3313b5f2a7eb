"""The evaluator of the indicator and fusion stages, whose models segment images."""

import logging
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from data_shards.reader import Split
from fg_dist.engine.trainer import Trainer
from fg_dist.evaluation.collapse import check_collapse
from fg_dist.evaluation.model_scores import score_model, score_sample
from fg_dist.evaluation.protocols import require_scorable
from fg_dist.evaluation.summary import format_report
from fg_dist.evaluation.visualization import visualize_masks
from fg_dist.models.base import Model
from fg_dist.models.serialization import get_model_info, load_model, save_model
from fg_dist.run_directory.metadata import read_training_digests
from fg_dist.training.evaluator import VISUALIZED_COUNT, Evaluator
from fg_dist.utils.distributed import run_on_main_rank
from fg_dist.utils.visualization import save_visualization

log = logging.getLogger(__name__)


class SegmentationEvaluator(Evaluator):
    def __init__(self, model: Model, image_size: int) -> None:
        super().__init__(image_size)
        self.model = model

    def visualize_outputs(self, images: Tensor) -> Image.Image:
        return visualize_masks(self.model, images)

    def check_collapse(self, images: Tensor) -> dict[str, Any]:
        return check_collapse(self.model.calibrate_foreground(images) or self.model.infer(images))

    def get_checkpoint_metadata(self, images: Tensor) -> dict[str, Any]:
        self.model.calibrate_foreground(images)
        return {"model": get_model_info(self.model)}

    def export_model(self, directory: Path, images: Tensor) -> dict[str, Any]:
        collapse = self.check_collapse(images)
        reasons = collapse["collapse_reasons"]
        if collapse["collapsed"]:
            log.warning("The run has COLLAPSED: %s", "; ".join(reasons))
        run_on_main_rank(lambda: save_model(self.model, directory, collapse_reasons=reasons))
        path = directory / "masks.png"
        run_on_main_rank(
            lambda: save_visualization(self.visualize_outputs(images[:VISUALIZED_COUNT]), path, "train")
        )
        return collapse

    def restore_model(self, directory: Path) -> None:
        self.model.load_state_dict(run_on_main_rank(lambda: load_model(directory).state_dict()))

    def check_validation_data(self, split: Split) -> None:
        require_scorable(split)

    def score_split(self, split: Split, trainer: Trainer) -> dict[str, Any]:
        trained_on = run_on_main_rank(lambda: read_training_digests(Path(trainer.config.out)))
        model = self.model.to(trainer.device)
        report = score_model(model, split, workers=trainer.workers, trained_on=trained_on)
        log.info("%s", format_report(report))
        return report

    def score_sample(self, split: Split, indices: list[int], trainer: Trainer) -> dict[str, float]:
        return score_sample(self.model, split, indices, workers=trainer.workers)
