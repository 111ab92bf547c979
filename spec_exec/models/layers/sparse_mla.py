"""The sparse attention of DeepSeek-V3.2 and GLM-5: MLA over only the positions that an indexer chooses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spec_exec.checkpoints.sparse_spec import IndexerSpec, SparseMlaSpec
from spec_exec.kernels import Cache, Norm
from spec_exec.kernels.sparse import Reading, Source
from spec_exec.models.layers.layer_pass import LayerPass
from spec_exec.models.layers.loader import WeightLoader, heads_projection
from spec_exec.models.layers.mla import LatentProjections
from spec_exec.models.layers.rotary import rope_feature_order

_KEY_NORM_EPS = 1e-6  # whatever `rms_norm_eps` says


class SparseLatentAttention(LatentProjections):
    """MLA in which a row reads a fixed number of latents, however long its context is."""

    def __init__(self, load: WeightLoader, name: str, spec: SparseMlaSpec, hidden_size: int) -> None:
        super().__init__(load, name, spec, hidden_size)
        self.indexer = None
        if spec.indexer is not None:
            assert spec.q_lora_rank is not None
            self.indexer = _Indexer(load, f"{name}.indexer", spec.indexer, hidden_size, spec.q_lora_rank)
        else:
            load.weights.skip(f"{name}.indexer.")  # a checkpoint may hold one that its config turns off

    def __call__(self, x: Tensor, caches: Sequence[Cache], shared: LayerPass, *, residual: Tensor | None) -> Tensor:
        """Returns `residual + attention(x)`, and caches the rows' latents."""
        kernels = self.kernels
        rope_dim = self.spec.qk_rope_head_dim
        rotary = shared.rotary(self.spec.rope)
        latents = shared.source(caches[0])
        latent = kernels.rms_norm(self.kv_latent_proj(x), self.kv_a_norm)
        rotated_key = kernels.rotate(self.k_pe_proj(x), rotary, rope_dim)
        kernels.sparse.cache_entries(kernels.concat([latent, rotated_key]), latents)

        assert self.q_a_proj is not None
        assert self.q_a_norm is not None
        query_latent = kernels.rms_norm(self.q_a_proj(x), self.q_a_norm)
        if self.indexer is not None:  # a layer without one finds the choice of an earlier layer in the pass
            shared.selection = self.indexer(x, query_latent, shared.source(caches[1]), shared)

        queries = self.absorb_key(self.q_nope_proj(query_latent))
        rotated_queries = kernels.rotate(self.q_pe_proj(query_latent), rotary, rope_dim)
        reading = Reading(distant=latents, selection=shared.selection)
        attended = kernels.sparse.attend(queries, rotated_queries, reading, self.spec.scale, sinks=None)
        return self.o_proj(self.expand_value(attended), residual=residual)


class _Indexer:
    """The chooser of positions, which has a key for each. Every rank runs all of it, so that they need not confer.

    It leaves out the model's constant factors on the scores, since those change no choice.
    """

    def __init__(self, load: WeightLoader, name: str, spec: IndexerSpec, hidden_size: int, q_lora_rank: int) -> None:
        self.kernels = load.kernels
        self.spec = spec
        dim = spec.head_dim
        rope_dim = 2 * len(spec.rope.inv_freq)
        order = torch.cat([rope_feature_order(spec.rope, rope_dim), torch.arange(rope_dim, dim)])

        queries = heads_projection(f"{name}.wq_b", spec.num_heads, dim, slice(0, spec.num_heads), order)
        key = heads_projection(f"{name}.wk", 1, dim, slice(0, 1), order)
        self.q_proj = load.column_parallel_linear([queries], q_lora_rank)
        self.k_proj = load.column_parallel_linear([key], hidden_size)
        self.k_norm = Norm(load.norm(f"{name}.k_norm", dim, order).gain, _KEY_NORM_EPS)
        self.k_bias = load.weights.read_vector(f"{name}.k_norm.bias", dim)[order].to(load.kernels.device)
        self.weights_proj = load.unquantised.linear(f"{name}.weights_proj", hidden_size, spec.num_heads)

    def __call__(self, x: Tensor, query_latent: Tensor, keys: Source, shared: LayerPass) -> Tensor:
        """Returns each row's chosen positions, and caches its key."""
        kernels = self.kernels
        dim = self.spec.head_dim
        rotary = shared.rotary(self.spec.rope)
        key = kernels.sparse.layer_norm(self.k_proj(x), self.k_norm, self.k_bias)
        kernels.sparse.cache_entries(kernels.rotate(key, rotary, dim), keys)
        queries = kernels.rotate(self.q_proj(query_latent), rotary, dim)
        return kernels.sparse.select(queries, self.weights_proj(x), keys, self.spec.top_k)
