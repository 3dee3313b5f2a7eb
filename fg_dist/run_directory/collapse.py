"""Reading the recorded result of a model's collapse check."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from fg_dist.engine.metric_logger import read_metrics
from fg_dist.models.serialization import FORMAT_VERSION, MODEL_FILE_NAME
from fg_dist.run_directory.metadata import read_results
from fg_dist.utils.errors import InputError, format_one_line
from fg_dist.utils.storage import read_info

CARD, CARD_NOTICE = "README.md", "**Its training collapsed:** "

_THRESHOLDS = {
    "largest_mask_share": (0.95, "one mask covers almost every image"),
    "mask_similarity": (0.98, "all masks are alike"),
    "shared_layout": (0.95, "every image gets the same masks"),
}


def list_collapse_reasons(metrics: Mapping[str, float]) -> list[str]:
    """Describe each of the `metrics` that exceeds its threshold. The list is empty if none does."""
    return [reason for name, (threshold, reason) in _THRESHOLDS.items() if metrics.get(name, 0) > threshold]


def read_collapse_reasons(directory: Path) -> list[str]:
    """Read the collapse reasons of a finished run or an export. The list is empty if there are none."""
    with suppress(InputError):  # The model file is usable without its run's metadata.
        if "collapsed" in (results := read_results(directory) or {}):
            return _sanitize_reasons(results.get("collapse_reasons")) if results["collapsed"] else []
    info = read_info(directory / MODEL_FILE_NAME, version=FORMAT_VERSION)
    if "collapse_reasons" in info:
        return _sanitize_reasons(info["collapse_reasons"]) if info["collapse_reasons"] else []
    # Exports of previous releases record a collapse only in their card.
    card = (directory / CARD).read_text("utf-8", "replace") if (directory / CARD).is_file() else ""
    notice = re.search(rf"^{re.escape(CARD_NOTICE)}(.*)\.$", card, re.MULTILINE)
    return _sanitize_reasons(notice[1].split("; ")) if notice else []


def read_checkpoint_collapse_reasons(run_directory: Path, step: int) -> list[str]:
    """Read the collapse reasons of a run's latest check up to `step`."""
    with suppress(InputError, TypeError):  # A checkpoint is usable without its run's metadata.
        if (results := read_results(run_directory) or {}).get("steps") == step and "collapsed" in results:
            return read_collapse_reasons(run_directory)
        for line in reversed(read_metrics(run_directory)):
            if line["step"] <= step and "collapse/collapsed" in line:
                return list_collapse_reasons({name: line.get(f"collapse/{name}", 0) for name in _THRESHOLDS})
    return []


def _sanitize_reasons(reasons: object) -> list[str]:
    """Return a non-empty list of single lines, whatever value an untrusted file holds."""
    if not isinstance(reasons, list) or not reasons:
        return ["no reason is recorded"]
    return [format_one_line(reason) for reason in reasons[: len(_THRESHOLDS)]]
