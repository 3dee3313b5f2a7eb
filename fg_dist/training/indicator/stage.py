"""Construction of the indicator stage."""

from pathlib import Path

from fg_dist.config.schema import Values, flatten_values, to_values
from fg_dist.training import parent_models
from fg_dist.training.indicator.config import IndicatorConfig
from fg_dist.training.indicator.task import IndicatorTask
from fg_dist.training.segmentation_evaluator import SegmentationEvaluator
from fg_dist.training.stage import Stage
from fg_dist.utils.storage import compute_checksum


def build_indicator_stage(config: IndicatorConfig, task_class: type[IndicatorTask] = IndicatorTask) -> Stage:
    if parent := parent_models.load_parent_model(config.init_from):
        actual = dict(flatten_values(to_values(config)))
        parent_models.require_equal(config.init_from, _get_indicator_values(config.init_from, parent), actual)
    task = task_class(config, parent)
    fingerprints = {
        "backbone": compute_checksum(task.model.backbone.state_dict()),
        "init_from": compute_checksum(parent.indicator.state_dict()) if parent else None,
    }
    evaluator = SegmentationEvaluator(task.model, config.model.image_size)
    return Stage("indicator", task, evaluator, fingerprints, [Path(x) for x in config.parent_runs.values()])


def read_inherited_values(run: str) -> Values:
    """Read the config values that an indicator inherits from the parent `run`."""
    parent = parent_models.read_parent_meta_model(run)
    return _get_indicator_values(run, parent) | {"image_size": parent.image_size}


def _get_indicator_values(run: str | None, model: parent_models.ParentModel) -> Values:
    """Return the config values that the weights of `model.indicator` depend on."""
    head = to_values(parent_models.get_trained_indicator(run, model).config)
    return {"backbone.name": model.backbone.name, **dict(flatten_values({"head": head}))}
