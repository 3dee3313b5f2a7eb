"""Using a trained model on a whole split: its scores, and its slots for a probe."""

import os
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any, Literal

import numpy as np

from data_shards.reader import Sample, Split
from fg_dist.config.schema import validate_value
from fg_dist.engine.hardware import get_default_worker_count
from fg_dist.evaluation import model_scores
from fg_dist.evaluation.detection import Detections, encode_whole_image, score_whole_images
from fg_dist.evaluation.metrics import match_objects
from fg_dist.evaluation.protocols import ProtocolName, get_protocol, require_scorable
from fg_dist.evaluation.summary import Report
from fg_dist.evaluation.upsample import to_label_map
from fg_dist.inference.loading import Location, load
from fg_dist.inference.segmentation import Segmentation
from fg_dist.inference.segmenter import Segmenter
from fg_dist.refinement import DEFAULT_REFINEMENT, steps
from fg_dist.refinement.objectness import compute_objectness
from fg_dist.run_directory.metadata import read_training_digests
from fg_dist.utils.distributed import gather_from_ranks, get_rank, get_world_size
from fg_dist.utils.progress import create_progress_bar

EvaluationProtocol = Literal[ProtocolName, "cutler"]
"""`cutler` scores whole images as detections. The others score a square crop as a partition."""


def evaluate(
    run: Location | Segmenter,
    data: Location,
    *,
    protocol: EvaluationProtocol = "spot",
    refine: str = DEFAULT_REFINEMENT,
    **options: Any,
) -> Report:
    """Score a model on a labelled split, as `fg-dist eval --json` does. The `options` are those of `load`."""
    split, protocol = Split(os.fspath(data)), validate_value("protocol", EvaluationProtocol, protocol)
    segmenter = _get_segmenter(run, options)
    workers = get_default_worker_count(segmenter.model.device)
    trained_on = read_training_digests(segmenter.run) if segmenter.run else ()
    if protocol == "cutler":
        report = _score_whole_images(segmenter, split, refine, trained_on)
    else:
        report = model_scores.score_model(
            segmenter.model, split, protocol=protocol, refine=refine, workers=workers, trained_on=trained_on
        )
    if segmenter.collapse_reasons:
        report |= {"collapsed": True, "collapse_reasons": segmenter.collapse_reasons}
    return {"step": segmenter.step, **report}


def slot_features(
    run: Location | Segmenter,
    data: Location,
    *,
    protocol: ProtocolName = "spot",
    refine: str = DEFAULT_REFINEMENT,
    **options: Any,
) -> dict[str, np.ndarray]:
    """Return the slots of all images of a split, under `evaluate`'s crop. docs/api.md lists the arrays."""
    split, protocol = Split(os.fspath(data)), validate_value("protocol", ProtocolName, protocol)
    # Small tensors that outlive their batch fragment the heap, so each row is copied to its final array.
    names: list[str] = []
    arrays: dict[str, np.ndarray] = {}
    rows = _iterate_image_features(_get_segmenter(run, options), split, protocol, refine)
    for index, (name, row) in enumerate(rows):
        names.append(name)
        arrays = arrays or {key: np.empty((len(split), *x.shape), x.dtype) for key, x in row.items()}
        for key, values in row.items():
            arrays[key][index] = values
    return {"names": np.array(names), **arrays}


def _score_whole_images(
    segmenter: Segmenter, split: Split, refine: str, trained_on: Collection[str]
) -> Report:
    """Score what `segment` predicts. The ranks divide the images, and each returns the report."""
    require_scorable(split)

    def encode_result(sample: Sample, _: object, result: Segmentation) -> tuple[int, bool, Detections]:
        detections = encode_whole_image(result.labels, result.scores.tolist(), sample.labels())
        return sample.index, sample.digest in trained_on, detections

    def encode_rank_images() -> Iterator[tuple[int, bool, Detections]]:
        samples = (split[index] for index in indices)
        for row in segmenter.segment_stream(
            samples,
            Sample.photo,
            encode_result,
            refine=refine,
        ):
            bar.update()
            yield row

    indices = range(get_rank(), len(split), get_world_size())
    with create_progress_bar("scoring", len(indices), enabled=get_rank() == 0) as bar:
        rows = sorted(chain(*gather_from_ranks(lambda: list(encode_rank_images()))))
    _, is_trained_on, detections = zip(*rows, strict=True)
    return {
        "images": len(split),
        "protocol": "cutler",
        **score_whole_images(detections),
        "data": split.manifest.fingerprint,
        "source": split.manifest.source,
        "images_trained_on": len(split) if split.manifest.fingerprint in trained_on else sum(is_trained_on),
    }


def _get_segmenter(run: Location | Segmenter, options: dict[str, Any]) -> Segmenter:
    if not isinstance(run, Segmenter):
        # Scores should not depend on the hardware.
        return load(run, **{"precision": "fp32", **options})
    if options:
        raise TypeError(f"{min(options)} is an option of `load`, and this model is already loaded")
    return run


def _iterate_image_features(
    segmenter: Segmenter, split: Split, protocol: ProtocolName, refine: str
) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    model, indices = segmenter.model, range(len(split))
    workers = get_default_worker_count(model.device)
    batches = model_scores.predict_split(model, split, indices, get_protocol(split, protocol), workers)
    with create_progress_bar("extracting slots", len(split)) as bar:
        for images, raw, truths in batches:
            prediction = steps.refine_masks(raw, refine, model.regions)
            slots, scores = prediction.slots.float().cpu(), compute_objectness(prediction).cpu()
            for i, masks in enumerate(prediction.reported_masks.cpu()):
                areas = masks.argmax(dim=0).flatten().bincount(minlength=len(masks)) / masks[0].numel()
                row = {"slots": slots[i].numpy(), "scores": scores[i].numpy(), "areas": areas.numpy()}
                if truths:
                    labels = to_label_map(masks, truths[i].instances.shape)
                    row["ious"], row["classes"], row["boxes"] = match_objects(labels, truths[i], len(masks))
                yield images[i].name, row
            bar.update(len(images))
