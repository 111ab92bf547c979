"""Tells from config.json alone what kind of drafter a checkpoint holds."""

import enum
from dataclasses import dataclass, replace
from pathlib import PurePath

from spec_exec.checkpoints.drafters import speculators
from spec_exec.checkpoints.drafters.block_keys import spellings
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.errors import ConfigError


class DrafterKind(enum.StrEnum):
    """Each value is the `decoding_type` that runs it."""

    DSPARK = "DSpark"
    DFLASH = "DFlash"
    EAGLE3 = "Eagle3"
    MTP = "MTP"
    PARD = "PARD"
    LANGUAGE_MODEL = "Draft_Target"


class DSparkVariant(enum.StrEnum):
    """Each value is the draft architecture. DeepSeek-V4 declares none, and has the bare name."""

    DEEPSEEK_V4 = "DSparkDraftModel"
    QWEN3 = "Qwen3DSparkModel"
    GEMMA4 = "Gemma4DSparkModel"
    K3 = "K3DSparkModel"


@dataclass(frozen=True)
class Route:
    checkpoint: Checkpoint
    config: DrafterConfig  # flat, whatever the file's own form
    kind: DrafterKind
    reason: str  # what in the config decided it
    variant: DSparkVariant | None = None

    @property
    def architecture(self) -> str:
        if self.variant is not None:
            return self.variant.value
        if self.kind is DrafterKind.MTP and is_deepseek_v4(self.config):
            return _V4_MTP
        return next(iter(self.config.architectures), "undeclared")


_V4_MTP = "DeepSeekV4MTPModel"
_NEVER_V4 = ("deepseek_v3", "deepseek_v32", "qwen3_next")
_UNREAD_MTP = ("glm_moe_dsa",)  # so that they are not picked unasked
_SPECULATORS = {"dspark": DrafterKind.DSPARK, "dflash": DrafterKind.DFLASH, "eagle3": DrafterKind.EAGLE3}
_MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "text_config.mtp_num_hidden_layers")


def route(target: Checkpoint, draft: Checkpoint | None, requested: DrafterKind | None = None) -> Route | None:
    """`None` if no drafter is named or requested, and the target holds none."""
    checkpoint = draft or target
    config = speculators.flatten(DrafterConfig(checkpoint.config, checkpoint.name))
    kind, reason, variant = _detect(config, checkpoint, checkpoint is target, requested)
    found = Route(checkpoint, config, kind, reason, variant)
    is_whole_model = kind in (DrafterKind.LANGUAGE_MODEL, DrafterKind.PARD, DrafterKind.MTP)
    if checkpoint is target and not is_whole_model and variant is not DSparkVariant.DEEPSEEK_V4:
        raise ConfigError(
            f"{target.name} is a {kind} drafter ({reason}). Name its target as the model, and it as the draft."
        )
    if requested is None:
        is_unusable = kind is DrafterKind.MTP and config.raw.get("model_type") in _UNREAD_MTP
        return None if draft is None and (kind is DrafterKind.LANGUAGE_MODEL or is_unusable) else found
    if requested is not kind:
        _check_can_run_as(found, requested, is_named=draft is not None)
    return replace(found, kind=requested)


def count_mtp_layers(config: DrafterConfig) -> int:
    default = int(config.raw.get("model_type") == "qwen3_next")
    return next((count for key in _MTP_KEYS if (count := config.get(key, int)) is not None), default)


