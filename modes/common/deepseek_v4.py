"""DeepSeek-V4's two drafters, which live in the target's own files: a DSpark backbone, or else one MTP module.

Their layers have hyper-connections, so a row's state is `hc_mult` vectors of `hidden_size`, and so is each tap. They
are the target's own layers without a compressor, so each has one cache.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.block import BlockSpec
from spec_exec.checkpoints.drafters.mtp import MtpNames
from spec_exec.kernels import AttentionLayout, KvCache, Norm
from spec_exec.models.batch import Batch
from spec_exec.models.layers.hyper_connections import HyperConnectionLayer, HyperHead
from spec_exec.models.layers.layer_pass import LayerPass
from spec_exec.models.layers.linear import Linear
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.rotary import RotaryEmbedding
from spec_exec.models.target import Target
from spec_exec.modes.common.autoregressive import AutoregressiveDrafter
from spec_exec.modes.common.block_backbone import BlockBackbone, BlockStates
from spec_exec.modes.common.vocabulary import DraftVocabulary
from spec_exec.modes.interface import DraftBatch
from spec_exec.samplers import SpecSampler


class _Decoder:
    """What both drafters are built on: the layers `mtp.0`, `mtp.1`, ..., and the last one's head and norm."""

    def __init__(self, load: WeightLoader, spec: DecoderSpec) -> None:
        hidden_size = spec.hidden_size
        last = spec.layers[-1]
        assert last.hyper_connections is not None
        self.kernels = load.kernels
        self.hc_mult = last.hyper_connections.hc_mult

        self.rope = RotaryEmbedding(load.kernels, spec.layers)
        self.layers = [
            HyperConnectionLayer(load, f"mtp.{index}", layer, hidden_size) for index, layer in enumerate(spec.layers)
        ]
        last_name = f"mtp.{spec.num_layers - 1}"
        self.hc_head = HyperHead(load, f"{last_name}.hc_head", last.hyper_connections, hidden_size)
        self.norm = load.norm(f"{last_name}.norm", hidden_size)

    def run(self, streams: Tensor, caches: Sequence[KvCache], shared: LayerPass) -> Tensor:
        for layer, cache in zip(self.layers, caches, strict=True):
            streams = layer.run(streams, [cache], shared)
        return streams


class DeepseekV4Backbone(BlockBackbone):
    """DeepSeek-V4's DSpark backbone. Every block position sees the window before the anchor, and the whole block."""

    def __init__(self, load: WeightLoader, block: BlockSpec) -> None:
        decoder = _Decoder(load, block.decoder)
        super().__init__(load, block)
        for index in range(block.decoder.num_layers):  # the embedding and the head are the target's
            load.weights.skip(f"mtp.{index}.emb.", f"mtp.{index}.head.")

        self.hc_mult = decoder.hc_mult
        self._context_pass = load.kernels.fuse(partial(_context_pass, decoder, self.fc, self.context_norm))
        self._block_pass = load.kernels.fuse(partial(_block_pass, decoder))

    def cache_context(self, batch: DraftBatch) -> None:
        means = [tap.unflatten(1, (self.hc_mult, -1)).mean(1) for tap in batch.taps]  # each [rows, hidden]
        self._context_pass(torch.cat(means, dim=1), batch.rows.layout, tuple(batch.caches))

    def run_block(self, batch: DraftBatch, embedded: Tensor) -> BlockStates:
        rows = self._block_rows(batch)
        causal = rows.causal.layout
        # A layout's positions place each row's window. The whole block shares the one that ends before the anchor.
        window_ends = (rows.anchors - 1).clamp(min=0)
        layout = replace(causal, positions=window_ends, key_end=rows.block_ends())
        streams = embedded.flatten(0, 1).repeat(1, self.hc_mult)
        collapsed, normed = self._block_pass(streams, layout, causal.positions, tuple(batch.caches))

        # Unlike a dense drafter's, the confidence head reads the states before the final norm.
        return BlockStates(
            for_logits=self._by_block_position(normed), for_confidence=self._by_block_position(collapsed)
        )


