"""The description of one decoder layer: its attention, its MLP or experts, its norms and its tensors' names.

A field says what the layer does, never which family it belongs to. Dimensions have the names that config.json files
give them. The files in `families/` build these specs, and those in `models/layers/` run them.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from spec_exec.kernels import KvShape, Router, StateShape
from spec_exec.kernels.combinations import SWIGLU, Combination

_MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class MatrixSpec:
    """The name and the size of one weight matrix, or of like ones in all experts. Memory is planned from these."""

    name: str  # of its module in the checkpoint; for experts, the first one's
    num_weights: int  # of one matrix
    count: int = 1
    active_count: int = 1  # how many of them one token is multiplied by
    may_be_rounded: bool = True  # false if its floats stay floats when the model is quantised as it loads
    is_transposed: bool = False  # it is multiplied the other way round, which stored codes do not allow
    is_replicated: bool = False  # every rank holds all of it

    def within(self, module: str) -> Self:
        """Returns a copy whose name starts with that of the module around it."""
        return replace(self, name=f"{module}.{self.name}")


@dataclass(frozen=True)
class RopeSpec:
    """A rotary position embedding. Equal specs yield the same cosines and sines, so layers can share those."""

    inv_freq: tuple[float, ...]  # one float32 value for each pair of rotated features
    scale: float = 1.0  # of the cosines and sines
    interleaved: bool = False  # a pair is two adjacent features, rather than two that are half a head apart

    @property
    def inverse(self) -> Self:
        """The embedding that turns each pair by the same angle, the other way."""
        return replace(self, inv_freq=tuple(-frequency for frequency in self.inv_freq))


NO_ROPE = RopeSpec(inv_freq=(0.0,))
"""The embedding of a layer without positions: its one pair of features turns by no angle."""


class CacheSpec(NamedTuple):
    """One paged cache of a layer."""

    shape: KvShape
    window: int | None = None  # how many of the latest positions are ever read; None for all


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """What every kind of attention has."""

    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    scale: float  # of the scores
    rope: RopeSpec
    window: int | None = None  # how many keys a row sees, its own included; None for all

    def matrices(self, hidden_size: int) -> list[MatrixSpec]:
        """Returns the matrices, by their names within the attention's module."""
        query_weights = hidden_size * self.num_attention_heads * self.head_dim
        key_weights = hidden_size * self.num_key_value_heads * self.head_dim
        return [
            MatrixSpec("q_proj", query_weights),
            MatrixSpec("k_proj", key_weights),
            MatrixSpec("v_proj", key_weights),
            MatrixSpec("o_proj", query_weights),
        ]

    def shards_over(self, ranks: int) -> bool:
        """Returns whether every rank can get the same number of heads, in whole KV groups or within one group."""
        kv_heads = self.num_key_value_heads
        return self.num_attention_heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)

    def kv_shape(self, ranks: int) -> KvShape:
        """Returns what each rank caches for a token. With fewer KV heads than ranks, several ranks hold each head."""
        return KvShape(max(1, self.num_key_value_heads // ranks), self.head_dim)

    def caches(self, ranks: int) -> list[CacheSpec]:
        """Returns the paged caches that the layer writes on each rank, in the order in which it takes them."""
        return [CacheSpec(self.kv_shape(ranks), self.window)]

    def ropes(self) -> list[RopeSpec]:
        """Returns every embedding that the layer rotates by."""
        return [self.rope]


@dataclass(frozen=True)
class QueryGrowth:
    """A factor for the queries that grows with their position: `1 + beta * log(1 + position // period)`."""

    beta: float
    period: int
    max_positions: int


@dataclass(frozen=True, kw_only=True)
class GqaSpec(AttentionSpec):
    """Grouped-query attention."""

    qkv_bias: bool = False
    output_bias: bool = False
    is_fused: bool = False  # the three projections are stored as one `qkv_proj`
    qk_norm: bool = False  # each query head and key head has an RMS norm before RoPE
    whole_qk_norm: bool = False  # all query heads together have one such norm, and all key heads another
    value_norm: bool = False  # each value head has an RMS norm without a gain
    value_is_key: bool = False  # there is no `v_proj`: the values come from `k_proj` too, and need `value_norm`
    output_gate: bool = False  # in `q_proj`, a gate follows each head's query. Its sigmoid scales that head's output
    value_scale: float = 1.0
    sinks: bool = False  # each head has a learned score that takes a share of the softmax
    sinks_name: str = "sinks"
    query_growth: QueryGrowth | None = None
    kv_source: int | None = None  # an earlier layer whose keys and values it reads, as it makes none of its own

    def matrices(self, hidden_size: int) -> list[MatrixSpec]:
        query, key, value, output = super().matrices(hidden_size)
        if self.output_gate:
            query = replace(query, num_weights=2 * query.num_weights)
        if self.kv_source is not None:
            return [query, output]
        if self.is_fused:
            return [replace(part, name="qkv_proj") for part in (query, key, value)] + [output]
        return [query, key, key if self.value_is_key else value, output]

    def caches(self, ranks: int) -> list[CacheSpec]:
        return super().caches(ranks) if self.kv_source is None else []


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(AttentionSpec):
    """A gated DeltaNet, which is a linear attention: it keeps a state of fixed size, and no keys or values.

    Its heads are the value heads. Its `num_key_value_heads` and `head_dim` are those of the queries and keys.
    """

    value_head_dim: int
    conv_kernel_size: int
    is_fused: bool = False  # it stores `in_proj_qkvz` and `in_proj_ba`, whose rows are grouped by key head

    def matrices(self, hidden_size: int) -> list[MatrixSpec]:
        channel_weights = hidden_size * self.state_shape(ranks=1).num_channels
        value_weights = hidden_size * self.num_attention_heads * self.value_head_dim
        strength_weights = hidden_size * 2 * self.num_attention_heads
        return [
            MatrixSpec("in_proj_qkvz" if self.is_fused else "in_proj_qkv", channel_weights),
            MatrixSpec("in_proj_qkvz" if self.is_fused else "in_proj_z", value_weights),
            MatrixSpec("in_proj_ba" if self.is_fused else "in_proj_b", strength_weights, may_be_rounded=False),
            MatrixSpec("out_proj", value_weights),
        ]

    def shards_over(self, ranks: int) -> bool:
        return self.num_key_value_heads % ranks == 0

    def caches(self, ranks: int) -> list[CacheSpec]:
        return []

    def state_shape(self, ranks: int) -> StateShape:
        """Returns what each rank keeps for a request."""
        return StateShape(
            num_key_heads=self.num_key_value_heads // ranks,
            num_value_heads=self.num_attention_heads // ranks,
            key_dim=self.head_dim,
            value_dim=self.value_head_dim,
            kernel_size=self.conv_kernel_size,
        )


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

    def matrices(self, hidden_size: int) -> list[MatrixSpec]:
        heads = self.num_attention_heads
        query_size = heads * self.qk_head_dim
        queries = [MatrixSpec("q_proj", hidden_size * query_size)]
        if self.q_lora_rank:
            queries = [
                MatrixSpec("q_a_proj", hidden_size * self.q_lora_rank, is_replicated=True),
                MatrixSpec("q_b_proj", self.q_lora_rank * query_size),
            ]
        return [
            *queries,
            MatrixSpec("kv_a_proj_with_mqa", hidden_size * self.kv_shape(ranks=1).head_dim, is_replicated=True),
            MatrixSpec("kv_b_proj", self.kv_lora_rank * heads * self.qk_nope_head_dim, is_transposed=True),  # for keys
            MatrixSpec("kv_b_proj", self.kv_lora_rank * heads * self.v_head_dim),  # for values
            MatrixSpec("o_proj", hidden_size * heads * self.v_head_dim),
        ]

    def shards_over(self, ranks: int) -> bool:
        return self.num_attention_heads % ranks == 0

    def kv_shape(self, ranks: int) -> KvShape:
        """Returns the shape of the latent and its rotary part, which every rank caches whole."""
        return KvShape(1, self.kv_lora_rank + self.qk_rope_head_dim, latent_dim=self.kv_lora_rank)


@dataclass(frozen=True)
class MlpSpec:
    """A dense MLP: `down(activation(gate(x)) * up(x))`."""

    intermediate_size: int
    bias: bool = False
    activation: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    is_fused: bool = False  # the gate and the up projection are stored as one `gate_up_proj`
    swiglu_limit: float | None = None  # at which SiLU's gate and up projection are clamped
    projections: tuple[str, ...] = _MLP_PROJECTIONS  # what the checkpoint calls its matrices

    def matrices(self, hidden_size: int) -> list[MatrixSpec]:
        """Returns the matrices, by their names within the MLP's module."""
        names = ("gate_up_proj", "gate_up_proj", "down_proj") if self.is_fused else self.projections
        return [MatrixSpec(name, hidden_size * self.intermediate_size) for name in names]


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    """A mixture of experts, each of which is a gated MLP."""

    num_experts: int
    moe_intermediate_size: int
    router: Router  # without its bias, which is a weight
    is_hashed: bool = False  # a stored table gives each token its experts, and the router only weighs them
    shared_expert_intermediate_size: int = 0  # of the MLP that every token takes as well; 0 for none
    shared_expert_gate: bool = False  # a sigmoid of the input scales that MLP's output
    shared_expert_name: str = "shared_experts"
    activation: Combination = SWIGLU  # of the gate and the up projection
    bias: bool = False  # on the router and on the experts' matrices
    interleaves_gate_up: bool = False  # in a stack of all experts, the rows of the two alternate
    # What the checkpoint calls the router, the bias that its scores may have, and an expert's matrices.
    router_name: str = "gate"
    score_bias_name: str = "gate.e_score_correction_bias"
    projections: tuple[str, ...] = _MLP_PROJECTIONS

    @property
    def has_score_bias(self) -> bool:
        return (self.router.sigmoid or self.router.sqrt_softplus) and not self.is_hashed

    @property
    def shared_expert(self) -> MlpSpec:
        limit = None if self.activation == SWIGLU else self.activation.constant
        return MlpSpec(self.shared_expert_intermediate_size, swiglu_limit=limit, projections=self.projections)

    def matrices(self, hidden_size: int) -> list[MatrixSpec]:
        """Returns the matrices, by their names within the mixture's module."""
        router_weights = hidden_size * self.num_experts
        matrices = [MatrixSpec(self.router_name, router_weights, may_be_rounded=False, is_replicated=True)]
        for projection in self.projections:
            routed = MatrixSpec(
                name=f"experts.0.{projection}",
                num_weights=hidden_size * self.moe_intermediate_size,
                count=self.num_experts,
                active_count=self.router.top_k,
            )
            matrices.append(routed)
            if self.shared_expert_intermediate_size > 0:
                shared_weights = hidden_size * self.shared_expert_intermediate_size
                matrices.append(MatrixSpec(f"{self.shared_expert_name}.{projection}", shared_weights))
        return matrices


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
    """One decoder layer: attention, then an MLP or experts, each added to the residual."""

    attention: AttentionSpec
    mlp: MlpSpec | MoeSpec
    parallel_experts: MoeSpec | None = None  # they run beside a dense MLP, and the two outputs have a norm each
    input_norms: bool = True  # the attention's and the MLP's inputs are normalised
    residual_scale: float = 1.0  # multiplies their outputs
    per_layer_input_size: int = 0  # of an embedding of the token that this layer alone has, and adds last
    output_norms: bool = False  # the attention's and the MLP's outputs are normalised before the residual is added
    layer_scalar: bool = False  # a learned scalar multiplies the layer's output
    hyper_connections: HyperConnectionSpec | None = None  # None for one plain residual stream
    names: LayerNames = field(default_factory=LayerNames)

    def matrices(self, name: str, hidden_size: int) -> list[MatrixSpec]:
        """Returns the matrices of the layer that is stored as `name`. Norms and biases are too small to matter."""
        attention = [matrix.within(self.names.attention) for matrix in self.attention.matrices(hidden_size)]
        mlp = [matrix.within(self.names.mlp) for matrix in self.mlp.matrices(hidden_size)]
        others = self.parallel_experts.matrices(hidden_size) if self.parallel_experts else []
        if self.per_layer_input_size:
            num_weights = hidden_size * self.per_layer_input_size
            others += [MatrixSpec("per_layer_input_gate", num_weights), MatrixSpec("per_layer_projection", num_weights)]
        return [matrix.within(name) for matrix in attention + mlp + others]

    @property
    def kv_source(self) -> int | None:
        """The earlier layer whose KV cache this one reads, if it has none of its own."""
        return self.attention.kv_source if isinstance(self.attention, GqaSpec) else None

    @property
    def is_recurrent(self) -> bool:
        return isinstance(self.attention, DeltaNetSpec)

    @property
    def experts(self) -> MoeSpec | None:
        return self.mlp if isinstance(self.mlp, MoeSpec) else self.parallel_experts

    def with_attention(self, **changes: Any) -> Self:
        """Returns a copy whose attention has these fields changed."""
        return replace(self, attention=replace(self.attention, **changes))
