"""Loading the models of parent runs, which must all use the same backbone."""

from pathlib import Path
from typing import Any, cast

from fg_dist.layers.backbone import Backbone
from fg_dist.layers.config import BackboneConfig
from fg_dist.models.fused import FusedModel
from fg_dist.models.indicator import Indicator, IndicatorHead
from fg_dist.models.serialization import load_meta_model, load_model
from fg_dist.utils.errors import InputError
from fg_dist.utils.seeding import PrivateGenerator
from fg_dist.utils.storage import compute_checksum

ParentModel = Indicator | FusedModel


def load_parent_model(run: str | None) -> ParentModel | None:
    if not run:
        return None
    # Loading consumes random numbers, which must not affect the child's initial weights.
    with PrivateGenerator(0):
        return cast(ParentModel, load_model(Path(run)))


def read_parent_meta_model(run: str) -> ParentModel:
    return cast(ParentModel, load_meta_model(Path(run)))


def get_trained_indicator(run: str | None, model: ParentModel) -> IndicatorHead:
    if not isinstance(model.indicator, IndicatorHead):
        raise InputError(f"{run} is a host without a trained indicator, not an indicator")
    return model.indicator


def get_common_backbone(config: BackboneConfig, parents: dict[str | None, ParentModel | None]) -> Backbone:
    """Return the backbone that the `parents`, keyed by run, have in common, or else load a pretrained one."""
    backbones = {run: model.backbone for run, model in parents.items() if model and model.backbone}
    for run, backbone in backbones.items():
        require_equal(run, {"backbone.name": backbone.name}, {"backbone.name": config.name})
    if config.weights or not backbones:
        backbones[config.weights] = Backbone(config, pretrained=True)
    (first, backbone), *others = backbones.items()
    for run, other in others:
        if compute_checksum(other.state_dict()) != compute_checksum(backbone.state_dict()):
            raise InputError(f"{first} was trained on other backbone weights than {run}")
    return backbone


def require_equal(run: str | None, expected: dict[str, Any], actual: dict[str, Any]) -> None:
    """Raise `InputError` if a value of the parent `run` differs from the child's."""
    for name, value in expected.items():
        if actual[name] != value:
            raise InputError(
                f"{run} has {name} {value}, but this run has {actual[name]}; pass --{name} {value}"
            )
