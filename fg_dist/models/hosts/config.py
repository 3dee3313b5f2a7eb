"""The configs of the built-in hosts."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fg_dist.config.field_types import (
    Count,
    Depth,
    DropoutRate,
    Fraction,
    GridSize,
    InputPath,
    NonNegative,
    VocabularySize,
    Width,
    Widths,
    require_multiples,
)
from fg_dist.config.schema import Values
from fg_dist.layers.config import MIN_INITIAL_CLUSTERS, ClusteredSize, Start
from fg_dist.utils.errors import InputError

LSD_STRIDE = SLATE_STRIDE = 4
ClusterCount = Annotated[int, Field(ge=1, le=MIN_INITIAL_CLUSTERS)]
ClusterCounts = Annotated[list[ClusterCount], Field(min_length=1, max_length=8)]


@dataclass
class HostConfig:
    """A host's config. A field that names a file or directory must have the type `InputPath`."""

    weight_layout_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that `--init_from` cannot change although no shape depends on them, such as head counts."""

    @property
    def reads_features(self) -> bool:
        """Whether the host reads the frozen ViT's features."""
        return True

    @property
    def reads_keys(self) -> bool:
        """Whether the host also reads the attention keys of the ViT's last block."""
        return False

    @property
    def finds_objects(self) -> bool:
        """Whether the host learns from a teacher's pseudo-masks, and predicts objects with scores."""
        return False

    @property
    def inference_size(self) -> int | None:
        """The image size at inference, if it differs from the training size. This needs `has_free_sizes`."""
        return None

    @property
    def learns_start(self) -> bool:
        """Whether each slot has a separate learned initial vector. Sampled slots are exchangeable."""
        return getattr(self, "start", None) == "learned"

    @property
    def sources(self) -> dict[str, str | None]:
        """The sources of the host's pretrained modules, by their kind in `layers/pretrained.py`."""
        return {}

    @classmethod
    def preset_sections(cls, values: Values, *, has_teacher: bool) -> list[str]:
        """Return the preset sections that override the one with the host's name.

        `values` holds this config's defaults, with the overrides of the user and of a parent run.
        """
        return []


@dataclass
class _SlotFields(HostConfig):
    slot_width: Width = 256
    """Width of each slot."""
    num_iterations: Depth = 3
    """Number of iterations of slot attention."""


@dataclass
class _SlotMlpFields(_SlotFields):
    slot_hidden_width: Width = 1024
    """Hidden width of the MLP in slot attention."""


@dataclass
class _SlotStartFields(HostConfig):
    start: Start = "gaussian"
    """Whether the initial slots are sampled, or learned with SPOT's straight-through gradient."""


@dataclass
class DinosaurConfig(_SlotStartFields, _SlotMlpFields):
    """The DINOSAUR host."""

    weight_layout_fields = ("num_heads",)

    decoder: Literal["transformer", "mlp"] = "transformer"
    """Decoder that reconstructs the features: an autoregressive transformer, or an MLP."""
    mlp_width: Width = 2048
    """Width of the MLP decoder's hidden layers."""
    mlp_depth: Depth = 3
    """Number of hidden layers in the MLP decoder."""
    mlp_init: Literal["pytorch", "kaiming"] = "pytorch"
    """Weight initialisation of the MLP decoder. Kaiming converges sooner, which matters in a short run."""
    transformer_depth: Depth = 4
    """Number of layers in the transformer decoder."""
    num_heads: Count = 8
    """Number of attention heads in the transformer decoder."""
    normalise_target: bool = False
    """Whether each feature is scaled to zero mean and unit variance before it is reconstructed."""


@dataclass
class ClustersConfig(_SlotMlpFields):
    """The clusters host."""

    reads_keys = True

    test_size: ClusteredSize | None = None
    """Image size at inference, in pixels. Defaults to the training `image_size`."""
    head_width: Width = 256
    """Hidden width of the head that maps the ViT's keys to the embedding."""
    cuts: ClusterCounts = field(default_factory=lambda: [2, 3])
    """Cluster counts at which each hierarchy is cut to form the head's targets."""
    own_share: Fraction = 0.5
    """Fraction of the targets that comes from the learned embedding instead of the frozen keys."""
    centre_keys: bool | Literal["auto"] = "auto"
    """Whether each image's mean key is subtracted before clustering. `auto` does so for the first DINO."""
    colour: NonNegative = 0
    """Weight of colour and position in the clustering at inference. It helps on untextured objects."""
    slot_hidden_width: Width = 512
    num_iterations: Depth = 2

    @property
    def inference_size(self) -> int | None:
        return self.test_size


