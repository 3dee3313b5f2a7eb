"""Construction of the fusion stage."""

from pathlib import Path

from torch import nn

from fg_dist.training.fusion.config import FusionConfig
from fg_dist.training.fusion.parent_runs import load_parent_runs
from fg_dist.training.fusion.task import FusionTask
from fg_dist.training.instances.task import InstancesTask
from fg_dist.training.segmentation_evaluator import SegmentationEvaluator
from fg_dist.training.stage import Stage
from fg_dist.utils.storage import compute_checksum


def build_fusion_stage(config: FusionConfig, task_class: type[FusionTask] = FusionTask) -> Stage:
    parents = load_parent_runs(config)
    task = (InstancesTask if config.model.host_config.finds_objects else task_class)(config, parents)
    model = task.model
    pretrained = {name: x.data for name, x in model.host.named_parameters() if not x.requires_grad}
    modules = {"backbone": model.backbone, "indicator": model.indicator}
    fingerprints = {name: _compute_checksum(module) for name, module in modules.items() if module} | {
        "init_from": _compute_checksum(parents.start.host if parents.start else None),
        "teacher": _compute_checksum(task.teacher or parents.teacher),
        "the host's pretrained parts": compute_checksum(pretrained) if pretrained else None,
    }
    evaluator = SegmentationEvaluator(model, config.model.image_size)
    parent_runs = [Path(run) for run in config.parent_runs.values()]
    return Stage("fusion", task, evaluator, fingerprints, parent_runs, fill_cache=task.fill_cache)


def _compute_checksum(module: nn.Module | None) -> str | None:
    return compute_checksum(module.state_dict()) if module else None
