"""Targets, and the layers that drafters share with them."""

from spec_exec.checkpoints.families import is_native
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.llm_args import LlmArgs
from spec_exec.models.native_plan import NativePlan
from spec_exec.models.target import TargetPlan
from spec_exec.models.transformers.plan import TransformersPlan


def plan_target(checkpoint: Checkpoint, args: LlmArgs) -> TargetPlan:
    """Returns the plan to run a checkpoint on native code if its family has any, and else on transformers."""
    if is_native(checkpoint):
        return NativePlan(checkpoint, args)
    return TransformersPlan(checkpoint, args)
