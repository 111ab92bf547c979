"""A drafter's config.json, read raw because transformers' classes drop facts, and checked against its target."""

import itertools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, overload

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families import decoder_spec
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.errors import CheckpointError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_KIND_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    dict: "an object",
    list: "a list",
}
_NEOX_KEYS = ("is_neox_style", "rope_is_neox_style")
_ROPE_SECTIONS = ("rope_parameters", "rope_scaling")
_GQA_FAMILIES = ("llama", "qwen3")
_REQUIRED_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


@dataclass(frozen=True)
class DrafterConfig:
    """A raw config.json, with readers that refuse a bad value in a message that names the key and the checkpoint."""

    raw: dict[str, Any]
    name: str  # of the checkpoint

    # Single keys.

    @overload
    def get(self, key: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, key: str, kind: type[T], default: T) -> T: ...
    def get(self, key: str, kind: type[T], default: T | None = None) -> T | None:
        """Returns a value, which must be of type `kind`. A dot in `key` leads into an object, and `null` is absent."""
        value = self.look_up(key)
        if value is None:
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.refusal(f"{key} should be {_KIND_NAMES[kind]}, but is {value!r:.80}. Correct it.")
        return value

    def look_up(self, key: str) -> Any:
        """Returns a value of any type, or None if it is absent."""
        parent, _, leaf = key.rpartition(".")
        section = self.get(parent, dict, {}) if parent else self.raw
        return section.get(leaf)

    def factor(self, key: str) -> float:
        """Returns a positive number by which something is multiplied, or 1 if it is absent."""
        value = self.get(key, float, 1.0)
        if value <= 0:
            raise self.refusal(f"{key} should be positive, but is {value}. Correct it.")
        return value

    def layer_ids(self, key: str) -> list[int] | None:
        """Returns a list of integers, or None if it is absent or empty."""
        ids = self.get(key, list)
        if not ids:
            return None
        if not all(type(index) is int for index in ids):
            raise self.refusal(f"{key} should be a list of integers, but is {ids!r:.80}. Correct it.")
        return ids

    def agreed(self, values_by_key: dict[str, T | None]) -> T | None:
        """Returns the one value that several keys stand for, and refuses a conflict.

        `values_by_key` maps each key to what it says about that value, or to None if the key is absent.
        """
        given = {key: value for key, value in values_by_key.items() if value is not None}
        for first, second in itertools.pairwise(given):
            if given[first] != given[second]:
                raise self.refusal(
                    f"{first} ({self.look_up(first)}) conflicts with {second} ({self.look_up(second)}). "
                    "Remove the wrong one."
                )
        return next(iter(given.values()), None)

    def override(self, key: str, given: T | None, own: T) -> T:
        """Returns the option of `speculative_config` if it is `given`, and else the checkpoint's `own` value.

        An option that contradicts the checkpoint is logged.
        """
        if given is None:
            return own
        if own is not None and given != own:
            logger.warning("speculative_config.%s is %s, overriding %s in %s.", key, given, own, self.name)
        return given

    def refusal(self, problem: str) -> CheckpointError:
        """Returns the error to raise for a problem with this config."""
        return CheckpointError(f"The config.json of {self.name} cannot be used: {problem}")

    # The drafter itself.

    @property
    def architectures(self) -> list[str]:
        return [str(name) for name in self.get("architectures", list, [])]

    def speculative_tokens(self) -> int | None:
        """Returns the draft length that a speculators export proposes by default."""
        listed = self.get("speculators_config.proposal_methods", list, [])
        default_type = self.get("speculators_config.default_proposal_method", str)
        methods = [method for method in listed if isinstance(method, dict)]
        if not methods:
            return None
        defaults = (method for method in methods if method.get("proposal_type") == default_type)
        chosen = next(defaults, methods[0])
        return DrafterConfig(chosen, self.name).get("speculative_tokens", int)

    def layers(self, family: str, *, all_slide: bool = False, window: int | None = None) -> DecoderSpec:
        """Returns the drafter's own layers, read as those of `family`. Its RoPE and head size are never the target's.

        With `all_slide`, every layer has a sliding window, unless `layer_types` picks some. `window` outranks
        `sliding_window`.
        """
        for key in _REQUIRED_SIZES:
            if self.get(key, int, 0) < 1:
                raise self.refusal(f"{key} is missing, or not positive. Add it.")

        raw = self.raw | {"model_type": family, "layer_types": None}
        for layer_type in ("sliding_attention", "full_attention"):
            if nested_rope := self.get(f"rope_parameters.{layer_type}", dict):
                raw["rope_parameters"] = nested_rope
                break
        interleaved = self.agreed({key: self.get(key, bool) for key in _NEOX_KEYS}) is False
        if family in _GQA_FAMILIES:
            spec = DrafterConfig(raw, self.name)._gqa_layers(interleaved)
        else:
            spec = decoder_spec(raw, self.name)

        spec = spec.with_windows(self._windows(spec.num_layers, all_slide, window))
        return spec.with_layers(
            layer.with_attention(rope=replace(layer.attention.rope, interleaved=interleaved)) for layer in spec.layers
        )

    def _gqa_layers(self, interleaved: bool) -> DecoderSpec:
        """Returns Llama's or Qwen3's layers. Unlike those models, a drafter may have any head size and partial RoPE."""
        activation = self.get("hidden_act", str, "silu")
        if activation != "silu":
            raise self.refusal(f"hidden_act is {activation}, and only silu is supported.")
        whole = self._layers_with_heads_of(self.get("head_dim", int))
        head_dim = whole.layers[0].attention.head_dim
        rotary_dim = self._rotary_dim(head_dim)
        if rotary_dim == head_dim:
            return whole
        if interleaved or rotary_dim % 2 != 0 or not 0 < rotary_dim < head_dim:
            raise self.refusal(
                f"by its partial_rotary_factor or rope_dim, RoPE turns {rotary_dim} of a head's {head_dim} features. "
                "That must be an even number of them, and needs is_neox_style."
            )
        # The features that rotate have the frequencies of a head of their own size.
        rope = self._layers_with_heads_of(rotary_dim).layers[0].attention.rope
        return whole.with_layers(layer.with_attention(rope=rope) for layer in whole.layers)

    def _rotary_dim(self, head_dim: int) -> int:
        """Returns how many features of a head RoPE turns. As in SGLang, `rope_dim` outranks the fraction."""
        for section in _ROPE_SECTIONS:
            if rotary_dim := self.get(f"{section}.rope_dim", int):
                return rotary_dim
        for section in _ROPE_SECTIONS:
            if fraction := self.get(f"{section}.partial_rotary_factor", float):
                return int(head_dim * fraction)
        return int(head_dim * self.factor("partial_rotary_factor"))

    def _layers_with_heads_of(self, head_dim: int | None) -> DecoderSpec:
        """Returns the layers as if their heads had this size, or the family's default, and rotated whole."""
        raw = _without_partial_rope(self.raw)
        if not head_dim:
            return decoder_spec(raw, self.name)
        # transformers' Llama insists that the heads divide the hidden size, even if their size is stated.
        divisible_size = head_dim * self.raw["num_attention_heads"]
        spec = decoder_spec(raw | {"head_dim": head_dim, "hidden_size": divisible_size}, self.name)
        return replace(spec, hidden_size=self.raw["hidden_size"])

    def _windows(self, num_layers: int, all_slide: bool, window: int | None) -> list[int | None]:
        layer_types = self.get("layer_types", list) or [None] * num_layers
        if len(layer_types) != num_layers:
            raise self.refusal(f"layer_types has {len(layer_types)} entries, but num_hidden_layers is {num_layers}.")
        slides = [layer_type == "sliding_attention" for layer_type in layer_types]
        if all_slide and not any(slides):
            slides = [True] * num_layers

        window = window or self.get("sliding_window", int)
        if any(slides) and (window is None or window < 1):
            raise self.refusal(f"its layers slide, but sliding_window is {window}. Give the window.")
        return [window if is_sliding else None for is_sliding in slides]

    def draft_vocab_size(self, spec: DecoderSpec) -> int:
        """Returns how many tokens the drafter's head scores, which may be only a part of the vocabulary."""
        size = self.get("draft_vocab_size", int, spec.vocab_size)
        if not 0 < size <= spec.vocab_size:
            raise self.refusal(f"draft_vocab_size is {size}, but should be from 1 to vocab_size ({spec.vocab_size}).")
        return size

    def mask_token(self, key: str, given: int | None, own: int | None, spec: DecoderSpec) -> int:
        """Returns the mask token: the one `given` as an option, or else the checkpoint's `own`, stored under `key`.

        It is never guessed, because a wrong mask raises no error and only lowers the accept length.
        """
        token = self.override("mask_token_id", given, own)
        if token is None:
            raise self.refusal(f"it has no {key}. Give the trained one as speculative_config.mask_token_id.")
        if not 0 <= token < spec.vocab_size:
            source = key if given is None else "speculative_config.mask_token_id"
            raise CheckpointError(
                f"{source} is {token}, but the vocab_size of {self.name} is {spec.vocab_size}. "
                "Give the id that it was trained with."
            )
        return token

    # The drafter against its target.

    def check_suits(self, target: TargetSpec, depth_key: str | None = "num_target_layers", streams: int = 1) -> None:
        """Refuses a drafter that reads the hidden states of another target than this one.

        `depth_key` is where the config states its target's number of layers, if anywhere. `streams` is the number of
        residual streams that the drafter reads.
        """
        if streams != target.streams:
            raise CheckpointError(
                f"{self.name} was made for another target: it reads {streams} residual stream(s), but the target has "
                f"{target.streams}. Use the target's own drafter, or decoding_type SA."
            )
        width_key = "target_hidden_size" if self.get("target_hidden_size", int) else "hidden_size"
        self._check_equals(width_key, "hidden_size", target.hidden_size)
        if depth_key is not None:
            self._check_equals(depth_key, "num_hidden_layers", target.num_layers)
        self._check_equals("vocab_size", "vocab_size", target.vocab_size)

    def _check_equals(self, key: str, target_key: str, target_value: int) -> None:
        own = self.get(key, int, target_value)
        if own != target_value:
            trained_for = self.get("speculators_config.verifier.name_or_path", str) or "its own target"
            raise CheckpointError(
                f"{self.name} was made for another target: its {key} is {own}, but the target's {target_key} is "
                f"{target_value}. Use it with {trained_for}, or pick another drafter."
            )

    def taps(self, key: str, ids: Sequence[int], shift: int, target: TargetSpec) -> tuple[int, ...]:
        """Turns the layer ids stored under `key` into taps. No other place does.

        `shift` is 1 for ids that count layers' outputs, and 0 for ids that count their inputs.
        """
        taps = tuple(index + shift for index in ids)
        if not all(0 <= tap <= target.num_layers for tap in taps):
            raise CheckpointError(
                f"{self.name} does not suit this target: {key} is {list(ids)}, but the target's num_hidden_layers is "
                f"{target.num_layers}. Use the target that it was trained for, or correct the ids."
            )
        if any(earlier >= later for earlier, later in itertools.pairwise(ids)):
            raise CheckpointError(
                f"{self.name}: {key} is {list(ids)}, but must rise without repeats. Give the order used in training."
            )
        return taps


def _without_partial_rope(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a config without the keys that confine RoPE to a part of a head."""
    kept = {key: value for key, value in settings.items() if key not in ("partial_rotary_factor", "rope_dim")}
    for section in _ROPE_SECTIONS:
        if isinstance(kept.get(section), dict):
            kept[section] = _without_partial_rope(kept[section])
    return kept
