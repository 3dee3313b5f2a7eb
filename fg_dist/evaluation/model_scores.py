"""Scoring a model on a labelled split, along with baselines that need no training."""

import logging
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_shards.reader import Split
from data_shards.workers import prefetch
from fg_dist.evaluation import protocols
from fg_dist.evaluation.baselines import (
    MAX_BASELINE_PATCHES,
    UNTRAINED,
    can_cluster_keys,
    compute_untrained_clusters,
    score_constant_baselines,
)
from fg_dist.evaluation.detection import Detections, encode_detections, score_detections
from fg_dist.evaluation.metrics import Scores, average_scores, score_foreground, score_masks
from fg_dist.evaluation.protocols import GroundTruth, ProtocolName, ScoringProtocol, get_protocol
from fg_dist.evaluation.summary import Report, build_report
from fg_dist.evaluation.upsample import to_binary_masks, to_label_maps
from fg_dist.layers.config import MAX_CLUSTERED_SIZE
from fg_dist.models.base import Model, Prediction
from fg_dist.refinement import DEFAULT_REFINEMENT, steps
from fg_dist.refinement.objectness import compute_objectness
from fg_dist.transforms.geometry import crop_square_image
from fg_dist.utils.distributed import gather_from_ranks, get_rank, get_world_size
from fg_dist.utils.progress import create_progress_bar

log = logging.getLogger(__name__)


class _ImageInfo(NamedTuple):
    name: str
    digest: str
    box_count: int
    """The number of objects in the image that have a box but no mask."""


class _ImageScores(NamedTuple):
    image: _ImageInfo
    sources: dict[str, Scores]
    """The image's scores for each source of masks."""
    baselines: dict[str, Scores]
    detections: Detections
    foreground_fraction: float


def score_model(
    model: Model,
    split: Split,
    *,
    protocol: ProtocolName = "spot",
    refine: str = DEFAULT_REFINEMENT,
    workers: int = 0,
    trained_on: Collection[str] = (),
) -> Report:
    """Score `model` on `split`. The ranks divide the images between them, and each returns the report.

    The main scores are those of the first source of masks. `trained_on` holds the digests of the model's
    training images and the fingerprints of their splits.
    """
    protocols.require_scorable(split, protocol)
    steps.parse_steps(refine)
    if model.backbone and not can_cluster_keys(model):
        limits = f"clustering is limited to {MAX_CLUSTERED_SIZE} px and {MAX_BASELINE_PATCHES} patches"
        log.info("The baseline '%s' is omitted at image_size %d: %s", UNTRAINED, model.image_size, limits)
    indices = range(get_rank(), len(split), get_world_size())
    rank_scores = _score_images(model, split, indices, get_protocol(split, protocol), refine, workers)
    scored = sorted(chain(*gather_from_ranks(lambda: list(rank_scores))), key=lambda x: x.image.name)
    images, sources, baselines, encoded_detections, foreground_fractions = zip(*scored, strict=True)
    is_training_split = split.manifest.fingerprint in trained_on
    per_image = {image.name: _select_main_scores(rows) for image, rows in zip(images, sources, strict=True)}
    return build_report(
        split,
        protocol,
        per_image,
        **score_detections(encoded_detections),
        masks=next(iter(sources[0])),
        sources=_average_rows(sources),
        baselines=_average_rows(baselines),
        images_trained_on=sum(is_training_split or image.digest in trained_on for image in images),
        objects_without_masks=sum(image.box_count for image in images),
        foreground_shares=dict(zip((x.name for x in images), foreground_fractions, strict=True)),
    )


def score_sample(model: Model, split: Split, indices: Sequence[int], *, workers: int) -> dict[str, float]:
    """Return only the main scores of the images at `indices`, which the ranks divide between them."""

    def score_rank_images() -> Iterator[Scores]:
        rank_indices = indices[get_rank() :: get_world_size()]
        for _, raw, truths in predict_split(model, split, rank_indices, get_protocol(split, "spot"), workers):
            refined = steps.refine_masks(raw, DEFAULT_REFINEMENT, model.regions)
            reported = _upsample_masks({refined.reported_source: refined.reported_masks}, truths)
            foregrounds = _upsample_masks(_get_foreground_masks(raw, refined), truths)
            for i, truth in enumerate(truths):
                yield _select_main_scores(_score_sources(reported, foregrounds, i, truth))

    means = average_scores(chain(*gather_from_ranks(lambda: list(score_rank_images()))))
    return {name: x for name, x in means.items() if x is not None}


