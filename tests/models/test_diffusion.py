"""SlotDiffusion with its VQ-VAE, and LSD."""

import shutil
import sys

import pytest
import torch
import torchvision
from helpers import (
    assert_same_state,
    build_config,
    build_fusion_task,
    build_launch_command,
    get_engine_flags,
    load_last_state,
    load_metrics,
    load_results,
    run_process,
    train,
    truncate_run,
)
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fg_dist
from fg_dist.layers.backbone import Backbone, BackboneConfig
from fg_dist.layers.pretrained import ComponentLoader
from fg_dist.models.hosts.base import HostContext, HostInputs
from fg_dist.models.hosts.lsd import Lsd
from fg_dist.models.hosts.slot_diffusion import SlotDiffusion, SlotDiffusionConfig
from fg_dist.training.fusion.frozen import FrozenNetworks
from fg_dist.training.vqvae import VqvaeTask
from fg_dist.utils.errors import InputError


def count_parameters(module):
    return sum(x.numel() for x in module.parameters())


def test_published_configs_match_official_parameter_counts():
    with torch.device("meta"):
        vqvae = VqvaeTask(build_config("vqvae", "--preset=coco", "--perceptual=0")).model
        pretrained = ComponentLoader({"autoencoder": {**vqvae.config, "_class_name": "VQModel"}})
        backbone = Backbone(BackboneConfig("vit_small_patch8_224.dino"), pretrained=False)
        host = SlotDiffusion(SlotDiffusionConfig(), HostContext(7, 224, backbone, pretrained))
        lsd = Lsd(
            build_config("fusion", "--preset=coco").model.hosts["lsd"], HostContext(7, 256, None, pretrained)
        )
        tokens = lsd.encode(HostInputs(None, None, image=torch.empty(1, 3, 256, 256))).tokens
    assert (
        count_parameters(host.unet),
        count_parameters(vqvae.encoder),
        count_parameters(vqvae.decoder),
    ) == (
        135_046_147,
        5_594_051,
        8_251_523,
    )
    assert tokens.shape == (1, 64**2, 192)


def test_vqvae_with_lpips_resumes_and_loads_as_autoencoder(tiny_flags, shards, tmp_path, monkeypatch):
    # Put random VGG-16 weights in torchvision's cache. LPIPS never reads the classifier.
    with torch.device("meta"):
        shapes = torchvision.models.vgg16().state_dict()
    weights = {
        name: 0.05 * torch.randn(x.shape) if "features" in name else torch.zeros(()).expand(x.shape)
        for name, x in shapes.items()
    }
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(
        weights, tmp_path / "hub/checkpoints" / torchvision.models.VGG16_Weights.DEFAULT.url.split("/")[-1]
    )

    flags = ["--preset=small", f"--data.train={shards / 'train'}", "--perceptual=1", "--batch_size=2"]
    flags += ["--steps=2", "--checkpoint_every=1", "--precision=fp32"]
    uninterrupted = train("vqvae", tmp_path / "uninterrupted", *flags)
    resumed = shutil.copytree(uninterrupted, tmp_path / "resumed")
    truncate_run(resumed, 1)
    assert_same_state(train("vqvae", resumed, *flags, f"--data.val={shards / 'val'}"), uninterrupted)
    for line in load_metrics(resumed):
        assert 0 < line["lpips"] == pytest.approx(line["loss"] - line["l1"] - line["codes"], abs=1e-4)
    assert load_results(resumed)["val"]["psnr"] > 5
    fusion_flags = ["--host=slot_diffusion", f"--slot_diffusion.autoencoder={resumed}", "--mode=none"]
    assert isinstance(build_fusion_task(*tiny_flags["fusion"], *fusion_flags).model.host, SlotDiffusion)
    loaded = ComponentLoader().load("autoencoder", str(resumed))
    assert torch.equal(
        loaded.encoder.conv_in.weight, load_last_state(resumed)["task/model.encoder.conv_in.weight"]
    )


