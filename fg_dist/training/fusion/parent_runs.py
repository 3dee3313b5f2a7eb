"""The parent runs of a fusion run."""

import logging
from pathlib import Path
from typing import NamedTuple

from fg_dist.config.schema import Values
from fg_dist.layers.backbone import Backbone
from fg_dist.models.base import SizeOverrides
from fg_dist.models.config import FusedModelConfig
from fg_dist.models.fused import FusedModel
from fg_dist.models.indicator import IndicatorHead
from fg_dist.models.serialization import MODEL_FILE_NAME
from fg_dist.run_directory.metadata import CONFIG, read_config
from fg_dist.training.fusion.config import FusionConfig, get_inheritable_values
from fg_dist.training.fusion.parent_host import validate_parent_host
from fg_dist.training.parent_models import (
    ParentModel,
    get_common_backbone,
    get_trained_indicator,
    load_parent_model,
    read_parent_meta_model,
    require_equal,
)
from fg_dist.utils.errors import InputError

log = logging.getLogger(__name__)


class ParentModels(NamedTuple):
    backbone: Backbone | None
    indicator: IndicatorHead | None
    start: FusedModel | None
    teacher: FusedModel | None


def read_inherited_values(overrides: Values) -> Values:
    """Read the config values that fusion inherits from the `indicator` and `init_from` in `overrides`."""
    values: Values = {}
    if (indicator := overrides.get("indicator")) and Path(indicator, MODEL_FILE_NAME).is_file():
        values["backbone.name"] = read_parent_meta_model(indicator).config.backbone.name
    if not (run := overrides.get("init_from")):
        return values
    parent = read_parent_meta_model(run)
    if isinstance(parent, FusedModel):
        values |= get_inheritable_values(parent.config)
    else:
        values["backbone.name"] = parent.backbone.name
    if isinstance(parent.indicator, IndicatorHead):
        values["indicator"] = run
    elif not (parent.indicator or indicator or overrides.get("vit_indicator")):
        values["mode"] = "none"
    if indicator:  # `indicator` replaces the parent's, even an untrained one.
        values.pop("vit_indicator", None)
    elif Path(run, CONFIG).exists() and read_config(Path(run)).get("allow_collapsed_indicator") is True:
        values["allow_collapsed_indicator"] = True
    return values


def load_parent_runs(config: FusionConfig) -> ParentModels:
    model_config = config.model
    if config.indicator and not model_config.needs_indicator:
        log.info("%s is not used, under --mode none or --vit_indicator", config.indicator)
    if model_config.needs_indicator and not config.indicator:
        raise InputError(f"mode '{model_config.mode}' needs --indicator RUN; --mode none trains only a host")
    # Each run is loaded once, though a fused one may supply both the indicator and the host.
    models = {run: load_parent_model(run) for run in dict.fromkeys([None, *config.parent_runs.values()])}
    indicator = start = teacher = None
    if model_config.needs_indicator and (model := models[config.indicator]):
        indicator = get_trained_indicator(config.indicator, model)
    if isinstance(model := models[config.init_from], FusedModel):
        start = model
    elif model and model.indicator is not indicator:
        raise InputError(f"init_from {config.init_from} is an indicator that this run would not use")
    if model_config.host_config.finds_objects:
        teacher = _prepare_labelling_teacher(config, models[config.teacher])
        # This teacher runs on its own backbone, which may differ from the student's.
        shared_runs = [run for name, run in config.parent_runs.items() if name != "teacher"]
        models = {run: models[run] for run in shared_runs}
    elif model := models[config.teacher]:
        teacher = _validate_teacher(config.teacher, model, model_config)
    backbone = get_common_backbone(model_config.backbone, models) if model_config.needs_backbone else None
    if start:
        validate_parent_host(config.init_from, start, model_config)
    return ParentModels(backbone, indicator, start, teacher)


def _prepare_labelling_teacher(config: FusionConfig, model: ParentModel | None) -> FusedModel:
    """Return the teacher of the `instances` host, set to predict its own number of masks."""
    if not (isinstance(model, FusedModel) and model.has_free_sizes):
        raise InputError(
            f"host {config.model.host} needs --teacher to be `pretrained`, or a run of the host clusters or "
            f"instances; got {config.teacher}"
        )
    return model.apply_size_overrides(SizeOverrides("auto", config.self_training.teacher_size))


def _validate_teacher(run: str | None, model: ParentModel, model_config: FusedModelConfig) -> FusedModel:
    if not isinstance(model, FusedModel):
        raise InputError(f"--teacher {run} is a run of the {model.stage} stage; expected a fusion run")
    if model.config.host_config.finds_objects:
        raise InputError(f"--teacher {run} can teach only the host instances; got {model_config.host}")
    if model.indicator:
        raise InputError(f"--teacher {run} has an indicator fused in; expected a run with --mode none")
    if not (model.reads_features and model_config.host_config.reads_features) or model.host.size:
        raise InputError(
            f"--teacher {run} requires hosts that read only the ViT's features; "
            f"got teacher={model.config.host}, student={model_config.host}"
        )
    if model.host.num_tuned_blocks:
        raise InputError(f"{run} has tuned its encoder; the teacher must be a run of the first stage")
    for name in ("num_slots", "image_size"):
        require_equal(run, {name: getattr(model.config, name)}, vars(model_config))
    return model
