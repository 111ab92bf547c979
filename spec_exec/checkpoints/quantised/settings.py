"""`Settings`: one JSON object that says how a checkpoint is quantised, checked as it is read."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from spec_exec.errors import CheckpointError
from spec_exec.kernels.quantised import MIN_GROUP_SIZE, WHOLE_ROW

T = TypeVar("T")
_OTHER_CHECKPOINT = (
    "Use the model's 16-bit checkpoint, with quantization: int4 or int8 to shrink it, "
    "or one in a format that docs/quantisation.md lists."
)
_MAX_QUOTED = 80  # characters of a value in a message


@dataclass(frozen=True)
class Settings:
    """A checkpoint's quantisation settings, or an object inside them. A null counts as an absent key."""

    checkpoint_name: str
    format_name: str  # as messages and `inspect` give it
    values: Mapping[str, Any]

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        return replace(self, values=values)

    def spelling(self, *keys: str) -> str:
        """Returns whichever of a setting's names is used here, or else the first."""
        return next((key for key in keys if self.get(key) is not None), keys[0])

    def choice(self, key: str, allowed: Sequence[T], default: T | None = None) -> T:
        """Returns a setting that must be one of `allowed`, in any case. Without a default, it must be there."""
        value = default if self.get(key) is None else self.get(key)
        for candidate in allowed:
            if str(candidate).lower() == str(value).lower():
                return candidate
        raise self.bad_value(key, f"Its {key} must be {' or '.join(json.dumps(each) for each in allowed)}.")

    def flag(self, key: str, *, default: bool) -> bool:
        return self.choice(key, (True, False), default)

    def group_size(self, key: str) -> int:
        """Returns how many inputs share a scale. The files' -1 is `WHOLE_ROW`."""
        size = self.get(key)
        if size == -1:
            return WHOLE_ROW
        if not _is_group_size(size):
            raise self.bad_value(key, f"Its {key} must be a multiple of {MIN_GROUP_SIZE}, or -1.")
        return int(size)

    def block(self, key: str) -> tuple[int, int]:
        """Returns how many outputs and inputs share a scale."""
        match self.get(key):
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return rows, columns
        raise self.bad_value(key, f"Its {key} must be two positive sizes.")

    def names(self, *keys: str) -> list[str]:
        """Returns the module names or patterns in all of these lists."""
        names = []
        for key in keys:
            listed = self.get(key) or []
            if not isinstance(listed, list) or not all(isinstance(name, str) for name in listed):
                raise self.bad_value(key, f"Its {key} must be a list of names.")
            names += listed
        return names

    def section(self, key: str) -> Self:
        """Returns the object under a key, which is empty if there is none."""
        values = self.get(key) or {}
        if not isinstance(values, dict):
            raise self.bad_value(key, f"Its {key} must be an object.")
        return self.with_values(values)

    def sections(self, key: str) -> dict[str, Self]:
        """Returns each of the objects in the object under a key."""
        outer = self.section(key)
        return {name: outer.section(name) for name in outer.values}

    def regex(self, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise self.refusal(f"with the pattern {pattern}", f"That is no regular expression: {error}.") from None

    def refuse_if_set(self, *keys: str) -> None:
        """Refuses settings that change what the layers compute, such as a rotation of their inputs."""
        for key in keys:
            if self.get(key):
                raise self.bad_value(key)

    def refuse_unknown(self, known: Collection[str]) -> None:
        """Refuses any other key that is switched on, since it could change what the weights mean."""
        for key, value in self.values.items():
            if value and key not in known:
                hint = "If that key only records how the model was made, remove it from a local copy."
                raise self.refusal(f"with the unknown setting {key}", hint)

    def bad_value(self, key: str, hint: str = "") -> CheckpointError:
        if self.get(key) is None:
            return self.refusal(f"without {key}", hint)
        return self.refusal(f"with {key} {json.dumps(self.get(key))[:_MAX_QUOTED]}", hint)

    def refusal(self, detail: str = "", hint: str = "") -> CheckpointError:
        """Returns the error for a format that cannot be read. `detail` follows its name, as in "with bits 3"."""
        described = f"{self.format_name} {detail}".strip()
        cause = f"{self.checkpoint_name} is in the quantised format {described}, which cannot be read."
        return CheckpointError(" ".join(filter(None, [cause, hint, _OTHER_CHECKPOINT])))


def _is_group_size(size: object) -> bool:
    return isinstance(size, int) and 0 < size < WHOLE_ROW and size % MIN_GROUP_SIZE == 0
