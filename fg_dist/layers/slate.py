"""SLATE's transformer decoder and weight initialisation, which SPOT reuses."""

from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from fg_dist.layers.decoders import DecoderLayer, Decoding


class SlateDecoder(nn.Module):
    """Causal pre-LN layers without biases in their attention, and a final norm."""

    def __init__(self, width: int, *, depth: int, num_heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        create_layer = partial(DecoderLayer, attention_bias=False, dropout=dropout)
        layers = [create_layer(width, 4 * width, num_heads, norm_stream=index == 0) for index in range(depth)]
        self.layers = nn.ModuleList(layers)
        self.norm = nn.LayerNorm(width)
        initialise_weights(self)
        for layer in layers:
            nn.init.kaiming_uniform_(layer.linear1.weight)
            for output in (layer.self_attn.out_proj, layer.multihead_attn.out_proj, layer.linear2):
                nn.init.xavier_uniform_(output.weight, gain=(3 * depth) ** -0.5)

    def forward(self, tokens: Tensor, slots: Tensor) -> Decoding:
        """Decode `tokens`. The masks are the last layer's cross-attention, averaged over heads."""
        for layer in self.layers:
            tokens, attention = layer(tokens, slots)
        return Decoding(self.norm(tokens), attention.mean(dim=2).mT)


def initialise_gru(gru: nn.GRUCell) -> None:
    nn.init.xavier_uniform_(gru.weight_ih)
    nn.init.orthogonal_(gru.weight_hh)
    nn.init.zeros_(gru.bias_ih)
    nn.init.zeros_(gru.bias_hh)


def initialise_weights(module: nn.Module) -> None:
    """Use Xavier weights and zero biases, but Kaiming before a ReLU and orthogonal recurrent weights."""
    for submodule in module.modules():
        if isinstance(submodule, nn.Linear):
            nn.init.xavier_uniform_(submodule.weight)
            if submodule.bias is not None:
                nn.init.zeros_(submodule.bias)
        elif isinstance(submodule, nn.MultiheadAttention):
            for weight in submodule.in_proj_weight.detach().chunk(3):
                nn.init.xavier_uniform_(weight)
        elif isinstance(submodule, nn.GRUCell):
            initialise_gru(submodule)
    for submodule in module.modules():
        for layer, next_layer in pairwise(submodule if isinstance(submodule, nn.Sequential) else ()):
            if isinstance(layer, nn.Linear) and isinstance(next_layer, nn.ReLU):
                nn.init.kaiming_uniform_(layer.weight)
