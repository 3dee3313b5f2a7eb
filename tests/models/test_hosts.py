"""Every host trains in every mode, from scratch or from a parent run."""

import shutil
from itertools import product

import pytest
import torch
from helpers import (
    assert_same_state,
    build_fusion_task,
    load_last_state,
    load_metrics,
    load_results,
    train,
    truncate_run,
)

import fg_dist
from data_shards.order import BatchPartition
from data_shards.reader import Split
from data_shards.stream import Stream
from fg_dist.evaluation.model_scores import score_model
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.utils.errors import InputError

VARIANTS = [*HOSTS, "stable_lsd"]
MODES = ["features", "slots", "none"]
IMAGES = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=[x for x in VARIANTS if x != "instances"])
def unfused_run(request, tiny_flags, host_flags, tmp_path_factory):
    flags = [*tiny_flags["fusion"], *host_flags[request.param], "--mode=none", "--steps=1"]
    return train("fusion", tmp_path_factory.mktemp("alone"), *flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "mode"), [x for x in product(VARIANTS, MODES) if x != ("instances", "slots")]
)
def test_host_trains_and_resumes_bit_exactly(host, mode, stage_flags, host_flags, small_val, tmp_path):
    flags = [*stage_flags["fusion"], *host_flags[host], f"--mode={mode}", "--batch_size=2"]
    flags += ["--steps=3", "--checkpoint_every=2"]
    uninterrupted = train("fusion", tmp_path / "uninterrupted", *flags)
    last_line = load_metrics(uninterrupted)[
        -1
    ]  # The warm start has ended, so only the host's loss terms remain.
    terms = last_line.keys() - {"step", "loss", "lr", "grad_norm", "images_per_second", "data_wait"}
    assert sum(last_line[name] for name in terms) == pytest.approx(last_line["loss"])
    assert all(x.any() for name, x in load_last_state(uninterrupted).items() if name.endswith("/exp_avg"))

    truncate_run(resumed := shutil.copytree(uninterrupted, tmp_path / "resumed"), 2)
    # Validation takes longer than training, so each host is validated in one mode, and the modes alternate.
    is_validated = mode == MODES[VARIANTS.index(host) % len(MODES)]
    val_flags = [f"--data.val={small_val}"] if is_validated else []
    assert_same_state(train("fusion", resumed, *flags, *val_flags), uninterrupted)
    if is_validated:
        expected = score_model(fg_dist.load(uninterrupted, precision="fp32").model, Split(small_val))
        assert load_results(resumed)["val"]["sources"] == expected["sources"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["features", "slots"])
def test_fusion_initially_equals_parent_host(mode, unfused_run, indicator_run, shards, tmp_path):
    # The default preset applies, so the host's config can only come from the parent run.
    flags = [f"--data.train={shards / 'train'}", f"--indicator={indicator_run}", f"--init_from={unfused_run}"]
    flags += [f"--mode={mode}", "--steps=3", "--batch_size=2", "--precision=fp32"]
    flags += ["--backbone.name=test_vit"]  # A pixel host has no backbone to inherit.
    model = build_fusion_task(*flags).model
    # Its clustering also reads the foreground, through no zero-initialized weight.
    if model.config.host == "clusters":
        model.indicator.compute_foreground = lambda output: torch.ones_like(output.scores[..., 0])
    expected = fg_dist.load(unfused_run, device="cpu", precision="fp32").model.infer(IMAGES)
    torch.testing.assert_close(model.infer(IMAGES).masks, expected.masks)

    if mode == "features":
        state = load_last_state(train("fusion", tmp_path, *flags))
        assert all(x.any() for name, x in state.items() if name.startswith("task/model.fuse_"))
        assert load_metrics(tmp_path)[-1]["step"] == 3


@pytest.mark.parametrize("host", VARIANTS)
def test_loss_is_independent_of_micro_batch_size(host, stage_flags, host_flags, shards):
    cluster_teacher = [] if host == "instances" else ["--cluster_teacher=0.1"]
    task = build_fusion_task(*stage_flags["fusion"], *host_flags[host], *cluster_teacher)

    def compute_loss(micro_batch_size):
        stream = Stream(
            Split(shards / "train"), task.load_sample, BatchPartition(4, micro_batch_size), seed=0
        )
        with torch.no_grad():
            batches = task.prepare(next(stream.load_steps(range(1), workers=0)), 0.1)
            return torch.stack([task(batch)["loss"] for batch in batches]).mean()

    torch.testing.assert_close(compute_loss(1), compute_loss(4), rtol=1e-4, atol=0)


def test_incompatible_parent_run_is_rejected(stage_flags, indicator_run, fusion_run, tmp_path):
    unfused_run = train("fusion", tmp_path, *stage_flags["fusion"], "--mode=none", "--steps=1")
    for invalid_flags, message in [
        ([f"--init_from={unfused_run}", "--image_size=32"], "has image_size 64, but this run has 32"),
        ([f"--teacher={unfused_run}", "--image_size=32"], "has image_size 64"),
        ([f"--teacher={indicator_run}"], "of the indicator stage"),
        ([f"--init_from={indicator_run}", "--mode=none"], "an indicator that this run would not use"),
        ([f"--teacher={fusion_run}"], "--mode none"),
        ([f"--teacher={unfused_run}", "--host=slate"], "the ViT's features"),
    ]:
        with pytest.raises(InputError, match=message):
            build_fusion_task(*stage_flags["fusion"], *invalid_flags)