def predict_split(
    model: Model, split: Split, indices: Sequence[int], protocol: ScoringProtocol, workers: int
) -> Iterator[tuple[list[_ImageInfo], Prediction, list[GroundTruth]]]:
    """Yield batches of raw predictions for the protocol's crops, with truths if all images have masks."""
    batch_size = model.inference_batch_size
    batches = [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]
    load = partial(_load_batch, split, protocol, model.image_size)
    for images, pixels, truths in prefetch(load, batches, workers=min(workers, len(batches))):
        yield images, model.infer(pixels), truths


def _score_images(
    model: Model, split: Split, indices: range, protocol: ScoringProtocol, refine: str, workers: int
) -> Iterator[_ImageScores]:
    with create_progress_bar("scoring", len(indices), enabled=get_rank() == 0) as bar:
        for images, raw, truths in predict_split(model, split, indices, protocol, workers):
            refined = steps.refine_masks(raw, refine, model.regions)
            masks = refined.masks
            if refine == DEFAULT_REFINEMENT:  # Also score the paper's region combination, for comparison.
                masks = masks | steps.refine_masks(raw, "regions", model.regions).masks
            maps = _upsample_masks(masks, truths)
            foregrounds = _upsample_masks(_get_foreground_masks(raw, refined), truths)
            clusters = compute_untrained_clusters(raw, refined, refine) if can_cluster_keys(model) else {}
            untrained = _upsample_masks(clusters, truths)
            reported, scores = next(iter(maps.values())), compute_objectness(refined).tolist()
            for i, (image, truth) in enumerate(zip(images, truths, strict=True)):
                rows = _score_sources(maps, foregrounds, i, truth)
                baselines = _score_sources(untrained, {}, i, truth)
                baselines |= score_constant_baselines(truth, raw.slots.shape[1])
                encoded_detections = encode_detections(reported[i], scores[i], truth)
                foreground_fraction = float((truth.foreground == 1).mean())
                yield _ImageScores(image, rows, baselines, encoded_detections, foreground_fraction)
            bar.update(len(images))


def _get_foreground_masks(raw: Prediction, refined: Prediction) -> dict[str, Tensor]:
    if raw.foreground is None or refined.foreground is None:
        return {}
    with_edges = {} if refined.foreground is raw.foreground else {"indicator+edges": refined.foreground}
    return {source: to_binary_masks(x) for source, x in (with_edges | {"indicator": raw.foreground}).items()}


def _upsample_masks(masks: dict[str, Tensor], truths: list[GroundTruth]) -> dict[str, np.ndarray]:
    """Return each source's label maps (B, H, W). All ground truths of a protocol have one size."""
    return {source: to_label_maps(x, truths[0].instances.shape) for source, x in masks.items()}


def _score_sources(
    maps: dict[str, np.ndarray], foregrounds: dict[str, np.ndarray], row: int, truth: GroundTruth
) -> dict[str, Scores]:
    """Score one image of a batch, for each source of label maps and of foreground."""
    rows = {source: score_masks(x[row], truth) for source, x in maps.items()}
    for source, ids in foregrounds.items():
        foreground = ids[row].view(bool)
        rows[source] = score_masks(foreground, truth) | score_foreground(foreground, truth)
    return rows


def _select_main_scores(rows: dict[str, Scores]) -> Scores:
    """Return the scores of the first source of masks, and the foreground's IoU."""
    return {**rows.get("indicator+edges", rows.get("indicator", {})), **next(iter(rows.values()))}


def _load_batch(
    split: Split, protocol: ScoringProtocol, size: int, indices: Sequence[int]
) -> tuple[list[_ImageInfo], Tensor, list[GroundTruth]]:
    samples = split.read(indices)
    is_labelled = split.manifest.labelled == len(split)
    truths = [protocol.create_ground_truth(sample.labels()) for sample in samples] if is_labelled else []
    images = [_ImageInfo(sample.name, sample.digest, sample.meta["boxes"]) for sample in samples]
    return images, torch.stack([crop_square_image(x.photo(), size, protocol.resize) for x in samples]), truths


def _average_rows(images: tuple[dict[str, Scores], ...]) -> dict[str, Scores]:
    return {row: average_scores(rows[row] for rows in images) for row in images[0]}
