"""The layers of a DSpark or DFlash drafter.

Their context is not their own history: each layer caches keys and values projected straight from the target's
states. A block, the anchor and then masks, attends over that context and over itself, and its own KV is discarded.
"""

from dataclasses import replace

import torch
from torch import Tensor

from spec_exec.checkpoints.block_spec import BlockMask, BlockSpec
from spec_exec.kernels import AttentionLayout
from spec_exec.models.attention import QkvProjection, Rope
from spec_exec.models.layers import DecoderLayer
from spec_exec.models.loading import WeightLoader
from spec_exec.modes.interface import DraftBatch
from spec_exec.modes.neural import load_tap_projection


class BlockBackbone:
    def __init__(self, load: WeightLoader, block: BlockSpec) -> None:
        spec, size = block.layers, block.layers.hidden_size
        # A window that ends at the anchor holds as many context keys as it is wide, and the anchor besides.
        windows = (
            window and window + mask.window_from_anchor for window, mask in zip(spec.windows, block.masks, strict=True)
        )
        self.kernels, self.block, self.spec = load.kernels, block, replace(spec, windows=tuple(windows))
        self.rope = Rope(load.kernels, spec)
        self.fc = load_tap_projection(load, block.taps, block.target_hidden_size, size)
        self.context_norm, self.norm = load.norm("hidden_norm", size), load.norm("norm", size)
        self.layers = [DecoderLayer(load, self.spec, index) for index in range(spec.num_layers)]
        self.context_projections = [
            QkvProjection(load, f"layers.{index}.self_attn", spec, size, queries=False)
            for index in range(spec.num_layers)
        ]

    def cache_context(self, batch: DraftBatch) -> None:
        context, layout = self.kernels.linear(torch.cat(batch.taps, dim=1), self.fc), batch.rows.layout
        rotary = self.rope(layout)
        for project, cache in zip(self.context_projections, batch.caches, strict=True):
            project(context, self.context_norm, rotary, cache, layout)

    def run_block(self, batch: DraftBatch, embedded: Tensor) -> Tensor:
        """`[requests, draft_width, hidden]` embeddings in, and normalised states out."""
        tokens = batch.anchors.new_zeros(embedded.shape[:2])  # only their layout is of use
        rows = batch.sequences.runs(tokens, batch.anchors, batch.draft_lens > 0)
        anchors, live = batch.anchors[rows.layout.sequence] * rows.live, rows.live

        def masked(mask: BlockMask) -> AttentionLayout:
            key_end = rows.layout.key_end if mask.causal else (anchors + self.block.draft_width) * live
            return replace(
                rows.layout, key_end=key_end, positions=anchors if mask.window_from_anchor else rows.layout.positions
            )

        layouts = {mask: masked(mask) for mask in set(self.block.masks)}
        x, rotary = embedded.flatten(0, 1), self.rope(rows.layout)
        for layer, mask, cache in zip(self.layers, self.block.masks, batch.caches, strict=True):
            x = layer(x, rotary, cache, layouts[mask])
        return self.kernels.rms_norm(x, self.norm).view_as(embedded)
