"""The base of every option class, which is strict about names and plain about what is wrong."""

import dataclasses
import difflib
import enum
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any, ClassVar, NamedTuple, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Location = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]
"""The place of a checkpoint: a folder or a hub id."""


def normalise_name(value: object) -> object:
    """Returns a name in lower case and with dashes, since other engines spell it either way."""
    return value.lower().replace("_", "-") if isinstance(value, str) else value


def normalise_format_name(value: object) -> object:
    """Returns the name of a weight format as `normalise_name` does, for a validator. It refuses what is no name."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError("should be the name of a format, such as int8 or int4")
    return normalise_name(value.strip())


class Unsupported(NamedTuple):
    """A TensorRT-LLM option that is accepted only as `None`, or at a value that changes nothing."""

    neutral: tuple[object, ...] = ()  # the values that change nothing
    remedy: str = "remove it"  # the end of the error message for any other value

    def accepts(self, value: object) -> bool:
        """Returns whether a value changes nothing. Case does not matter, nor do the null keys of a section."""
        if value is None:
            return True
        if isinstance(value, str):
            return any(isinstance(name, str) and name.lower() == value.lower() for name in self.neutral)
        if isinstance(value, Mapping):
            return {} in self.neutral and all(item is None for item in value.values())
        return isinstance(value, int | float | list) and value in self.neutral


class Options(BaseModel):
    """A set of validated options. Every problem is reported at once, as a `ConfigError` with one line each.

    Beside its fields, a subclass may list three other kinds of key that TensorRT-LLM's users bring.
    """

    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        validate_assignment=True,
        arbitrary_types_allowed=True,
    )

    # Other spellings, each with the field that it stands for.
    aliases: ClassVar[Mapping[str, str]] = {}
    # Keys that cannot change results, and so are ignored with a notice. One that ends in * is a prefix.
    tuning_keys: ClassVar[frozenset[str]] = frozenset()
    # Keys that would change results, and so are refused unless they are at a neutral value.
    unsupported: ClassVar[Mapping[str, Unsupported]] = {}

    def __init__(self, /, **given: Any) -> None:
        values: dict[str, Any] = {}
        ignored = []
        for spelling, value in given.items():
            key = self.aliases.get(spelling, spelling)
            value = _from_tensorrt_llm(value)
            if self._asks_for_default(key, value):
                continue
            if self._is_tuning_key(key) or (value is None and self._may_be_of_a_later_release(key)):
                ignored.append(key)
                continue
            if key in values and values[key] != value:
                raise ConfigError(f"{key}: given twice with different values, also under an alias; keep one")
            values[key] = value

        try:
            with _one_notice(ignored):
                super().__init__(**values)
        except ValidationError as error:
            raise ConfigError("\n".join(self._describe_problems(error))) from None

    def __setattr__(self, name: str, value: Any) -> None:
        key = self.aliases.get(name, name)
        if key not in type(self).model_fields:
            if self._asks_for_default(key, value):
                return
            if self._is_tuning_key(key):
                _warn_of_ignored([key])
                return
        values_before = vars(self).copy()
        given_before = self.model_fields_set.copy()
        try:
            super().__setattr__(key, value)
        except ValidationError as error:
            # pydantic stores the value before it checks the fields together, and leaves it there.
            vars(self).update(values_before)
            self.model_fields_set.intersection_update(given_before)
            raise ConfigError("\n".join(self._describe_problems(error))) from None

    @classmethod
    def coerce(cls, value: object) -> Self:
        """Returns `value` as this class. It may be an instance, a mapping of its keys, or `tensorrt_llm`'s namesake."""
        if isinstance(value, cls):
            return value
        return cls(**as_mapping(value, cls.__name__))

    @classmethod
    def _asks_for_default(cls, key: str, value: object) -> bool:
        """Returns whether giving `key` this value means the same as leaving it out."""
        field = cls.model_fields.get(key)
        if field is not None:
            none_has_a_meaning = type(None) in get_args(field.annotation)
            return value is None and not none_has_a_meaning
        if key in cls.unsupported:
            return cls.unsupported[key].accepts(value)
        return value is None and cls._is_tuning_key(key)

    @classmethod
    def _is_tuning_key(cls, key: str) -> bool:
        if key in cls.tuning_keys:
            return True
        return any(key.startswith(pattern[:-1]) for pattern in cls.tuning_keys if pattern.endswith("*"))

    @classmethod
    def _may_be_of_a_later_release(cls, key: str) -> bool:
        """Returns whether a key is unknown to a class that mirrors one of TensorRT-LLM's, and is no misspelt field.

        At null such a key asks for nothing. A misspelt field may: a null `max_tokens` lifts the limit.
        """
        mirrors_tensorrt_llm = bool(cls.tuning_keys or cls.unsupported)
        if key in cls.model_fields or not mirrors_tensorrt_llm:
            return False
        return not difflib.get_close_matches(key, cls.model_fields, n=1, cutoff=0.8)

    @classmethod
    def _describe_problems(cls, error: ValidationError) -> Iterator[str]:
        """Yields one line, as `key: what is wrong`, for each problem that pydantic found."""
        for problem in error.errors():
            # Parts with brackets are pydantic's labels, such as `list[str]` for a member of a union, and not keys.
            path = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
            cause = problem.get("ctx", {}).get("error")
            if problem["type"] in ("extra_forbidden", "no_such_attribute"):
                yield f"{path}: {cls._describe_unknown(path, problem['input'])}"
            elif isinstance(cause, ConfigError):  # from a validator or a nested class; its lines start with their keys
                for line in str(cause).splitlines():
                    yield f"{path}.{line}" if path else line
            elif problem["type"] == "missing":
                yield f"{path}: is required"
            else:
                message = str(cause or problem["msg"]).removeprefix("Input ")
                yield f"{path}: {message}, but is {problem['input']!r:.80}"

    @classmethod
    def _describe_unknown(cls, key: str, value: object) -> str:
        """Returns what is wrong with a key that is not a field, and what to do about it."""
        if key in cls.unsupported:
            return f"{value!r:.80} is not supported; {cls.unsupported[key].remedy}"
        known_keys = [*cls.model_fields, *cls.tuning_keys, *cls.unsupported]
        similar = difflib.get_close_matches(key, known_keys, n=1)
        if similar:
            return f"unknown option; did you mean {similar[0]}?"
        return f"unknown option; the options are {', '.join(cls.model_fields)}"


