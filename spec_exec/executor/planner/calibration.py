"""Turns what a source of drafts claims into how often it is right."""

from collections.abc import Sequence

_BINS = 12
_MEMORY = 256  # steps, for outcomes
_RECENT = 64  # steps, for which claims are being made
_PRIOR_TRIALS = 6
_PRIOR_DRAFTS = 8  # until there are as many, later drafts are taken to fare like first ones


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


class LaterDrafts:
    """How often a draft whose parent was right is right too, whatever it claims."""

    def __init__(self) -> None:
        self._hits = self._drafts = 0.0

    def chance(self, first_chance: float) -> float:
        return (self._hits + _PRIOR_DRAFTS * first_chance) / (self._drafts + _PRIOR_DRAFTS)

    def observe(self, outcomes: Sequence[tuple[int, float, bool]]) -> None:
        """Takes `DraftRecord.outcomes`. Siblings count as one draft."""
        self._hits += sum(was_right for depth, _, was_right in outcomes if depth)
        self._drafts += len({depth for depth, _, _ in outcomes if depth})

    def age(self, steps: int) -> None:
        kept = (1 - 2 / _MEMORY) ** steps
        self._hits, self._drafts = kept * self._hits, kept * self._drafts


def _bin(claim: float) -> int:
    return min(int(claim * _BINS), _BINS - 1)
