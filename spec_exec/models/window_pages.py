"""The translation from a request's pages to those of the window layers, which may have a smaller pool of their own.

The scheduler lends a page of that pool to each page that a window can still see. `KvCache.page_map` says which.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from spec_exec.kernels import AttentionLayout, Cache, Kernels, KvCache


def is_mapped(cache: Cache) -> bool:
    """Returns whether a cache's pages are those of the window layers' pool."""
    return isinstance(cache, KvCache) and cache.page_map is not None


def translate(kernels: Kernels, layout: AttentionLayout, mapped: KvCache) -> AttentionLayout:
    """Returns the layout to use with the caches in the window layers' pool. It may be part of a fused pass."""
    return replace(
        layout,
        page_table=kernels.torch_call(partial(_window_pages, mapped), layout.page_table, dtype=torch.int64),
        write_slots=kernels.torch_call(partial(_window_slots, mapped), layout.write_slots, dtype=torch.int64),
    )


def copy_kv(kernels: Kernels, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
    """Does what `Kernels.copy_kv` does, for caches of both kinds."""
    mapped = [cache for cache in caches if is_mapped(cache)]
    others = [cache for cache in caches if not is_mapped(cache)]
    if mapped:
        kernels.copy_kv(mapped, _window_slots(mapped[0], sources), _window_slots(mapped[0], destinations))
    if others:
        kernels.copy_kv(others, sources, destinations)


def _window_pages(cache: KvCache, pages: Tensor) -> Tensor:
    assert cache.page_map is not None
    return cache.page_map[pages]


def _window_slots(cache: KvCache, cache_slots: Tensor) -> Tensor:
    """Returns the cache slots in the window layers' pool. A slot of -1 stays so."""
    pages = _window_pages(cache, cache_slots // cache.page_size)
    return (pages * cache.page_size + cache_slots % cache.page_size).where(cache_slots >= 0, -1)
