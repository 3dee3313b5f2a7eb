"""Keeping credentials out of a split's URL, which is written to a run's config, logs and reports."""

import re
from pathlib import Path

from fg_dist.utils.errors import InputError

_URL_PATTERN = re.compile(r"(?P<scheme>\w+)://(?:(?P<user>[^/]*)@)?(?P<plain>[^?#]*)(?P<query>.*)", re.DOTALL)
_SCHEMES_WITH_USERNAME = ("abfs", "abfss", "az", "sftp", "ssh")
"""In these schemes, the part before the @ is a container or a login name, not a token."""


def is_url(location: str | Path) -> bool:
    return _URL_PATTERN.match(str(location)) is not None


def strip_credentials(location: str) -> str:
    if not (parts := _URL_PATTERN.match(location)):
        return location
    is_username = parts["scheme"] in _SCHEMES_WITH_USERNAME and ":" not in (parts["user"] or "")
    user = parts["user"] if is_username else None
    return f"{parts['scheme']}://{f'{user}@' if user else ''}{parts['plain']}"


def require_no_credentials(location: str) -> None:
    if (stripped := strip_credentials(location)) != location:
        host = stripped.split("/")[2].partition(":")[0]
        raise InputError(
            f"the URL of the split on {host} contains a token, a password or a query; "
            "pass the plain URL, with credentials in ~/.netrc or in the AWS configuration"
        )
