"""The drafting loop of the modes that take one forward pass per draft."""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from spec_exec.models.batch import Batch
from spec_exec.modes.interface import DraftBatch, Drafter, Drafts
from spec_exec.samplers import SpecSampler


class AutoregressiveDrafter(Drafter[Tensor]):
    """A drafter that builds a chain by drawing a draft, feeding it back, and drawing the next.

    A subclass supplies the model, as `ingest`, `logits` and `advance`. Its `ingest` returns each request's newest
    hidden state, `[requests, hidden]`, from which the first draft is drawn.
    """

    # How far a row's token lies ahead of the row's position:
    #   0  in a language model, which keeps the KV of its accepted drafts.
    #   1  in the style of EAGLE, where the row at a position pairs the target's state there with the next token. The
    #      rows of drafts are computed again once the target's true states are known.
    shift: ClassVar[int] = 0
    stops_early = True

    def __init__(self, sampler: SpecSampler) -> None:
        self.sampler = sampler

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Returns `[rows, vocab]` logits for `[rows, hidden]` states."""

    @abstractmethod
    def advance(self, batch: DraftBatch, rows: Batch, hidden: Tensor) -> Tensor:
        """Runs one forward pass over `rows`, and returns their hidden states.

        Each row holds a draft that was drawn from the same row of `hidden`.
        """

    def propose(self, batch: DraftBatch, ingested: Tensor) -> Drafts:
        slots = batch.sequences.slots
        row_sequences = torch.arange(len(slots), device=slots.device)  # each pass has one row for each request
        hidden = ingested
        draws = []
        for depth in range(1, batch.draft_len + 1):
            draw = self.sampler.draw_drafts(self.logits(hidden), slots, batch.anchors + depth)
            draws.append(draw)
            if depth == batch.draft_len or batch.stops_after(draw):
                break  # nothing follows the last draft, so it is never fed back

            positions = batch.anchors + (depth - self.shift)
            goes_deeper = depth < batch.draft_lens  # [requests]; the other requests' rows are padding
            rows = batch.sequences.causal_rows(draw.tokens, row_sequences, positions, live=goes_deeper)
            hidden = self.advance(batch, rows, hidden)

        drafts = Drafts.chain(batch, draws)
        if self.shift == 0:
            num_fed_back = (drafts.lengths - 1).clamp(min=0)
            return drafts._replace(num_cached=num_fed_back)
        return drafts
