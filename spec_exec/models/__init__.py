"""Targets, and the layers that drafters share with them."""

from spec_exec.checkpoints.families import family_of, read_decoder_spec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import CheckpointError
from spec_exec.models.native_plan import NativePlan
from spec_exec.models.target import TargetPlan
from spec_exec.models.transformers.plan import TransformersPlan


def plan_target(checkpoint: Checkpoint, args: LlmArgs) -> TargetPlan:
    """Returns the plan to run a checkpoint on native code if it can be, and else on transformers."""
    why_not_native = _why_not_native(checkpoint, args)
    if why_not_native is None:
        return NativePlan(checkpoint, args)
    return TransformersPlan(checkpoint, args, why_not_native)


def _why_not_native(checkpoint: Checkpoint, args: LlmArgs) -> str | None:
    """Returns the reason to leave a checkpoint to transformers, as a clause, or `None` if there is none."""
    family = family_of(checkpoint.config)
    if family is None:
        return "it has no native code"
    if args.model_impl == "transformers":
        return "model_impl asks for that"
    if not family.falls_back:
        return None
    if args.device_map is not None:
        return "device_map is set"
    try:
        read_decoder_spec(checkpoint)
    except CheckpointError as error:
        return f"native code refuses it ({str(error).removesuffix('.')})"
    return None
