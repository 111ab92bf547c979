"""What the executor knows of a speculative mode."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError
from spec_exec.kernels import Kernels, KvCache, KvShape
from spec_exec.models.batch import Batch, Sequences
from spec_exec.models.target import Target
from spec_exec.samplers import SpecSampler

Ingested = TypeVar("Ingested")


@dataclass(frozen=True, kw_only=True)
class ModeNeeds:
    """All that the executor has to provide for a mode, known before any weight is read."""

    max_draft_len: int  # drafts that one step may accept
    max_total_draft_tokens: int  # drafts that one step may verify
    # A mode with taps ingests the target's own rows on every step. One without reads tokens, and so may lag.
    taps: tuple[int, ...] = ()
    kv_layers: tuple[KvShape, ...] = ()  # paged like the target's, under the same page table
    draft_width: int = 0  # cache positions that drafting writes, counted from the anchor
    lookahead: int = 0  # how many later tokens a position's drafter KV depends on
    weight_bytes: int = 0


@dataclass(frozen=True)
class ModeSetup:
    """The target, as far as it is known before its weights are fetched."""

    checkpoint: Checkpoint
    spec: DecoderSpec
    tokenizer: "Tokenizer | None"
    kernels: Kernels
    max_batch_size: int


@dataclass(frozen=True, slots=True)
class DraftBatch:
    """The requests that a drafter serves in one step, after that step's tokens were committed."""

    sequences: Sequences
    rows: Batch  # committed rows that the drafter has not seen; the rest is padding
    taps: tuple[Tensor, ...]  # the target's states for those rows
    last_rows: Tensor  # [requests] index of each one's newest row
    anchors: Tensor  # [requests] position of the newest committed token
    draft_lens: Tensor  # [requests] drafts that will be used; 0 for a request that only ingests
    caches: Sequence[KvCache]


@dataclass(frozen=True, slots=True)
class Drafts:
    tokens: Tensor  # [requests, drafts], in the target's vocabulary
    lengths: Tensor  # [requests]
    probs: Tensor | None = None  # [requests, drafts, vocab] from `draw_drafts`; None if nothing was left to chance
    num_cached: Tensor | None = None  # [requests] leading drafts whose KV stays valid if they are accepted


class Drafter(ABC, Generic[Ingested]):
    """Drafts on the device, inside the step: it must read no value back, and take no branch on one."""

    @abstractmethod
    def ingest(self, batch: DraftBatch) -> Ingested:
        """Puts `batch.rows` into the drafter's cache. The result goes to `propose`, if this step drafts."""

    @abstractmethod
    def propose(self, batch: DraftBatch, ingested: Ingested, draft_len: int) -> Drafts:
        """`draft_len` is at least 1, and at least every entry of `batch.draft_lens`."""


class HostDrafter(ABC):
    """Drafts between steps, from token lists. Its drafts replace a `Drafter`'s."""

    @abstractmethod
    def observe(self, request_id: int, tokens: Sequence[int], cache_salt: str | None) -> None:
        """Shows a request's committed tokens, prompt included, whenever they have grown."""

    @abstractmethod
    def propose(self, request_id: int, draft_len: int) -> list[int]:
        """At most `draft_len` tokens; none if there is no good guess."""

    @abstractmethod
    def finish(self, request_id: int) -> None:
        """The request has ended, perhaps without ever being observed."""


class Mode(ABC):
    """A plug-in, registered under its `decoding_type` in the `spec_exec.modes` entry-point group."""

    config_class: ClassVar[type[DecodingBaseConfig]]
    needs: ModeNeeds

    @abstractmethod
    def __init__(self, config: Any, setup: ModeSetup) -> None:
        """Checks `config`, an instance of `config_class`, against the target and sets `needs`. Reads no weights."""

    def load_drafter(self, target: Target, sampler: SpecSampler) -> Drafter[Any] | None:
        return None

    def create_host_drafter(self) -> HostDrafter | None:
        return None


def chain_length(config: DecodingBaseConfig, default: int) -> int:
    """The draft length of a mode that drafts one chain."""
    length = config.resolve_draft_len(default)
    if config.max_total_draft_tokens not in (None, length):
        raise ConfigError(
            f"speculative_config.max_total_draft_tokens: {config.decoding_type} drafts a chain of {length}, "
            f"not a tree of {config.max_total_draft_tokens}; remove it, and set max_draft_len"
        )
    return length
