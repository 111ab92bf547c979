"""The drafting loop of modes that take one forward pass per draft."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from spec_exec.models.batch import Batch
from spec_exec.modes.interface import DraftBatch, Drafter, Drafts
from spec_exec.samplers import SpecSampler


class AutoregressiveDrafter(Drafter[Tensor]):
    """`ingest` returns each request's newest hidden state, `[requests, hidden]`, which yields its first draft."""

    # 1 if the row at a position pairs the target's state there with the next token. Such rows are computed again
    # once the true states are known, whereas a language model keeps those of its accepted drafts.
    shift: ClassVar[int] = 0
    stops_early = True

    def __init__(self, sampler: SpecSampler) -> None:
        self.sampler = sampler

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def advance(self, batch: DraftBatch, rows: Batch, hidden: Tensor) -> Tensor:
        """The next hidden states, from rows that each hold a draft taken from that row of `hidden`."""

    def propose(self, batch: DraftBatch, ingested: Tensor) -> Drafts:
        slots = batch.sequences.slots
        hidden = ingested
        draws = []
        sequence = torch.arange(len(slots), device=slots.device)
        for depth in range(1, batch.draft_len + 1):
            draws.append(self.sampler.draw_drafts(self.logits(hidden), slots, batch.anchors + depth))
            if depth == batch.draft_len or batch.stops_after(draws[-1]):
                break  # nothing follows the last draft, so it is never fed back
            positions = batch.anchors + (depth - self.shift)
            live = depth < batch.draft_lens
            rows = batch.sequences.causal_rows(draws[-1].tokens, sequence, positions, live)
            hidden = self.advance(batch, rows, hidden)
        drafts = Drafts.chain(batch, draws)
        return drafts if self.shift else drafts._replace(num_cached=(drafts.lengths - 1).clamp(min=0))
