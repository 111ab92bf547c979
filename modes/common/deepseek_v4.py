"""DeepSeek-V4's two drafters, which live in the target's own files: a DSpark backbone, or else one MTP module.

Their layers have hyper-connections, so a row's state is `hc_mult` vectors of `hidden_size`, and so is each tap. A
layer caches one vector for each position. These are kept in the mode's page state, and not in a KV cache.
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
from spec_exec.modes.common.block_backbone import BlockBackbone, BlockStates
from spec_exec.modes.common.vocabulary import DraftVocabulary
from spec_exec.modes.interface import DraftBatch
from spec_exec.samplers import SpecSampler


def floats_per_page(spec: DecoderSpec, page_size: int) -> int:
    """Returns the `ModeNeeds.page_state` that holds the caches of these layers."""
    return page_size * sum(layer.attention.head_dim for layer in spec.layers)


class _Decoder:
    """What both drafters are built on: the layers `mtp.0`, `mtp.1`, ..., and the last one's head and norm."""

    def __init__(self, load: WeightLoader, spec: DecoderSpec) -> None:
        hidden_size = spec.hidden_size
        last = spec.layers[-1]
        assert last.hyper_connections is not None
        self.hc_mult = last.hyper_connections.hc_mult
        self.head_dim = last.attention.head_dim
        self.window = last.attention.window or 0

        self.rope = RotaryEmbedding(load.kernels, spec.layers)
        self.layers = [
            HyperConnectionLayer(load, f"mtp.{index}", layer, hidden_size) for index, layer in enumerate(spec.layers)
        ]
        last_name = f"mtp.{spec.num_layers - 1}"
        self.hc_head = HyperHead(load, f"{last_name}.hc_head", last.hyper_connections, hidden_size)
        self.norm = load.norm(f"{last_name}.norm", hidden_size)

    def stores(self, batch: DraftBatch) -> tuple[Tensor, ...]:
        """Returns each layer's cache, a `[pages + 1, page size, head_dim]` view of the page state."""
        page_state = batch.page_state
        return page_state.view(len(page_state), len(self.layers), -1, self.head_dim).unbind(1)


class DeepseekV4Backbone(BlockBackbone):
    """DeepSeek-V4's DSpark backbone. Every block position sees the window before the anchor, and the whole block."""

    def __init__(self, load: WeightLoader, block: BlockSpec) -> None:
        self.decoder = _Decoder(load, block.decoder)
        super().__init__(load, block)
        for index in range(block.decoder.num_layers):  # the embedding and the head are the target's
            load.weights.skip(f"mtp.{index}.emb.", f"mtp.{index}.head.")

    def cache_context(self, batch: DraftBatch) -> None:
        decoder = self.decoder
        means = [tap.unflatten(1, (decoder.hc_mult, -1)).mean(1) for tap in batch.taps]  # each [rows, hidden]
        context = self.fc(torch.cat(means, dim=1))
        layout = batch.rows.layout
        for layer, rotary, store in zip(decoder.layers, decoder.rope(layout), decoder.stores(batch), strict=True):
            layer.attention.fill_cache(context, self.context_norm, store, layout, rotary)

    def run_block(self, batch: DraftBatch, embedded: Tensor) -> BlockStates:
        decoder = self.decoder
        rows = self._block_rows(batch)
        layout = replace(rows.layout, key_end=rows.block_ends)
        first_seen = rows.anchors - decoder.window
        num_seen = decoder.window + self.block.draft_width

        x = embedded.flatten(0, 1)[:, None].expand(-1, decoder.hc_mult, -1)  # [rows, hc_mult, hidden]
        for layer, rotary, store in zip(decoder.layers, decoder.rope(layout), decoder.stores(batch), strict=True):
            x = layer(x, Window(store, layout, rotary, first=first_seen, size=num_seen))
        collapsed = decoder.hc_head(x)  # [rows, hidden]
        normed = self.kernels.rms_norm(collapsed, decoder.norm)

        # Unlike a dense drafter's, the confidence head reads the states before the final norm.
        return BlockStates(
            for_logits=self._by_block_position(normed), for_confidence=self._by_block_position(collapsed)
        )


class DeepseekV4MtpDrafter(AutoregressiveDrafter):
    """DeepSeek-V4's one MTP module, fed its own output again and again.

    The states that it takes and gives are `[rows, hc_mult * hidden]`, and have not been through a final norm.
    """

    shift = 1

    def __init__(
        self, load: WeightLoader, spec: DecoderSpec, names: MtpNames, *, target: Target, sampler: SpecSampler
    ) -> None:
        super().__init__(sampler)
        hidden_size = spec.hidden_size
        self.decoder = _Decoder(load, spec)
        self.token_norm = load.norm(names.token_norm, hidden_size)
        self.state_norm = load.norm(names.state_norm, hidden_size)
        self.token_projection = load.linear(f"{names.layer}.e_proj", hidden_size, hidden_size)
        self.state_projection = load.linear(names.projection, hidden_size, hidden_size)
        self.vocabulary = DraftVocabulary(
            load, target, spec, spec.vocab_size, embedding=names.embedding, head=names.head
        )
        load.weights.check_all_read(f"{names.layer}.")

    def ingest(self, batch: DraftBatch) -> Tensor:
        rows = Batch(batch.next_tokens(), batch.rows.layout)
        return self.advance(batch, rows, batch.taps[0])[batch.last_rows]

    def logits(self, hidden: Tensor) -> Tensor:
        collapsed = self.decoder.hc_head(hidden.unflatten(1, (self.decoder.hc_mult, -1)))
        return self.vocabulary.logits(collapsed, self.decoder.norm)

    def advance(self, batch: DraftBatch, rows: Batch, hidden: Tensor) -> Tensor:
        decoder = self.decoder
        layout = rows.layout

        # Each of a row's `hc_mult` vectors is projected on its own, and the row's token is added to all of them.
        tokens = self.token_projection(self.vocabulary.embed(rows.tokens), norm=self.token_norm)
        num_rows, hidden_size = tokens.shape
        states = self.state_projection(hidden.view(-1, hidden_size), norm=self.state_norm)
        x = states.view(num_rows, -1, hidden_size) + tokens[:, None]  # [rows, hc_mult, hidden]

        (layer,) = decoder.layers
        (rotary,) = decoder.rope(layout)
        (store,) = decoder.stores(batch)
        window = Window(store, layout, rotary, first=layout.key_end - decoder.window, size=decoder.window)
        return layer(x, window).flatten(1)
