"""What a back end computes. `reference.py` states each operation in plain torch.

Rows are tokens. Activations are float32 `[rows, features]` and indices are int64. Only queries, the result of
attention and that of a gated product may be narrower, since nothing but another kernel reads them.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.kernels import philox, walks
from spec_exec.kernels.formats import INT8, UNQUANTISED, WeightFormat
from spec_exec.kernels.memory import lazy_zeros


@dataclass(frozen=True, slots=True)
class LinearWeight:
    """A matrix in the layout of the back end that packed it."""

    data: Tensor
    scales: Tensor | None
    bias: Tensor | None
    in_features: int
    out_features: int
    gated: bool
    format: WeightFormat = UNQUANTISED


@dataclass(frozen=True, slots=True)
class GroupedWeight:
    """Matrices of one shape, stacked along the first dimension of `data`: one per expert, or per head."""

    data: Tensor
    scales: Tensor | None
    in_features: int
    out_features: int
    gated: bool
    format: WeightFormat = UNQUANTISED


WeightBank = GroupedWeight  # its released name


@dataclass(frozen=True, slots=True)
class Router:
    """How a row picks its experts. A group scores the sum of its best two, and only the best groups compete."""

    top_k: int
    num_groups: int
    top_groups: int
    sigmoid: bool  # else the scores are a softmax
    bias: Tensor | None  # added to the scores for the choice, but not for the weights
    normalise: bool  # the chosen weights sum to 1 before they are scaled
    scale: float


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm."""

    gain: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class KvShape:
    """What one layer caches per token: a key and a value for each head."""

    num_heads: int
    head_dim: int
    latent_dim: int | None = None  # for MLA, whose value is the first so many features of its key

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim


@dataclass(frozen=True, slots=True, eq=False)
class KvCache:
    """One layer's pages, in the layout of the back end that allocated them."""

    keys: Tensor
    values: Tensor
    shape: KvShape
    num_pages: int
    page_size: int


@dataclass(frozen=True, slots=True)
class TreeMask:
    """Row r sees the key at index `start[r] + i` only if `ancestors[r, i]`. A node counts as its own ancestor."""

    start: Tensor  # [rows]
    ancestors: Tensor  # [rows, nodes] bool


@dataclass(frozen=True, slots=True)
class AttentionLayout:
    """Where each row writes its key and value, and which keys it sees. Rows are in order of their sequence.

    `key_end` gives the kind of mask: one past the row's own index is causal, and the end of its block is
    bidirectional. A padding row has `write_slots` -1 and `key_end` 0; it writes nothing and yields zeros.
    """

    page_table: Tensor  # [sequences, pages]
    sequence: Tensor  # [rows] row of the page table
    positions: Tensor  # [rows] for RoPE and windows; below the cache index for most nodes of a tree
    write_slots: Tensor  # [rows] page * page_size + offset
    key_end: Tensor  # [rows] keys at cache indices below this are visible
    tree: TreeMask | None = None


@dataclass(frozen=True, slots=True)
class Filters:
    """Each row's sampling settings. Temperature 0 is greedy; `top_k` 0, `top_p` 1 and `min_p` 0 are off."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor


Latent = tuple[Tensor, Tensor]
"""MLA's two parts: `[rows, heads * latent_dim]`, and the `[rows, heads * rope_dim]` that RoPE turns."""

Layers = Callable[..., tuple[Tensor, ...]]
"""A pass through some layers: `(x, layout, *constants)`, where the constants are hashable."""


