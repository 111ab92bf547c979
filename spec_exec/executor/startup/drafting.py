"""The choices about drafting that depend on the target or the device, which a `speculative_config` does not know."""

import logging

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.drafters import NeuralDecodingConfig, SAEnhancerConfig
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import ConfigError
from spec_exec.executor.startup.weight_formats import ROUNDED_FORMATS, check_stated_format
from spec_exec.kernels import INT4, UNQUANTISED, Kernels
from spec_exec.models.target import TargetPlan
from spec_exec.modes.registry import ModeChoice

logger = logging.getLogger(__name__)

_DRAFT_FORMAT_KEY = "speculative_config.draft_quantization"
# A repeat competes with the drafter's own guess, so unasked it has to be long enough to be as good a guess.
_UNASKED_LOOKUP_THRESHOLD = 8


def settle_drafter_options(
    config: NeuralDecodingConfig, choice: ModeChoice, plan: TargetPlan, args: LlmArgs, kernels: Kernels
) -> NeuralDecodingConfig:
    """Returns a neural drafter's config, with its weights' format checked and lookup added where that is free."""
    settled: dict[str, object] = {}
    stated = config.draft_quantization
    if choice.route is not None and choice.drafts_itself:
        settled["draft_quantization"] = _own_copy_format(stated, choice.route.checkpoint, plan, args, kernels)
    elif choice.route is not None and stated not in ("auto", UNQUANTISED.name, *ROUNDED_FORMATS):
        check_stated_format(_DRAFT_FORMAT_KEY, stated, choice.route.checkpoint)
        settled["draft_quantization"] = "auto"

    # Lookup needs each step's tokens on the host, which would keep steps from overlapping.
    if config.welcomes_lookup and args.disable_overlap_scheduler:
        settled["sa_config"] = SAEnhancerConfig(threshold=_UNASKED_LOOKUP_THRESHOLD)
    return config.model_copy(update=settled)


def why_no_own_copy(target: Checkpoint, plan: TargetPlan, args: LlmArgs) -> str | None:
    """Returns why no quantised copy of the target can draft for it, with a remedy, or None if one can."""
    remedy = "Use lookup or auto in its place, or name a smaller model"
    if not plan.is_native:
        return f"{target.name} runs on transformers, which cannot quantise it. {remedy}"
    stored = target.quantisation()
    if stored is not None:
        return f"the target is in {stored} already, and is never requantised. {remedy}, or start from 16-bit weights"
    if args.quantization == INT4.name:
        return f"quantization makes the target int4 too, so the copy would be no faster. {remedy}, or unset it"
    return None


def _own_copy_format(stated: str, target: Checkpoint, plan: TargetPlan, args: LlmArgs, kernels: Kernels) -> str:
    """Returns the format of the target's copy for `speculative_model: self`, and refuses one that cannot pay."""
    why_not = why_no_own_copy(target, plan, args)
    if why_not is not None:
        raise ConfigError(
            f"speculative_config.speculative_model: self is a quantised copy of the target, but {why_not}."
        )

    name = INT4.name if stated == "auto" else stated
    if name not in ROUNDED_FORMATS or name == args.quantization:
        raise ConfigError(
            f"{_DRAFT_FORMAT_KEY}: is {stated}, but self pays only if the copy is smaller than the target, "
            f"as {' or '.join(ROUNDED_FORMATS)}. Remove it, to draft with int4."
        )
    if not kernels.multiplies_quantised:
        logger.warning(
            "On the %s kernels, %s is no faster than the target's own weights, so self will hardly pay. Try lookup.",
            kernels.name,
            name,
        )
    return name
