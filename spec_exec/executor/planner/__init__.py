"""The planner, which decides how far to draft and how many drafts to verify. docs/planner.md describes it for users.

It learns what steps cost (`costs`) and how often drafts are right (`calibration`), and weighs one against the other.
"""

from spec_exec.executor.planner.drafting_spec import DraftingSpec
from spec_exec.executor.planner.forecast import KeepDrafting
from spec_exec.executor.planner.planner import TRIAL_STEPS, Planner

__all__ = ["TRIAL_STEPS", "DraftingSpec", "KeepDrafting", "Planner"]
