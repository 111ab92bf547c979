"""How much faster speculation is making decoding, by the planner's own timings."""

from spec_exec.executor.messages import SpeedUp

_MEMORY_STEPS = 256  # over which the recent figure fades
_MIN_STEPS = 16  # before which there is no such figure


class Speedometer:
    """The sums of the seconds that decoding took, and of those that plain decoding would have taken."""

    def __init__(self) -> None:
        self._num_steps = 0
        self._seconds = 0.0
        self._plain_seconds = 0.0
        self._recent_seconds = 0.0
        self._recent_plain_seconds = 0.0

    def observe(self, seconds: float, plain_seconds: float) -> None:
        """Counts a step in which some request decoded."""
        kept = 1 - 1 / _MEMORY_STEPS
        self._num_steps += 1
        self._seconds += seconds
        self._plain_seconds += plain_seconds
        self._recent_seconds = kept * self._recent_seconds + seconds
        self._recent_plain_seconds = kept * self._recent_plain_seconds + plain_seconds

    def read(self) -> SpeedUp:
        is_known = self._num_steps >= _MIN_STEPS and self._recent_seconds > 0
        recent = self._recent_plain_seconds / self._recent_seconds if is_known else None
        return SpeedUp(self._seconds, self._plain_seconds, recent)
