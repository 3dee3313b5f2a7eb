"""Self-training of the `instances` host."""

import pytest
import torch
from fork_server import fork_python_processes
from helpers import (
    assert_same_state,
    build_fusion_task,
    build_launch_command,
    create_attached_trainer,
    get_engine_flags,
    load_metrics,
    parse_sweep_states,
    run_process,
    train,
)

import fg_dist
from fg_dist.engine.runtime import configure_compiler
from fg_dist.experiments.sweep.spec import LAUNCH_DIRECTORY
from fg_dist.run_directory.metadata import read_config
from fg_dist.training.instances.mask_cache import PseudoMaskCache
from fg_dist.utils.errors import InputError

SGD_FLAGS = ["--optimizer.name=sgd", "--optimizer.lr=0.02", "--batch_size=5", "--steps=3"]
IMAGES = torch.randint(256, (2, 3, 64, 96), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def flags(tiny_flags, host_flags):
    return [*tiny_flags["fusion"], *host_flags["instances"], "--mode=none", *SGD_FLAGS]


@pytest.fixture(scope="module")
def instances_run(flags, tmp_path_factory):
    return train("fusion", tmp_path_factory.mktemp("instances"), *flags, "--scenes_per_image=1")


@pytest.mark.slow
@pytest.mark.parametrize("engine_name", ["ddp", "zero2"])
def test_two_ranks_match_one_process(engine_name, flags, instances_run, tmp_path):
    arguments = [*flags, "--scenes_per_image=1", f"--out={tmp_path}"]
    run_process(build_launch_command("fusion", *arguments, launcher=get_engine_flags(engine_name)))
    assert_same_state(tmp_path, instances_run, atol=1e-4)
    assert not (tmp_path / "tokens").exists()


def test_cached_scenes_equal_recomputed_scenes(flags, tmp_path):
    flags = [*flags, "--scenes_per_image=1", "--steps=6"]  # The last two steps repeat scenes.
    cached, recomputed = (train("fusion", tmp_path / x, *flags, f"--cache_gib={x}") for x in ("1", "0"))
    assert_same_state(cached, recomputed, atol=1e-4)


def test_labelling_resumes_after_its_last_shard(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(PseudoMaskCache, "images_per_shard", 8)
    compute_samples, starts = PseudoMaskCache.compute_samples, []

    def fail_once(self, indices, threads):
        starts.append(indices.start)
        if starts == [0, 8]:
            raise InputError("interrupted")
        return compute_samples(self, indices, threads)

    monkeypatch.setattr(PseudoMaskCache, "compute_samples", fail_once)
    with pytest.raises(InputError, match="interrupted"):
        train("fusion", tmp_path, *flags, "--steps=1")
    train("fusion", tmp_path, *flags, "--steps=1")
    assert starts == [0, 8, 8, 16]


def test_next_round_starts_from_its_teacher(instances_run, indicator_run, shards, tmp_path):
    flags = [f"--init_from={instances_run}", f"--teacher={instances_run}", f"--data.train={shards / 'train'}"]
    expected = fg_dist.load(instances_run, device="cpu", precision="fp32").model.infer(IMAGES)
    for fusion_flags in ([], ["--mode=features", f"--indicator={indicator_run}"]):
        actual = build_fusion_task(*flags, *fusion_flags).model.infer(IMAGES)
        torch.testing.assert_close((actual.masks, actual.scores), (expected.masks, expected.scores))
    train("fusion", tmp_path, *flags, "--steps=1", "--batch_size=2", "--teacher_size=64")
    assert load_metrics(tmp_path)[0]["fine_mask"] > 0


@pytest.mark.slow
def test_step_traces_as_whole_graphs(flags, monkeypatch):
    torch.compiler.reset()
    compile_function = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda x, **options: compile_function(x, backend="eager", **options)
    )
    losses = []
    for mode in ("never", "always"):
        trainer, steps = create_attached_trainer(("fusion", flags), f"--compile={mode}")
        losses.append(trainer.step(steps[0], lr=0, progress=0)["loss"])
        assert trainer.runtime.compile_failure is None
    torch.testing.assert_close(*losses)
    model = trainer.task.model.eval()
    with torch.no_grad(), configure_compiler():
        masks = torch.compile(lambda x: model.predict(x).reported_masks, fullgraph=True)(IMAGES)
        torch.testing.assert_close(masks, model.predict(IMAGES).reported_masks)


@pytest.mark.parametrize("num_slots", [1, 2, 40])
def test_num_slots_sets_the_mask_count(num_slots, instances_run):
    prediction = fg_dist.load(instances_run, num_slots=num_slots, precision="fp32").model.infer(IMAGES)
    assert prediction.reported_masks.shape == (2, num_slots, 16, 24)
    assert prediction.slots.shape[:2] == prediction.scores.shape == (2, num_slots)
    torch.testing.assert_close(prediction.reported_masks.sum(dim=1).cpu(), torch.ones(2, 16, 24))


def test_invalid_teachers_and_modes_are_rejected(flags, stage_flags, instances_run, fusion_run):
    for invalid_flags, message in [
        ([*flags, "--teacher=null"], "needs --teacher to be `pretrained`, or a run of the host clusters"),
        ([*flags, f"--teacher={fusion_run}"], f"got {fusion_run}"),
        ([*flags, "--mode=slots"], "does not support mode slots"),
        ([*flags, "--cluster_teacher=0.1"], "does not support cluster_teacher"),
        ([*stage_flags["fusion"], f"--teacher={instances_run}"], "can teach only the host instances"),
    ]:
        with pytest.raises(InputError, match=message):
            build_fusion_task(*invalid_flags)


def test_dry_run_includes_labelling(flags, tmp_path, run_cli):
    output = run_cli("train", "fusion", *flags, f"--out={tmp_path / 'run'}", "--dry_run")
    assert f"more, in {tmp_path / 'run/tokens'}" in output
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_one_sweep_trains_the_whole_chain(tiny_flags, run_cli, tmp_path):
    overrides = [x[2:] for x in tiny_flags["indicator"] if not x.startswith("--steps")]
    overrides += ["teacher_size=64", "instances.test_size=64", "instances.width=48", "clusters.test_size=64"]
    overrides += ["steps=1", "batch_size=2", "allow_collapsed_indicator=true"]
    # A group's own `steps` takes precedence over `--set`.
    text = (LAUNCH_DIRECTORY / "sweeps/instances.yaml").read_text().replace("steps: 1000", "steps: 1")
    (path := tmp_path / "sweep.yaml").write_text(text)
    with fork_python_processes():
        table = run_cli("sweep", path, f"--out={tmp_path / 'runs'}", *(f"--set={x}" for x in overrides))
    assert list(parse_sweep_states(table).values()) == 4 * ["finished"]
    config = read_config(tmp_path / "runs/fusion/model=round-2")
    assert config["teacher"] == config["init_from"] == str(tmp_path / "runs/fusion/model=round-1")
