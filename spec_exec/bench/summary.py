"""Reduces a contender's turns to the figures of the report. Every rate is a total over a total, not a mean of rates."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from spec_exec.bench.contender import Reply
from spec_exec.bench.race import Turn
from spec_exec.bench.workload import Item

_PERCENTILES = (50, 90, 99)


@dataclass(frozen=True)
class Ratio:
    """A contender's speed divided by the baseline's."""

    overall: float  # over all turns together
    # These are taken over the pairs of turns in which the two had the same items.
    median: float
    lowest: float
    highest: float


@dataclass
class Summary:
    """The figures of one contender at one concurrency.

    The fields' names are keys of the JSON report, which is a stored format. docs/bench.md defines each of them.
    """

    contender: str
    concurrency: int

    # Requests
    requests: int
    failed: int
    truncated: int
    errors: dict[str, int]
    identical: int
    compared: int

    # Tokens
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None

    # Speed
    tokens_per_second: float | None
    decode_tokens_per_second: float | None
    prefill_tokens_per_second: float | None
    tokens_per_second_by_turn: list[float | None]
    speed_up: Ratio | None
    decode_speed_up: Ratio | None
    ttft_ms: dict[str, float]
    tpot_ms: dict[str, float]

    # Speculation
    tokens_per_step: float | None
    accept_length: float | None
    mean_draft_length: float | None
    acceptance_by_position: list[float]
    draftless_steps: dict[str, int]

    bandwidth_share: float | None = None  # the session fills this in, once the bandwidth is known


def summarise(name: str, concurrency: int, turns: Sequence[Turn], baseline: Sequence[Turn]) -> Summary:
    """Returns the figures for one contender's `turns`. `baseline` holds the first contender's, on the same items."""
    items = [item for turn in turns for item in turn.items]
    replies = _replies(turns)
    answered = _answered(turns)
    truncated = [item for item, reply in zip(items, replies, strict=True) if _is_truncated(item, reply)]
    matches = _matches(replies, _replies(baseline))

    cached_counts = [reply.cached_tokens for reply in answered if reply.cached_tokens is not None]
    seconds_per_token = [reply.decode_seconds / reply.decode_tokens for reply in answered if reply.decode_tokens > 0]

    # A decoding step yields one token of the target's own, and the drafts that it accepts.
    reports_drafts = any(reply.accepted is not None for reply in answered)
    decode_tokens = sum(reply.decode_tokens for reply in answered)
    num_drafted = sum(reply.drafted or 0 for reply in answered)
    num_accepted = sum(reply.accepted or 0 for reply in answered)
    num_steps = decode_tokens - num_accepted
    histogram = merge_histograms(reply.histogram for reply in answered)
    acceptance = acceptance_by_position(histogram)

    return Summary(
        contender=name,
        concurrency=concurrency,
        requests=len(replies),
        failed=len(replies) - len(answered),
        truncated=len(truncated),
        errors=dict(Counter(reply.error for reply in replies if reply.error)),
        identical=matches.count(True),
        compared=len(matches),
        prompt_tokens=sum(reply.prompt_tokens for reply in answered),
        output_tokens=sum(reply.output_tokens for reply in answered),
        cached_tokens=sum(cached_counts) if cached_counts else None,
        tokens_per_second=_throughput(turns),
        decode_tokens_per_second=_decode_speed(turns),
        prefill_tokens_per_second=_prefill_speed(turns) if concurrency == 1 else None,
        tokens_per_second_by_turn=[_throughput([turn]) for turn in turns],
        speed_up=_ratio(_throughput, turns, baseline),
        decode_speed_up=_ratio(_decode_speed, turns, baseline),
        ttft_ms=_percentiles_ms([reply.seconds_to_first_token for reply in answered]),
        tpot_ms=_percentiles_ms(seconds_per_token),
        tokens_per_step=_divide(decode_tokens, num_steps) if reports_drafts else None,
        accept_length=1 + sum(acceptance) if histogram else None,
        mean_draft_length=_divide(num_drafted, num_steps) if reports_drafts else None,
        acceptance_by_position=acceptance,
        draftless_steps=_draftless_steps(answered),
    )


def merge_histograms(histograms: Iterable[Sequence[int]]) -> list[int]:
    """Returns the sum of acceptance histograms, which may differ in length."""
    return [sum(counts) for counts in itertools.zip_longest(*histograms, fillvalue=0)]


def acceptance_by_position(histogram: Sequence[int]) -> list[float]:
    """Returns the fraction of steps that accepted draft 1, 2, ..., where `histogram[j]` steps accepted exactly j."""
    num_steps = sum(histogram)
    return [sum(histogram[position:]) / num_steps for position in range(1, len(histogram))]


def _replies(turns: Sequence[Turn]) -> list[Reply]:
    return [reply for turn in turns for reply in turn.replies]


def _answered(turns: Sequence[Turn]) -> list[Reply]:
    """Returns the replies that did not fail."""
    return [reply for reply in _replies(turns) if reply.error is None]


def _is_truncated(item: Item, reply: Reply) -> bool:
    """Returns whether a request got fewer tokens than it asked for, though the model was not done.

    Its context may have been full, for example.
    """
    if reply.error is not None or reply.output_tokens >= item.max_tokens:
        return False
    return item.ignore_eos or reply.finish_reason == "length"


def _matches(replies: Sequence[Reply], baseline_replies: Sequence[Reply]) -> list[bool]:
    """Returns, for each item that both contenders answered, whether they gave the same output."""
    matches = []
    for reply, baseline_reply in zip(replies, baseline_replies, strict=True):
        if reply.error or baseline_reply.error:
            continue
        if reply.token_ids and baseline_reply.token_ids:
            matches.append(reply.token_ids == baseline_reply.token_ids)
        else:  # a server gives only text
            matches.append(reply.text == baseline_reply.text)
    return matches


def _draftless_steps(replies: Sequence[Reply]) -> dict[str, int]:
    """Returns the total number of steps without drafts, by reason."""
    totals: Counter[str] = Counter()
    for reply in replies:
        totals += Counter(reply.draftless_steps)
    return dict(totals)


def _throughput(turns: Sequence[Turn]) -> float | None:
    """Returns the output tokens per second of whole turns. A failed request's time counts, and its tokens do not."""
    tokens = sum(reply.output_tokens for reply in _answered(turns))
    seconds = sum(turn.seconds for turn in turns)
    return _divide(tokens, seconds)


