"""The cores and memory that this process may use, container limits included."""

import math
import os
from functools import cache
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def allowed_processors() -> set[int]:
    """Returns the ids of the logical processors that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Returns the number of physical cores that this process can keep busy."""
    num_allowed = len(allowed_processors())
    # A second thread on one core adds no bandwidth and no arithmetic.
    num_physical = psutil.cpu_count(logical=False) or num_allowed
    cores = min(num_allowed, num_physical)
    quota = _cgroup_cpu_quota()
    if quota is None:
        return cores
    return min(cores, math.ceil(quota))


def available_memory() -> int:
    """Returns the number of bytes that can still be allocated without swapping."""
    available = psutil.virtual_memory().available
    limit = _cgroup_memory_limit()
    if limit is None:
        return available
    # The cgroup's own usage counts file cache, which the system gives back; count this process instead.
    return max(0, min(available, limit - resident_memory()))


def resident_memory() -> int:
    """Returns the number of bytes that this process holds in memory right now."""
    return int(_process(os.getpid()).memory_info().rss)


def format_bytes(size: float) -> str:
    """Returns a size for a message, in decimal megabytes or gigabytes."""
    if size >= 1e9:
        return f"{size / 1e9:.1f} GB"
    return f"{size / 1e6:.1f} MB"


@cache
def _process(pid: int) -> psutil.Process:
    """Returns a process's handle. It is kept, since making one takes longer than asking it, which a step may do."""
    return psutil.Process(pid)


def _cgroup_cpu_quota() -> float | None:
    """Returns how many processors' worth of time the cgroup may use, or `None` if there is no limit."""
    numbers = _read_cgroup_numbers("cpu.max")
    if not numbers:  # cgroup v1 has a file for each number
        numbers = _read_cgroup_numbers("cpu/cpu.cfs_quota_us") + _read_cgroup_numbers("cpu/cpu.cfs_period_us")
    if len(numbers) != 2:
        return None
    quota, period = numbers
    return quota / period


def _cgroup_memory_limit() -> int | None:
    """Returns the cgroup's limit in bytes, or `None` if there is none."""
    numbers = _read_cgroup_numbers("memory.max")
    if not numbers:  # cgroup v1
        numbers = _read_cgroup_numbers("memory/memory.limit_in_bytes")
    return numbers[0] if numbers else None


def _read_cgroup_numbers(name: str) -> list[int]:
    """Returns the numbers in a cgroup file. The list is empty if the file is absent or says that there is no limit."""
    try:
        fields = (CGROUP / name).read_text().split()
    except OSError:
        return []
    if not all(field.isdigit() for field in fields):  # "max", or -1
        return []
    return [int(field) for field in fields]
