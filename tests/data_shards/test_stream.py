import shutil
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from data_shards.order import BatchPartition, SampleOrder
from data_shards.reader import Split
from data_shards.sources import Record, scenes
from data_shards.stream import Stream
from data_shards.writer import pack
from fg_dist.utils.errors import InputError

shard_sizes = st.lists(st.integers(1, 9), min_size=1, max_size=9)


@given(shard_sizes, st.integers(1, 4), st.integers(0, 99))
def test_epoch_contains_each_sample_once(sizes, window, seed):
    order, sample_count = SampleOrder(np.cumsum([0, *sizes]), seed, window=window), sum(sizes)
    for epoch in range(3):
        assert sorted(order[epoch * sample_count + i] for i in range(sample_count)) == [
            (epoch, i) for i in range(sample_count)
        ]


@given(shard_sizes, st.integers(1, 4), st.lists(st.integers(0, 199), max_size=20))
def test_random_access_equals_sequential_access(sizes, window, positions):
    sequential, random_access = (SampleOrder(np.cumsum([0, *sizes]), 0, window=window) for _ in range(2))
    sequence = [sequential[position] for position in range(200)]
    assert [random_access[position] for position in positions] == [
        sequence[position] for position in positions
    ]


def test_order_depends_on_epoch_and_seed():
    def get_epoch_order(seed, epoch):
        order = SampleOrder(np.array([0, 40, 64]), seed)
        return tuple(order[64 * epoch + i][1] for i in range(64))

    assert len({get_epoch_order(0, 0), get_epoch_order(0, 1), get_epoch_order(1, 0), tuple(range(64))}) == 4


@given(st.integers(1, 70), st.integers(1, 20), st.integers(1, 8), st.integers(0, 5))
def test_ranks_partition_global_batch(batch_size, micro_batch_size, world_size, step):
    assume(batch_size >= world_size and (micro_batch_size > 1 or batch_size % world_size == 0))
    ranks = [
        BatchPartition(batch_size, micro_batch_size, rank, world_size).get_positions(step)
        for rank in range(world_size)
    ]
    micro_batches = [micro_batch for rank in ranks for micro_batch in rank]
    assert [position for micro_batch in micro_batches for position in micro_batch] == list(
        range(step * batch_size, (step + 1) * batch_size)
    )
    assert len({len(rank) for rank in ranks}) == 1
    assert all(1 <= len(micro_batch) <= micro_batch_size for micro_batch in micro_batches)


def test_world_size_above_batch_size_is_rejected():
    with pytest.raises(InputError, match="batch_size 2"):
        BatchPartition(2, 8, 0, 3)


def summarize_sample(sample, rng):
    return {"corner": np.array(sample.photo().getpixel((0, 0))), "draw": rng.random()}


def read_global_batches(split, steps, *, world_size=1, micro_batch_size=6, workers=0):
    streams = [
        Stream(split, summarize_sample, BatchPartition(6, micro_batch_size, rank, world_size), seed=3)
        for rank in range(world_size)
    ]
    ranks = [list(stream.load_steps(steps, workers=workers)) for stream in streams]
    batches = [batch for step in zip(*ranks, strict=True) for rank in step for batch in rank]
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


@pytest.mark.parametrize(
    "layout", [{"world_size": 2}, {"world_size": 4, "workers": 2}, {"micro_batch_size": 4, "workers": 2}]
)
def test_batches_are_independent_of_layout(shards, layout):
    split = Split(shards / "train")
    expected = read_global_batches(split, range(7))
    torch.testing.assert_close(read_global_batches(split, range(7), **layout), expected, rtol=0, atol=0)
    assert expected["index"][:40].bincount().tolist() == [2] * 20
    assert len(expected["draw"].unique()) == 42


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[11], [7, 3, 1], [16, 16, 16, 16]], ids=str)
@pytest.mark.parametrize("layout", [{}, {"world_size": 2, "workers": 2}], ids=str)
def test_uneven_shards_yield_each_sample_once_per_epoch(sizes, layout, tmp_path):
    sample_count, records = sum(sizes), iter(scenes.splits(train=sum(sizes))["train"])
    unreadable = Record("bad", "bad.jpg", lambda: (b"", {}), required=False)
    padded = [next(records) if i < size else unreadable for size in sizes for i in range(sizes[0])]
    pack({"train": padded}, tmp_path, source="scenes", shard_size=sizes[0], workers=1)
    split = Split(tmp_path / "train")
    assert [shard.samples for shard in split.manifest.shards] == sizes

    indices = read_global_batches(split, range(sample_count // 3 + 1), **layout)["index"].tolist()
    first, second = indices[:sample_count], indices[sample_count : 2 * sample_count]
    assert sorted(first) == sorted(second) == list(range(sample_count))
    assert first != second


def test_workers_leak_no_files_or_memory(shards):
    batches = Stream(Split(shards / "train"), summarize_sample, BatchPartition(6, 6), seed=0).load_steps(
        range(200), workers=1
    )
    existing_children = psutil.Process().children()
    open_file_counts, resident_bytes = [], []
    for _ in islice(batches, 100):  # Thirty epochs, in steps that end within shards.
        (worker,) = set(psutil.Process().children()) - set(existing_children)
        open_file_counts.append(len(worker.open_files()))
        resident_bytes.append(worker.memory_info().rss)
    assert (
        max(open_file_counts[50:]) <= min(open_file_counts[:50]) + 6
    )  # One shard, and the batches in the queue.
    assert resident_bytes[-1] - resident_bytes[50] < 2**21  # The images of those steps total 60 MB.


def test_stream_starts_at_any_step(shards):
    split = Split(shards / "train")
    tail = {name: values[18:] for name, values in read_global_batches(split, range(7)).items()}
    torch.testing.assert_close(read_global_batches(split, range(3, 7)), tail, rtol=0, atol=0)


def test_shard_truncated_during_streaming_raises_input_error(shards, tmp_path):
    split = Split(shutil.copytree(shards / "train", tmp_path / "copy"))
    (tmp_path / "copy/000001.tar").write_bytes(b"")
    with pytest.raises(InputError, match=r"^\S*000001\.tar[^\n]*$"):
        read_global_batches(split, range(4), workers=1)
