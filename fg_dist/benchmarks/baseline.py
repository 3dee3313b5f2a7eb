"""The reference implementation that the benchmarks compare with, built from fg-dist's modules.

Like the papers' code, it runs a whole encoder for each branch, augments with PIL, and scores
one-hot masks. It computes the same losses and scores.
Where the papers' code allows several options, it uses the fastest.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, override

import numpy as np
import scipy
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as TF
from PIL import Image, ImageFilter, ImageOps
from torch import Tensor, nn

from data_shards.reader import Sample
from data_shards.stream import Batch
from fg_dist.autotune.selection import KERNEL_SELECTOR
from fg_dist.engine.runtime import Runtime
from fg_dist.evaluation.metrics import Scores, score_counts
from fg_dist.evaluation.protocols import IGNORED, GroundTruth
from fg_dist.evaluation.upsample import to_label_map
from fg_dist.layers.decoders import DecoderLayer
from fg_dist.models.fused import FrozenOutputs
from fg_dist.models.hosts.base import HostInputs, Observation
from fg_dist.models.zero_shot import ZeroShot, ZeroShotConfig
from fg_dist.refinement import DEFAULT_REFINEMENT, steps
from fg_dist.training.fusion.config import FusionConfig
from fg_dist.training.fusion.frozen import FrozenNetworks
from fg_dist.training.fusion.parent_runs import ParentModels
from fg_dist.training.fusion.task import FusionTask
from fg_dist.training.indicator.task import IndicatorTask, StudentInputs
from fg_dist.transforms.geometry import resize_image
from fg_dist.transforms.two_views import ViewsConfig, draw_parameters

REFERENCE_OVERRIDES = {"kernel": "reference", "compile": "never", "decode": "cpu"}
_JITTERS = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)


class ReferenceIndicator(IndicatorTask):
    @override
    def compile_and_cast(self, runtime: Runtime) -> None:
        """Cast nothing, since the reference implementation relies on autocast."""
        self.runtime = runtime

    @override
    def load_sample(self, sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
        return load_views_with_pil(self.config.views, sample, rng)

    @override
    def run_trunk(self, batch: Batch) -> Tensor:
        return self.runtime.run(self.model.backbone.forward_trunk, batch["pixels"].flatten(0, 1))

    @override
    def prepare(self, micro_batches: list[Batch], progress: float) -> list[StudentInputs]:
        """Run the trunk a second time, since the reference's student is a whole encoder."""
        return [
            inputs._replace(targets=inputs.targets._replace(trunk_tokens=self.run_trunk(batch)))
            for inputs, batch in zip(super().prepare(micro_batches, progress), micro_batches, strict=True)
        ]


class ReferenceFusion(FusionTask):
    def __init__(self, config: FusionConfig, parents: ParentModels) -> None:
        super().__init__(config, parents)
        self.frozen = _SeparateEncoders(self.model, self.teacher, self.runtime, self.frozen.with_keys)
        layers: list[Any] = [module for module in self.modules() if isinstance(module, DecoderLayer)]
        for layer in layers:
            layer.attend_to_slots = partial(_cross_attend, layer.multihead_attn, layer is layers[-1])

    @override
    def compile_and_cast(self, runtime: Runtime) -> None:
        """Cast nothing, since the reference implementation relies on autocast."""
        self.runtime = self.frozen.runtime = runtime


class _SeparateEncoders(FrozenNetworks):
    @override
    def compute_outputs(self, batch: Batch) -> FrozenOutputs:
        model, pixels = self.model, batch["pixels"]
        run, outputs = self.runtime.run, FrozenOutputs(HostInputs())
        if backbone := model.backbone:
            images = pixels / 255
            has_encoder = model.reads_features or self.with_keys
            outputs = run(
                self._run_separate_heads,
                run(backbone.forward_trunk, images) if has_encoder else None,
                run(backbone.forward_trunk, images) if model.indicator else None,
            )
            if model.host.num_tuned_blocks:
                host_inputs = outputs.host._replace(trunk_tokens=run(model.run_trunk, pixels))
                outputs = outputs._replace(host=host_inputs)
        observation = run(model.host.observe, pixels) if model.host.size else Observation()
        return self.add_initial_clusters(outputs).add_observation(observation)

    def _run_separate_heads(self, host_tokens: Any, indicator_tokens: Any) -> FrozenOutputs:
        """Run each head on its tokens, which are None if its network is absent."""
        model, backbone = self.model, self.model.backbone
        indicator, foreground = model.run_indicator(indicator_tokens, self.grid)
        host_inputs = HostInputs(
            features=backbone.compute_features(host_tokens) if model.reads_features else None,
            keys=backbone.compute_keys(host_tokens).unflatten(1, self.grid) if self.with_keys else None,
            foreground=foreground,
        )
        return FrozenOutputs(host_inputs, indicator)


