"""Gemma 4: Gemma 3's layer with normalised values, and wider heads in the layers without a window.

The larger models may have experts beside the MLP. The smaller ones have an embedding for each layer, and their last
layers read the keys and values of earlier ones.
"""

from dataclasses import replace
from typing import Any

import torch

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import (
    Config,
    check_router,
    default_inv_freq,
    read_gqa,
    read_windows,
    ungrouped_router,
)
from spec_exec.checkpoints.families.gemma3 import gemma_layer, read_gemma_decoder
from spec_exec.checkpoints.layer_spec import GqaSpec, LayerSpec, MlpSpec, MoeSpec, RopeSpec
from spec_exec.kernels.combinations import GEGLU


def read_gemma4(config: Config) -> DecoderSpec:
    if config.use_bidirectional_attention == "all":
        raise ValueError("use_bidirectional_attention is all, and only a causal model can generate.")
    per_layer_input_size = getattr(config, "hidden_size_per_layer_input", 0) or 0
    if per_layer_input_size and config.vocab_size_per_layer_input != config.vocab_size:
        raise ValueError("vocab_size_per_layer_input must equal vocab_size.")

    layers = []
    for index, window in enumerate(read_windows(config)):
        attention = replace(_read_attention(config, index), window=window)
        is_double_wide = config.use_double_wide_mlp and attention.kv_source is not None
        layer = _layer(attention, config.intermediate_size * (2 if is_double_wide else 1))
        layers.append(replace(layer, parallel_experts=_read_experts(config), per_layer_input_size=per_layer_input_size))
    return read_gemma_decoder(config, layers)


def from_qwen3(
    qwen3: DecoderSpec, rope_parameters: dict[str, Any], *, value_is_key: bool, logit_cap: float | None
) -> DecoderSpec:
    """Returns a drafter's decoder: layers without a window, in the sizes of a Qwen3 whose layers are all alike."""
    attention = qwen3.layers[0].attention
    mlp = qwen3.layers[0].mlp
    assert isinstance(attention, GqaSpec)
    assert isinstance(mlp, MlpSpec)
    rope = _read_rope(rope_parameters, attention.head_dim)
    layer = _layer(replace(attention, rope=rope, value_is_key=value_is_key), mlp.intermediate_size)
    return replace(
        qwen3, layers=(layer,) * qwen3.num_layers, embedding_scale=qwen3.hidden_size**0.5, logit_cap=logit_cap
    )


def _layer(attention: GqaSpec, intermediate_size: int) -> LayerSpec:
    layer = gemma_layer(replace(attention, scale=1.0, value_norm=True), intermediate_size)
    return replace(layer, layer_scalar=True)


def _read_attention(config: Config, index: int) -> GqaSpec:
    layer_type = config.layer_types[index]
    own = config.per_layer_config[index]
    rope = _read_rope(config.rope_parameters[layer_type], own.head_dim)
    bias = config.attention_bias
    attention = read_gqa(own, qkv_bias=bias, output_bias=bias, qk_norm=True, rope=rope)

    # A layer without keys of its own reads those of the last layer of its type that has some.
    num_owners = config.num_hidden_layers - config.num_kv_shared_layers
    kv_source = None
    if index >= num_owners:
        kv_source = max(owner for owner in range(num_owners) if config.layer_types[owner] == layer_type)
    value_is_key = config.attention_k_eq_v and layer_type != "sliding_attention"
    return replace(attention, value_is_key=value_is_key, kv_source=kv_source)


def _read_experts(config: Config) -> MoeSpec | None:
    if not getattr(config, "enable_moe_block", False):
        return None
    router = ungrouped_router(config.top_k_experts, normalise=True)
    check_router(router, config.num_experts)
    return MoeSpec(
        num_experts=config.num_experts,
        moe_intermediate_size=config.moe_intermediate_size,
        router=router,
        activation=GEGLU,
        router_name="router.proj",
    )


def _read_rope(parameters: dict[str, Any], head_dim: int) -> RopeSpec:
    """Returns a RoPE with the frequencies of a whole head. If it is proportional, only the leading pairs rotate."""
    if parameters["rope_type"] not in ("default", "proportional"):
        raise ValueError(f"its RoPE is of type {parameters['rope_type']}, and not default or proportional.")
    inv_freq = default_inv_freq(parameters["rope_theta"], head_dim)
    if parameters["rope_type"] == "proportional":
        num_rotated = int(parameters.get("partial_rotary_factor", 1) * len(inv_freq))
        inv_freq = (inv_freq / parameters.get("factor", 1)).where(torch.arange(len(inv_freq)) < num_rotated, 0)
    return RopeSpec(tuple(inv_freq.tolist()))
