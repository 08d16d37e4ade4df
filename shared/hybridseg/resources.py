"""The cores and memory that this process may use, under its affinity and its control groups."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def count_cores() -> int:
    """Return the number of logical cores, limited by CPU affinity and by any CPU quota."""
    has_affinity = hasattr(os, "sched_getaffinity")  # macOS and Windows lack it.
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    quotas = [
        *_read_limits("", "cpu.max"),
        *_read_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min([core_count, *(-(-quota // period) for quota, period in quotas)])


def get_memory_limit() -> int:
    """Return the bytes of RAM, or the limit of a container or cluster job where that is lower."""
    limits = [*_read_limits("", "memory.max"), *_read_limits("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def _read_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the integers in `file_names`, for this process's cgroup and each ancestor with a limit.

    Args:
        controller: the name of a cgroup v1 hierarchy, or "" for cgroup v2.
    """
    lines = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controller not in controllers.split(","):
            continue
        for ancestor in (Path(group), *Path(group).parents):
            directory = CGROUP_ROOT / controller / ancestor.relative_to("/")
            paths = [directory / name for name in file_names]
            if all(map(os.path.isfile, paths)):
                words = [word for path in paths for word in path.read_text().split()]
                if all(map(str.isdigit, words)):  # No limit is written as "max" or "-1".
                    yield list(map(int, words))
