"""The check for `--decode auto`, which compares and times both decoders on the run's training images."""

import math
import re
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from data_shards.order import BatchPartition
from data_shards.reader import Split
from data_shards.stream import Batch, Stream
from fg_dist.autotune.checks import Benchmark, MismatchError
from fg_dist.engine.upload import upload_ahead
from fg_dist.transforms.decoding import Decoder, PendingBatch, collate_samples

COMPARED_BATCH_COUNT = 4
MAX_TIMED_ROUNDS, MAX_TIMING_SECONDS = 3, 0.7
MAX_LUMA_ERROR, MAX_COLOUR_BIAS = 3.0, 6.0
"""Per view, in grey levels: the mean absolute error of the luma, and the error of a channel's mean.

Unlike libjpeg, nvJPEG does not interpolate chroma. That changes edge colours, but barely affects these.
"""


class DecodeCheck(NamedTuple):
    location: str
    transform: Callable[..., dict[str, Any]]
    """A picklable `transform(sample, rng, decode=...)`, whose result has a `pixels` entry."""
    workers: int

    @property
    def candidates(self) -> tuple[str, ...]:
        return ("gpu", "cpu")

    @property
    def label(self) -> str:
        return "JPEG decoding"

    def get_cache_key(self) -> str:
        split = Split(self.location)
        mean_bytes = sum(shard.size for shard in split.manifest.shards) / len(split)
        transform = re.sub(r" at 0x[0-9a-f]+", "", repr(self.transform))
        return f"{transform}, {self.workers} workers, {2 ** round(math.log2(mean_bytes))} bytes per image"

    def create_benchmark(self, batch_size: int, device: torch.device) -> Benchmark:
        split, expected = Split(self.location), list[Tensor]()

        def measure_decoder(candidate: str) -> float:
            milliseconds, batches = self._run_loader(split, cast(Decoder, candidate), batch_size, device)
            if candidate == "cpu":
                expected[:] = batches
            for actual_pixels, expected_pixels in zip(batches, expected, strict=True):
                require_similar_pixels(actual_pixels, expected_pixels)
            return milliseconds

        return measure_decoder

    def _run_loader(
        self, split: Split, decode: Decoder, batch_size: int, device: torch.device
    ) -> tuple[float, list[Tensor]]:
        """Return the milliseconds per batch, and the pixels of the first batches."""
        decoder_errors: list[str | None] = []

        def create_stream(size: int) -> Stream:
            transform = partial(self.transform, decode=decode)
            return Stream(split, transform, BatchPartition(size, size), seed=0, collate=collate_samples)

        def to_device(batch: Batch) -> Batch:
            pixels = batch["pixels"].to(device, non_blocking=True)
            if isinstance(batch["pixels"], PendingBatch) and batch["pixels"].names:
                decoder_errors.append(batch["pixels"].decoder_error)
            return {"pixels": pixels}

        # Compile before the workers start. Otherwise they would fill their queues and bias the timing.
        to_device(create_stream(min(batch_size, 8)).load_micro_batch(0))

        # The workers deliver their batches at about the same time, so only whole rounds are timed. The first
        # round includes their start-up.
        round_size = max(self.workers, COMPARED_BATCH_COUNT // 2)
        steps = range((1 + MAX_TIMED_ROUNDS) * round_size)
        loaded = create_stream(batch_size).load_steps(steps, workers=self.workers, pin_memory=True)
        batches, round_ends = [], []
        with closing(upload_ahead(loaded, to_device, device)) as uploaded:
            for count, (batch,) in enumerate(uploaded, 1):
                if count <= COMPARED_BATCH_COUNT:
                    batches.append(batch["pixels"])
                if count % round_size == 0:
                    torch.cuda.synchronize(device)
                    round_ends.append(time.perf_counter())
                    if round_ends[-1] - round_ends[0] > MAX_TIMING_SECONDS:
                        break
        if decoder_errors and all(decoder_errors):
            raise RuntimeError(f"nvJPEG failed on every batch: {decoder_errors[0]}")
        return 1000 * (round_ends[-1] - round_ends[0]) / ((len(round_ends) - 1) * round_size), batches


def require_similar_pixels(actual: Tensor, expected: Tensor) -> None:
    """Compare uint8 (B, 3, S, S) or (B, V, S, S, 3), view by view."""
    if actual.shape != expected.shape:
        raise MismatchError(f"returned shape {tuple(actual.shape)}; expected {tuple(expected.shape)}")
    difference = actual.float() - expected.float()
    difference = difference.flatten(0, 1).movedim(-1, 1) if difference.ndim == 5 else difference
    red, green, blue = difference.unbind(1)
    luma_error = (0.299 * red + 0.587 * green + 0.114 * blue).abs().mean(dim=(1, 2)).max().item()
    colour_bias = difference.mean(dim=(2, 3)).abs().max().item()
    if luma_error > MAX_LUMA_ERROR or colour_bias > MAX_COLOUR_BIAS:
        raise MismatchError(f"differs by {luma_error:.1f} grey levels in luma, {colour_bias:.1f} in colour")
