"""The cores and memory that this process may use, container limits included."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def allowed_processors() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    allowed = len(allowed_processors())
    # A second thread on one core adds no bandwidth and no arithmetic.
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else cores


def available_memory() -> int:
    """Bytes that can still be allocated without swapping."""
    available = psutil.virtual_memory().available
    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    # The group's own usage counts file cache, which the system gives back; count this process instead.
    return max(0, min(available, limit[0] - psutil.Process().memory_info().rss)) if limit else available


def format_bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _numbers(name: str) -> list[int]:
    """The numbers in a cgroup file; none if it is absent or says that there is no limit."""
    try:
        fields = (CGROUP / name).read_text().split()
    except OSError:
        return []
    return [int(field) for field in fields] if all(field.isdigit() for field in fields) else []