@dataclass
class InstancesConfig(HostConfig):
    """The instances host."""

    finds_objects = True

    test_size: ClusteredSize | None = None
    """Image size at inference, in pixels. Defaults to the training `image_size`."""
    width: Annotated[int, Field(ge=48, le=3072, multiple_of=48)] = 192
    """Width of the tokens and of each slot."""
    depth: Depth = 2
    """Number of transformer blocks between the ViT and the slots."""
    num_iterations: Depth = 3
    """Number of iterations in which each slot grows from its seed."""

    @property
    def inference_size(self) -> int | None:
        return self.test_size


@dataclass
class LsdConfig(_SlotStartFields, _SlotFields):
    """The LSD host."""

    weight_layout_fields = ("stable", "encoder_groups", "num_heads", "num_groups")

    autoencoder: InputPath = "stabilityai/stable-diffusion-2-1/vae"
    """Autoencoder of diffusers: a directory, or owner/name or owner/name/subfolder on the hub."""
    stable: bool = False
    """Whether to train Stable-LSD, whose encoder is the frozen ViT and whose denoiser is `pipeline`'s."""
    pipeline: InputPath = "stabilityai/stable-diffusion-2-1"
    """Directory or hub name with Stable-LSD's frozen `unet` and `scheduler`."""
    size: GridSize = 256
    """Input size of the autoencoder and of LSD's encoder, in pixels."""
    slot_width: Width = 192
    encoder_widths: Widths = field(default_factory=lambda: [128, 128, 256, 512])
    """Number of channels at each level of LSD's UNet encoder."""
    encoder_groups: Count = 16
    """Number of groups in the encoder's group norms."""
    widths: Widths = field(default_factory=lambda: [192, 384, 768, 768])
    """Number of channels at each level of LSD's denoiser. All but the last attend to the slots."""
    depth: Depth = 2
    """Number of residual blocks at each level of the denoiser."""
    num_heads: Count = 24
    """Number of attention heads in the denoiser."""
    num_groups: Count = 24
    """Number of groups in the denoiser's group norms."""

    @property
    def reads_features(self) -> bool:
        return self.stable

    @property
    def sources(self) -> dict[str, str | None]:
        stable_sources = {kind: f"{self.pipeline}/{kind}" for kind in ("unet", "scheduler") if self.stable}
        return {"autoencoder": self.autoencoder, **stable_sources}

    @classmethod
    def preset_sections(cls, values: Values, *, has_teacher: bool) -> list[str]:
        return ["stable_lsd"] if values.get("stable") else []

    def __post_init__(self) -> None:
        require_multiples(self, "widths", of=("num_heads", "num_groups"))
        require_multiples(self, "encoder_widths", of=("encoder_groups",))
        if not self.stable and self.size % (stride := LSD_STRIDE * 2 ** (len(self.encoder_widths) - 1)):
            raise InputError(f"lsd.size must be a multiple of the encoder stride {stride}; got {self.size}")


@dataclass
class SlateConfig(_SlotStartFields):
    """The SLATE host."""

    reads_features = False
    weight_layout_fields = ("num_heads",)

    size: GridSize = 128
    """Size of the reconstructed images, in pixels. Each token covers 4×4 pixels."""
    vocabulary: VocabularySize = 4096
    """Number of codes in the discrete VAE (dVAE)."""
    dvae_width: Width = 64
    """Number of channels in the dVAE."""
    dvae_rate: NonNegative = 1.0
    """Learning rate of the dVAE, as a multiple of optimizer.lr."""
    cooling: Annotated[float, Field(ge=1e-6, le=1)] = 0.12
    """Fraction of the run over which the dVAE's temperature is annealed from 1 to 0.1."""
    width: Width = 192
    """Width of the embeddings, the slots and the transformer."""
    num_iterations: Depth = 7
    """Number of iterations of slot attention."""
    depth: Depth = 8
    """Number of layers in the transformer."""
    num_heads: Count = 8
    """Number of attention heads in the transformer."""
    dropout: DropoutRate = 0.1
    """Dropout rate of the embeddings and the transformer."""

    def __post_init__(self) -> None:
        require_multiples(self, "width", of=("num_heads",))
        if self.size % SLATE_STRIDE:
            raise InputError(f"slate.size must be a multiple of {SLATE_STRIDE}; got {self.size}")


