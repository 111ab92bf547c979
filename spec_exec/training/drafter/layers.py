"""The backbone's layers: Qwen3's, except that the keys and values of the context come from the target's taps."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from spec_exec.checkpoints.drafters.block import BlockMask
from spec_exec.checkpoints.layer_spec import GqaSpec, LayerSpec, MlpSpec, RopeSpec


class Rows(NamedTuple):
    """Where the rows of the context and of the blocks stand. Both are the examples' rows, one after another."""

    context_positions: Tensor  # [context rows]
    block_positions: Tensor  # [block rows]
    context_lengths: Sequence[int]  # for each example
    block_lengths: Sequence[int]  # for each example, in rows


def attention_mask(anchors: Tensor, width: int, context_length: int, mask: BlockMask, window: int | None) -> Tensor:
    """Returns which keys each of one example's block rows sees, as `[block rows, context rows + block rows]`."""
    rows = torch.arange(len(anchors) * width, device=anchors.device)
    block = rows // width
    offset = rows % width
    anchor = anchors[block, None]
    context = torch.arange(context_length, device=anchors.device)

    sees_context = context < anchor
    sees_block = block[:, None] == block
    if mask.causal:
        sees_block &= offset <= offset[:, None]
    if window is not None and mask.window_from_anchor:
        sees_context &= context >= anchor - window
    elif window is not None:
        sees_context &= context > anchor + offset[:, None] - window
        sees_block &= offset > offset[:, None] - window
    return torch.cat([sees_context, sees_block], dim=1)


def rotate(x: Tensor, positions: Tensor, rope: RopeSpec) -> Tensor:
    """Applies RoPE to `[rows, heads, head_dim]` queries or keys. Reordering both alike changes no score."""
    angles = positions[:, None, None] * torch.tensor(rope.inv_freq, device=x.device)
    cos = angles.cos() * rope.scale
    sin = angles.sin() * rope.scale
    first, second = (x[..., 0::2], x[..., 1::2]) if rope.interleaved else x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _heads_first(x: Tensor) -> Tensor:
    """Views `[rows, heads, head_dim]` as `[1, heads, rows, head_dim]`, which torch's attention takes."""
    return x.transpose(0, 1)[None]


class Attention(nn.Module):
    """Grouped-query attention of the blocks, over the context and over themselves."""

    def __init__(self, spec: GqaSpec, hidden_size: int, norm_eps: float) -> None:
        super().__init__()
        self.spec = spec
        query_size = spec.num_attention_heads * spec.head_dim
        key_size = spec.num_key_value_heads * spec.head_dim
        self.q_proj = nn.Linear(hidden_size, query_size, bias=spec.qkv_bias)
        self.k_proj = nn.Linear(hidden_size, key_size, bias=spec.qkv_bias)
        self.v_proj = nn.Linear(hidden_size, key_size, bias=spec.qkv_bias)
        self.o_proj = nn.Linear(query_size, hidden_size, bias=spec.output_bias)
        self.q_norm = nn.RMSNorm(spec.head_dim, norm_eps)
        self.k_norm = nn.RMSNorm(spec.head_dim, norm_eps)

    def forward(self, x: Tensor, context: Tensor, rows: Rows, masks: Sequence[Tensor]) -> Tensor:
        queries = rotate(self.q_norm(self._heads(self.q_proj(x)).float()), rows.block_positions, self.spec.rope)
        keys = self._by_example(self._keys(context, rows.context_positions), self._keys(x, rows.block_positions), rows)
        values = self._by_example(self._heads(self.v_proj(context)), self._heads(self.v_proj(x)), rows)

        outputs = []
        for query, key, value, mask in zip(queries.split(rows.block_lengths), keys, values, masks, strict=True):
            output = functional.scaled_dot_product_attention(
                _heads_first(query),
                _heads_first(key),
                _heads_first(value),
                mask,
                scale=self.spec.scale,
                enable_gqa=True,
            )
            outputs.append(output[0].transpose(0, 1).flatten(1))
        projected: Tensor = self.o_proj(torch.cat(outputs))
        return projected

    def _heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (-1, self.spec.head_dim))

    def _keys(self, x: Tensor, positions: Tensor) -> Tensor:
        return rotate(self.k_norm(self._heads(self.k_proj(x)).float()), positions, self.spec.rope)

    @staticmethod
    def _by_example(of_context: Tensor, of_blocks: Tensor, rows: Rows) -> list[Tensor]:
        """Returns each example's keys or values: those of its context, and then those of its blocks."""
        pairs = zip(of_context.split(rows.context_lengths), of_blocks.split(rows.block_lengths), strict=True)
        return [torch.cat(pair) for pair in pairs]


class Mlp(nn.Module):
    """A SwiGLU MLP."""

    def __init__(self, spec: MlpSpec, hidden_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, spec.intermediate_size, bias=spec.bias)
        self.up_proj = nn.Linear(hidden_size, spec.intermediate_size, bias=spec.bias)
        self.down_proj = nn.Linear(spec.intermediate_size, hidden_size, bias=spec.bias)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))
        return output


class Layer(nn.Module):
    """One pre-norm layer. Only the blocks pass through it: every layer reads the same context."""

    def __init__(self, spec: LayerSpec, hidden_size: int, norm_eps: float) -> None:
        super().__init__()
        assert isinstance(spec.attention, GqaSpec)
        assert isinstance(spec.mlp, MlpSpec)
        self.input_layernorm = nn.RMSNorm(hidden_size, norm_eps)
        self.self_attn = Attention(spec.attention, hidden_size, norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(hidden_size, norm_eps)
        self.mlp = Mlp(spec.mlp, hidden_size)

    def forward(self, x: Tensor, context: Tensor, rows: Rows, masks: Sequence[Tensor]) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, rows, masks)
        output: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return output