# While options are being built, the tuning keys that the outermost object will warn of.
_ignored_keys: ContextVar[list[str] | None] = ContextVar("ignored_keys", default=None)


@contextmanager
def _one_notice(ignored: list[str]) -> Iterator[None]:
    """Warns of the `ignored` keys when its block ends. Options built inside the block add theirs to the same notice."""
    outer = _ignored_keys.get()
    if outer is not None:
        outer.extend(ignored)
        yield
        return

    token = _ignored_keys.set(ignored)
    try:
        yield
    finally:
        _ignored_keys.reset(token)
    if ignored:
        _warn_of_ignored(ignored)


def _warn_of_ignored(keys: list[str]) -> None:
    logger.warning("These TensorRT-LLM tuning options have no effect here: %s.", ", ".join(keys))


def as_mapping(value: object, name: str) -> dict[str, Any]:
    """Returns a mapping, or one of `tensorrt_llm`'s config objects, as a new dict. `name` is for the error message."""
    values = _from_tensorrt_llm(value)
    if not isinstance(values, Mapping):
        raise ConfigError(f"{name}: should be a config object or a mapping of its keys, but is {value!r:.80}")
    return {str(key): item for key, item in values.items()}


def _from_tensorrt_llm(value: object) -> object:
    """Returns one of `tensorrt_llm`'s config objects as a dict of what its user changed, and any other value as it is.

    A member of one of its enums becomes its name. The package is never imported.
    """
    packages = {base.__module__.partition(".")[0] for base in type(value).__mro__}
    if "tensorrt_llm" not in packages:
        return value
    if isinstance(value, enum.Enum):
        return value.name

    if isinstance(value, BaseModel):
        model_fields = type(value).model_fields
        defaults = {name: field.get_default(call_default_factory=True) for name, field in model_fields.items()}
    elif dataclasses.is_dataclass(value):
        public_fields = [field for field in dataclasses.fields(value) if not field.name.startswith("_")]
        defaults = {field.name: field.default for field in public_fields}
    else:
        return value

    changed = {name: getattr(value, name) for name, default in defaults.items() if getattr(value, name) != default}
    if hasattr(value, "decoding_type"):  # a class variable in some releases, a field in others
        changed["decoding_type"] = value.decoding_type
    return changed
