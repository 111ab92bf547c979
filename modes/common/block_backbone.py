"""The backbone of a DSpark or DFlash drafter: the layers that turn a block into hidden states.

These layers never run the committed text. Each caches keys and values projected straight from the target's taps, which
are its *context*. A block, the anchor and then masks, attends over that context and over itself. The block's own KV is
written after the context's, where the next step overwrites it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.block import BlockMask, BlockSpec
from spec_exec.kernels import AttentionLayout, KvCache, Norm
from spec_exec.models.batch import Batch
from spec_exec.models.layers.attention import Attention, QkvProjection
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.layer_pass import LayerPass
from spec_exec.models.layers.linear import Linear
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.mla import LatentAttention
from spec_exec.models.layers.rotary import RotaryEmbedding
from spec_exec.modes.common.dflash2 import ConvolvedLayer
from spec_exec.modes.common.neural import load_tap_projection
from spec_exec.modes.interface import DraftBatch

_CacheWriter = Callable[[Tensor, Norm, Tensor, KvCache, AttentionLayout], object]
"""What caches one layer's keys and values, given `(context, norm, rotary, cache, layout)`."""


class BlockStates(NamedTuple):
    """A backbone's output. Both parts are `[block positions, requests, hidden]`, and they may be one tensor."""

    for_logits: Tensor  # after the final norm; the Markov head reads it too
    for_confidence: Tensor


class BlockRows(NamedTuple):
    """The rows of every request's block, one block after another. Padding has an anchor and an end of 0."""

    causal: Batch  # with each row at its true position; its tokens are dummies
    anchors: Tensor  # [rows] the position at which the row's block starts
    width: int

    def block_ends(self) -> Tensor:
        """Returns the `key_end` with which each row sees its whole block."""
        return (self.anchors + self.width) * self.causal.live

    def masked(self, mask: BlockMask) -> AttentionLayout:
        """Returns the layout in which the rows see what `mask` allows. Its positions place windows, and not RoPE."""
        layout = self.causal.layout
        return replace(
            layout,
            key_end=layout.key_end if mask.causal else self.block_ends(),
            positions=self.anchors if mask.window_from_anchor else layout.positions,
        )


class BlockBackbone(ABC):
    """What all backbones share: the projection from taps to context, and the rows of a block."""

    def __init__(self, load: WeightLoader, block: BlockSpec, rotation: Tensor | None = None) -> None:
        """Loads the projection of the taps, and its norm. The projection undoes a QuaRot target's `rotation`."""
        hidden_size = block.decoder.hidden_size
        self.block = block
        self.fc = load_tap_projection(
            load, block.taps, block.target_hidden_size, hidden_size, name=block.names.fc, rotation=rotation
        )
        self.context_norm = load.norm(block.names.context_norm, hidden_size)

    @abstractmethod
    def cache_context(self, batch: DraftBatch) -> None:
        """Adds the batch's rows to every layer's context. All layers project the same `context_norm(fc(taps))`."""

    @abstractmethod
    def run_block(self, batch: DraftBatch, embedded: Tensor) -> BlockStates:
        """Runs the layers over `[requests, draft_width, hidden]` embeddings."""

    def _block_rows(self, batch: DraftBatch) -> BlockRows:
        """Lays out a block from each request's anchor on. A request that does not draft gets padding rows."""
        width = self.block.draft_width
        dummy_tokens = batch.anchors.new_zeros(len(batch.anchors), width)
        rows = batch.sequences.runs(dummy_tokens, batch.anchors, live=batch.draft_lens > 0)
        anchors = batch.anchors[rows.layout.sequence] * rows.live
        return BlockRows(rows, anchors, width)

    def _by_block_position(self, states: Tensor) -> Tensor:
        """Views `[rows, hidden]` states as `[block positions, requests, hidden]`."""
        return torch.unflatten(states, 0, (-1, self.block.draft_width)).transpose(0, 1)


