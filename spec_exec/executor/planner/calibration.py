"""Turns what a source of drafts claims into how often it is right."""

_BINS = 12
_MEMORY = 256  # steps, for outcomes
_RECENT = 64  # steps, for which claims are being made
_PRIOR_TRIALS = 6


class Calibration:
    """A bin starts from its claims, scaled by how all claims have fared, and moves to its own outcomes.

    Evidence fades with every step, drafted or not, so a source that was given up on is tried again.
    """

    def __init__(self) -> None:
        self._hits, self._claims, self._recent, self._recent_claims = ([0.0] * _BINS for _ in range(4))
        self._honesty = 1.0  # hits for each one that was claimed

    def chance(self, claim: float) -> float:
        index = _bin(claim)
        prior = _PRIOR_TRIALS * (index + 0.5) / _BINS  # in hits
        return min(0.99, claim * (self._hits[index] + prior * self._honesty) / (self._claims[index] + prior))

    def recent_chances(self) -> list[tuple[float, float]]:
        """(chance, weight) of the first drafts of recent steps."""
        pairs = zip(self._recent, self._recent_claims, strict=True)
        return [(self.chance(claims / count), count) for count, claims in pairs if count > 1e-3]

    def note_first(self, claim: float) -> None:
        self._recent[_bin(claim)] += 1
        self._recent_claims[_bin(claim)] += claim

    def observe(self, claim: float, was_right: bool) -> None:
        self._hits[_bin(claim)] += was_right
        self._claims[_bin(claim)] += claim

    def age(self, steps: int) -> None:
        for sums, memory in (
            (self._hits, _MEMORY),
            (self._claims, _MEMORY),
            (self._recent, _RECENT),
            (self._recent_claims, _RECENT),
        ):
            kept = (1 - 1 / memory) ** steps
            sums[:] = [value * kept for value in sums]
        self._honesty = (sum(self._hits) + 1) / (sum(self._claims) + 1)


def _bin(claim: float) -> int:
    return min(int(claim * _BINS), _BINS - 1)
