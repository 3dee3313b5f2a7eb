"""The memory that this job can still allocate on its node."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

PROCESS_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def get_available_memory(local_rank_count: int) -> int:
    """Return the bytes available to each of the `local_rank_count` ranks that share this node."""
    available = [psutil.virtual_memory().available, *_read_cgroup_headroom()]
    # Without cgroups, SLURM enforces --mem by polling the job's resident size. 0 means no limit.
    per_cpu_mib, cpu_count, per_node_mib = (
        int(os.environ.get(f"SLURM_{name}") or 0) for name in ("MEM_PER_CPU", "CPUS_ON_NODE", "MEM_PER_NODE")
    )
    if limit_mib := per_node_mib or per_cpu_mib * cpu_count:
        available.append(limit_mib * 2**20 - local_rank_count * psutil.Process().memory_info().rss)
    return max(0, min(available)) // local_rank_count


def _read_cgroup_headroom() -> Iterator[int]:
    """Yield the bytes left under each memory limit. SLURM's is on an ancestor of a task's cgroup."""
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2
            root, prefix = CGROUP_ROOT, ""
            limit_files, usage_file = ["memory.max", "memory.high"], "memory.current"
        elif "memory" in controllers.split(","):  # cgroup v1
            root, prefix = CGROUP_ROOT / "memory", "total_"
            limit_files, usage_file = ["memory.limit_in_bytes"], "memory.usage_in_bytes"
        else:
            continue
        cgroup = Path(name.lstrip("/"))
        for directory in (root / x for x in (cgroup, *cgroup.parents)):
            # A container sees its own cgroup at the root, and none of the directories that `name` lists.
            with suppress(OSError):
                stats = dict(x.split() for x in (directory / "memory.stat").read_text().splitlines())
                # The usage includes the page cache, which the kernel reclaims before it kills a process.
                page_cache = sum(int(stats.get(f"{prefix}{x}_file", 0)) for x in ("active", "inactive"))
                usage = int((directory / usage_file).read_text()) - page_cache
                for limit in ((directory / x).read_text().strip() for x in limit_files):
                    if limit != "max":
                        yield int(limit) - usage
