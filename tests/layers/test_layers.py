import copy

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from fg_dist import SlotAttention
from fg_dist.layers.backbone import Backbone, BackboneConfig, FrozenBackbone
from fg_dist.layers.decoders import DecoderLayer, MlpDecoder, TransformerDecoder
from fg_dist.layers.low_precision import LinearGelu, cast_frozen_copy
from fg_dist.layers.matching import assign_by_subsets, solve_assignment
from fg_dist.utils.errors import InputError

VIT_NAME = "vit_small_patch16_224.dino"


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def test_backbone_matches_timm_vit():
    backbone, vit = (
        Backbone(BackboneConfig(VIT_NAME), pretrained=True),
        timm.create_model(VIT_NAME, pretrained=True).eval(),
    )
    images, attentions = torch.rand(2, 3, 224, 224), []
    vit.norm = nn.Identity()
    vit.blocks[-1].attn.fused_attn = False
    vit.blocks[-1].attn.attn_drop.register_forward_hook(
        lambda _module, _input, output: attentions.append(output)
    )
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = vit.forward_features((images - mean) / std)[:, 1:]
    cls_attention = attentions[0][:, :, 0, 1:].mean(dim=1)

    trunk = backbone.train().forward_trunk(images)
    torch.testing.assert_close(backbone.compute_features(trunk), expected, atol=1e-3, rtol=1e-4)
    assert torch.equal(
        backbone.compute_salient_mask(trunk), cls_attention > cls_attention.mean(dim=1, keepdim=True)
    )
    assert not any(p.requires_grad for p in backbone.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("vit_small_patch14_reg4_dinov2.lvd142m", 50),
        ("vit_base_patch16_224.mae", 32),
        ("vit_wee_patch16_reg1_gap_256", 50),
    ],
)
def test_other_vits_load_and_run_at_any_size(name, size, tmp_path):
    vit = timm.create_model(name, num_classes=0, dynamic_img_size=True).eval()
    torch.save({"model": vit.state_dict()}, tmp_path / "weights.pth")
    backbone, images = (
        Backbone(BackboneConfig(name, str(tmp_path / "weights.pth")), pretrained=True),
        torch.rand(2, 3, size, size),
    )
    rounded_size, vit.norm = backbone.get_grid_size(size) * backbone.patch_size, nn.Identity()
    assert abs(rounded_size - size) <= backbone.patch_size / 2
    resized = nn.functional.interpolate(images, rounded_size, mode="bilinear", antialias=True)
    expected = vit.forward_features((resized - backbone.pixel_mean) / backbone.pixel_std)[
        :, vit.num_prefix_tokens :
    ]
    trunk = backbone.forward_trunk(images)
    torch.testing.assert_close(backbone.compute_features(trunk), expected)
    assert (
        backbone.compute_salient_mask(trunk).shape
        == expected.shape[:2]
        == (2, backbone.get_grid_size(size) ** 2)
    )


def test_incomplete_weights_are_rejected(dino_weights, tmp_path):
    weights = load_file(dino_weights)
    del weights["blocks.3.mlp.fc1.weight"]
    save_file(weights, tmp_path / "part.safetensors")
    with pytest.raises(InputError, match=r"blocks\.3\.mlp\.fc1\.weight"):
        Backbone(BackboneConfig(VIT_NAME, str(tmp_path / "part.safetensors")), pretrained=True)


def test_slot_attention_matches_equations():
    module, tokens, slots = SlotAttention(5, 8, 16), torch.randn(1, 9, 5), torch.randn(1, 3, 8)
    result = module(tokens, slots)
    normed, slots = module.norm_tokens(tokens[0]), slots[0]
    for _ in range(3):
        attention = (module.to_keys(normed) @ module.to_queries(module.norm_slots(slots)).T / 8**0.5).softmax(
            1
        )
        weights = (attention + 1e-8) / (attention + 1e-8).sum(0)
        slots = module.gru(weights.T @ module.to_values(normed), slots)
        slots = slots + module.mlp(module.norm_mlp(slots))
    torch.testing.assert_close((result.slots[0], result.attention[0]), (slots, attention))


def test_shortcut_passes_last_gradient_to_initial_slots():
    without_shortcut, tokens = SlotAttention(5, 8, 16, update="add"), torch.randn(2, 9, 5)
    with_shortcut, start = copy.deepcopy(without_shortcut), torch.randn(2, 3, 8, requires_grad=True)
    with_shortcut.shortcut = True
    torch.testing.assert_close(with_shortcut(tokens, start), without_shortcut(tokens, start), rtol=0, atol=0)

    without_shortcut.num_iterations = 2
    before_last = without_shortcut(tokens, start).slots.detach().requires_grad_()
    without_shortcut.num_iterations = 1
    torch.testing.assert_close(
        torch.autograd.grad(with_shortcut(tokens, start).slots.square().sum(), start),
        torch.autograd.grad(without_shortcut(tokens, before_last).slots.square().sum(), before_last),
    )


