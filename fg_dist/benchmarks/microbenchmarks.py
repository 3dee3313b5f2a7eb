"""Separate benchmarks of the loader, the metrics, `segment`, clustering and the slot-attention kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from data_shards.order import BatchPartition
from data_shards.reader import Split
from data_shards.stream import Stream
from fg_dist.benchmarks import baseline, measure
from fg_dist.benchmarks.measure import Measurement, Options
from fg_dist.benchmarks.timing_lock import hold_exclusive_lock
from fg_dist.engine.hardware import DTYPES, get_default_device, get_fastest_precision
from fg_dist.engine.runtime import Runtime, configure_compiler
from fg_dist.evaluation.metrics import score_masks
from fg_dist.evaluation.protocols import LABEL_SIZE, PROTOCOLS
from fg_dist.evaluation.upsample import to_label_map
from fg_dist.inference.loading import load
from fg_dist.inference.segmenter import GPU_BATCH_SIZE
from fg_dist.layers.backbone import Backbone, BackboneConfig, FrozenBackbone
from fg_dist.layers.merging import MIN_INITIAL_CLUSTERS, find_clusters, find_initial_clusters
from fg_dist.layers.slot_attention import SlotAttention
from fg_dist.models.zero_shot import BACKBONE, NAME
from fg_dist.profiling import synthetic_inputs
from fg_dist.profiling.operations import count_gflop, count_launches
from fg_dist.transforms.geometry import crop_square_image
from fg_dist.transforms.two_views import ViewsConfig, load_views

CPU, IMAGE_COUNT, DOWNSCALED_SIZE = torch.device("cpu"), 64, 320
SEGMENT_REPEATS = 16
KERNEL_CALL_COUNT = 20
"""The number of kernel calls in each timing."""


def benchmark_loader(options: Options) -> dict[str, Measurement]:
    """Time one loader worker as it reads a shard and produces batches of two views."""
    torch.set_num_threads(1)
    split, downscaled = _pack_images(options), _pack_images(options, DOWNSCALED_SIZE)

    def read_batches(split: Split, views: Callable[..., Any]) -> None:
        stream = Stream(split, partial(views, ViewsConfig()), BatchPartition(16, 16), seed=0)
        for _ in stream.load_steps(range(IMAGE_COUNT // 16), workers=0):
            pass

    variants = {
        "ours": partial(read_batches, split, load_views),
        "baseline": partial(read_batches, split, baseline.load_views_with_pil),
        f"ours, --max_side {DOWNSCALED_SIZE}": partial(read_batches, downscaled, load_views),
    }
    return measure.benchmark_interleaved(variants, options, image_count=IMAGE_COUNT, device=CPU)


def benchmark_metrics(options: Options) -> dict[str, Measurement]:
    """Time all four metrics on seven random masks, upsampled as a model's masks are."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    split = _pack_images(options)
    split.require_labels()
    truths = (PROTOCOLS["spot"].create_ground_truth(x.labels()) for x in split.read(range(len(split))))
    pairs = [(to_label_map(torch.rand(7, 14, 14), (LABEL_SIZE, LABEL_SIZE)), truth) for truth in truths]
    variants = {
        "ours": lambda: [score_masks(*pair) for pair in pairs],
        "baseline": lambda: [baseline.score_one_hot_masks(*pair) for pair in pairs],
    }
    return measure.benchmark_interleaved(variants, options, image_count=len(pairs), device=CPU)


