"""The layer of DeepSeek-V4's drafters. Its state is several residual streams, `[rows, streams, hidden]`.

The products are the back end's, and the rest is torch. Attention sees only a short window, which it gathers.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec, ExpertSpec, StreamSpec
from spec_exec.kernels import AttentionLayout, GroupedWeight, Norm
from spec_exec.models.layers.loader import WeightLoader

_ATTENDED_ROWS = 256  # whose windows are gathered at once


class Window(NamedTuple):
    """What each row sees: `size` positions from `first` on, as far as they are from 0 to the layout's `key_end`."""

    store: Tensor  # [pages + 1, page size, head_dim]: one layer's vectors, each a key and a value for all heads
    layout: AttentionLayout
    rotary: Tensor
    first: Tensor  # [rows]
    size: int


class StreamWeights:
    """Weighs the streams by what they hold. It yields three groups of numbers around a sublayer, or one at the end."""

    def __init__(self, load: WeightLoader, name: str, spec: DecoderSpec, mixing: StreamSpec, *, is_last: bool) -> None:
        streams = spec.streams
        self._mixing = mixing
        self._eps = load.norm_eps
        self._sizes = [streams] if is_last else [streams, streams, streams * streams]
        self._matrix = load.tensor(f"{name}_fn", sum(self._sizes), streams * spec.hidden_size)
        self._base, scales = (
            load.tensor(f"{name}_base", sum(self._sizes)),
            load.tensor(f"{name}_scale", len(self._sizes)),
        )
        self._scales = torch.cat([scale.expand(size) for scale, size in zip(scales, self._sizes, strict=True)])

    def collapse(self, streams: Tensor) -> tuple[Tensor, list[Tensor]]:
        """One stream, and what `expand` takes."""
        flat = streams.flatten(1)
        numbers = F.rms_norm(flat, flat.shape[1:], eps=self._eps) @ self._matrix.T * self._scales + self._base
        shares, *rest = numbers.split(self._sizes, dim=1)
        return ((shares.sigmoid() + self._mixing.mixing_eps)[..., None] * streams).sum(1), rest

    def expand(self, output: Tensor, streams: Tensor, numbers: list[Tensor]) -> Tensor:
        eps = self._mixing.mixing_eps
        mix = numbers[1].unflatten(1, (streams.shape[1], -1))
        mix = mix.softmax(2) + eps
        for turn in range(2 * self._mixing.mixing_rounds - 1):  # Sinkhorn: columns, then rows and columns in turn
            mix = mix / (mix.sum(1 + turn % 2, keepdim=True) + eps)
        return torch.addcmul(mix.transpose(1, 2) @ streams, numbers[0].sigmoid()[..., None], output[:, None], value=2)


