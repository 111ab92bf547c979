"""One description of a pre-norm decoder, whichever family's config.json it came from."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.target_spec import MODEL_DTYPES, TargetSpec
from spec_exec.checkpoints.transformers_config import parse_config, reading_config
from spec_exec.errors import CheckpointError
from spec_exec.kernels import Router

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
}
# The other kinds change with the sequence's length, so a token's result would depend on how it was chunked.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention. The decoder's `head_dim` is then the part of a head that RoPE turns."""

    query_rank: int | None
    rank: int
    plain_dim: int  # the rest of a query or key head
    value_dim: int
    norm_eps: float = 1e-6  # of its own norms; in DeepSeek-V3, whatever rms_norm_eps says


@dataclass(frozen=True)
class ExpertSpec:
    count: int
    size: int
    shared_size: int  # of the MLP that every token takes as well; 0 for none
    dense_layers: frozenset[int]
    router: Router  # less its bias, which is a weight


@dataclass(frozen=True)
class GemmaSpec:
    """Gemma 4's layers have a norm after each half too, normalised values, GELU, and a scalar at their end."""

    value_is_key: bool  # there is no `v_proj`
    logit_cap: float | None


@dataclass(frozen=True)
class StreamSpec:
    """DeepSeek-V4's layers mix several residual streams, and attend over one vector for each position."""

    query_rank: int
    output_groups: int
    output_rank: int
    mixing_rounds: int
    mixing_eps: float
    activation_limit: float


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(TargetSpec):
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rope_inv_freq: Tensor
    rope_scale: float
    attention_scale: float
    rope_interleaved: bool = False  # features turn in adjacent pairs, rather than half a head apart
    num_mtp_layers: int = 0  # stored after the last layer, and of its kind
    latent: LatentSpec | None = None
    experts: ExpertSpec | None = None
    # Only drafters have layers of these kinds.
    is_gated: bool = False  # Qwen3-Next's: gates on attention and on the shared expert, and norms with a gain of 1 + w
    gemma: GemmaSpec | None = None
    mixing: StreamSpec | None = None

    @property
    def num_parameters(self) -> int:
        """Of the matrices; norms and biases are too small to matter."""
        tables = self.hidden_size * self.vocab_size * (1 if self.tied_embeddings else 2)
        return tables + sum(map(self.layer_parameters, range(self.num_layers)))

    @property
    def active_parameters(self) -> int:
        """That one token is multiplied by: neither the embedding, nor the experts that it passes over."""
        mixtures = filter(None, map(self.experts_of, range(self.num_layers)))
        idle = sum(3 * experts.size * (experts.count - experts.router.top_k) for experts in mixtures)
        return self.hidden_size * (self.vocab_size - idle) + sum(map(self.layer_parameters, range(self.num_layers)))

    def shards_over(self, ranks: int) -> bool:
        """Each rank needs as many heads as any other, in whole groups or within one group."""
        kv_heads = 1 if self.latent else self.num_kv_heads
        return self.num_heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)

    def layer_parameters(self, index: int) -> int:
        if (experts := self.experts_of(index)) is None:
            mlp = 3 * self.intermediate_size
        else:
            mlp = 3 * (experts.count * experts.size + experts.shared_size) + experts.count
        return self.hidden_size * mlp + self._attention_parameters()

    def experts_of(self, index: int) -> ExpertSpec | None:
        return None if self.experts is None or index in self.experts.dense_layers else self.experts

    def window(self, index: int) -> int | None:
        return self.windows[index] if index < self.num_layers else None

    def _attention_parameters(self) -> int:
        hidden = self.hidden_size
        heads = self.num_heads
        latent = self.latent
        if latent is None:
            return 2 * hidden * (heads + self.num_kv_heads) * self.head_dim
        query_size = heads * (latent.plain_dim + self.head_dim)
        query_rank = latent.query_rank
        queries = query_rank * (hidden + query_size) if query_rank else hidden * query_size
        keys = hidden * (latent.rank + self.head_dim) + latent.rank * heads * (latent.plain_dim + latent.value_dim)
        return queries + keys + hidden * heads * latent.value_dim


def is_native(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.config.get("model_type")) in _ARCHITECTURES


def read_decoder_spec(checkpoint: Checkpoint) -> DecoderSpec:
    checkpoint.check_readable()
    raw = checkpoint.config
    family = str(raw.get("model_type"))
    declared = raw.get("architectures") or [_ARCHITECTURES.get(family, family)]
    if family not in _ARCHITECTURES or declared != [_ARCHITECTURES[family]]:
        raise CheckpointError(
            f"{checkpoint.name} has the architecture {declared} (model_type {family}), which cannot run natively. "
            f"Use one of {', '.join(_ARCHITECTURES.values())}."
        )
    return decoder_spec(raw, checkpoint.name)


