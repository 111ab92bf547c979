"""`BatchSettings`: what the command line adds to the requests of a batch."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    """The defaults for what a line leaves out. They are a part of the job's identity."""

    max_tokens: int | None
    seed: int  # from which each line's own is derived
    sampling: dict[str, Any]  # the other sampling flags that were given, by the names that every route has for them
    template_kwargs: dict[str, Any]
    # These two concern only plain lines.
    system: str | None
    raw: bool
