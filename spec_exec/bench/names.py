"""The names of the contenders. They follow from the flags, so they can be checked before a model is loaded."""

from collections import Counter
from collections.abc import Sequence

from spec_exec.errors import ConfigError

SPECULATIVE = "speculative"


def plain_names(control: bool) -> list[str]:
    """Returns the names of plain decoding, which runs twice if there is a control."""
    return ["plain", "plain again"] if control else ["plain"]


def fixed_name(draft_len: int) -> str:
    """Returns the name of speculation with a fixed draft length."""
    return f"fixed {draft_len}"


def local_names(*, has_drafter: bool, control: bool, fixed_lengths: Sequence[int]) -> list[str]:
    """Returns the names of the contenders that `Session.load` adds."""
    speculative_names = [SPECULATIVE, *map(fixed_name, fixed_lengths)] if has_drafter else []
    return plain_names(control) + speculative_names


def check_names(names: Sequence[str], baseline: str | None = None) -> None:
    """Raises `ConfigError` if two contenders share a name, or if none has that of the baseline."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ConfigError(
                f"Two contenders have the same name, {name}. Rename one, as in --url NAME=URL or --variant NAME=YAML."
            )
    if baseline is not None and baseline not in names:
        raise ConfigError(f"--baseline: no contender is called {baseline}. Choose from {', '.join(names)}.")
