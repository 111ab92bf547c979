"""What the host tells the device for one step. None of it is on a device, so it can be sent to other ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

from spec_exec.samplers import SlotSettings
from spec_exec.samplers.step_options import StepOptions

Column = TypeVar("Column")

TableName = Literal[
    "tokens",
    "num_tokens",
    "max_len",
    "num_cached",
    "num_draft_cached",
    "page_table",
    "parents",
    "num_settled",
    "num_draft_settled",
    "snapshot_positions",
    "snapshots",
]
"""The name of one of `SlotState`'s tables."""


class StepInputs(NamedTuple, Generic[Column]):
    """A few integers for each request. Each column is a list on the host, and a tensor on the device."""

    slots: Column  # [requests]
    num_rows: Column  # [requests] the exact number if `max_rows` is 0, and otherwise the minimum
    max_rows: Column  # [requests] if it is not 0, `DeviceDraftBudget` chooses a number of rows up to it
    draft_slots: Column  # [drafting requests] the same as `slots` for a drafter with taps
    num_ingest_rows: Column  # [drafting requests] upper bounds
    draft_lens: Column  # [drafting requests]


class StepSizes(NamedTuple):
    """The sizes that fix the shape of every tensor in a step. Whatever the inputs leave unused is padding."""

    num_rows: int
    num_logits: int
    num_pages: int  # of the longest request
    num_ingest_rows: int
    draft_len: int
    max_predicted: int = 0  # the most drafts that a request has from its prediction
    # A step skips the work that these three rule out.
    has_prompt_rows: bool = True  # false if every request decodes, so that all its rows yield tokens
    has_options: bool = False  # true if any request has its logits edited or scored
    may_branch: bool = True  # false if the drafts to verify are known to be chains, even if the mode drafts trees


class GraphKey(NamedTuple):
    """The sizes that tell one CUDA graph from another. The context length is not one: kernels read it on the device."""

    num_requests: int
    num_rows: int
    num_ingest_rows: int
    draft_len: int
    num_logits: int
    has_options: bool = False
    has_prompt_rows: bool = False
    max_predicted: int = 0

    def covers(self, other: "GraphKey") -> bool:
        """Returns whether this key's graph can run a batch of the other key, with more padding."""
        return all(own >= theirs for own, theirs in zip(self, other, strict=True))

    def step_sizes(self, num_pages: int) -> StepSizes:
        """Returns the sizes that this key's step is captured with."""
        return StepSizes(
            num_rows=self.num_rows,
            num_logits=self.num_logits,
            num_pages=num_pages,
            num_ingest_rows=self.num_ingest_rows,
            draft_len=self.draft_len,
            max_predicted=self.max_predicted,
            has_prompt_rows=self.has_prompt_rows,
            has_options=self.has_options,
        )


class TableWrite(NamedTuple):
    """Values for one slot's row of a `SlotState` table, from `column` on."""

    table: TableName
    slot: int
    values: Sequence[int]
    column: int


class Snapshot(NamedTuple):
    """A copy of a recurrent target's states, as they are before the token at `position`."""

    position: int
    number: int  # its place among each layer's snapshots


class Admission(NamedTuple):
    """A slot's new request, as far as `SlotState` does not hold it."""

    slot: int
    num_tokens: int
    settings: SlotSettings
    options: StepOptions
    snapshot: Snapshot | None = None  # from which its states start


@dataclass(slots=True)
class SlotUpdates:
    """The changes to the slots that only the host knows of. The device applies them before the step, in this order."""

    released: list[int] = field(default_factory=list)  # slots whose request has left
    writes: list[TableWrite] = field(default_factory=list)
    window_pages: dict[int, int] = field(default_factory=dict)  # new entries of `Step.page_map`
    admitted: list[Admission] = field(default_factory=list)
    host_drafted: list[int] = field(default_factory=list)  # slots whose drafts the host has replaced

    def write(self, table: TableName, slot: int, values: Sequence[int], column: int = 0) -> None:
        """Adds a write to one of `SlotState`'s tables."""
        self.writes.append(TableWrite(table, slot, values, column))


class StepCommand(NamedTuple):
    """Everything that a `ModelRunner` needs to run one step."""

    updates: SlotUpdates
    sizes: GraphKey | StepSizes  # with a key, the step is replayed as a graph
    inputs: StepInputs[list[int]]


def padding_inputs(num_requests: int, padding_slot: int) -> StepInputs[list[int]]:
    """Returns the inputs of requests that are only padding: they have no rows, and draft nothing."""
    return StepInputs(
        slots=[padding_slot] * num_requests,
        num_rows=[0] * num_requests,
        max_rows=[0] * num_requests,
        draft_slots=[padding_slot] * num_requests,
        num_ingest_rows=[0] * num_requests,
        draft_lens=[0] * num_requests,
    )


def pad_inputs(inputs: StepInputs[list[int]], num_requests: int, padding_slot: int) -> StepInputs[list[int]]:
    """Returns the inputs with every column padded to `num_requests`."""
    padding = padding_inputs(num_requests, padding_slot)
    return StepInputs(*(column + fill[len(column) :] for column, fill in zip(inputs, padding, strict=True)))
