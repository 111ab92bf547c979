"""Families differ too much to be taken on trust, so each model is tried on a few tokens at start-up."""

from functools import cached_property

import torch
from torch import Tensor

from spec_exec.models.transformers.decoder import Decoder, History

_PROMPT = 6
_DRAFTS = 3
# Mamba-1 starts a pass of several tokens from an empty state. In 16 bits, rounding could hide that from a trial.
_FORGETFUL = ("mamba", "falcon_mamba", "jamba", "zamba")


class Trials:
    """Each holds a way of running the model against one pass over all the tokens."""

    def __init__(self, decoder: Decoder, vocab_size: int) -> None:
        generator = torch.Generator().manual_seed(0)
        count = _PROMPT + 1 + 2 * _DRAFTS  # from the middle of the vocabulary, away from special tokens
        tokens = torch.randint(vocab_size // 4, vocab_size // 2, (count,), generator=generator, device="cpu")
        self._decoder = decoder
        self._vocab_size = vocab_size
        self._tokens = tokens[:-_DRAFTS]
        self._wrong = tokens[-_DRAFTS:]
        self.whole = decoder.run(self._tokens, History())[0]

    def check_decoding(self) -> None:
        decoder = self._decoder
        logits = decoder.model(**decoder.inputs(self._tokens, 0), use_cache=True).logits[0].float()
        if logits.shape[1] != self._vocab_size or not self._agree(decoder.logits(self.whole), logits):
            raise ValueError("its logits are not finite, or do not follow from its last hidden state alone")
        history = self._after_prompt()
        steps = [decoder.run(token, history)[0] for token in self._tokens[_PROMPT:].split(1)]
        if not self._agree(torch.cat(steps), self.whole[_PROMPT:]):
            raise ValueError("its states from the cache differ from those of a whole pass")

    @cached_property
    def takes_several_tokens(self) -> bool:
        """In a pass over a cache."""
        if self._decoder.body.config.model_type in _FORGETFUL:
            return False
        return self._agree(self._decoder.run(self._tokens[_PROMPT:], self._after_prompt())[0], self.whole[_PROMPT:])

    def why_no_rollback(self) -> str | None:
        if not self.takes_several_tokens:
            return "its layers lose their state in a pass of several tokens"
        decoder = self._decoder
        history = self._after_prompt()
        try:
            if not history.cache.is_croppable:
                return "transformers cannot crop its cache"
            decoder.run(torch.cat([self._tokens[_PROMPT:][:1], self._wrong]), history, _DRAFTS)
            decoder.forget(history, _DRAFTS)
            after = decoder.run(self._tokens[_PROMPT + 1 :], history, 0)[0]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"cropping its cache fails with {error!r}"
        return None if self._agree(after, self.whole[_PROMPT + 1 :]) else "its cache remembers rows that were cropped"

    def _after_prompt(self) -> History:
        self._decoder.run(self._tokens[:_PROMPT], history := History())
        return history

    def _agree(self, ours: Tensor, expected: Tensor) -> bool:
        """In 16 bits, a row may go to another expert, so the bar is low, and only for the better half of the rows."""
        errors = (ours.to(expected) - expected).abs().mean(1) / expected.std()
        return bool(errors.max() <= 1e-3 if self._decoder.model.dtype is torch.float32 else errors.median() <= 0.1)
