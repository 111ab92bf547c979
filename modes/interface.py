"""The contract between the executor and a speculative mode. docs/writing-a-mode.md is its guide.

    start-up        Mode(config, setup)            checks the options, and states its ModeNeeds
                    mode.load_drafter(...)         returns a Drafter, which runs on the device
                    mode.create_host_drafter()     returns a HostDrafter, which runs on token lists

    in a step       target forward -> accept -> commit -> Drafter.ingest -> Drafter.propose
    between steps   HostDrafter.observe -> HostDrafter.propose

A mode supplies either kind of drafter, or both. It only guesses: the next step verifies its drafts, so a wrong one
costs time and never changes the output.

A *row* is one token's line in a flat batch. The *anchor* is a request's newest committed token, which its drafts
follow. A *tap* is a hidden state of the target that a drafter reads.
"""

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
from spec_exec.kernels import Kernels, KvCache, KvShape, StateCache, StateShape, WeightFormat
from spec_exec.models.batch import Batch, Sequences
from spec_exec.models.target import Target
from spec_exec.samplers import DraftDraw, RelaxedAcceptance, SpecSampler

logger = logging.getLogger(__name__)

Ingested = TypeVar("Ingested")
"""Whatever a drafter's `ingest` hands to its `propose`, such as each request's newest hidden state."""

GoOn = Callable[[Sequence[float]], bool]
"""A callback that takes each request's confidence in its newest draft, and says if a deeper one is worth its time."""


@dataclass(frozen=True)
class ModeSetup:
    """What a mode is told at start-up: the target, as far as it is known before its weights are fetched."""

    checkpoint: Checkpoint  # the target's
    spec: TargetSpec
    tokenizer: "Tokenizer | None"
    kernels: Kernels
    max_batch_size: int
    page_size: int  # tokens in one page of the KV cache
    route: Route | None = None  # the drafter's checkpoint, for a mode that has a `checkpoint_kind`
    # The ranks over which the target is sharded. Each runs the drafter, and rank 0's drafts are used.
    group: Group = ALONE


@dataclass(frozen=True, kw_only=True)
class ModeNeeds:
    """Everything that the executor has to provide for a mode. It is known before any weight is read."""

    # The drafts.
    max_draft_len: int  # how many one step may accept: the length of a chain, or the depth of a tree
    max_total_draft_tokens: int  # how many the sampler has room for: at least as many as one step verifies
    tree: bool = False  # whether they come with `Drafts.parents`
    leaves: bool = False  # whether its drafter, which drafts a chain, has `Drafter.propose_with_leaves`
    relaxed: RelaxedAcceptance | None = None  # a lossy acceptance rule; the one way for a mode to change the output

    # The target layers whose inputs the drafter reads. Those states are gone after a step, so a mode with taps ingests
    # the target's own rows on every step. One without reads only tokens, so it may fall behind and catch up later.
    taps: tuple[int, ...] = ()

    # The drafter's memory.
    kv_layers: tuple[KvShape, ...] = ()  # its KV caches, which are paged like the target's, under the same page table
    state_layers: tuple[StateShape, ...] = ()  # its recurrent layers, which only a mode without taps may have
    draft_width: int = 0  # the cache positions that drafting writes, counted from the anchor
    lookahead: int = 0  # how many later tokens a position's drafter KV depends on
    page_state: int = 0  # how many floats it keeps with each page
    weight_bytes: int = 0  # the memory to set aside for its weights, on each rank

    # A drafter of the target's own shape may use the target's KV caches in place of `kv_layers`. It then ingests only
    # the anchor. It must write nothing before the anchor; what it writes from there on, the target overwrites.
    shares_target_kv: bool = False

    @property
    def max_drafts(self) -> int:
        """The most drafts that one step verifies for a request. A chain leaves any further room unused."""
        return self.max_total_draft_tokens if self.tree else self.max_draft_len

    @property
    def may_branch(self) -> bool:
        """Whether a step may have to verify a tree."""
        return self.tree or self.leaves

    @property
    def overhang(self) -> int:
        """The cache positions to reserve past a request's last token.

        With them, blocks and trees keep their full width until the request ends.
        """
        tree_nodes = self.max_total_draft_tokens if self.tree else 0
        return max(self.draft_width, tree_nodes)


