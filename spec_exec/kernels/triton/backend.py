"""The kernel interface on Triton. Dense products, look-ups and plain copies stay with torch."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from spec_exec.kernels.interface import (
    AttentionLayout,
    Filters,
    GroupedWeight,
    KvCache,
    KvShape,
    Latent,
    LinearWeight,
    Norm,
    Router,
)
from spec_exec.kernels.reference import ReferenceKernels
from spec_exec.kernels.triton import acceptance, attention, draws, experts, pointwise, rope
from spec_exec.kernels.triton.filters import filter_logits
from spec_exec.kernels.triton.launch import kernel

Derived = TypeVar("Derived")


class TritonKernels(ReferenceKernels):
    """Shares the reference's layouts. Attention is cut up to keep `num_processors` (SMs) busy."""

    name = "triton"

    def __init__(self, dtype: torch.dtype, device: torch.device, num_processors: int) -> None:
        super().__init__(dtype, num_threads=1, device=device)
        self._num_processors = num_processors
        self._starts = _Latest(_first_rows)
        self._grouping = _Latest(experts.Grouping.of)

    @staticmethod
    def is_interpreted() -> bool:
        return not isinstance(_read_clock, triton.JITFunction)

    def clock(self) -> Tensor:
        if self.is_interpreted():
            return super().clock()
        now = torch.empty((), dtype=torch.int64, device=self.device)
        _read_clock[(1,)](now, num_warps=1)
        return now

    def kv_bytes_per_token(self, shape: KvShape) -> int:
        return shape.head_dim * self.dtype.itemsize if shape.latent_dim else super().kv_bytes_per_token(shape)

    def allocate_kv(self, shape: KvShape, num_pages: int, page_size: int) -> KvCache:
        if not shape.latent_dim:
            return super().allocate_kv(shape, num_pages, page_size)
        keys = self.zeros((num_pages * page_size + 1, 1, shape.head_dim), self.dtype)
        return KvCache(keys, keys[..., : shape.latent_dim], shape, num_pages, page_size)

    def linear(
        self, x: Tensor, weight: LinearWeight, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        x = x.to(self.dtype) if norm is None else pointwise.rms_norm(x.contiguous(), norm, self.dtype)
        y = _product(x, weight.data)
        if weight.bias is None and residual is None and not weight.gated:
            return y
        if residual is None:
            return pointwise.finish_product(y, weight, None, self.dtype if weight.gated else torch.float32)
        return pointwise.finish_product(y, weight, residual.contiguous(), torch.float32)

    def grouped_linear(self, x: Tensor, weight: GroupedWeight, choices: Tensor | None = None) -> Tensor:
        grouping = None if choices is None else self._grouping(choices, len(weight.data))
        return experts.grouped_linear(x.contiguous(), weight, grouping, self.dtype if weight.gated else torch.float32)

    def route(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        return experts.route(logits.contiguous(), router)

    def mix(self, parts: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        return experts.mix(
            parts.contiguous(), weights.contiguous(), None if residual is None else residual.contiguous()
        )

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return pointwise.rms_norm(x.contiguous(), norm, torch.float32)

    def rope_and_cache(
        self, qkv: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        qkv, rotary, slots = _dense(qkv, rotary, layout.write_slots)
        return rope.rope_and_cache(qkv, rotary, cache, slots, qk_norms)

    def cache_latent(
        self, queries: Latent, key: Latent, norm: Norm, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        a, b, c, d, rotary, slots = _dense(*queries, *key, rotary, layout.write_slots)
        return rope.cache_latent((a, b), (c, d), norm, rotary, cache, slots)

    def attention(
        self, queries: Tensor, cache: KvCache, layout: AttentionLayout, scale: float, window: int | None
    ) -> Tensor:
        queries = queries.to(self.dtype).contiguous()
        starts = self._starts(layout.sequence, len(layout.page_table))
        return attention.attention(queries, cache, layout, starts, scale, window, self._num_processors)

    def filter_logits(self, logits: Tensor, filters: Filters) -> Tensor:
        return filter_logits(logits.contiguous(), filters)

    def gumbel_argmax(self, scores: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        return draws.gumbel_argmax(*_dense(scores, seeds, offsets))

    def top_share(self, logits: Tensor, scales: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        return draws.top_share(*_dense(logits, scales, seeds, offsets))

    def gumbel_at(self, seeds: Tensor, offsets: Tensor, tokens: Tensor) -> Tensor:
        return draws.gumbel_at(*_dense(seeds, offsets, tokens))

    def uniform(self, seeds: Tensor, offsets: Tensor) -> Tensor:
        return draws.uniform(*_dense(seeds, offsets))

    def count_matches(self, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> Tensor:
        return acceptance.count_matches(*_dense(drafts, tokens, num_drafts))

    def walk_tree(self, parents: Tensor, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> tuple[Tensor, Tensor]:
        return acceptance.walk_tree(*_dense(parents, drafts, tokens, num_drafts))


class _Latest(Generic[Derived]):
    """Remembers what was derived from the latest tensor of indices, which a pass hands to one kernel after another."""

    def __init__(self, derive: Callable[[Tensor, int], Derived]) -> None:
        self._derive = derive
        self._known: tuple[Tensor, int, Derived] | None = None

    def __call__(self, indices: Tensor, count: int) -> Derived:
        if self._known is None or self._known[0] is not indices or self._known[1] != count:
            self._known = indices, count, self._derive(indices, count)
        return self._known[2]


def _first_rows(sequence: Tensor, count: int) -> Tensor:
    return torch.searchsorted(sequence, torch.arange(count + 1, device=sequence.device))


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    """In float32, as it was summed: logits that were rounded to 16 bits would often tie."""
    if x.dtype is torch.float32 or x.is_cpu:  # torch widens the result only on a GPU
        return x.float() @ matrix.float().T
    return torch.mm(x, matrix.T, out_dtype=torch.float32)


def _dense(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


@kernel
def _read_clock(now: tl.tensor) -> None:
    tl.store(now, tl.extra.cuda.globaltimer())