class DenseBackbone(BlockBackbone):
    """A backbone of ordinary decoder layers over the paged KV cache: Qwen3's, Gemma 4's or Kimi K3's."""

    def __init__(self, load: WeightLoader, block: BlockSpec, rotation: Tensor | None) -> None:
        super().__init__(load, block, rotation)
        decoder = _DenseDecoder(load, block)
        self._distinct_masks = decoder.distinct_masks
        self._context_pass = load.kernels.fuse(partial(decoder.context_pass, self.fc, self.context_norm))
        self._block_pass = load.kernels.fuse(decoder.block_pass)

    def cache_context(self, batch: DraftBatch) -> None:
        self._context_pass(torch.cat(batch.taps, dim=1), batch.rows.layout, tuple(batch.caches))

    def run_block(self, batch: DraftBatch, embedded: Tensor) -> BlockStates:
        rows = self._block_rows(batch)
        masked_layouts = [rows.masked(mask) for mask in self._distinct_masks]
        (normed,) = self._block_pass(embedded.flatten(0, 1), rows.causal.layout, masked_layouts, tuple(batch.caches))
        states = self._by_block_position(normed)
        return BlockStates(for_logits=states, for_confidence=states)


class _DenseDecoder:
    """The layers of a `DenseBackbone`. Its methods are fused passes, in which no torch operation may touch a tensor."""

    def __init__(self, load: WeightLoader, block: BlockSpec) -> None:
        decoder = _with_anchor_in_windows(block)
        hidden_size = decoder.hidden_size
        self.kernels = load.kernels
        self.masks = block.masks
        self.distinct_masks = tuple(dict.fromkeys(block.masks))
        self.rope = RotaryEmbedding(load.kernels, decoder.layers)
        self.norm = load.norm(block.names.norm, hidden_size)

        self.layers: list[DecoderLayer | ConvolvedLayer] = []
        self.cache_writers: list[_CacheWriter] = []
        for index, spec in enumerate(decoder.layers):
            name = f"layers.{index}"
            layer = DecoderLayer(load, name, spec, hidden_size)
            self.cache_writers.append(_load_cache_writer(load, name, layer, hidden_size))
            if block.convolution is None:
                self.layers.append(layer)
            else:
                self.layers.append(ConvolvedLayer(load, name, layer, block.convolution, hidden_size, block.draft_width))

    def context_pass(
        self, fc: Linear, context_norm: Norm, taps: Tensor, layout: AttentionLayout, caches: Sequence[KvCache]
    ) -> tuple[()]:
        """Caches each layer's keys and values for the rows of `taps`, which holds all taps side by side."""
        context = fc(taps)
        shared = LayerPass(self.kernels, self.rope, layout)
        for layer, write, cache in zip(self.layers, self.cache_writers, caches, strict=True):
            write(context, context_norm, shared.rotary(layer.rope), cache, layout)
        return ()

    def block_pass(
        self, x: Tensor, layout: AttentionLayout, masked_layouts: Sequence[AttentionLayout], caches: Sequence[KvCache]
    ) -> tuple[Tensor]:
        """Returns the `[rows, hidden]` states after the final norm.

        `layout` has the true positions, for RoPE. `masked_layouts` has a layout for each of `distinct_masks`.
        """
        shared_by_mask = {
            mask: LayerPass(self.kernels, self.rope, masked_layout, rope_positions=layout.positions)
            for mask, masked_layout in zip(self.distinct_masks, masked_layouts, strict=True)
        }
        for layer, mask, cache in zip(self.layers, self.masks, caches, strict=True):
            x = layer.run(x, [cache], shared_by_mask[mask])
        return (self.kernels.rms_norm(x, self.norm),)


def _with_anchor_in_windows(block: BlockSpec) -> DecoderSpec:
    """Returns the block's decoder, with each window as the attention kernel counts it.

    A window that ends at the anchor holds as many context keys as it is wide, and the anchor's key besides.
    """
    windows = []
    for window, mask in zip(block.decoder.windows, block.masks, strict=True):
        if window and mask.window_from_anchor:
            window += 1
        windows.append(window)
    return block.decoder.with_windows(windows)


def _load_cache_writer(load: WeightLoader, name: str, layer: DecoderLayer, hidden_size: int) -> _CacheWriter:
    """Returns the part of a layer that the context passes through. The context has no queries, and meets no MLP."""
    if isinstance(layer.attention, LatentAttention):
        return layer.attention.fill_cache
    assert isinstance(layer.attention, Attention)
    return QkvProjection(load, f"{name}.self_attn", layer.attention.spec, hidden_size, queries=False)
