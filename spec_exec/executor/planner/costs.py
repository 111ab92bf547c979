"""What a step costs on this machine, by its shape. It is learnt from the steps that really ran."""

import bisect
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spec_exec.executor.batch import StepReport
from spec_exec.executor.planner.online_fit import OnlineFit, Vector

# The cost of rows is linear between these counts. It is flat while memory is the limit, and jumps where a tile is full.
_KNOTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64, 128, 1 << 30)
_SEGMENT_STARTS = np.array(_KNOTS[:-1], dtype=float)
_SEGMENT_WIDTHS = np.diff(_KNOTS).astype(float)


class VerifyTerms(NamedTuple):
    """The terms of the target's time, beside its rows. They hold a step's counts, or the seconds for one of each."""

    step: float  # the constant
    requests: float
    logits: float
    keys: float  # of context, over all requests
    scores: float  # keys times the rows that see them


class DraftTerms(NamedTuple):
    """The terms of the drafter's time. They hold a step's counts, or the seconds for one of each.

    A block drafter's cost is mostly in `proposes`, and an autoregressive one's in `depth`.
    """

    ingests: float  # the constant
    rows: float  # that it ingests
    scores: float  # keys times those rows
    proposes: float  # 1 if it drafts at all
    requests: float  # in its batch, if it drafts
    depth: float
    drafts: float  # depth times requests
    draft_scores: float  # depth times keys


# The priors give only proportions. The first step that is timed sets the scale.
_VERIFY_PRIOR = VerifyTerms(step=1, requests=0.01, logits=0.01, keys=5e-5, scores=1e-5)
_ROW_PRIOR = 0.06
_DRAFT_PRIOR = DraftTerms(
    ingests=0.5, rows=0.1, scores=2e-5, proposes=0.5, requests=0.1, depth=0.5, drafts=0.1, draft_scores=3e-5
)
_SEGMENT_CORRELATION_LENGTH = 4  # segments: what is learnt of one says something of its neighbours
_DOUBT_PER_STEP = 1 / 512  # relative variance


class CostEstimate:
    """One estimate of all costs, in seconds."""

    def __init__(self, verify: Vector, draft: Vector) -> None:
        """Unpacks two fits. `verify` has the coefficients of `VerifyTerms`, then a slope for each segment of rows."""
        num_terms = len(_VERIFY_PRIOR)
        self.verify = VerifyTerms(*verify[:num_terms].tolist())
        self.draft = DraftTerms(*draft.tolist())
        slopes = verify[num_terms:] + self.verify.logits  # each verified row yields logits too
        self._slopes = slopes.tolist()
        self._cost_at_knots = [0.0, *(slopes * _SEGMENT_WIDTHS).cumsum().tolist()]

    def next_row(self, num_rows: int) -> float:
        """Returns the seconds that one more verified row adds to a step of `num_rows`, without its attention."""
        segment = max(0, bisect.bisect_right(_KNOTS, num_rows) - 1)
        return float(self._slopes[segment])

    def rows(self, counts: Vector) -> Vector:
        """Returns, for steps of so many rows, the seconds of all rows after the first, without their attention."""
        return np.asarray(np.interp(counts, _KNOTS, self._cost_at_knots))

    def plain_step(self, num_requests: int, num_keys: int) -> float:
        """Returns the seconds of a decoding step without drafts."""
        terms = self.verify
        segment = bisect.bisect_right(_KNOTS, num_requests) - 1
        rows = self._cost_at_knots[segment] + self._slopes[segment] * (num_requests - _KNOTS[segment]) + terms.logits
        return float(terms.step + rows + terms.requests * num_requests + (terms.keys + terms.scores) * num_keys)

    def ingest(self, num_rows: float, context_len: float) -> float:
        """Returns the drafter's seconds to ingest `num_rows`, without the fixed cost of a call."""
        return num_rows * (self.draft.rows + self.draft.scores * context_len)

    def drafting_pass(self, num_requests: int, num_keys: int) -> float:
        """Returns the drafter's seconds to make one more draft for each request."""
        return self.draft.depth + self.draft.drafts * num_requests + self.draft.draft_scores * num_keys