def _detect(
    config: DrafterConfig, checkpoint: Checkpoint, is_target: bool, requested: DrafterKind | None
) -> tuple[DrafterKind, str, DSparkVariant | None]:
    """The first match wins."""
    family = config.get("model_type", str)
    declared = config.architectures
    by_architecture = f"architectures {declared}"
    if algorithm := speculators.algorithm(config):
        variant = DSparkVariant.QWEN3 if algorithm == "dspark" else None
        return _SPECULATORS[algorithm], f"speculators_model_type {algorithm}", variant
    if family == "deepseek_v41":
        raise config.refusal("model_type deepseek_v41 has a drafter format of its own, which is not supported.")
    if relatives := [name for name in declared if "dflash2" in name.lower() or "peagle" in name.lower()]:
        raise config.refusal(
            f"architectures names {relatives[0]}, which is not supported. Use a DFlash or Eagle3 drafter."
        )
    if is_deepseek_v4(config) and config.layer_ids("dspark_target_layer_ids"):
        return DrafterKind.DSPARK, "dspark_target_layer_ids", DSparkVariant.DEEPSEEK_V4
    if variant := _dense_dspark(config):
        ranks = [rank for key in spellings("markov_rank") if (rank := config.get(key, int)) is not None]
        return DrafterKind.DFLASH if ranks[:1] == [0] else DrafterKind.DSPARK, by_architecture, variant
    if DSparkVariant.K3 in declared or family == "k3_dspark":
        if requested is None:
            raise ConfigError(
                f"{config.name} is a K3 drafter, which is never picked by itself. Set decoding_type: DSpark."
            )
        return DrafterKind.DSPARK, by_architecture, DSparkVariant.K3
    if "DFlashDraftModel" in declared:
        return DrafterKind.DFLASH, by_architecture, None
    if any("Eagle3" in name for name in declared):
        return DrafterKind.EAGLE3, by_architecture, None
    if config.raw.get("num_hidden_layers") == 1 and config.get("draft_vocab_size", int):
        return DrafterKind.EAGLE3, "one layer and a draft_vocab_size", None
    for key in ("pard_token", "ptd_token_id"):
        if config.get(key, int) is not None and not (is_target and requested is None):
            return DrafterKind.PARD, key, None
    if (is_target or requested is DrafterKind.MTP) and (count := count_mtp_layers(config)) > 0:
        if _lost_its_mtp_tensors(config, checkpoint):
            return DrafterKind.LANGUAGE_MODEL, "its MTP tensors were stripped", None
        return DrafterKind.MTP, f"{count} MTP layer(s)", None
    is_open = not is_target and family not in _NEVER_V4 and requested in (None, DrafterKind.DSPARK)
    if is_open and "dspark" in PurePath(config.name).name.lower():
        return DrafterKind.DSPARK, "its name", DSparkVariant.QWEN3 if family == "qwen3" else DSparkVariant.DEEPSEEK_V4
    return DrafterKind.LANGUAGE_MODEL, "no drafter is declared", None


def is_deepseek_v4(config: DrafterConfig) -> bool:
    """Also after other engines have rewritten the config for MTP."""
    family = config.raw.get("model_type")
    return family == "deepseek_v4" or (family == "deepseek_mtp" and _V4_MTP in config.architectures)


def _dense_dspark(config: DrafterConfig) -> DSparkVariant | None:
    declared = config.architectures
    if DSparkVariant.QWEN3 in declared or ("DSparkDraftModel" in declared and config.raw.get("model_type") == "qwen3"):
        return DSparkVariant.QWEN3
    return DSparkVariant.GEMMA4 if DSparkVariant.GEMMA4 in declared else None


def _lost_its_mtp_tensors(config: DrafterConfig, checkpoint: Checkpoint) -> bool:
    prefixes = ("mtp.", "mtp_layers.", f"layers.{config.raw.get('num_hidden_layers')}.")
    names = checkpoint.listed_tensors()
    return names is not None and not any(name.startswith(prefixes) for name in names)


def _check_can_run_as(found: Route, requested: DrafterKind, is_named: bool) -> None:
    name = found.config.name
    language_models = (DrafterKind.LANGUAGE_MODEL, DrafterKind.PARD, DrafterKind.MTP)
    if requested is DrafterKind.MTP and found.variant is DSparkVariant.DEEPSEEK_V4:
        gamma = found.config.raw.get("dspark_block_size")
        raise ConfigError(
            f"{name} ships a DSpark drafter in place of MTP layers, so decoding_type MTP cannot run. Set "
            f"decoding_type: DSpark, with a max_draft_len of at most its dspark_block_size ({gamma})."
        )
    if requested in (DrafterKind.LANGUAGE_MODEL, DrafterKind.PARD) and found.kind in language_models:
        return  # whatever else they hold, these are whole language models
    if requested is DrafterKind.DSPARK and found.kind is DrafterKind.DFLASH and found.variant is not None:
        return  # DSpark's own class, without the heads
    remedy = f"Set decoding_type: {found.kind}, or leave it out" if is_named else "Name one with speculative_model"
    raise ConfigError(
        f"speculative_config.decoding_type is {requested}, but {name} holds no such drafter ({found.reason}). {remedy}."
    )
