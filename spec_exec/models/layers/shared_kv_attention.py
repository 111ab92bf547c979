"""Windowed attention with sinks, over one vector for each position that is both key and value for all heads.

It is the attention of DeepSeek-V4's drafters. The matmuls are the back end's, and the rest is torch: each row sees
only a short window, which is gathered.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.checkpoints.layer_spec import SharedKvSpec
from spec_exec.kernels import AttentionLayout, Norm
from spec_exec.models.layers.loader import WeightLoader

_ROWS_GATHERED_AT_ONCE = 256


class Window(NamedTuple):
    """What each row sees: `size` positions from `first` on, but none below 0 or from the layout's `key_end` on."""

    store: Tensor  # [pages + 1, page size, head_dim]: one layer's cached vectors; the last page is padding's
    layout: AttentionLayout
    rotary: Tensor
    first: Tensor  # [rows]
    size: int


class SharedKvAttention:
    """Attention whose queries and output pass through low-rank projections. It runs on one rank."""

    def __init__(self, load: WeightLoader, name: str, spec: SharedKvSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.spec = spec
        query_size = spec.num_attention_heads * spec.head_dim

        self.q_a_proj = load.linear(f"{name}.wq_a", hidden_size, spec.q_lora_rank)
        self.q_a_norm = load.norm(f"{name}.q_norm", spec.q_lora_rank)
        self.q_b_proj = load.linear(f"{name}.wq_b", spec.q_lora_rank, query_size)
        self.kv_proj = load.linear(f"{name}.wkv", hidden_size, spec.head_dim)
        self.kv_norm = load.norm(f"{name}.kv_norm", spec.head_dim)
        self.sinks = load.tensor(f"{name}.attn_sink", spec.num_attention_heads)  # each a score that carries no value

        o_a_size = spec.o_groups * spec.o_lora_rank
        o_a = load.weights.read(f"{name}.wo_a.weight", o_a_size, query_size // spec.o_groups)
        by_group = o_a.chunk(spec.o_groups)
        self.o_a_proj = load.grouped_linear(f"{name}.wo_a", spec.o_groups, lambda group: by_group[group])
        self.o_b_proj = load.linear(f"{name}.wo_b", o_a_size, hidden_size)

    def fill_cache(self, x: Tensor, norm: Norm, store: Tensor, layout: AttentionLayout, rotary: Tensor) -> None:
        """Writes each row's vector to `store`. A padding row's write slot, -1, falls in the last page."""
        kv = self.kernels.rms_norm(self.kv_proj(x, norm=norm), self.kv_norm)
        rotated = _apply_rope(kv[:, None], rotary)[:, 0]
        page_size = store.shape[1]
        store[layout.write_slots // page_size, layout.write_slots % page_size] = rotated

    def __call__(self, x: Tensor, window: Window, *, norm: Norm) -> Tensor:
        """Returns `attention(norm(x))`, without a residual, and caches the rows' vectors."""
        self.fill_cache(x, norm, window.store, window.layout, window.rotary)

        head_dim = self.spec.head_dim
        queries = self.q_b_proj(self.q_a_proj(x, norm=norm), norm=self.q_a_norm)
        queries = F.rms_norm(queries.unflatten(1, (-1, head_dim)), (head_dim,), eps=norm.eps)
        queries = _apply_rope(queries, window.rotary)

        chunks = []
        for first in range(0, len(x), _ROWS_GATHERED_AT_ONCE):
            rows = slice(first, first + _ROWS_GATHERED_AT_ONCE)
            chunks.append(self._attend(queries[rows], window, rows))
        # The values are rotated, since they are also the keys. Rotating back leaves only relative positions.
        attended = _apply_rope(torch.cat(chunks), window.rotary, inverse=True)
        return self.o_b_proj(self.o_a_proj(attended.flatten(1)))

    def _attend(self, queries: Tensor, window: Window, rows: slice) -> Tensor:
        """Returns `[rows, heads, head_dim]` outputs, for the queries of these rows of the batch."""
        layout = window.layout
        page_size = window.store.shape[1]
        positions = window.first[rows, None] + torch.arange(window.size, device=queries.device)  # [rows, window]
        is_seen = (positions >= 0) & (positions < layout.key_end[rows, None])
        positions = positions.where(is_seen, 0)
        pages = layout.page_table[layout.sequence[rows, None], positions // page_size]
        kv = window.store[pages, positions % page_size].where(is_seen[..., None], 0)  # [rows, window, head_dim]

        scores = queries @ kv.transpose(1, 2) * self.spec.scale  # [rows, heads, window]
        scores = scores.where(is_seen[:, None], -torch.inf)
        sinks = self.sinks.expand(len(queries), -1)[..., None]
        probabilities = torch.cat([scores, sinks], dim=2).softmax(2)
        return probabilities[..., :-1] @ kv


def _apply_rope(heads: Tensor, rotary: Tensor, *, inverse: bool = False) -> Tensor:
    """Rotates adjacent pairs among the last features of `[rows, heads, features]`."""
    cos, sin = rotary[:, None].chunk(2, dim=2)
    if inverse:
        sin = -sin
    rotary_dim = rotary.shape[1]
    even = heads[..., -rotary_dim::2]
    odd = heads[..., 1 - rotary_dim :: 2]
    rotated = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=3).flatten(2)
    return torch.cat([heads[..., :-rotary_dim], rotated], dim=2)
