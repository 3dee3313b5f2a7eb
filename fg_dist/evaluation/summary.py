"""The result of scoring a split, as plain values and as a table."""

from typing import Any

from data_shards.reader import Split
from fg_dist.evaluation.metrics import Scores, average_scores
from fg_dist.evaluation.protocols import ProtocolName, get_protocol
from fg_dist.utils.formatting import format_text_table

Report = dict[str, Any]

COLUMNS = {"mbo_i": "mBO^i", "mbo_c": "mBO^c", "miou": "mIoU", "fg_ari": "FG-ARI", "fg_iou": "FG IoU"}


def build_report(
    split: Split, protocol: ProtocolName, per_image: dict[str, Scores], **details: Any
) -> Report:
    return {
        "images": len(per_image),
        "protocol": protocol,
        **average_scores(per_image.values()),
        "images_without_objects": sum(scores["mbo_i"] is None for scores in per_image.values()),
        "label_size": get_protocol(split, protocol).label_size,
        "data": split.manifest.fingerprint,
        "source": split.manifest.source,
        **details,
        "per_image": per_image,
    }


def format_report(report: Report) -> str:
    title = f"{report['images']} images, protocol '{report['protocol']}', in percent"
    if report.get("step"):
        title = f"After step {report['step']}: {title}"
    lines = ["; ".join([title, *list_caveats(report)])]
    if "ap" in report:
        lines.append("On whole images: mask AP {ap:.1f}, AP50 {ap50:.1f}, AR {ar:.1f}".format_map(report))
    else:
        lines.append(
            format_table(report.get("sources", {"label maps": report}) | report.get("baselines", {}))
        )
    if "recall50" in report:
        lines.append(f"As detections: mask AP50 {report['ap50']:.1f}, recall {report['recall50']:.1f}")
    if report.get("collapse_reasons"):
        lines.append(f"The model has COLLAPSED: {'; '.join(report['collapse_reasons'])}")
    return "\n".join(lines)


def list_caveats(report: Report) -> list[str]:
    """Return notes that qualify the scores, such as how many of the scored images were trained on."""
    notes = {
        "images_trained_on": "{} of the scored images were trained on",
        "objects_without_masks": "{} object(s) with only a box are left out",
    }
    return [note.format(report[key]) for key, note in notes.items() if report.get(key)]


def format_table(rows: dict[str, Scores]) -> str:
    columns = [name for name in COLUMNS if any(name in scores for scores in rows.values())]
    lines = [[label, *(format_score(scores.get(name)) for name in columns)] for label, scores in rows.items()]
    return format_text_table([["", *(COLUMNS[name] for name in columns)], *lines])


def format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.1f}"
