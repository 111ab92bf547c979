"""Builds the requests that a run sends: from a file of prompts, from the built-in ones, or from random tokens."""

import codecs
import json
import random
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import Any

from spec_exec.errors import ConfigError

DEFAULT_MAX_TOKENS = 96
_FIRST_ORDINARY_TOKEN = 100  # special tokens tend to come first


@dataclass(frozen=True)
class Item:
    """One request of a workload."""

    prompt: str | tuple[int, ...]  # text, or token ids
    max_tokens: int
    is_chat: bool = False  # the text is a user's message, and gets the chat template
    ignore_eos: bool = False  # the reply has exactly `max_tokens`
    seed: int = 0


@dataclass(frozen=True)
class Workload:
    """The requests that every contender gets, and the settings that they have in common."""

    name: str
    items: list[Item]
    primer: Item | None = None  # runs before the others, untimed, to put their shared prefix into the cache
    temperature: float = 0.0
    extra_fields: dict[str, Any] = field(default_factory=dict)  # added to every request
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # for the chat template


def from_file(path: Path | None, count: int | None = None, max_tokens: int | None = None, *, raw: bool) -> Workload:
    """Reads the first `count` prompts of a file, or without a `path` of the built-in one.

    The file is Spec-Bench's JSONL, `trtllm-bench`'s JSONL, or text with a prompt on each line. `max_tokens` replaces
    any lengths that it states. With `raw`, no prompt gets the chat template.
    """
    name = str(path) if path else "the built-in prompts"
    lines = _read_text(path).split("\n")
    numbered_lines = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    if not numbered_lines:
        raise ConfigError(f"{name} holds no prompts. Write one on each line.")
    if count is not None and count > len(numbered_lines):
        raise ConfigError(f"--num-prompts is {count}, but there are only {len(numbered_lines)} in {name}. Lower it.")

    _, first_line = numbered_lines[0]
    parse_line = _parse_json_line if _is_jsonl(path, first_line) else _parse_text_line
    items = []
    for index, (number, line) in enumerate(numbered_lines[:count]):
        try:
            item = parse_line(line)
        except ValueError as error:
            raise ConfigError(f"{name}, line {number}: {error}.") from None
        is_chat = item.is_chat and not raw
        items.append(replace(item, max_tokens=max_tokens or item.max_tokens, is_chat=is_chat, seed=index))
    return Workload(name, items)


def synthetic(count: int, input_len: int, output_len: int, prefix_hit: float, vocab_size: int) -> Workload:
    """Returns `count` prompts of random tokens. The first `prefix_hit` of each, as a fraction, is the same in all."""
    rng = random.Random(0)
    vocabulary = range(min(_FIRST_ORDINARY_TOKEN, vocab_size // 2), vocab_size)
    prefix_len = min(round(input_len * prefix_hit), input_len - 1)
    prefix = rng.choices(vocabulary, k=prefix_len)

    def random_item(length: int, max_tokens: int, seed: int) -> Item:
        suffix = rng.choices(vocabulary, k=length - prefix_len)
        return Item(tuple(prefix + suffix), max_tokens, ignore_eos=True, seed=seed)

    items = [random_item(input_len, output_len, seed) for seed in range(count)]
    primer = None
    if prefix:
        primer = random_item(length=min(prefix_len + 2, input_len), max_tokens=1, seed=count)
    return Workload(f"{input_len} random tokens, {prefix_len} of them shared", items, primer)


def _read_text(path: Path | None) -> str:
    """Returns the text of a UTF-8 or UTF-16 file, with plain newlines. `None` stands for the built-in prompts."""
    source = path or resources.files(__package__) / "prompts.txt"
    try:
        data = source.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_jsonl(path: Path | None, first_line: str) -> bool:
    if path is not None and path.suffix.lower() in (".json", ".jsonl"):
        return True
    return first_line.lstrip().startswith('{"')


def _parse_text_line(line: str) -> Item:
    return Item(line.strip(), DEFAULT_MAX_TOKENS, is_chat=True)


def _parse_json_line(line: str) -> Item:
    """Parses a line of Spec-Bench's or `trtllm-bench`'s JSONL, or raises a `ValueError` that says what is wrong.

    As in `trtllm-bench`, token ids outrank text, a stated length is exact, and text with a stated length is sent
    without the chat template.
    """
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise ValueError("is not a JSON object; write one whole object on each line")

    stated_length = record.get("output_tokens")
    is_exact = stated_length is not None
    if stated_length is not None and not (_is_whole_number(stated_length) and stated_length > 0):
        raise ValueError(f"output_tokens should be a positive number of whole tokens, but is {stated_length!r:.40}")
    max_tokens = int(stated_length or DEFAULT_MAX_TOKENS)

    token_ids = record.get("input_ids")
    if token_ids is not None:
        if not (isinstance(token_ids, list) and token_ids and all(map(_is_whole_number, token_ids))):
            raise ValueError("input_ids should be a list of token ids")
        return Item(tuple(map(int, token_ids)), max_tokens, ignore_eos=is_exact)

    turns = record.get("turns")
    text = turns[0] if isinstance(turns, list) and turns else record.get("prompt")
    if not (isinstance(text, str) and text):
        raise ValueError("has no prompt; give turns (Spec-Bench), or prompt or input_ids (trtllm-bench)")
    return Item(text, max_tokens, is_chat=not is_exact, ignore_eos=is_exact)


def _is_whole_number(value: object) -> bool:
    """Returns whether a JSON value is an integer. pandas writes 12 as 12.0 in a column that has gaps."""
    return type(value) is int or (type(value) is float and value.is_integer())
