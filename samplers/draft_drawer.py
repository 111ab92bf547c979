"""The draw of a draft from a drafter's logits. It uses only kernels, so it can end a drafter's fused pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.kernels import Filters, Kernels
from spec_exec.samplers.interface import DraftDraw


class DrawSettings(NamedTuple):
    """What a draw needs to know beside the logits. Each field is `[rows]`."""

    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    seeds: Tensor
    offsets: Tensor  # of the noise

    def along_chain(self, num_drafts: int) -> list[Self]:
        """Returns the settings for each of so many drafts in a row, of which these are the first's."""
        depths = torch.arange(num_drafts, device=self.offsets.device)
        return [self._replace(offsets=offsets) for offsets in self.offsets + depths[:, None]]


@dataclass(frozen=True, kw_only=True)
class DraftDrawer:
    """The part of `SpecSampler` that draws drafts. `run` may be a part of a fused pass, and `finish` follows it."""

    kernels: Kernels
    vocab_size: int  # the target's
    uses_rejection_sampling: bool
    with_confidences: bool

    def draw(self, logits: Tensor, settings: DrawSettings) -> DraftDraw:
        """Draws a draft from each row of a drafter's logits."""
        return self.finish(self.run(logits, settings))

    def run(self, logits: Tensor, settings: DrawSettings) -> tuple[Tensor, ...]:
        """Returns the drawn tokens, then their confidences if those are wanted, then the scores if those are."""
        logits = self.as_wide_as_target(logits)
        filters = Filters(settings.temperature, settings.top_k, settings.top_p, settings.min_p)
        scores = self.kernels.filter_logits(logits, filters)
        outputs = [self.kernels.gumbel_argmax(scores, settings.seeds, settings.offsets)]

        if self.with_confidences:
            noise_scales = settings.temperature
            if self.uses_rejection_sampling:
                # The planner drops drafts by their confidence. If that depended on the draw, the drafts that remain
                # would not follow `probs`, and the output would be biased.
                noise_scales = self.kernels.torch_call(torch.zeros_like, noise_scales)
            outputs.append(self.kernels.top_share(logits, noise_scales, settings.seeds, settings.offsets))
        if self.uses_rejection_sampling:
            outputs.append(scores)
        return tuple(outputs)

    def finish(self, outputs: Sequence[Tensor]) -> DraftDraw:
        """Returns the draw that the outputs of `run` stand for."""
        # Non-finite logits yield -1. Token 0 in its place only wastes a row: it counts as absent, or fails to match.
        return DraftDraw(
            tokens=outputs[0].clamp(min=0),
            probs=outputs[-1].softmax(-1) if self.uses_rejection_sampling else None,
            confidences=outputs[1] if self.with_confidences else None,
        )

    def second_choices(self, logits: Tensor, drafts: Tensor, settings: DrawSettings) -> tuple[Tensor, Tensor]:
        """Draws again as if a chain's drafts were banned, and returns the tokens and their confidences.

        `logits` is `[requests, depths, vocab]`, and is overwritten. `drafts` and the results are `[requests, depths]`.
        `settings` are those of the first depth.
        """
        num_depths = drafts.shape[1]
        offsets = settings.offsets[:, None] + torch.arange(num_depths, device=drafts.device)
        repeated = DrawSettings(*(values.repeat_interleave(num_depths) for values in settings))
        by_row = repeated._replace(offsets=offsets.flatten())
        others = logits.flatten(0, 1).scatter_(1, drafts.view(-1, 1), -torch.inf)
        draw = self.draw(others, by_row)
        assert draw.confidences is not None  # only the planner asks for second choices
        return draw.tokens.view_as(drafts), draw.confidences.view_as(drafts)

    def as_wide_as_target(self, logits: Tensor) -> Tensor:
        """Pads or cuts a drafter's logits to the target's width, as the two vocabularies may be padded differently."""
        rows, width = logits.shape
        missing = self.vocab_size - width
        if missing == 0:
            return logits

        def pad(values: Tensor) -> Tensor:
            return F.pad(values, (0, missing), value=-torch.inf)  # a negative amount cuts

        return self.kernels.torch_call(pad, logits, shape=(rows, self.vocab_size))
