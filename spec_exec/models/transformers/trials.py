"""Families differ too much to be taken on trust, so each model is tried on a few tokens at start-up."""

import torch
from torch import Tensor

from spec_exec.models.transformers.decoder import Decoder, History

_PROMPT, _DRAFTS = 6, 3


def check_decoding(decoder: Decoder, vocab_size: int) -> int:
    """That body and head, run apart, are the whole model. Returns the width of what passes between them."""
    tokens = _tokens(vocab_size, seed=0)[:_PROMPT]
    hidden = decoder.run(tokens, History())[0]
    whole = decoder.model(input_ids=tokens[None].to(decoder.device), use_cache=True).logits[0].float()
    if whole.shape[1] != vocab_size or not _agree(decoder.logits(hidden), whole, decoder):
        raise ValueError("its logits are not finite, or do not follow from its last hidden state alone")
    return hidden.shape[1]


def why_no_rollback(decoder: Decoder, vocab_size: int) -> str | None:
    """Two unlike sets of drafts, once forgotten, must leave the same cache."""
    tokens, results = _tokens(vocab_size, seed=0), []
    try:
        for seed in 1, 2:
            decoder.run(tokens[:_PROMPT], history := History())
            if not history.cache.is_croppable:
                return "transformers cannot crop its cache"
            decoder.run(torch.cat([tokens[_PROMPT:][:1], _tokens(vocab_size, seed)[:_DRAFTS]]), history, _DRAFTS)
            decoder.forget(history, _DRAFTS)
            results.append(decoder.run(tokens[_PROMPT + 1 :], history, 0)[0])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"cropping its cache fails with {error!r}"
    return None if _agree(results[0], results[1], decoder) else "its cache remembers rows that were cropped"


def _tokens(vocab_size: int, seed: int) -> Tensor:
    """From the middle of the vocabulary, away from special tokens."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(vocab_size // 4, vocab_size // 2, (_PROMPT + 3,), generator=generator, device="cpu")


def _agree(ours: Tensor, expected: Tensor, decoder: Decoder) -> bool:
    tolerance = 1e-3 if decoder.model.dtype is torch.float32 else 0.05
    return bool((ours.to(expected) - expected).abs().mean() <= tolerance * expected.std())
