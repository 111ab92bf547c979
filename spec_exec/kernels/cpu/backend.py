"""The kernel interface over the C++ library. Shapes and dtypes are checked here, and indices there."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, float32, int64

from spec_exec.kernels.cpu import library, packing
from spec_exec.kernels.cpu.replay import ReplayedLayers
from spec_exec.kernels.formats import INT8, UNQUANTISED, WeightFormat
from spec_exec.kernels.interface import (
    AttentionLayout,
    Filters,
    GroupedWeight,
    Kernels,
    KvCache,
    KvShape,
    Latent,
    Layers,
    LinearWeight,
    Norm,
    Router,
)
from spec_exec.kernels.memory import Arena, lazy_zeros

_KV_SLACK = 64  # elements that a vector load may read past the last page


class CpuKernels(Kernels):
    torch_threads = 1  # torch's pool would spin on the cores that the kernels need
    weight_formats = (UNQUANTISED, INT8)

    def __init__(self, runtime: library.Runtime, dtype: torch.dtype) -> None:
        self.name = f"cpu ({runtime.isa})"
        self.device = torch.device("cpu")
        self.dtype = dtype
        self._runtime = runtime
        self._allocate = runtime.allocate
        self._arena = Arena()

    def fuse(self, layers: Layers) -> Layers:
        return ReplayedLayers(self._runtime, layers)

    def host_call(self, function: Callable[[Tensor], None], x: Tensor) -> Tensor:
        self._runtime.interrupt(partial(function, x.detach()))  # holding `x` itself would keep its buffer from reuse
        return x

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        return stored if stored.itemsize == 2 else self.dtype  # widening as they are read loses nothing

    def _pack(self, weight: Tensor, bias: Tensor | None, gated: bool, weight_format: WeightFormat) -> LinearWeight:
        return packing.pack(self._arena, weight, bias, self.weight_dtype(weight.dtype), gated, weight_format)

    def _pack_grouped(
        self, count: int, read: Callable[[int], Tensor], gated: bool, weight_format: WeightFormat
    ) -> GroupedWeight:
        first = read(0)
        dtype = self.weight_dtype(first.dtype)
        bank = packing.allocate_bank(self._arena, count, first, dtype, gated, weight_format)
        for index in range(count):
            packing.fill(bank, index, read(index) if index else first)
        return bank

    def allocate_kv(self, shape: KvShape, num_pages: int, page_size: int) -> KvCache:
        def allocate(*page: int) -> Tensor:
            size = (num_pages, shape.num_heads, *page)
            return lazy_zeros((math.prod(size) + _KV_SLACK,), self.dtype)[:-_KV_SLACK].view(size)

        keys = allocate(shape.head_dim, page_size)
        values = allocate(page_size, shape.value_dim)
        return KvCache(keys, values, shape, num_pages, page_size)

    def copy_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        if not (moves := destinations >= 0).any():
            return
        size = caches[0].page_size
        source, destination = ((slots[moves] // size, slots[moves] % size) for slots in (sources, destinations))
        for cache in caches:
            for by_slot in cache.keys.permute(0, 3, 1, 2), cache.values.transpose(1, 2):
                by_slot[destination] = by_slot[source]

    def embed(self, tokens: Tensor, table: LinearWeight) -> Tensor:
        rows = packing.by_output(table.data)[tokens // packing.PANEL, tokens % packing.PANEL]
        return rows.flatten(1)[:, : table.in_features].float().contiguous()

    def linear(
        self, x: Tensor, weight: LinearWeight, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        pointer = self._runtime.pointer
        rows = x.shape[0]
        inputs = weight.in_features
        outputs = weight.out_features
        output = self._allocate((rows, outputs))
        return self._runtime.submit(
            library.LINEAR, output, weight,
            pointer(x, float32, rows, inputs),
            weight.data.data_ptr(),
            0 if weight.scales is None else weight.scales.data_ptr(),
            0 if weight.bias is None else weight.bias.data_ptr(),
            pointer(norm.gain, float32, inputs) if norm else 0,
            pointer(residual, float32, rows, outputs),
            output.data_ptr(),
            rows, inputs, outputs,
            _format_code(weight), weight.gated, self.dtype is torch.bfloat16,
            norm.eps if norm else 0.0,
        )  # fmt: skip

    def grouped_linear(self, x: Tensor, bank: GroupedWeight, choices: Tensor | None = None) -> Tensor:
        pointer = self._runtime.pointer
        rows = x.shape[0]
        count = bank.data.shape[0]
        scales = bank.scales
        parts = count if choices is None else choices.shape[1]
        shared = x.shape[1] == bank.in_features
        output = self._allocate((rows, parts * bank.out_features))
        return self._runtime.submit(
            library.BANK_LINEAR, output, bank,
            pointer(x, float32, rows, bank.in_features * (1 if shared else parts)),
            bank.data.data_ptr(), 0 if scales is None else scales.data_ptr(), 0, 0, 0, output.data_ptr(),
            rows * parts, bank.in_features, bank.out_features,
            _format_code(bank), bank.gated, self.dtype is torch.bfloat16, 0.0,
            pointer(choices, int64, rows, parts),
            parts, shared, count, bank.data.nbytes // count, 0 if scales is None else scales.numel() // count,
        )  # fmt: skip

    def route(self, logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
        pointer = self._runtime.pointer
        (rows, experts) = logits.shape
        choices = self._allocate((rows, router.top_k), dtype=int64)
        weights = self._allocate((rows, router.top_k))
        return choices, self._runtime.submit(
            library.ROUTE, weights, choices,
            pointer(logits, float32, rows, experts), pointer(router.bias, float32, experts),
            choices.data_ptr(), weights.data_ptr(),
            rows, experts, router.top_k, router.num_groups, router.top_groups, router.sigmoid, router.normalise,
            router.scale,
        )  # fmt: skip

    def mix(self, parts: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        pointer = self._runtime.pointer
        (rows, count) = weights.shape
        width = parts.shape[1] // weights.shape[1]
        output = self._allocate((rows, width))
        return self._runtime.submit(
            library.MIX, output, None,
            pointer(parts, float32, rows, count * width),
            pointer(weights, float32, rows, count),
            pointer(residual, float32, rows, width),
            output.data_ptr(),
            rows, count, width,
        )  # fmt: skip

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        pointer = self._runtime.pointer
        (rows, width) = x.shape
        output = self._allocate((rows, width))
        return self._runtime.submit(
            library.RMS_NORM, output, None,
            pointer(x, float32, rows, width), pointer(norm.gain, float32, width), output.data_ptr(),
            rows, width, norm.eps,
        )  # fmt: skip

    def rotary(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        pointer = self._runtime.pointer
        rows = positions.shape[0]
        pairs = inv_freq.shape[0]
        output = self._allocate((rows, 2 * pairs))
        return self._runtime.submit(
            library.ROTARY, output, None,
            pointer(positions, int64, rows), pointer(inv_freq, float32, pairs), output.data_ptr(),
            rows, pairs, scale,
        )  # fmt: skip

    def rope_and_cache(
        self, qkv: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout, qk_norms: tuple[Norm, Norm] | None
    ) -> Tensor:
        pointer = self._runtime.pointer
        (rows, width) = qkv.shape
        dim = cache.shape.head_dim
        query_heads = _query_heads(width - 2 * cache.shape.num_heads * dim, cache)
        queries = self._allocate((rows, query_heads * dim))
        return self._runtime.submit(
            library.ROPE_AND_CACHE, queries, cache,
            pointer(qkv, float32, rows, width),
            pointer(rotary, float32, rows, min(dim, rotary.shape[1])),
            pointer(qk_norms[0].gain, float32, dim) if qk_norms else 0,
            pointer(qk_norms[1].gain, float32, dim) if qk_norms else 0,
            pointer(layout.write_slots, int64, rows),
            queries.data_ptr(),
            rows, query_heads, rotary.shape[1], qk_norms[0].eps if qk_norms else 0.0,
            *_cache_fields(cache),
        )  # fmt: skip

    def cache_latent(
        self, queries: Latent, key: Latent, norm: Norm, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        pointer = self._runtime.pointer
        rows = rotary.shape[0]
        latent = cache.shape.value_dim
        heads = queries[0].shape[1] // latent
        turned = cache.shape.head_dim - latent
        output = self._allocate((rows, heads * cache.shape.head_dim))
        return self._runtime.submit(
            library.CACHE_LATENT, output, cache,
            pointer(queries[0], float32, rows, heads * latent), pointer(queries[1], float32, rows, heads * turned),
            pointer(key[0], float32, rows, latent), pointer(key[1], float32, rows, turned),
            pointer(norm.gain, float32, latent),
            pointer(rotary, float32, rows, turned),
            pointer(layout.write_slots, int64, rows),
            output.data_ptr(),
            rows, heads, norm.eps,
            *_cache_fields(cache),
        )  # fmt: skip

    def attention(
        self, queries: Tensor, cache: KvCache, layout: AttentionLayout, scale: float, window: int | None
    ) -> Tensor:
        pointer = self._runtime.pointer
        (rows, width) = queries.shape
        tree = layout.tree
        sequences, table_width = layout.page_table.shape
        tree_width = tree.ancestors.shape[1] if tree else 0
        query_heads = _query_heads(width, cache)
        output = self._allocate((rows, query_heads * cache.shape.value_dim))
        return self._runtime.submit(
            library.ATTENTION, output, cache,
            pointer(queries, float32, rows, width),
            pointer(layout.page_table, int64, sequences, table_width),
            pointer(layout.sequence, int64, rows),
            pointer(layout.positions, int64, rows),
            pointer(layout.key_end, int64, rows),
            pointer(tree.start, int64, rows) if tree else 0,
            pointer(tree.ancestors, torch.bool, rows, tree_width) if tree else 0,
            output.data_ptr(),
            rows, query_heads, sequences, table_width, tree_width, window or 0, scale,
            *_cache_fields(cache),
        )  # fmt: skip

    def filter_logits(self, logits: Tensor, filters: Filters) -> Tensor:
        pointer = self._runtime.pointer
        (rows, vocab_size) = logits.shape
        scores = self._allocate((rows, vocab_size))
        return self._runtime.submit(
            library.FILTER_LOGITS, scores, None,
            pointer(logits, float32, rows, vocab_size),
            pointer(filters.temperature, float32, rows),
            pointer(filters.top_k, int64, rows),
            pointer(filters.top_p, float32, rows),
            pointer(filters.min_p, float32, rows),
            scores.data_ptr(),
            rows, vocab_size,
        )  # fmt: skip

    def gumbel_argmax(self, scores: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        pointer = self._runtime.pointer
        (rows, vocab_size) = scores.shape
        tokens = torch.empty_like(seeds)
        return self._runtime.submit(
            library.GUMBEL_ARGMAX, tokens, None,
            pointer(scores, float32, rows, vocab_size),
            pointer(seeds, int64, rows),
            pointer(offsets, int64, rows),
            tokens.data_ptr(),
            rows, vocab_size,
        )  # fmt: skip

    def top_share(self, logits: Tensor, scales: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        pointer = self._runtime.pointer
        (rows, vocab_size) = logits.shape
        shares = self._allocate((rows,))
        return self._runtime.submit(
            library.TOP_SHARE, shares, None,
            pointer(logits, float32, rows, vocab_size),
            pointer(scales, float32, rows),
            pointer(seeds, int64, rows),
            pointer(offsets, int64, rows),
            shares.data_ptr(),
            rows, vocab_size,
        )  # fmt: skip

    def read_memory(self, data: Tensor, streams: int, prefetch_distance: int) -> None:
        """Reads a byte tensor on every thread and computes nothing, for measuring memory bandwidth."""
        address = self._runtime.pointer(data, torch.uint8, len(data))
        self._runtime.submit(library.READ_MEMORY, data, None, address, len(data), max(1, streams), prefetch_distance)


def _format_code(weight: LinearWeight | GroupedWeight) -> int:
    return library.FORMATS[weight.format if weight.format.is_quantised else weight.data.dtype]


def _query_heads(width: int, cache: KvCache) -> int:
    if width < 0 or width % (cache.shape.num_heads * cache.shape.head_dim):
        raise ValueError(f"{width} query features do not form whole groups of heads for {cache.shape}")
    return width // cache.shape.head_dim


def _cache_fields(cache: KvCache) -> tuple[int, ...]:
    shape = cache.shape
    element = library.FORMATS[cache.keys.dtype]
    keys = cache.keys.data_ptr()
    values = cache.values.data_ptr()
    return keys, values, cache.num_pages, shape.num_heads, cache.page_size, shape.head_dim, shape.value_dim, element