class Mode(ABC):
    """A way of drafting, registered under its `decoding_type` in the `spec_exec.modes` entry-point group."""

    config_class: ClassVar[type[DecodingBaseConfig]]  # its fields are the keys of `speculative_config`
    # Set by the modes whose formats routing knows, which then find their checkpoint in `ModeSetup.route`.
    checkpoint_kind: ClassVar[DrafterKind | None] = None
    needs: ModeNeeds
    weight_format: WeightFormat | None = None  # what its drafter's floats are rounded to, for start-up to report

    @abstractmethod
    def __init__(self, config: Any, setup: ModeSetup) -> None:
        """Checks `config`, an instance of `config_class`, against the target, and sets `needs`.

        It refuses what cannot work with a `ConfigError`. It reads no weights, so that `spec-exec inspect` needs none.
        """

    def check_tensors(self) -> None:  # noqa: B027
        """Raises the error that `load_drafter` would for a faulty checkpoint, before a large target is loaded."""

    def load_drafter(self, target: Target, sampler: SpecSampler) -> "Drafter[Any] | None":
        """Loads the drafter that runs on the device, if the mode has one."""
        return None

    def create_host_drafter(self) -> "HostDrafter | None":
        """Returns the drafter that runs on the host, if the mode has one."""
        return None

    def describe(self) -> dict[str, Any]:
        """Returns facts about how the checkpoint was read, which `spec-exec inspect` prints."""
        return {}

    def alternatives(self) -> list[dict[str, Any]]:
        """Returns changes to the config, which `spec-exec inspect --probe` tries when few drafts are accepted."""
        return []


@dataclass(frozen=True, slots=True)
class DraftBatch:
    """A `Drafter`'s input: the requests that it serves in one step, after that step's tokens were committed."""

    sequences: Sequences  # the requests' slots and pages; it also lays out any further rows that the drafter runs

    # What to ingest.
    rows: Batch  # the committed rows that the drafter has not seen; the other rows are padding
    taps: tuple[Tensor, ...]  # each [rows, features]: the target's states for those rows, as `ModeNeeds.taps` asks
    start: Tensor  # [requests] the position of each request's first row
    end: Tensor  # [requests] one past the position of its last row
    last_rows: Tensor  # [requests] the index in `rows` of its last row

    # What to draft.
    anchors: Tensor  # [requests] the anchor's position; the draft at depth d is for position `anchors + d`
    draft_len: int  # the deepest that any request drafts; 0 if `propose` will not be called
    draft_lens: Tensor  # [requests] how deep each request drafts; 0 for one that only ingests

    # The drafter's own memory.
    caches: Sequence[KvCache]  # one for each of `ModeNeeds.kv_layers`, or the target's if it shares those
    page_state: Tensor  # [pages + 1, `ModeNeeds.page_state`]; the last entry belongs to padding

    go_on: GoOn | None = None  # the planner's rule, which `stops_after` asks; always None in a graph
    states: Sequence[StateCache] = ()  # as `caches`, for `ModeNeeds.state_layers`

    def stops_after(self, draw: DraftDraw) -> bool:
        """Returns whether drafting should end with `draw`, because a deeper draft is not worth its time.

        It is for a drafter that `stops_early`, and is the one place where a drafter may branch on data.
        """
        if self.go_on is None or draw.confidences is None:
            return False
        return not self.go_on(draw.confidences.tolist())

    def anchor_tokens(self) -> Tensor:
        """Returns each request's newest committed token, as `[requests]`."""
        return self.sequences.state.read_tokens(self.sequences.slots, self.anchors)

    def next_tokens(self) -> Tensor:
        """Returns the token after each row's own, as `[rows]`. A mode that reads them declares a `lookahead` of 1."""
        layout = self.rows.layout
        slots = self.sequences.slots[layout.sequence]
        return self.sequences.state.read_tokens(slots, layout.positions + 1)


class Leaves(NamedTuple):
    """A second guess beside each draft of a chain. Nothing follows one, so it takes no pass of the drafter."""

    tokens: Tensor  # [requests, drafts]
    confidences: Tensor  # [requests, drafts] the probability that each is right, if the draft beside it is wrong


