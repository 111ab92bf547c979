"""A drafter's config.json, read raw because transformers' classes drop facts, and checked against its target."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, overload

from spec_exec.checkpoints.decoder_spec import DecoderSpec, decoder_spec
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.errors import CheckpointError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_KIND_NAMES = {bool: "true or false", int: "an integer", str: "a string", dict: "an object", list: "a list"}


@dataclass(frozen=True)
class DrafterConfig:
    raw: dict[str, Any]
    name: str

    @property
    def architectures(self) -> list[str]:
        return [str(name) for name in self.get("architectures", list, [])]

    @overload
    def get(self, key: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, key: str, kind: type[T], default: T) -> T: ...
    def get(self, key: str, kind: type[T], default: T | None = None) -> T | None:
        """A dot in `key` leads into an object. `null` counts as absent."""
        value = self._lookup(key)
        if value is not None and type(value) is not kind:
            raise self.refusal(f"{key} should be {_KIND_NAMES[kind]}, but is {value!r:.80}. Correct it.")
        return default if value is None else value

    def layer_ids(self, key: str) -> list[int] | None:
        ids = self.get(key, list)
        if ids and not all(type(index) is int for index in ids):
            raise self.refusal(f"{key} should be a list of integers, but is {ids!r:.80}. Correct it.")
        return ids or None

    def agreed(self, claims: dict[str, T | None]) -> T | None:
        """The value that all these keys stand for. Those that claim `None` are absent."""
        given = [(key, value) for key, value in claims.items() if value is not None]
        for (first, ours), (second, theirs) in itertools.pairwise(given):
            if ours != theirs:
                values = [self._lookup(key) for key in (first, second)]
                raise self.refusal(
                    f"{first} ({values[0]}) conflicts with {second} ({values[1]}). Remove the wrong one."
                )
        return given[0][1] if given else None

    def speculative_tokens(self) -> int | None:
        """The draft length that a speculators export proposes by default."""
        methods = [item for item in self.get("speculators_config.proposal_methods", list, []) if isinstance(item, dict)]
        default = self.get("speculators_config.default_proposal_method", str)
        chosen = [method for method in methods if method.get("proposal_type") == default] or methods
        return DrafterConfig(chosen[0], self.name).get("speculative_tokens", int) if chosen else None

    def layers(self, family: str, *, all_slide: bool = False, window: int | None = None) -> DecoderSpec:
        """The drafter's own layers, in the style of `family`. Its RoPE and head size are never the target's."""
        for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"):
            if self.get(key, int, 0) < 1:
                raise self.refusal(f"{key} is missing, or not positive. Add it.")
        raw = self.raw | {"model_type": family, "layer_types": None}
        if nested := self.get("rope_parameters.sliding_attention", dict) or self.get(
            "rope_parameters.full_attention", dict
        ):
            raw["rope_parameters"] = nested
        spec = decoder_spec(raw, self.name)
        slides = [kind == "sliding_attention" for kind in self.get("layer_types", list) or [None] * spec.num_layers]
        if len(slides) != spec.num_layers:
            raise self.refusal(f"layer_types has {len(slides)} entries, but num_hidden_layers is {spec.num_layers}.")
        window = window or self.get("sliding_window", int)
        if (all_slide or any(slides)) and (window or 0) < 1:
            raise self.refusal(f"its layers slide, but sliding_window is {window}. Give the window.")
        windows = tuple(window if sliding or (all_slide and not any(slides)) else None for sliding in slides)
        return replace(spec, windows=windows, rope_interleaved=not self.get("is_neox_style", bool, True))

    def draft_vocab_size(self, spec: DecoderSpec) -> int:
        if not 0 < (size := self.get("draft_vocab_size", int, spec.vocab_size)) <= spec.vocab_size:
            raise self.refusal(f"draft_vocab_size is {size}, but should be from 1 to vocab_size ({spec.vocab_size}).")
        return size

    def check_suits(self, target: TargetSpec, depth_key: str | None = "num_target_layers", streams: int = 1) -> None:
        """For a drafter that reads the target's states."""
        if streams != target.streams:
            raise CheckpointError(
                f"{self.name} was made for another target: it reads {streams} residual stream(s), but the target has "
                f"{target.streams}. Use the target's own drafter, or decoding_type SA."
            )
        width_key = "target_hidden_size" if self.get("target_hidden_size", int) else "hidden_size"
        wanted = {
            width_key: ("hidden_size", target.hidden_size),
            depth_key: ("num_hidden_layers", target.num_layers),
            "vocab_size": ("vocab_size", target.vocab_size),
        }
        for key, (target_key, value) in wanted.items():
            if key and (own := self.get(key, int, value)) != value:
                trained_for = self.get("speculators_config.verifier.name_or_path", str)
                raise CheckpointError(
                    f"{self.name} was made for another target: its {key} is {own}, but the target's {target_key} is "
                    f"{value}. Use it with {trained_for or 'its own target'}, or pick another drafter."
                )

    def taps(self, key: str, ids: Sequence[int], shift: int, target: TargetSpec) -> tuple[int, ...]:
        """The one place where layer ids become taps. `shift` is 1 for ids that count layers' outputs."""
        if not all(0 <= index + shift <= target.num_layers for index in ids):
            raise CheckpointError(
                f"{self.name} does not suit this target: {key} is {list(ids)}, but the target's num_hidden_layers is "
                f"{target.num_layers}. Use the target that it was trained for, or correct the ids."
            )
        if any(earlier >= later for earlier, later in itertools.pairwise(ids)):
            raise CheckpointError(
                f"{self.name}: {key} is {list(ids)}, but must rise without repeats. Give the order used in training."
            )
        return tuple(index + shift for index in ids)

    def mask_token(self, key: str, given: int | None, own: int | None, spec: DecoderSpec) -> int:
        """Never guessed: a wrong mask is one more fault that only lowers the accept length."""
        if (token := self.override("mask_token_id", given, own)) is None:
            raise self.refusal(f"it has no {key}. Give the trained one as speculative_config.mask_token_id.")
        if not 0 <= token < spec.vocab_size:
            raise CheckpointError(
                f"{key if given is None else 'speculative_config.mask_token_id'} is {token}, but the vocab_size of "
                f"{self.name} is {spec.vocab_size}. Give the id that it was trained with."
            )
        return token

    def override(self, key: str, given: T | None, own: T) -> T:
        """An option of `speculative_config` outranks the checkpoint, with a notice."""
        if given is not None and own is not None and given != own:
            logger.warning("speculative_config.%s is %s, overriding %s in %s.", key, given, own, self.name)
        return own if given is None else given

    def refusal(self, problem: str) -> CheckpointError:
        return CheckpointError(f"The config.json of {self.name} cannot be used: {problem}")

    def _lookup(self, key: str) -> Any:
        parent, _, leaf = key.rpartition(".")
        return (self.get(parent, dict, {}) if parent else self.raw).get(leaf)
