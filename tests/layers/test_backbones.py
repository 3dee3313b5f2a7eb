"""Third-party weights reproduce the features of their own implementation, or are rejected."""

import copy
from argparse import Namespace

import pytest
import timm
import torch
from helpers import load_results, train
from safetensors.torch import load_file, save_file

import fg_dist
from fg_dist.layers.backbone import Backbone, BackboneConfig, FrozenBackbone
from fg_dist.utils.errors import InputError

DINOV3 = "vit_tiny_patch16_dinov3_qkvb"


def create_random_vit(name, path):
    torch.manual_seed(0)
    vit = timm.create_model(name, num_classes=0, dynamic_img_size=True).eval()
    for parameter in vit.parameters():  # Layer scale and zero biases would otherwise mask errors.
        parameter.data += 0.05 * torch.randn_like(parameter)
    save_file(vit.state_dict(), path)
    return vit, Backbone(BackboneConfig(name, str(path)), pretrained=True)


@pytest.mark.parametrize(("name", "grid"), [(DINOV3, 6), ("vit_tiny_r_s16_p8_224", 3)])
def test_dinov3_and_hybrid_features_match_timm(name, grid, tmp_path):
    vit, backbone = create_random_vit(name, tmp_path / "weights.safetensors")
    images = torch.rand(2, 3, 96, 96)
    attentions = []
    (attn := vit.blocks[-1].attn).fused_attn = False
    attn.attn_drop.register_forward_hook(lambda _module, _input, x: attentions.append(x))
    expected = vit.forward_features((images - backbone.pixel_mean) / backbone.pixel_std)
    features = backbone.compute_features(trunk := backbone.forward_trunk(images))
    assert backbone.get_grid_size(96) ** 2 == features.shape[1] == grid**2
    torch.testing.assert_close(vit.norm(features), expected[:, -(grid**2) :], atol=1e-4, rtol=1e-4)
    attention = attentions[0][:, :, 0, -(grid**2) :].mean(dim=1)
    assert torch.equal(backbone.compute_salient_mask(trunk), attention > attention.mean(dim=1, keepdim=True))
    frozen_backbone = FrozenBackbone(backbone, torch.bfloat16)
    assert 0 < (frozen_backbone.forward_trunk(images) - trunk).norm() < 0.05 * trunk.norm()


@pytest.mark.gpu
def test_rope_angles_are_cached_without_synchronization(gpu):
    backbone, images = Backbone(BackboneConfig(DINOV3), pretrained=False), torch.rand(1, 3, 48, 48)
    names, expected = list(backbone.state_dict()), backbone.forward_trunk(images, 1)
    block = copy.deepcopy(backbone).to("cuda").vit.blocks[0]
    tokens = backbone.forward_trunk(images, 0).to("cuda")
    if gpu:
        gpu.synchronizations.clear()
    actual = block(tokens)
    assert not gpu or not gpu.synchronizations
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-3, rtol=1e-3)
    for size in (3, 2):
        angles = block._get_angles(block.num_prefix_tokens + size**2)
        assert angles.is_cuda and angles is block._get_angles(block.num_prefix_tokens + size**2)
        torch.testing.assert_close(angles.cpu(), backbone.vit.rope.get_embed((size, size)))
    assert list(backbone.state_dict()) == names


def test_rotary_blocks_share_one_compiled_graph():
    backbone, images = Backbone(BackboneConfig(DINOV3), pretrained=False), torch.rand(1, 3, 48, 48)
    tokens, graphs = backbone.forward_trunk(images, 0), []
    apply_block = torch.compile(
        lambda block, x: block(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for block in backbone.vit.blocks[:2]:
        before, expected, after = apply_block(block, tokens), block(tokens), apply_block(block, tokens)
        assert torch.equal(before, expected) and torch.equal(after, expected)
    assert len(graphs) == 1


@pytest.mark.slow
def test_both_stages_train_with_dinov3_on_gpu(short_flags, small_val, gpu, tmp_path):
    create_random_vit(DINOV3, weights := tmp_path / "weights.safetensors")
    backbone_flags = [
        f"--backbone.name={DINOV3}",
        f"--backbone.weights={weights}",
        "--steps=1",
        "--kernel=reference",
    ]
    indicator = train("indicator", tmp_path / "indicator", *short_flags["indicator"], *backbone_flags)
    spot_flags = [
        "--host=spot",
        "--spot.tuned_blocks=2",
        f"--indicator={indicator}",
        f"--data.val={small_val}",
    ]
    fused = train("fusion", tmp_path / "fusion", *short_flags["fusion"], *backbone_flags, *spot_flags)
    assert load_results(fused)["val"]["images"] == 3
    assert fg_dist.load(fused).segment(torch.rand(3, 40, 50))[0].labels.shape == (40, 50)


def test_dino_checkpoint_loads_teacher(dino_weights, tmp_path):
    tensors = load_file(dino_weights)
    teacher = {f"backbone.{name}": x for name, x in tensors.items()} | {"head.mlp.0.weight": torch.ones(2, 2)}
    student = {"module.backbone.cls_token": torch.zeros(1)}
    torch.save({"student": student, "teacher": teacher, "args": Namespace(lr=1)}, tmp_path / "checkpoint.pth")
    config = BackboneConfig("vit_small_patch16_224.dino", str(tmp_path / "checkpoint.pth"))
    torch.testing.assert_close(Backbone(config, pretrained=True).vit.state_dict(), tensors, atol=0, rtol=0)


def test_mismatched_patch_size_is_rejected(dino_flags, tmp_path):
    with pytest.raises(InputError, match=r"vit_small_patch8_224\.dino .*patch size is 16 px; expected 8 px"):
        train("indicator", tmp_path, *dino_flags["indicator"], "--backbone.name=vit_small_patch8_224.dino")
