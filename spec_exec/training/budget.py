"""`Budget`: the clock of a run, and how its minutes are divided among answering, training and the verdict."""

import time

_ANSWERING_SHARE = 0.3  # at most; what a small dataset leaves of it goes to training
_LATEST_ANSWER_SHARE = 0.45  # by when the answers that were begun have to be finished
_RACE_SHARE = 0.05
_MAX_RACE_SECONDS = 120
_LOADS_FOR_VERDICT = 3  # of the engine
_ACCEPT_LENGTH_SHARE = 0.025  # for answering the held-out prompts again
_MAX_ACCEPT_LENGTH_SECONDS = 120


class Budget:
    """The seconds that a run has, and has spent. After an interruption it goes on from the time of its last save."""

    def __init__(self, minutes: float) -> None:
        self.total = 60 * minutes
        self._started_at = time.monotonic()

    @property
    def spent(self) -> float:
        return time.monotonic() - self._started_at

    def add_earlier(self, seconds: float) -> None:
        """Counts the time that the run took before it was interrupted."""
        self._started_at -= seconds

    @property
    def answering_is_over(self) -> bool:
        return self.spent > _ANSWERING_SHARE * self.total

    @property
    def answering_is_overdue(self) -> bool:
        return self.spent > _LATEST_ANSWER_SHARE * self.total

    @property
    def race_seconds(self) -> float:
        """The time for racing the drafter against plain decoding and lookup."""
        return min(_RACE_SHARE * self.total, _MAX_RACE_SECONDS)

    def end_of_training(self, load_seconds: float) -> float:
        """Returns the value of `spent` at which training has to end, given how long the target takes to load."""
        accept_length_seconds = min(_ACCEPT_LENGTH_SHARE * self.total, _MAX_ACCEPT_LENGTH_SECONDS)
        return self.total - _LOADS_FOR_VERDICT * load_seconds - accept_length_seconds - self.race_seconds
