"""The kernel interface: what a back end computes, and the types that its kernels take.

`reference.py` states each operation in plain torch. A row is one token. Activations are float32 `[rows, features]`, and
indices are int64. Only queries, the result of attention and that of a gated matmul may be narrower, since nothing but
another kernel reads them.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels import options, philox, rounding, walks
from spec_exec.kernels.combinations import Combination
from spec_exec.kernels.delta_net import DeltaNetKernels
from spec_exec.kernels.formats import INT8, UNQUANTISED, WeightFormat
from spec_exec.kernels.indexing import IndexKernels
from spec_exec.kernels.memory import lazy_zeros
from spec_exec.kernels.options import OptionTables, RowHistories, TokenScores
from spec_exec.kernels.packed import GroupedWeight, LinearWeight
from spec_exec.kernels.quantised import Matrix, QuantisedMatrix, are_alike
from spec_exec.kernels.recurrence import Recurrence, StateCache, StateShape
from spec_exec.kernels.sparse import SparseKernels
from spec_exec.kernels.streams import StreamKernels


@dataclass(frozen=True, slots=True)
class Router:
    """The rule by which a row picks its experts.

    Experts are in groups. A group scores the sum of its best two, and only the experts of the best groups compete.
    """

    top_k: int
    num_groups: int
    top_groups: int
    sigmoid: bool  # the scores are sigmoids of the logits; otherwise they are their softmax
    bias: Tensor | None  # added to the scores for the choice, but not for the weights
    normalise: bool  # the chosen weights sum to 1 before they are scaled
    scale: float
    sqrt_softplus: bool = False  # the scores are `sqrt(softplus(logit))`, whatever `sigmoid` says


@dataclass(frozen=True, slots=True)
class Norm:
    """The parameters of an RMS norm."""

    gain: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class KvShape:
    """The shape of what one layer caches per token: a key and a value for each head."""

    num_heads: int
    head_dim: int
    latent_dim: int | None = None  # for MLA, whose value is the first so many features of its key
    ratio: int = 0  # if it is not 0, the cache holds the entries of `sparse.py`: one for so many positions

    def entries_per_page(self, page_size: int) -> int:
        return ceil_div(page_size, self.ratio)

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim


@dataclass(frozen=True, slots=True, eq=False)
class KvCache:
    """One layer's pages, in the layout of the back end that allocated them.

    No value that is written is NaN or infinite. Attention gives a masked key the weight 0, and 0 x NaN would reach rows
    that do not see the key. So a NaN is written to the key's last feature instead: the mask replaces a score, and only
    the rows that see the key become NaN. With MLA, that feature is a rotary one, and so no part of the value.
    """

    keys: Tensor
    values: Tensor
    shape: KvShape
    num_pages: int
    page_size: int
    # A window layer may have fewer pages than the others. This then gives its page for each of theirs, and the model
    # translates layouts through it. Kernels never read it.
    page_map: Tensor | None = None


Cache = KvCache | StateCache
"""What one layer keeps of the text so far."""


@dataclass(frozen=True, slots=True)
class TreeMask:
    """The mask of a draft tree: row r sees the key at index `start[r] + i` only if `ancestors[r, i]`.

    A node counts as its own ancestor.
    """

    start: Tensor  # [rows]
    ancestors: Tensor  # [rows, nodes] bool


@dataclass(frozen=True, slots=True)
class AttentionLayout:
    """Where each row writes its key and value, and which keys it sees. Rows are in order of their sequence.

    `key_end` gives the kind of mask: one past the row's own index is causal, and the end of its block is
    bidirectional. A padding row has `write_slots` -1 and `key_end` 0; it writes nothing and yields zeros.
    """

    page_table: Tensor  # [sequences, pages]
    sequence: Tensor  # [rows] which of the page table's sequences the row belongs to
    positions: Tensor  # [rows] for RoPE and windows; below the cache index for most nodes of a tree
    write_slots: Tensor  # [rows] page * page_size + offset
    key_end: Tensor  # [rows] keys at cache indices below this are visible
    tree: TreeMask | None = None
    recurrence: Recurrence | None = None  # for recurrent layers, which need each sequence's rows to be one causal run


@dataclass(frozen=True, slots=True)
class Filters:
    """Each row's sampling settings. Temperature 0 is greedy; `top_k` 0, `top_p` 1 and `min_p` 0 are off."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor


Latent = tuple[Tensor, Tensor]
"""The two parts of MLA's query or key: `[rows, heads * latent_dim]`, and `[rows, heads * rope_dim]` for RoPE."""

Layers = Callable[..., tuple[Tensor, ...]]
"""A pass through some layers, such as `(x, layout, caches)`. `Kernels.fuse` says what it may take and do."""


