"""Describes a target's multi-token prediction modules, in the layout of DeepSeek-V3, Qwen3-Next or DeepSeek-V4."""

from dataclasses import dataclass
from typing import NamedTuple

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.drafters.layers import deepseek_v4_layers, qwen3_next_layer
from spec_exec.checkpoints.drafters.routing import Route, count_mtp_layers, is_deepseek_v4
from spec_exec.checkpoints.families import decoder_spec, qwen3_next
from spec_exec.checkpoints.target_spec import TargetSpec

_SPARSE_MODEL_TYPES = ("deepseek_v32", "glm_moe_dsa")
_NATIVE_MODEL_TYPES = ("deepseek_v3", "glm4_moe", *_SPARSE_MODEL_TYPES)


class MtpNames(NamedTuple):
    """What a checkpoint calls the parts of one module."""

    layer: str
    token_norm: str  # of the token's embedding
    state_norm: str  # of the incoming hidden state
    projection: str  # from both of those to the layer's input; in DeepSeek-V4, from the state alone
    norm: str  # of the layer's output
    embedding: str  # the target's is used if this is not stored
    head: str  # the target's is used if this is not stored


@dataclass(frozen=True)
class MtpSpec:
    """The modules of a target. They differ only in their tensors."""

    decoder: DecoderSpec  # has the one layer of a module
    modules: tuple[MtpNames, ...]


def can_read_mtp(config: DrafterConfig) -> bool:
    """Returns whether a target's modules have a layout that can draft. With sparse attention there must be just one."""
    model_type = config.get("model_type", str)
    if is_deepseek_v4(config) or model_type in _SPARSE_MODEL_TYPES:
        return count_mtp_layers(config) == 1
    return model_type in (*qwen3_next.MODEL_TYPES, *_NATIVE_MODEL_TYPES)


def read_mtp_spec(route: Route, target: TargetSpec) -> MtpSpec:
    """Describes the modules that `route` leads to, and refuses any that do not suit `target`. It reads no weights."""
    config = route.config
    model_type = config.get("model_type", str)
    route.checkpoint.check_readable()
    indices = range(count_mtp_layers(config))
    if is_deepseek_v4(config):
        decoder = deepseek_v4_layers(config, num_layers=1)
        modules = [_deepseek_v4_names(index) for index in indices]
    elif model_type in qwen3_next.MODEL_TYPES:
        decoder = qwen3_next_layer(config)
        modules = [_qwen3_next_names(index) for index in indices]
    elif model_type in _NATIVE_MODEL_TYPES:
        whole = decoder_spec(config.raw, config.name)
        assert whole.mtp_layer is not None
        decoder = whole.with_layers([whole.mtp_layer])
        modules = [_deepseek_v3_names(whole.num_layers + index) for index in indices]
    else:
        raise config.refusal(
            f"the MTP layers of model_type {model_type} are not supported. Name a drafter, or set decoding_type: SA."
        )

    # The user may name another checkpoint than the target's, whose modules then replace the target's own.
    text_config = DrafterConfig(config.get("text_config", dict) or config.raw, config.name)
    text_config.check_suits(target, "num_hidden_layers", decoder.streams)
    return MtpSpec(decoder, tuple(modules))


def _deepseek_v3_names(layer_index: int) -> MtpNames:
    layer = f"layers.{layer_index}"
    return MtpNames(
        layer=layer,
        token_norm=f"{layer}.enorm",
        state_norm=f"{layer}.hnorm",
        projection=f"{layer}.eh_proj",
        norm=f"{layer}.shared_head.norm",
        embedding=f"{layer}.embed_tokens",
        head=f"{layer}.shared_head.head",
    )


def _deepseek_v4_names(index: int) -> MtpNames:
    layer = f"mtp.{index}"
    return MtpNames(
        layer=layer,
        token_norm=f"{layer}.enorm",
        state_norm=f"{layer}.hnorm",
        projection=f"{layer}.h_proj",
        norm=f"{layer}.norm",
        embedding=f"{layer}.emb.tok_emb",
        head=f"{layer}.head",
    )


def _qwen3_next_names(index: int) -> MtpNames:
    return MtpNames(
        layer=f"mtp.layers.{index}",
        token_norm="mtp.pre_fc_norm_embedding",
        state_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
        norm="mtp.norm",
        embedding="mtp.embed_tokens",
        head="mtp.lm_head",
    )