@pytest.mark.parametrize("depth", [1, 3])
def test_mlp_decoder_matches_published_form(depth):
    decoder = MlpDecoder(8, 6, 10, hidden_width=16, depth=depth).double()
    for parameter in decoder.parameters():
        nn.init.normal_(parameter, std=0.3)
    slots = torch.randn(2, 3, 8, dtype=torch.float64)
    slot_outputs = decoder.mlp(slots[:, :, None] + decoder.positions)
    masks = slot_outputs[..., -1].softmax(dim=1)
    expected, actual = (masks[..., None] * slot_outputs[..., :-1]).sum(dim=1), decoder(slots, None)
    tolerances = {"atol": 1e-5, "rtol": 1e-5, "check_dtype": False}
    torch.testing.assert_close(tuple(actual), (expected, masks), **tolerances)
    torch.testing.assert_close(
        *(
            torch.autograd.grad(x.square().sum(), list(decoder.parameters()))
            for x in (actual.features, expected)
        ),
        **tolerances,
    )


def test_decoder_layer_matches_pytorch():
    layer, tokens, slots = DecoderLayer(12, 24, 3), torch.randn(2, 7, 12), torch.randn(2, 4, 12)
    for parameter in layer.parameters():  # Zero-initialized biases would mask errors.
        parameter.data += 0.1 * torch.randn_like(parameter)
    expected = nn.TransformerDecoderLayer.forward(layer, tokens, slots, torch.ones(7, 7).triu(1).bool())
    torch.testing.assert_close(layer(tokens, slots)[0], expected)
    torch.testing.assert_close(
        layer.attend_to_slots(tokens, slots)[1].mean(dim=2), layer.multihead_attn(tokens, slots, slots)[1]
    )


@pytest.mark.parametrize("training", [False, True])
def test_transformer_decoder_is_causal(training):
    decoder = TransformerDecoder(8, 12, hidden_width=24, depth=2, num_heads=3).train(training)
    slots, target = torch.randn(1, 4, 8), torch.randn(1, 9, 12)
    altered = target.clone()
    altered[:, 5] += torch.randn(12)
    with torch.set_grad_enabled(training):
        first, second = decoder(slots, target), decoder(slots, altered)
    assert (first.features != second.features).any(dim=-1)[0].tolist() == [False] * 6 + [True] * 3
    torch.testing.assert_close(first.masks.sum(dim=1), torch.ones(1, 9))


@given(st.integers(1, 9), st.integers(0, 999), st.booleans())
def test_subset_matching_equals_scipy_total(num_slots, seed, has_ties):
    scores = torch.randn(3, num_slots, num_slots, generator=torch.Generator().manual_seed(seed))
    scores = scores.round() if has_ties else scores
    actual, expected = assign_by_subsets(scores), solve_assignment(scores)
    assert torch.equal(actual.sort().values, torch.arange(num_slots).expand(3, -1))
    totals = [scores.gather(2, columns[..., None]).sum(dim=(1, 2)) for columns in (actual, expected)]
    torch.testing.assert_close(*totals)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_frozen_copy_is_as_accurate_as_autocast(dtype, tiny_vit, gpu):
    backbone = Backbone(BackboneConfig("test_vit", str(tiny_vit)), pretrained=True).to("cuda")
    images = torch.rand(4, 3, 64, 64, generator=torch.Generator().manual_seed(0)).to("cuda")
    fp32_tokens, frozen_copy = backbone.forward_trunk(images), cast_frozen_copy(backbone, dtype)
    with torch.autocast("cuda", dtype):
        copy_error, autocast_error = (
            (x.forward_trunk(images) - fp32_tokens).norm().item() for x in (frozen_copy, backbone)
        )
    assert 0 < copy_error < 1.2 * autocast_error
    assert sum(isinstance(x, LinearGelu) for x in frozen_copy.modules()) == backbone.depth


@pytest.mark.gpu
def test_bf16_trunk_keeps_fp32_weights(tiny_vit, gpu):
    backbone = Backbone(BackboneConfig("test_vit", str(tiny_vit)), pretrained=True).to("cuda")
    images = torch.rand(4, 3, 64, 64, generator=torch.Generator().manual_seed(0)).to("cuda")
    fp32_tokens, names = (
        [backbone.forward_trunk(images, depth) for depth in (-1, 2)],
        list(backbone.state_dict()),
    )
    frozen_backbone = FrozenBackbone(backbone, torch.bfloat16)
    for depth, expected in zip((-1, 2), fp32_tokens, strict=True):
        assert 0 < (frozen_backbone.forward_trunk(images, depth) - expected).norm() < 0.01 * expected.norm()
    assert {name: x.dtype for name, x in backbone.state_dict().items()} == dict.fromkeys(names, torch.float32)
