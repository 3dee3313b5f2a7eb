"""Scoring label maps that any method has written."""

from pathlib import Path

import numpy as np

from data_shards.mask_files import compact_ids, create_interpolation_error, read_mask_file
from data_shards.reader import Split
from fg_dist.evaluation.metrics import score_masks
from fg_dist.evaluation.protocols import ProtocolName, get_protocol, require_scorable
from fg_dist.evaluation.summary import Report, build_report
from fg_dist.transforms.geometry import crop_square_labels
from fg_dist.utils.errors import InputError
from fg_dist.utils.progress import create_progress_bar


def score_label_maps(directory: Path, split: Split, *, protocol: ProtocolName = "spot") -> Report:
    """Score `directory/<name>.png` for every image of the split."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    require_scorable(split, protocol)
    per_image, scoring_protocol = {}, get_protocol(split, protocol)
    interpolated_paths, box_count = [], 0
    with create_progress_bar("scoring", len(split)) as bar:
        for index in range(len(split)):
            sample = split[index]
            labels, path = sample.labels(), directory / f"{sample.name}.png"
            if sample.name.startswith("/") or ".." in sample.name.split("/")[:-1]:
                raise InputError(f"image name {sample.name} in {split.location} lies outside {directory}")
            ids, _, blend_count = read_mask_file(path)
            predicted = _crop_to_protocol(ids, path, labels.instances.shape, scoring_protocol.label_size)
            per_image[sample.name] = score_masks(predicted, scoring_protocol.create_ground_truth(labels))
            interpolated_paths += [path] if blend_count else []
            box_count += sample.meta["boxes"]
            bar.update()
    # With few ids, one map may appear interpolated by chance, but many maps of a set will not.
    if len(interpolated_paths) > max(2, len(split) / 3):
        raise create_interpolation_error(interpolated_paths[0])
    return build_report(split, protocol, per_image, objects_without_masks=box_count)


def _crop_to_protocol(ids: np.ndarray, path: Path, image_shape: tuple[int, ...], size: int) -> np.ndarray:
    """Centre-crop a label map of `image_shape` to `size`. A map (size, size) is already cropped."""
    if ids.shape not in (image_shape, (size, size)):
        raise InputError(
            f"{path} is {ids.shape[1]}×{ids.shape[0]}; expected {size}×{size} "
            f"or its image's size, {image_shape[1]}×{image_shape[0]}"
        )
    return compact_ids(crop_square_labels(ids, size), path)
