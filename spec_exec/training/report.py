"""`TrainingReport`: what a run has made and measured, as data and in words."""

import shlex
from dataclasses import dataclass

MAX_PASSES = 24  # over the anchors; by then a drafter is only learning its answers by heart

_MIN_SPEED_UP_THAT_PAYS = 1.05  # less is within a machine's noise
_MAX_ESTIMATE_ERROR = 0.05


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """One evaluation during training. The losses are the drafts' cross-entropy against the target's distribution."""

    step: int
    share_done: float  # of the training
    minutes: float  # of the budget
    training_loss: float | None  # the mean since the evaluation before
    held_out_loss: float
    accept_length: float  # the trainer's estimate, on the held-out answers


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """Tokens per second after the first, for one request at a time on held-out prompts."""

    plain: float
    lookup: float
    drafter: float
    num_prompts: int
    num_identical: int  # of the drafter's replies, to plain decoding's


@dataclass(frozen=True, kw_only=True)
class TrainingReport:
    """The result of a run, which its folder holds as `report.json`."""

    target: str
    target_options: dict[str, str]  # those that change its weights, such as `lora`
    folder: str
    data: str  # where the prompts came from, in words
    device: str
    minutes: float
    num_parameters: int
    num_answers: int  # these two were trained on
    num_tokens: int
    num_passes: float  # over those tokens
    num_held_out: int
    curve: list[CurvePoint]
    best_step: int  # the one that was exported
    estimated_accept_length: float  # by the trainer; the rest is from the engine
    accept_length: float
    acceptance_by_position: list[float]
    speeds: Speeds

    @property
    def speed_up(self) -> float:
        """How many times as fast as plain decoding the drafter is."""
        return self.speeds.drafter / self.speeds.plain

    @property
    def speed_up_over_lookup(self) -> float:
        return self.speeds.drafter / self.speeds.lookup

    @property
    def pays(self) -> bool:
        """Whether the drafter is clearly faster than both plain decoding and lookup, which needs no training."""
        return min(self.speed_up, self.speed_up_over_lookup) >= _MIN_SPEED_UP_THAT_PAYS

    def serve_command(self, drafter: str) -> str:
        """Returns the command that serves the target, as it was trained for, with the drafter at this path."""
        flags = [word for name, value in self.target_options.items() for word in (f"--{name}", value)]
        return shlex.join(["spec-exec", "serve", self.target, *flags, "--draft", drafter])

    def findings(self) -> list[str]:
        """Returns the verdict, as sentences."""
        speeds = self.speeds
        lines = [
            f"Accept length in the engine: {self.accept_length:.2f}, on {self.num_held_out} held-out prompts. "
            f"The trainer's estimate was {self.estimated_accept_length:.2f}.",
            f"Speed: {speeds.drafter:.1f} tokens/s. That is {self.speed_up:.2f}x plain decoding ({speeds.plain:.1f}), "
            f"and {self.speed_up_over_lookup:.2f}x lookup ({speeds.lookup:.1f}). "
            f"{speeds.num_identical} of {speeds.num_prompts} replies are identical to plain decoding's.",
        ]
        if abs(self.estimated_accept_length / self.accept_length - 1) > _MAX_ESTIMATE_ERROR:
            lines.append("The engine and the trainer differ by over 5%. Try serving with --draft-quantization none.")
        if self.best_step == 0:
            lines.append("No step made the drafter better, so this is the one that the run began with.")
        if self.num_passes >= MAX_PASSES:
            lines.append("The answers have been used up: more prompts would help, and more time would not.")
        if not self.pays:
            lines.append("This drafter does not pay here. Use --draft lookup, or train for longer and on more prompts.")
        lines.append(
            f"These figures hold for prompts like those it learnt from: {self.data}. "
            "A narrow dataset gives a narrow drafter, which on other text may gain nothing."
        )
        return lines
