"""One description of a Llama-style decoder, whichever family's config.json it came from."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.errors import CheckpointError

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# The other kinds change with the sequence's length, so a token's result would depend on how it was chunked.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # one per layer; None for full attention
    norm_eps: float
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope_inv_freq: Tensor
    rope_scale: float
    max_positions: int
    dtype: torch.dtype
    rope_interleaved: bool = False  # features turn in adjacent pairs, rather than half a head apart
    num_mtp_layers: int = 0  # stored after the last layer, and of its kind

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def num_parameters(self) -> int:
        """Of the matrices; norms and biases are too small to matter."""
        tables = self.hidden_size * self.vocab_size * (1 if self.tied_embeddings else 2)
        return tables + sum(map(self.layer_parameters, range(self.num_layers)))

    def layer_parameters(self, index: int) -> int:
        return self.hidden_size * (
            2 * (self.num_heads + self.num_kv_heads) * self.head_dim + 3 * self.intermediate_size
        )

    def window(self, index: int) -> int | None:
        return self.windows[index] if index < self.num_layers else None


def read_decoder_spec(checkpoint: Checkpoint) -> DecoderSpec:
    checkpoint.check_readable()
    raw = checkpoint.config
    family = str(raw.get("model_type"))
    declared = raw.get("architectures") or [_ARCHITECTURES.get(family, family)]
    if family not in _ARCHITECTURES or declared != [_ARCHITECTURES[family]]:
        raise CheckpointError(
            f"{checkpoint.name} has the architecture {declared} (model_type {family}), which is not supported. "
            f"Use one of {', '.join(_ARCHITECTURES.values())}."
        )
    return decoder_spec(raw, checkpoint.name)


def decoder_spec(raw: dict[str, Any], name: str) -> DecoderSpec:
    """Goes by `model_type` alone, so it also serves for the layers of a drafter."""
    from transformers import AutoConfig  # slow to import, so only once a model is loaded

    try:
        return _normalise(AutoConfig.for_model(**copy.deepcopy(raw)))
    except Exception as error:  # transformers refuses a bad config with errors of many kinds
        reason = " ".join(str(error).split())
        raise CheckpointError(f"The config.json of {name} cannot be used: {reason}") from None


def _normalise(config: Any) -> DecoderSpec:
    if config.hidden_act != "silu":
        raise ValueError(f"hidden_act is {config.hidden_act}, and only silu is supported.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if config.num_attention_heads % config.num_key_value_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even.")
    inv_freq, rope_scale, max_positions = _rope(config, head_dim)
    attention_bias = config.model_type in ("llama", "qwen3") and config.attention_bias
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        qk_norm=config.model_type == "qwen3",
        qkv_bias=attention_bias or config.model_type == "qwen2",
        output_bias=attention_bias,
        mlp_bias=config.model_type == "llama" and config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
        rope_inv_freq=inv_freq.float(),
        rope_scale=rope_scale,
        max_positions=max_positions,
        dtype=config.dtype if config.dtype in _DTYPES else torch.bfloat16,
        num_mtp_layers=int(getattr(config, "num_nextn_predict_layers", None) or 0),
    )


def _windows(config: Any) -> tuple[int | None, ...]:
    window = None if config.model_type == "llama" else config.sliding_window
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _rope(config: Any, head_dim: int) -> tuple[Tensor, float, int]:
    """The frequencies, the scale of cosines and sines, and the positions that the model supports."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope, max_positions = config.rope_parameters, config.max_position_embeddings
    kind = rope.get("rope_type", "default")
    if kind not in _ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError(f"its RoPE is {rope}, and only whole-head RoPE of type {', '.join(_ROPE_TYPES)} is supported.")
    if kind == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        return 1.0 / rope["rope_theta"] ** exponents, 1.0, max_positions
    if kind == "yarn" and rope.get("factor"):  # users add YaRN to a config without raising its length
        max_positions = max(max_positions, int(rope["factor"] * rope["original_max_position_embeddings"]))
    inv_freq, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return inv_freq, float(scale), max_positions
