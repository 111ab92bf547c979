"""The drafting loop of the modes that take one forward pass per draft."""

from abc import abstractmethod

import torch
from torch import Tensor

from spec_exec.kernels import AttentionLayout
from spec_exec.models.batch import Batch
from spec_exec.modes.interface import DraftBatch, Drafter, Drafts
from spec_exec.samplers import SpecSampler


class ChainLayouts:
    """The layouts of the passes that feed a chain's drafts back, each with one row for each request.

    They do not depend on the drafts, so all are worked out at once.
    """

    def __init__(self, batch: DraftBatch, first_positions: Tensor) -> None:
        """Lays out each request's rows from `first_positions`, that of the row which reads its first draft."""
        device = batch.anchors.device
        depths = torch.arange(1, batch.draft_len, device=device)[:, None]  # the last draft is never fed back
        positions = (first_positions - 1) + depths  # [depths, requests]
        goes_deeper = depths < batch.draft_lens  # the other requests' rows are padding
        requests = torch.arange(len(batch.anchors), device=device)
        self._layouts = batch.sequences.causal_layout(requests, positions, live=goes_deeper)

    def at(self, depth: int) -> AttentionLayout:
        """Returns the layout of the pass that reads the drafts of `depth`, counted from 1."""
        layouts = self._layouts
        return AttentionLayout(
            page_table=layouts.page_table,
            sequence=layouts.sequence,
            positions=layouts.positions[depth - 1],
            write_slots=layouts.write_slots[depth - 1],
            key_end=layouts.key_end[depth - 1],
            recurrence=layouts.recurrence,
        )


class AutoregressiveDrafter(Drafter[Tensor]):
    """A drafter that builds a chain by drawing a draft, feeding it back, and drawing the next.

    A subclass supplies the model, as `ingest`, `logits` and `advance`. Its `ingest` returns each request's newest
    hidden state, `[requests, hidden]`, from which the first draft is drawn.

    It is in the style of EAGLE: the row at a position pairs the target's state there with the next token. So the rows
    of drafts are computed again once the target's true states are known.
    """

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
        settings = self.sampler.draw_settings(batch.sequences.slots, batch.anchors + 1)
        layouts = ChainLayouts(batch, first_positions=batch.anchors)
        hidden = ingested
        draws = []
        for depth, own_settings in enumerate(settings.along_chain(batch.draft_len), start=1):
            draw = self.sampler.drawer.draw(self.logits(hidden), own_settings)
            draws.append(draw)
            if depth == batch.draft_len or batch.stops_after(draw):
                break  # nothing follows the last draft, so it is never fed back
            hidden = self.advance(batch, Batch(draw.tokens, layouts.at(depth)), hidden)
        return Drafts.chain(batch, draws)
