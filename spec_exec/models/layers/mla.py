"""Multi-head latent attention (MLA) over the paged KV cache."""

from dataclasses import replace

import torch
from torch import Tensor

from spec_exec.checkpoints.layer_spec import MlaSpec
from spec_exec.checkpoints.weights import ALL
from spec_exec.kernels import AttentionLayout, KvCache, Norm
from spec_exec.kernels.quantised import QuantisedMatrix
from spec_exec.models.layers.linear import Linear, SplitLinear
from spec_exec.models.layers.loader import Projection, WeightLoader, heads_projection
from spec_exec.models.layers.matrices import widen
from spec_exec.models.layers.parallel import head_features
from spec_exec.models.layers.rotary import rope_feature_order


class LatentProjections:
    """The weights of MLA in its absorbed form, for prefill and decode alike: all heads attend over one cached latent.

    `kv_b_proj` would expand the latent into keys and values. Its two halves are applied to the queries and to the
    outputs instead. Ranks divide the heads, and each caches the whole latent.

    Queries and keys have a part that RoPE rotates (`pe`) and one that it does not (`nope`). Each part has a `Linear`
    of its own, because a fused pass cannot slice a kernel's result.
    """

    def __init__(self, load: WeightLoader, name: str, spec: MlaSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.spec = spec
        load = replace(load, norm_eps=spec.norm_eps)
        num_heads = spec.num_attention_heads
        heads = load.group.shard(num_heads)
        nope_dim = spec.qk_nope_head_dim
        rope_order = rope_feature_order(spec.rope, spec.qk_rope_head_dim)

        # The queries, which may pass through a latent of their own.
        self.q_a_proj = None
        self.q_a_norm = None
        if spec.q_lora_rank:
            self.q_a_proj = load.linear(f"{name}.q_a_proj", hidden_size, spec.q_lora_rank, bias=spec.bias)
            self.q_a_norm = load.norm(f"{name}.q_a_layernorm", spec.q_lora_rank)

        def query_part(features: Tensor) -> Linear | SplitLinear:
            stored = f"{name}.q_b_proj" if spec.q_lora_rank else f"{name}.q_proj"
            projection = heads_projection(stored, num_heads, spec.qk_head_dim, heads, features)
            return load.column_parallel_linear([projection], spec.q_lora_rank or hidden_size)

        self.q_nope_proj = query_part(torch.arange(nope_dim))
        self.q_pe_proj = query_part(nope_dim + rope_order)

        # The latent and the key's rotary part, which are what is cached.
        def key_part(features: Tensor) -> Linear | SplitLinear:
            out_features = spec.kv_lora_rank + spec.qk_rope_head_dim
            projection = Projection(f"{name}.kv_a_proj_with_mqa", out_features, ALL, features)
            return load.column_parallel_linear([projection], hidden_size, bias=spec.bias)

        self.kv_latent_proj = key_part(torch.arange(spec.kv_lora_rank))
        self.k_pe_proj = key_part(spec.kv_lora_rank + rope_order)
        self.kv_a_norm = load.norm(f"{name}.kv_a_layernorm", spec.kv_lora_rank)

        # In `kv_b_proj`, each head has the rows that make its key, and then those that make its value.
        kv_b_name = f"{name}.kv_b_proj"
        kv_b_width = nope_dim + spec.v_head_dim
        kv_b = load.weights.read_matrix(
            f"{kv_b_name}.weight", num_heads * kv_b_width, spec.kv_lora_rank, rows=head_features(heads, kv_b_width)
        )
        by_head = [kv_b[first : first + kv_b_width] for first in range(0, len(kv_b), kv_b_width)]
        self.expand_value = load.grouped_linear(kv_b_name, len(by_head), lambda head: by_head[head][nope_dim:])

        # The key's half is multiplied transposed. Stored scales would then lie along its outputs, so it is widened.
        key_load = load.unquantised if isinstance(kv_b, QuantisedMatrix) else load
        self.absorb_key = key_load.grouped_linear(
            kv_b_name, len(by_head), lambda head: widen(by_head[head][:nope_dim]).T
        )

        self.o_proj = load.row_parallel_linear(
            f"{name}.o_proj",
            in_features=num_heads * spec.v_head_dim,
            out_features=hidden_size,
            shard=head_features(heads, spec.v_head_dim),
            bias=spec.bias,
        )


class LatentAttention(LatentProjections):
    """MLA over every position that a row can see."""

    def __call__(
        self,
        x: Tensor,
        rotary: Tensor,
        cache: KvCache,
        layout: AttentionLayout,
        *,
        norm: Norm | None,
        residual: Tensor | None,
    ) -> Tensor:
        """Returns `residual + attention(norm(x))`, and caches the rows' latents."""
        query = self._project_query(x, norm)
        key = self._project_key(x, norm)
        queries = self.kernels.cache_latent(query, key, norm=self.kv_a_norm, rotary=rotary, cache=cache, layout=layout)
        attended = self.kernels.attention(queries, cache, layout, self.spec.scale, self.spec.window)
        return self.o_proj(self.expand_value(attended), residual=residual)

    def fill_cache(
        self, x: Tensor, norm: Norm | None, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        """Caches the rows without attending, like a `QkvProjection` without queries.

        The kernel needs one query, for which the key stands in. The result is of no use.
        """
        key = self._project_key(x, norm)
        return self.kernels.cache_latent(key, key, norm=self.kv_a_norm, rotary=rotary, cache=cache, layout=layout)

    def _project_query(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        """Returns each head's query in the latent's space, and its rotary part."""
        if self.q_a_proj is not None:
            x = self.q_a_proj(x, norm=norm)
            norm = self.q_a_norm
        return self.absorb_key(self.q_nope_proj(x, norm=norm)), self.q_pe_proj(x, norm=norm)

    def _project_key(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        """Returns the latent before its norm, and the key's rotary part."""
        return self.kv_latent_proj(x, norm=norm), self.k_pe_proj(x, norm=norm)
