"""The descriptions of the attentions that cache *entries*, which `kernels/sparse.py` explains."""

from dataclasses import dataclass

from spec_exec.checkpoints.layer_spec import AttentionSpec, CacheSpec, MatrixSpec, MlaSpec, RopeSpec
from spec_exec.kernels import KvShape


def entry_shape(width: int, ratio: int = 1, value_dim: int | None = None) -> KvShape:
    """Returns the shape of a cache with one entry for each `ratio` positions. By default, all of it is the value."""
    return KvShape(1, width, latent_dim=value_dim or width, ratio=ratio)


@dataclass(frozen=True, kw_only=True)
class IndexerSpec:
    """An indexer: a small attention of its own, whose scores choose the entries that the real one reads."""

    num_heads: int
    head_dim: int
    top_k: int
    rope: RopeSpec

    def matrices(self, hidden_size: int, q_lora_rank: int) -> list[MatrixSpec]:
        """Returns the matrices that make its queries and weigh its heads. Those for its keys vary with the family."""
        return [
            MatrixSpec("indexer.wq_b", q_lora_rank * self.num_heads * self.head_dim, is_replicated=True),
            MatrixSpec("indexer.weights_proj", hidden_size * self.num_heads, may_be_rounded=False, is_replicated=True),
        ]


@dataclass(frozen=True, kw_only=True)
class SparseMlaSpec(MlaSpec):
    """Multi-head latent attention over the positions that an indexer chooses."""

    indexer: IndexerSpec | None  # None if the layer reads what the last indexer before it chose

    def matrices(self, hidden_size: int) -> list[MatrixSpec]:
        matrices = super().matrices(hidden_size)
        if self.indexer is not None:
            assert self.q_lora_rank is not None
            matrices += self.indexer.matrices(hidden_size, self.q_lora_rank)
            matrices.append(MatrixSpec("indexer.wk", hidden_size * self.indexer.head_dim, is_replicated=True))
        return matrices

    def caches(self, ranks: int) -> list[CacheSpec]:
        caches = [CacheSpec(entry_shape(self.kv_lora_rank + self.qk_rope_head_dim, value_dim=self.kv_lora_rank))]
        if self.indexer is not None:
            caches.append(CacheSpec(entry_shape(self.indexer.head_dim)))
        return caches

    def ropes(self) -> list[RopeSpec]:
        return [self.rope] if self.indexer is None else [self.rope, self.indexer.rope]


@dataclass(frozen=True, kw_only=True)
class CompressorSpec:
    """A compressor, which pools each group of `ratio` positions into one entry."""

    ratio: int
    overlaps: bool  # an entry also pools the group before its own

    @property
    def num_groups(self) -> int:
        return 2 if self.overlaps else 1

    def matrices(self, name: str, hidden_size: int, dim: int) -> list[MatrixSpec]:
        """Returns the matrices of the module `name`, whose entries have `dim` features."""
        num_weights = hidden_size * self.num_groups * dim
        return [MatrixSpec(f"{name}.{part}", num_weights, is_replicated=True) for part in ("wkv", "wgate")]

    def caches(self, dim: int) -> list[CacheSpec]:
        """Returns the cache of each position's candidates and scores, which a window holds, and that of the entries."""
        inputs = CacheSpec(entry_shape(2 * self.num_groups * dim), window=self.num_groups * self.ratio)
        return [inputs, CacheSpec(entry_shape(dim, self.ratio))]


@dataclass(frozen=True, kw_only=True)
class SharedKvSpec(AttentionSpec):
    """Attention with sinks over a window of entries, and perhaps over compressed entries of all that came before.

    The queries and the output are projected at low rank.
    """

    q_lora_rank: int
    o_groups: int  # the heads' outputs are projected down in this many groups
    o_lora_rank: int  # of each group
    compressor: CompressorSpec | None = None
    indexer: IndexerSpec | None = None  # it chooses among the compressed entries; without one, all are read

    def matrices(self, hidden_size: int) -> list[MatrixSpec]:
        query_size = self.num_attention_heads * self.head_dim
        matrices = [
            MatrixSpec("wq_a", hidden_size * self.q_lora_rank, is_replicated=True),
            MatrixSpec("wq_b", self.q_lora_rank * query_size),
            MatrixSpec("wkv", hidden_size * self.head_dim, is_replicated=True),
            MatrixSpec("wo_a", query_size * self.o_lora_rank),
            MatrixSpec("wo_b", self.o_groups * self.o_lora_rank * hidden_size),
        ]
        if self.compressor is not None:
            matrices += self.compressor.matrices("compressor", hidden_size, self.head_dim)
            if self.indexer is not None:
                matrices += self.compressor.matrices("indexer.compressor", hidden_size, self.indexer.head_dim)
                matrices += self.indexer.matrices(hidden_size, self.q_lora_rank)
        return matrices

    def shards_over(self, ranks: int) -> bool:
        """Returns whether every rank can get the same number of heads, in whole groups or within one group."""
        return self.num_attention_heads % ranks == 0 and (self.o_groups % ranks == 0 or ranks % self.o_groups == 0)

    def caches(self, ranks: int) -> list[CacheSpec]:
        caches = [CacheSpec(entry_shape(self.head_dim), self.window)]
        if self.compressor is not None:
            caches += self.compressor.caches(self.head_dim)
            if self.indexer is not None:
                caches += self.compressor.caches(self.indexer.head_dim)
        return caches

    def ropes(self) -> list[RopeSpec]:
        return [self.rope, self.rope.inverse]
