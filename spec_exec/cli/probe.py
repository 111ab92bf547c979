"""Measures a drafter's acceptance on a few prompts and, where it is poor, that of other ways to read the drafter."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from spec_exec.cli.options import as_chat
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.executor.startup.resolved_config import ResolvedConfig
from spec_exec.llm import LLM

_PROMPTS = (
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. How far does it get in 4 hours? Show your steps.",
    "Explain why the sky is blue.",
    "Write a short letter that thanks a friend for a book.",
)
_GOOD_SHARE = 0.75  # well above the run-time warning's bar: an alternative costs only time
_CLEARLY_BETTER = 1.1
# These replace or thin out the drafter's guesses, or hide wrong ones among branches.
_NOT_PROBED = (
    *("sa_config", "use_sa_spec", "sa_spec_threshold", "max_concurrency"),
    *("use_dynamic_tree", "dynamic_tree_max_topK", "max_total_draft_tokens"),
)


@dataclass(frozen=True)
class Workload:
    prompts: list[str] | None
    max_tokens: int
    template_kwargs: dict[str, Any] | None  # None for raw prompts


@dataclass(frozen=True)
class Trial:
    changes: dict[str, Any]
    steps: int
    accept_length: float
    acceptance_by_position: list[float]  # the share of steps that accept at least that many drafts

    @property
    def is_good(self) -> bool:
        """Of the first drafts, and of all drafts that follow accepted ones, most are accepted."""
        shares = self.acceptance_by_position
        return min(shares[0], sum(shares) / (1 + sum(shares[:-1]))) >= _GOOD_SHARE


def run_probe(options: dict[str, Any], resolved: ResolvedConfig, workload: Workload) -> dict[str, Any]:
    given = dict(options["speculative_config"])
    trials = [own := _measure(options, given, {}, workload)]
    is_good = own.is_good
    with _without_notices():
        for changes in [] if is_good or resolved.mode is None else resolved.mode.alternatives():
            # The other layout may be a draft short of the length that was asked for, or ruled out by the config.
            for attempt in changes, changes | dict.fromkeys(("max_draft_len", "draft_len_schedule")):
                with suppress(ConfigError, CheckpointError):
                    trials.append(_measure(options, given, attempt, workload))
                    break

    best = max(trials, key=lambda trial: trial.accept_length)
    better = None
    if best.accept_length > _CLEARLY_BETTER * own.accept_length:
        verdict = f"This raises the accept length from {own.accept_length:.2f} to {best.accept_length:.2f}:"
        better = {
            "speculative_config": {key: value for key, value in (given | best.changes).items() if value is not None}
        }
    elif is_good:
        verdict = "The drafter works."
    else:
        verdict = "No other reading does clearly better. If this is too little, the drafter may not suit the text."
    return {"trials": [asdict(trial) for trial in trials], "verdict": verdict, "better": better}


def _measure(options: dict[str, Any], given: dict[str, Any], changes: dict[str, Any], workload: Workload) -> Trial:
    speculation = {key: value for key, value in (given | changes).items() if key not in _NOT_PROBED}
    params = SamplingParams(max_tokens=workload.max_tokens)
    options = options | {"speculative_config": speculation | {"adaptive": False}}
    with LLM(**options) as llm:
        texts = workload.prompts or _PROMPTS
        kwargs = workload.template_kwargs
        prompts = [text if kwargs is None else as_chat(llm, text, kwargs) for text in texts]
        # A schedule would thin out the drafts of a batch.
        batches = [[prompt] for prompt in prompts] if given.get("draft_len_schedule") else [prompts]
        outputs = [output.outputs[0] for batch in batches for output in llm.generate(batch, params, use_tqdm=False)]
    histograms = (output.speculative_decoding.acceptance_histogram for output in outputs)
    steps = [sum(column) for column in itertools.zip_longest(*histograms, fillvalue=0)]
    if not steps:
        raise ConfigError("Nothing was drafted. Raise --max-tokens, or give a --prompt that has a longer answer.")
    shares = [sum(steps[position:]) / sum(steps) for position in range(1, len(steps))]
    return Trial(changes, sum(steps), 1 + sum(shares), shares)


@contextmanager
def _without_notices() -> Iterator[None]:
    """Each alternative would say that it overrides the checkpoint, and most that they accept little."""
    logger = logging.getLogger("spec_exec")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
