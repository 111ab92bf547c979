"""The multi-token prediction modules of DeepSeek-V3, GLM-4.5 and Qwen, and the two ways to draft with them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.mtp import MtpNames
from spec_exec.kernels import KvCache, TreeMask
from spec_exec.models.batch import Batch
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.rotary import RotaryEmbedding
from spec_exec.models.target import Target
from spec_exec.modes.common.autoregressive import AutoregressiveDrafter
from spec_exec.modes.common.vocabulary import DraftVocabulary
from spec_exec.modes.interface import DraftBatch, Drafter, Drafts
from spec_exec.samplers import SpecSampler


class MtpModule:
    """One layer of the target's kind. The states that it takes and gives have been through a final norm."""

    def __init__(self, load: WeightLoader, spec: DecoderSpec, names: MtpNames, target: Target) -> None:
        size = spec.hidden_size
        self.kernels = load.kernels
        self.rope = RotaryEmbedding(load.kernels, spec.layers)
        self.token_norm, self.state_norm, self.norm = (
            load.norm(name, size) for name in (names.token_norm, names.state_norm, names.norm)
        )
        self.projection = load.linear(names.projection, 2 * size, size)
        self.layer = DecoderLayer(load, names.layer, spec.layers[0], size)
        self.vocabulary = DraftVocabulary(load, target, spec, spec.vocab_size, names.embedding, names.head)
        load.weights.check_all_read(f"{names.layer}.")

    def __call__(self, rows: Batch, states: Tensor, cache: KvCache) -> Tensor:
        kernels = self.kernels
        embedded = self.vocabulary.embed(rows.tokens)
        joined = torch.cat(
            [kernels.rms_norm(embedded, self.token_norm), kernels.rms_norm(states, self.state_norm)], dim=1
        )
        (rotary,) = self.rope(rows.layout)
        x = self.layer(self.projection(joined), rotary, cache, rows.layout)
        return kernels.rms_norm(x, self.norm)

    def logits(self, states: Tensor) -> Tensor:
        return self.vocabulary.logits(states)


class MtpEagleDrafter(AutoregressiveDrafter):
    """One module, fed its own output again and again."""

    shift = 1

    def __init__(self, module: MtpModule, target: Target, sampler: SpecSampler) -> None:
        super().__init__(sampler)
        self.module = module
        self.target = target

    def ingest(self, batch: DraftBatch) -> Tensor:
        rows = Batch(batch.next_tokens(), batch.rows.layout)
        return self.advance(batch, rows, self.target.final_norm(batch.taps[0]))[batch.last_rows]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.module.logits(hidden)

    def advance(self, batch: DraftBatch, rows: Batch, hidden: Tensor) -> Tensor:
        return self.module(rows, hidden, batch.caches[0])


class VanillaMtpDrafter(Drafter[list[Tensor]]):
    """Stage k, counted from 0, has a cache of its own and yields draft k + 1, as in training.

    Every stage keeps the row for token t + 1 at position t, so a page depends on just one later token. That row reads
    the previous stage's output at t - 1, which is why each page stores the outputs of its newest row. Stage k has no
    rows below position k.
    """

    def __init__(self, stages: Sequence[MtpModule], target: Target, sampler: SpecSampler) -> None:
        self.stages = stages
        self.target = target
        self.sampler = sampler

    def ingest(self, batch: DraftBatch) -> list[Tensor]:
        """Returns each stage's newest output."""
        layout = batch.rows.layout
        page_size = batch.sequences.state.page_size
        rows = Batch(batch.next_tokens(), layout)
        start = batch.start[layout.sequence]
        outputs = [self.stages[0](rows, self.target.final_norm(batch.taps[0]), batch.caches[0])]
        if len(self.stages) > 1:
            earlier_page = layout.page_table[layout.sequence, (start - 1).clamp(min=0) // page_size]
            carried = batch.page_state[earlier_page].where(start[:, None] > 0, 0).chunk(len(self.stages) - 1, dim=1)
            for stage in range(1, len(self.stages)):
                states = carried[stage - 1].where((layout.positions == start)[:, None], outputs[-1].roll(1, 0))
                outputs.append(self._run(stage, batch, rows, states))
            following = layout.positions + 1
            is_newest = rows.live & ((following % page_size == 0) | (following == batch.end[layout.sequence]))
            batch.page_state[(layout.write_slots // page_size).where(is_newest, -1)] = torch.cat(outputs[:-1], dim=1)
        return [output[batch.last_rows] for output in outputs]

    def propose(self, batch: DraftBatch, ingested: list[Tensor]) -> Drafts:
        slots, states = batch.sequences.slots, ingested[0][:, None]  # the last stage's outputs from the anchor's row on
        draws = [self.sampler.draw_drafts(self.stages[0].logits(ingested[0]), slots, batch.anchors + 1)]
        for stage in range(1, batch.draft_len):
            drafts = torch.stack([draw.tokens for draw in draws], dim=1)
            rows = batch.sequences.runs(drafts, batch.anchors, stage < batch.draft_lens)
            outputs = self._run(stage, batch, rows, states.flatten(0, 1)).view_as(states)
            logits = self.stages[stage].logits(outputs[:, -1].contiguous())
            draws.append(self.sampler.draw_drafts(logits, slots, batch.anchors + (stage + 1)))
            states = torch.cat([ingested[stage][:, None], outputs], dim=1)
        return Drafts.chain(batch, draws)

    def _run(self, stage: int, batch: DraftBatch, rows: Batch, states: Tensor) -> Tensor:
        """The positions that hold no row of this stage are hidden from all but themselves."""
        positions = rows.layout.positions
        mask = TreeMask(torch.zeros_like(positions), positions[:, None] == torch.arange(stage, device=positions.device))
        return self.stages[stage](Batch(rows.tokens, replace(rows.layout, tree=mask)), states, batch.caches[stage])
