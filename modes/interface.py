"""What the executor knows of a speculative mode."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters.routing import DrafterKind, Route
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.distributed.group import ALONE, Group
from spec_exec.kernels import Kernels, KvCache, KvShape
from spec_exec.models.batch import Batch, Sequences
from spec_exec.models.target import Target
from spec_exec.samplers import DraftDraw, RelaxedAcceptance, SpecSampler

logger = logging.getLogger(__name__)

Ingested = TypeVar("Ingested")

GoOn = Callable[[Sequence[float]], bool]
"""Takes each request's confidence in its newest draft, and says whether a deeper one is worth its time."""


@dataclass(frozen=True, kw_only=True)
class ModeNeeds:
    """All that the executor has to provide for a mode, known before any weight is read."""

    max_draft_len: int  # drafts that one step may accept
    max_total_draft_tokens: int  # drafts that the sampler has room for
    tree: bool = False  # drafts come with parents
    relaxed: RelaxedAcceptance | None = None
    # A mode with taps ingests the target's own rows on every step. One without reads tokens, and so may lag.
    taps: tuple[int, ...] = ()
    kv_layers: tuple[KvShape, ...] = ()  # paged like the target's, under the same page table
    draft_width: int = 0  # cache positions that drafting writes, counted from the anchor
    lookahead: int = 0  # how many later tokens a position's drafter KV depends on
    page_state: int = 0  # floats that the drafter keeps with each page
    weight_bytes: int = 0

    @property
    def max_drafts(self) -> int:
        """That one step verifies. A chain never fills a wider wire."""
        return self.max_total_draft_tokens if self.tree else self.max_draft_len

    @property
    def overhang(self) -> int:
        """Cache positions past a request's last token. With them, blocks and trees keep their width to the end."""
        return max(self.draft_width, self.max_total_draft_tokens if self.tree else 0)


@dataclass(frozen=True)
class ModeSetup:
    """The target, as far as it is known before its weights are fetched."""

    checkpoint: Checkpoint
    spec: TargetSpec
    tokenizer: "Tokenizer | None"
    kernels: Kernels
    max_batch_size: int
    page_size: int
    route: Route | None = None  # the drafter's checkpoint, for a mode that has a `checkpoint_kind`
    group: Group = ALONE  # the ranks that share the target. Each runs the drafter, and rank 0's drafts are used


@dataclass(frozen=True, slots=True)
class DraftBatch:
    """The requests that a drafter serves in one step, after that step's tokens were committed."""

    sequences: Sequences
    rows: Batch  # committed rows that the drafter has not seen; the rest is padding
    taps: tuple[Tensor, ...]  # the target's states for those rows
    start: Tensor  # [requests] position of each one's first row
    end: Tensor  # [requests] one past its last
    last_rows: Tensor  # [requests] index of each one's newest row
    anchors: Tensor  # [requests] position of the newest committed token
    draft_len: int  # the deepest that any request drafts; 0 if `propose` will not be called
    draft_lens: Tensor  # [requests] how deep each one drafts; 0 for a request that only ingests
    caches: Sequence[KvCache]
    page_state: Tensor  # [pages + 1, `ModeNeeds.page_state`]; the last row is padding's
    go_on: GoOn | None = None  # never in a step that is captured

    def stops_after(self, draw: DraftDraw) -> bool:
        """For a drafter that `stops_early`: the one place where it may branch on data."""
        return self.go_on is not None and draw.confidences is not None and not self.go_on(draw.confidences.tolist())

    def anchor_tokens(self) -> Tensor:
        return self.sequences.state.read_tokens(self.sequences.slots, self.anchors)

    def next_tokens(self) -> Tensor:
        """`[rows]`: the token after each row's own. A mode that reads them declares a `lookahead` of 1."""
        layout = self.rows.layout
        return self.sequences.state.read_tokens(self.sequences.slots[layout.sequence], layout.positions + 1)


