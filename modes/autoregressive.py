"""The drafting loop of modes that take one forward pass per draft."""

from abc import abstractmethod

import torch
from torch import Tensor

from spec_exec.models.batch import Batch
from spec_exec.modes.interface import DraftBatch, Drafter, Drafts
from spec_exec.samplers import SpecSampler


class AutoregressiveDrafter(Drafter[Tensor]):
    """`ingest` returns each request's newest hidden state, `[requests, hidden]`, which yields its first draft."""

    def __init__(self, sampler: SpecSampler) -> None:
        self.sampler = sampler

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def advance(self, batch: DraftBatch, rows: Batch, hidden: Tensor) -> Tensor:
        """The next hidden states, from one row per request that holds the draft drawn from `hidden`."""

    def propose(self, batch: DraftBatch, ingested: Tensor, draft_len: int) -> Drafts:
        slots, hidden, draws = batch.sequences.slots, ingested, []
        sequence = torch.arange(len(slots), device=slots.device)
        for depth in range(1, draft_len + 1):
            positions = batch.anchors + depth
            draws.append(self.sampler.draw_drafts(self.logits(hidden), slots, positions))
            if depth < draft_len:  # nothing follows the last draft, so it is never fed back
                rows = batch.sequences.causal_rows(draws[-1].tokens, sequence, positions, depth < batch.draft_lens)
                hidden = self.advance(batch, rows, hidden)
        probs = [draw.probs for draw in draws if draw.probs is not None]
        return Drafts(
            tokens=torch.stack([draw.tokens for draw in draws], dim=1),
            lengths=batch.draft_lens,
            probs=torch.stack(probs, dim=1) if probs else None,
            num_cached=(batch.draft_lens - 1).clamp(min=0),
        )
