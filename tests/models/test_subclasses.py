"""A plug-in inherits the config of the class that it subclasses, and cannot break other commands."""

from dataclasses import dataclass, field, make_dataclass
from typing import get_args

import pytest
import torch
from helpers import assert_same_state, build_config, build_fusion_task, train

import fg_dist
from fg_dist.config.reserved_names import RESERVED_NAMES
from fg_dist.config.resolution import Preset
from fg_dist.config.schema import flatten_values, get_config_fields, to_values
from fg_dist.models.config import EXTRA_LOSSES
from fg_dist.models.extra_loss import ExtraLoss
from fg_dist.models.hosts.base import HostConfig
from fg_dist.models.hosts.dinosaur import Dinosaur, DinosaurConfig
from fg_dist.models.hosts.lsd import Lsd, LsdConfig
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.training.stages import SEGMENTING_STAGES, STAGES
from fg_dist.utils.errors import InputError

IMAGES = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
VARIANTS = {"spot": ["--teacher=run"], "lsd": ["--lsd.stable=true"], "dinosaur": ["--dinosaur.mlp_depth=5"]}


@pytest.fixture(autouse=True)
def clear_plugins():
    yield
    HOSTS.clear_plugins()
    EXTRA_LOSSES.clear_plugins()


def register_subclass(name, base, **attributes):
    fg_dist.register(subclass := type(name, (base,), attributes))
    return subclass


def resolve_values(host, *flags):
    """Return the flattened config, with the host's section renamed to `host`."""
    values = to_values(build_config("fusion", f"--host={host}", *flags))
    return dict(flatten_values(values | {"host": values.pop(host)}))


@pytest.mark.parametrize("host", HOSTS.built_in)
def test_empty_subclass_inherits_base_config(host):
    register_subclass("Grandchild", register_subclass("Child", HOSTS[host]))
    for preset in get_args(Preset):
        for flags in ([], VARIANTS.get(host, ["--mode=none"])):
            expected = resolve_values(host, f"--preset={preset}", *flags)
            assert resolve_values("child", f"--preset={preset}", *flags) == expected
            assert resolve_values("grandchild", f"--preset={preset}", *flags) == expected


def test_empty_subclass_trains_to_base_weights(stage_flags, fusion_run, tmp_path):
    register_subclass("Child", Dinosaur)
    assert_same_state(train("fusion", tmp_path, *stage_flags["fusion"], "--host=child"), fusion_run)


def test_extended_config_overrides_only_declared_fields():
    @dataclass
    class ExtendedConfig(DinosaurConfig):
        mlp_width: int = 48
        gain: float = 2.0

    register_subclass("Grandchild", register_subclass("Child", Dinosaur, Config=ExtendedConfig))
    expected = resolve_values("dinosaur", "--preset=small") | {"host.mlp_width": 48, "host.gain": 2.0}
    assert resolve_values("child", "--preset=small") == expected
    flags = ["--grandchild.gain=4", "--child.gain=3", "--child.mlp_depth=6", "--dinosaur.mlp_depth=5"]
    overrides = {"host.gain": 4.0, "host.mlp_depth": 6}
    assert resolve_values("grandchild", "--preset=small", *flags) == expected | overrides


def test_redeclared_default_selects_the_preset_variant():
    register_subclass(
        "Child", Lsd, Config=make_dataclass("Stable", [("stable", bool, True)], bases=(LsdConfig,))
    )
    assert resolve_values("child", "--preset=coco") == resolve_values(
        "lsd", "--preset=coco", "--lsd.stable=true"
    )


def test_built_in_subclass_keeps_its_own_section():
    assert resolve_values("slash", "--slot_attention.width=8") == resolve_values("slash")


def test_plugin_name_selects_no_preset_section():
    register_subclass("StableLsd", Dinosaur)
    assert resolve_values("stable_lsd", "--preset=coco") == resolve_values("dinosaur", "--preset=coco")


@pytest.mark.parametrize("stage", SEGMENTING_STAGES)
def test_extra_loss_inherits_base_section(stage):
    register_subclass("Child", register_subclass("Base", ExtraLoss))
    config = build_config(stage, "--extra_loss=child", "--base.weight=3")
    assert to_values(config)["child"] == {"weight": 3}


def test_subclass_with_new_weights_reproduces_base_masks(fusion_run, shards):
    class Scaled(Dinosaur):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.scale = torch.nn.Parameter(torch.ones(()))

    class Truncated(Dinosaur):
        def __init__(self, config, context):
            super().__init__(config, context)
            self.norm = torch.nn.Identity()

    flags = [f"--data.train={shards / 'train'}", f"--init_from={fusion_run}"]
    child = build_fusion_task(*flags, f"--host={fg_dist.register(Scaled)}").model
    parent = fg_dist.load(fusion_run, device="cpu", precision="fp32").model
    torch.testing.assert_close(child.infer(IMAGES).masks, parent.infer(IMAGES).masks, atol=0, rtol=0)
    assert child.host.scale == 1
    with pytest.raises(InputError, match=r"has a weight norm\.weight .* which truncated lacks"):
        build_fusion_task(*flags, f"--host={fg_dist.register(Truncated)}")


def test_reserved_names_are_the_top_level_config_fields():
    names = {
        x.partition(".")[0]
        for stage in SEGMENTING_STAGES
        for x in get_config_fields(STAGES[stage].config_class)
    }
    assert names - {*HOSTS, *EXTRA_LOSSES} | {*SEGMENTING_STAGES} == RESERVED_NAMES


@pytest.mark.parametrize("base", [Dinosaur, ExtraLoss])
@pytest.mark.parametrize("name", ["Regions", "Steps", "ImageSize", "Views", "Fusion", "Clusters"])
def test_reserved_name_is_rejected_at_registration(name, base, fusion_run):
    with pytest.raises(InputError, match="which is taken"):
        register_subclass(name, base)
    assert build_config("fusion", f"--init_from={fusion_run}").model.host == "dinosaur"


@pytest.mark.parametrize(("first", "second"), [(Dinosaur, ExtraLoss), (ExtraLoss, Dinosaur)])
def test_host_and_loss_cannot_share_a_name(first, second):
    register_subclass("Shared", first)
    with pytest.raises(InputError, match="named shared, which is taken"):
        register_subclass("Shared", second)
    assert build_config("fusion").extra.extra_loss is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([("width", int)], "width has no default"),
        ([("width", int, field(default="wide"))], "width must be a valid integer"),
        ([("width", "Undefined", field(default=1))], "Undefined"),
        ([("layer", torch.nn.Module, field(default=None))], "Module"),
    ],
)
def test_invalid_config_class_is_rejected_at_registration(fields, message):
    with pytest.raises(InputError, match=f"Config must be a dataclass.*{message}"):
        register_subclass("Child", Dinosaur, Config=make_dataclass("Invalid", fields, bases=(HostConfig,)))
    assert "child" not in build_config("fusion").model.hosts


def test_replaced_plugin_path_is_rejected(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for module in ("first_variant", "second_variant"):
        source = "from fg_dist.models.hosts.dinosaur import Dinosaur\nclass Variant(Dinosaur): pass\n"
        (tmp_path / f"{module}.py").write_text(source)
        fg_dist.register(f"{module}:Variant")
    (path := tmp_path / "config.yaml").write_text("host: first_variant:Variant")
    with pytest.raises(InputError, match="not 'first_variant:Variant'"):
        build_config("fusion", f"--config={path}")
