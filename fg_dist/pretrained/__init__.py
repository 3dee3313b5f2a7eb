"""The model that ships with fg-dist. This directory is laid out as a run, whose model omits the ViT."""

import os
from pathlib import Path

NAME = "pretrained"
DIRECTORY = Path(__file__).parent
BACKBONE = "vit_small_patch14_reg4_dinov2.lvd142m"
CREDIT = (
    "It derives from fg-dist's `pretrained` model, which was trained without labels on images of PASCAL VOC "
    "2007 (Everingham et al.) and COCO 2014 (Lin et al.). The images keep their owners' licences, many of "
    "which are non-commercial."
)


def resolve_run(run: str | os.PathLike[str]) -> str:
    """Return `DIRECTORY` for `NAME`, unless the working directory has a run of that name, or else `run`."""
    is_local = any(Path(NAME, file_name).exists() for file_name in ("model.safetensors", "config.yaml"))
    return str(DIRECTORY) if os.fspath(run) == NAME and not is_local else os.fspath(run)
