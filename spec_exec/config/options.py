"""The base of every option class: strict about names, and plain about what is wrong."""

import dataclasses
import difflib
import enum
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, NamedTuple, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

Location = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    Field(min_length=1),
]
"""A folder or a hub id."""


class Unsupported(NamedTuple):
    """A TensorRT-LLM option that is accepted only as `None`, or at a value that changes nothing."""

    neutral: tuple[object, ...] = ()
    remedy: str = "remove it"


class Options(BaseModel):
    """Every problem is reported at once, as a `ConfigError` with one line each."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, validate_assignment=True, arbitrary_types_allowed=True
    )

    aliases: ClassVar[Mapping[str, str]] = {}
    tuning_keys: ClassVar[frozenset[str]] = frozenset()  # cannot change results, so a notice is enough; may end in *
    unsupported: ClassVar[Mapping[str, Unsupported]] = {}

    def __init__(self, /, **given: Any) -> None:
        values: dict[str, Any] = {}
        ignored = []
        for spelling, value in given.items():
            key = self.aliases.get(spelling, spelling)
            if any(fnmatchcase(key, pattern) for pattern in self.tuning_keys):
                ignored.append(key)
            elif not self._is_default(key, value):
                value = _from_tensorrt_llm(value)
                if key in values and values[key] != value:
                    raise ConfigError(f"{key}: given twice with different values, also under an alias; keep one")
                values[key] = value
        try:
            with _one_notice(ignored):
                super().__init__(**values)
        except ValidationError as error:
            raise ConfigError("\n".join(self._describe(error))) from None

    def __setattr__(self, name: str, value: Any) -> None:
        try:
            super().__setattr__(name, value)
        except ValidationError as error:
            raise ConfigError("\n".join(self._describe(error))) from None

    @classmethod
    def coerce(cls, value: object) -> Self:
        """Accepts an instance, a mapping of its keys, or `tensorrt_llm`'s class of the same name."""
        return value if isinstance(value, cls) else cls(**as_mapping(value, cls.__name__))

    @classmethod
    def _is_default(cls, key: str, value: object) -> bool:
        if key in cls.unsupported and key not in cls.model_fields:
            neutral = cls.unsupported[key].neutral
            return value is None or (isinstance(value, str | int | float | list | dict) and value in neutral)
        field = cls.model_fields.get(key)  # `null` asks for the default, unless None has a meaning of its own
        return value is None and field is not None and type(None) not in get_args(field.annotation)

    @classmethod
    def _describe(cls, error: ValidationError) -> Iterator[str]:
        for problem in error.errors():
            path = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
            cause = problem.get("ctx", {}).get("error")
            if problem["type"] in ("extra_forbidden", "no_such_attribute"):
                yield f"{path}: {cls._describe_unknown(path, problem['input'])}"
            elif isinstance(cause, ConfigError):  # from a nested class, whose lines start with its own keys
                yield from (f"{path}.{line}" if path else line for line in str(cause).splitlines())
            elif problem["type"] == "missing":
                yield f"{path}: is required"
            else:
                message = str(cause or problem["msg"]).removeprefix("Input ")
                yield f"{path}: {message}, but is {problem['input']!r:.80}"

    @classmethod
    def _describe_unknown(cls, key: str, value: object) -> str:
        if key in cls.unsupported:
            return f"{value!r:.80} is not supported; {cls.unsupported[key].remedy}"
        close = difflib.get_close_matches(key, [*cls.model_fields, *cls.tuning_keys, *cls.unsupported], n=1)
        remedy = f"did you mean {close[0]}?" if close else f"the options are {', '.join(cls.model_fields)}"
        return f"unknown option; {remedy}"


_ignored_keys: ContextVar[list[str] | None] = ContextVar("ignored_keys", default=None)


@contextmanager
def _one_notice(ignored: list[str]) -> Iterator[None]:
    """Nested options add their keys to the notice of the outermost."""
    if (outer := _ignored_keys.get()) is not None:
        outer += ignored
        yield
        return
    token = _ignored_keys.set(ignored)
    try:
        yield
    finally:
        _ignored_keys.reset(token)
    if ignored:
        logger.warning("These TensorRT-LLM tuning options have no effect here: %s.", ", ".join(ignored))


def as_mapping(value: object, name: str) -> dict[str, Any]:
    values = _from_tensorrt_llm(value)
    if not isinstance(values, Mapping):
        raise ConfigError(f"{name}: should be a config object or a mapping of its keys, but is {value!r:.80}")
    return {str(key): item for key, item in values.items()}


def _from_tensorrt_llm(value: object) -> object:
    """One of that package's config objects as a dict of what its user changed. The package is never imported."""
    if not any(base.__module__.partition(".")[0] == "tensorrt_llm" for base in type(value).__mro__):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, BaseModel):
        defaults = {
            name: item.get_default(call_default_factory=True) for name, item in type(value).model_fields.items()
        }
    elif dataclasses.is_dataclass(value):
        defaults = {item.name: item.default for item in dataclasses.fields(value) if not item.name.startswith("_")}
    else:
        return value
    changed = {name: getattr(value, name) for name, default in defaults.items() if getattr(value, name) != default}
    if hasattr(value, "decoding_type"):  # a class variable in some releases, a field in others
        changed["decoding_type"] = value.decoding_type
    return changed
