"""The MLPs written "a→b→c" in the papers."""

from itertools import pairwise

from torch import nn


def mlp(*widths: int, kaiming: bool = False) -> nn.Sequential:
    """Create linear layers with zero biases and a ReLU between consecutive layers.

    PyTorch's default initialisation shrinks the activations at every layer; `kaiming` preserves their scale.
    """
    layers: list[nn.Module] = []
    for output_index, (width_in, width_out) in enumerate(pairwise(widths), 1):
        linear = nn.Linear(width_in, width_out)
        if kaiming and output_index < len(widths) - 1:
            nn.init.kaiming_uniform_(linear.weight)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def reset_linear_layers(*modules: nn.Module) -> None:
    """Apply PyTorch's default initialisation, whose biases are not zero, to each linear layer."""
    for layer in nn.ModuleList(modules).modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
