"""The kernel interface on Triton, with torch for dense matmuls, look-ups and plain copies."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_exec.kernels import dequantising
from spec_exec.kernels.interface import AttentionLayout, Filters, KvCache, KvShape, Latent, Norm, Router
from spec_exec.kernels.packed import GroupedWeight, LinearWeight
from spec_exec.kernels.reference import ReferenceKernels
from spec_exec.kernels.triton import acceptance, attention, draws, experts, pointwise, rope
from spec_exec.kernels.triton.filters import filter_logits
from spec_exec.kernels.triton.launch import kernel

Derived = TypeVar("Derived")


class TritonKernels(ReferenceKernels):
    """The GPU back end. Attention is split so as to keep `num_processors` streaming multiprocessors busy.

    It shares the reference's layouts of weights and caches, and these operations are still the reference's torch code:
    `embed`, `concat`, `rotary` and `copy_kv`. So is the matmul in `linear`, which is `torch.mm`; the norm before it
    and the bias, SwiGLU and residual after it are Triton. Quantised matrices, experts included, are dequantised in
    torch as they are used. Every other kernel is Triton.
    """

    name = "triton"

    def __init__(self, dtype: torch.dtype, device: torch.device, num_processors: int) -> None:
        super().__init__(dtype, num_threads=1, device=device)
        self._num_processors = num_processors
        self._first_rows = _LatestResult(_first_rows)
        self._grouping = _LatestResult(experts.Grouping.of)

    @staticmethod
    def is_interpreted() -> bool:
        """Returns whether TRITON_INTERPRET=1 was set when the kernels were defined."""
        return not isinstance(_read_clock, triton.JITFunction)

    def clock(self) -> Tensor:
        if self.is_interpreted():
            return super().clock()
        now = torch.empty((), dtype=torch.int64, device=self.device)
        _read_clock[(1,)](now, num_warps=1)
        return now

    def kv_bytes_per_token(self, shape: KvShape) -> int:
        if shape.latent_dim:  # MLA's values are a view of its keys
            return shape.head_dim * self.dtype.itemsize
        return super().kv_bytes_per_token(shape)

    def allocate_kv(self, shape: KvShape, num_pages: int, page_size: int) -> KvCache:
        if not shape.latent_dim:
            return super().allocate_kv(shape, num_pages, page_size)
        keys = self.zeros((num_pages * page_size + 1, 1, shape.head_dim), self.dtype)
        values = keys[..., : shape.latent_dim]
        return KvCache(keys, values, shape, num_pages, page_size)

    def linear(
        self, x: Tensor, weight: LinearWeight, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x = x.to(self.dtype) if norm is None else pointwise.rms_norm(x.contiguous(), norm, self.dtype)
        y = dequantising.matmul(x, weight, _torch_matmul)
        if weight.bias is None and residual is None and not weight.gated:
            return y
        if residual is None:
            return pointwise.matmul_epilogue(y, weight, None, self._result_dtype(weight))
        return pointwise.matmul_epilogue(y, weight, residual.contiguous(), torch.float32)

    def grouped_linear(self, x: Tensor, weight: GroupedWeight, choices: Tensor | None = None) -> Tensor:
        if weight.quantisation is not None:
            return super().grouped_linear(x.contiguous(), weight, choices)
        grouping = None if choices is None else self._grouping(choices, len(weight.data))
        return experts.grouped_linear(x.contiguous(), weight, grouping, self._result_dtype(weight))

    def _result_dtype(self, weight: LinearWeight | GroupedWeight) -> torch.dtype:
        """Returns the model's dtype for a SwiGLU, which only the next matmul reads, and float32 otherwise."""
        return self.dtype if weight.gated else torch.float32

    def route(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        return experts.route(logits.contiguous(), router)

    def mix(self, parts: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        if residual is not None:
            residual = residual.contiguous()
        return experts.mix(parts.contiguous(), weights.contiguous(), residual)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return pointwise.rms_norm(x.contiguous(), norm, torch.float32)

    def rope_and_cache(
        self, qkv: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        write_slots = layout.write_slots.contiguous()
        return rope.rope_and_cache(qkv.contiguous(), rotary.contiguous(), cache, write_slots, qk_norms)

    def cache_latent(
        self, queries: Latent, key: Latent, norm: Norm, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        queries = (queries[0].contiguous(), queries[1].contiguous())
        key = (key[0].contiguous(), key[1].contiguous())
        return rope.cache_latent(queries, key, norm, rotary.contiguous(), cache, layout.write_slots.contiguous())

    def attention(
        self, queries: Tensor, cache: KvCache, layout: AttentionLayout, scale: float, window: int | None
    ) -> Tensor:
        queries = queries.to(self.dtype).contiguous()
        first_rows = self._first_rows(layout.sequence, len(layout.page_table))
        return attention.attention(
            queries, cache, layout, starts=first_rows, scale=scale, window=window, num_processors=self._num_processors
        )

    def filter_logits(self, logits: Tensor, filters: Filters) -> Tensor:
        return filter_logits(logits.contiguous(), filters)

    def gumbel_argmax(self, scores: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        return draws.gumbel_argmax(*_contiguous(scores, seeds, offsets))

    def top_share(self, logits: Tensor, scales: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        return draws.top_share(*_contiguous(logits, scales, seeds, offsets))

    def gumbel_at(self, seeds: Tensor, offsets: Tensor, tokens: Tensor) -> Tensor:
        return draws.gumbel_at(*_contiguous(seeds, offsets, tokens))

    def uniform(self, seeds: Tensor, offsets: Tensor) -> Tensor:
        return draws.uniform(*_contiguous(seeds, offsets))

    def count_matches(self, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> Tensor:
        return acceptance.count_matches(*_contiguous(drafts, tokens, num_drafts))

    def walk_tree(self, parents: Tensor, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> tuple[Tensor, Tensor]:
        return acceptance.walk_tree(*_contiguous(parents, drafts, tokens, num_drafts))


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


def _torch_matmul(x: Tensor, matrix: Tensor) -> Tensor:
    """Returns `x @ matrix.T` in float32, as it was summed: logits that were rounded to 16 bits would often tie."""
    if x.dtype is torch.float32 or x.is_cpu:  # torch widens the result only on a GPU
        return x.float() @ matrix.float().T
    return torch.mm(x, matrix.T, out_dtype=torch.float32)


def _contiguous(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


@kernel
def _read_clock(now: tl.tensor) -> None:
    tl.store(now, tl.extra.cuda.globaltimer())
