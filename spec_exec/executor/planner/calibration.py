"""How often drafts are right: the evidence that turns a drafter's confidences into acceptance probabilities."""

from collections.abc import Sequence
from typing import NamedTuple

from spec_exec.executor.requests.draft_record import DraftOutcome

MAX_PROBABILITY = 0.99  # no draft is taken to be certain

_NUM_BINS = 12
_OUTCOME_MEMORY = 256  # steps over which outcomes fade
_RECENT_MEMORY = 64  # steps over which the record of recent confidences fades
_PRIOR_TRIALS = 6  # the weight of a bin's prior, in drafts
_PRIOR_LATER_DRAFTS = 8  # until there are as many, later drafts are taken to fare like first ones


class WeightedProbability(NamedTuple):
    """One class of drafts: how likely they are to be right, and how common they are."""

    probability: float
    weight: float


class Calibration:
    """A histogram of one source's confidences, with how often the drafts in each bin were right.

    A bin starts from its confidences, scaled by how all bins have fared, and moves to its own outcomes. Evidence fades
    with every step, drafted or not, so a source that was given up on is tried again.
    """

    def __init__(self) -> None:
        # Fading sums for each bin, over the drafts whose outcome is known.
        self._hits = [0.0] * _NUM_BINS
        self._confidences = [0.0] * _NUM_BINS
        self._overall_scale = 1.0  # hits for each unit of confidence, over all bins
        # Fading sums for each bin, over the first drafts of recent steps.
        self._recent_counts = [0.0] * _NUM_BINS
        self._recent_confidences = [0.0] * _NUM_BINS

    def probability(self, confidence: float) -> float:
        """Returns the probability that a draft with this confidence is right."""
        index = _bin(confidence)
        prior = _PRIOR_TRIALS * (index + 0.5) / _NUM_BINS  # the summed confidence of so many drafts mid-bin
        scale = (self._hits[index] + prior * self._overall_scale) / (self._confidences[index] + prior)
        return min(MAX_PROBABILITY, confidence * scale)

    def recent_first_drafts(self) -> list[WeightedProbability]:
        """Returns the first drafts of recent steps, as one class for each bin that has any."""
        return [
            WeightedProbability(self.probability(total / count), weight=count)
            for count, total in zip(self._recent_counts, self._recent_confidences, strict=True)
            if count > 1e-3
        ]

    def note_first_draft(self, confidence: float) -> None:
        """Records the confidence of a step's first draft, whether or not it was verified."""
        index = _bin(confidence)
        self._recent_counts[index] += 1
        self._recent_confidences[index] += confidence

    def observe(self, confidence: float, was_right: bool) -> None:
        """Records the outcome of one draft."""
        index = _bin(confidence)
        self._confidences[index] += confidence
        if was_right:
            self._hits[index] += 1

    def age(self, steps: float) -> None:
        """Lets the evidence fade by so many steps."""
        self._hits = _faded(self._hits, steps, _OUTCOME_MEMORY)
        self._confidences = _faded(self._confidences, steps, _OUTCOME_MEMORY)
        self._recent_counts = _faded(self._recent_counts, steps, _RECENT_MEMORY)
        self._recent_confidences = _faded(self._recent_confidences, steps, _RECENT_MEMORY)
        self._overall_scale = (sum(self._hits) + 1) / (sum(self._confidences) + 1)


class LaterDrafts:
    """A fading count of how often a draft after the first is right if its parent was, whatever its confidence."""

    def __init__(self) -> None:
        self._hits = 0.0
        self._num_drafts = 0.0

    def probability(self, first_probability: float) -> float:
        """Returns how likely a later draft is to be right if its parent is. Its prior is `first_probability`."""
        return (self._hits + _PRIOR_LATER_DRAFTS * first_probability) / (self._num_drafts + _PRIOR_LATER_DRAFTS)

    def observe(self, outcomes: Sequence[DraftOutcome]) -> None:
        """Records one request's step. Siblings in a tree count as one draft."""
        later = [outcome for outcome in outcomes if outcome.depth > 0]
        self._hits += len([outcome for outcome in later if outcome.was_right])
        self._num_drafts += len({outcome.depth for outcome in later})

    def age(self, steps: float) -> None:
        """Lets the evidence fade by so many steps."""
        kept = (1 - 2 / _OUTCOME_MEMORY) ** steps
        self._hits *= kept
        self._num_drafts *= kept


def _bin(confidence: float) -> int:
    return min(int(confidence * _NUM_BINS), _NUM_BINS - 1)


def _faded(sums: list[float], steps: float, memory: int) -> list[float]:
    kept = (1 - 1 / memory) ** steps
    return [value * kept for value in sums]
