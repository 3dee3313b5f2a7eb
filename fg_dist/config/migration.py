"""Migration of the configs that previous releases stored."""

import logging
from collections.abc import Mapping
from typing import Any

log = logging.getLogger(__name__)

REMOVED_TRACKERS = ("aim", "clearml", "comet_ml", "dvclive", "swanlab", "trackio")


def migrate_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the current equivalent of a config that any release has stored. Current configs are unchanged.

    The values are not yet validated, so invalid ones pass through.
    """
    values = dict(stored)
    values.setdefault("extra_loss", None)
    # Before `convention`, Slot Attention and its subclasses had PyTorch's. A preset now selects Keras's.
    for section in [name.removesuffix(".broadcast") for name in values if name.endswith(".broadcast")]:
        values.setdefault(f"{section}.convention", "pytorch")
    if values.get("steps") is not None and "epochs" in values:
        values["epochs"] = None  # Release 1 kept the `epochs` that `steps` overrode.
    trackers = values.get("log_with")
    trackers = trackers.split(",") if isinstance(trackers, str) else trackers
    if isinstance(trackers, list) and (removed := [name for name in trackers if name in REMOVED_TRACKERS]):
        log.warning("log_with no longer supports %s, which is ignored", ", ".join(removed))
        values["log_with"] = [name for name in trackers if name not in removed]
    return values
