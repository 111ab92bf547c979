"""The layers of a DSpark or DFlash drafter.

Their context is not their own history: each layer caches keys and values projected straight from the target's
states. A block, the anchor and then masks, attends over that context and over itself, and its own KV is discarded.
"""

from dataclasses import replace

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters.block import BlockMask, BlockSpec
from spec_exec.kernels import AttentionLayout
from spec_exec.models.batch import Batch
from spec_exec.models.layers.attention import QkvProjection
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.mla import LatentAttention
from spec_exec.models.layers.rotary import RotaryEmbedding
from spec_exec.modes.common.neural import load_tap_projection
from spec_exec.modes.interface import DraftBatch


class BlockBackbone:
    def __init__(self, load: WeightLoader, block: BlockSpec, rotation: Tensor | None) -> None:
        spec = block.layers
        size = block.layers.hidden_size
        # A window that ends at the anchor holds as many context keys as it is wide, and the anchor besides.
        windows = (
            window and window + mask.window_from_anchor for window, mask in zip(spec.windows, block.masks, strict=True)
        )
        self.kernels = load.kernels
        self.block = block
        self.spec = spec.with_windows(windows)
        self.rope = RotaryEmbedding(load.kernels, spec.layers)
        self.fc = load_tap_projection(load, block.taps, block.target_hidden_size, size, block.names.fc, rotation)
        self.context_norm = load.norm(block.names.context_norm, size)
        self.norm = load.norm(block.names.norm, size)
        self.layers = [
            DecoderLayer(load, f"layers.{index}", layer, size) for index, layer in enumerate(self.spec.layers)
        ]
        self.context_projections = [
            layer.attention.fill_cache
            if isinstance(layer.attention, LatentAttention)
            else QkvProjection(load, f"layers.{index}.self_attn", layer.attention.spec, size, queries=False)
            for index, layer in enumerate(self.layers)
        ]

    def cache_context(self, batch: DraftBatch) -> None:
        context = self.fc(torch.cat(batch.taps, dim=1))
        layout = batch.rows.layout
        for project, rotary, cache in zip(self.context_projections, self.rope(layout), batch.caches, strict=True):
            project(context, self.context_norm, rotary, cache, layout)

    def run_block(self, batch: DraftBatch, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """`[requests, draft_width, hidden]` embeddings in; out, the states for the head and the confidence head."""
        rows, anchors = block_rows(batch, self.block)

        def masked(mask: BlockMask) -> AttentionLayout:
            key_end = rows.layout.key_end if mask.causal else (anchors + self.block.draft_width) * rows.live
            return replace(
                rows.layout, key_end=key_end, positions=anchors if mask.window_from_anchor else rows.layout.positions
            )

        layouts = {mask: masked(mask) for mask in set(self.block.masks)}
        x = embedded.flatten(0, 1)
        rotaries = self.rope(rows.layout)
        for layer, mask, rotary, cache in zip(self.layers, self.block.masks, rotaries, batch.caches, strict=True):
            x = layer(x, rotary, cache, layouts[mask])
        states = self.kernels.rms_norm(x, self.norm).view_as(embedded)
        return states, states


def block_rows(batch: DraftBatch, block: BlockSpec) -> tuple[Batch, Tensor]:
    """Of which only the layout is of use; and each row's anchor."""
    tokens = batch.anchors.new_zeros(len(batch.anchors), block.draft_width)
    rows = batch.sequences.runs(tokens, batch.anchors, batch.draft_lens > 0)
    return rows, batch.anchors[rows.layout.sequence] * rows.live
