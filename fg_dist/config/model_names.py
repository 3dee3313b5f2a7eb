"""Resolving the name of a model, which may be `pretrained` or a hub name, to a local path."""

import os
import re
from pathlib import Path

from fg_dist import pretrained
from fg_dist.utils.errors import InputError

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>\S+))?")


def resolve_model_name(name: str | os.PathLike[str], revision: str | None = None) -> str:
    """Return the path of `name`. Download `OWNER/MODEL[@REVISION]`, unless OWNER is a local directory."""
    match = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if not match or Path(match["repository"]).parent.exists():
        if revision:
            raise InputError(f"revision applies to a model on the hub, but {name} is local")
        return os.path.expanduser(pretrained.resolve_run(name))
    if revision and match["revision"]:
        raise InputError(f"{name} already names a revision; remove it, or revision={revision}")

    from fg_dist.config.downloads import DownloadError, download_file  # The hub's client is slow to import.

    try:
        file = download_file(match["repository"], "model.safetensors", revision or match["revision"])
    except DownloadError as error:
        raise InputError(f"{name} is not a local directory, and {error}") from error
    return str(file.parent)
