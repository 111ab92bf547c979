"""`StateCache`: the hidden states of answers, on disk within a budget, and computed again beyond it."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from spec_exec.errors import StorageError
from spec_exec.training.data.teacher import Answer, Teacher
from spec_exec.training.storage import write_tensors

logger = logging.getLogger(__name__)

_ANSWERS_AT_ONCE = 8


class StateCache:
    """A folder with a file for each answer, named after its tokens. The ranks of a run share it."""

    def __init__(self, folder: Path, teacher: Teacher, max_bytes: float, num_ranks: int) -> None:
        self._folder = folder
        self._teacher = teacher
        used_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        self._bytes_left = (max_bytes - used_bytes) / num_ranks

    def __contains__(self, answer: Answer) -> bool:
        return self._path(answer).exists()

    def add(self, answer: Answer, states: Tensor) -> None:
        """Keeps an answer's states, if there is room for them."""
        if states.nbytes > self._bytes_left:
            return
        try:
            write_tensors(self._path(answer), {"states": states})
            self._bytes_left -= states.nbytes
        except StorageError as error:
            logger.warning("No more states are cached, so they will be computed again as they are needed. %s", error)
            self._bytes_left = 0

    def get(self, answers: Sequence[Answer]) -> list[Tensor]:
        """Returns each answer's `[tokens - 1, taps + 1, hidden]` states."""
        missing = [answer for answer in answers if answer not in self]
        computed = dict(zip(missing, self._teacher.states(missing), strict=True))
        for answer, states in computed.items():
            self.add(answer, states)
        return [
            computed[answer] if answer in computed else load_file(self._path(answer))["states"] for answer in answers
        ]

    def each(self, answers: Sequence[Answer]) -> Iterator[tuple[Answer, Tensor]]:
        """Yields each answer with its states, of which it holds only a few at a time."""
        for start in range(0, len(answers), _ANSWERS_AT_ONCE):
            some = answers[start : start + _ANSWERS_AT_ONCE]
            yield from zip(some, self.get(some), strict=True)

    def _path(self, answer: Answer) -> Path:
        digest = hashlib.sha256(repr(answer.tokens).encode()).hexdigest()
        return self._folder / f"{digest[:32]}.safetensors"
