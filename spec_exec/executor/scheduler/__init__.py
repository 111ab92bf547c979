"""The scheduler, which chooses each step's batch and applies each step's result. It works on integers and lists."""

from spec_exec.executor.scheduler.page_pool import PagePool
from spec_exec.executor.scheduler.scheduler import Scheduler

__all__ = ["PagePool", "Scheduler"]
