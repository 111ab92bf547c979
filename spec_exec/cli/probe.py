"""Measures a drafter's acceptance for `spec-exec inspect --probe`, and looks for a better configuration if it is poor.

A drafter whose config is misread, say with its taps off by one, still gives the right tokens: it is only slow. So the
probe tries the other ways in which the mode could read the drafter, and reports the one that is accepted most.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any

from spec_exec.bench.summary import acceptance_by_position, merge_histograms
from spec_exec.cli.options import as_chat
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.executor.startup.resolved_config import ResolvedConfig
from spec_exec.llm import LLM

_BUILT_IN_PROMPTS = (
    "Write a Python function that merges two sorted lists.",
    "A train covers 180 km in 2.5 hours. How far does it get in 4 hours? Show your steps.",
    "Explain why the sky is blue.",
    "Write a short letter that thanks a friend for a book.",
)
# Below this, alternatives are tried. It is well above the bar of the run-time warning, since trying costs only time.
_GOOD_ACCEPTANCE_RATE = 0.75
# An alternative is recommended only if its accept length is more than this many times the given configuration's.
_CLEARLY_BETTER = 1.1
# The probe leaves out these keys of `speculative_config`, to see the drafter's own guesses.
_UNPROBED_KEYS = (
    # These replace the drafter's guesses with matches from the text.
    "sa_config",
    "use_sa_spec",
    "sa_spec_threshold",
    # This thins them out.
    "max_concurrency",
    # These hide wrong guesses among a tree's branches.
    "use_dynamic_tree",
    "dynamic_tree_max_topK",
    "max_total_draft_tokens",
)


@dataclass(frozen=True)
class ProbeInputs:
    """The requests that every trial runs."""

    prompts: list[str] | None  # None for the built-in ones
    max_tokens: int
    raw: bool  # the prompts get no chat template
    template_kwargs: dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """The acceptance under one configuration. The fields' names are keys of the JSON report."""

    changes: dict[str, Any]  # to the given `speculative_config`; None removes a key
    steps: int
    accept_length: float
    acceptance_by_position: list[float]  # the fraction of steps that accept at least 1, 2, ... drafts

    @property
    def is_good(self) -> bool:
        """Whether most first drafts are accepted, and also most drafts that follow only accepted ones."""
        rates = self.acceptance_by_position
        accepted_per_step = sum(rates)
        reached_per_step = 1 + sum(rates[:-1])  # the first draft, and each one whose predecessor was accepted
        return min(rates[0], accepted_per_step / reached_per_step) >= _GOOD_ACCEPTANCE_RATE


def run_probe(options: dict[str, Any], resolved: ResolvedConfig, inputs: ProbeInputs) -> dict[str, Any]:
    """Returns the report's `probe` entry: the trials, a verdict, and a better configuration if there is one."""
    if resolved.mode is None:
        raise ConfigError("--probe has nothing to measure, since this model cannot speculate. Remove it.")
    as_given = _measure(options, inputs, changes={})
    trials = [as_given]
    if not as_given.is_good:
        with _without_notices():
            for changes in resolved.mode.alternatives():
                trial = _measure_alternative(options, inputs, changes)
                if trial is not None:
                    trials.append(trial)

    best = max(trials, key=lambda trial: trial.accept_length)
    better = None
    if best.accept_length > _CLEARLY_BETTER * as_given.accept_length:
        verdict = f"This raises the accept length from {as_given.accept_length:.2f} to {best.accept_length:.2f}:"
        speculation = _changed_speculation(options, best.changes)
        # A null asks for the default and can be left out, except that of `sa_config`, which turns lookup off.
        stated = {key: value for key, value in speculation.items() if value is not None or key == "sa_config"}
        better = {"speculative_config": stated}
    elif as_given.is_good:
        verdict = "The drafter works."
    else:
        verdict = "No other reading does clearly better. If this is too little, the drafter may not suit the text."
    return {"trials": [asdict(trial) for trial in trials], "verdict": verdict, "better": better}


def _measure_alternative(options: dict[str, Any], inputs: ProbeInputs, changes: dict[str, Any]) -> Trial | None:
    """Measures another way to read the drafter, or returns `None` if the drafter's config rules it out."""
    with suppress(ConfigError, CheckpointError):
        return _measure(options, inputs, changes)
    # Another block layout may be one draft short of the length that was asked for, so try it at its own length.
    with suppress(ConfigError, CheckpointError):
        return _measure(options, inputs, changes | {"max_draft_len": None, "draft_len_schedule": None})
    return None


def _measure(options: dict[str, Any], inputs: ProbeInputs, changes: dict[str, Any]) -> Trial:
    """Loads the models with `changes` to their `speculative_config`, and decodes the prompts greedily."""
    changed = _changed_speculation(options, changes)
    speculation = {key: value for key, value in changed.items() if key not in _UNPROBED_KEYS}
    speculation["adaptive"] = False  # every draft is verified, and lookup does not join unasked
    trial_options: dict[str, Any] = options | {"speculative_config": speculation}
    has_schedule = bool(dict(options["speculative_config"]).get("draft_len_schedule"))
    params = SamplingParams(max_tokens=inputs.max_tokens)

    histograms = []
    with LLM(**trial_options) as llm:
        texts = inputs.prompts or _BUILT_IN_PROMPTS
        prompts = [text if inputs.raw else as_chat(llm, text, inputs.template_kwargs) for text in texts]
        # A schedule would thin out the drafts of a batch, so under one the prompts run alone.
        batches = [[prompt] for prompt in prompts] if has_schedule else [prompts]
        for batch in batches:
            for request in llm.generate(batch, params, use_tqdm=False):
                histograms.append(request.outputs[0].speculative_decoding.acceptance_histogram)

    histogram = merge_histograms(histograms)
    if not histogram:
        raise ConfigError("Nothing was drafted. Raise --max-tokens, or give a --prompt that has a longer answer.")
    rates = acceptance_by_position(histogram)
    return Trial(changes, steps=sum(histogram), accept_length=1 + sum(rates), acceptance_by_position=rates)


def _changed_speculation(options: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of the given `speculative_config`, with `changes` laid over it."""
    return dict(options["speculative_config"]) | changes


@contextmanager
def _without_notices() -> Iterator[None]:
    """Silences warnings. Each alternative would say that it overrides the checkpoint, and most that they do poorly."""
    logger = logging.getLogger("spec_exec")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
