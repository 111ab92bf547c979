"""`Teacher`: the target in the real engine, which answers prompts and gives the hidden states of any text."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from torch import Tensor

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.executor import ExecutorRequest, ExecutorResponse, PyExecutor
from spec_exec.training.data.recorder import Recorder, RecorderConfig
from spec_exec.training.target import TargetSetup


class Answer(NamedTuple):
    """A prompt, and what the target wrote after it."""

    tokens: tuple[int, ...]  # of both
    prompt_length: int

    @property
    def prompt(self) -> tuple[int, ...]:
        return self.tokens[: self.prompt_length]

    @property
    def reply(self) -> tuple[int, ...]:
        return self.tokens[self.prompt_length :]

    @property
    def anchors(self) -> range:
        """The positions from which a drafter drafts in service: every token of the reply but its last."""
        return range(self.prompt_length, len(self.tokens) - 1)


class Recording(NamedTuple):
    """An answer, with the states that the engine computed on its way."""

    answer: Answer
    states: Tensor  # [tokens - 1, taps + 1, hidden]; the last token was never run
    has_ended: bool  # by the target's own choice, and not at the limit


class Teacher:
    """The engine, with a `Recorder` in the drafter's place. It loads on first use, and again after `close`."""

    def __init__(self, target: TargetSetup, taps: tuple[int, ...]) -> None:
        self._target = target
        self._taps = taps
        self._executor: PyExecutor | None = None
        self._recorders: list[Recorder] = []  # the engine's one, while it is loaded
        self.load_seconds = 0.0

    def answer(self, prompt: Sequence[int], max_tokens: int, temperature: float, seed: int) -> Future[Recording]:
        """Queues a prompt, or raises `ConfigError`."""
        executor = self._open()
        result = Future[Recording]()

        def finish(final: ExecutorResponse) -> None:
            # This runs on the executor's thread, before another request can have the slot.
            try:
                if final.error is not None:
                    raise final.error
                answer = Answer((*prompt, *final.token_ids), len(prompt))
                states = self._recorders[0].states_of(answer.tokens[:-1])
                result.set_result(Recording(answer, states, final.finish_reason == "stop"))
            except Exception as error:
                result.set_exception(error)

        params = SamplingParams(
            max_tokens=min(max_tokens, self._target.max_seq_len - len(prompt)),
            temperature=temperature,
            seed=seed,
            max_draft_len=0,
            detokenize=False,
        )
        executor.enqueue_request(ExecutorRequest(prompt, params), finish)
        return result

    def states(self, answers: Sequence[Answer]) -> list[Tensor]:
        """Computes the states of answers again, by reading each as a prompt."""
        pending = [self.answer(answer.tokens[:-1], max_tokens=1, temperature=0, seed=0) for answer in answers]
        return [future.result().states for future in pending]

    def tables(self) -> tuple[Tensor, Tensor]:
        """Returns the target's embedding and head. No request may be running."""
        self._open()
        return self._recorders[0].read_tables()

    def close(self) -> None:
        """Cancels what is unfinished, and frees the target."""
        if self._executor is not None:
            self._executor.shutdown()
        self._executor = None
        self._recorders.clear()

    def _open(self) -> PyExecutor:
        if self._executor is None:
            started_at = time.monotonic()
            max_seq_len = self._target.max_seq_len
            recording = RecorderConfig(taps=self._taps, max_seq_len=max_seq_len, on_load=self._recorders.append)
            # With the overlap scheduler, a slot could pass to the next request before its states were read.
            options = self._target.engine_options(recording) | {"disable_overlap_scheduler": True}
            self._executor = PyExecutor(options)
            self.load_seconds = time.monotonic() - started_at
        return self._executor
