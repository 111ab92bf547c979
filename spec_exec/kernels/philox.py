"""Noise as a pure function of (seed, offset, token id), from Philox4x32-10 (Salmon et al., 2011).

The key is the seed and the counter is (token // 4, offset's low word, offset's high word, domain).
"""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_GUMBEL_DOMAIN = 0
_UNIFORM_DOMAIN = 1


def philox(seed: Tensor, counter: tuple[Tensor, Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Four 32-bit words, held in int64. A product may wrap round, which leaves its 64 bits intact."""
    key0 = seed & _WORD
    key1 = (seed >> 32) & _WORD
    for _ in range(10):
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
    """`[rows, vocab_size]` standard Gumbel noise."""
    blocks = torch.arange((vocab_size + 3) // 4, device=seeds.device)
    words = _words(seeds[:, None], offsets[:, None], blocks, _GUMBEL_DOMAIN)
    return _as_gumbel(torch.stack(words, dim=-1).flatten(1)[:, :vocab_size])


def gumbel_at(seeds: Tensor, offsets: Tensor, tokens: Tensor) -> Tensor:
    """The same noise for `[rows, count]` tokens only."""
    words = _words(seeds[:, None], offsets[:, None], tokens // 4, _GUMBEL_DOMAIN)
    return _as_gumbel(torch.stack(words, dim=-1).gather(2, tokens[..., None] % 4)[..., 0])


def uniform(seeds: Tensor, offsets: Tensor) -> Tensor:
    """`[rows]` in the open interval (0, 1), independent of the Gumbel noise at the same offsets."""
    bits = _words(seeds, offsets, torch.zeros_like(offsets), _UNIFORM_DOMAIN)[0]
    return ((bits >> 9).float() + 0.5) * 2.0**-23


def _as_gumbel(bits: Tensor) -> Tensor:
    # Large noise comes from small uniforms, where floats are dense, so rare tokens keep their true odds.
    return -torch.log(-torch.log1p(-(bits.double() + 0.5) * 2.0**-32)).float()


def _words(seeds: Tensor, offsets: Tensor, blocks: Tensor, domain: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return philox(seeds, (blocks, offsets & _WORD, (offsets >> 32) & _WORD, torch.full_like(offsets, domain)))
