"""The kinds of rule by which another server's flag becomes words of `spec-exec serve`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from spec_exec.errors import ConfigError

SWITCH_ON = "true"
SWITCH_OFF = "false"  # the value of a switch that is typed as `--no-NAME`


@dataclass
class Translation:
    """What the flags that have been read so far add up to."""

    words: list[str] = field(default_factory=list)  # for our own parser
    assignments: list[str] = field(default_factory=list)  # for `--set`
    speculation: dict[str, Any] = field(default_factory=dict)  # keys of vLLM's `--speculative-config`
    ignored: list[str] = field(default_factory=list)  # the flags that get a notice


@dataclass(frozen=True, kw_only=True)
class Rule:
    """The rule for a flag that asks for what is done anyway, and the base of the other rules."""

    is_switch: bool = False  # a switch takes no value

    def apply(self, flag: str, values: list[str], translation: Translation) -> None:
        """Adds the flag's meaning to `translation`. `flag` is as it was typed, and `values` is never empty."""
        if self.is_switch and values == [SWITCH_OFF]:
            translation.ignored.append(flag)


@dataclass(frozen=True)
class Renamed(Rule):
    """The rule for a flag that is one of ours, under another name or with values in another form."""

    ours: str
    convert: Callable[[str], str | None] = str  # None stands for our default

    def apply(self, flag: str, values: list[str], translation: Translation) -> None:
        text = only_value(flag, values)
        if self.is_switch:
            translation.words += [self.ours] if text == SWITCH_ON else []
            return
        try:
            value = self.convert(text)
        except ValueError as error:
            raise ConfigError(f"{flag}: {error}, but is {text}") from None
        if value is not None:
            translation.words += [self.ours, value]


@dataclass(frozen=True)
class FirstOf(Rule):
    """The rule for one of our flags that takes several values elsewhere, of which only the first matters here."""

    def apply(self, flag: str, values: list[str], translation: Translation) -> None:
        translation.words += [flag, values[0]]
        if len(values) > 1:
            translation.ignored.append(f"{flag} after its first value")


@dataclass(frozen=True)
class Assigned(Rule):
    """The rule for a flag that sets a YAML key. `convert` turns its value into YAML, or into None for the default."""

    path: str
    convert: Callable[[str], str | None] = str

    def apply(self, flag: str, values: list[str], translation: Translation) -> None:
        value = self.convert(only_value(flag, values))
        if value is not None:
            translation.assignments.append(f"{self.path}={value}")


@dataclass(frozen=True)
class Speculative(Rule):
    """The rule for a flag that sets one key of vLLM's `--speculative-config`."""

    key: str
    convert: Callable[[str], Any] = str

    def apply(self, flag: str, values: list[str], translation: Translation) -> None:
        translation.speculation[self.key] = self.convert(only_value(flag, values))


@dataclass(frozen=True)
class Ignored(Rule):
    """The rule for a flag that tunes another engine's speed or logs, and so only gets a notice."""

    def apply(self, flag: str, values: list[str], translation: Translation) -> None:
        translation.ignored.append(flag)


@dataclass(frozen=True)
class Refused(Rule):
    """The rule for a flag that would change replies or the server's role, unless it has a `neutral` value."""

    remedy: str
    neutral: tuple[str, ...] = ()

    def apply(self, flag: str, values: list[str], translation: Translation) -> None:
        neutral = (SWITCH_OFF,) if self.is_switch else self.neutral
        if any(value not in neutral for value in values):
            raise ConfigError(f"{flag}: not supported; {self.remedy}.")  # without the value, which may be a secret


def only_value(flag: str, values: list[str]) -> str:
    """Returns the value of a flag that takes exactly one."""
    if len(values) > 1:
        raise ConfigError(f"{flag}: takes one value here, but has {len(values)}; keep one.")
    return values[0]
