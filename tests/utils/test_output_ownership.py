"""An output never replaces content that its command did not write."""

import pytest

from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import OutputDirectory, write_atomically


def test_no_overwrite_keeps_concurrently_created_file(tmp_path):
    path = tmp_path / "slots.npz"

    def write_concurrently():
        with write_atomically(path, overwrite=False) as partial:
            partial.write_text("output")
            path.write_text("user")

    with pytest.raises(InputError, match="already exists"):
        write_concurrently()
    assert path.read_text() == "user"
    assert list(tmp_path.iterdir()) == [path]


def test_atomic_write_accepts_maximum_name_length(tmp_path):
    with write_atomically(path := tmp_path / ("x" * 255)) as partial:
        partial.write_text("output")
    assert list(tmp_path.iterdir()) == [path]


def test_ownership_survives_rank_change_and_truncated_record(tmp_path):
    OutputDirectory(tmp_path, "report", rank=1).write_files({"a/b.txt": b"first"})
    with (tmp_path / ".fg-dist-report.1.jsonl").open("a") as file:
        file.write('\n["c.txt", "12')
    OutputDirectory(tmp_path, "report", rank=1).write_files({"a/b.txt": b"second"})
    OutputDirectory(tmp_path, "report").write_files({"a/b.txt": b"third"})
    assert (tmp_path / "a/b.txt").read_bytes() == b"third"
    assert not OutputDirectory(tmp_path, "sweep").is_owned("a/b.txt")


@pytest.mark.parametrize("kind", ["unrecorded", "modified", "symlink", "released"])
def test_unowned_path_prevents_all_writes(kind, tmp_path):
    outputs, path = OutputDirectory(tmp_path, "report"), tmp_path / "b.txt"
    if kind != "unrecorded":
        outputs.write_files({"b.txt": b"user" if kind in ("symlink", "released") else b"first"})
    if kind == "symlink":
        path.symlink_to(path.rename(tmp_path / "target.txt"))
    if kind == "released":
        outputs.release()
    path.write_bytes(b"user")
    with pytest.raises(InputError, match=r"b\.txt already exists, and fg-dist report did not write"):
        OutputDirectory(tmp_path, "report").write_files({"a.txt": b"output", "b.txt": b"output"})
    assert path.read_bytes() == b"user"
    assert not (tmp_path / "a.txt").exists()


def test_truncated_output_is_replaced(tmp_path):
    (outputs := OutputDirectory(tmp_path, "segment")).write_files({"a.txt": b"output"})
    (tmp_path / "a.txt").write_bytes(b"out")
    assert not outputs.is_owned("a.txt")
    outputs.write_files({"a.txt": b"output"})
    assert (tmp_path / "a.txt").read_bytes() == b"output"
