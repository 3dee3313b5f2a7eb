"""Recognising the output directories of fg-dist, so that their images are not read as input."""

import re

_SEGMENT_DIRECTORIES = "labels|overlays|foreground|coco_frames"
_OUTPUT_PATTERNS = {
    ("labels", "overlays"): _SEGMENT_DIRECTORIES,  # fg-dist segment
    (".segmenting",): _SEGMENT_DIRECTORIES,  # fg-dist segment, interrupted
    ("config.yaml", "inputs.json"): r"masks\.png",  # a run
    ("shards", "fusion"): r"masks\.png",  # fg-dist fit and demo
    ("index.html", "tables.tex"): r"\d+-(sizes|masks|losses|scores)\.png",  # fg-dist report
    ("manifest.json",): r"preview(-\d+)?\.jpg",  # a split
}
"""Maps the entries that identify an fg-dist output directory to a pattern for the images written there."""


def select_output_images(entries: set[str]) -> set[str]:
    """Return the `entries` of one directory that are, or contain, images that fg-dist wrote."""
    patterns = [pattern for markers, pattern in _OUTPUT_PATTERNS.items() if entries.issuperset(markers)]
    return {name for pattern in patterns for name in entries if re.fullmatch(pattern, name)}
