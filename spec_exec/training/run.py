"""`train`: one run, from the checks through answering and training to the verdict."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from spec_exec import host
from spec_exec.config.training import SHAPE_OPTIONS, TrainArgs
from spec_exec.errors import ConfigError, InsufficientMemoryError
from spec_exec.training import design, resources, verdict
from spec_exec.training.budget import Budget
from spec_exec.training.card import write_results
from spec_exec.training.data.answers import MIN_PROMPTS, Answers, AnswerWriter, read_answers, seconds_spent
from spec_exec.training.data.dataset import read_dataset
from spec_exec.training.data.prompts import DatasetPrompts, PromptEncoder, PromptSource, WrittenPrompts
from spec_exec.training.data.states import StateCache
from spec_exec.training.data.teacher import Teacher
from spec_exec.training.folder import RunFolder
from spec_exec.training.ranks import Ranks, joining_ranks
from spec_exec.training.report import TrainingReport
from spec_exec.training.start import StartingPoint
from spec_exec.training.storage import read_json, read_notes
from spec_exec.training.target import TargetSetup, place
from spec_exec.training.trainer import Trainer

logger = logging.getLogger(__name__)

# A run goes on only under the same values of these. The budget, the learning rate and the machine may change.
_RUN_OPTIONS = ("num_prompts", "max_tokens", "temperature", "chat_template_kwargs", "seed", *SHAPE_OPTIONS)


def train(target: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any) -> TrainingReport | None:
    """Trains a drafter for `target` into the folder `out`, and returns what the engine measures of it.

    The `options` are those of `TrainArgs`. If `out` holds an interrupted run, that goes on. Under `torchrun`, every
    rank calls this, and all but the first get `None`.
    """
    args = TrainArgs(target=target, out=out, **options)
    budget = Budget(args.minutes)
    with joining_ranks(may_use_gpu=args.llm_options.get("device") != "cpu") as ranks:
        return _Run(args, budget, ranks).complete()


class _Run:
    """One rank's part in a run. Making it does every check that needs no weights."""

    def __init__(self, args: TrainArgs, budget: Budget, ranks: Ranks) -> None:
        self._args = args
        self._budget = budget
        self._ranks = ranks
        self._folder = RunFolder(args.out)
        self._dataset = read_dataset(Path(args.dataset).expanduser()) if args.dataset else None
        self._target = TargetSetup.of(args, default_threads=max(1, host.usable_cores() // ranks.local_size))
        self._settings = self._describe_settings()
        self._folder.check_is_for(self._settings)

        self._recipe = design.Recipe.of(self._target, args)
        self._start = StartingPoint(self._target, self._recipe, args)
        self._teacher = Teacher(self._target, self._start.taps)
        self._source = self._choose_prompts()
        num_parameters = self._start.estimate_parameters()
        resources.check_memory(self._target, self._recipe, num_parameters, ranks.local_size)
        self._cache_bytes = resources.cache_budget(self._folder, args, self._target, num_parameters)

    def complete(self) -> TrainingReport | None:
        folder = self._folder
        self._ranks.wait()  # until all have checked the folder
        with self._claimed_folder() if self._ranks.is_first else nullcontext():
            self._ranks.wait()
            if not folder.settings.exists():
                raise ConfigError(f"Rank {self._ranks.rank} does not see {folder.path}. Put --out on a shared disk.")
            with closing(self._teacher), _torch_threads(self._target.num_threads):
                cache = StateCache(folder.states, self._teacher, self._cache_bytes, self._ranks.size)
                answers = self._gather_answers(cache)
                trainer = self._train(answers, cache)
            self._ranks.wait()
            if not self._ranks.is_first:
                return None
            folder.remove_states()
            trainer.release_device()
            report = self._measure(trainer, answers)
            write_results(folder, report, trainer.drafter.spec)
            return report

    @contextmanager
    def _claimed_folder(self) -> Iterator[None]:
        """Claims the folder. A run that fails with nothing to go on from leaves it free for other settings."""
        folder = self._folder
        with folder.claimed(self._settings):
            try:
                yield
            except BaseException:
                has_own_answers = self._source is not None and any(folder.answers.glob("*.json"))
                if not (has_own_answers or folder.weights.exists() or folder.checkpoint.exists()):
                    folder.remove_work()
                raise

    def _describe_settings(self) -> dict[str, Any]:
        """Returns all that the answers and the drafter's shape depend on, as it is after a trip through JSON."""
        args = self._args
        settings = {
            "target": place(args.target),
            **self._target.weight_options,
            "max_seq_len": self._target.max_seq_len,
            "dataset": self._dataset and self._dataset.digest,
            "answers_from": args.answers_from and place(args.answers_from),
            "init": args.init and place(args.init),
            **{name: getattr(args, name) for name in _RUN_OPTIONS},
        }
        return dict(json.loads(json.dumps(settings, default=str)))

    def _choose_prompts(self) -> PromptSource | None:
        """Returns the source of the prompts, or `None` if an earlier run's answers are used."""
        args = self._args
        if args.answers_from is not None:
            self._check_answers_suit(RunFolder(args.answers_from))
            return None
        encoder = PromptEncoder(self._target, args)
        source: PromptSource
        if self._dataset is None:
            source = WrittenPrompts(self._teacher, encoder, args)
        else:
            source = DatasetPrompts(self._dataset.prompts, encoder, args)
        if source.num_prompts is not None and source.num_prompts < MIN_PROMPTS:
            raise ConfigError(
                f"There is too little data: {source.num_prompts} distinct prompts, where {MIN_PROMPTS} are the least "
                "and a useful drafter needs about a thousand. Give more, or none for the target to write its own."
            )
        return source

    def _check_answers_suit(self, other: RunFolder) -> None:
        if not other.settings.exists():
            raise ConfigError(f"answers_from: {other.path} is not the folder of a run. Give an earlier --out.")
        earlier = read_json(other.settings)
        for name in ("target", *self._target.weight_options):
            if earlier.get(name) != self._settings[name]:
                raise ConfigError(
                    f"answers_from: those answers are of another model, whose {name} was {earlier.get(name)!r:.80}. "
                    "A drafter has to learn from its own target's; give --dataset instead."
                )
        longest = max(len(answer.tokens) for part in read_answers(other.answers) for answer in part)
        if longest > self._target.max_seq_len:
            raise ConfigError(f"answers_from: its longest text has {longest} tokens. Raise --max-seq-len to that.")

    def _gather_answers(self, cache: StateCache) -> Answers:
        """Returns the answers. Once training has begun there are no new ones, as its batches depend on them."""
        args = self._args
        folder = self._folder
        if folder.checkpoint.exists():
            self._budget.add_earlier(read_notes(folder.checkpoint)["seconds_spent"])
            logger.info(
                "Going on from the checkpoint, %.1f minutes into the run. No more answers are written.",
                self._budget.spent / 60,
            )
        elif self._source is not None:
            self._budget.add_earlier(seconds_spent(folder.answers))
            logger.info("Up to %s of disk will hold hidden states.", host.format_bytes(self._cache_bytes))
            AnswerWriter(
                folder=folder.answers,
                source=self._source,
                teacher=self._teacher,
                cache=cache,
                budget=self._budget,
                ranks=self._ranks,
                max_tokens=self._recipe.max_tokens,
                temperature=args.temperature,
                seed=args.seed,
                max_in_flight=2 * self._target.max_batch_size,
            ).write()
        elif args.answers_from is not None and self._ranks.is_first:
            folder.copy_answers_from(RunFolder(args.answers_from))
        self._ranks.wait()
        try:
            return read_answers(folder.answers)
        except ConfigError:
            if self._ranks.is_first and not folder.weights.exists():
                folder.remove_work()  # it is next to nothing, and would hold the folder to these settings
            raise

    def _train(self, answers: Answers, cache: StateCache) -> Trainer:
        drafter = self._start.create_drafter(self._folder, answers, self._teacher, cache, self._ranks)
        if all(answer in cache for part in answers for answer in part):
            self._teacher.close()
        logger.info(
            "Training %d layers and a block of %d, over %d tokens of the vocabulary, on %d answers with %d tokens.",
            drafter.spec.decoder.num_layers,
            drafter.spec.gamma,
            drafter.spec.draft_vocab_size,
            len(answers.training),
            answers.num_training_tokens,
        )
        trainer = Trainer(
            drafter=drafter,
            target_edits=self._target.logit_edits,
            answers=answers,
            cache=cache,
            folder=self._folder,
            args=self._args,
            recipe=self._recipe,
            budget=self._budget,
            ranks=self._ranks,
            device=self._target.device,
            dtype=resources.matmul_dtype(self._target),
        )
        try:
            trainer.run(ends_at=self._budget.end_of_training(self._teacher.load_seconds))
        except torch.OutOfMemoryError:
            raise InsufficientMemoryError(
                f"Training with {self._recipe.anchors_per_step} anchors to a step does not fit in memory. "
                "Run the same command with a lower --anchors-per-step."
            ) from None
        if trainer.progress.step == 0 and self._args.steps is None:
            raise ConfigError(
                f"The budget ran out before the first step, after {self._budget.spent / 60:.1f} minutes. "
                "Run the same command with --minutes at ten times that or more."
            )
        return trainer

    def _measure(self, trainer: Trainer, answers: Answers) -> TrainingReport:
        logger.info("Measuring the drafter in the engine...")
        target = self._target
        folder = self._folder
        exported = read_notes(folder.weights)
        acceptance = verdict.measure_acceptance(target, folder.path, answers.held_out)
        speeds = verdict.measure_speeds(target, folder.path, answers.held_out, self._budget.race_seconds)
        is_gpu = target.device.type == "cuda"
        return TrainingReport(
            target=self._args.target,
            target_options={name: value for name, value in target.weight_options.items() if value is not None},
            folder=str(folder.path),
            data=self._describe_data(),
            device=torch.cuda.get_device_name(target.device) if is_gpu else f"{target.num_threads} threads of a CPU",
            minutes=self._budget.spent / 60,
            num_parameters=sum(parameter.numel() for parameter in trainer.drafter.parameters()),
            num_answers=len(answers.training),
            num_tokens=answers.num_training_tokens,
            num_passes=trainer.num_passes,
            num_held_out=len(answers.held_out),
            curve=trainer.progress.curve,
            best_step=exported["step"],
            estimated_accept_length=exported["accept_length"],
            accept_length=acceptance.accept_length,
            acceptance_by_position=acceptance.by_position,
            speeds=speeds,
        )

    def _describe_data(self) -> str:
        if self._args.answers_from is not None:
            return f"the prompts of the run {Path(self._args.answers_from).name}"
        return "prompts that the target wrote" if self._args.dataset is None else Path(self._args.dataset).name


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    earlier = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)
