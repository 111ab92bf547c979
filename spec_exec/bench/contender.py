"""The interface to an engine that is being measured, and the record of one request to it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from spec_exec.bench.workload import Item, Workload


@dataclass
class Reply:
    """The outcome of one request, filled in as its tokens arrive. Whatever the engine does not report is `None`."""

    # Times on the `perf_counter` clock.
    sent_at: float
    first_token_at: float | None = None
    last_token_at: float | None = None

    text: str = ""
    token_ids: list[int] | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None  # prompt tokens that came from the prefix cache
    finish_reason: str | None = None
    error: str | None = None

    drafted: int | None = None  # draft tokens that were verified
    accepted: int | None = None  # draft tokens that were accepted
    histogram: Sequence[int] = ()  # entry j counts the steps that verified drafts and accepted j
    draftless_steps: dict[str, int] = field(default_factory=dict)  # steps that verified no draft, by reason

    def note_token(self, now: float) -> None:
        """Records that one or more tokens have arrived."""
        if self.first_token_at is None:
            self.first_token_at = now
        self.last_token_at = now

    @property
    def seconds_to_first_token(self) -> float:
        return (self.first_token_at or 0) - self.sent_at

    @property
    def decode_seconds(self) -> float:
        """The time from the first token to the last."""
        return (self.last_token_at or 0) - (self.first_token_at or 0)

    @property
    def decode_tokens(self) -> int:
        """The number of output tokens after the first, which comes from the prefill."""
        return self.output_tokens - 1


class Contender(ABC):
    """An engine under one setting. It is one column of the report."""

    name: str
    facts: dict[str, Any]  # how the report describes it

    @abstractmethod
    async def ask(self, item: Item, workload: Workload, salt: str) -> Reply:
        """Sends one request, and returns its reply. A failure is not raised, but returned in `Reply.error`.

        Only requests with the same `salt` should share a prefix cache.
        """

    async def close(self) -> None:  # noqa: B027
        """Releases whatever is tied to the running event loop. Each turn has a loop of its own."""
