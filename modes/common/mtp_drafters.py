"""The multi-token prediction module of DeepSeek-V3 and V3.2, GLM and Qwen, and the two ways to draft with it."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.mtp import MtpNames
from spec_exec.kernels import AttentionLayout, KvCache, TreeMask
from spec_exec.models.batch import Batch
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.layer_pass import LayerPass
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.rotary import RotaryEmbedding
from spec_exec.models.target import Target
from spec_exec.modes.common.autoregressive import AutoregressiveDrafter
from spec_exec.modes.common.vocabulary import DraftVocabulary
from spec_exec.modes.interface import DraftBatch, Drafter, Drafts
from spec_exec.samplers import SpecSampler


class MtpModule:
    """One layer of the target's kind, which turns a state and the token that follows it into the next state.

    The states that it takes and gives have been through a final norm.
    """

    def __init__(self, load: WeightLoader, spec: DecoderSpec, names: MtpNames, target: Target) -> None:
        self._run_layers = load.kernels.fuse(_MtpLayers(load, spec, names))
        self.vocabulary = DraftVocabulary(
            load, target, spec, spec.vocab_size, embedding=names.embedding, head=names.head
        )
        load.weights.check_all_read(f"{names.layer}.")

    @staticmethod
    def check_tensors(load: WeightLoader, spec: DecoderSpec, names: MtpNames) -> None:
        """Reads all of the module but its embedding and its head, for which the target has to be loaded."""
        _MtpLayers(load, spec, names)

    def __call__(self, rows: Batch, states: Tensor, caches: Sequence[KvCache]) -> Tensor:
        """Returns the `[rows, hidden]` states that follow `states`, and caches the rows."""
        (next_states,) = self._run_layers(self.vocabulary.embed(rows.tokens), states, rows.layout, tuple(caches))
        return next_states

    def logits(self, states: Tensor) -> Tensor:
        return self.vocabulary.logits(states)


class _MtpLayers:
    """A module between its embedding and its head. It is a fused pass, so no torch operation may touch its tensors."""

    def __init__(self, load: WeightLoader, spec: DecoderSpec, names: MtpNames) -> None:
        hidden_size = spec.hidden_size
        self.kernels = load.kernels
        self.rope = RotaryEmbedding(load.kernels, spec.layers)
        self.token_norm = load.norm(names.token_norm, hidden_size)
        self.state_norm = load.norm(names.state_norm, hidden_size)
        self.norm = load.norm(names.norm, hidden_size)
        self.projection = load.linear(names.projection, 2 * hidden_size, hidden_size)
        self.layer = DecoderLayer(load, names.layer, spec.layers[0], hidden_size)

    def __call__(
        self, embedded: Tensor, states: Tensor, layout: AttentionLayout, caches: Sequence[KvCache]
    ) -> tuple[Tensor]:
        normed_tokens = self.kernels.rms_norm(embedded, self.token_norm)
        normed_states = self.kernels.rms_norm(states, self.state_norm)
        joined = self.kernels.concat([normed_tokens, normed_states])
        x = self.layer.run(self.projection(joined), caches, LayerPass(self.kernels, self.rope, layout))
        return (self.kernels.rms_norm(x, self.norm),)


class MtpEagleDrafter(AutoregressiveDrafter):
    """The Eagle-style drafter: one module with one cache, fed its own output again and again."""

    def __init__(self, module: MtpModule, target: Target, sampler: SpecSampler) -> None:
        super().__init__(sampler)
        self.module = module
        self.target = target

    def ingest(self, batch: DraftBatch) -> Tensor:
        rows = Batch(batch.next_tokens(), batch.rows.layout)
        target_states = self.target.final_norm(batch.taps[0])
        return self.advance(batch, rows, target_states)[batch.last_rows]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.module.logits(hidden)

    def advance(self, batch: DraftBatch, rows: Batch, hidden: Tensor) -> Tensor:
        return self.module(rows, hidden, batch.caches)


class VanillaMtpDrafter(Drafter[list[Tensor]]):
    """The drafter that works as in training: stage k, counted from 0, has a cache of its own and yields draft k + 1.

    Every stage keeps the row for token t + 1 at position t, so that a page depends on just one later token. In stage
    0, that row reads the target's state at t. In a later stage, it reads the previous stage's output at t - 1:

        position    0         1          2          3
        token       x1        x2         x3         x4
        stage 0     a0(h0)    a1(h1)     a2(h2)     a3(h3)        h is the target's state
        stage 1               b1(a0)     b2(a1)     b3(a2)
        stage 2                          c2(b1)     c3(b2)

    So stage k has no rows below position k. And a step's first row reads an output of an earlier step, which is why
    each page stores the outputs of its newest row, in the page state.
    """

    def __init__(self, stages: Sequence[MtpModule], target: Target, sampler: SpecSampler) -> None:
        self.stages = stages
        self.target = target
        self.sampler = sampler

    def ingest(self, batch: DraftBatch) -> list[Tensor]:
        """Runs every stage over the new rows, and returns each stage's newest output, as `[requests, hidden]`."""
        rows = Batch(batch.next_tokens(), batch.rows.layout)
        target_states = self.target.final_norm(batch.taps[0])
        outputs = [self.stages[0](rows, target_states, batch.caches[:1])]  # by stage, each [rows, hidden]

        if len(self.stages) > 1:
            start = batch.start[rows.layout.sequence]  # [rows]
            is_first_row = (rows.layout.positions == start)[:, None]
            for stage, stored in enumerate(self._stored_outputs(batch, start), start=1):
                one_row_earlier = outputs[-1].roll(1, dims=0)
                states = torch.where(is_first_row, stored, one_row_earlier)
                outputs.append(self._run_stage(stage, batch, rows, states))
            self._store_outputs(batch, outputs[:-1])  # no stage reads the last one's

        return [output[batch.last_rows] for output in outputs]

    def propose(self, batch: DraftBatch, ingested: list[Tensor]) -> Drafts:
        settings = self.sampler.draw_settings(batch.sequences.slots, batch.anchors + 1).along_chain(batch.draft_len)
        first_logits = self.stages[0].logits(ingested[0])
        draws = [self.sampler.drawer.draw(first_logits, settings[0])]

        # Stage k has a row for each of the k drafts so far. They read the previous stage's outputs, from its newest
        # ingested row on, as `[requests, k, hidden]`.
        states = ingested[0][:, None]
        for stage in range(1, batch.draft_len):
            drafts = torch.stack([draw.tokens for draw in draws], dim=1)
            rows = batch.sequences.runs(drafts, batch.anchors, live=stage < batch.draft_lens)
            outputs = self._run_stage(stage, batch, rows, states.flatten(0, 1)).view_as(states)

            logits = self.stages[stage].logits(outputs[:, -1].contiguous())
            draws.append(self.sampler.drawer.draw(logits, settings[stage]))
            states = torch.cat([ingested[stage][:, None], outputs], dim=1)
        return Drafts.chain(batch, draws)

    def _run_stage(self, stage: int, batch: DraftBatch, rows: Batch, states: Tensor) -> Tensor:
        """Runs a stage after the first, under a mask that hides the positions at which it has no row.

        A row is still computed at each of those, and it alone sees its key.
        """
        positions = rows.layout.positions
        tree_start = torch.zeros_like(positions)
        hidden_positions = torch.arange(stage, device=positions.device)
        mask = TreeMask(tree_start, ancestors=positions[:, None] == hidden_positions)
        masked_rows = Batch(rows.tokens, replace(rows.layout, tree=mask))
        return self.stages[stage](masked_rows, states, [batch.caches[stage]])

    def _stored_outputs(self, batch: DraftBatch, start: Tensor) -> tuple[Tensor, ...]:
        """Returns, for each stage but the last, its output just before each row's `start`: zeros if that is 0."""
        layout = batch.rows.layout
        earlier_positions = (start - 1).clamp(min=0)
        pages = layout.page_table[layout.sequence, earlier_positions // batch.sequences.state.page_size]
        stored = batch.page_state[pages].where(start[:, None] > 0, 0)
        return stored.chunk(len(self.stages) - 1, dim=1)

    def _store_outputs(self, batch: DraftBatch, outputs: list[Tensor]) -> None:
        """Stores with each page the outputs of its newest row. All other rows write to the padding's entry."""
        layout = batch.rows.layout
        page_size = batch.sequences.state.page_size
        next_positions = layout.positions + 1
        ends_page = next_positions % page_size == 0
        ends_request = next_positions == batch.end[layout.sequence]
        is_newest = batch.rows.live & (ends_page | ends_request)
        pages = (layout.write_slots // page_size).where(is_newest, -1)
        batch.page_state[pages] = torch.cat(outputs, dim=1)
