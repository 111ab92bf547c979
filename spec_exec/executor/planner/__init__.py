"""Decides how far to draft and how much to verify, from what steps cost and how often drafts are right."""

from spec_exec.executor.planner.planner import TRIAL_STEPS, Planner

__all__ = ["TRIAL_STEPS", "Planner"]
