"""Tries a transformers model on a few tokens at start-up, since families differ too much to be taken on trust."""

from functools import cached_property

import torch
from torch import Tensor

from spec_exec.models.transformers.decoder import Decoder, History

_PROMPT_LEN = 6
_NUM_DRAFTS = 3
# Mamba-1 starts a pass of several tokens from an empty state. In 16 bits, rounding could hide that from a trial.
_FORGETFUL = ("mamba", "falcon_mamba", "jamba", "zamba")

# The errors that count as agreement, relative to the standard deviation of the expected values.
_FLOAT32_MAX_ERROR = 1e-3
_HALF_MEDIAN_ERROR = 0.1


class Trials:
    """Checks of the ways in which the executor runs a model. Each is compared with one pass over all the tokens.

    The text is a prompt and then a continuation, which is an anchor and the right drafts.
    """

    def __init__(self, decoder: Decoder, vocab_size: int) -> None:
        self._decoder = decoder
        self._vocab_size = vocab_size

        # The tokens come from the middle of the vocabulary, away from the special ones.
        text_len = _PROMPT_LEN + 1 + _NUM_DRAFTS
        generator = torch.Generator().manual_seed(0)
        drawn = torch.randint(
            low=vocab_size // 4,
            high=vocab_size // 2,
            size=(text_len + _NUM_DRAFTS,),
            generator=generator,
            device="cpu",
        )
        self._text = drawn[:text_len]
        self._continuation = self._text[_PROMPT_LEN:]
        self._wrong_drafts = drawn[text_len:]

        self.whole = decoder.run(self._text, History())[0]  # [tokens, features]: the hidden states of that one pass
        self._expected = self.whole[_PROMPT_LEN:]  # those of the continuation

    def check_decoding(self) -> None:
        """Raises `ValueError` unless the head runs apart from the body, and the cache serves one token at a time."""
        decoder = self._decoder
        output = decoder.model(**decoder.inputs(self._text, start=0), use_cache=True)
        logits = output.logits[0].float()
        if logits.shape[1] != self._vocab_size or not self._agree(decoder.logits(self.whole), logits):
            raise ValueError("its logits are not finite, or do not follow from its last hidden state alone")

        history = self._after_prompt()
        steps = [decoder.run(token, history)[0] for token in self._continuation.split(1)]
        if not self._agree(torch.cat(steps), self._expected):
            raise ValueError("its states from the cache differ from those of a whole pass")

    @cached_property
    def takes_several_tokens(self) -> bool:
        """Whether one pass over a cache may hold several tokens, as verification and chunked prefill need."""
        if self._decoder.body.config.model_type in _FORGETFUL:
            return False
        hidden = self._decoder.run(self._continuation, self._after_prompt())[0]
        return self._agree(hidden, self._expected)

    def why_no_rollback(self) -> str | None:
        """Returns why the model cannot forget rejected drafts, or None if it can."""
        if not self.takes_several_tokens:
            return "its layers lose their state in a pass of several tokens"

        # Verify wrong drafts and reject them all. The right ones must then come out as if that had never happened.
        decoder = self._decoder
        history = self._after_prompt()
        anchor = self._continuation[:1]
        right_drafts = self._continuation[1:]
        try:
            if not history.cache.is_croppable:
                return "transformers cannot crop its cache"
            decoder.run(torch.cat([anchor, self._wrong_drafts]), history, num_drafts=_NUM_DRAFTS)
            decoder.forget(history, _NUM_DRAFTS)
            hidden = decoder.run(right_drafts, history, num_drafts=0)[0]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"cropping its cache fails with {error!r}"

        if not self._agree(hidden, self._expected[1:]):
            return "its cache remembers rows that were cropped"
        return None

    def _after_prompt(self) -> History:
        """Returns a new sequence that has run the prompt."""
        history = History()
        self._decoder.run(self._text[:_PROMPT_LEN], history)
        return history

    def _agree(self, actual: Tensor, expected: Tensor) -> bool:
        """Returns whether two `[rows, features]` results are the same, but for rounding.

        In 16 bits, rounding may send a row to another expert. So the bar is low, and only half the rows must clear it.
        """
        row_errors = (actual.to(expected) - expected).abs().mean(1) / expected.std()
        if self._decoder.model.dtype is torch.float32:
            return bool(row_errors.max() <= _FLOAT32_MAX_ERROR)
        return bool(row_errors.median() <= _HALF_MEDIAN_ERROR)
