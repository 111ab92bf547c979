"""Logprobs in the shapes of OpenAI's two routes, and of vLLM's `prompt_logprobs`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from spec_exec.checkpoints.tokenizer import Tokenizer, token_bytes
from spec_exec.samplers.logprobs import Logprob, TokenLogprobs

_FLOOR = -9999.0  # JSON has no infinity


class LogprobFormatter:
    def __init__(self, tokenizer: "Tokenizer | None") -> None:
        self._bytes = lru_cache(1 << 16)(
            lambda token: f"token_id:{token}".encode() if tokenizer is None else token_bytes(tokenizer, token)
        )

    def for_chat(self, tokens: Sequence[int], entries: Sequence[TokenLogprobs], top_k: int) -> dict[str, Any]:
        def item(token: int, entry: TokenLogprobs) -> dict[str, Any]:
            return {"token": self._text(token), "logprob": _value(entry[token]), "bytes": list(self._bytes(token))}

        content = [
            item(token, entry) | {"top_logprobs": [item(other, entry) for other in _best_first(entry)[:top_k]]}
            for token, entry in zip(tokens, entries, strict=True)
        ]
        return {"content": content}

    def for_completion(
        self, tokens: Sequence[int], entries: Sequence[TokenLogprobs], offset: int
    ) -> tuple[dict[str, Any], int]:
        """`offset` counts the characters before these tokens, and is returned for those after them."""
        offsets = []
        for token in tokens:
            offsets.append(offset)
            offset += sum(not 0x80 <= byte < 0xC0 for byte in self._bytes(token))
        written = {
            "tokens": list(map(self._text, tokens)),
            "token_logprobs": [
                _value(entry[token]) if entry else None for token, entry in zip(tokens, entries, strict=True)
            ],
            "top_logprobs": [
                {self._text(token): _value(entry[token]) for token in _best_first(entry)} or None for entry in entries
            ],
            "text_offset": offsets,
        }
        return written, offset

    def for_prompt(self, entries: Sequence[TokenLogprobs]) -> list[dict[int, Any] | None]:
        return [
            {
                token: {"logprob": _value(each), "rank": each.rank, "decoded_token": self._text(token)}
                for token, each in entry.items()
            }
            or None
            for entry in entries
        ]

    def _text(self, token: int) -> str:
        """A part of a character is spelt as OpenAI spells it, which keeps different tokens apart."""
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))


def _best_first(entry: TokenLogprobs) -> list[int]:
    return sorted(entry, key=lambda token: entry[token].rank)


def _value(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _FLOOR else _FLOOR
