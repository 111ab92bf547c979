"""Tells what kind of drafter a checkpoint holds, from its config.json and without fetching any weights."""

import enum
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import NamedTuple

from spec_exec.checkpoints.drafters import dflash2, speculators
from spec_exec.checkpoints.drafters.block_keys import projector_type, spellings
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.families import deepseek_v4
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.errors import ConfigError


class DrafterKind(enum.StrEnum):
    """A kind of drafter that routing can recognise. Each value is the `decoding_type` that runs it."""

    DSPARK = "DSpark"
    DFLASH = "DFlash"
    EAGLE3 = "Eagle3"
    MTP = "MTP"
    PARD = "PARD"
    LANGUAGE_MODEL = "Draft_Target"


class DSparkVariant(enum.StrEnum):
    """A family of DSpark drafters. Each value is the name of its architecture.

    DeepSeek-V4 declares no architecture for its drafter, and so has the bare name.
    """

    DEEPSEEK_V4 = "DSparkDraftModel"
    QWEN3 = "Qwen3DSparkModel"
    GEMMA4 = "Gemma4DSparkModel"
    K3 = "K3DSparkModel"


@dataclass(frozen=True)
class Route:
    """The result of routing: where the drafter is, what kind it is, and why."""

    checkpoint: Checkpoint  # the target's own, for a drafter that ships with it
    config: DrafterConfig  # flat, whatever the file's own form
    kind: DrafterKind
    reason: str  # what in the config decided it
    variant: DSparkVariant | None = None

    @property
    def architecture(self) -> str:
        """The name of the drafter's architecture, which its config may not declare."""
        if self.variant is not None:
            return self.variant.value
        if self.kind is DrafterKind.MTP and is_deepseek_v4(self.config):
            return _V4_MTP_ARCHITECTURE
        declared = self.config.architectures
        return declared[0] if declared else "undeclared"


class _Match(NamedTuple):
    """What one rule of detection has found."""

    kind: DrafterKind
    reason: str
    variant: DSparkVariant | None = None


_V4_MTP_ARCHITECTURE = "DeepSeekV4MTPModel"
# Whatever else they hold, checkpoints of these kinds are whole language models.
_WHOLE_MODEL_KINDS = (DrafterKind.LANGUAGE_MODEL, DrafterKind.PARD, DrafterKind.MTP)
# Families that are never taken for DeepSeek-V4's DSpark, whatever their checkpoint is called.
_NEVER_DSPARK_BY_NAME = ("deepseek_v3", "deepseek_v32", "qwen3_next")
_KIND_BY_ALGORITHM = {
    "dspark": DrafterKind.DSPARK,
    "dflash": DrafterKind.DFLASH,
    "dflash2": DrafterKind.DFLASH,
    "eagle3": DrafterKind.EAGLE3,
}
_MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "text_config.mtp_num_hidden_layers")


def route(target: Checkpoint, draft: Checkpoint | None, requested: DrafterKind | None = None) -> Route | None:
    """Returns the drafter in `draft`, or in `target` itself if no draft is named. It refuses one that cannot run.

    `requested` is the kind that `decoding_type` asks for, if it names one. The result is None only if no drafter is
    named or requested, and the target holds none.
    """
    checkpoint = draft or target
    is_target = checkpoint is target
    config = speculators.flatten(DrafterConfig(checkpoint.config, checkpoint.name))
    kind, reason, variant = _detect(config, checkpoint, is_target, requested)
    found = Route(checkpoint=checkpoint, config=config, kind=kind, reason=reason, variant=variant)

    can_be_target = kind in _WHOLE_MODEL_KINDS or variant is DSparkVariant.DEEPSEEK_V4
    if is_target and not can_be_target:
        raise ConfigError(
            f"{target.name} is a {kind} drafter ({reason}). Name its target as the model, and it as the draft."
        )

    if requested is not None:
        if requested is not kind:
            _check_can_run_as(found, requested, is_named=draft is not None)
        return replace(found, kind=requested)

    if draft is None and kind is DrafterKind.LANGUAGE_MODEL:
        return None
    return found