def benchmark_segment(options: Options) -> dict[str, Measurement]:
    """Time `zero-shot` from decoded images to label maps, along with the reference and the ViT alone."""
    device, segmenter = get_default_device(), load(NAME)
    samples = _pack_images(options).read_spaced(4 if device == CPU else IMAGE_COUNT)
    images, dtype = [sample.photo() for sample in samples], segmenter.model.inference_dtype
    variants: dict[str, Callable[[], object]] = {
        "ours": partial(segmenter.segment, images),
        "baseline": partial(baseline.create_segmenter(Runtime(device, dtype)), images),
    }
    if device == CPU:
        return measure.benchmark_interleaved(variants, options, image_count=len(images), device=device)

    # A short list pads most of its batches, so the reported row is that of a long one.
    variants[f"ours, {len(images)} images"] = variants.pop("ours")
    compiled_runtime = Runtime(device, dtype, compiles=True)
    variants["baseline, torch.compile"] = partial(baseline.create_segmenter(compiled_runtime), images)
    results = measure.benchmark_interleaved(variants, options, image_count=len(images), device=device)
    if compiled_runtime.compile_failure:  # That variant has run eagerly.
        del results["baseline, torch.compile"]
    with hold_exclusive_lock(options.directory):
        counts = count_launches(partial(segmenter.segment, images))
    results[f"ours, {len(images)} images"] |= {name: count / len(images) for name, count in counts.items()}

    repeated_images, backbone = images * SEGMENT_REPEATS, segmenter.model.backbone
    batch = 255 * torch.rand(GPU_BATCH_SIZE, 3, *[segmenter.model.image_size] * 2, device=device)

    @torch.no_grad()
    @Runtime(device, dtype).autocast()
    def run_vit() -> None:
        for _ in range(len(repeated_images) // len(batch)):
            backbone.compute_keys(segmenter.model.run_trunk(batch))

    variants = {"ours": partial(segmenter.segment, repeated_images), "the ViT": run_vit}
    image_count = len(repeated_images)
    return measure.benchmark_interleaved(variants, options, image_count=image_count, device=device) | results


def benchmark_clustering(grid_size: int, options: Options) -> dict[str, Measurement]:
    """Time the initial clusters of a batch of keys, along with SciPy and the ViT that computes the keys."""
    device = get_default_device()
    backbone = Backbone(BackboneConfig(BACKBONE), pretrained=True)
    samples = _pack_images(options).read_spaced(4 if device == CPU else IMAGE_COUNT)
    image_size, grid = grid_size * backbone.patch_size, (grid_size, grid_size)
    images = torch.stack([crop_square_image(x.photo(), image_size) for x in samples]).to(device) / 255
    runtime = Runtime(device, DTYPES[get_fastest_precision(device == CPU)])
    frozen_backbone = FrozenBackbone(backbone.to(device), runtime.dtype)

    def run_vit() -> Tensor:
        with runtime.autocast():
            return backbone.compute_keys(frozen_backbone.forward_trunk(images)).unflatten(1, grid)

    keys = run_vit()
    variants = {
        "ours": lambda: find_initial_clusters(keys, MIN_INITIAL_CLUSTERS),
        "baseline": lambda: baseline.cluster_with_scipy(keys, MIN_INITIAL_CLUSTERS),
        "ours, with merging": lambda: find_clusters(keys, None, 7),
        "the ViT": run_vit,
    }
    return measure.benchmark_interleaved(variants, options, image_count=len(images), device=device)


@configure_compiler()
def benchmark_kernel(
    batch: int, num_tokens: int, num_slots: int, width: int, update: Literal["gru", "add"], options: Options
) -> dict[str, Measurement]:
    """Time the forward and backward passes of `SlotAttention` under bf16 autocast."""
    device = get_default_device()
    module = SlotAttention(width, width, 4 * width, update=update).to(device)
    tokens, start = (
        torch.randn(batch, n, width, device=device, requires_grad=True) for n in (num_tokens, num_slots)
    )

    def compute_loss(run: Callable[..., Any], kernel_name: Any) -> Tensor:
        module.kernel = kernel_name
        # CUDA graphs need autocast's weight cache to be off.
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            return run(tokens, start).slots.sum()

    def run_step(run: Callable[..., Any], kernel_name: Any) -> None:
        torch.autograd.grad(compute_loss(run, kernel_name), [tokens, start, *module.parameters()])

    steps: dict[str, Callable[[], None]] = {
        "ours": partial(run_step, module, "triton"),
        "baseline": partial(run_step, module, "reference"),
        "triton_step": partial(run_step, module, "triton_step"),
        "torch.compile": partial(run_step, torch.compile(module, fullgraph=True), "reference"),
    }
    if device.type == "cuda":
        steps |= {f"{name}, CUDA graph": _capture_graph(call) for name, call in steps.items()}
    variants = {name: partial(_repeat_call, call, KERNEL_CALL_COUNT) for name, call in steps.items()}
    # The counter's hooks do not work under `autograd.grad`.
    gflop = count_gflop(lambda: compute_loss(module, "reference").backward()) / batch
    image_count = KERNEL_CALL_COUNT * batch
    results = measure.benchmark_interleaved(variants, options, image_count=image_count, device=device)
    with hold_exclusive_lock(options.directory):
        rate = measure.measure_matmul_gflops(device, torch.bfloat16)
    return {name: measure.add_flop_counts(result, gflop, rate) for name, result in results.items()}


def _pack_images(options: Options, max_size: int | None = None) -> Split:
    return synthetic_inputs.pack_images(options.directory, IMAGE_COUNT, options.data, max_size=max_size)


def _repeat_call(call: Callable[[], object], count: int) -> None:
    for _ in range(count):
        call()


def _capture_graph(call: Callable[[], None]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        _repeat_call(call, 3)
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay
