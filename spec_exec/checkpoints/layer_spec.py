"""The description of one decoder layer: its attention, its MLP or experts, its norms and its tensors' names.

A field says what the layer does, never which family it belongs to. Dimensions have the names that config.json files
give them. The files in `families/` build these specs, and those in `models/layers/` run them.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from spec_exec.kernels import KvShape, Router


@dataclass(frozen=True)
class RopeSpec:
    """A rotary position embedding. Equal specs yield the same cosines and sines, so layers can share those."""

    inv_freq: tuple[float, ...]  # one float32 value for each pair of rotated features
    scale: float = 1.0  # of the cosines and sines
    interleaved: bool = False  # a pair is two adjacent features, rather than two that are half a head apart


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """What every kind of attention has."""

    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    scale: float  # of the scores
    rope: RopeSpec
    window: int | None = None  # how many keys a row sees, its own included; None for all

    def num_parameters(self, hidden_size: int) -> int:
        """Returns the size of the query, key, value and output matrices."""
        return 2 * hidden_size * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim

    def shards_over(self, ranks: int) -> bool:
        """Returns whether every rank can get the same number of heads, in whole KV groups or within one group."""
        kv_heads = self.num_key_value_heads
        return self.num_attention_heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)

    def kv_shape(self, ranks: int) -> KvShape:
        """Returns what each rank caches for a token. With fewer KV heads than ranks, several ranks hold each head."""
        return KvShape(max(1, self.num_key_value_heads // ranks), self.head_dim)


@dataclass(frozen=True, kw_only=True)
class GqaSpec(AttentionSpec):
    """Grouped-query attention."""

    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # each query head and key head has an RMS norm before RoPE
    value_norm: bool = False  # each value head has an RMS norm without a gain
    value_is_key: bool = False  # there is no `v_proj`: the values come from `k_proj` too, and need `value_norm`
    output_gate: bool = False  # in `q_proj`, a gate follows each head's query. Its sigmoid scales that head's output


@dataclass(frozen=True, kw_only=True)
class MlaSpec(AttentionSpec):
    """Multi-head latent attention. As in transformers, `head_dim` is only the part of a head that RoPE rotates."""

    q_lora_rank: int | None  # None if the queries are projected at full rank
    kv_lora_rank: int
    qk_nope_head_dim: int  # the rest of a query head or key head
    v_head_dim: int
    norm_eps: float  # of the norms on the two latents
    bias: bool = False  # on `q_a_proj`, `kv_a_proj_with_mqa` and `o_proj`

    @property
    def qk_rope_head_dim(self) -> int:
        return self.head_dim

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    def num_parameters(self, hidden_size: int) -> int:
        heads = self.num_attention_heads
        query_size = heads * self.qk_head_dim
        queries = self.q_lora_rank * (hidden_size + query_size) if self.q_lora_rank else hidden_size * query_size
        kv_down = hidden_size * (self.kv_lora_rank + self.qk_rope_head_dim)
        kv_up = self.kv_lora_rank * heads * (self.qk_nope_head_dim + self.v_head_dim)
        output = hidden_size * heads * self.v_head_dim
        return queries + kv_down + kv_up + output

    def shards_over(self, ranks: int) -> bool:
        return self.num_attention_heads % ranks == 0

    def kv_shape(self, ranks: int) -> KvShape:
        """Returns the shape of the latent and its rotary part, which every rank caches whole."""
        return KvShape(1, self.kv_lora_rank + self.qk_rope_head_dim, latent_dim=self.kv_lora_rank)


@dataclass(frozen=True, kw_only=True)
class SharedKvSpec(AttentionSpec):
    """Windowed attention with sinks, over one vector for each position that is both key and value for all heads.

    The queries and the output are projected at low rank, so `num_parameters` is only an estimate.
    """

    q_lora_rank: int
    o_groups: int  # the heads' outputs are projected down in this many groups
    o_lora_rank: int  # of each group

    def shards_over(self, ranks: int) -> bool:
        return ranks == 1


@dataclass(frozen=True)
class MlpSpec:
    """A dense MLP: `down(activation(gate(x)) * up(x))`."""

    intermediate_size: int
    bias: bool = False
    activation: Literal["silu", "gelu_pytorch_tanh"] = "silu"

    def num_parameters(self, hidden_size: int) -> int:
        return 3 * hidden_size * self.intermediate_size

    def active_parameters(self, hidden_size: int) -> int:
        """Returns how many parameters one token is multiplied by."""
        return self.num_parameters(hidden_size)


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    """A mixture of SwiGLU experts."""

    num_experts: int
    moe_intermediate_size: int
    router: Router  # without its bias, which is a weight
    shared_expert_intermediate_size: int = 0  # of the MLP that every token takes as well; 0 for none
    shared_expert_gate: bool = False  # a sigmoid of the input scales that MLP's output
    shared_expert_name: str = "shared_experts"

    def num_parameters(self, hidden_size: int) -> int:
        return self._parameters(hidden_size, self.num_experts)

    def active_parameters(self, hidden_size: int) -> int:
        """Returns how many parameters one token is multiplied by, which leaves out the experts that it passes over."""
        return self._parameters(hidden_size, self.router.top_k)

    def _parameters(self, hidden_size: int, num_routed: int) -> int:
        intermediate_size = num_routed * self.moe_intermediate_size + self.shared_expert_intermediate_size
        router = hidden_size * self.num_experts
        return 3 * hidden_size * intermediate_size + router


@dataclass(frozen=True, kw_only=True)
class ClampedMoeSpec(MoeSpec):
    """A mixture whose experts clamp the inputs of SwiGLU, and whose router scores with `sqrt(softplus(logit))`."""

    swiglu_limit: float


@dataclass(frozen=True, kw_only=True)
class HyperConnectionSpec:
    """Manifold-constrained hyper-connections: several residual streams, mixed around the attention and the MLP."""

    hc_mult: int  # the number of streams
    hc_sinkhorn_iters: int
    hc_eps: float


@dataclass(frozen=True, kw_only=True)
class LayerNames:
    """What a checkpoint calls the parts of a layer. The defaults are Llama's."""

    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One pre-norm decoder layer: attention, then an MLP or experts, each added to the residual."""

    attention: AttentionSpec
    mlp: MlpSpec | MoeSpec
    output_norms: bool = False  # the attention's and the MLP's outputs are normalised before the residual is added
    layer_scalar: bool = False  # a learned scalar multiplies the layer's output
    hyper_connections: HyperConnectionSpec | None = None  # None for one plain residual stream
    names: LayerNames = field(default_factory=LayerNames)

    def num_parameters(self, hidden_size: int) -> int:
        return self.attention.num_parameters(hidden_size) + self.mlp.num_parameters(hidden_size)

    def active_parameters(self, hidden_size: int) -> int:
        """Returns how many parameters one token is multiplied by."""
        return self.attention.num_parameters(hidden_size) + self.mlp.active_parameters(hidden_size)

    def with_attention(self, **changes: Any) -> Self:
        """Returns a copy whose attention has these fields changed."""
        return replace(self, attention=replace(self.attention, **changes))
