"""The result of a dry run, and its text."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from fg_dist.diagnostics.dry_run.costs import Costs, TokenCost
from fg_dist.utils.formatting import format_size
from fg_dist.utils.storage import find_existing_ancestor


@dataclass(frozen=True)
class RunEstimate:
    directory: Path
    schedule: str
    remaining_fraction: float
    """The fraction of its steps that the run has not completed."""
    costs: Costs

    @property
    def seconds(self) -> float:
        return self.remaining_fraction * (self.costs.training_seconds + self.costs.validation_seconds)

    def __str__(self) -> str:
        costs = self.costs
        lines = [f"{self.directory}: {self.schedule}"]
        if not self.remaining_fraction:
            return f"{lines[0]}\n  It is finished."
        if self.remaining_fraction < 1:
            lines.append(f"It resumes, with {self.remaining_fraction:.0%} of its steps left.")
        validation = format_duration(self.remaining_fraction * costs.validation_seconds)
        lines.append(f"Time: {format_duration(self.seconds)}, of which {validation} for validation.")
        lines.append(f"Disk: {format_size(costs.run_bytes)} for checkpoints and the model.")
        if costs.tokens and costs.tokens.size_bytes:
            size, duration = format_size(costs.tokens.size_bytes), format_duration(costs.tokens.seconds)
            lines.append(f"Token cache: {duration} and {size} more, in {costs.tokens.directory.parent}.")
        if costs.memory_bytes:
            lines.append(f"Memory: {format_size(costs.memory_bytes)} in each process for cached outputs.")
        return "\n  ".join(lines)


@dataclass(frozen=True)
class Estimate:
    runs: list[RunEstimate]
    shard_bytes: int = 0
    """The size of any shards that are still to be packed."""

    @property
    def seconds(self) -> float:
        """The time that all the runs would take on this machine, one after another."""
        return sum(run.seconds for run in self.runs) + sum(x.seconds for x in self._token_caches)

    @property
    def disk_bytes(self) -> int:
        run_bytes = sum(run.costs.run_bytes for run in self.runs if run.remaining_fraction)
        return run_bytes + sum(x.size_bytes for x in self._token_caches) + self.shard_bytes

    @property
    def _token_caches(self) -> list[TokenCost]:
        """The distinct token caches of the unfinished runs."""
        caches = (run.costs.tokens for run in self.runs if run.remaining_fraction)
        return list({x.directory: x for x in caches if x}.values())

    def __str__(self) -> str:
        if not self.runs:
            return "Nothing is left to train."
        free_bytes = shutil.disk_usage(find_existing_ancestor(self.runs[0].directory)).free
        disk = f"{format_size(self.disk_bytes)} of disk, where {format_size(free_bytes)} is free"
        total = f"In all, about {format_duration(self.seconds)} on this machine, and {disk}."
        warning = ["Warning: the disk is too small."] if self.disk_bytes > free_bytes else []
        return "\n".join([*map(str, self.runs), total, *warning])


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.0f} s"