def _cross_attend(
    attention: nn.Module, need_weights: bool, x: Tensor, slots: Tensor
) -> tuple[Tensor, Tensor]:
    update, weights = attention(x, slots, slots, need_weights=need_weights, average_attn_weights=False)
    return update, weights.transpose(1, 2) if need_weights else weights


def load_views_with_pil(config: ViewsConfig, sample: Sample, rng: np.random.Generator) -> dict[str, Any]:
    """Return the two views (2, 3, S, S), augmented one at a time in the loader."""
    image, views = sample.photo(), []
    crops, parameters = draw_parameters(config, image.size, rng)
    for i, crop in enumerate(crops):
        view = image.crop(crop).resize((config.size, config.size), Image.Resampling.BILINEAR)
        view = ImageOps.mirror(view) if parameters["flip"][i] else view
        if parameters["jitter"][i, 0] != 1:
            for kind in parameters["jitter_order"][i]:
                view = _JITTERS[kind](view, float(parameters["jitter"][i, kind]))
        view = view.convert("L").convert("RGB") if parameters["grayscale"][i] else view
        if sigma := float(parameters["blur_sigma"][i]):
            view = view.filter(ImageFilter.GaussianBlur(sigma))
        if (threshold := parameters["invert_from"][i]) <= 1:
            view = ImageOps.solarize(view, 128) if threshold > 0 else ImageOps.invert(view)
        views.append(TF.pil_to_tensor(view) / 255)
    return {"pixels": torch.stack(views), "overlap": parameters["overlap"]}


def create_segmenter(runtime: Runtime) -> Callable[[Sequence[Image.Image]], list[np.ndarray]]:
    """Return a `zero-shot` segmenter of square images that clusters with SciPy and upsamples on the CPU."""
    model: Any = ZeroShot(ZeroShotConfig()).to(runtime.device)
    model.inference_dtype, size = runtime.dtype, (model.image_size, model.image_size)
    model.backbone.forward_trunk = partial(runtime.run, model.backbone.forward_trunk)

    def segment_images(images: Sequence[Image.Image]) -> list[np.ndarray]:
        with KERNEL_SELECTOR.defer_checks():  # This selects the reference for every kernel.
            raw = model.infer(torch.stack([resize_image(image, size) for image in images]))
        masks = steps.refine_masks(raw, DEFAULT_REFINEMENT, None).reported_masks.cpu()
        return [to_label_map(x, image.size[::-1]) for x, image in zip(masks, images, strict=True)]

    return segment_images


def cluster_with_scipy(keys: Tensor, cluster_count: int) -> list[np.ndarray]:
    """Find the initial clusters with SciPy, one image at a time, from torch's faster distances."""
    unit = F.normalize(keys.float(), dim=-1).flatten(1, 2)
    hierarchy, condensed = scipy.cluster.hierarchy, partial(scipy.spatial.distance.squareform, checks=False)
    trees = (hierarchy.average(condensed(x).clip(0)) for x in (1 - unit @ unit.mT).cpu().numpy())
    return [hierarchy.fcluster(tree, cluster_count, "maxclust") for tree in trees]


def score_one_hot_masks(predicted: np.ndarray, truth: GroundTruth) -> Scores:
    """Compute `metrics.score_masks`, with each contingency table as a product of one-hot masks."""

    def encode_one_hot(ids: np.ndarray) -> Tensor:
        return F.one_hot(torch.from_numpy(ids).flatten().long()).float()

    masks = encode_one_hot(predicted)
    instances, classes = (
        encode_one_hot(ids - IGNORED).T[-IGNORED:] @ masks for ids in (truth.instances, truth.classes)
    )
    return score_counts(instances.long().numpy(), classes.long().numpy())
