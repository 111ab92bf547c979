"""What is measured: an engine under one setting, and what one request to it gives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from spec_exec.bench.workload import Item, Workload


@dataclass
class Reply:
    """Times are on the `perf_counter` clock. What an engine does not report is `None`."""

    sent: float
    first_token: float | None = None
    last_token: float | None = None
    text: str = ""
    token_ids: list[int] | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    finish_reason: str | None = None
    error: str | None = None
    drafted: int | None = None
    accepted: int | None = None
    histogram: Sequence[int] = ()  # entry j counts the steps that verified drafts and accepted j
    draftless_steps: dict[str, int] = field(default_factory=dict)

    def note_token(self, now: float) -> None:
        self.first_token = self.first_token or now
        self.last_token = now


class Contender(ABC):
    name: str
    facts: dict[str, Any]  # for the report

    @abstractmethod
    async def ask(self, item: Item, workload: Workload, salt: str) -> Reply:
        """A failure is a reply too. Only requests with the same `salt` should share a prefix cache."""

    async def close(self) -> None:  # noqa: B027
        """Drops what belongs to the event loop."""
