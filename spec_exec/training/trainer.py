"""`Trainer`: the loop of steps, with the evaluations, the export of the best drafter, and the checkpoints."""

import logging
import math
import random
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache

import torch
from safetensors.torch import load_file
from torch import Tensor
from tqdm.auto import tqdm

from spec_exec.arithmetic import ceil_div
from spec_exec.config.training import TrainArgs
from spec_exec.errors import TrainingError
from spec_exec.training.budget import Budget
from spec_exec.training.data.answers import Answers
from spec_exec.training.data.prompts import seed_for
from spec_exec.training.data.states import StateCache
from spec_exec.training.data.teacher import Answer
from spec_exec.training.design import Recipe
from spec_exec.training.drafter.blocks import Blocks, Example
from spec_exec.training.drafter.files import checkpoint_tensors
from spec_exec.training.drafter.loss import Objective
from spec_exec.training.drafter.model import TrainableDrafter
from spec_exec.training.evaluation import evaluate
from spec_exec.training.folder import RunFolder
from spec_exec.training.logit_edits import LogitEdits
from spec_exec.training.optimizer import Optimizers
from spec_exec.training.ranks import Ranks
from spec_exec.training.report import MAX_PASSES, CurvePoint
from spec_exec.training.storage import read_notes, write_tensors

logger = logging.getLogger(__name__)

_NUM_EVALUATIONS = 8  # after the one before the first step
_MAX_GRADIENT_NORM = 1.0
_SECONDS_BETWEEN_SAVES = 60
_OPTIMIZER_PREFIX = "optimizer."


@dataclass
class Progress:
    """How far training has come. It is saved with the weights, and the batches depend on nothing else."""

    started_at: float  # these two are seconds of the budget
    seconds_spent: float = 0.0
    step: int = 0
    num_anchors: int = 0  # that all ranks have trained on, by the first rank's count
    recent_losses: list[float] = field(default_factory=list)  # since the last evaluation
    evaluation_seconds: float = 0.0  # of the last one
    curve: list[CurvePoint] = field(default_factory=list)