def test_stable_lsd_embeds_frozen_pipeline(tiny_flags, host_flags, stable_diffusion, shards, tmp_path):
    pipeline = shutil.copytree(stable_diffusion, tmp_path / "pipeline")
    flags = [*tiny_flags["fusion"], *host_flags["stable_lsd"], "--mode=none", f"--lsd.pipeline={pipeline}"]
    output_directory = train("fusion", tmp_path / "run", *flags, "--steps=2")
    original = load_file(pipeline / "unet/diffusion_pytorch_model.safetensors")
    shutil.rmtree(pipeline)
    host = fg_dist.load(output_directory, device="cpu").model.host
    torch.testing.assert_close(host.unet.state_dict(), original, atol=0, rtol=0)
    assert host.scheduler.config.prediction_type == "v_prediction"
    assert str(tmp_path).encode() not in (output_directory / "model.safetensors").read_bytes()
    (visualization,) = EventAccumulator(str(output_directory / "tensorboard")).Reload().Images("masks")
    assert visualization.height // 64 == 5  # The image, three sets of masks, and the reconstruction.


@pytest.mark.slow
def test_unet_rate_applies_under_zero(tiny_flags, host_flags, tmp_path):
    flags = [*tiny_flags["fusion"], *host_flags["slot_diffusion"], "--mode=none", "--steps=3"]
    flags += ["--optimizer.name=sgd", "--optimizer.lr=0.1", "--checkpoint_every=1", "--keep_checkpoints=3"]
    double_rate_run, base_rate_run = (
        train("fusion", tmp_path / x, *flags, f"--slot_diffusion.unet_rate={x}") for x in "21"
    )
    biases = [
        load_file(min(x.glob("checkpoints/step-*")))["task/model.host.unet.conv_out.bias"]
        for x in (double_rate_run, base_rate_run)
    ]
    assert biases[1].all() and torch.equal(biases[0], 2 * biases[1])  # The bias is initialized to zero.

    resumed = shutil.copytree(double_rate_run, tmp_path / "moved")
    truncate_run(resumed, 1)
    run_process(
        build_launch_command("fusion", *flags, f"--out={resumed}", launcher=get_engine_flags("zero2"))
    )
    assert_same_state(resumed, double_rate_run, atol=1e-5)


@pytest.mark.parametrize("host", ["slot_diffusion", "lsd"])
def test_cached_latents_train_to_same_weights(host, tiny_flags, host_flags, tmp_path, monkeypatch):
    flags = [*tiny_flags["fusion"], *host_flags[host], "--mode=none", "--steps=2", "--optimizer.name=sgd"]
    uncached = train("fusion", tmp_path / "uncached", *flags, "--token_cache=never")
    flags += ["--token_cache=always", f"--token_folder={tmp_path / 'tokens'}"]
    assert_same_state(train("fusion", tmp_path / "writer", *flags), uncached, atol=1e-5)

    # A complete cache replaces the autoencoder in every training step.
    compute_outputs, batch_keys = FrozenNetworks.compute_outputs, []
    monkeypatch.setattr(
        FrozenNetworks,
        "compute_outputs",
        lambda self, x: batch_keys.append(set(x)) or compute_outputs(self, x),
    )
    assert_same_state(train("fusion", tmp_path / "reader", *flags), tmp_path / "writer")
    assert "latents" in batch_keys[-1] and ("pixels" in batch_keys[-1]) == (host == "lsd")


def test_sweep_rejects_missing_vqvae(run_failing_cli, tmp_path):
    overrides = f"{{host: slot_diffusion, mode: none, slot_diffusion.autoencoder: {tmp_path}}}"
    (tmp_path / "sweep.yaml").write_text(f"out: {tmp_path / 'runs'}\nsettings: {overrides}")
    assert "cannot load the autoencoder" in run_failing_cli("sweep", tmp_path / "sweep.yaml")
    assert not (tmp_path / "runs").exists()


def test_invalid_diffusion_config_is_rejected(tiny_flags, stable_diffusion, tmp_path, monkeypatch):
    def build_task(*flags):
        build_fusion_task(*tiny_flags["fusion"], "--mode=none", *flags)

    for flags, message in [
        (["--host=slot_diffusion"], "launch/vqvae.py"),
        (["--host=lsd", f"--lsd.autoencoder={tmp_path}"], "cannot load the autoencoder"),
        (["--host=lsd", f"--lsd.autoencoder={stable_diffusion / 'unet'}"], "contains a UNet2DConditionModel"),
        (["--lsd.widths=[50]"], "divisible by num_heads"),
    ]:
        with pytest.raises(InputError, match=message):
            build_task(*flags)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(InputError, match=r"fg-dist\[diffusion\]"):
        build_task("--host=lsd")
