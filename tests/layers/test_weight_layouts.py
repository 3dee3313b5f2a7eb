"""`backbone.weights` in the layouts of transformers and of DINOv2's trainer."""

import json
import re

import pytest
import timm
import torch
import transformers
from helpers import create_noise_image, train

import fg_dist
from fg_dist.layers.backbone import Backbone, BackboneConfig
from fg_dist.utils.errors import InputError

DEPTH = 2
TINY = {"hidden_size": 64, "num_attention_heads": 2, "image_size": 48}
DINOV2 = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 42, "patch_size": 14}
DINOV3 = {"num_register_tokens": 4}
CASES = {
    "vit": ("test_vit", "ViTModel", TINY | {"intermediate_size": 192, "layer_norm_eps": 1e-6}),
    "dinov2": ("vit_small_patch14_dinov2", "Dinov2Model", DINOV2),
    "dinov2-patch16": ("test_vit", "Dinov2ForImageClassification", TINY | {"patch_size": 16, "mlp_ratio": 3}),
    "dinov2-registers": ("vit_small_patch14_reg4_dinov2", "Dinov2WithRegistersModel", DINOV2),
    "dinov2-swiglu": ("vit_giant_patch14_dinov2", "Dinov2Model", DINOV2 | {"use_swiglu_ffn": True}),
    "dinov3": ("vit_small_patch16_dinov3_qkvb", "DINOv3ViTModel", DINOV3),
    "dinov3-swiglu": (
        "vit_small_plus_patch16_dinov3_qkvb",
        "DINOv3ViTModel",
        DINOV3 | {"use_gated_mlp": True, "hidden_act": "silu"},
    ),
}


@pytest.fixture(autouse=True)
def shallow_architectures(monkeypatch):
    create_model = timm.create_model

    def create_shallow_model(name, **options):
        sizes = {"embed_dim": 384, "num_heads": 6} if "giant" in name else {}
        return create_model(name, depth=DEPTH, **sizes, **options)

    monkeypatch.setattr(timm, "create_model", create_shallow_model)


def randomize_weights(model):
    """Add noise to all parameters, since zero biases and unit scales would mask a misplaced tensor."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def build_transformers_model(case, **overrides):
    _, class_name, values = CASES[case]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(num_hidden_layers=DEPTH, **values | overrides)
    return randomize_weights(model_class(config))


def load_backbone(case, path):
    return Backbone(BackboneConfig(CASES[case][0], str(path)), pretrained=True)


def assert_same_features(backbone, model):
    size, encoder = 3 * backbone.patch_size, getattr(model, "dinov2", model)
    images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    expected = encoder((images - backbone.pixel_mean) / backbone.pixel_std).last_hidden_state
    actual = backbone.vit.norm(backbone.compute_features(backbone.forward_trunk(images)))
    torch.testing.assert_close(actual, expected[:, -9:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_features_match_transformers(case, tmp_path):
    model = build_transformers_model(case)
    model.save_pretrained(tmp_path / "single")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="200KB" if "test" in CASES[case][0] else "8MB")
    torch.save(model.state_dict(), tmp_path / "state.pt")  # Its names differ from the saved ones.
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 1
    for name in ("single", "single/model.safetensors", "sharded", "state.pt"):
        assert_same_features(load_backbone(case, tmp_path / name), model)


def test_chunked_teacher_checkpoint_matches_timm(tmp_path):
    name = "vit_small_patch14_dinov2"
    vit = randomize_weights(timm.create_model(name, img_size=42))
    teacher = {
        re.sub(r"blocks\.(\d+)", r"blocks.\1.\1", f"backbone.{key}"): x for key, x in vit.state_dict().items()
    }
    teacher |= {"backbone.mask_token": torch.zeros(1, 384), "dino_head.mlp.0.weight": torch.ones(2, 2)}
    torch.save({"teacher": teacher}, path := tmp_path / "teacher_checkpoint.pth")
    backbone, images = Backbone(BackboneConfig(name, str(path)), pretrained=True), torch.rand(1, 3, 42, 42)
    expected = vit.forward_features((images - backbone.pixel_mean) / backbone.pixel_std)[:, 1:]
    torch.testing.assert_close(
        backbone.vit.norm(backbone.compute_features(backbone.forward_trunk(images))), expected
    )


def test_trained_model_keeps_position_grid_and_normalization(tiny_flags, tmp_path):
    (model := build_transformers_model("vit")).save_pretrained(weights := tmp_path / "weights")
    normalization = {"image_mean": [0.25, 0.5, 0.75], "image_std": [0.5, 1, 2]}
    (weights / "preprocessor_config.json").write_text(json.dumps(normalization))
    run = train(
        "indicator", tmp_path / "run", *tiny_flags["indicator"], f"--backbone.weights={weights}", "--steps=1"
    )
    segmenter = fg_dist.load(run, device="cpu", precision="fp32")
    backbone = segmenter.model.backbone
    assert [x.flatten().tolist() for x in (backbone.pixel_mean, backbone.pixel_std)] == [
        *normalization.values()
    ]
    assert_same_features(backbone, model)
    assert not any(x.requires_grad for x in backbone.parameters())
    assert segmenter.segment(create_noise_image(30, 20))[0].labels.shape == (20, 30)


@pytest.mark.parametrize(
    ("case", "overrides", "message"),
    [
        ("vit", {"num_attention_heads": 4}, "num_attention_heads=4; expected 2"),
        ("vit", {"hidden_act": "relu"}, "hidden_act=relu; expected gelu"),
        ("vit", {"patch_size": 8}, "patch size is 8 px; expected 16 px"),
        ("vit", {"intermediate_size": 32}, "is incompatible with test_vit"),
        ("dinov3", {"rope_theta": 10.0}, "rope_theta=10.0"),
        ("dinov3", {"key_bias": True}, "nonzero key bias"),
    ],
)
def test_mismatched_architecture_is_rejected(case, overrides, message, tmp_path):
    build_transformers_model(case, **overrides).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        load_backbone(case, tmp_path)


def test_dinov3_without_biases_accepts_only_zero_biases(tmp_path, capsys):
    model, config = (
        build_transformers_model("dinov3"),
        BackboneConfig("vit_small_patch16_dinov3", str(tmp_path)),
    )
    model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="dinov3_qkvb"):
        Backbone(config, pretrained=True)
    for name, parameter in model.named_parameters():
        if name.endswith(("q_proj.bias", "v_proj.bias")):
            parameter.data.zero_()
    model.save_pretrained(tmp_path)
    capsys.readouterr()
    assert_same_features(Backbone(config, pretrained=True), model)
    assert not capsys.readouterr().out


def test_directory_without_weights_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"has none of model\.safetensors"):
        load_backbone("vit", tmp_path)
