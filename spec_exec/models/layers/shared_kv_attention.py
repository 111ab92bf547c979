"""Windowed attention with sinks, over one vector for each position that is both key and value for all heads.

It is the attention of DeepSeek-V4's drafters. The matmuls are the back end's, and the rest is torch: each row sees
only a short window, which is gathered.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.checkpoints.layer_spec import SharedKvSpec
from spec_exec.kernels import AttentionLayout, Norm
from spec_exec.models.layers.loader import WeightLoader

_ROWS_GATHERED_AT_ONCE = 256


class Window(NamedTuple):
    """What each row sees: `size` positions from `first` on, but none below 0 or from the layout's `key_end` on.

    In a fused pass, `store` must be a constant, as a `KvCache` is: the real tensor, and the same one at every replay.
    A pass reads only copies of its inputs, so build the window inside it.
    """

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
        o_a = load.weights.read_matrix(f"{name}.wo_a.weight", o_a_size, query_size // spec.o_groups)
        by_group = [o_a[first : first + spec.o_lora_rank] for first in range(0, o_a_size, spec.o_lora_rank)]
        self.o_a_proj = load.grouped_linear(f"{name}.wo_a", spec.o_groups, lambda group: by_group[group])
        self.o_b_proj = load.linear(f"{name}.wo_b", o_a_size, hidden_size)

    def fill_cache(self, x: Tensor, norm: Norm, store: Tensor, layout: AttentionLayout, rotary: Tensor) -> None:
        """Writes each row's vector to `store`, which is as in `Window`."""
        kv = self.kernels.rms_norm(self.kv_proj(x, norm=norm), self.kv_norm)
        self.kernels.torch_call(partial(_rotate_and_cache, store), kv, rotary, layout.write_slots)

    def __call__(self, x: Tensor, window: Window, *, norm: Norm) -> Tensor:
        """Returns `attention(norm(x))`, without a residual, and caches the rows' vectors."""
        layout = window.layout
        self.fill_cache(x, norm, window.store, layout, window.rotary)
        queries = self.q_b_proj(self.q_a_proj(x, norm=norm), norm=self.q_a_norm)

        attend = partial(self._attend, store=window.store, window_size=window.size, norm_eps=norm.eps)
        attended = self.kernels.torch_call(
            attend, queries, window.rotary, window.first, layout.key_end, layout.sequence, layout.page_table
        )
        return self.o_b_proj(self.o_a_proj(attended))

    def _attend(
        self,
        queries: Tensor,
        rotary: Tensor,
        first: Tensor,
        key_end: Tensor,
        sequence: Tensor,
        page_table: Tensor,
        *,
        store: Tensor,
        window_size: int,
        norm_eps: float,
    ) -> Tensor:
        """Returns what each head reads from its row's window. It is `[rows, heads * head_dim]`, as `queries` are."""
        head_dim = self.spec.head_dim
        queries = F.rms_norm(queries.unflatten(1, (-1, head_dim)), (head_dim,), eps=norm_eps)
        queries = _apply_rope(queries, rotary)

        chunks = []
        for start in range(0, len(queries), _ROWS_GATHERED_AT_ONCE):
            rows = slice(start, start + _ROWS_GATHERED_AT_ONCE)
            positions = first[rows, None] + torch.arange(window_size, device=queries.device)  # [rows, window]
            is_seen = (positions >= 0) & (positions < key_end[rows, None])
            kv = _gather(store, page_table, sequence[rows], positions, is_seen)
            chunks.append(self._weigh_values(queries[rows], kv, is_seen))

        # The values are rotated, since they are also the keys. Rotating back leaves only relative positions.
        return _apply_rope(torch.cat(chunks), rotary, inverse=True).flatten(1)

    def _weigh_values(self, queries: Tensor, kv: Tensor, is_seen: Tensor) -> Tensor:
        """Returns `[rows, heads, head_dim]` sums of `kv`, under a softmax over the seen keys and the head's sink."""
        scores = queries @ kv.transpose(1, 2) * self.spec.scale  # [rows, heads, window]
        scores = scores.where(is_seen[:, None], -torch.inf)
        sinks = self.sinks.expand(len(queries), -1)[..., None]
        probabilities = torch.cat([scores, sinks], dim=2).softmax(2)
        return probabilities[..., :-1] @ kv


def _rotate_and_cache(store: Tensor, kv: Tensor, rotary: Tensor, write_slots: Tensor) -> Tensor:
    """Writes the rotated vectors to `store`, and returns them. Padding's write slot, -1, falls in the last page."""
    rotated = _apply_rope(kv[:, None], rotary)[:, 0]
    page_size = store.shape[1]
    store[write_slots // page_size, write_slots % page_size] = rotated
    return rotated


def _gather(store: Tensor, page_table: Tensor, sequence: Tensor, positions: Tensor, is_seen: Tensor) -> Tensor:
    """Returns the `[rows, window, head_dim]` vectors at each row's `positions`, with zeros for those not seen."""
    page_size = store.shape[1]
    positions = positions.where(is_seen, 0)
    pages = page_table[sequence[:, None], positions // page_size]
    return store[pages, positions % page_size].where(is_seen[..., None], 0)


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
