"""A segmentation data set for ultralytics, with one class."""

from collections.abc import Sequence

from fg_dist.inference.formats.polygons import trace_outline
from fg_dist.inference.regions import Region

DIRECTORY = "yolo"
CONFIG_NAME, CONFIG = f"{DIRECTORY}/data.yaml", b"train: images\nval: images\nnames: [object]\n"


def get_label_name(image_name: str) -> str:
    """Return the path at which ultralytics looks for the labels of `image_name`, which has no suffix."""
    return "/labels/".join(f"{DIRECTORY}/images/{image_name}".rsplit("/images/", 1)) + ".txt"


def encode_labels(regions: Sequence[Region]) -> bytes:
    lines = (" ".join(["0", *(f"{x:.6f}" for x in trace_outline(region).flat)]) for region in regions)
    return "".join(f"{line}\n" for line in lines).encode()
