"""The interface of a host: a slot model into which the indicator can be fused."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data_shards.reader import Sample, Split
from fg_dist.layers.backbone import Backbone
from fg_dist.layers.merging import NumMasks
from fg_dist.layers.pretrained import ComponentLoader
from fg_dist.layers.slot_attention import SlotAttention
from fg_dist.models.hosts.config import HostConfig
from fg_dist.transforms.one_view import View


def require_tensor(tensor: Tensor | None) -> Tensor:
    """Narrow the type of an optional input that the caller's config has requested."""
    assert tensor is not None
    return tensor


@dataclass
class HostContext:
    """The model-level values from which a host is built."""

    num_slots: int
    image_size: int
    backbone: Backbone | None
    pretrained: ComponentLoader = field(default_factory=ComponentLoader)

    @property
    def vit(self) -> Backbone:
        """The frozen ViT. It exists if the host's config `reads_features`."""
        assert self.backbone
        return self.backbone

    @property
    def grid(self) -> int:
        """The number of patches along each axis of the image."""
        return self.vit.get_grid_size(self.image_size)


class Draws(NamedTuple):
    """An image's random numbers. The loader samples them, so that they are independent of batching."""

    noise: Tensor
    integer: Tensor


class Observation(NamedTuple):
    """A host's inputs that depend only on the pixels, and on no trainable weight or random number."""

    image: Tensor | None = None
    latents: Tensor | None = None


class SeedTargets(NamedTuple):
    """Q training seeds for each image, and the pseudo-mask under each."""

    seeds: Tensor
    """Token indices (B, Q)."""
    masks: Tensor
    """bool (B, Q, H, W), at the resolution of the host's fine masks."""
    weights: Tensor
    """(B, Q): the weight of each mask's loss. It is 0 for a seed on the background."""
    objectness: Tensor
    """(B, N): the probability that each token lies on an object."""


class HostInputs(NamedTuple):
    """A field is None unless the host has requested it, as its docstring describes."""

    noise: Tensor | None = None
    """Standard normal noise (B, K, D), for sampling the initial slots."""
    random_integer: Tensor | None = None
    """One random number (B,) for each image, below the host's `random_range`."""
    features: Tensor | None = None
    """The frozen ViT's patch features (B, N, C), if the config `reads_features`."""
    keys: Tensor | None = None
    """The attention keys (B, h, w, C) of the ViT's last block, if the config `reads_keys`."""
    pieces: Tensor | None = None
    """Each patch's initial cluster (B, N) among those keys. Training only."""
    foreground: Tensor | None = None
    """The indicator's probability of foreground (B, h, w), if there is an indicator."""
    trunk_tokens: Tensor | None = None
    """The ViT's tokens (B, prefix + N, C) before its last `num_tuned_blocks`, if the host tunes any."""
    image: Tensor | None = None
    """The image (B, 3, size, size) in [0, 1], if the host has a `size`."""
    latents: Tensor | None = None
    """The output of a frozen autoencoder, if the host's `observe` computes it."""
    annotation: Tensor | None = None
    """The weak labels that the host's `annotate` returns. Training only."""
    progress: Tensor | None = None
    """The completed fraction of the run, as a scalar. Training only."""
    pixels: Tensor | None = None
    """The uint8 images (B, 3, H, W). Training, which may read cached tokens, has them only with `targets`."""
    layers: Tensor | None = None
    """The ViT's tokens at the host's `taps`, its features and its keys, normalised: (B, h, w, layers × C)."""
    targets: SeedTargets | None = None
    """The teacher's pseudo-masks, for the `instances` host. Training only."""


@dataclass(frozen=True)
class Encoding:
    """The result of `Host.encode`. A subclass can carry more values to the decoder."""

    tokens: Tensor
    """Normalised tokens (B, grid², token_width)."""


class HostSlots(NamedTuple):
    """The result of `Host.group`."""

    slots: Tensor
    """(B, K, D)"""
    attention: Tensor
    """(B, grid², K), a softmax over the slots."""
    losses: dict[str, Tensor]
    """Any losses that arise while grouping, as in `HostOutput`."""


class HostOutput(NamedTuple):
    """The result of `Host.decode`."""

    losses: dict[str, Tensor]
    """Weighted losses by name, each a mean over images. They are logged separately, and summed.
    A name that collides with another logged value gets the prefix `host_`."""
    masks: Tensor | None
    """The decoder's masks (B, K, grid²), if it has any."""