def route_to_own_copy(target: Checkpoint) -> Route:
    """Returns the route to the target as a whole language model, whatever drafter it ships with."""
    found = route(target, draft=target)
    assert found is not None  # a drafter was named
    return replace(found, kind=DrafterKind.LANGUAGE_MODEL, reason="it is the target", variant=None)


def count_mtp_layers(config: DrafterConfig) -> int:
    """Returns how many multi-token prediction layers the config declares."""
    for key in _MTP_KEYS:
        count = config.get(key, int)
        if count is not None:
            return count
    return 1 if config.raw.get("model_type") == "qwen3_next" else 0  # Qwen3-Next has one, and does not say so


def is_deepseek_v4(config: DrafterConfig) -> bool:
    """Returns whether a config is DeepSeek-V4's, as published or as other engines rewrite it for MTP."""
    family = config.raw.get("model_type")
    return family in deepseek_v4.MODEL_TYPES or (
        family == "deepseek_mtp" and _V4_MTP_ARCHITECTURE in config.architectures
    )


def _detect(config: DrafterConfig, checkpoint: Checkpoint, is_target: bool, requested: DrafterKind | None) -> _Match:
    """Tries the rules from the most explicit to the least. The first match wins."""
    family = config.get("model_type", str)
    declared = config.architectures

    # speculators names the algorithm outright.
    algorithm = speculators.algorithm(config)
    if algorithm is not None:
        variant = DSparkVariant.QWEN3 if algorithm == "dspark" else None
        return _Match(_KIND_BY_ALGORITHM[algorithm], f"speculators_model_type {algorithm}", variant)

    # A drafter that reads the target's states declares its architecture, or has keys that only it uses.
    _refuse_unsupported(config, family, declared)
    match = _match_block_drafter(config, family, declared, requested) or _match_eagle3(config, declared)
    if match is not None:
        ships_with_target = is_target and match.variant is DSparkVariant.DEEPSEEK_V4
        if ships_with_target and _lost_its_mtp_tensors(config, checkpoint):  # it is stored as MTP layers are
            return _Match(DrafterKind.LANGUAGE_MODEL, "its DSpark tensors were stripped")
        return match

    # The rest are whole language models. The target is taken for its own PARD drafter only on request.
    for key in ("pard_token", "ptd_token_id"):
        has_mask_token = config.get(key, int) is not None
        if has_mask_token and (not is_target or requested is not None):
            return _Match(DrafterKind.PARD, key)

    # Another model's MTP layers are used only on request.
    if is_target or requested is DrafterKind.MTP:
        num_mtp_layers = count_mtp_layers(config)
        if num_mtp_layers > 0:
            if _lost_its_mtp_tensors(config, checkpoint):
                return _Match(DrafterKind.LANGUAGE_MODEL, "its MTP tensors were stripped")
            return _Match(DrafterKind.MTP, f"{num_mtp_layers} MTP layer(s)")

    # The last resort is the name of the folder or the repository.
    may_be_dspark = not is_target and family not in _NEVER_DSPARK_BY_NAME and requested in (None, DrafterKind.DSPARK)
    if may_be_dspark and "dspark" in PurePath(config.name).name.lower():
        variant = DSparkVariant.QWEN3 if family == "qwen3" else DSparkVariant.DEEPSEEK_V4
        return _Match(DrafterKind.DSPARK, "its name", variant)

    return _Match(DrafterKind.LANGUAGE_MODEL, "no drafter is declared")


def _refuse_unsupported(config: DrafterConfig, family: str | None, declared: list[str]) -> None:
    """Refuses relatives of the supported drafters, which a later rule could mistake for one of them."""
    if family == "deepseek_v41":
        raise config.refusal("model_type deepseek_v41 has a drafter format of its own, which is not supported.")
    for name in declared:
        is_other_dflash2 = "dflash2" in name.lower() and name != dflash2.ARCHITECTURE
        if is_other_dflash2 or "peagle" in name.lower():
            raise config.refusal(f"architectures names {name}, which is not supported. Use a DFlash or Eagle3 drafter.")


