"""`Watchdog`: a thread that notices when the executor's thread has been in one step for too long."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_MAX_TICK_SECONDS = 0.25
_MIN_TICKS = 10  # in one time-out
# A step with a prompt has many more rows than one that decodes. The first one also reads and compiles what it needs.
_PREFILL_FACTOR = 4


@dataclass
class _Step:
    """The step that is being watched."""

    allowed_seconds: float
    seconds: float = 0.0


class Watchdog:
    """The keeper of `step_timeout`. With a `timeout` of `None`, it does nothing.

    It counts its own ticks and reads no clock, so the time for which the whole process is suspended does not count.
    """

    def __init__(self, timeout: float | None, on_hang: Callable[[str], None]) -> None:
        """Starts to watch. `on_hang` is called at most once, on the watchdog's thread, with the reason."""
        self._timeout = timeout
        self._on_hang = on_hang
        self._step: _Step | None = None
        self._is_closed = threading.Event()
        if timeout is not None:
            tick = min(_MAX_TICK_SECONDS, timeout / _MIN_TICKS)
            threading.Thread(target=self._watch, args=(tick,), name="spec-exec-watchdog", daemon=True).start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Times the block as one step."""
        if self._timeout is not None:
            self._step = _Step(self._timeout)
        try:
            yield
        finally:
            self._step = None

    def allow_prefill(self) -> None:
        """Gives the present step the longer time of one that reads a prompt."""
        if self._timeout is not None and self._step is not None:
            self._step.allowed_seconds = _PREFILL_FACTOR * self._timeout

    def close(self) -> None:
        """Ends the watchdog's thread."""
        self._is_closed.set()

    def _watch(self, tick: float) -> None:
        previous = None
        while not self._is_closed.wait(tick):
            step = self._step
            if step is not None and step is previous:
                step.seconds += tick
                if step.seconds >= step.allowed_seconds:
                    self._on_hang(
                        f"a step did not end within {step.allowed_seconds:g} seconds, so the device, a rank or a "
                        "callback has hung (if steps are only slow, raise step_timeout)"
                    )
                    return
            previous = step
