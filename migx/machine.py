"""The cores, caches and memory that this process may use."""

import functools
import math
import os

from migx.errors import LimitError

_CPU_CACHE_DIRECTORY = "/sys/devices/system/cpu/cpu0/cache"
_CGROUP_ROOT = "/sys/fs/cgroup"
_CGROUP_MEMBERSHIPS = "/proc/self/cgroup"


def _read_tokens(path: str) -> list[str]:
    """Return the whitespace-separated tokens of a file, or an empty list if it cannot be read."""
    try:
        with open(path) as file:
            return file.read().split()
    except OSError:
        return []


def _list_cgroups(controller: str) -> list[str]:
    """Return the directories of this process's cgroups (v1 or v2) and of their ancestors, whose limits also apply."""
    directories = []
    for membership in _read_tokens(_CGROUP_MEMBERSHIPS):
        controllers, _, path = membership.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = f"{_CGROUP_ROOT}/{controller}" if controllers else _CGROUP_ROOT
            names = path.rstrip("/").split("/")
            directories += [mount + "/".join(names[: depth + 1]) for depth in range(len(names))]
    return directories


def read_cpu_quota() -> int | None:
    """Return the minimum CPU quota of this process's cgroups in cores, rounded up, or None if there is no quota."""
    quotas = [
        _read_tokens(f"{cgroup}/cpu.max")
        or _read_tokens(f"{cgroup}/cpu.cfs_quota_us") + _read_tokens(f"{cgroup}/cpu.cfs_period_us")
        for cgroup in _list_cgroups("cpu")
    ]
    core_counts = [math.ceil(int(quota[0]) / int(quota[1])) for quota in quotas if quota[1:] and quota[0].isdigit()]
    return min(core_counts, default=None)


@functools.cache
def get_cache_bytes(level: int) -> int:
    """Return the size of the L2 or L3 cache (`level` 2 or 3), or a typical size if the system does not report it."""
    size_kib = "".join(_read_tokens(f"{_CPU_CACHE_DIRECTORY}/index{level}/size")).removesuffix("K")
    return int(size_kib) * 1024 if size_kib.isdigit() and int(size_kib) else {2: 1 << 20, 3: 16 << 20}[level]


@functools.cache
def get_memory_bytes() -> int:
    """Return the minimum of the physical memory and the memory limits of this process's cgroups."""
    names = "memory.max", "memory.limit_in_bytes"
    limits = [
        limit for cgroup in _list_cgroups("memory") for name in names for limit in _read_tokens(f"{cgroup}/{name}")
    ]
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical_bytes, *(int(limit) for limit in limits if limit.isdigit())])


def check_memory(label: str, size_bytes: int) -> None:
    """Raise LimitError if an allocation of `size_bytes`, described by `label`, exceeds the usable memory."""
    if size_bytes > get_memory_bytes():
        raise LimitError(f"{label} would need {size_bytes:,} bytes, but this machine has {get_memory_bytes():,}")
