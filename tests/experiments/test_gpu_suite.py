"""`make gpu`, run on the CPU with `--tiny`."""

import json
import sys

import pytest
from helpers import ROOT, find_processes, run_process

FAILING_TESTS_SOURCE = """
import time
import pytest

@pytest.mark.gpu
@pytest.mark.parametrize("divisor", [1, 0])
def test_division(divisor):
    assert 1 / divisor

@pytest.mark.gpu
def test_hang():
    open("hung", "w").close()
    time.sleep(1000)
"""
EXPIRE_ON_HANG_SCRIPT = """
import sys, threading, time
from pathlib import Path
from fg_dist.cli import main
from fg_dist.benchmarks.gpu_suite import checks

def wait_until_hung(event, timeout=None, wait=threading.Event.wait):
    while timeout == 600 and not Path("hung").exists():
        time.sleep(0.05)
    return wait(event, 0 if timeout == 600 else timeout)

threading.Event.wait, checks.TESTS, checks.MAX_TEST_PROCESSES = wait_until_hung, Path.cwd(), 1
main(sys.argv[1:])
"""


def read_results(directory):
    return json.loads((directory / "results.json").read_text())["results"]


@pytest.mark.slow
def test_tiny_suite_runs_every_section(real_data, tmp_path):
    source, target = real_data / "VOCdevkit/VOC2007", tmp_path / "data/VOCdevkit/VOC2007"
    (list_directory := target / "ImageSets/Segmentation").mkdir(parents=True)
    for name in ("JPEGImages", "SegmentationClass", "SegmentationObject"):
        (target / name).symlink_to(source / name)
    for name in ("train.txt", "val.txt"):
        image_names = (source / "ImageSets/Segmentation" / name).read_text().split()
        (list_directory / name).write_text("\n".join(image_names[:4]))

    command = [sys.executable, "-m", "fg_dist", "bench-gpu", "--tiny", f"--data={tmp_path}/data"]
    selected_test = "-k test_scores_match_one_hot_baseline"
    output = run_process([*command, f"--out={tmp_path}/out"], cwd=ROOT, PYTEST_ADDOPTS=selected_test).stdout
    results = read_results(tmp_path / "out")
    assert results.pop("bench kernel")["outcome"] == "skipped"
    assert {result["outcome"] for result in results.values()} == {"passed"}
    assert results["tests"]["counts"] == {"passed": 1}
    assert "Ready to train" in (tmp_path / "out/doctor-zero2.log").read_text()
    (row,) = (result["row"] for result in results.values() if "row" in result)
    assert row["ratio"] > 0 and row["sides"]["ours"]["step_alone"] > 0 and row["sides"]["ours"]["top_kernels"]
    stages = {name: list(x["runs"]) for name, x in results.items() if "runs" in x}
    assert stages == {
        "fast": ["indicator", "fusion"],
        "paper": ["indicator", "fusion"],
        "paper-no-warm-start": ["indicator"],
        "paper-no-indicator": ["fusion"],
    }
    assert f"{results['fast']['runs']['fusion']['val']['mbo_i']:.1f}" in output


@pytest.mark.slow
def test_deadline_kills_hung_test_and_keeps_results(tmp_path):
    (tmp_path / "conftest.py").touch()
    (tmp_path / "test_failing.py").write_text(FAILING_TESTS_SOURCE)
    arguments = ["bench-gpu", "tests", "--tiny", "--minutes=10", "--out=out"]
    result = run_process([sys.executable, "-c", EXPIRE_ON_HANG_SCRIPT, *arguments], cwd=tmp_path, check=False)
    tests = read_results(tmp_path / "out")["tests"]
    assert (result.returncode, tests["outcome"]) == (2, "timed out")
    assert tests["counts"] == {"passed": 1, "failed": 1}
    assert "ZeroDivisionError" in tests["failures"]["test_failing.py::test_division[0]"]
    assert "FAILED test_failing.py::test_division[0]" in result.stdout
    assert not find_processes(str(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["test"], "did you mean 'tests'"),
        (["--data=."], "VOCdevkit"),
        (["--minutes=0"], "above 0"),
        ([], "did not write"),
    ],
)
def test_invalid_argument_is_rejected_before_writing(arguments, message, run_failing_cli, tmp_path):
    (tmp_path / "results.json").write_text("user data")
    assert message in run_failing_cli("bench-gpu", "--tiny", f"--out={tmp_path}", *arguments)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]
