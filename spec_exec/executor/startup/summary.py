"""`RunSummary`: what an executor really runs, as the start-up line, `inspect` and `bench` tell it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from spec_exec.config.draft_words import DraftWord
from spec_exec.config.drafters import NeuralDecodingConfig
from spec_exec.errors import SpecExecError
from spec_exec.executor.startup.drafting import why_no_own_copy
from spec_exec.executor.startup.resolved_config import ResolvedConfig
from spec_exec.executor.startup.weight_formats import describe_weights
from spec_exec.kernels import weight_format_named
from spec_exec.modes.registry import ModeChoice, own_drafter


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """The formats and the drafter that the options and the checkpoints have led to. As a string, it is one line."""

    weights_format: str  # the target's
    kernels: str
    kv_page_bytes: int  # the target's and the drafter's together
    cache_bytes: int = 0  # all the pages, and any recurrent states
    drafter: str | None = None  # what drafts, in words; None if nothing does
    draft_format: str | None = None  # None for a drafter without weights
    lookup_joins: bool = False  # whether repeats in the text draft beside a neural drafter
    # If nothing drafts: each word that would work as `speculative_model`, with what it would mean for this target.
    suggestions: dict[str, str]

    @classmethod
    def of(cls, resolved: ResolvedConfig, *, takes_drafts: bool = True, cache_bytes: int = 0) -> Self:
        """Describes a resolved config. `takes_drafts` is false if the loaded target has shown that it takes none."""
        rounded_to = weight_format_named(resolved.args.quantization)
        float_type = _float_type(resolved)
        weights_format = describe_weights(resolved.checkpoint, rounded_to, float_type)
        if not resolved.target.is_native and resolved.checkpoint.quantisation() is not None:
            weights_format += f" (widened to {float_type})"
        choice = resolved.choice
        if choice is None or resolved.mode is None:
            can_speculate = takes_drafts and not resolved.target.why_no_rollback
            suggestions = _suggestions(resolved) if can_speculate else {}
            return cls(
                weights_format=weights_format,
                kernels=resolved.kernels.name,
                kv_page_bytes=resolved.page_bytes,
                cache_bytes=cache_bytes,
                suggestions=suggestions,
            )

        draft_format = None
        if choice.route is not None and resolved.mode.weight_format is not None:
            draft_format = describe_weights(choice.route.checkpoint, resolved.mode.weight_format, "unquantised")
        config = choice.config
        return cls(
            weights_format=weights_format,
            kernels=resolved.kernels.name,
            kv_page_bytes=resolved.page_bytes,
            cache_bytes=cache_bytes,
            drafter=_describe_drafter(choice, resolved),
            draft_format=draft_format,
            lookup_joins=isinstance(config, NeuralDecodingConfig) and config.enhancer is not None,
            suggestions={},
        )

    def __str__(self) -> str:
        target = f"{self.weights_format} weights on the {self.kernels} kernels"
        if self.drafter is not None:
            weights = f", with {self.draft_format} weights" if self.draft_format else ""
            lookup = ", and lookup beside it" if self.lookup_joins else ""
            return f"{target}; drafter: {self.drafter}{weights}{lookup}"
        if not self.suggestions:
            return f"{target}; nothing drafts, and this model cannot speculate"
        choices = ", ".join(f"{word} ({meaning})" for word, meaning in self.suggestions.items())
        return f"{target}; nothing drafts. For speed, set --draft or speculative_model to one of: {choices}"


def _float_type(resolved: ResolvedConfig) -> str:
    """Returns the type in which the target's unquantised weights are held, which native code may keep as stored."""
    dtype = resolved.kernels.dtype
    if resolved.target.is_native:
        dtype = resolved.kernels.weight_dtype(resolved.spec.dtype)
    return str(dtype).removeprefix("torch.")


def _describe_drafter(choice: ModeChoice, resolved: ResolvedConfig) -> str:
    mode = choice.config.decoding_type
    if choice.route is None:
        return f"lookup ({mode})" if choice.is_lookup else mode
    if choice.route.checkpoint is resolved.checkpoint:
        return f"a copy of the model ({mode})" if choice.is_whole_model else f"the model's own ({mode})"
    return f"{choice.route.checkpoint.name} ({mode})"


def _suggestions(resolved: ResolvedConfig) -> dict[str, str]:
    """Returns the ways to draft with no second model that suit a target which can speculate."""
    suggestions: dict[str, str] = {}
    can_be_copied = why_no_own_copy(resolved.checkpoint, resolved.target, resolved.args) is None
    if can_be_copied and resolved.kernels.multiplies_quantised:
        suggestions[DraftWord.SELF] = "an int4 copy of the model"
    suggestions[DraftWord.LOOKUP] = "repeats in the text"
    with suppress(SpecExecError):  # advice must not stop a model that runs plainly
        route = own_drafter(resolved.checkpoint)
        suggestions[DraftWord.AUTO] = "lookup, for this model" if route is None else f"its own {route.kind} drafter"
    return suggestions
