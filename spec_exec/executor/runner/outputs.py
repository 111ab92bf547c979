"""What a step hands to the host: its logits halfway, if the host asks for them, and its outputs at the end."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from spec_exec.executor.runner.slot_options import SlotOptions
from spec_exec.kernels.options import TokenScores
from spec_exec.models.target import Target
from spec_exec.modes import Drafts, Leaves


class DrafterOutputs(NamedTuple):
    """The drafter's part of a step's outputs. It has an entry for each request that the drafter served."""

    num_cached: Tensor  # positions with valid drafter KV
    drafts: Drafts | None  # for the next step; `None` if the drafter only ingested
    leaves: Leaves | None  # the host adds those that pay to the next step


class StepOutputs(NamedTuple):
    """What the host reads back after a step."""

    tokens: Tensor  # [requests, max_draft_len + 1] the accepted drafts, then the target's own token
    counts: Tensor  # [requests] how many of those there are
    paths: Tensor | None  # like `tokens`: the nodes of a tree that yielded them
    scores: TokenScores | None  # of `tokens`, in a step with options
    drafted: DrafterOutputs | None
    num_rows: Tensor  # [requests] the rows that were run
    clock: Tensor  # the device's nanoseconds at the start, before drafting, and at the end
    is_borrowed: bool = False  # it ran as a wider shape's graph, as its own has yet to be captured


class StepLogits(Protocol):
    """A step's logits, between the target's head and the sampler. The host asks only for the rows that it needs."""

    def read(self, rows: slice) -> Tensor:
        """Returns a copy of some logits. `rows` counts among the rows that yield tokens."""

    def write(self, rows: slice, values: Tensor) -> None:
        """Replaces the logits that `read` returned for the same `rows`."""

    def mask(self, rows: slice, masks: Tensor) -> None:
        """Gives the step a grammar's `[rows, words]` masks. Unlike the others, it does not wait for the device."""

    def of_prompt(self, rows: slice) -> Tensor:
        """Computes the logits of rows that yield no token. `rows` counts among all of the step's."""


HostPass = Callable[[StepLogits], None]
"""A callback in which the host masks, reads or edits a step's logits. It runs once the target's pass is queued."""


class LocalLogits(NamedTuple):
    """The `StepLogits` of a step in this process."""

    target: Target
    options: SlotOptions
    hidden: Tensor
    values: Tensor

    def read(self, rows: slice) -> Tensor:
        return self.values[rows].clone()

    def write(self, rows: slice, values: Tensor) -> None:
        self.values[rows] = values

    def mask(self, rows: slice, masks: Tensor) -> None:
        self.options.set_masks(rows, masks)

    def of_prompt(self, rows: slice) -> Tensor:
        return self.target.logits(self.hidden[rows])
