import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fg_dist.layers import winograd

SHAPES = st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(1, 60), st.integers(1, 60))


def assert_same_outputs_and_gradients(actual, expected, inputs):
    gradient = torch.randn_like(expected)
    results = [(x, *torch.autograd.grad(x, inputs, gradient)) for x in (actual, expected)]
    for actual_tensor, expected_tensor in zip(*results, strict=True):
        tolerance = 1e-4 * expected_tensor.abs().max().item()
        torch.testing.assert_close(actual_tensor, expected_tensor, atol=tolerance, rtol=0)


def create_inputs(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@given(SHAPES, st.sampled_from([3, 5]))
def test_convolution_equals_the_direct_one(shape, kernel_size):
    inputs = create_inputs(shape, (2, shape[1], kernel_size, kernel_size), (2,))
    assert_same_outputs_and_gradients(
        winograd.convolve_maps(*inputs), F.conv2d(*inputs, padding="same"), inputs
    )


@given(SHAPES, st.sampled_from([1, 2]))
def test_transposed_convolution_equals_the_direct_one(shape, padding):
    inputs = create_inputs(shape, (shape[1], 2, 5, 5), (2,))
    expected = F.conv_transpose2d(*inputs, 2, padding, 1)[..., : 2 * shape[2], : 2 * shape[3]]
    assert_same_outputs_and_gradients(winograd.convolve_maps_transposed(*inputs, padding), expected, inputs)


@pytest.mark.parametrize(
    ("options", "is_converted"),
    [
        ({}, True),
        ({"bias": False}, True),
        ({"kernel_size": 5, "padding": 2}, True),
        ({"out_channels": 8}, False),
        ({"padding": 0}, False),
        ({"stride": 2}, False),
        ({"dilation": 2}, False),
        ({"groups": 2, "in_channels": 128}, False),
        ({"padding_mode": "reflect"}, False),
    ],
)
def test_conversion_preserves_a_layer(options, is_converted):
    layer = nn.Conv2d(**{"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1} | options)
    winograd.enable_winograd(converted := copy.deepcopy(layer))
    (maps,) = create_inputs((2, layer.in_channels, 16, 16))
    actual, expected = converted(maps), layer(maps)
    assert torch.equal(actual, expected) != is_converted
    assert_same_outputs_and_gradients(actual.relu_(), expected * (actual > 0), [maps])


def test_autocast_and_export_use_the_direct_convolution():
    winograd.enable_winograd(layer := nn.Conv2d(64, 64, 3, padding=1))
    maps = torch.randn(1, 64, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(maps).dtype == torch.bfloat16
    nodes = torch.export.export(layer, (maps,)).graph.nodes
    assert [node.target for node in nodes if node.op == "call_function"] == [torch.ops.aten.conv2d.default]
