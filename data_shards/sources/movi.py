"""MOVi: TFDS records, or frames extracted from them. Each frame is one image."""

import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tfrecord import example_pb2
from tfrecord.reader import tfrecord_iterator

from data_shards.images import encode_png, open_single_frame
from data_shards.labels import INSTANCES
from data_shards.sources import Contents, Record
from fg_dist.utils.errors import InputError
from fg_dist.utils.progress import create_progress_bar

TRAINING_FRAME_COUNT = 9
"""The number of frames kept from each training video. The other splits keep all frames."""

_TFRECORD_NAME = re.compile(r"movi_\w+-(\w+)\.tfrecord-\d+-of-(\d+)")
_SPLIT_ALIASES = {"validation": "val"}


class _Video(NamedTuple):
    name: str
    frames: list[bytes]
    masks: list[bytes]


def list_splits(source: Path, *, only: Collection[str] = ()) -> dict[str, list[Record]]:
    """List the records by split. TFRecord files of splits not in `only` may be partial, and are skipped."""
    if not source.is_dir():
        raise InputError(f"{source} is not a directory")
    records_by_split = _list_extracted_frames(source) or _list_tfrecord_frames(source, only)
    if not records_by_split:
        raise InputError(f"{source} contains neither movi_*.tfrecord-* nor <split>/<video>/<frame>_image.png")
    return {_SPLIT_ALIASES.get(split, split): records for split, records in records_by_split.items()}


def _select_frames[Frame](split: str, video: str, frames: Sequence[Frame]) -> list[Frame]:
    """Select a video's frames. The seed is its name, so the selection is independent of other videos."""
    order = np.random.default_rng(zlib.crc32(video.encode())).permutation(len(frames)).tolist()
    return [frames[i] for i in sorted(order[: TRAINING_FRAME_COUNT if split == "train" else None])]


def _list_extracted_frames(source: Path) -> dict[str, list[Record]]:
    videos = defaultdict(list)
    for path in sorted(source.glob("[!.]*/[!.]*/[!.]*_image.png")):
        videos[path.parent].append(path)
    records = defaultdict(list)
    for video, frames in videos.items():
        for path in _select_frames(video.parent.name, video.name, frames):
            name = f"{video.name}/{path.name.removesuffix('_image.png')}"
            relative_path, read = path.relative_to(source).as_posix(), partial(_read_frame, path)
            records[video.parent.name].append(Record(name, relative_path, read, files=(path, video)))
    return records


def _read_frame(path: Path) -> Contents:
    masks = sorted(path.parent.glob(path.name.replace("_image.png", "_mask_*.png")))
    planes = []
    for index, mask in enumerate(masks):
        if not mask.stem.endswith(f"_{index:02}"):
            raise InputError(f"{path} has no mask with index {index:02}")
        with open_single_frame(mask, mask) as image:
            planes.append(np.asarray(image.convert("L")))
        if planes[-1].shape != planes[0].shape:
            raise InputError(f"{mask} differs in size from {masks[0].name}, of shape {planes[0].shape}")
    labels = {INSTANCES: encode_png(np.argmax(planes, axis=0).astype(np.uint8))} if planes else {}
    return path.read_bytes(), labels


def _list_tfrecord_frames(source: Path, only: Collection[str]) -> dict[str, list[Record]]:
    files = {x: name for x in sorted(source.rglob("movi_*")) if (name := _TFRECORD_NAME.fullmatch(x.name))}
    if len(directories := sorted({path.parent for path in files})) > 1:
        choices = " or ".join(map(str, directories))
        raise InputError(f"{source} contains several TFRecord directories; specify one: {choices}")
    # If no split matches `only`, keep them all, so that the caller's error can list those available.
    files = {x: name for x, name in files.items() if _SPLIT_ALIASES.get(name[1], name[1]) in only} or files
    for split, expected_count in {(name[1], int(name[2])) for name in files.values()}:
        if (file_count := sum(name[1] == split for name in files.values())) != expected_count:
            raise InputError(
                f"{directories[0]} has {file_count} of the {expected_count} files of the split '{split}'; "
                "use --splits to pack the other splits"
            )
    records: dict[str, list[Record]] = defaultdict(list)
    with create_progress_bar("listing", len(files), unit="files", enabled=bool(files)) as bar:
        for path, name in files.items():
            for index, video in enumerate(_read_videos(path)):
                for frame_index in _select_frames(name[1], video.name, range(len(video.frames))):
                    read = partial(_read_tfrecord_frame, path, index, frame_index)
                    record = Record(f"{video.name}/{frame_index:08}", path.name, read, files=(path,))
                    records[name[1]].append(record)
            bar.update()
    return records


def _read_tfrecord_frame(path: Path, index: int, frame_index: int) -> Contents:
    video = _read_videos(path)[index]
    return video.frames[frame_index], {INSTANCES: video.masks[frame_index]}


def _read_videos(path: Path) -> list[_Video]:
    return _parse_videos(path, path.stat().st_mtime_ns)


@lru_cache(1)  # Frames are packed in the order of their files.
def _parse_videos(path: Path, _mtime_ns: int) -> list[_Video]:
    videos = []
    try:
        for content in tfrecord_iterator(str(path)):
            features = example_pb2.Example.FromString(bytes(content)).features.feature
            keys = ("metadata/video_name", "video", "segmentations")
            names, frames, masks = (list(features[key].bytes_list.value) for key in keys)
            if len(names) != 1 or not frames or len(frames) != len(masks):
                raise InputError(f"{path} has a record that is not a MOVi video")
            videos.append(_Video(names[0].decode(), frames, masks))
    except (RuntimeError, DecodeError, MemoryError, OverflowError, ValueError) as error:
        raise InputError(f"{path} is corrupt or truncated") from error
    if not videos:
        raise InputError(f"{path} is empty")
    return videos