class WindowAttention:
    def __init__(self, load: WeightLoader, name: str, spec: DecoderSpec, mixing: StreamSpec) -> None:
        hidden = spec.hidden_size
        dim = spec.head_dim
        size = spec.num_heads * spec.head_dim
        groups = mixing.output_groups
        self.kernels = load.kernels
        self.spec = spec
        self.query_down = load.linear({f"{name}.wq_a": mixing.query_rank}, hidden)
        self.query_norm = load.norm(f"{name}.q_norm", mixing.query_rank)
        self.query_up = load.linear({f"{name}.wq_b": size}, mixing.query_rank)
        self.key = load.linear({f"{name}.wkv": dim}, hidden)
        self.key_norm = load.norm(f"{name}.kv_norm", dim)
        self.sinks = load.tensor(f"{name}.attn_sink", spec.num_heads)  # a score for each head that carries no value
        down = load.weights.read(f"{name}.wo_a.weight", groups * mixing.output_rank, size // groups).chunk(groups)
        self.output_down = load.kernels.pack_grouped(groups, down.__getitem__, int8=load.int8)
        self.output_up = load.linear({f"{name}.wo_b": hidden}, groups * mixing.output_rank)

    def fill_cache(self, x: Tensor, norm: Norm, store: Tensor, layout: AttentionLayout, rotary: Tensor) -> None:
        key = self.kernels.rms_norm(self.kernels.linear(x, self.key, norm), self.key_norm)
        slots = layout.write_slots
        page_size = store.shape[1]
        store[slots // page_size, slots % page_size] = _turn(key[:, None], rotary, 1)[:, 0]  # -1 is in padding's page

    def __call__(self, x: Tensor, norm: Norm, window: Window) -> Tensor:
        kernels = self.kernels
        dim = self.spec.head_dim
        self.fill_cache(x, norm, window.store, window.layout, window.rotary)
        queries = kernels.linear(kernels.linear(x, self.query_down, norm), self.query_up, self.query_norm)
        queries = _turn(F.rms_norm(queries.unflatten(1, (-1, dim)), (dim,), eps=norm.eps), window.rotary, 1)
        parts = (slice(first, first + _ATTENDED_ROWS) for first in range(0, len(x), _ATTENDED_ROWS))
        mixed = _turn(torch.cat([self._attend(queries[rows], window, rows) for rows in parts]), window.rotary, -1)
        return kernels.linear(kernels.grouped_linear(mixed.flatten(1), self.output_down), self.output_up)

    def _attend(self, queries: Tensor, window: Window, rows: slice) -> Tensor:
        layout = window.layout
        page_size = window.store.shape[1]
        positions = window.first[rows, None] + torch.arange(window.size, device=queries.device)
        is_seen = (positions >= 0) & (positions < layout.key_end[rows, None])
        positions = positions * is_seen
        pages = layout.page_table[layout.sequence[rows, None], positions // page_size]
        keys = window.store[pages, positions % page_size].where(is_seen[..., None], 0)
        scores = (queries @ keys.transpose(1, 2) * self.spec.attention_scale).where(is_seen[:, None], -torch.inf)
        return torch.cat([scores, self.sinks.expand(len(queries), -1)[..., None]], dim=2).softmax(2)[..., :-1] @ keys


class ClampedExperts:
    def __init__(self, load: WeightLoader, name: str, hidden: int, experts: ExpertSpec, limit: float) -> None:
        names = [*(f"{name}.experts.{index}" for index in range(experts.count)), f"{name}.shared_experts"]

        def bank(parts: tuple[str, ...], *shape: int) -> GroupedWeight:
            def read(index: int) -> Tensor:
                return torch.cat([load.weights.read(f"{names[index]}.{part}.weight", *shape) for part in parts])

            return load.kernels.pack_grouped(len(names), read, int8=load.int8)

        self.kernels = load.kernels
        self.experts = experts
        self.limit = limit
        self.gate = load.unquantised.linear({f"{name}.gate": experts.count}, hidden)
        self.bias = load.tensor(f"{name}.gate.bias", experts.count)
        self.gate_up = bank(("w1", "w3"), experts.size, hidden)
        self.down = bank(("w2",), hidden, experts.size)

    def __call__(self, x: Tensor, norm: Norm) -> Tensor:
        """The shared expert is the banks' last, which every row takes at full weight."""
        kernels = self.kernels
        router = self.experts.router
        x = self.kernels.rms_norm(x, norm)
        scores = F.softplus(kernels.linear(x, self.gate)).sqrt()
        choices = (scores + self.bias).topk(router.top_k).indices
        weights = F.normalize(scores.gather(1, choices), p=1, eps=1e-20) * router.scale
        choices = F.pad(choices, (0, 1), value=self.experts.count)
        weights = F.pad(weights, (0, 1), value=1.0)
        gate, up = kernels.grouped_linear(x, self.gate_up, choices).unflatten(1, (-1, 2, self.experts.size)).unbind(2)
        inner = F.silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)
        return kernels.mix(kernels.grouped_linear(inner.flatten(1), self.down, choices), weights, None)


class StreamLayer:
    def __init__(self, load: WeightLoader, name: str, spec: DecoderSpec) -> None:
        assert spec.mixing is not None
        assert spec.experts is not None
        self.attention = WindowAttention(load, f"{name}.attn", spec, spec.mixing)
        self.mlp = ClampedExperts(load, f"{name}.ffn", spec.hidden_size, spec.experts, spec.mixing.activation_limit)
        self.attention_norm, self.mlp_norm = (
            load.norm(f"{name}.{part}_norm", spec.hidden_size) for part in ("attn", "ffn")
        )
        self.around_attention, self.around_mlp = (
            StreamWeights(load, f"{name}.hc_{part}", spec, spec.mixing, is_last=False) for part in ("attn", "ffn")
        )

    def __call__(self, streams: Tensor, window: Window) -> Tensor:
        x, numbers = self.around_attention.collapse(streams)
        streams = self.around_attention.expand(self.attention(x, self.attention_norm, window), streams, numbers)
        x, numbers = self.around_mlp.collapse(streams)
        return self.around_mlp.expand(self.mlp(x, self.mlp_norm), streams, numbers)


def _turn(heads: Tensor, rotary: Tensor, direction: int) -> Tensor:
    """RoPE on adjacent pairs among the last features of `[rows, heads, features]`."""
    (cos, sin) = rotary[:, None].chunk(2, dim=2)
    turned = rotary.shape[1]
    a = heads[..., -turned::2]
    b = heads[..., 1 - turned :: 2]
    sin = sin * direction
    return torch.cat(
        [heads[..., :-turned], torch.stack([a * cos - b * sin, b * cos + a * sin], dim=3).flatten(2)], dim=2
    )
