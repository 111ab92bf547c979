"""Has the target answer prompts, and keeps its answers in *shards*: small files that are each written whole.

Shard 0 is held out. It is never trained on, and is answered greedily, so that accept lengths on it are repeatable.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tqdm.auto import tqdm

from spec_exec.errors import ConfigError
from spec_exec.training.budget import Budget
from spec_exec.training.data.prompts import PromptSource, seed_for
from spec_exec.training.data.states import StateCache
from spec_exec.training.data.teacher import Answer, Recording, Teacher
from spec_exec.training.ranks import Ranks
from spec_exec.training.storage import read_json, write_json

MIN_PROMPTS = 20
_MIN_TRAINING_TOKENS = 500
_PROMPTS_PER_SHARD = 16
_HELD_OUT_PROMPTS = 48  # or a fifth of them, if that is fewer


class Answers(NamedTuple):
    """All answers of a run that have an anchor."""

    training: list[Answer]
    held_out: list[Answer]

    @property
    def num_training_tokens(self) -> int:
        return sum(len(answer.anchors) for answer in self.training)


def read_answers(folder: Path) -> Answers:
    """Returns the answers in a folder of shards, or raises `ConfigError` if they are too few to learn from."""
    held_out: list[Answer] = []
    training: list[Answer] = []
    for path in sorted(folder.glob("*.json")):
        shard = [Answer((*each["prompt"], *each["reply"]), len(each["prompt"])) for each in read_json(path)["answers"]]
        destination = held_out if path == _shard_path(folder, 0) else training
        destination += [answer for answer in shard if answer.anchors]
    held_out_prompts = {answer.prompt for answer in held_out}
    answers = Answers([answer for answer in training if answer.prompt not in held_out_prompts], held_out)
    if not held_out or answers.num_training_tokens < _MIN_TRAINING_TOKENS:
        raise ConfigError(
            f"There is too little data: {len(held_out)} held-out answers, and {answers.num_training_tokens} tokens in "
            f"the others, where {_MIN_TRAINING_TOKENS} are the least. Raise --minutes, or give more prompts that fit, "
            "or ones that get longer answers."
        )
    return answers


def seconds_spent(folder: Path) -> float:
    """Returns how much of the budget had gone when the latest shard was written."""
    return max((read_json(path)["seconds_spent"] for path in folder.glob("*.json")), default=0.0)


def _shard_path(folder: Path, index: int) -> Path:
    return folder / f"{index:06}.json"


@dataclass(frozen=True, kw_only=True)
class AnswerWriter:
    """The stage that fills a folder with shards. Each rank writes every so many, and skips those that are there."""

    folder: Path
    source: PromptSource
    teacher: Teacher
    cache: StateCache
    budget: Budget
    ranks: Ranks
    max_tokens: int
    temperature: float
    seed: int
    max_in_flight: int  # prompts; more than a batch, so that the engine never runs a part of one

    def write(self) -> None:
        """Writes shards until the prompts or their share of the budget run out."""
        in_flight = deque[tuple[int, list[Future[Recording]]]]()
        with tqdm(
            desc="Answering", total=self.source.num_prompts, unit="prompt", disable=not self.ranks.is_first
        ) as bar:
            for index, numbers in self._own_shards():
                if _shard_path(self.folder, index).exists():
                    bar.update(len(numbers) * self.ranks.size)
                    continue
                if index > self.ranks.size and self.budget.answering_is_over:
                    break
                in_flight.append((index, self._start_shard(index, numbers)))
                while sum(len(futures) for _, futures in in_flight) > self.max_in_flight:
                    bar.update(self._finish_shard(*in_flight.popleft()) * self.ranks.size)
            while in_flight:
                if in_flight[0][0] > self.ranks.size and self.budget.answering_is_overdue:
                    self.teacher.close()  # which cancels the rest
                    break
                bar.update(self._finish_shard(*in_flight.popleft()) * self.ranks.size)

    def _own_shards(self) -> Iterator[tuple[int, range]]:
        """Yields the index of each of this rank's shards, and the numbers of its prompts."""
        total = self.source.num_prompts
        num_held_out = _HELD_OUT_PROMPTS if total is None else min(_HELD_OUT_PROMPTS, total // 5)
        for index in itertools.count(self.ranks.rank, self.ranks.size):
            stop = num_held_out + index * _PROMPTS_PER_SHARD
            start = stop - _PROMPTS_PER_SHARD if index > 0 else 0
            if total is not None and start >= total:
                return
            yield index, range(start, stop if total is None else min(stop, total))

    def _start_shard(self, index: int, numbers: range) -> list[Future[Recording]]:
        temperature = self.temperature if index > 0 else 0
        return [
            self.teacher.answer(prompt, self.max_tokens, temperature, seed_for(self.seed, "answer", index, position))
            for position, prompt in enumerate(self.source.prompts(numbers))
        ]

    def _finish_shard(self, index: int, futures: list[Future[Recording]]) -> int:
        """Waits for a shard's answers and writes them. Returns how many there are."""
        answers = []
        for future in futures:
            recording = future.result()
            self.cache.add(recording.answer, recording.states)
            answers.append({"prompt": recording.answer.prompt, "reply": recording.answer.reply})
        write_json(_shard_path(self.folder, index), {"seconds_spent": self.budget.spent, "answers": answers})
        return len(answers)
