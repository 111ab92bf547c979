"""`TokenSet`: a set of token ids as one bit each, which is how a grammar's masks travel to the device."""

from collections.abc import Iterable
from typing import Self

import numpy as np
import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.options import MASK_WORD_BITS


class TokenSet:
    """Some of a vocabulary's tokens. Token t is bit `t % 8` of byte `t // 8`, as in llguidance's bitmasks."""

    def __init__(self, bitmask: bytes, vocab_size: int) -> None:
        """Takes the vocabulary's part of a bitmask. The tokens past the end of a short one are left out."""
        self._vocab_size = vocab_size
        num_bytes = ceil_div(vocab_size, MASK_WORD_BITS) * torch.int32.itemsize
        self._bytes = bytearray(bitmask[:num_bytes].ljust(num_bytes, b"\0"))
        self.discard(range(vocab_size, 8 * num_bytes))

    @classmethod
    def of_all(cls, vocab_size: int) -> Self:
        """Returns the whole vocabulary."""
        return cls(b"\xff" * ceil_div(vocab_size, 8), vocab_size)

    def __contains__(self, token: int) -> bool:
        return bool(self._bytes[token // 8] & 1 << token % 8)

    def __bool__(self) -> bool:
        return self._bytes.count(0) < len(self._bytes)

    def add(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._bytes[token // 8] |= 1 << token % 8

    def discard(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._bytes[token // 8] &= ~(1 << token % 8)

    def as_words(self) -> Tensor:
        """Returns the set as a row of `OptionTables.masks`."""
        return torch.frombuffer(self._bytes, dtype=torch.int32)

    def as_bools(self) -> Tensor:
        """Returns a `[vocab]` mask that is true for the set's tokens."""
        bits = np.unpackbits(np.frombuffer(self._bytes, np.uint8), count=self._vocab_size, bitorder="little")
        return torch.from_numpy(bits).bool()
