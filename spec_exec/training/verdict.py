"""Loads the exported drafter in the real engine, and measures it on the held-out prompts."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import InsufficientMemoryError
from spec_exec.executor.scheduler.acceptance_watch import AcceptanceWatch
from spec_exec.llm import LLM
from spec_exec.training.data.teacher import Answer
from spec_exec.training.report import Speeds
from spec_exec.training.target import TargetSetup

_WARM_UP_TOKENS = 32
_MIN_RACED_PROMPTS = 2


class Acceptance(NamedTuple):
    """How many of a drafter's drafts the engine accepts, when it verifies them all and lookup has no part."""

    accept_length: float
    by_position: list[float]  # the share of the rounds that accepted draft 1, 2 and so on


@contextmanager
def _without_acceptance_warning() -> Iterator[None]:
    """Silences the engine's guess that a weak drafter has been misread. The trainer's estimate settles that here."""
    logger = logging.getLogger(AcceptanceWatch.__module__)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@_without_acceptance_warning()
def measure_acceptance(target: TargetSetup, drafter: Path, answers: Sequence[Answer]) -> Acceptance:
    speculation = {"speculative_model": drafter, "adaptive": False, "sa_config": None}
    with LLM(**target.engine_options(speculation)) as llm:
        prompts = [list(answer.prompt) for answer in answers]
        outputs = llm.generate(prompts, [_greedy(len(answer.reply)) for answer in answers], use_tqdm=False)
    histograms = [output.outputs[0].speculative_decoding.acceptance_histogram for output in outputs]
    rounds_by_accepted = [sum(counts) for counts in itertools.zip_longest(*histograms, fillvalue=0)]
    num_rounds = sum(rounds_by_accepted) or 1
    by_position = [sum(rounds_by_accepted[depth:]) / num_rounds for depth in range(1, len(rounds_by_accepted))]
    return Acceptance(1 + sum(by_position), by_position)


@dataclass
class _Contender:
    """One way of decoding, and its totals after each answer's first token."""

    max_draft_len: int | None = None
    seconds: float = 0.0
    replies: list[list[int]] = field(default_factory=list)

    @property
    def tokens_per_second(self) -> float:
        return sum(len(reply) - 1 for reply in self.replies) / self.seconds

    def run(self, llm: LLM, answer: Answer) -> None:
        result = llm.generate(list(answer.prompt), _greedy(len(answer.reply), self.max_draft_len))
        output = result.outputs[0]
        times = output.request_perf_metrics
        assert times is not None
        assert times.last_token_time is not None
        assert times.first_token_time is not None
        self.seconds += times.last_token_time - times.first_token_time
        self.replies.append(list(output.token_ids))


@_without_acceptance_warning()
def measure_speeds(target: TargetSetup, drafter: Path, answers: Sequence[Answer], seconds: float) -> Speeds:
    """Races the drafter, as `--draft` serves it, against plain decoding and lookup, one request at a time.

    They take turns, so that a busy machine slows them alike. If two engines do not fit, the drafter goes last.
    """
    plain = _Contender(
        max_draft_len=0
    )  # on lookup's engine, since a drafter with taps works even when it drafts nothing
    lookup = _Contender()
    trained = _Contender()
    with ExitStack() as engines:
        lookup_llm = engines.enter_context(_warm_engine(target, "lookup", answers[-1]))
        turns = [(plain, lookup_llm), (lookup, lookup_llm)]
        try:
            turns.append((trained, engines.enter_context(_warm_engine(target, drafter, answers[-1]))))
        except InsufficientMemoryError:
            seconds *= 2 / 3
        ends_at = time.monotonic() + seconds
        for number, answer in enumerate(answers):
            if number >= _MIN_RACED_PROMPTS and time.monotonic() > ends_at:
                break
            for contender, llm in turns:
                contender.run(llm, answer)
            turns.reverse()
    if not trained.replies:
        with _warm_engine(target, drafter, answers[-1]) as llm:
            for answer in answers[: len(plain.replies)]:
                trained.run(llm, answer)

    return Speeds(
        plain=plain.tokens_per_second,
        lookup=lookup.tokens_per_second,
        drafter=trained.tokens_per_second,
        num_prompts=len(plain.replies),
        num_identical=sum(reply == other for reply, other in zip(plain.replies, trained.replies, strict=True)),
    )


def _warm_engine(target: TargetSetup, drafter: Path | str, answer: Answer) -> LLM:
    """Returns an engine whose planner has timed some steps."""
    llm = LLM(**target.engine_options({"speculative_model": drafter}, max_batch_size=1))
    llm.generate(list(answer.prompt), _greedy(min(_WARM_UP_TOKENS, len(answer.reply))))
    return llm


def _greedy(max_tokens: int, max_draft_len: int | None = None) -> SamplingParams:
    return SamplingParams(max_tokens=max_tokens, temperature=0, max_draft_len=max_draft_len, return_perf_metrics=True)