@dataclass(kw_only=True)
class Trainer:
    """The training of one drafter, on one rank."""

    drafter: TrainableDrafter
    target_edits: LogitEdits
    answers: Answers
    cache: StateCache
    folder: RunFolder
    args: TrainArgs
    recipe: Recipe
    budget: Budget
    ranks: Ranks
    device: torch.device
    dtype: torch.dtype  # of the matmuls; the weights are float32

    def __post_init__(self) -> None:
        self.drafter.to(self.device)
        self.drafter.tables = self.drafter.tables.to(self.device, self.dtype)
        self._optimizers = Optimizers(self.drafter, self.recipe.learning_rate, self.dtype)
        self._objective = Objective(self.drafter, self.target_edits)
        self._saved_at = time.monotonic()
        self.progress = Progress(started_at=self.budget.spent)

    def run(self, ends_at: float) -> None:
        """Trains, from the checkpoint if there is one, until the budget has reached `ends_at` or the steps are done."""
        is_resumed = self.ranks.from_first(self.folder.checkpoint.exists())
        if is_resumed:
            self._load()
        else:
            if self.ranks.is_first:
                self.folder.weights.unlink(missing_ok=True)  # untrained, and perhaps of another shape
            self._evaluate_and_save(share_done=0.0)

        objective = self.ranks.sharing_gradients(self._objective)
        share_done = self._share_done(ends_at)
        if is_resumed and share_done == 1:
            logger.info("Training is finished, so no step is taken. To train on, raise --minutes or --steps.")
        bar_format = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"
        with tqdm(
            None, "Training", 1, initial=share_done, bar_format=bar_format, disable=not self.ranks.is_first
        ) as bar:
            while share_done < 1:
                loss = self._step(objective, share_done)
                earlier_share = share_done
                share_done = self._share_done(ends_at)
                if int(share_done * _NUM_EVALUATIONS) > int(earlier_share * _NUM_EVALUATIONS):
                    self._evaluate_and_save(share_done)
                elif self.ranks.is_first and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
                    self._save()
                accept_length = self.progress.curve[-1].accept_length
                bar.set_postfix_str(f"step {self.progress.step}, loss {loss:.2f}, accept length {accept_length:.2f}")
                bar.update(share_done - bar.n)
        if self.ranks.from_first(self.progress.curve[-1].step < self.progress.step or not self.folder.weights.exists()):
            self._evaluate_and_save(share_done)

    @property
    def num_passes(self) -> float:
        """How often each anchor has been trained on, on average."""
        return self.progress.num_anchors / self.answers.num_training_tokens

    def release_device(self) -> None:
        """Frees the device for the engine. No step can follow."""
        del self._optimizers
        self.drafter.to("cpu")
        self.drafter.tables = self.drafter.tables.to(torch.device("cpu"), self.dtype)

    def _share_done(self, ends_at: float) -> float:
        """Returns how much of the training is behind, from 0 to 1. The learning rate follows it."""
        progress = self.progress
        if self.args.steps is not None:
            return min(progress.step / self.args.steps, 1) if self.args.steps else 1
        seconds = ends_at - progress.evaluation_seconds - progress.started_at
        by_time = (self.budget.spent - progress.started_at) / seconds if seconds > 0 else 1
        return self.ranks.from_first(min(max(by_time, self.num_passes / MAX_PASSES), 1))

    def _step(self, objective: torch.nn.Module, share_done: float) -> float:
        blocks = Blocks.of(self._examples(), self.drafter.num_drafts, self.device, self.dtype)
        with self._autocast():
            scores = objective(blocks)
        scores.loss.backward()

        gradient_norm = float(torch.nn.utils.clip_grad_norm_(self.drafter.parameters(), _MAX_GRADIENT_NORM))
        if not math.isfinite(gradient_norm):  # the ranks share their gradients, and so all stop here
            raise TrainingError(
                f"The loss is no longer finite, at step {self.progress.step}. The best drafter so far is in "
                f"{self.folder.path}. To go on from the last checkpoint, run the same command with a --learning-rate "
                f"below {self.recipe.learning_rate:g}."
            )
        self._optimizers.step(share_done)

        loss = float(scores.draft_loss)
        self.progress.step += 1
        self.progress.num_anchors += len(blocks.anchors) * self.ranks.size
        self.progress.recent_losses.append(loss)
        return loss

    def _examples(self) -> list[Example]:
        """Returns this rank's part of the step: the next answers of a shuffled order, and random anchors in each."""
        training = self.answers.training
        num_answers = ceil_div(self.recipe.anchors_per_step, self.recipe.anchors_per_answer)
        anchors_per_answer = self.recipe.anchors_per_step // num_answers
        first = (self.progress.step * self.ranks.size + self.ranks.rank) * num_answers
        answers = []
        for visit in range(first, first + num_answers):
            epoch, place = divmod(visit, len(training))
            answers.append(training[_shuffled_order(len(training), self.args.seed, epoch)[place]])

        rng = random.Random(seed_for(self.args.seed, "anchors", first))
        return [
            Example(torch.tensor(answer.tokens), states, _sample_anchors(answer, anchors_per_answer, rng))
            for answer, states in zip(answers, self.cache.get(answers), strict=True)
        ]

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype is torch.bfloat16)

    def _evaluate_and_save(self, share_done: float) -> None:
        """Adds a point to the curve, exports the drafter if it is the best so far, and saves a checkpoint."""
        progress = self.progress
        started_at = time.monotonic()
        evaluation = None
        if self.ranks.is_first:
            with self._autocast():
                evaluation = evaluate(self._objective, self.answers.held_out, self.cache)
        evaluation = self.ranks.from_first(evaluation)
        assert evaluation is not None

        losses = progress.recent_losses
        point = CurvePoint(
            step=progress.step,
            share_done=share_done,
            minutes=self.budget.spent / 60,
            training_loss=sum(losses) / len(losses) if losses else None,
            held_out_loss=evaluation.loss,
            accept_length=evaluation.accept_length,
        )
        progress.curve.append(point)
        progress.recent_losses = []
        if self.ranks.is_first:
            self._export_if_best(point)
            progress.evaluation_seconds = time.monotonic() - started_at
            if progress.step > 0:  # a checkpoint closes the answers, to which a larger budget could still add
                self._save()

    def _export_if_best(self, point: CurvePoint) -> None:
        """Replaces the exported drafter by a better one. That holds its own score, as it may outlive a checkpoint."""
        weights = self.folder.weights
        if not weights.exists() or point.accept_length > read_notes(weights)["accept_length"]:
            tensors = checkpoint_tensors(self.drafter)
            write_tensors(weights, tensors, {"step": point.step, "accept_length": point.accept_length})

    def _save(self) -> None:
        self.progress.seconds_spent = self.budget.spent
        optimizer_tensors = {
            _OPTIMIZER_PREFIX + name: value for name, value in self._optimizers.state_tensors().items()
        }
        write_tensors(self.folder.checkpoint, self.drafter.state_dict() | optimizer_tensors, asdict(self.progress))
        self._saved_at = time.monotonic()

    def _load(self) -> None:
        notes = read_notes(self.folder.checkpoint)
        notes["curve"] = [CurvePoint(**point) for point in notes["curve"]]
        self.progress = Progress(**notes)
        tensors = load_file(self.folder.checkpoint)
        self.drafter.load_state_dict({name: tensors.pop(name) for name in self.drafter.state_dict()})
        self._optimizers.load_state_tensors(
            {name.removeprefix(_OPTIMIZER_PREFIX): each for name, each in tensors.items()}
        )


@lru_cache(maxsize=2)
def _shuffled_order(count: int, seed: int, epoch: int) -> Sequence[int]:
    return random.Random(seed_for(seed, "order", epoch)).sample(range(count), count)


def _sample_anchors(answer: Answer, count: int, rng: random.Random) -> Tensor:
    return torch.tensor(sorted(rng.sample(answer.anchors, min(count, len(answer.anchors)))))
