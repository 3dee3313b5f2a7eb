"""Checks that a job continues the run in its directory, and that all ranks have the same config."""

from pathlib import Path
from typing import Any

from fg_dist.config.field_types import PARENT_RUN_FIELDS
from fg_dist.config.schema import Values, flatten_values, get_input_path_fields
from fg_dist.models.config import FusedModelConfig
from fg_dist.models.hosts.registry import HOSTS
from fg_dist.models.serialization import FORMAT_VERSION, MODEL_FILE_NAME
from fg_dist.run_directory.metadata import RESULTS, read_config, read_inputs, read_results
from fg_dist.utils.distributed import gather_from_ranks
from fg_dist.utils.errors import InputError
from fg_dist.utils.storage import read_info

_PER_NODE_FIELDS = {
    "out", "data.val", "preset", "token_folder", "kernel", "compile", "workers", "decode", "threads",
    "cache_gib",
}  # fmt: skip
"""The fields that may differ between the nodes of one job, besides the input paths."""
_RESULT_INDEPENDENT_FIELDS = _PER_NODE_FIELDS | {
    "micro_batch_size", "token_cache", "log_every", "log_with", "eval_every", "eval_images",
    "checkpoint_every", "keep_checkpoints", "allow_collapsed_indicator",
}  # fmt: skip
"""The fields that do not affect the result, and so may change when a run resumes."""


def get_input_fields() -> set[str]:
    """Return the fields that name a run's inputs. The paths may change, since the run stores fingerprints."""
    return {"data.train", *PARENT_RUN_FIELDS, *get_input_path_fields(FusedModelConfig)}


def select_result_values(config_values: dict[str, Any]) -> Values:
    """Return the config values that, together with the inputs, determine a run's result."""
    other_hosts = set(HOSTS) - {config_values.get("host")}
    values = {name: x for name, x in flatten_values(config_values) if name.split(".")[0] not in other_hosts}
    ignored = _RESULT_INDEPENDENT_FIELDS | get_input_fields()
    if values.get("steps"):
        ignored |= {"epochs", "least_steps"}
    return {name: list(x) if isinstance(x, tuple) else x for name, x in values.items() if name not in ignored}


def require_consistent_ranks(config_values: dict[str, Any], inputs: dict[str, Any]) -> None:
    """Raise `InputError` if the ranks differ in config or inputs, since each node has a separate command."""
    ignored = _PER_NODE_FIELDS | get_input_fields()
    local_values = {name: x for name, x in flatten_values(config_values) if name not in ignored} | inputs
    ranks = gather_from_ranks(lambda: local_values)
    for rank, values in enumerate(ranks):
        if names := [name for name, value in ranks[0].items() if values.get(name) != value]:
            raise InputError(f"ranks 0 and {rank} differ in {', '.join(names)}; all nodes need equal values")


def require_same_run(directory: Path, config_values: dict[str, Any], inputs: dict[str, Any]) -> None:
    """Raise `InputError`, naming the config values or inputs that differ from the run in `directory`."""
    saved_inputs = read_inputs(directory)
    if (saved_stage := saved_inputs["stage"]) != inputs["stage"]:
        raise InputError(f"{directory} holds a run of the {saved_stage} stage; choose another --out")
    saved = read_config(directory)
    changes = [
        f"{name} was {saved[name]}, now {value}"
        for name, value in select_result_values(config_values).items()
        if saved.get(name, value) != value
    ] or [f"the content of {name} differs" for name, x in inputs.items() if saved_inputs.get(name) != x]
    if changes:
        summary = "; ".join(changes[:4]) + (f"; and {len(changes) - 4} more" if len(changes) > 4 else "")
        raise InputError(f"{directory} holds another run ({summary}); choose another --out")
    _require_no_foreign_outputs(directory)


def _require_no_foreign_outputs(directory: Path) -> None:
    """Raise `InputError` if another program wrote a file that the run writes when it finishes."""
    results = read_results(directory)
    if results is not None and "steps" not in results:
        raise InputError(f"{directory / RESULTS} has no key 'steps', so fg-dist did not write it; move it")
    if results is None and (directory / MODEL_FILE_NAME).exists():
        try:
            read_info(directory / MODEL_FILE_NAME, version=FORMAT_VERSION)
        except InputError as error:
            raise InputError(f"{error}; move it, since the run would replace it") from error
