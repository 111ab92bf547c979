"""The attention of DeepSeek-V4 and of its drafters, over cached vectors that are both key and value for all heads.

A row reads a window of recent positions. Most layers add compressed entries, each of which pools a group of earlier
positions: all of them, or those that an indexer chooses. Ranks divide the heads, and each caches everything.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from spec_exec.checkpoints.layer_spec import RopeSpec
from spec_exec.checkpoints.sparse_spec import CompressorSpec, SharedKvSpec
from spec_exec.checkpoints.weights import ALL
from spec_exec.distributed.group import Group
from spec_exec.kernels import Cache, Norm
from spec_exec.kernels.sparse import Reading, Source
from spec_exec.models.layers.layer_pass import LayerPass
from spec_exec.models.layers.loader import Projection, WeightLoader, heads_projection
from spec_exec.models.layers.parallel import head_features


class SharedKvAttention:
    """The attention, from a layer's normalised input to its output projection."""

    def __init__(self, load: WeightLoader, name: str, spec: SharedKvSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.spec = spec
        num_heads = spec.num_attention_heads
        heads = load.group.shard(num_heads)

        self.q_a_proj = load.linear(f"{name}.wq_a", hidden_size, spec.q_lora_rank)
        self.q_a_norm = load.norm(f"{name}.q_norm", spec.q_lora_rank)
        queries = heads_projection(f"{name}.wq_b", num_heads, spec.head_dim, heads)
        self.q_b_proj = load.column_parallel_linear([queries], spec.q_lora_rank)
        self.q_b_norm = Norm(torch.ones(spec.head_dim, device=load.kernels.device), load.norm_eps)
        self.kv_proj = load.linear(f"{name}.wkv", hidden_size, spec.head_dim)
        self.kv_norm = load.norm(f"{name}.kv_norm", spec.head_dim)
        self.sinks = load.tensor(f"{name}.attn_sink", num_heads)[heads].clone()  # each a score that carries no value

        self.compressor = None
        if spec.compressor is not None:
            self.compressor = _Compressor(
                load, f"{name}.compressor", spec.compressor, spec.rope, hidden_size, spec.head_dim
            )
        self.indexer = None if spec.indexer is None else _Indexer(load, f"{name}.indexer", spec, hidden_size)

        groups, group_inputs = _output_shard(spec, load.group)
        rank = spec.o_lora_rank
        o_a = load.weights.read_matrix(
            f"{name}.wo_a.weight",
            spec.o_groups * rank,
            num_heads * spec.head_dim // spec.o_groups,
            rows=head_features(groups, rank),
            columns=group_inputs,
        )
        by_group = [o_a[first : first + rank] for first in range(0, len(o_a), rank)]
        self.o_a_proj = load.grouped_linear(f"{name}.wo_a", len(by_group), lambda group: by_group[group])
        self.o_b_proj = load.row_parallel_linear(
            f"{name}.wo_b", spec.o_groups * rank, hidden_size, shard=head_features(groups, rank)
        )

    def __call__(self, x: Tensor, caches: Sequence[Cache], shared: LayerPass) -> Tensor:
        """Returns `attention(x)`, without a residual, and fills the caches that `SharedKvSpec.caches` lists."""
        kernels = self.kernels
        spec = self.spec
        assert spec.window is not None
        window_cache = caches[0]
        compressor_caches = caches[1:3]  # its inputs and its entries, if the layer has one
        indexer_caches = caches[3:]  # the same two, for the indexer's own compressor

        query_latent = kernels.rms_norm(self.q_a_proj(x), self.q_a_norm)
        recent = self.fill_window(x, window_cache, shared)
        distant = None if self.compressor is None else self.compressor(x, compressor_caches, shared)
        selection = None if self.indexer is None else self.indexer(x, query_latent, indexer_caches, shared)

        queries = kernels.rms_norm(self.q_b_proj(query_latent), self.q_b_norm)
        queries = kernels.rotate(queries, shared.rotary(spec.rope), spec.head_dim, last_pairs=True)
        reading = Reading(recent, spec.window, distant, selection)
        attended = kernels.sparse.attend(queries, None, reading, spec.scale, self.sinks)

        # The values are rotated, since they are also the keys. Rotating back leaves only relative positions.
        attended = kernels.rotate(attended, shared.rotary(spec.rope.inverse), spec.head_dim, last_pairs=True)
        return self.o_b_proj(self.o_a_proj(attended))

    def fill_window(self, x: Tensor, cache: Cache, shared: LayerPass) -> Source:
        """Caches each row's own vector, and returns where."""
        kv = self.kernels.rms_norm(self.kv_proj(x), self.kv_norm)
        rotated = self.kernels.rotate(kv, shared.rotary(self.spec.rope), self.spec.head_dim, last_pairs=True)
        recent = shared.source(cache)
        self.kernels.sparse.cache_entries(rotated, recent)
        return recent


class _Compressor:
    """The maker of compressed entries.

    Its inputs are paged as keys are, and it keeps no running sum. So a rejected draft leaves nothing to undo.
    """

    def __init__(
        self, load: WeightLoader, name: str, spec: CompressorSpec, rope: RopeSpec, hidden_size: int, dim: int
    ) -> None:
        self.kernels = load.kernels
        self._rope = rope
        self._dim = dim
        self._ratio = spec.ratio
        width = spec.num_groups * dim
        candidates_and_scores = [Projection(f"{name}.{part}", width, ALL) for part in ("wkv", "wgate")]
        self.in_proj = load.column_parallel_linear(candidates_and_scores, hidden_size)
        self.position_bias = load.tensor(f"{name}.ape", spec.ratio, width)
        self.norm = load.norm(f"{name}.norm", dim)

    def __call__(self, x: Tensor, caches: Sequence[Cache], shared: LayerPass) -> Source:
        """Caches the entry of each group that a row completes, and returns the cache of all entries."""
        kernels = self.kernels
        inputs, entries = map(shared.source, caches)
        kernels.sparse.cache_entries(self.in_proj(x), inputs)
        pooled = kernels.rms_norm(kernels.sparse.compress(inputs, self.position_bias, self._dim), self.norm)
        at_group_start = shared.rotary(self._rope, earlier=self._ratio - 1)
        kernels.sparse.cache_entries(kernels.rotate(pooled, at_group_start, self._dim, last_pairs=True), entries)
        return entries


class _Indexer:
    """The chooser of compressed entries, whose keys come from a compressor of its own. Every rank runs all of it.

    It leaves out the model's constant factors on the scores, since those change no choice.
    """

    def __init__(self, load: WeightLoader, name: str, attention: SharedKvSpec, hidden_size: int) -> None:
        assert attention.indexer is not None
        assert attention.compressor is not None
        spec = attention.indexer
        self.kernels = load.kernels
        self.spec = spec
        self.compressor = _Compressor(
            load, f"{name}.compressor", attention.compressor, spec.rope, hidden_size, spec.head_dim
        )
        self.q_proj = load.linear(f"{name}.wq_b", attention.q_lora_rank, spec.num_heads * spec.head_dim)
        self.weights_proj = load.unquantised.linear(f"{name}.weights_proj", hidden_size, spec.num_heads)

    def __call__(self, x: Tensor, query_latent: Tensor, caches: Sequence[Cache], shared: LayerPass) -> Tensor:
        """Returns each row's chosen entries."""
        spec = self.spec
        keys = self.compressor(x, caches, shared)
        rotary = shared.rotary(spec.rope)
        queries = self.kernels.rotate(self.q_proj(query_latent), rotary, spec.head_dim, last_pairs=True)
        return self.kernels.sparse.select(queries, self.weights_proj(x), keys, spec.top_k)


def _output_shard(spec: SharedKvSpec, group: Group) -> tuple[slice, slice]:
    """Returns this rank's groups of the output projection, and which of each group's inputs are its own heads'.

    With fewer groups than ranks, several ranks share one. Both projections are linear, so their parts still add up.
    """
    if group.size <= spec.o_groups:
        return group.shard(spec.o_groups), ALL
    ranks_per_group = group.size // spec.o_groups
    own_group, place = divmod(group.rank, ranks_per_group)
    width = spec.num_attention_heads * spec.head_dim // group.size
    return slice(own_group, own_group + 1), slice(place * width, (place + 1) * width)