class Kernels(ABC):
    """One back end, for one model dtype. Use an instance from one thread at a time."""

    name: str
    device: torch.device
    dtype: torch.dtype  # the model's; the inputs of matmuls may be rounded to it
    has_fp8_cache: bool = False  # whether the KV cache is in FP8, and not in `dtype`
    indexing: IndexKernels = IndexKernels()
    delta_net: DeltaNetKernels = DeltaNetKernels()
    sparse: SparseKernels = SparseKernels()
    streams: StreamKernels = StreamKernels()
    torch_threads: int  # how many threads torch's own operations should use beside this back end
    multiplies_quantised: bool = False  # whether quantised weights save time here, and not only memory
    is_row_invariant: bool = False  # whether a row's results have the same bits in any batch
    are_trees_invariant: bool = False  # whether a tree's node also has the bits that it would have in a chain

    # Fused passes.

    def fuse(self, layers: Layers) -> Layers:
        """Returns a function that computes the same as `layers`, and that the back end may run as one unit.

        Its arguments are positional. Tensors and `AttentionLayout`s, alone or in tuples and lists, are its *inputs*.
        Anything else is a *constant*, and must be hashable. It returns a tuple of tensors, which may be empty.

        A back end may call `layers` just once for each set of constants and input shapes, and replay the kernels. So
        whatever changes from call to call must be an argument. The pass may ask its inputs and the kernels' results
        for their shapes, and hand them to kernels, but any torch work on them goes in `torch_call` or `host_call`.
        The C++ back end raises otherwise.
        """
        return layers

    def host_call(self, function: Callable[[Tensor], None], x: Tensor) -> Tensor:
        """Has `function` edit `x` in place, and returns `x`. It may be part of a fused pass, as an all-reduce is."""
        function(x)
        return x

    def torch_call(
        self,
        function: Callable[..., Tensor],
        *inputs: Tensor,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Tensor:
        """Returns `function(*inputs)`, contiguous and in `dtype`. This is how a fused pass uses torch between kernels.

        The result must have `shape`, which by default is that of the first input. `function` runs anew in every
        pass. It must not change or keep its inputs, and may close over weights but not over the pass's tensors.
        """
        expected = inputs[0].shape if shape is None else tuple(shape)
        result = function(*inputs)
        if result.shape != expected:
            raise ValueError(f"torch_call expected shape {list(expected)}, but the function gave {list(result.shape)}")
        return result.to(dtype).contiguous()

    # State, weights and caches.

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns zeroed storage on the device, for state that lasts across steps."""
        if self.device.type == "cpu":
            return lazy_zeros(shape, dtype)
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def clock(self) -> Tensor:
        """Returns the time in nanoseconds at which the device gets this far. A graph reads it anew at each replay."""
        return torch.full((), time.perf_counter_ns(), device=self.device)

    def tuning(self) -> AbstractContextManager[object]:
        """Returns a context in which kernels may wait for the device, to time the ways in which they could run."""
        return nullcontext()

    @abstractmethod
    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        """Returns the dtype in which an unquantised matrix is held, given its dtype in the checkpoint."""

    def pack(
        self,
        weight: Matrix,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        int8: bool = False,
        weight_format: WeightFormat = UNQUANTISED,
    ) -> LinearWeight:
        """Returns a copy of an `[out, in]` matrix in this back end's layout.

        Floats are rounded to `weight_format`, while a matrix that is quantised already stays as it is. A gated matrix
        is the gate's rows, then the up projection's. `int8=True` is the released spelling of `weight_format=INT8`.
        """
        if int8:
            weight_format = INT8
        packed = self.pack_grouped(1, lambda _: weight, gated=gated, weight_format=weight_format)
        return packed.matrix(0, None if bias is None else self._pack_bias(bias, gated))

    def pack_grouped(
        self,
        count: int,
        read: Callable[[int], Matrix],
        *,
        gated: bool = False,
        weight_format: WeightFormat = UNQUANTISED,
    ) -> GroupedWeight:
        """Packs `count` matrices of one shape and format, as `pack` does. `read(index)` gives them one at a time."""

        def prepare(index: int) -> Matrix:
            matrix = read(index)
            if isinstance(matrix, QuantisedMatrix) or not weight_format.is_quantised:
                return matrix
            return rounding.round_matrix(matrix.to(self.device), weight_format, self.search_scales)

        first = prepare(0)
        grouped = self._allocate_grouped(count, first, gated)
        self._fill(grouped.matrix(0), first)
        for index in range(1, count):
            matrix = prepare(index)
            if not are_alike(first, matrix):
                raise ValueError(f"matrix {index} of a grouped weight differs from the first in its shape or format")
            self._fill(grouped.matrix(index), matrix)
        return grouped

    def search_scales(self, groups: Tensor, bits: int) -> Tensor:
        """Returns the scale for rounding each group of weights to `bits`, as `rounding.search_scales` describes."""
        return rounding.search_scales(groups, bits)

    @abstractmethod
    def _allocate_grouped(self, count: int, like: Matrix, gated: bool) -> GroupedWeight:
        """Returns room for `count` matrices of the shape and format of `like`."""

    @abstractmethod
    def _fill(self, weight: LinearWeight, matrix: Matrix) -> None:
        """Writes `matrix` into the room that was allocated for it."""

    @abstractmethod
    def _pack_bias(self, bias: Tensor, gated: bool) -> Tensor:
        """Returns a copy of a bias in this back end's layout."""

    @property
    def kv_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.has_fp8_cache else self.dtype

    def kv_bytes_per_page(self, shape: KvShape, page_size: int) -> int:
        if shape.ratio:
            return shape.entries_per_page(page_size) * shape.head_dim * self.dtype.itemsize
        return page_size * self.kv_bytes_per_token(shape)

    def kv_bytes_per_token(self, shape: KvShape) -> int:
        return shape.num_heads * (shape.head_dim + shape.value_dim) * self.kv_dtype.itemsize

    @abstractmethod
    def allocate_kv(self, shape: KvShape, num_pages: int, page_size: int) -> KvCache:
        """Returns one layer's cache, filled with zeros."""

    def _allocate_entries(
        self, shape: KvShape, num_pages: int, page_size: int, *, alignment: int = 1, slack: int = 1
    ) -> KvCache:
        """Returns a cache whose keys are `[entries, features]`, with at least `slack` elements after the last page's.

        The features are padded to a multiple of `alignment`. The very last entry takes the writes that are masked.
        """
        width = ceil_div(shape.head_dim, alignment) * alignment
        num_entries = num_pages * shape.entries_per_page(page_size) + ceil_div(slack, width)
        entries = self.zeros((num_entries, width), self.dtype)
        return KvCache(entries, entries, shape, num_pages, page_size)

    def allocate_states(self, shape: StateShape, num_slots: int, max_unsettled: int, num_snapshots: int) -> StateCache:
        """Returns one recurrent layer's cache, in which a pass may end `max_unsettled` positions past the state."""
        by_slot = [self.zeros((num_slots + 1, *each), torch.float32) for each in shape.slot_shapes(max_unsettled)]
        snapshots = [self.zeros((num_snapshots + 1, *each), torch.float32) for each in shape.snapshot_shapes()]
        return StateCache(shape, *by_slot, *snapshots)

    @abstractmethod
    def copy_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        """Copies between cache slots, reading every source first. A destination of -1 copies nothing."""

    # Layers.

    @abstractmethod
    def embed(self, tokens: Tensor, table: LinearWeight) -> Tensor:
        """Returns the tokens' rows of a matrix, as floats. It is packed, so that a tied head can share it."""

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Returns `[rows, features]` tensors side by side, as `torch.cat(parts, dim=1)` does outside a fused pass."""
        width = sum(part.shape[1] for part in parts)
        return self.torch_call(lambda *values: torch.cat(values, dim=1), *parts, shape=(parts[0].shape[0], width))

    @abstractmethod
    def linear(
        self, x: Tensor, weight: LinearWeight, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Returns `residual + norm(x) @ weight.T + bias`. A gated weight yields `residual + silu(gate) * up`."""

    @abstractmethod
    def grouped_linear(
        self, x: Tensor, weight: GroupedWeight, choices: Tensor | None = None, may_skip: bool = False
    ) -> Tensor:
        """Returns a grouped GEMM, `[rows, k * out]`, in which a row's part j comes from matrix `choices[row, j]`.

        Without `choices`, part j comes from matrix j. `x` holds one input for all parts, `[rows, in]`, or one for
        each, `[rows, k * in]`. With `may_skip`, a choice of one past the last matrix yields zeros.
        """

    @abstractmethod
    def route(self, logits: Tensor, router: Router, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns each row's experts in rising order, and their weights. Both are `[rows, top_k]`.

        If the experts are `given`, which must be distinct, only their weights are computed.
        """

    @abstractmethod
    def mix(self, parts: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        """Returns `residual` plus the `[rows, k * width]` parts times their `[rows, k]` weights, added in order."""

    @abstractmethod
    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """Returns `residual` plus each row divided by its root mean square, and multiplied by the gain.

        If the gain is narrower than a row, each head of that width is normalised apart.
        """

    @abstractmethod
    def combine(self, combination: Combination, a: Tensor, b: Tensor | None = None) -> Tensor:
        """Returns a formula of each element of `a`, and of `b` if it has one. `b` is as wide as `a`, or one column."""

    @abstractmethod
    def take_rows(self, table: Tensor, choices: Tensor) -> Tensor:
        """Returns, side by side, the rows of a small float32 table that each of `[rows, k]` choices names."""

    # Attention.

    @abstractmethod
    def rotary(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        """Returns each row's scaled cosines, then its sines. RoPE rotates that many leading features of a head."""

    @abstractmethod
    def rotate(self, x: Tensor, rotary: Tensor, head_dim: int, last_pairs: bool = False) -> Tensor:
        """Returns `x` with RoPE applied to each of its heads. It is for queries and keys that are not cached.

        With `last_pairs`, it rotates adjacent features at the end of a head.
        """

    @abstractmethod
    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KvCache,
        layout: AttentionLayout,
        qk_norms: tuple[Norm, Norm] | None,
        normalises_values: bool = False,
    ) -> Tensor:
        """Normalises and rotates each query and key head, caches keys and values, and returns the queries.

        With `normalises_values`, each value head has the keys' norm too, but without its gain.
        """

    @abstractmethod
    def cache_latent(
        self, queries: Latent, key: Latent, norm: Norm, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        """Does for MLA what `rope_and_cache` does: caches the key, and returns the queries.

        It normalises the key's latent, rotates the RoPE parts, and joins the two parts of each head.
        """

    @abstractmethod
    def attention(
        self,
        queries: Tensor,
        cache: KvCache,
        layout: AttentionLayout,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attends over the cache alone, so a row sees its own key as rounded there. A window counts the row itself.

        `sinks` gives each query head one more score, which takes its share of the softmax and has no value.
        """

    # Requests' options.

    def edit_logits(self, logits: Tensor, tables: OptionTables, rows: RowHistories) -> Tensor:
        """Applies to each row, in place, its slot's penalties, then its biases, and then its bans and its mask.

        Returns the logits as they were, in the rows of slots that want scores. Its other rows are arbitrary, and the
        next call may overwrite it.
        """
        return options.edit_logits(logits, tables, rows)

    def score_tokens(self, logits: Tensor, rows: Tensor, tokens: Tensor, counts: Tensor, width: int) -> TokenScores:
        """Scores each of `tokens` under the row of `logits` that `rows` names.

        `counts` says how many of the `width` columns each needs. A token that needs none may be any number.
        """
        return options.score_tokens(logits, rows, tokens, width)

    # Sampling and acceptance.

    @abstractmethod
    def filter_logits(self, logits: Tensor, filters: Filters) -> Tensor:
        """Returns log-weights with their maximum at 0, and -inf for tokens that min-p, top-k, then top-p exclude.

        Ties at a cut are kept. A greedy row keeps its first maximum; a row without a finite maximum keeps nothing.
        """

    @abstractmethod
    def gumbel_argmax(self, scores: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        """Draws a token from each row's softmax, under the noise of `philox.gumbel`; -1 if no score is finite."""

    @abstractmethod
    def top_share(self, logits: Tensor, scales: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        """Returns each row's largest entry of `softmax(logits + scale * noise)`, with the noise of `gumbel_argmax`.

        With the row's temperature as its scale, it says how clearly a draw was won, and serves as a draft's confidence.
        So an estimate will do. It is 0 if the logits have no finite maximum.
        """

    def gumbel_at(self, seeds: Tensor, offsets: Tensor, tokens: Tensor) -> Tensor:
        """Returns the noise that `gumbel_argmax` adds to the scores of `[rows, count]` tokens."""
        return philox.gumbel_at(seeds, offsets, tokens)

    def uniform(self, seeds: Tensor, offsets: Tensor) -> Tensor:
        """Returns a number between 0 and 1 for each row, which is that of `philox.uniform`."""
        return philox.uniform(seeds, offsets)

    def count_matches(self, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> Tensor:
        """Returns how many of each request's leading `drafts` equal its `tokens`, `[requests, drafts + 1]`."""
        return walks.count_matches(drafts, tokens, num_drafts)

    def walk_tree(self, parents: Tensor, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> tuple[Tensor, Tensor]:
        """Finds the longest path on which each draft is the token that its parent yields.

        `parents` and `tokens` are `[requests, drafts + 1]`. Returns the path's nodes by depth, in that shape too, and
        its number of drafts.
        """
        return walks.walk_tree(parents, drafts, tokens, num_drafts)

    # Released names, which plug-ins may still use.

    @property
    def supports_int8(self) -> bool:
        return self.multiplies_quantised

    def pack_bank(
        self, count: int, read: Callable[[int], Tensor], *, gated: bool = False, int8: bool = False
    ) -> GroupedWeight:
        return self.pack_grouped(count, read, gated=gated, weight_format=INT8 if int8 else UNQUANTISED)

    def bank_linear(self, x: Tensor, bank: GroupedWeight, choices: Tensor | None = None) -> Tensor:
        return self.grouped_linear(x, bank, choices)

    def in_turn(self, function: Callable[[Tensor], None], x: Tensor) -> Tensor:
        return self.host_call(function, x)