@dataclass
class SlotAttentionConfig(_SlotStartFields, _SlotMlpFields):
    """The Slot Attention host."""

    reads_features = False
    weight_layout_fields = ("convention",)

    size: GridSize = 128
    """Size of the reconstructed images, in pixels."""
    width: Width = 64
    """Number of channels in the encoder's four convolutions."""
    kernel_size: Depth = 5
    """Kernel size of the convolutions in the encoder and the decoder."""
    slot_width: Width = 64
    slot_hidden_width: Width = 128
    broadcast: GridSize = 8
    """Size of the grid that each slot is broadcast to. The decoder upsamples it by doubling, to `size`."""
    decoder_width: Width = 64
    """Number of channels in the decoder."""
    convention: Literal["pytorch", "keras"] = "pytorch"
    """Library whose alignment of transposed convolutions, and epsilon in slot attention's norms, are used."""

    def __post_init__(self) -> None:
        if self.size % self.broadcast or (self.size // self.broadcast).bit_count() != 1:
            raise InputError(f"size must be broadcast={self.broadcast} times a power of two; got {self.size}")
        if self.kernel_size % 2 == 0:
            raise InputError(f"kernel_size must be odd; got {self.kernel_size}")


@dataclass
class SlashConfig(SlotAttentionConfig):
    """The SLASH host."""

    labelled_photos: Fraction = 0.1
    """Fraction of the images with masks that supply points as weak labels. With 0, no label is read."""
    labelled_objects: Fraction = 0.75
    """Fraction of the objects in a labelled image that supply a point."""
    point_weight: NonNegative = 0.1
    """Weight of the point loss, a mean over all images. The published 0.01 is for the labelled tenth."""


@dataclass
class SlotDiffusionConfig(_SlotFields):
    """The SlotDiffusion host."""

    learns_start = True
    weight_layout_fields = ("head_width", "num_groups")

    autoencoder: InputPath = None
    """Finished run of launch/vqvae.py, or the directory or hub name of any diffusers autoencoder."""
    size: GridSize = 224
    """Input size of the autoencoder, in pixels."""
    widths: Widths = field(default_factory=lambda: [128, 256, 384, 512])
    """Number of channels at each level of the UNet. All but the first attend to the slots."""
    depth: Depth = 2
    """Number of residual blocks at each level of the UNet."""
    head_width: Width = 32
    """Width of each attention head in the UNet."""
    num_groups: Count = 32
    """Number of groups in the UNet's group norms."""
    dropout: DropoutRate = 0.1
    """Dropout rate in the UNet."""
    unet_rate: NonNegative = 2.0
    """Learning rate of the UNet, as a multiple of optimizer.lr."""

    @property
    def sources(self) -> dict[str, str | None]:
        return {"autoencoder": self.autoencoder}

    def __post_init__(self) -> None:
        require_multiples(self, "widths", of=("head_width", "num_groups"))


@dataclass
class SpotConfig(_SlotStartFields, _SlotMlpFields):
    """The SPOT host."""

    weight_layout_fields = ("num_heads",)

    tuned_blocks: Annotated[int, Field(ge=0)] = 0
    """Number of the ViT's last blocks that are fine-tuned for the slots. The targets stay frozen."""
    num_orders: Annotated[int, Field(ge=1, le=9)] = 9
    """Number of patch orders, out of nine, that the decoder trains on."""
    depth: Depth = 4
    """Number of layers in the decoder."""
    num_heads: Count = 6
    """Number of attention heads in the decoder."""
    normalise_target: bool = False
    """Whether each feature is scaled to zero mean and unit variance before it is reconstructed."""
    final_norm: bool = False
    """Whether the features pass through the ViT's final norm, as under SPOT's `--encoder_final_norm True`."""

    @classmethod
    def preset_sections(cls, values: Values, *, has_teacher: bool) -> list[str]:
        return ["spot_stage_2"] if has_teacher else []
