"""The values of the presets, and the schedules that they resolve to."""

from typing import get_args

import pytest
from helpers import build_config

from data_shards.order import BatchPartition
from fg_dist.config.resolution import Preset
from fg_dist.engine.optimizer import OptimizerConfig
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.utils.errors import InputError

PAPER_PRESETS = ("coco", "voc", "movi_c", "movi_e")
COCO_IMAGE_COUNT, VOC_IMAGE_COUNT = 118_287, 10_582

all_presets = pytest.mark.parametrize("preset", get_args(Preset))


def resolve_published_hosts(preset):
    """Return the config of each published host and host variant under `preset`."""
    variants = [[f"--host={host}"] for host in HOSTS.built_in if host not in ("clusters", "instances")]
    variants += [["--host=spot", "--teacher=first"], ["--host=lsd", "--lsd.stable=true"]]
    return [build_config("fusion", f"--preset={preset}", *flags) for flags in variants]


@pytest.mark.parametrize("preset", PAPER_PRESETS)
def test_indicator_config_matches_paper(preset):
    config = build_config("indicator", f"--preset={preset}")
    assert config.model.backbone.name == "vit_base_patch16_224.dino"
    assert (config.batch_size, config.epochs, config.steps, config.views.size) == (512, 100, None, 224)
    assert config.optimizer == OptimizerConfig("sgd", 0.001, 0.9, 1e-5, clip_norm=1, warmup_steps=10_000)
    assert (config.loss.pixel, config.loss.stuff, config.loss.sep) == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("preset", "num_slots", "min_regions"),
    [("coco", 7, 6), ("voc", 6, 5), ("movi_c", 11, 10), ("movi_e", 24, 23)],
)
def test_fusion_config_matches_paper(preset, num_slots, min_regions):
    config = build_config("fusion", f"--preset={preset}")
    assert (config.batch_size, config.optimizer.name, config.optimizer.lr) == (64, "adam", 4e-4)
    assert (config.model.host_config.normalise_target, config.warm_start) == (False, 0)
    assert (config.model.num_slots, config.model.regions.min_regions) == (num_slots, min_regions)


@pytest.mark.parametrize("world_size", [1, 8])
@pytest.mark.parametrize(("stage", "batch_size"), [("indicator", 512), ("fusion", 64)])
def test_paper_batch_is_independent_of_world_size(stage, batch_size, world_size):
    config = build_config(stage, "--preset=coco")
    partitions = [BatchPartition(config.batch_size, 128, rank, world_size) for rank in range(world_size)]
    indices = [
        x for partition in partitions for micro_batch in partition.get_positions(0) for x in micro_batch
    ]
    assert indices == list(range(batch_size))


@all_presets
def test_only_short_presets_enable_cluster_teacher(preset):
    expected_weight = 0 if preset in PAPER_PRESETS else 0.1
    assert {(x.cluster_teacher, x.warm_start) for x in resolve_published_hosts(preset)} == {
        (expected_weight, 0)
    }


@all_presets
@pytest.mark.parametrize("flag", ["--host=clusters", "--mode=none", "--warm_start=0"])
def test_flag_disables_cluster_teacher(preset, flag):
    assert build_config("fusion", f"--preset={preset}", "--host=dinosaur", flag).cluster_teacher == 0


@all_presets
@pytest.mark.parametrize(("start", "expected"), [("gaussian", 0), ("learned", 0.25)])
def test_auto_warm_start_depends_on_initial_slots(preset, start, expected):
    flags = [f"--preset={preset}", f"--dinosaur.start={start}", "--warm_start=auto"]
    assert build_config("fusion", *flags).warm_start == expected


@all_presets
def test_warm_start_rejects_sampled_slots(preset):
    with pytest.raises(InputError, match="requires learned initial slots"):
        build_config("fusion", f"--preset={preset}", "--dinosaur.start=gaussian", "--warm_start=0.25")


@all_presets
def test_default_host(preset):
    expected = "dinosaur" if preset in PAPER_PRESETS else "clusters"
    assert build_config("fusion", f"--preset={preset}").model.host == expected


@all_presets
def test_stages_use_same_backbone(preset):
    indicator, fusion = (build_config(stage, f"--preset={preset}") for stage in ("indicator", "fusion"))
    assert fusion.model.backbone == indicator.model.backbone


@all_presets
def test_dinosaur_field_selects_dinosaur(preset):
    assert build_config("fusion", f"--preset={preset}", "--dinosaur.slot_width=32").model.host == "dinosaur"


@all_presets
def test_clusters_schedule_is_short(preset):
    assert (
        build_config("fusion", f"--preset={preset}", "--host=clusters").compute_total_steps(COCO_IMAGE_COUNT)
        <= 700
    )


def test_fast_schedule_applies_to_every_host():
    for config in resolve_published_hosts("fast"):
        assert [config.compute_total_steps(x) for x in (100, COCO_IMAGE_COUNT)] == [3500, 36_964], (
            config.model.host
        )
        assert (config.batch_size, config.optimizer.decay) == (64, "cosine")
        assert config.optimizer.compute_warmup_steps(3500) <= 175
    assert build_config("vqvae", "--preset=fast").compute_total_steps(COCO_IMAGE_COUNT) == 9241


def test_voc_warmup_takes_half_of_run():
    config = build_config("indicator", "--preset=voc")
    assert config.compute_total_steps(VOC_IMAGE_COUNT) == 2066
    learning_rates = [config.optimizer.compute_lr(step, 2066) for step in (0, 1032, 1033)]
    assert learning_rates == pytest.approx([1e-3 / 1033, 1e-3, 1e-3])


def test_exponential_decay_halves_after_half_life():
    assert build_config("indicator", "--preset=voc").optimizer.compute_lr(110_000, 500_000) == pytest.approx(
        5e-4
    )


def test_cosine_decay_halves_at_midpoint():
    assert OptimizerConfig(lr=1, warmup_steps=10, decay="cosine").compute_lr(60, 110) == pytest.approx(0.5)
