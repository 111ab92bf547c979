"""What to send: prompts from a file, the built-in ones, or random tokens."""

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
    prompt: str | tuple[int, ...]
    max_tokens: int
    is_chat: bool = False
    ignore_eos: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Workload:
    name: str
    items: list[Item]
    primer: Item | None = None  # runs before the others, untimed, to put their shared prefix into the cache
    temperature: float = 0.0
    extra_fields: dict[str, Any] = field(default_factory=dict)  # of every request
    template_kwargs: dict[str, Any] = field(default_factory=dict)


def from_file(path: Path | None, count: int | None, max_tokens: int | None, *, raw: bool) -> Workload:
    """Spec-Bench's JSONL, `trtllm-bench`'s, or a prompt on each line."""
    name = str(path) if path else "the built-in prompts"
    lines = [(number, line) for number, line in enumerate(_read(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise ConfigError(f"{name} holds no prompts. Write one on each line.")
    if count is not None and count > len(lines):
        raise ConfigError(f"--num-prompts is {count}, but there are only {len(lines)} in {name}. Lower it.")
    is_json = (path is not None and path.suffix.lower() in (".json", ".jsonl")) or lines[0][1].lstrip().startswith('{"')
    items: list[Item] = []
    for number, line in lines[:count]:
        try:
            item = _from_json(line) if is_json else Item(line.strip(), DEFAULT_MAX_TOKENS, is_chat=True)
        except ValueError as error:
            raise ConfigError(f"{name}, line {number}: {error}.") from None
        is_chat = item.is_chat and not raw
        items.append(replace(item, max_tokens=max_tokens or item.max_tokens, is_chat=is_chat, seed=len(items)))
    return Workload(name, items)


def synthetic(count: int, input_len: int, output_len: int, prefix_hit: float, vocab_size: int) -> Workload:
    """Random tokens, of which the first `prefix_hit` are the same in all prompts."""
    rng = random.Random(0)
    vocabulary = range(min(_FIRST_ORDINARY_TOKEN, vocab_size // 2), vocab_size)
    shared = rng.choices(vocabulary, k=min(round(input_len * prefix_hit), input_len - 1))

    def item(length: int, max_tokens: int, seed: int) -> Item:
        return Item((*shared, *rng.choices(vocabulary, k=length - len(shared))), max_tokens, ignore_eos=True, seed=seed)

    items = [item(input_len, output_len, seed) for seed in range(count)]
    primer = item(min(len(shared) + 2, input_len), 1, count) if shared else None
    return Workload(f"{input_len} random tokens, {len(shared)} of them shared", items, primer)


def _read(path: Path | None) -> str:
    try:
        data = (path or resources.files(__package__) / "prompts.txt").read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not text in UTF-8 or UTF-16. Save it as UTF-8.") from None


def _from_json(line: str) -> Item:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise ValueError("is not a JSON object; write one whole object on each line")
    length = row.get("output_tokens")
    ids = row.get("input_ids")
    if length is not None and not (type(length) is int and length > 0):
        raise ValueError(f"output_tokens should be a positive number, but is {length!r:.40}")
    # As in trtllm-bench, a stated length is exact, ids outrank text, and its text is sent as it is.
    exact: dict[str, Any] = {"max_tokens": length or DEFAULT_MAX_TOKENS, "ignore_eos": length is not None}
    if ids is not None:
        if not (isinstance(ids, list) and ids and all(type(token) is int for token in ids)):
            raise ValueError("input_ids should be a list of token ids")
        return Item(tuple(ids), **exact)
    turns = row.get("turns")
    text = turns[0] if isinstance(turns, list) and turns else row.get("prompt")
    if not (isinstance(text, str) and text):
        raise ValueError("has no prompt; give turns (Spec-Bench), or prompt or input_ids (trtllm-bench)")
    return Item(text, is_chat=length is None, **exact)
