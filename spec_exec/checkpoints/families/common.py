"""Readers for the config keys that most families spell alike. Each raises a `ValueError` for what cannot run."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.layer_spec import GqaSpec, LayerSpec, RopeSpec
from spec_exec.checkpoints.sparse_spec import IndexerSpec
from spec_exec.checkpoints.target_spec import MODEL_DTYPES
from spec_exec.kernels import Router

Config: TypeAlias = Any
"""A config.json as transformers has parsed it, with the family's defaults filled in."""

# The other types change with the sequence's length, so a token's result would depend on how its prompt was chunked.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def read_decoder(config: Config, layers: Iterable[LayerSpec], mtp_layer: LayerSpec | None = None) -> DecoderSpec:
    """Returns the decoder that has these layers."""
    return DecoderSpec(
        layers=tuple(layers),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        max_positions=_max_positions(config),
        dtype=config.dtype if config.dtype in MODEL_DTYPES else torch.bfloat16,
        norm_eps=config.rms_norm_eps,
        tied_embeddings=getattr(config, "tie_word_embeddings", False),
        num_mtp_layers=int(getattr(config, "num_nextn_predict_layers", None) or 0),
        mtp_layer=mtp_layer,
    )


def read_gqa(
    config: Config,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    qk_norm: bool = False,
    rope: RopeSpec | None = None,
) -> GqaSpec:
    """Returns grouped-query attention without a window. By default, its RoPE is the config's, over whole heads."""
    head_dim = read_head_dim(config)
    return GqaSpec(
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=config.num_key_value_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=rope or read_rope(config, head_dim),
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        qk_norm=qk_norm,
    )


def read_head_dim(config: Config) -> int:
    head_dim: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if config.num_attention_heads % config.num_key_value_heads != 0 or head_dim % 2 != 0:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even.")
    return head_dim


def read_windows(config: Config) -> list[int | None]:
    """Returns each layer's sliding window. Without `layer_types`, `sliding_window` holds for every layer."""
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    window = getattr(config, "sliding_window", None)
    return [window if layer_type == "sliding_attention" else None for layer_type in layer_types]


def read_partial_rope(config: Config) -> RopeSpec:
    """Returns a RoPE that may rotate only the leading part of each head."""
    return read_rope(config, read_head_dim(config), may_be_partial=True)


def read_rope(
    config: Config,
    head_dim: int,
    *,
    may_be_partial: bool = False,
    layer_type: str | None = None,
    is_short: bool = False,
) -> RopeSpec:
    """Returns the config's RoPE, or that of one `layer_type` if each has its own.

    `is_short` says that no text is longer than the original length, up to which LongRoPE does not change.
    """
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow to import

    if layer_type not in config.rope_parameters:
        layer_type = None
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    rope_type = parameters.get("rope_type", "default")
    is_fixed = rope_type == "longrope" and (is_short or parameters["short_factor"] == parameters["long_factor"])
    if rope_type not in _ROPE_TYPES and not is_fixed:
        raise ValueError(f"its RoPE is of type {rope_type}, and only {', '.join(_ROPE_TYPES)} are supported.")

    fraction = parameters.get("partial_rotary_factor", 1)
    rotary_dim = int(head_dim * fraction)
    is_valid_part = may_be_partial and rotary_dim % 2 == 0 and 0 < rotary_dim < head_dim
    if rotary_dim != head_dim and not is_valid_part:
        raise ValueError(f"partial_rotary_factor is {fraction}, which this family does not allow.")

    if rope_type == "default":
        inv_freq = default_inv_freq(parameters["rope_theta"], rotary_dim)
        scale = 1.0
    else:
        inv_freq, scale = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
    return RopeSpec(tuple(inv_freq.float().tolist()), float(scale))


def default_inv_freq(theta: float, rotary_dim: int) -> torch.Tensor:
    """Returns the frequency of each pair of rotated features, without any scaling."""
    exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
    inv_freq: torch.Tensor = 1.0 / theta**exponents
    return inv_freq


def ungrouped_router(top_k: int, *, normalise: bool, scale: float = 1.0) -> Router:
    """Returns a router without groups, a sigmoid or a bias."""
    return Router(top_k, num_groups=1, top_groups=1, sigmoid=False, bias=None, normalise=normalise, scale=scale)


def check_sizes(config: Config, *keys: str) -> None:
    """Refuses a config in which one of these keys is unset, or is below 1."""
    for key in keys:
        size = getattr(config, key)
        if size is None or size < 1:
            raise ValueError(f"{key} should be at least 1, but is {size}.")


def read_indexer(config: Config, rope: RopeSpec) -> IndexerSpec:
    """Returns the indexer of a model with sparse attention."""
    check_sizes(config, "index_n_heads", "index_head_dim", "index_topk")
    rotary_dim = 2 * len(rope.inv_freq)
    if config.index_head_dim < rotary_dim:
        raise ValueError(f"index_head_dim is {config.index_head_dim}, but RoPE rotates {rotary_dim} features.")
    return IndexerSpec(
        num_heads=config.index_n_heads, head_dim=config.index_head_dim, top_k=config.index_topk, rope=rope
    )


def check_router(router: Router, num_experts: int) -> None:
    """Refuses a router that asks for more experts than its best groups hold."""
    eligible = min(num_experts, num_experts // router.num_groups * router.top_groups)
    if num_experts % router.num_groups != 0 or not 0 < router.top_k <= eligible:
        raise ValueError(
            f"num_experts_per_tok is {router.top_k}, which {num_experts} experts in its groups cannot supply."
        )


def _max_positions(config: Config) -> int:
    """Returns how many positions the model supports. Users add YaRN to a config without raising its stated length."""
    stated: int = config.max_position_embeddings
    parameters = config.rope_parameters
    if parameters.get("rope_type") == "yarn" and parameters.get("factor"):
        return max(stated, int(parameters["factor"] * parameters["original_max_position_embeddings"]))
    return stated
