import functools
import gc
import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from fake_cuda import enable_fake_cuda
from helpers import HAS_GPU, build_config, build_fusion_task, train
from huggingface_hub import hf_hub_download
from hypothesis import settings

from data_shards.sources import scenes
from data_shards.writer import pack
from fg_dist.autotune import cache, isolation, selection
from fg_dist.cli import main
from fg_dist.models.hosts import diffusion
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.models.serialization import save_model
from fg_dist.profiling.synthetic_inputs import save_random_weights
from fg_dist.training.segmentation_evaluator import SegmentationEvaluator
from fg_dist.training.vqvae import VqvaeTask

gc.set_threshold(100_000)  # Each collection would traverse the millions of objects that the imports created.

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

DINOSAUR_FLAGS = ["--host=dinosaur", "--warm_start=auto", "--allow_collapsed_indicator=true"]
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("runs_kernels") and not (HAS_GPU or IS_INTERPRETED):
            item.add_marker(pytest.mark.skip(reason="needs a GPU, or TRITON_INTERPRET=1"))


@pytest.fixture(scope="session")
def real_data():
    """The directory of real VOC and COCO images, whose licences exclude them from the repository."""
    directory = Path(os.environ.get("FG_DIST_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip(f"{directory} is not a directory; set FG_DIST_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def dino_weights():
    """The path of the pretrained DINO ViT-S/16 weights."""
    return hf_hub_download("timm/vit_small_patch16_224.dino", "model.safetensors")


@functools.cache
def save_stable_diffusion(base_directory):
    import diffusers

    directory = base_directory / "stable-diffusion"
    sizes = {"block_out_channels": [8, 8], "norm_num_groups": 4}
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        diffusers.AutoencoderKL(**blocks, **sizes).save_pretrained(directory / "vae")
        diffusion.create_conditional_unet(
            4, [8, 8], [True, False], condition_width=12, norm_num_groups=4, attention_head_dim=2
        ).save_pretrained(directory / "unet")
    diffusers.DDIMScheduler(prediction_type="v_prediction").save_pretrained(directory / "scheduler")
    return directory


@functools.cache
def save_vqvae(base_directory):
    directory = base_directory / "untrained-vqvae"
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        VqvaeTask(build_config("vqvae", "--preset=small")).model.save_pretrained(directory)
    return directory


@functools.cache
def save_clusters_teacher(base_directory):
    """Save an untrained `clusters` model. Without an indicator, every inner cluster counts as an object."""
    (directory := base_directory / "untrained-clusters").mkdir()
    backbone = [
        "--backbone.name=test_vit",
        f"--backbone.weights={save_random_weights(directory, 'test_vit')}",
    ]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_model(build_fusion_task("--preset=small", "--mode=none", *backbone).model, directory)
    return directory


@pytest.fixture(scope="session")
def stable_diffusion(tmp_path_factory):
    """The directory of a tiny, untrained pipeline in the layout of Stable Diffusion 2.1."""
    return save_stable_diffusion(tmp_path_factory.getbasetemp())


class HostFlags(Mapping):
    """Maps each host to flags that enable all of its randomness. Autoencoders are built on first access."""

    def __init__(self, base_directory):
        self._base_directory = base_directory
        self._hosts = [*HOSTS.built_in, "stable_lsd"]

    def __getitem__(self, host):
        if host not in self._hosts:
            raise KeyError(host)
        name = host.removeprefix("stable_")
        flags = [f"--host={name}", *(f"--{name}.{field}" for field in self._get_overrides(host))]
        if host == "instances":
            teacher = save_clusters_teacher(self._base_directory)
            flags += [f"--teacher={teacher}", "--teacher_size=96", "--num_slots=6", "--mode=features"]
        return flags

    def __iter__(self):
        return iter(self._hosts)

    def __len__(self):
        return len(self._hosts)

    def __or__(self, other):
        return {**self, **other}

    def _get_overrides(self, host):
        match host:
            case "clusters":
                return ["test_size=64", "slot_width=32", "slot_hidden_width=64"]
            case "instances":
                return ["test_size=64", "width=48", "depth=1", "num_iterations=2"]
            case "slash":
                return ["labelled_photos=0.5"]
            case "slate":
                return ["dropout=0.1", "size=32"]
            case "slot_diffusion":
                autoencoder = save_vqvae(self._base_directory)
                return [f"autoencoder={autoencoder}", "dropout=0.1", "size=16"]
            case "lsd":
                autoencoder = save_stable_diffusion(self._base_directory) / "vae"
                return [f"autoencoder={autoencoder}", "size=16", "start=gaussian"]
            case "stable_lsd":
                pipeline = save_stable_diffusion(self._base_directory)
                return [*self._get_overrides("lsd"), "stable=true", f"pipeline={pipeline}"]
        return []


@pytest.fixture(scope="session")
def host_flags(tmp_path_factory):
    return HostFlags(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """20 training scenes in three uneven shards, and 11 validation scenes."""
    directory = tmp_path_factory.mktemp("shards")
    pack(scenes.splits(train=20, val=11), directory, source="scenes", shard_size=8, workers=1)
    return directory


@pytest.fixture(scope="session")
def small_val(tmp_path_factory):
    """The directory of a split with the first three validation scenes."""
    directory = tmp_path_factory.mktemp("small-val")
    pack({"val": scenes.splits(val=3)["val"]}, directory, source="scenes", workers=1)
    return directory / "val"


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """The path of the random weights of a ViT with 0.4 M parameters."""
    return save_random_weights(tmp_path_factory.mktemp("weights"), "test_vit")


@pytest.fixture(scope="session")
def tiny_flags(shards, tiny_vit):
    """Maps each stage to the flags of a five-step fp32 run, which takes under a second."""
    common = [
        *("--preset=small", f"--data.train={shards / 'train'}"),
        *("--backbone.name=test_vit", f"--backbone.weights={tiny_vit}"),
        *("--image_size=64", "--steps=5", "--batch_size=8", "--log_every=1", "--precision=fp32"),
    ]
    return {"indicator": [*common, "--views.size=48"], "fusion": [*common, *DINOSAUR_FLAGS]}


@pytest.fixture(scope="session")
def indicator_run(tiny_flags, shards, tmp_path_factory):
    directory = tmp_path_factory.mktemp("indicator")
    return train("indicator", directory, *tiny_flags["indicator"], f"--data.val={shards / 'val'}")


@pytest.fixture(scope="session")
def stage_flags(tiny_flags, indicator_run):
    """The five-step flags, plus an indicator for fusion, and sampled slots instead of the warm start."""
    return {
        **tiny_flags,
        "fusion": [*tiny_flags["fusion"], f"--indicator={indicator_run}", "--dinosaur.start=gaussian"],
    }


@pytest.fixture(scope="session")
def fusion_run(stage_flags, shards, tmp_path_factory):
    return train(
        "fusion", tmp_path_factory.mktemp("fusion"), *stage_flags["fusion"], f"--data.val={shards / 'val'}"
    )


@pytest.fixture(scope="session")
def dino_flags(stage_flags, dino_weights, tmp_path_factory):
    """The five-step flags, with the pretrained DINO ViT-S/16 and an indicator trained on it."""
    backbone = ["--backbone.name=vit_small_patch16_224.dino", f"--backbone.weights={dino_weights}"]
    indicator = [*stage_flags["indicator"], *backbone]
    run = train("indicator", tmp_path_factory.mktemp("on-dino"), *indicator)
    return {"indicator": indicator, "fusion": [*stage_flags["fusion"], *backbone, f"--indicator={run}"]}


@pytest.fixture(scope="session")
def short_flags(tiny_flags, indicator_run):
    """Maps each stage to the flags of a three-step run with the default precision and the warm start."""
    flags = {
        stage: [*(x for x in values if not x.startswith("--precision")), "--steps=3", "--batch_size=4"]
        for stage, values in tiny_flags.items()
    }
    return {**flags, "fusion": [*flags["fusion"], f"--indicator={indicator_run}"]}


@pytest.fixture(scope="session", autouse=True)
def reduce_visualization_cost():
    """Visualize two images with two diffusion steps. The defaults would dominate the time of a short run."""
    visualize = SegmentationEvaluator.visualize_outputs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            SegmentationEvaluator, "visualize_outputs", lambda self, images: visualize(self, images[:2])
        )
        patch.setattr(diffusion, "SAMPLING_STEPS", 2)
        yield


@pytest.fixture(autouse=IS_INTERPRETED)
def cache_interpreter_patches(monkeypatch):
    """Patch `triton.language` once per launch: doing so on every call takes 40% of the interpreter's time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def reset_and_launch(*args, **kwargs):
        patched.clear()  # Each launch undoes its patches as it ends.
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", reset_and_launch)


def run_check_in_process(check, candidates, batch_size, device):
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        torch.autocast("cuda", enabled=False),
    ):
        return dict(isolation.measure_candidates(check, candidates, batch_size, device))


@pytest.fixture(scope="session", autouse=True)
def in_process_checks(tmp_path_factory):
    """Run autotune checks in-process, with a temporary cache. The value is the original function."""
    os.environ[cache.DIRECTORY_VARIABLE] = str(tmp_path_factory.mktemp("autotune"))
    run_subprocess, isolation._run_subprocess = isolation._run_subprocess, run_check_in_process
    return run_subprocess


@pytest.fixture
def gpu(request, in_process_checks, monkeypatch, tmp_path_factory):
    """The GPU or a fake one, with an empty autotune cache. Checks run in-process unless `isolated`."""
    monkeypatch.setattr(selection.KERNEL_SELECTOR, "history", [])
    monkeypatch.setattr(selection.KERNEL_SELECTOR, "selected", {})
    monkeypatch.setenv(cache.DIRECTORY_VARIABLE, str(tmp_path_factory.mktemp("autotune")))
    if request.node.get_closest_marker("isolated"):
        monkeypatch.setattr(isolation, "_run_subprocess", in_process_checks)
    if not HAS_GPU:
        monkeypatch.syspath_prepend(Path(__file__).parent / "support/fake_cuda_site")
    with nullcontext() if HAS_GPU else enable_fake_cuda() as activity:
        yield activity


@pytest.fixture
def run_cli(capsys):
    """A function that runs `fg-dist` in-process and returns its stdout."""

    def run_main(*argv):
        main([str(argument) for argument in argv])
        return capsys.readouterr().out

    return run_main


@pytest.fixture
def run_failing_cli(run_cli, capsys):
    """A function that runs `fg-dist`, expects exit code 2 and no stdout, and returns the error line."""

    def get_error_line(*argv):
        with pytest.raises(SystemExit, match="2"):
            run_cli(*argv)
        output = capsys.readouterr()
        assert not output.out
        assert output.err.splitlines()[-1].startswith("error: ")
        return output.err.splitlines()[-1]

    return get_error_line
