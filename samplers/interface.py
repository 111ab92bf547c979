"""What `SpecSampler` takes and returns: a request as it sees one, and the tensors of one step."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.kernels import Ragged
from spec_exec.models.tree import Tree


class SamplingRequest(Protocol):
    """What the sampler reads of a request, to check it and to set up its slot."""

    id: int
    tokens: list[int]  # the prompt, then the output so far
    prompt_len: int
    seed: int
    params: SamplingParams


class SampledRequest(SamplingRequest, Protocol):
    """A request that `SpecSampler.update_requests` can hand its tokens to."""

    @property
    def num_predicted(self) -> int:
        """The number of drafts in this step that came from its `prediction`, which the mode's length does not cap."""

    def commit(self, tokens: list[int]) -> None:
        """Takes one step's accepted drafts and the token after them. A token of -1 means non-finite logits."""


class SlotSettings(NamedTuple):
    """A request's sampling settings, as the plain numbers that the device keeps in its slot."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float  # 1 is off
    min_p: float  # 0 is off
    seed: int
    is_thinking: bool  # whether its text ends inside a thinking phase; only relaxed acceptance reads this


@dataclass(frozen=True, slots=True)
class Verification:
    """The drafts that one step verifies, and which request each row of the step's logits belongs to.

    A request's row 0 is that of its anchor, the newest committed token, and its row j is that of its draft j. Each row
    yields the token that follows it.
    """

    slots: Tensor  # [requests]
    anchors: Tensor  # [requests] the anchor's position
    rows: Ragged  # a request has one more row than drafts, or none if it is in the middle of its prompt
    drafts: Tensor  # [requests, max_total_draft_tokens]; wider only for a long prediction
    tree: Tree | None = None  # how the drafts branch; `None` if they are a chain
    max_predicted: int = 0  # the most drafts that any request has from its `prediction`

    def yielded_positions(self) -> Tensor:
        """Returns the `[rows]` positions of the tokens that the rows yield: each is one past its row's own."""
        rows = self.rows
        depths = rows.offset if self.tree is None else self.tree.depths[rows.sequence, rows.offset]
        return self.anchors[rows.sequence] + depths + 1


@dataclass(frozen=True, slots=True)
class SampleState:
    """The tokens that each request gains in one step: its accepted drafts, then one token of the target's own."""

    tokens: Tensor  # [requests, max_draft_len + 1]; wider only for a long prediction
    counts: Tensor  # [requests] how many leading `tokens` are valid; 0 for a request without rows
    path: Tensor | None = None  # in a tree, the node that yielded each of `tokens`


class DraftDraw(NamedTuple):
    """One draft token for each row of a drafter's logits."""

    tokens: Tensor  # [rows]
    probs: Tensor | None  # [rows, vocab] the distribution that each was drawn from; under rejection sampling only
    confidences: Tensor | None  # [rows] how clearly each won its draw, from 0 to 1; for the planner only