class Drafts(NamedTuple):
    tokens: Tensor  # [requests, drafts], in the target's vocabulary
    lengths: Tensor  # [requests]
    probs: Tensor | None = None  # [requests, drafts, vocab] from `draw_drafts`; None if nothing was left to chance
    num_cached: Tensor | None = None  # [requests] leading drafts whose KV stays valid if they are accepted
    parents: Tensor | None = None  # [requests, drafts]: 0 for the anchor, j for the j-th draft, which is an earlier one
    confidences: Tensor | None = None  # [requests, drafts]: the chance of each, if all before it are accepted

    @classmethod
    def chain(cls, batch: DraftBatch, draws: Sequence[DraftDraw]) -> "Drafts":
        """From one draw per depth."""
        tokens, probs, confidences = (
            None if parts[0] is None else torch.stack(parts, dim=1) for parts in zip(*draws, strict=True)
        )
        assert tokens is not None
        return cls(tokens, batch.draft_lens.clamp(max=len(draws)), probs, confidences=confidences)


class Drafter(ABC, Generic[Ingested]):
    """Drafts on the device, inside the step: it must read no value back, and take no branch on one."""

    stops_early: ClassVar[bool] = False  # it asks `DraftBatch.stops_after` between its passes

    @abstractmethod
    def ingest(self, batch: DraftBatch) -> Ingested:
        """Puts `batch.rows` into the drafter's cache. The result goes to `propose`, if this step drafts."""

    @abstractmethod
    def propose(self, batch: DraftBatch, ingested: Ingested) -> Drafts:
        """Drafts `batch.draft_len` deep. A request whose `draft_lens` is 0 must write nothing to the cache."""


class HostDrafter(ABC):
    """Drafts between steps, from token lists. Its drafts replace a `Drafter`'s."""

    @abstractmethod
    def observe(self, request_id: int, tokens: Sequence[int], cache_salt: str | None) -> None:
        """Shows a request's committed tokens, prompt included, whenever they have grown."""

    @abstractmethod
    def propose(self, request_id: int, draft_len: int) -> list[int]:
        """At most `draft_len` tokens; none if there is no good guess."""

    def match_length(self, request_id: int) -> int:
        """Follows `propose`: how many tokens bear its drafts out. The planner learns what each length is worth."""
        return 1

    @abstractmethod
    def finish(self, request_id: int) -> None:
        """The request has ended, perhaps without ever being observed."""


class Mode(ABC):
    """A plug-in, registered under its `decoding_type` in the `spec_exec.modes` entry-point group."""

    config_class: ClassVar[type[DecodingBaseConfig]]
    checkpoint_kind: ClassVar[DrafterKind | None] = None  # for the formats that routing knows
    needs: ModeNeeds

    @abstractmethod
    def __init__(self, config: Any, setup: ModeSetup) -> None:
        """Checks `config`, an instance of `config_class`, against the target and sets `needs`. Reads no weights."""

    def load_drafter(self, target: Target, sampler: SpecSampler) -> Drafter[Any] | None:
        return None

    def create_host_drafter(self) -> HostDrafter | None:
        return None

    def describe(self) -> dict[str, Any]:
        """How the checkpoint was read, for `spec-exec inspect`."""
        return {}

    def alternatives(self) -> list[dict[str, Any]]:
        """Changes to the config that `spec-exec inspect --probe` tries when few drafts are accepted."""
        return []


def chain_length(config: DecodingBaseConfig, default: int, wire_drafts: int | None = None) -> int:
    """The draft length of a mode that drafts one chain."""
    length = config.resolve_draft_len(default)
    if config.max_total_draft_tokens not in (None, length, wire_drafts):
        logger.warning(
            "speculative_config.max_total_draft_tokens (%d) has no effect: %s drafts a chain of %d.",
            *(config.max_total_draft_tokens, config.decoding_type, length),
        )
    return length
