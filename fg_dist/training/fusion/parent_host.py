"""Validation of the host weights of `--init_from` against the child run's config."""

from contextlib import suppress

import torch

from fg_dist.config.schema import Values, flatten_values, to_values
from fg_dist.models.config import FusedModelConfig
from fg_dist.models.fused import FusedModel
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.training.fusion.config import get_inheritable_values
from fg_dist.training.parent_models import require_equal
from fg_dist.utils.errors import InputError
from fg_dist.utils.seeding import PrivateGenerator


def validate_parent_host(run: str | None, parent: FusedModel, config: FusedModelConfig) -> None:
    """Raise `InputError`, naming the field, if `config` changes the shape or the layout of a parent's weight.

    The child's host may be a subclass of the parent's, and add weights.
    """
    host, child_values = config.host, dict(flatten_values(to_values(config)))
    if parent.config.host not in HOSTS.get_lineage(host):
        require_equal(run, {"host": parent.config.host}, child_values)
    changed = _find_changed_values(parent.config, child_values)
    layout_fields = {f"{host}.{field}" for field in config.host_config.weight_layout_fields}
    require_equal(run, {name: x for name, x in changed.items() if name in layout_fields}, child_values)
    if host == parent.config.host and not changed:
        return

    expected = _compute_host_shapes(child_values | changed, parent)
    for name, tensor in parent.host.state_dict().items():
        if expected.get(name) != tensor.shape:
            raise InputError(f"{run} has a weight {name} of shape {tuple(tensor.shape)}, which {host} lacks")
    if _compute_host_shapes(child_values, parent) == expected:
        return
    for name, value in changed.items():  # Name the first field that changes a shape by itself.
        with suppress(InputError):  # Its value may be valid only together with another changed field.
            if _compute_host_shapes(child_values | changed | {name: child_values[name]}, parent) == expected:
                continue
        require_equal(run, {name: value}, child_values)
    require_equal(run, changed, child_values)


def _find_changed_values(parent: FusedModelConfig, child_values: Values) -> Values:
    """Return the parent's values of the host fields that the child changes, under the child's names."""
    values: Values = {"num_slots": parent.num_slots, "image_size": parent.image_size}
    for name, value in get_inheritable_values(parent).items():
        section, _, field = name.partition(".")
        if section == parent.host:
            values[f"{child_values['host']}.{field}"] = value
    return {name: value for name, value in values.items() if child_values.get(name, value) != value}


def _compute_host_shapes(values: Values, parent: FusedModel) -> dict[str, torch.Size]:
    # With `vit_indicator`, the model is built without the config of a trained indicator.
    description = {"model": values | {"vit_indicator": True}, "pretrained": parent.pretrained}
    with PrivateGenerator(0), torch.device("meta"):
        host = FusedModel.from_description(description).host
    return {name: tensor.shape for name, tensor in host.state_dict().items()}