def _context_pass(
    decoder: _Decoder, fc: Linear, context_norm: Norm, taps: Tensor, layout: AttentionLayout, caches: Sequence[KvCache]
) -> tuple[()]:
    """Caches each layer's vectors for the rows of `taps`, which holds all taps side by side. It is a fused pass."""
    shared = LayerPass(decoder.kernels, decoder.rope, layout)
    context = decoder.kernels.rms_norm(fc(taps), context_norm)
    for layer, cache in zip(decoder.layers, caches, strict=True):
        layer.attention.fill_window(context, cache, shared)
    return ()


def _block_pass(
    decoder: _Decoder, streams: Tensor, layout: AttentionLayout, positions: Tensor, caches: Sequence[KvCache]
) -> tuple[Tensor, Tensor]:
    """Returns a block's `[rows, hidden]` states, before the final norm and after it. It is a fused pass.

    The layout's positions place the window, and `positions` are the true ones.
    """
    shared = LayerPass(decoder.kernels, decoder.rope, layout, rope_positions=positions)
    collapsed = decoder.hc_head(decoder.run(streams, caches, shared))
    return collapsed, decoder.kernels.rms_norm(collapsed, decoder.norm)


class DeepseekV4MtpDrafter(AutoregressiveDrafter):
    """DeepSeek-V4's one MTP module, fed its own output again and again.

    The states that it takes and gives are `[rows, hc_mult * hidden]`, and have not been through a final norm.
    """

    def __init__(
        self, load: WeightLoader, spec: DecoderSpec, names: MtpNames, *, target: Target, sampler: SpecSampler
    ) -> None:
        super().__init__(sampler)
        self.decoder = _Decoder(load, spec)
        self._run_layers = load.kernels.fuse(_MtpLayers(load, self.decoder, names, spec.hidden_size))
        self.vocabulary = DraftVocabulary(
            load, target, spec, spec.vocab_size, embedding=names.embedding, head=names.head
        )
        load.weights.check_all_read(f"{names.layer}.")

    @staticmethod
    def check_tensors(load: WeightLoader, spec: DecoderSpec, names: MtpNames) -> None:
        """Reads all of the module but its embedding and its head, for which the target has to be loaded."""
        _MtpLayers(load, _Decoder(load, spec), names, spec.hidden_size)

    def ingest(self, batch: DraftBatch) -> Tensor:
        rows = Batch(batch.next_tokens(), batch.rows.layout)
        return self.advance(batch, rows, batch.taps[0])[batch.last_rows]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.logits(self.decoder.hc_head(hidden), self.decoder.norm)

    def advance(self, batch: DraftBatch, rows: Batch, hidden: Tensor) -> Tensor:
        embedded = self.vocabulary.embed(rows.tokens)
        vectors = hidden.view(-1, embedded.shape[1])  # [rows * hc_mult, hidden]
        (states,) = self._run_layers(embedded, vectors, rows.layout, tuple(batch.caches))
        return states


class _MtpLayers:
    """The MTP module between its embedding and its head, as a fused pass."""

    def __init__(self, load: WeightLoader, decoder: _Decoder, names: MtpNames, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.decoder = decoder
        self.token_norm = load.norm(names.token_norm, hidden_size)
        self.state_norm = load.norm(names.state_norm, hidden_size)
        self.token_projection = load.linear(f"{names.layer}.e_proj", hidden_size, hidden_size)
        self.state_projection = load.linear(names.projection, hidden_size, hidden_size)

    def __call__(
        self, embedded: Tensor, vectors: Tensor, layout: AttentionLayout, caches: Sequence[KvCache]
    ) -> tuple[Tensor]:
        """Returns `[rows, hc_mult * hidden]` states, for incoming ones that are `[rows * hc_mult, hidden]` vectors."""
        decoder = self.decoder
        num_rows, hidden_size = embedded.shape
        tokens = self.token_projection(embedded, norm=self.token_norm)
        vectors = self.state_projection(vectors, norm=self.state_norm)
        streams = self.kernels.torch_call(_add_tokens, vectors, tokens, shape=(num_rows, decoder.hc_mult * hidden_size))
        return (decoder.run(streams, caches, LayerPass(self.kernels, decoder.rope, layout)),)


def _add_tokens(vectors: Tensor, tokens: Tensor) -> Tensor:
    """Adds each row's token to all of its vectors, and returns them as `[rows, hc_mult * hidden]`."""
    num_rows, hidden_size = tokens.shape
    return (vectors.view(num_rows, -1, hidden_size) + tokens[:, None]).flatten(1)
