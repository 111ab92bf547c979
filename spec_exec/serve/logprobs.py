"""Formats logprobs in the shapes of OpenAI's two routes, and of vLLM's `prompt_logprobs`."""

from collections.abc import Sequence
from functools import lru_cache, partial

from spec_exec.checkpoints.tokenizer import Tokenizer, is_special, token_bytes, token_spelling
from spec_exec.samplers.logprobs import Logprob, TokenLogprobs
from spec_exec.serve.encoding import EncodedArray, Json

_MIN_LOGPROB = -9999.0  # JSON has no infinity
_NUM_CACHED_TOKENS = 1 << 16


class LogprobFormatter:
    """A formatter of logprobs as JSON, which all requests share for its cache of decoded tokens.

    An *entry* belongs to one position. It maps the token there, and the likeliest alternatives, to their logprobs.
    The first token of a prompt has an empty entry, which is written as `null`.
    """

    def __init__(self, tokenizer: "Tokenizer | None") -> None:
        self._bytes = lru_cache(_NUM_CACHED_TOKENS)(partial(_bytes_or_id, tokenizer))

    def for_chat(self, token_ids: Sequence[int], entries: Sequence[TokenLogprobs], top_k: int) -> Json:
        """Returns the `logprobs` of a chat choice, with `top_k` alternatives for each token."""
        items = (self._chat_position(token, entry, top_k) for token, entry in zip(token_ids, entries, strict=True))
        return {"content": EncodedArray.of(items)}

    def for_completion(
        self, token_ids: Sequence[int], entries: Sequence[TokenLogprobs], offsets: Sequence[int]
    ) -> dict[str, EncodedArray]:
        """Returns the `logprobs` of a completion's choice. `offsets` say where each token starts in its text."""
        chosen = (_finite(entry[token]) if entry else None for token, entry in zip(token_ids, entries, strict=True))
        return {
            "tokens": EncodedArray.of(map(self._text, token_ids)),
            "token_logprobs": EncodedArray.of(chosen),
            "top_logprobs": EncodedArray.of(self._by_text(entry) if entry else None for entry in entries),
            "text_offset": EncodedArray.of(offsets),
        }

    def for_prompt(self, entries: Sequence[TokenLogprobs]) -> EncodedArray:
        """Returns the `prompt_logprobs` of a choice on either route."""
        return EncodedArray.of(self._prompt_item(entry) if entry else None for entry in entries)

    def _by_text(self, entry: TokenLogprobs) -> dict[str, float]:
        return {self._text(token): _finite(entry[token]) for token in _best_first(entry)}

    def _chat_position(self, token: int, entry: TokenLogprobs, top_k: int) -> Json:
        alternatives = [self._chat_item(other, entry) for other in _best_first(entry)[:top_k]]
        return self._chat_item(token, entry) | {"top_logprobs": alternatives}

    def _chat_item(self, token: int, entry: TokenLogprobs) -> Json:
        return {"token": self._text(token), "logprob": _finite(entry[token]), "bytes": list(self._bytes(token))}

    def _prompt_item(self, entry: TokenLogprobs) -> dict[int, Json]:
        return {
            token: {"logprob": _finite(logprob), "rank": logprob.rank, "decoded_token": self._text(token)}
            for token, logprob in entry.items()
        }

    def _text(self, token: int) -> str:
        """Returns a token's text. A part of a character is spelt as OpenAI spells it, which keeps tokens apart."""
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))


def _bytes_or_id(tokenizer: "Tokenizer | None", token: int) -> bytes:
    """Returns a token's bytes, a special token's spelling or, without a tokenizer, a stand-in that holds the id."""
    if tokenizer is None:
        return f"token_id:{token}".encode()
    if is_special(tokenizer, token):
        return (token_spelling(tokenizer, token) or "").encode()
    return token_bytes(tokenizer, token)


def _best_first(entry: TokenLogprobs) -> list[int]:
    return sorted(entry, key=lambda token: entry[token].rank)


def _finite(logprob: Logprob) -> float:
    """Returns the logprob's value, or `_MIN_LOGPROB` if it is lower than that or is not a number."""
    return logprob.logprob if logprob.logprob > _MIN_LOGPROB else _MIN_LOGPROB
