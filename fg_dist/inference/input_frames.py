"""The inputs of `fg-dist segment`: image files, and the frames that each contains."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from data_shards.frames import count_frames, format_frame_name, read_frames
from data_shards.images import find_images, get_image_names, read_rgb_image
from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import compute_file_digest


class InputFrame(NamedTuple):
    """One frame of an input file. The first four fields are those of `ImageResult`."""

    name: str
    file_name: str
    frame_index: int | None
    digest: str
    path: Path
    image: Image.Image | None = None
    """The pixels, if they are already decoded."""

    def __str__(self) -> str:
        return str(self.path) if self.frame_index is None else f"frame {self.frame_index} of {self.path}"

    def read_image(self) -> Image.Image:
        return self.image or read_rgb_image(self.path, self.path)


class InputFiles:
    """The image files in `sources`, which are files or directories."""

    def __init__(self, sources: Sequence[Path]) -> None:
        relative_paths: dict[Path, Path] = {}
        for source in sources:
            if not source.exists():
                raise InputError(f"{source} does not exist")
            paths, root = (find_images(source), source) if source.is_dir() else ([source], source.parent)
            relative_paths |= {path: path.relative_to(root) for path in paths}
        name, count = Counter(relative_paths.values()).most_common(1)[0]
        if count > 1:
            raise InputError(f"{count} of the images are named {name}; pass their common parent directory")
        self.paths = {relative_path.as_posix(): path for path, relative_path in relative_paths.items()}
        """Each file's full path, by its path relative to its source directory."""
        self._names = dict(zip(self.paths, get_image_names(list(relative_paths.values())), strict=True))
        self._used_names = set(self._names.values())

    def list_frames(self, file_name: str) -> list[InputFrame]:
        """Hash a file and name its frames, without decoding them."""
        path, name = self.paths[file_name], self._names[file_name]
        digest, frame_count = compute_file_digest(path), count_frames(path, path)
        if frame_count == 1:
            return [InputFrame(name, file_name, None, digest, path)]
        for prefix in (name, file_name):  # As in `get_image_names`, the suffix resolves a collision.
            names = [format_frame_name(prefix, index, frame_count) for index in range(frame_count)]
            if not (collisions := self._used_names.intersection(names)):
                return [InputFrame(x, file_name, index, digest, path) for index, x in enumerate(names)]
        raise InputError(f"a frame of {path} and another image are both named {min(collisions)}; rename one")


def decode_frames(frames: Sequence[InputFrame]) -> Iterator[InputFrame | InputError]:
    """Decode `frames` of one file in order, since each frame of an animation depends on the previous one.

    A single-frame file is left for `read_image`, which can run in parallel.
    """
    next_index = None
    for frame in frames:
        if frame.frame_index is None:
            yield frame
            continue
        if frame.frame_index != next_index:
            images = read_frames(frame.path, frame.path, start_index=frame.frame_index)
        try:
            image, next_index = next(images), frame.frame_index + 1
        except InputError as error:
            yield InputError(f"frame {frame.frame_index}: {error}")
        else:
            yield frame._replace(image=image)
