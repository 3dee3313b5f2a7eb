"""The version of the code that is running."""

import json
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import distribution
from pathlib import Path


@cache
def get_code_version() -> str:
    """Return the package version, and its commit if it runs from a checkout or was installed from git."""
    package, root = distribution("fg-dist"), Path(__file__).parents[2]
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id", "")[:7]
    if (root / ".git").exists():
        with suppress(OSError):
            command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
            commit = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()
    return f"{package.version}+{commit}" if commit else package.version
