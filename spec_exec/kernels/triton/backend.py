"""The kernel interface on Triton, with cuBLAS for the 16-bit matmuls at which it is faster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Generic, TypeVar

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from spec_exec.kernels import dequantising
from spec_exec.kernels.combinations import Combination
from spec_exec.kernels.interface import AttentionLayout, Filters, KvCache, KvShape, Latent, Norm, Router
from spec_exec.kernels.options import OptionTables, RowHistories, TokenScores
from spec_exec.kernels.packed import GroupedWeight, LinearWeight
from spec_exec.kernels.reference import ReferenceKernels
from spec_exec.kernels.triton import (
    acceptance,
    attention,
    combine,
    draws,
    experts,
    look_ups,
    options,
    pointwise,
    rope,
)
from spec_exec.kernels.triton.delta_net import TritonDeltaNetKernels
from spec_exec.kernels.triton.filters import filter_logits
from spec_exec.kernels.triton.indexing import TritonIndexKernels
from spec_exec.kernels.triton.launch import IS_INTERPRETED, contiguous, follow_last_kernel, launched
from spec_exec.kernels.triton.matmul import MAX_SHARED_TILES, matmul
from spec_exec.kernels.triton.matmul_choice import MatmulChoice
from spec_exec.kernels.triton.sparse import TritonSparseKernels
from spec_exec.kernels.triton.streams import TritonStreamKernels

Derived = TypeVar("Derived")


class TritonKernels(ReferenceKernels):
    """The GPU back end. Attention is split so as to keep `num_processors` streaming multiprocessors busy.

    It shares the reference's layouts of weights and caches, and its torch code for `concat` and `copy_kv`. To be
    row-invariant, it leaves no matmul to cuBLAS, and splits attention in the same way for every batch.
    """

    name = "triton"
    multiplies_quantised = True

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        num_processors: int,
        *,
        has_fp8_cache: bool = False,
        is_row_invariant: bool = False,
    ) -> None:
        super().__init__(dtype, num_threads=1, device=device, has_fp8_cache=has_fp8_cache)
        self.is_row_invariant = is_row_invariant
        self.indexing = TritonIndexKernels()
        self.sparse = TritonSparseKernels(0 if is_row_invariant else num_processors)
        self.streams = TritonStreamKernels()
        self.matmul_choice = MatmulChoice()
        self._num_processors = num_processors
        self._arrivals = self.zeros((MAX_SHARED_TILES,), torch.int32)
        self._first_rows = _LatestResult(_first_rows)
        self._grouping = _LatestResult(experts.Grouping.of)
        self.delta_net = TritonDeltaNetKernels(self._first_rows)

    @staticmethod
    def is_interpreted() -> bool:
        """Returns whether TRITON_INTERPRET=1 was set when the kernels were defined."""
        return IS_INTERPRETED

    def clock(self) -> Tensor:
        if self.is_interpreted():
            return super().clock()
        now = torch.empty((), dtype=torch.int64, device=self.device)
        _read_clock[(1,)](now, num_warps=1)
        return now

    @contextmanager
    def tuning(self) -> Iterator[None]:
        self.matmul_choice.may_time = self.device.type == "cuda"
        try:
            yield
        finally:
            self.matmul_choice.may_time = False

    def kv_bytes_per_token(self, shape: KvShape) -> int:
        if shape.latent_dim:  # MLA's values are a view of its keys
            return shape.head_dim * self.kv_dtype.itemsize
        return super().kv_bytes_per_token(shape)

    def allocate_kv(self, shape: KvShape, num_pages: int, page_size: int) -> KvCache:
        if shape.ratio or not shape.latent_dim:
            return super().allocate_kv(shape, num_pages, page_size)
        keys = self.zeros((num_pages * page_size + 1, 1, shape.head_dim), self.kv_dtype)
        values = keys[..., : shape.latent_dim]
        return KvCache(keys, values, shape, num_pages, page_size)

    def embed(self, tokens: Tensor, table: LinearWeight) -> Tensor:
        if table.quantisation is not None and table.quantisation.input_order is not None:
            return super().embed(tokens, table)
        return look_ups.embed(tokens.contiguous(), table)

    def linear(
        self, x: Tensor, weight: LinearWeight, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x = x.to(self.dtype) if norm is None else pointwise.rms_norm(x.contiguous(), norm, self.dtype)
        x = dequantising.in_column_order(x, weight).contiguous()
        dtype = self._result_dtype(weight)
        if residual is not None:
            residual = residual.contiguous()
            dtype = torch.float32

        ours = partial(matmul, x, weight, residual, dtype, self._arrivals)
        if self.is_row_invariant or weight.quantisation is not None:
            return ours()
        cublas = partial(_cublas_matmul, x, weight, residual, dtype)
        choice = self.matmul_choice
        if choice.prefers_ours(weight, len(x), has_residual=residual is not None, ours=ours, cublas=cublas):
            return ours()
        return cublas()

    def grouped_linear(
        self, x: Tensor, weight: GroupedWeight, choices: Tensor | None = None, may_skip: bool = False
    ) -> Tensor:
        x = _in_column_orders(x.to(self.dtype), weight, choices).contiguous()
        grouping = None if choices is None else self._grouping(choices, len(weight.data))
        return experts.grouped_linear(x, weight, grouping, self._result_dtype(weight), may_skip=may_skip)

    def _result_dtype(self, weight: LinearWeight | GroupedWeight) -> torch.dtype:
        """Returns the model's dtype for a SwiGLU, which only the next matmul reads, and float32 otherwise."""
        return self.dtype if weight.gated else torch.float32

    def route(self, logits: Tensor, router: Router, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return experts.route(logits.contiguous(), router, None if given is None else given.contiguous())

    def mix(self, parts: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        if residual is not None:
            residual = residual.contiguous()
        return experts.mix(parts.contiguous(), weights.contiguous(), residual)

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        if residual is not None:
            residual = residual.contiguous()
        return pointwise.rms_norm(x.contiguous(), norm, torch.float32, residual)

    def combine(self, combination: Combination, a: Tensor, b: Tensor | None = None) -> Tensor:
        return combine.combine(combination, a.contiguous(), None if b is None else b.contiguous())

    def take_rows(self, table: Tensor, choices: Tensor) -> Tensor:
        return combine.take_rows(*contiguous(table, choices))

    def rotary(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        return look_ups.rotary(positions.contiguous(), inv_freq.contiguous(), scale)

    def rotate(self, x: Tensor, rotary: Tensor, head_dim: int, last_pairs: bool = False) -> Tensor:
        return rope.rotate(x.contiguous(), rotary.contiguous(), head_dim, last_pairs)

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KvCache,
        layout: AttentionLayout,
        qk_norms: tuple[Norm, Norm] | None,
        normalises_values: bool = False,
    ) -> Tensor:
        qkv, rotary, write_slots = contiguous(qkv, rotary, layout.write_slots)
        return rope.rope_and_cache(qkv, rotary, cache, write_slots, qk_norms, normalises_values, self.dtype)

    def cache_latent(
        self, queries: Latent, key: Latent, norm: Norm, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        queries = (queries[0].contiguous(), queries[1].contiguous())
        key = (key[0].contiguous(), key[1].contiguous())
        write_slots = layout.write_slots.contiguous()
        return rope.cache_latent(queries, key, norm, rotary.contiguous(), cache, write_slots, self.dtype)

    def attention(
        self,
        queries: Tensor,
        cache: KvCache,
        layout: AttentionLayout,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        queries = queries.to(self.dtype).contiguous()
        first_rows = self._first_rows(layout.sequence, len(layout.page_table))
        return attention.attention(
            queries,
            cache,
            layout,
            starts=first_rows,
            scale=scale,
            window=window,
            sinks=sinks,
            num_processors=self._num_processors,
            is_row_invariant=self.is_row_invariant,
        )

    def edit_logits(self, logits: Tensor, tables: OptionTables, rows: RowHistories) -> Tensor:
        if not logits.is_contiguous():
            raise ValueError("logits must be contiguous to be edited in place")
        return options.edit_logits(logits, tables, rows)

    def score_tokens(self, logits: Tensor, rows: Tensor, tokens: Tensor, counts: Tensor, width: int) -> TokenScores:
        return options.score_tokens(*contiguous(logits, rows, tokens, counts), width=width)

    def filter_logits(self, logits: Tensor, filters: Filters) -> Tensor:
        return filter_logits(logits.contiguous(), filters)

    def gumbel_argmax(self, scores: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        return draws.gumbel_argmax(*contiguous(scores, seeds, offsets))

    def top_share(self, logits: Tensor, scales: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        return draws.top_share(*contiguous(logits, scales, seeds, offsets))

    def gumbel_at(self, seeds: Tensor, offsets: Tensor, tokens: Tensor) -> Tensor:
        return draws.gumbel_at(*contiguous(seeds, offsets, tokens))

    def uniform(self, seeds: Tensor, offsets: Tensor) -> Tensor:
        return draws.uniform(*contiguous(seeds, offsets))

    def count_matches(self, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> Tensor:
        return acceptance.count_matches(*contiguous(drafts, tokens, num_drafts))

    def walk_tree(self, parents: Tensor, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> tuple[Tensor, Tensor]:
        return acceptance.walk_tree(*contiguous(parents, drafts, tokens, num_drafts))


class _LatestResult(Generic[Derived]):
    """A cache of one entry, for what is derived from a tensor of indices.

    A pass hands the same tensor to one kernel after another, so it is recognised by identity.
    """

    def __init__(self, derive: Callable[[Tensor, int], Derived]) -> None:
        self._derive = derive
        self._known: tuple[Tensor, int, Derived] | None = None

    def __call__(self, indices: Tensor, count: int) -> Derived:
        if self._known is not None:
            known_indices, known_count, derived = self._known
            if known_indices is indices and known_count == count:
                return derived
        derived = self._derive(indices, count)
        self._known = (indices, count, derived)
        return derived


def _first_rows(sequence: Tensor, count: int) -> Tensor:
    """Returns the first row of each of `count` sequences, and then the end of the last one's rows."""
    return torch.searchsorted(sequence, torch.arange(count + 1, device=sequence.device))


def _in_column_orders(x: Tensor, weight: GroupedWeight, choices: Tensor | None) -> Tensor:
    """Returns a grouped GEMM's inputs, each in the order of the columns of the matrix that it goes to."""
    if weight.quantisation is None or weight.quantisation.input_order is None:
        return x
    orders = weight.quantisation.input_order  # [matrices, columns]
    # Each row's part gets the order of its matrix: [rows, parts, columns].
    orders = orders.expand(len(x), -1, -1) if choices is None else orders[choices % len(orders)]
    inputs = F.pad(x.reshape(len(x), -1, weight.in_features), (0, 1))  # `NO_INPUT` picks the added zero
    return inputs.expand(-1, orders.shape[1], -1).gather(2, orders % inputs.shape[2]).flatten(1)


def _cublas_matmul(x: Tensor, weight: LinearWeight, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns what `matmul` does. The product stays in float32: logits that were rounded to 16 bits would often tie."""
    if x.dtype is torch.float32 or x.is_cpu:  # torch widens the result only on a GPU
        y = x.float() @ weight.data.float().T
    else:
        y = torch.mm(x, weight.data.T, out_dtype=torch.float32)
    if weight.bias is None and residual is None and not weight.gated:
        return y
    return pointwise.matmul_epilogue(y, weight, residual, dtype)


@launched
def _read_clock(now: tl.tensor) -> None:
    follow_last_kernel()
    tl.store(now, tl.extra.cuda.globaltimer())
