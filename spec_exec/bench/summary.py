"""Figures from turns. Every rate is a total over a total, never a mean of rates."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from spec_exec.bench.contender import Reply
from spec_exec.bench.race import Turn


@dataclass(frozen=True)
class Ratio:
    """To the first contender: overall, and among the pairs of turns."""

    overall: float
    median: float
    lowest: float
    highest: float


@dataclass
class Summary:
    """docs/bench.md defines each field."""

    contender: str
    concurrency: int
    requests: int
    failed: int
    truncated: int
    errors: dict[str, int]
    identical: int
    compared: int
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None
    tokens_per_second: float | None
    decode_tokens_per_second: float | None
    prefill_tokens_per_second: float | None
    tokens_per_second_by_turn: list[float | None]
    speed_up: Ratio | None
    decode_speed_up: Ratio | None
    ttft_ms: dict[str, float]
    tpot_ms: dict[str, float]
    tokens_per_step: float | None
    accept_length: float | None
    mean_draft_length: float | None
    acceptance_by_position: list[float]
    draftless_steps: dict[str, int]
    bandwidth_share: float | None = None


def summarise(name: str, concurrency: int, turns: Sequence[Turn], baseline: Sequence[Turn]) -> Summary:
    everything = [pair for turn in turns for pair in zip(turn.items, turn.replies, strict=True)]
    replies = [reply for turn in turns for reply in _answered(turn)]
    references = (reply for turn in baseline for reply in turn.replies)
    pairs = [(a, b) for (_, a), b in zip(everything, references, strict=True) if not (a.error or b.error)]
    cached = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in replies)
    waits = [(reply.first_token or 0) - reply.sent for reply in replies]

    knows_drafts = any(reply.accepted is not None for reply in replies)
    num_steps = output_tokens - len(replies) - sum(reply.accepted or 0 for reply in replies)
    histogram = [sum(column) for column in itertools.zip_longest(*(reply.histogram for reply in replies), fillvalue=0)]
    by_position = [sum(histogram[position:]) / sum(histogram) for position in range(1, len(histogram))]
    return Summary(
        contender=name,
        concurrency=concurrency,
        requests=len(everything),
        failed=len(everything) - len(replies),
        truncated=sum(_is_truncated(item.max_tokens, item.ignore_eos, reply) for item, reply in everything),
        errors=dict(Counter(reply.error for _, reply in everything if reply.error)),
        identical=sum(
            a.token_ids == b.token_ids if a.token_ids and b.token_ids else a.text == b.text for a, b in pairs
        ),
        compared=len(pairs),
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        cached_tokens=sum(cached) if cached else None,
        tokens_per_second=_throughput(turns),
        decode_tokens_per_second=_decode_speed(turns),
        prefill_tokens_per_second=_over(prompt_tokens - sum(cached), sum(waits)) if concurrency == 1 else None,
        tokens_per_second_by_turn=[_throughput([turn]) for turn in turns],
        speed_up=_ratio(_throughput, turns, baseline),
        decode_speed_up=_ratio(_decode_speed, turns, baseline),
        ttft_ms=_percentiles(waits),
        tpot_ms=_percentiles(
            [_decoding(reply) / (reply.output_tokens - 1) for reply in replies if reply.output_tokens > 1]
        ),
        tokens_per_step=_over(output_tokens - len(replies), num_steps) if knows_drafts else None,
        accept_length=1 + sum(by_position) if histogram else None,
        mean_draft_length=_over(sum(reply.drafted or 0 for reply in replies), num_steps) if knows_drafts else None,
        acceptance_by_position=by_position,
        draftless_steps=dict(sum((Counter(reply.draftless_steps) for reply in replies), Counter())),
    )


def _answered(turn: Turn) -> list[Reply]:
    return [reply for reply in turn.replies if reply.error is None]


def _is_truncated(max_tokens: int, is_exact: bool, reply: Reply) -> bool:
    """It got less than it asked for, and not because the model was done: its context was full, say."""
    return reply.error is None and reply.output_tokens < max_tokens and (is_exact or reply.finish_reason == "length")


def _decoding(reply: Reply) -> float:
    return (reply.last_token or 0) - (reply.first_token or 0)


def _throughput(turns: Sequence[Turn]) -> float | None:
    tokens = sum(reply.output_tokens for turn in turns for reply in _answered(turn))
    return _over(tokens, sum(turn.seconds for turn in turns))


def _decode_speed(turns: Sequence[Turn]) -> float | None:
    replies = [reply for turn in turns for reply in _answered(turn)]
    return _over(sum(reply.output_tokens - 1 for reply in replies), sum(map(_decoding, replies)))


def _ratio(
    speed: Callable[[Sequence[Turn]], float | None], turns: Sequence[Turn], baseline: Sequence[Turn]
) -> Ratio | None:
    speeds = [(speed([own]), speed([other])) for own, other in zip(turns, baseline, strict=True)]
    if not (ratios := [own / other for own, other in speeds if own and other]):
        return None
    return Ratio((speed(turns) or 0) / (speed(baseline) or 1), statistics.median(ratios), min(ratios), max(ratios))


def _percentiles(seconds: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in (50, 90, 99) if seconds}


def _over(amount: float, total: float) -> float | None:
    return amount / total if total > 0 else None
