"""Noise as a pure function of (seed, offset, token id), from Philox4x32-10 (Salmon et al., 2011).

The key is the seed and the counter is (token // 4, offset's low word, offset's high word, domain). Each counter gives
four words, which serve a block of four adjacent tokens.
"""

import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div

_WORD = 0xFFFFFFFF

# The domain keeps the two kinds of noise independent at one seed and offset.
_GUMBEL_DOMAIN = 0
_UNIFORM_DOMAIN = 1


def philox(seed: Tensor, counter: tuple[Tensor, Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns four random 32-bit words, held in int64."""
    key0 = seed & _WORD
    key1 = (seed >> 32) & _WORD
    for _ in range(10):
        # A product may wrap round to a negative number, which leaves its 64 bits intact.
        a = counter[0] * 0xD2511F53
        b = counter[2] * 0xCD9E8D57
        counter = (
            ((b >> 32) ^ counter[1] ^ key0) & _WORD,
            b & _WORD,
            ((a >> 32) ^ counter[3] ^ key1) & _WORD,
            a & _WORD,
        )
        key0 = key0 + 0x9E3779B9
        key1 = key1 + 0xBB67AE85
    return counter


def gumbel(seeds: Tensor, offsets: Tensor, vocab_size: int) -> Tensor:
    """Returns standard Gumbel noise, `[rows, vocab_size]`."""
    blocks = torch.arange(ceil_div(vocab_size, 4), device=seeds.device)
    words = _words(seeds[:, None], offsets[:, None], blocks, _GUMBEL_DOMAIN)
    bits = torch.stack(words, dim=-1).flatten(1)
    return _as_gumbel(bits[:, :vocab_size])


def gumbel_at(seeds: Tensor, offsets: Tensor, tokens: Tensor) -> Tensor:
    """Returns the noise that `gumbel` gives, but only for `[rows, count]` tokens."""
    words = _words(seeds[:, None], offsets[:, None], tokens // 4, _GUMBEL_DOMAIN)
    bits = torch.stack(words, dim=-1).gather(2, tokens[..., None] % 4)
    return _as_gumbel(bits[..., 0])


def uniform(seeds: Tensor, offsets: Tensor) -> Tensor:
    """Returns `[rows]` numbers in the open interval (0, 1), independent of the Gumbel noise at the same offsets."""
    bits = _words(seeds, offsets, torch.zeros_like(offsets), _UNIFORM_DOMAIN)[0]
    return ((bits >> 9).float() + 0.5) * 2.0**-23


def _as_gumbel(bits: Tensor) -> Tensor:
    # Large noise comes from small uniforms, where floats are dense, so rare tokens keep their true odds.
    uniforms = (bits.double() + 0.5) * 2.0**-32
    return -torch.log(-torch.log1p(-uniforms)).float()


def _words(seeds: Tensor, offsets: Tensor, blocks: Tensor, domain: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    counter = (blocks, offsets & _WORD, (offsets >> 32) & _WORD, torch.full_like(offsets, domain))
    return philox(seeds, counter)