class Drafts(NamedTuple):
    """A `Drafter`'s output: a chain or a tree of guesses for each request, for the next step to verify."""

    tokens: Tensor  # [requests, drafts], in the target's vocabulary
    lengths: Tensor  # [requests] how many of each request's `tokens` count
    # [requests, drafts, vocab] the distributions that `draw_drafts` drew from; None if nothing was left to chance.
    probs: Tensor | None = None
    # [requests] how many leading drafts have drafter KV that stays valid if they are accepted; None for none.
    num_cached: Tensor | None = None
    # [requests, drafts] for a tree: 0 for the anchor, or j for the j-th draft, which must be an earlier one.
    parents: Tensor | None = None
    # [requests, drafts] the probability that each draft is accepted, given that all before it are.
    confidences: Tensor | None = None

    @classmethod
    def chain(cls, batch: DraftBatch, draws: Sequence[DraftDraw]) -> "Drafts":
        """Builds each request's chain from one draw for each depth. The draws may stop short of `batch.draft_len`."""
        return cls(
            tokens=torch.stack([draw.tokens for draw in draws], dim=1),
            lengths=batch.draft_lens.clamp(max=len(draws)),
            probs=_stack_depths([draw.probs for draw in draws]),
            confidences=_stack_depths([draw.confidences for draw in draws]),
        )


class Drafter(ABC, Generic[Ingested]):
    """A drafter that runs on the device, inside the step, on all requests at once.

    A GPU replays the step as one graph, so a drafter must read no value back to the host, and take no branch on one.
    """

    stops_early: ClassVar[bool] = False  # whether it asks `DraftBatch.stops_after` between its passes

    @abstractmethod
    def ingest(self, batch: DraftBatch) -> Ingested:
        """Puts `batch.rows` into the drafter's cache. The result goes to `propose`, if this step drafts."""

    @abstractmethod
    def propose(self, batch: DraftBatch, ingested: Ingested) -> Drafts:
        """Drafts `batch.draft_len` deep. A request whose `draft_lens` is 0 must write nothing to the cache."""

    def propose_with_leaves(self, batch: DraftBatch, ingested: Ingested) -> tuple[Drafts, Leaves]:
        """Does what `propose` does, and adds a second guess at each depth, for a mode whose needs have `leaves`.

        It is called in place of `propose` where the planner can give leaves a row, and so never in a graph.
        """
        raise NotImplementedError(f"{type(self).__name__} has no leaves, but its mode's needs say that it has")


class HostDrafter(ABC):
    """A drafter that runs on the host, between steps, on lists of tokens. Its drafts may replace a `Drafter`'s."""

    @abstractmethod
    def observe(self, request_id: int, tokens: Sequence[int], cache_salt: str | None) -> None:
        """Takes all of a request's committed tokens, prompt included. It is called whenever they have grown.

        Text may be shared only between requests with the same `cache_salt`.
        """

    @abstractmethod
    def propose(self, request_id: int, draft_len: int) -> list[int]:
        """Returns at most `draft_len` tokens to follow the request's text, or none if there is no good guess."""

    def match_length(self, request_id: int) -> int:
        """Returns how many tokens of the text matched, as evidence for the drafts that `propose` has just returned.

        The planner learns what each length is worth.
        """
        return 1

    @abstractmethod
    def finish(self, request_id: int) -> None:
        """Notes that a request has ended. It may never have been observed."""


def chain_length(config: DecodingBaseConfig, default: int, wire_drafts: int | None = None) -> int:
    """Returns the draft length of a mode that drafts one chain: the configured one, or else `default`.

    It warns of a `max_total_draft_tokens` that has no effect. `wire_drafts` is a further value to let pass, for a mode
    that gives the sampler room for more drafts than its chain has.
    """
    length = config.resolve_draft_len(default)
    if config.max_total_draft_tokens not in (None, length, wire_drafts):
        logger.warning(
            "speculative_config.max_total_draft_tokens (%d) has no effect: %s drafts a chain of %d.",
            config.max_total_draft_tokens,
            config.decoding_type,
            length,
        )
    return length


def _stack_depths(by_depth: Sequence[Tensor | None]) -> Tensor | None:
    """Stacks an optional field of the draws, which all have or all lack, as `[requests, drafts, ...]`."""
    present = [values for values in by_depth if values is not None]
    return torch.stack(present, dim=1) if present else None