def _match_block_drafter(
    config: DrafterConfig, family: str | None, declared: list[str], requested: DrafterKind | None
) -> _Match | None:
    """Recognises DSpark, in each of its variants, DFlash and DFlash2."""
    if is_deepseek_v4(config) and config.layer_ids("dspark_target_layer_ids"):
        return _Match(DrafterKind.DSPARK, "dspark_target_layer_ids", DSparkVariant.DEEPSEEK_V4)

    reason = f"architectures {declared}"
    variant = _dense_dspark_variant(family, declared)
    if variant is None and "DFlashDraftModel" in declared and projector_type(config) == "dspark":
        reason = "projector_type dspark"
        variant = DSparkVariant.QWEN3
    if variant is not None:
        kind = DrafterKind.DFLASH if _markov_rank(config) == 0 else DrafterKind.DSPARK  # DFlash has no Markov head
        return _Match(kind, reason, variant)

    if DSparkVariant.K3 in declared or family == "k3_dspark":
        if requested is None:
            raise ConfigError(
                f"{config.name} is a K3 drafter, which is never picked by itself. Set decoding_type: DSpark."
            )
        return _Match(DrafterKind.DSPARK, reason, DSparkVariant.K3)

    if "DFlashDraftModel" in declared or dflash2.ARCHITECTURE in declared:
        return _Match(DrafterKind.DFLASH, reason)
    return None


def _dense_dspark_variant(family: str | None, declared: list[str]) -> DSparkVariant | None:
    """Returns the variant of a DSpark drafter whose layers are Qwen3's or Gemma's, or None for any other config."""
    if DSparkVariant.QWEN3 in declared or ("DSparkDraftModel" in declared and family == "qwen3"):
        return DSparkVariant.QWEN3
    if DSparkVariant.GEMMA4 in declared:
        return DSparkVariant.GEMMA4
    return None


def _markov_rank(config: DrafterConfig) -> int | None:
    """Returns the rank of the Markov head under the first spelling that the config has. Each must be an integer."""
    ranks = [config.get(key, int) for key in spellings("markov_rank")]
    return next((rank for rank in ranks if rank is not None), None)


def _match_eagle3(config: DrafterConfig, declared: list[str]) -> _Match | None:
    """Recognises Eagle3, by its architecture or else by its shape."""
    if any("Eagle3" in name for name in declared):
        return _Match(DrafterKind.EAGLE3, f"architectures {declared}")
    if config.raw.get("num_hidden_layers") == 1 and config.get("draft_vocab_size", int):
        return _Match(DrafterKind.EAGLE3, "one layer and a draft_vocab_size")
    return None


def _lost_its_mtp_tensors(config: DrafterConfig, checkpoint: Checkpoint) -> bool:
    """Returns whether a checkpoint is known to have no tensors for the MTP layers that its config declares."""
    names = checkpoint.listed_tensors()
    if names is None:
        return False
    layer_after_the_last = f"layers.{config.raw.get('num_hidden_layers')}."
    prefixes = ("mtp.", "mtp_layers.", layer_after_the_last)
    return not any(name.startswith(prefixes) for name in names)


def _check_can_run_as(found: Route, requested: DrafterKind, is_named: bool) -> None:
    """Refuses a `decoding_type` that differs from the kind that was found, unless the checkpoint can serve as both."""
    name = found.config.name
    if requested is DrafterKind.MTP and found.variant is DSparkVariant.DEEPSEEK_V4:
        max_draft_len = found.config.raw.get("dspark_block_size")
        raise ConfigError(
            f"{name} ships a DSpark drafter in place of MTP layers, so decoding_type MTP cannot run. Set "
            f"decoding_type: DSpark, with a max_draft_len of at most its dspark_block_size ({max_draft_len})."
        )
    if requested in (DrafterKind.LANGUAGE_MODEL, DrafterKind.PARD) and found.kind in _WHOLE_MODEL_KINDS:
        return
    if requested is DrafterKind.DSPARK and found.kind is DrafterKind.DFLASH and found.variant is not None:
        return  # it has DSpark's own architecture, only without the heads
    remedy = f"Set decoding_type: {found.kind}, or leave it out" if is_named else "Name one with speculative_model"
    raise ConfigError(
        f"speculative_config.decoding_type is {requested}, but {name} holds no such drafter ({found.reason}). {remedy}."
    )
