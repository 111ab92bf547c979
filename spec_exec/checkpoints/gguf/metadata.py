"""`Metadata`: the keys and values at the start of a GGUF file."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from spec_exec.errors import CheckpointError

T = TypeVar("T")
STRING_LENGTH = struct.Struct("<Q")  # it comes before each string's UTF-8


@dataclass(frozen=True)
class StringArray:
    """An array of strings, kept as the file's bytes. As Python objects, a vocabulary is several times as large."""

    count: int
    data: bytes

    def __iter__(self) -> Iterator[str]:
        end = 0
        for _ in range(self.count):
            (length,) = STRING_LENGTH.unpack_from(self.data, end)
            start = end + STRING_LENGTH.size
            end = start + length
            yield self.data[start:end].decode(errors="replace")

    def __repr__(self) -> str:
        return f"{self.count} strings"


class Metadata:
    """The values under one prefix, each checked against the type that its reader expects.

    A value is a bool, an int, a float, a str, a `StringArray`, or a NumPy array of numbers. The keys that have been
    asked for are remembered, so that a setting which nothing has honoured can be refused.
    """

    def __init__(self, model_name: str, values: Mapping[str, Any], prefix: str = "") -> None:
        self.model_name = model_name
        self.prefix = prefix
        self._values = values
        self._asked: set[str] = set()

    def under(self, prefix: str) -> "Metadata":
        """Returns the values whose keys start with `prefix` and a dot. They are asked for without it."""
        return Metadata(self.model_name, self._values, f"{self.prefix}{prefix}.")

    @overload
    def get(self, key: str, kind: type[T]) -> T | None: ...

    @overload
    def get(self, key: str, kind: type[T], default: T) -> T: ...

    def get(self, key: str, kind: type[T], default: T | None = None) -> T | None:
        """Returns a value, or `default` if the file does not have the key."""
        self._asked.add(key)
        value = self._values.get(self.prefix + key, default)
        if kind is float and isinstance(value, int):
            value = float(value)
        if value is not None and not isinstance(value, kind):
            raise self.unsupported(key)
        return value

    def require(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            raise CheckpointError(f"{self.model_name} lacks the key {self.prefix}{key}. Convert the model again.")
        return value

    def unasked(self) -> dict[str, Any]:
        """Returns the values that nothing has asked for, by their keys."""
        own = {
            key.removeprefix(self.prefix): value for key, value in self._values.items() if key.startswith(self.prefix)
        }
        return {key: value for key, value in own.items() if key not in self._asked}

    def unsupported(self, key: str, remedy: str = "Use the model's safetensors checkpoint.") -> CheckpointError:
        """Returns the error for a value that cannot be honoured."""
        value = " ".join(str(self._values.get(self.prefix + key, "nothing")).split())[:80]
        return CheckpointError(
            f"{self.model_name} sets {self.prefix}{key} to {value}, which is not supported. {remedy}"
        )