class Objects(NamedTuple):
    """The result of `Host.find_objects`. Index 0 of K is the background."""

    slots: Tensor
    """(B, K, D)"""
    masks: Tensor
    """Soft masks (B, K, H, W) that sum to one over K."""
    scores: Tensor
    """(B, K)"""
    foreground: Tensor
    """(B, h, w): the probability that each patch lies on an object."""


class Host[E: Encoding](nn.Module, ABC):
    """A host runs `encode`, `group` and `decode`. Fusion follows `encode` or `group`."""

    Config: ClassVar[type[HostConfig]]
    size: int | None = None
    """The size of the host's square input images, if it reads pixels."""
    num_tuned_blocks = 0
    """The number of the ViT's last blocks of which the host trains a copy."""
    taps: Sequence[int] = ()
    """The ascending depths of the ViT's trunk that `HostInputs.layers` includes."""
    random_range: int | None = None
    """The exclusive upper bound of `HostInputs.random_integer`, if the host uses that."""
    _has_decoder_masks = True
    has_ensemble = False
    has_free_sizes = False
    """Whether the host supports any grid shape and any `num_masks`."""
    lr_multipliers: Mapping[str, float] = {}
    """Learning rate multipliers, by parameter name prefix."""

    # The default `group` runs these three.
    encoder: nn.Module
    start: nn.Module
    slot_attention: SlotAttention

    def __init__(self, context: HostContext, *, grid: int, token_width: int, slot_width: int) -> None:
        super().__init__()
        self.num_slots, self.grid = context.num_slots, grid
        self.num_masks: NumMasks = context.num_slots
        """The number of masks to find at test time."""
        self.token_width, self.slot_width = token_width, slot_width

    @property
    def samples_noise(self) -> bool:
        """Whether the host reads `noise` or `random_integer`. If not, they are None in inference."""
        return True

    def draw(self, rng: np.random.Generator) -> Draws:
        noise = rng.standard_normal((self.num_slots, self.slot_width), dtype=np.float32)
        integer = rng.integers(self.random_range) if self.random_range else 0
        return Draws(torch.from_numpy(noise), torch.tensor(integer))

    def annotate(self, sample: Sample, view: View) -> np.ndarray | None:
        """Return the weak labels for one view of a training image, or None. This runs in the loader."""
        return None

    def check_training_data(self, split: Split) -> None:
        """Raise `InputError` if the host cannot train on this split."""

    def observe(self, pixels: Tensor) -> Observation:
        """Compute the inputs of a host with a `size` from uint8 (B, 3, S, S). The result may be cached."""
        return Observation(self.resize_pixels(pixels))

    def resize_pixels(self, pixels: Tensor) -> Tensor:
        """Map uint8 (B, 3, S, S) to (B, 3, size, size) in [0, 1]."""
        return F.interpolate(pixels / 255, self.size, mode="bilinear", antialias=True)

    def keys_to_cluster(self, keys: Tensor) -> Tensor:
        """Transform the ViT's keys (B, h, w, C) before they are clustered into `HostInputs.pieces`."""
        return keys

    @abstractmethod
    def encode(self, inputs: HostInputs) -> E:
        """Turn the features or the image into tokens."""

    def group(self, tokens: Tensor, encoding: E, inputs: HostInputs) -> HostSlots:
        """Bind slots to `tokens`: the encoding's tokens after any feature fusion."""
        grouping = self.slot_attention(self.encoder(tokens), self.start(inputs.noise))
        return HostSlots(grouping.slots, grouping.attention, {})

    @abstractmethod
    def decode(self, slots: Tensor, encoding: E, inputs: HostInputs) -> HostOutput:
        """Reconstruct the target from the slots (B, K, D)."""

    def find_objects(self, tokens: Tensor, encoding: E, inputs: HostInputs) -> Objects:
        """Return scored objects. If the config `finds_objects`, this replaces `group` at test time."""
        raise NotImplementedError

    def masks(self, slots: Tensor, encoding: E, inputs: HostInputs, *, ensemble: bool) -> dict[str, Tensor]:
        """Return the test-time masks by source. The first is reported, or slot attention's if empty."""
        masks = self.decode(slots, encoding, inputs).masks if self._has_decoder_masks else None
        return {} if masks is None else {"decoder": masks}

    def reconstruct(self, slots: Tensor, encoding: E, inputs: HostInputs) -> dict[str, Tensor]:
        """Return images (B, 3, H, W) in [0, 1] to log, by source."""
        return {}