class CostModel:
    """Two running fits: one of the target's time in a step, and one of the drafter's."""

    def __init__(self) -> None:
        num_segments = len(_SEGMENT_STARTS)
        prior = np.array([*_VERIFY_PRIOR, *[_ROW_PRIOR] * num_segments])
        segments = np.arange(num_segments)
        distances = abs(segments[:, None] - segments)
        correlation = np.eye(len(prior))
        correlation[-num_segments:, -num_segments:] = np.exp(-distances / _SEGMENT_CORRELATION_LENGTH)
        self._verify = OnlineFit(prior, correlation * np.outer(prior, prior))
        self._draft = OnlineFit(np.array(_DRAFT_PRIOR), np.diag(np.square(_DRAFT_PRIOR)))

    @property
    def knows_verifying(self) -> bool:
        """Whether the target has been timed."""
        return self._verify.is_known

    @property
    def knows_drafting(self) -> bool:
        """Whether the drafter has been timed."""
        return self._draft.is_known

    def expected(self) -> CostEstimate:
        """Returns the likeliest costs."""
        return CostEstimate(self._verify.mean, self._draft.mean)

    def sample(self, rng: np.random.Generator) -> CostEstimate:
        """Returns plausible costs, which vary most where least is known."""
        verify = self._verify.sample(rng)
        draft = self._draft.sample(rng) if self.knows_drafting else self._draft.mean
        return CostEstimate(verify, draft)

    def plain_share(self, report: StepReport) -> float:
        """Returns the time that plain decoding would have needed for a step's tokens, over the target's time in it.

        That is the same step without its drafts, and then one more step without its prompts for each accepted draft.
        """
        decoding = tuple(entry for entry in report.entries if not entry.is_context)
        if not any(entry.num_drafts for entry in decoding):
            return 1.0
        num_further_steps = sum(entry.delivery.num_tokens for entry in decoding) / len(decoding) - 1
        first_step = _verify_features(report, without_drafts=True)
        further_step = _verify_features(replace(report, entries=decoding), without_drafts=True)
        costs = self._verify.mean
        return float((first_step + num_further_steps * further_step) @ costs / (_verify_features(report) @ costs))

    def doubt_drafting(self) -> None:
        """Makes the drafter's cost less certain, after a step without drafting.

        A cost that was measured at a bad moment would otherwise stand for good.
        """
        self._draft.doubt_scale(_DOUBT_PER_STEP)

    def observe(self, report: StepReport, verify_seconds: float, draft_seconds: float) -> None:
        """Learns from a step's times. A fit starts only on a decoding step, as a prompt would set its scale far off."""
        only_decodes = not any(entry.is_context for entry in report.entries)
        if self._verify.is_known or only_decodes:
            self._verify.observe(_verify_features(report), verify_seconds)
        drafter_ran = any(entry.num_ingest_rows for entry in report.entries)
        if drafter_ran and (self._draft.is_known or (only_decodes and report.draft_depth > 0)):
            self._draft.observe(_draft_features(report), draft_seconds)


def _verify_features(report: StepReport, *, without_drafts: bool = False) -> Vector:
    """Returns a step's `VerifyTerms`, and then how many of its rows fall in each segment."""
    entries = report.entries
    row_counts = [entry.num_rows - entry.num_drafts if without_drafts else entry.num_rows for entry in entries]
    num_rows = sum(row_counts)
    num_rows_left_out = sum(entry.num_rows for entry in entries) - num_rows
    terms = VerifyTerms(
        step=1,
        requests=len(entries),
        logits=sum(entry.num_logits for entry in entries) - num_rows_left_out,
        keys=sum(entry.start for entry in entries),
        scores=sum(count * (entry.start + count / 2) for entry, count in zip(entries, row_counts, strict=True)),
    )
    return np.concatenate([terms, (num_rows - _SEGMENT_STARTS).clip(0, _SEGMENT_WIDTHS)])


def _draft_features(report: StepReport) -> Vector:
    """Returns a step's `DraftTerms`."""
    entries = [entry for entry in report.entries if entry.num_ingest_rows]
    depth = report.draft_depth
    terms = DraftTerms(
        ingests=1,
        rows=sum(entry.num_ingest_rows for entry in entries),
        scores=sum(
            entry.num_ingest_rows * (entry.start + entry.num_rows - entry.num_ingest_rows / 2) for entry in entries
        ),
        proposes=1 if depth else 0,
        requests=len(entries) if depth else 0,
        depth=depth,
        drafts=depth * len(entries),
        draft_scores=depth * sum(entry.start for entry in entries if entry.draft_len),
    )
    return np.array(terms, dtype=float)