class Kernels(ABC):
    """One back end, for one model dtype. Use an instance from one thread at a time."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of the KV cache; the inputs of matrix products may be rounded to it too
    torch_threads: int  # how many threads torch's own operations should use beside this back end
    weight_formats: tuple[WeightFormat, ...]  # those that it can pack

    def fuse(self, layers: Layers) -> Layers:
        """Lets the back end run a pass as one unit. The pass may use its tensors only as arguments of kernels."""
        return layers

    def host_call(self, function: Callable[[Tensor], None], x: Tensor) -> Tensor:
        """Has `function` edit `x` in place, and returns that. It may be part of a fused pass, as collectives are."""
        function(x)
        return x

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Storage for state that lasts across steps."""
        if self.device.type == "cpu":
            return lazy_zeros(shape, dtype)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def clock(self) -> Tensor:
        """Nanoseconds, read when the device gets this far. A captured graph reads it anew at each replay."""
        return torch.full((), time.perf_counter_ns(), device=self.device)

    def kv_bytes_per_token(self, shape: KvShape) -> int:
        return shape.num_heads * (shape.head_dim + shape.value_dim) * self.dtype.itemsize

    @abstractmethod
    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        """The dtype in which an unquantised checkpoint matrix is held."""

    def supports(self, weight_format: WeightFormat) -> bool:
        return weight_format in self.weight_formats

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        int8: bool = False,
        weight_format: WeightFormat = UNQUANTISED,
    ) -> LinearWeight:
        """Returns a copy of an `[out, in]` matrix, in `weight_format` and in this back end's layout.

        A gated matrix is the gate's rows, then the up projection's. `int8=True` is the released spelling of
        `weight_format=INT8`.
        """
        if int8:
            weight_format = INT8
        self._require(weight_format)
        return self._pack(weight, bias, gated, weight_format)

    def pack_grouped(
        self,
        count: int,
        read: Callable[[int], Tensor],
        *,
        gated: bool = False,
        int8: bool = False,
        weight_format: WeightFormat = UNQUANTISED,
    ) -> GroupedWeight:
        """Packs `count` matrices of one shape, as `pack` does. `read(index)` gives them one at a time."""
        if int8:
            weight_format = INT8
        self._require(weight_format)
        return self._pack_grouped(count, read, gated, weight_format)

    def _require(self, weight_format: WeightFormat) -> None:
        if not self.supports(weight_format):
            raise ValueError(f"the {self.name} kernels have no {weight_format.name} weights")

    @abstractmethod
    def _pack(self, weight: Tensor, bias: Tensor | None, gated: bool, weight_format: WeightFormat) -> LinearWeight:
        """Does the work of `pack`, for a format that this back end supports."""

    @abstractmethod
    def _pack_grouped(
        self, count: int, read: Callable[[int], Tensor], gated: bool, weight_format: WeightFormat
    ) -> GroupedWeight:
        """Does the work of `pack_grouped`, for a format that this back end supports."""

    @abstractmethod
    def allocate_kv(self, shape: KvShape, num_pages: int, page_size: int) -> KvCache: ...

    @abstractmethod
    def copy_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        """Copies between write slots, reading every source first. A destination of -1 copies nothing."""

    @abstractmethod
    def embed(self, tokens: Tensor, table: LinearWeight) -> Tensor:
        """Rows of an unquantised matrix, so that a tied head and embedding are held once."""

    @abstractmethod
    def linear(
        self, x: Tensor, weight: LinearWeight, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """`residual + norm(x) @ weight.T + bias`; a gated weight yields `silu(gate) * up`."""

    @abstractmethod
    def grouped_linear(self, x: Tensor, bank: GroupedWeight, choices: Tensor | None = None) -> Tensor:
        """`[rows, k * out]`: part j is a product with matrix `choices[row, j]`, or without choices with matrix j.

        `x` holds one input for all parts, `[rows, in]`, or one for each, `[rows, k * in]`.
        """

    @abstractmethod
    def route(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        """Each row's experts in rising order, and their weights; both `[rows, top_k]`."""

    @abstractmethod
    def mix(self, parts: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        """`residual` plus the `[rows, k * width]` parts times their `[rows, k]` weights, added in order."""

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def rotary(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        """Each row's scaled cosines, then its sines. They turn as many leading features of a head."""

    @abstractmethod
    def rope_and_cache(
        self, qkv: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        """Normalises and rotates each query and key head, caches keys and values, and returns the queries."""

    @abstractmethod
    def cache_latent(
        self, queries: Latent, key: Latent, norm: Norm, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        """MLA's `rope_and_cache`: normalises the key's latent, turns the positional parts, and joins each pair."""

    @abstractmethod
    def attention(
        self, queries: Tensor, cache: KvCache, layout: AttentionLayout, scale: float, window: int | None
    ) -> Tensor:
        """Attends over the cache alone, so a row sees its own key as rounded there. A window counts the row itself."""

    @abstractmethod
    def filter_logits(self, logits: Tensor, filters: Filters) -> Tensor:
        """Log-weights with their maximum at 0, and -inf for tokens that min-p, top-k, then top-p exclude.

        Ties at a cut are kept. A greedy row keeps its first maximum; a row without a finite maximum keeps nothing.
        """

    @abstractmethod
    def gumbel_argmax(self, scores: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        """A draw from each row's softmax, under the noise of `philox.gumbel`; -1 if no score is finite."""

    @abstractmethod
    def top_share(self, logits: Tensor, scales: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        """`[rows]`: the largest entry of `softmax(logits + scale * noise)`, with that same noise; an estimate will do.

        At the row's temperature, it says how clearly a draw was won. It is 0 if the logits have no finite maximum.
        """

    def gumbel_at(self, seeds: Tensor, offsets: Tensor, tokens: Tensor) -> Tensor:
        """That noise itself, for `[rows, count]` tokens."""
        return philox.gumbel_at(seeds, offsets, tokens)

    def uniform(self, seeds: Tensor, offsets: Tensor) -> Tensor:
        """As `philox.uniform`."""
        return philox.uniform(seeds, offsets)

    def count_matches(self, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> Tensor:
        """`[requests]`: how many leading `drafts` equal `tokens`, which is `[requests, drafts + 1]`."""
        return walks.count_matches(drafts, tokens, num_drafts)

    def walk_tree(self, parents: Tensor, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> tuple[Tensor, Tensor]:
        """The longest path on which each draft is the token that its parent yields; `parents` is like `tokens`.

        Returns the path's nodes by depth, in that shape too, and its number of drafts.
        """
        return walks.walk_tree(parents, drafts, tokens, num_drafts)

    # Released names, which plug-ins may still use.

    @property
    def supports_int8(self) -> bool:
        return self.supports(INT8)

    def pack_bank(
        self, count: int, read: Callable[[int], Tensor], *, gated: bool = False, int8: bool = False
    ) -> GroupedWeight:
        return self.pack_grouped(count, read, gated=gated, weight_format=INT8 if int8 else UNQUANTISED)

    def bank_linear(self, x: Tensor, bank: GroupedWeight, choices: Tensor | None = None) -> Tensor:
        return self.grouped_linear(x, bank, choices)

    def in_turn(self, function: Callable[[Tensor], None], x: Tensor) -> Tensor:
        return self.host_call(function, x)
