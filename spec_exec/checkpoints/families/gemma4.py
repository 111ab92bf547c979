"""Gemma 4's global layer, which is the layer of its DSpark, DFlash and Eagle3 drafters, as a change to Qwen3's."""

from dataclasses import replace
from typing import Any

import torch

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.layer_spec import GqaSpec, LayerNames, LayerSpec, MlpSpec, RopeSpec


def from_qwen3(
    qwen3: DecoderSpec, rope_parameters: dict[str, Any], *, value_is_key: bool, logit_cap: float | None
) -> DecoderSpec:
    """Returns the Gemma 4 decoder that has the sizes of a Qwen3 one, whose layers are all alike."""
    attention = qwen3.layers[0].attention
    mlp = qwen3.layers[0].mlp
    assert isinstance(attention, GqaSpec)
    assert isinstance(mlp, MlpSpec)
    rope = _proportional_rope(attention.rope, rope_parameters)
    layer = LayerSpec(
        attention=replace(attention, scale=1.0, rope=rope, value_norm=True, value_is_key=value_is_key),
        mlp=replace(mlp, activation="gelu_pytorch_tanh"),
        output_norms=True,
        layer_scalar=True,
        names=LayerNames(mlp_norm="pre_feedforward_layernorm"),
    )
    return replace(
        qwen3, layers=(layer,) * qwen3.num_layers, embedding_scale=qwen3.hidden_size**0.5, logit_cap=logit_cap
    )


def _proportional_rope(whole: RopeSpec, parameters: dict[str, Any]) -> RopeSpec:
    """Returns a RoPE with the frequencies of a whole head, but in which only the leading pairs rotate."""
    inv_freq = torch.tensor(whole.inv_freq, dtype=torch.float32) / parameters.get("factor", 1)
    num_rotated = int(parameters.get("partial_rotary_factor", 1) * len(inv_freq))
    inv_freq[num_rotated:] = 0
    return replace(whole, inv_freq=tuple(inv_freq.tolist()))
