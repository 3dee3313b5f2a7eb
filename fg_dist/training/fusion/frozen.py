"""The networks that are frozen during fusion: the ViT, the indicator, an autoencoder and a teacher."""

from typing import Any, Self

from torch import Tensor, nn

from data_shards.stream import Batch
from fg_dist.engine.runtime import Runtime
from fg_dist.layers.backbone import FrozenBackbone
from fg_dist.layers.low_precision import cast_frozen_copy
from fg_dist.layers.merging import count_initial_clusters, find_initial_clusters
from fg_dist.models.fused import FrozenOutputs, FusedModel
from fg_dist.models.hosts.base import Draws, Host, HostInputs, Observation, require_tensor
from fg_dist.models.hosts.diffusion import DiffusionHost


class FrozenNetworks:
    """Runs the frozen networks with the compilation and the CUDA graphs of `runtime`."""

    def __init__(
        self, model: FusedModel, teacher: Host[Any] | None, runtime: Runtime, with_keys: bool
    ) -> None:
        self.model, self.teacher, self.runtime, self.with_keys = model, teacher, runtime, with_keys
        self.backbone = model.backbone
        # A subclass may compute other latents in its own `observe`.
        self.has_cacheable_latents = type(model.host).observe is DiffusionHost.observe

    def cast_networks(self, runtime: Runtime) -> Self:
        """Return a copy with the frozen weights cast to `runtime.dtype`."""
        source, dtype = self.model.backbone, runtime.dtype
        backbone = FrozenBackbone(source, dtype) if source else None
        replacements: dict[nn.Module, nn.Module] = {source: backbone.module} if backbone else {}
        model = cast_frozen_copy(self.model, dtype, replacements=replacements)
        teacher = cast_frozen_copy(self.teacher, dtype) if self.teacher else None
        networks = type(self)(model, teacher, runtime, self.with_keys)
        networks.backbone = backbone
        return networks

    @property
    def grid(self) -> tuple[int, int]:
        size = self.model.backbone.get_grid_size(self.model.config.image_size)
        return size, size

    def compute_outputs(self, batch: Batch) -> FrozenOutputs:
        """Compute the ViT's features, the indicator's outputs and the host's observation for `batch`."""
        model, outputs, observation = self.model, FrozenOutputs(HostInputs()), Observation()
        if "latents" in batch:
            image = model.host.resize_pixels(batch["pixels"]) if model.host.encodes_image else None
            observation = Observation(image, batch["latents"])
        elif model.host.size:
            observation = self.runtime.replay_frozen(self._observe_pixels, batch["pixels"])
        if model.backbone:
            if (tokens := batch.get("tokens")) is None:
                tokens = self.compute_trunk_tokens(batch["pixels"])
            outputs = self.runtime.replay_frozen(self._run_heads, tokens)
        return self.add_initial_clusters(outputs).add_observation(observation)

    def add_initial_clusters(self, outputs: FrozenOutputs) -> FrozenOutputs:
        if not self.with_keys:
            return outputs
        initial_labels = self.runtime.replay_frozen(self._cluster_keys, outputs.host.keys)
        return outputs._replace(host=outputs.host._replace(pieces=initial_labels))

    def compute_disk_entries(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the costly outputs for uint8 images (B, 3, S, S), under their keys in a batch."""
        entries = {"tokens": self.compute_trunk_tokens(pixels)} if self.backbone else {}
        if self.has_cacheable_latents:
            observation = self.runtime.replay_frozen(self._observe_pixels, pixels)
            entries["latents"] = require_tensor(observation.latents)
        return entries

    def compute_trunk_tokens(self, pixels: Tensor) -> Tensor:
        """Map uint8 images (B, 3, S, S) to tokens (B, prefix + N, C)."""
        return self.runtime.replay_frozen(self._run_trunk, pixels)

    def compute_teacher_labels(self, inputs: HostInputs, draws: Draws) -> Tensor:
        """Return each patch's slot index (B, N), the argmax of the teacher's decoder masks."""
        inputs = inputs._replace(noise=draws.noise, random_integer=draws.integer)
        return self.runtime.replay_frozen(self._run_teacher, inputs)

    def _observe_pixels(self, pixels: Tensor) -> Observation:
        return self.runtime.run(self.model.host.observe, pixels)

    def _run_heads(self, tokens: Tensor) -> FrozenOutputs:
        return self.runtime.run(self.model.run_heads, tokens, self.grid, with_keys=self.with_keys)

    def _cluster_keys(self, keys: Tensor) -> Tensor:
        # This is never compiled, since it calls SciPy if Triton is unavailable.
        host = self.model.host
        return find_initial_clusters(host.keys_to_cluster(keys), count_initial_clusters(host.num_slots))

    def _run_teacher(self, inputs: HostInputs) -> Tensor:
        return self.runtime.run(self._predict_labels, inputs)

    def _run_trunk(self, pixels: Tensor) -> Tensor:
        depth, taps = self.model.trunk_depth, self.model.taps
        tokens = self.backbone.forward_trunk(pixels / 255, depth, run=self.runtime.run, taps=taps)
        # Round to the cache's dtype, so that a run is identical with and without the cache.
        return tokens.to(self.runtime.dtype)

    def _predict_labels(self, inputs: HostInputs) -> Tensor:
        assert self.teacher is not None
        encoding = self.teacher.encode(inputs)
        slots, attention, _ = self.teacher.group(encoding.tokens, encoding, inputs)
        masks = self.teacher.decode(slots, encoding, inputs).masks
        return (attention.mT if masks is None else masks).argmax(dim=1)
