"""The published scores, and which runs they compare with. All are for DINO ViT-B/16 on the full data."""

from fg_dist.experiments.report.groups import FoundRun

CREDIT = (
    "Published figures are not ours: they are of DINO ViT-B/16, trained and scored on the full data sets. "
    "Those of DINOSAUR on COCO are from Tables 1 and 2 of the supplement to Tian et al. (CVPR 2025), "
    "and the others as quoted by MUFASA (CVPR 2026)."
)

_SLOT_COUNTS = {"coco": 7, "voc": 6, "movi": 11}

# Maps (data set, host, indicator) to foreground IoU, mBO^i and mBO^c.
_SCORES: dict[tuple[str, str, str], tuple[float | None, ...]] = {
    ("coco", "dinosaur", "none"): (None, 31.1, 38.9),
    ("coco", "dinosaur", "random"): (None, 19.0, 24.5),
    ("coco", "dinosaur", "vit"): (31.3, 31.1, 39.4),
    ("coco", "dinosaur", "trained"): (48.4, 31.2, 40.1),
    ("coco", "dinosaur", "pixel"): (33.2, 28.3, 35.4),
    ("coco", "dinosaur", "pixel+stuff"): (32.9, 26.9, 34.9),
    ("coco", "dinosaur", "pixel+sep"): (46.3, 30.8, 39.3),
    ("coco", "dinosaur", "pixel+stuff+sep"): (48.4, 31.5, 39.9),
    ("voc", "dinosaur", "none"): (None, 44.0, 51.2),
    ("movi", "dinosaur", "none"): (None, 42.4, None),
    ("coco", "spot", "none"): (None, 34.7, 44.3),
    ("voc", "spot", "none"): (None, 48.1, 55.3),
    ("movi", "spot", "none"): (None, 47.0, None),
    ("coco", "spot", "trained"): (None, 35.7, 45.3),
    ("voc", "spot", "trained"): (None, 49.3, 56.5),
    ("movi", "spot", "trained"): (None, 49.0, None),
}


def get_published_scores(run: FoundRun) -> tuple[float | None, ...]:
    source, values, no_scores = run.scores.get("source", ""), run.config_values, (None, None, None)
    if run.inputs["stage"] != "fusion" or values["num_slots"] != _SLOT_COUNTS.get(source):
        return no_scores
    # SPOT's published scores are from its second stage.
    if values["host"] == "spot" and not values["teacher"]:
        return no_scores
    return _SCORES.get((source, values["host"], _classify_indicator(run)), no_scores)


def _classify_indicator(run: FoundRun) -> str:
    if run.config_values["mode"] == "none":
        return "none"
    if run.config_values.get("vit_indicator"):
        return "vit"
    if "indicator" not in run.parents:
        return "unknown"
    values = run.parents["indicator"].config_values
    if not values["optimizer.lr"]:
        return "random"
    losses = "+".join(name for name in ("pixel", "stuff", "sep") if values[f"loss.{name}"])
    return "trained" if values["loss.warm_start"] and losses == "pixel+stuff+sep" else losses
