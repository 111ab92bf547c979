"""The multi-token prediction modules of a target, in the layout of DeepSeek-V3, Qwen3-Next or DeepSeek-V4."""

from typing import NamedTuple

from spec_exec.checkpoints.decoder_spec import DecoderSpec, decoder_spec
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.drafters.layers import GATED_FAMILIES, gated_layers, stream_layers
from spec_exec.checkpoints.drafters.routing import Route, is_deepseek_v4
from spec_exec.checkpoints.target_spec import TargetSpec

_OWN_LAYER_FAMILIES = ("deepseek_v3", "glm4_moe")


class MtpNames(NamedTuple):
    layer: str
    token_norm: str
    state_norm: str
    projection: str
    norm: str
    embedding: str  # these two are the target's if they are not stored
    head: str


def read_mtp_layers(route: Route, target: TargetSpec) -> DecoderSpec:
    """It has the target's depth, though a module is only one layer."""
    config = route.config
    family = route.config.get("model_type", str)
    route.checkpoint.check_readable()
    if is_deepseek_v4(config):
        layers = stream_layers(config, target.num_layers)
    elif family in GATED_FAMILIES:
        layers = gated_layers(config)
    elif family in _OWN_LAYER_FAMILIES:
        layers = decoder_spec(config.raw, config.name)
    else:
        raise config.refusal(
            f"the MTP layers of model_type {family} are not supported. Name a drafter, or set decoding_type: SA."
        )
    text = DrafterConfig(config.get("text_config", dict) or config.raw, config.name)
    text.check_suits(target, "num_hidden_layers", layers.streams)  # replacement layers may be named
    return layers


def mtp_names(spec: DecoderSpec, index: int) -> MtpNames:
    if spec.is_gated:
        parts = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", "embed_tokens", "lm_head"
        return MtpNames(f"mtp.layers.{index}", *(f"mtp.{part}" for part in parts))
    if spec.mixing:
        name = f"mtp.{index}"
        parts = ("enorm", "hnorm", "h_proj", "norm", "emb.tok_emb", "head")
    else:
        name = f"layers.{spec.num_layers + index}"
        parts = "enorm", "hnorm", "eh_proj", "shared_head.norm", "embed_tokens", "shared_head.head"
    return MtpNames(name, *(f"{name}.{part}" for part in parts))
