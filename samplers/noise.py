"""Which noise each draw uses. Noise is a pure function of (seed, offset, token id), so batching cannot change it."""

import hashlib
import secrets

from torch import Tensor

DRAFT_STREAM = 2**30
"""Where the drafter's own offsets begin. It is above every position, so they never meet the target's."""


def target_offsets(positions: Tensor) -> Tensor:
    """Returns the noise offset of the target's token at each position.

    It is the same for a plain draw, the acceptance test, the recovery after a rejection, and the bonus token.
    """
    return positions - 1


def draft_offsets(positions: Tensor, rejection_sampling: bool) -> Tensor:
    """Returns the noise offset of the draft of each position.

    Exact matching wants the target's own noise, which makes the two draws agree as often as it can. Rejection
    sampling needs other noise: recovery would otherwise reuse the noise under which the rejected draft won.
    """
    offsets = target_offsets(positions)
    return offsets + DRAFT_STREAM if rejection_sampling else offsets


def sample_seed(seed: int | None, index: int = 0) -> int:
    """Returns the int64 seed of sample `index` of a request. An unseeded request gets a random one."""
    if seed is None:
        return sample_seed(secrets.randbits(64))
    word = (seed % 2**64).to_bytes(8, "little")
    if index > 0:  # hashed, so that sample 1 of one seed is not sample 0 of the next
        word = hashlib.blake2b(word + index.to_bytes(8, "little"), digest_size=8).digest()
    return int.from_bytes(word, "little", signed=True)