def decoder_spec(raw: dict[str, Any], name: str) -> DecoderSpec:
    """Goes by `model_type` alone, so it also serves for the layers of a drafter."""
    with reading_config(name):
        return _normalise(parse_config(raw))


def _normalise(config: Any) -> DecoderSpec:
    if config.hidden_act != "silu":
        raise ValueError(f"hidden_act is {config.hidden_act}, and only silu is supported.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if config.num_attention_heads % config.num_key_value_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even.")
    family = config.model_type
    is_latent = config.model_type == "deepseek_v3"
    inv_freq, rope_scale, max_positions = read_rope(config, head_dim, may_be_partial=family == "glm4_moe")
    attention_bias = family not in ("mistral", "qwen2") and config.attention_bias
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        qk_norm=family in ("qwen3", "qwen3_moe") or (family == "glm4_moe" and config.use_qk_norm),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias and family != "glm4_moe",
        mlp_bias=family == "llama" and config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
        rope_inv_freq=inv_freq.float(),
        rope_scale=rope_scale,
        attention_scale=_latent_scale(config) if is_latent else head_dim**-0.5,
        max_positions=max_positions,
        dtype=config.dtype if config.dtype in MODEL_DTYPES else torch.bfloat16,
        num_mtp_layers=int(getattr(config, "num_nextn_predict_layers", None) or 0),
        rope_interleaved=is_latent and bool(config.rope_interleave),
        latent=_latent(config) if is_latent else None,
        experts=_experts(config),
    )


def _latent(config: Any) -> LatentSpec:
    return LatentSpec(config.q_lora_rank, config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim)


def _latent_scale(config: Any) -> float:
    """DeepSeek applies YaRN's correction to whole scores, not only to the part that RoPE turns."""
    rope = config.rope_parameters
    scale = float(config.qk_head_dim**-0.5)
    if rope.get("rope_type", "default") == "default" or rope["factor"] <= 1:
        return scale
    return scale * (1 + 0.1 * float(rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])) ** 2


def _experts(config: Any) -> ExpertSpec | None:
    if config.model_type not in ("qwen3_moe", "glm4_moe", "deepseek_v3"):
        return None
    top_k = config.num_experts_per_tok
    normalise = bool(config.norm_topk_prob)
    size = config.moe_intermediate_size
    if config.model_type == "qwen3_moe":
        skipped = [index for index in range(config.num_hidden_layers) if (index + 1) % config.decoder_sparse_step]
        count = config.num_experts
        shared_size = 0
        dense = [*skipped, *config.mlp_only_layers]
        router = Router(top_k, 1, 1, sigmoid=False, bias=None, normalise=normalise, scale=1.0)
    else:
        if (scoring := getattr(config, "scoring_func", "sigmoid")) != "sigmoid":
            raise ValueError(f"scoring_func is {scoring}, and only sigmoid is supported.")
        count = config.n_routed_experts
        shared_size = size * (config.n_shared_experts or 0)
        dense = list(range(min(config.first_k_dense_replace or 0, config.num_hidden_layers)))
        groups = (config.n_group or 1, config.topk_group or 1)
        scale = config.routed_scaling_factor
        router = Router(top_k, *groups, sigmoid=True, bias=None, normalise=normalise, scale=scale)
    if count % router.num_groups or not 0 < top_k <= min(count, count // router.num_groups * router.top_groups):
        raise ValueError(f"num_experts_per_tok is {top_k}, which {count} experts in its groups cannot supply.")
    return ExpertSpec(count, size, shared_size, frozenset(dense), router)


def _windows(config: Any) -> tuple[int | None, ...]:
    window = None if config.model_type in ("llama", "glm4_moe", "deepseek_v3") else config.sliding_window
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def read_rope(config: Any, head_dim: int, *, may_be_partial: bool) -> tuple[Tensor, float, int]:
    """The frequencies, the scale of cosines and sines, and the positions that the model supports."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    max_positions = config.max_position_embeddings
    kind = rope.get("rope_type", "default")
    turned = int(head_dim * rope.get("partial_rotary_factor", 1))
    if kind not in _ROPE_TYPES:
        raise ValueError(f"its RoPE is of type {kind}, and only {', '.join(_ROPE_TYPES)} are supported.")
    if turned != head_dim and (not may_be_partial or turned % 2 or not 0 < turned < head_dim):
        raise ValueError(f"partial_rotary_factor is {rope['partial_rotary_factor']}, which this family does not allow.")
    if kind == "default":
        exponents = torch.arange(0, turned, 2, dtype=torch.float32) / turned
        return 1.0 / rope["rope_theta"] ** exponents, 1.0, max_positions
    if kind == "yarn" and rope.get("factor"):  # users add YaRN to a config without raising its length
        max_positions = max(max_positions, int(rope["factor"] * rope["original_max_position_embeddings"]))
    inv_freq, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return inv_freq, float(scale), max_positions
