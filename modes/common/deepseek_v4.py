"""DeepSeek-V4's two drafters, which live in the target's own files: DSpark's three stages, or else one MTP module.

They cache one vector for each position and stage, in the floats that a mode may keep with each page.
"""

from dataclasses import replace

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.block import BlockSpec
from spec_exec.checkpoints.drafters.mtp import MtpNames
from spec_exec.models.batch import Batch
from spec_exec.models.layers.hyper_connections import HyperConnectionLayer, HyperHead
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.rotary import RotaryEmbedding
from spec_exec.models.layers.shared_kv_attention import Window
from spec_exec.models.target import Target
from spec_exec.modes.common.autoregressive import AutoregressiveDrafter
from spec_exec.modes.common.block_backbone import block_rows
from spec_exec.modes.common.neural import load_tap_projection
from spec_exec.modes.common.vocabulary import DraftVocabulary
from spec_exec.modes.interface import DraftBatch
from spec_exec.samplers import SpecSampler


class _Stages:
    def __init__(self, load: WeightLoader, spec: DecoderSpec) -> None:
        size = spec.hidden_size
        last = spec.layers[-1]
        last_name = f"mtp.{spec.num_layers - 1}"
        assert last.hyper_connections is not None
        self.kernels = load.kernels
        self.spec = spec
        self.rope = RotaryEmbedding(load.kernels, spec.layers)
        self.head_dim = last.attention.head_dim
        self.window = last.attention.window or 0
        self.layers = [
            HyperConnectionLayer(load, f"mtp.{index}", layer, size) for index, layer in enumerate(spec.layers)
        ]
        self.hyper_head = HyperHead(load, f"{last_name}.hc_head", last.hyper_connections, size)
        self.norm = load.norm(f"{last_name}.norm", size)

    def stores(self, batch: DraftBatch) -> tuple[Tensor, ...]:
        return batch.page_state.view(len(batch.page_state), len(self.layers), -1, self.head_dim).unbind(1)


class StreamBackbone(_Stages):
    """Does what `BlockBackbone` does. Every slot sees the window that ends before the anchor, and the whole block."""

    def __init__(self, load: WeightLoader, block: BlockSpec) -> None:
        super().__init__(load, block.layers)
        size = block.layers.hidden_size
        self.block = block
        self.fc = load_tap_projection(load, block.taps, size, size, block.names.fc)
        self.context_norm = load.norm(block.names.context_norm, size)
        load.weights.skip(*(f"mtp.{index}.{part}." for index in range(len(self.layers)) for part in ("emb", "head")))

    def cache_context(self, batch: DraftBatch) -> None:
        means = [tap.unflatten(1, (self.spec.streams, -1)).mean(1) for tap in batch.taps]
        context = self.fc(torch.cat(means, dim=1))
        layout = batch.rows.layout
        rotaries = self.rope(layout)
        for layer, rotary, store in zip(self.layers, rotaries, self.stores(batch), strict=True):
            layer.attention.fill_cache(context, self.context_norm, store, layout, rotary)

    def run_block(self, batch: DraftBatch, embedded: Tensor) -> tuple[Tensor, Tensor]:
        (rows, anchors) = block_rows(batch, self.block)
        width = self.block.draft_width
        layout = replace(rows.layout, key_end=(anchors + width) * rows.live)
        rotaries = self.rope(rows.layout)
        streams = embedded.flatten(0, 1)[:, None].expand(-1, self.spec.streams, -1)
        for layer, rotary, store in zip(self.layers, rotaries, self.stores(batch), strict=True):
            streams = layer(streams, Window(store, layout, rotary, anchors - self.window, self.window + width))
        states = self.hyper_head(streams)
        return self.kernels.rms_norm(states, self.norm).view_as(embedded), states.view_as(embedded)


class StreamMtpDrafter(AutoregressiveDrafter):
    """Its states are all streams, end to end, before any final norm."""

    shift = 1

    def __init__(
        self, load: WeightLoader, spec: DecoderSpec, names: MtpNames, target: Target, sampler: SpecSampler
    ) -> None:
        super().__init__(sampler)
        size = spec.hidden_size
        self.stages = _Stages(load, spec)
        self.token_norm = load.norm(names.token_norm, size)
        self.state_norm = load.norm(names.state_norm, size)
        self.token_projection = load.linear(f"{names.layer}.e_proj", size, size)
        self.state_projection = load.linear(names.projection, size, size)
        self.vocabulary = DraftVocabulary(load, target, spec, spec.vocab_size, names.embedding, names.head)
        load.weights.check_all_read(f"{names.layer}.")

    def ingest(self, batch: DraftBatch) -> Tensor:
        return self.advance(batch, Batch(batch.next_tokens(), batch.rows.layout), batch.taps[0])[batch.last_rows]

    def logits(self, hidden: Tensor) -> Tensor:
        states = self.stages.hyper_head(hidden.unflatten(1, (self.stages.spec.streams, -1)))
        return self.vocabulary.logits(states, self.stages.norm)

    def advance(self, batch: DraftBatch, rows: Batch, hidden: Tensor) -> Tensor:
        stages = self.stages
        layout = rows.layout
        tokens = self.token_projection(self.vocabulary.embed(rows.tokens), norm=self.token_norm)
        states = self.state_projection(hidden.view(-1, tokens.shape[1]), norm=self.state_norm)
        (rotary,) = stages.rope(layout)
        window = Window(stages.stores(batch)[0], layout, rotary, layout.key_end - stages.window, stages.window)
        return stages.layers[0](states.view(len(tokens), -1, tokens.shape[1]) + tokens[:, None], window).flatten(1)