def _decode_speed(turns: Sequence[Turn]) -> float | None:
    """Returns the tokens per second that a request got after its first token."""
    replies = _answered(turns)
    tokens = sum(reply.decode_tokens for reply in replies)
    seconds = sum(reply.decode_seconds for reply in replies)
    return _divide(tokens, seconds)


def _prefill_speed(turns: Sequence[Turn]) -> float | None:
    """Returns the uncached prompt tokens per second of waiting for the first token."""
    replies = _answered(turns)
    tokens = sum(reply.prompt_tokens - (reply.cached_tokens or 0) for reply in replies)
    seconds = sum(reply.seconds_to_first_token for reply in replies)
    return _divide(tokens, seconds)


def _ratio(
    speed_of: Callable[[Sequence[Turn]], float | None], turns: Sequence[Turn], baseline: Sequence[Turn]
) -> Ratio | None:
    """Compares a contender with the baseline by one measure of speed. Returns `None` if no pair of turns has it."""
    ratios = []
    for turn, baseline_turn in zip(turns, baseline, strict=True):
        speed = speed_of([turn])
        baseline_speed = speed_of([baseline_turn])
        if speed and baseline_speed:
            ratios.append(speed / baseline_speed)
    if not ratios:
        return None
    overall = (speed_of(turns) or 0) / (speed_of(baseline) or 1)
    return Ratio(overall=overall, median=statistics.median(ratios), lowest=min(ratios), highest=max(ratios))


def _percentiles_ms(seconds: Sequence[float]) -> dict[str, float]:
    if not seconds:
        return {}
    return {f"p{percent}": 1000 * float(np.percentile(seconds, percent)) for percent in _PERCENTILES}


def _divide(amount: float, total: float) -> float | None:
    """Returns `amount / total`, or `None` if there is nothing to divide by."""
    return amount / total if total > 0 else None
