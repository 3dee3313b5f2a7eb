"""Selection among the candidates of a check, which is shared by kernels, graphs and decoders."""

import os
from pathlib import Path

import pytest
import torch
from faulty_checks import ScriptedCheck
from fork_server import fork_python_processes

from fg_dist.autotune import cache, selection
from fg_dist.autotune.checks import Outcome

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")


@pytest.fixture
def select_candidate(gpu, tmp_path):
    """A function that selects with no history, and returns the selection and the candidates that ran."""

    def select_candidate(*candidates, **options):
        (call_log := tmp_path / "calls").write_text("")
        selected = selection.run_selection(ScriptedCheck(candidates, str(call_log)), CUDA, 2, **options)
        return selected, call_log.read_text().split()

    return select_candidate


def get_cache_file():
    (path,) = Path(os.environ[cache.DIRECTORY_VARIABLE]).glob("*.json")
    return path


def test_fastest_correct_candidate_is_selected(select_candidate, caplog):
    caplog.set_level("INFO", "fg_dist")
    assert select_candidate("2", "1", "3")[0] == "1"
    assert caplog.messages == ["Scripted check uses '1': 2 2.00 ms, 1 1.00 ms, 3 3.00 ms"]
    assert select_candidate("4", "3")[0] == "3"
    assert select_candidate("wrong", "2", "3")[0] == "2"


@pytest.mark.parametrize(
    "name", ["torch.cuda.get_device_name", "fg_dist.autotune.cache._get_version", "shutil.which"]
)
def test_outcomes_are_cached_until_gpu_or_library_changes(name, select_candidate, monkeypatch):
    assert select_candidate("1", "2") == ("1", ["2", "1"])
    assert select_candidate("1", "2") == ("1", [])
    monkeypatch.setattr(name, lambda *_: "another")
    assert select_candidate("1", "2") == ("1", ["2", "1"])


@pytest.mark.parametrize("content", ["", "[]", '{"1": 5}', '{"1": ["x", 2], "2": [2, null]}', "{}"])
def test_corrupt_cache_file_is_ignored(content, select_candidate):
    select_candidate("1", "2")
    get_cache_file().write_text(content)
    assert select_candidate("1", "2") == ("1", ["2", "1"])


def test_cached_fault_expires(select_candidate):
    select_candidate("wrong", "2")
    assert select_candidate("wrong", "2") == ("2", [])
    os.utime(get_cache_file(), (0, 0))
    assert select_candidate("wrong", "2") == ("2", ["2", "wrong"])


def test_unwritable_cache_directory_is_ignored(select_candidate, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv(cache.DIRECTORY_VARIABLE, str(tmp_path / "file/cache"))
    assert select_candidate("1", "2")[0] == "1"


def test_all_ranks_select_by_the_slowest_rank(select_candidate):
    def create_gather(*other_ranks):
        local = {"1": Outcome(1), "2": Outcome(2), "3": Outcome(3)}
        return lambda _: [local, *(local | outcomes for outcomes in other_ranks)]

    for other_ranks, previous, expected in [
        ([{}], None, "1"),
        ([{"1": Outcome(2.5)}], None, "2"),
        ([{}], "2", "2"),
        ([{"1": Outcome(fault="is wrong")}, {"2": Outcome(4)}], "1", "3"),
    ]:
        assert (
            select_candidate("1", "2", "3", gather=create_gather(*other_ranks), previous=previous)[0]
            == expected
        )


@pytest.mark.slow
@pytest.mark.isolated
@pytest.mark.parametrize(("fault", "message"), [("crash", "crashed with status -6"), ("hang", "timed out")])
def test_candidates_after_a_fatal_fault_are_checked(fault, message, select_candidate, caplog):
    with fork_python_processes():
        assert select_candidate(fault, "2", "3") == ("2", ["3", fault, "3", "2"])
    assert f"since '{fault}' {message}" in caplog.text
