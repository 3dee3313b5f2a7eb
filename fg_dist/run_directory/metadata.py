"""Reading and writing a run's metadata. The directory is untrusted, so each file is validated."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import AfterValidator, Field

from fg_dist.config.migration import migrate_config
from fg_dist.config.resolution import CONFIG, INPUTS
from fg_dist.config.schema import Values, flatten_values
from fg_dist.config.yaml_files import read_yaml
from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import read_json, write_text

RESULTS, TRAINED_ON = "results.json", "trained_on.json"


class _Scores(TypedDict):
    mbo_i: float | None
    mbo_c: float | None
    miou: float | None
    fg_ari: float | None
    fg_iou: NotRequired[float | None]


class _Report(_Scores):
    images: int
    data: str
    source: NotRequired[str]
    protocol: Literal["spot", "dinosaur"]
    masks: str
    sources: dict[str, _Scores]
    baselines: dict[str, _Scores]
    per_image: dict[str, _Scores]
    foreground_shares: NotRequired[dict[str, Annotated[float, Field(ge=0, le=1)]]]


def _validate_report(report: _Report) -> _Report:
    if report["masks"].partition("+")[0] not in report["sources"]:
        raise ValueError("the reported masks are not among its sources")
    if not report.get("foreground_shares", {}).keys() <= report["per_image"].keys():
        raise ValueError("foreground_shares has an image that per_image lacks")
    return report


class _VqvaeReport(TypedDict):
    psnr: float


class _Results(TypedDict, total=False):
    steps: int
    version: str
    collapsed: bool
    collapse_reasons: list[str]
    val: Annotated[_Report, AfterValidator(_validate_report)] | _VqvaeReport


def read_config(directory: Path) -> Values:
    """Read the run's config, migrated to this release."""
    return migrate_config(dict(flatten_values(read_yaml(directory / CONFIG, infer_types=True))))


def read_inputs(directory: Path) -> dict[str, Any]:
    """Read the run's stage, and the fingerprints of its inputs."""
    inputs = read_json(directory / INPUTS, dict[str, str | None])
    if not {"stage", "data.train"} <= inputs.keys():
        raise InputError(f"{directory / INPUTS} is corrupt: it names no stage or no data")
    return inputs


def read_results(directory: Path) -> dict[str, Any] | None:
    """Read the run's results, or return None if it has not finished."""
    return read_json(directory / RESULTS, _Results) if (directory / RESULTS).exists() else None


def read_training_digests(directory: Path) -> set[str]:
    """Read the recorded digests of the training images of the run and its parent runs.

    The set also includes the fingerprint of the training split, since some runs record nothing else.
    """
    digests = read_json(directory / TRAINED_ON, list[str]) if (directory / TRAINED_ON).exists() else []
    return {*digests, *([read_inputs(directory)["data.train"]] if (directory / INPUTS).exists() else [])}


def write_training_digests(directory: Path, digests: list[str], parent_runs: list[Path]) -> None:
    if not (directory / TRAINED_ON).exists():  # A resumed run has the same inputs.
        all_digests = set(digests).union(*map(read_training_digests, parent_runs))
        write_text(directory / TRAINED_ON, json.dumps(sorted(all_digests)))
