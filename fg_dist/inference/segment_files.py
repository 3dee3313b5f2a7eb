"""`fg-dist segment`: label maps and overlays for files and directories of images."""

import errno
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, field
from itertools import chain, islice
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from fg_dist.inference.formats.outputs import OutputOptions
from fg_dist.inference.input_frames import InputFiles, InputFrame, decode_frames
from fg_dist.inference.progress_log import COMMAND, ImageResult, ProgressLog, open_progress_log
from fg_dist.inference.segmentation import Segmentation
from fg_dist.inference.segmenter import Segmenter
from fg_dist.utils.distributed import gather_from_ranks, get_rank, get_world_size, run_on_main_rank
from fg_dist.utils.errors import InputError
from fg_dist.utils.progress import create_progress_bar
from fg_dist.utils.storage import OutputDirectory, compute_checksum
from fg_dist.utils.threads import map_in_threads

log = logging.getLogger(__name__)


def segment_files(
    segmenter: Segmenter, sources: Sequence[Path], out: Path, options: OutputOptions, *, refine: str
) -> int:
    """Write `labels/`, `overlays/` and the files that `options` select.

    The ranks divide the files between them. After an interruption, only the frames whose input has changed,
    or whose outputs are not intact, are segmented. Return the number of frames.
    """
    inputs, model = InputFiles(sources), segmenter.model
    if "foreground" in options.extras and not model.has_foreground:
        raise InputError("--foreground requires an indicator, but this model has no indicator")
    options_key = json.dumps(
        [model.get_description(), model.get_inference_config(), refine, astuple(options)]
    )
    top_level_names = [*options.directories, *(x for x in options.summary_names if "/" not in x)]
    with ExitStack() as stack:
        progress_logs: list[ProgressLog] = []  # Only rank 0 has one.

        def open_log() -> dict[str, ImageResult]:
            checksum = compute_checksum(model.state_dict(), options_key)
            progress_log = stack.enter_context(open_progress_log(out, top_level_names, checksum))
            progress_logs.append(progress_log)
            return progress_log.results

        def write_summary_files() -> None:
            outputs = OutputDirectory(out, COMMAND)  # Reloaded, to include the other ranks' files.
            if finished:
                options.write_summary_files(outputs, finished)
            image_outputs = chain.from_iterable(map(options.list_image_outputs, finished))
            outputs.remove_all_except({*image_outputs, *(options.summary_names if finished else ())})

        logged_results = run_on_main_rank(open_log)
        if unknown_names := {x.file_name for x in logged_results.values()} - inputs.paths.keys():
            example = min(unknown_names)
            raise InputError(f"{out} was started with other images, such as {example}; choose another --out")
        file_names = list(inputs.paths)[get_rank() :: get_world_size()]
        with create_progress_bar("segmenting", len(file_names), enabled=get_rank() == 0) as bar:
            rank_outputs = OutputDirectory(out, COMMAND, rank=get_rank())
            job = _RankJob(inputs, rank_outputs, options, logged_results, bar)
            frames = job.iterate_pending_frames(file_names)
            results = segmenter.segment_stream(
                frames,
                job.read_image,
                job.write_outputs,
                refine=refine,
                object_filter=options.object_filter,
                with_foreground="foreground" in options.extras,
            )
            for entry in filter(None, _gather_results(results, bar)):
                for progress_log in progress_logs:
                    progress_log.append_result(entry)
        file_indices = {name: index for index, name in enumerate(inputs.paths)}
        finished = list(chain(*gather_from_ranks(lambda: job.finished)))
        finished.sort(key=lambda x: (file_indices[x.file_name], x.frame_index))
        run_on_main_rank(write_summary_files)
        # Raising within the block keeps the progress log.
        if errors := list(chain(*gather_from_ranks(lambda: job.write_errors))):
            raise InputError(
                f"{len(finished)} image(s) were written and {len(errors)} failed, which the same command "
                f"retries. {min(errors)}"
            )
    if not finished:
        raise InputError("none of the images could be read")
    return len(finished)


@dataclass
class _RankJob:
    """Reads one rank's frames and writes their outputs. A frame that fails is logged and skipped."""

    inputs: InputFiles
    outputs: OutputDirectory
    options: OutputOptions
    logged_results: dict[str, ImageResult]
    bar: tqdm
    finished: list[ImageResult] = field(default_factory=list)
    write_errors: list[str] = field(default_factory=list)

    def iterate_pending_frames(self, file_names: list[str]) -> Iterator[InputFrame]:
        for frames in map_in_threads(self._list_pending_frames, file_names):
            self.bar.total = (self.bar.total or 0) + max(len(frames) - 1, 0)
            self.bar.update(not frames)
            for frame in decode_frames(frames):
                if isinstance(frame, InputFrame):
                    yield frame
                else:
                    _log_skipped(frame)
                    self.bar.update()

    def _list_pending_frames(self, file_name: str) -> list[InputFrame]:
        pending = []
        try:
            for frame in self.inputs.list_frames(file_name):
                entry = self.logged_results.get(frame.name)
                names = self.options.list_image_outputs(entry) if entry else ()
                if entry and entry[:4] == frame[:4] and all(map(self.outputs.is_owned, names)):
                    self.finished.append(entry)
                else:
                    pending.append(frame)
        except (InputError, OSError) as error:
            _log_skipped(error)
        return pending

    def read_image(self, frame: InputFrame) -> Image.Image | None:
        try:
            return frame.read_image()
        except InputError as error:
            _log_skipped(error)
            self.bar.update()
            return None

    def write_outputs(
        self, frame: InputFrame, image: Image.Image, result: Segmentation
    ) -> ImageResult | None:
        try:
            entry = ImageResult(*frame[:4], result.scores.tolist(), [x.label for x in result.instances])
            encoders = self.options.list_image_outputs(entry)
            contents = {name: encode(image, result) for name, encode in encoders.items()}
            self.outputs.write_files(contents, fsync=False)  # Resuming verifies each file's digest.
        except (InputError, OSError, ValueError, MemoryError) as error:
            message = f"Cannot write the outputs of {frame}: {str(error) or type(error).__name__}"
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(message) from error  # Every later frame would fail too.
            log.error("%s", message)
            self.write_errors.append(message)
            return None
        self.finished.append(entry)
        return entry


def _log_skipped(error: Exception) -> None:
    # Ranks other than 0 log only errors.
    log.log(logging.ERROR if get_rank() else logging.WARNING, "Skipped: %s", error)


def _gather_results[Result](results: Iterator[Result], bar: tqdm) -> Iterator[Result]:
    """Yield every rank's results on every rank. Results are gathered in chunks, so ranks seldom wait."""
    chunk_size = 1 if get_world_size() == 1 else 64
    while any(chunks := gather_from_ranks(lambda: list(islice(results, chunk_size)))):
        bar.update(len(chunks[get_rank()]))
        yield from chain(*chunks)
