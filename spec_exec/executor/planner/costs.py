"""What a step costs on this machine, by its shape: learnt from the steps that really ran."""

import bisect
from typing import NamedTuple

import numpy as np

from spec_exec.executor.batch import ScheduledBatch
from spec_exec.executor.planner.online_fit import OnlineFit, Vector

# Cost is linear between these numbers of rows. It is flat while memory is the limit, and jumps where a tile is full.
_KNOTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64, 128, 1 << 30)
_STARTS = np.array(_KNOTS[:-1], dtype=float)
_WIDTHS = np.diff(_KNOTS).astype(float)


class VerifyTerms(NamedTuple):
    """What a step's time depends on beside its rows; as coefficients, seconds for one of each."""

    step: float
    requests: float
    logits: float
    keys: float  # of context, over all requests
    scores: float  # keys times the rows that see them


class DraftTerms(NamedTuple):
    """Likewise for the drafter. A block drafter's cost is mostly in `proposes`, an autoregressive one's in `depth`."""

    ingests: float
    rows: float  # that it ingests
    scores: float
    proposes: float
    requests: float
    depth: float
    drafts: float  # depth times requests
    draft_scores: float


_VERIFY_PRIOR = VerifyTerms(step=1, requests=0.01, logits=0.01, keys=5e-5, scores=1e-5)
_ROW_PRIOR = 0.06
_DOUBT = 1 / 512  # relative variance, per step
_DRAFT_PRIOR = DraftTerms(0.5, 0.1, 2e-5, proposes=0.5, requests=0.1, depth=0.5, drafts=0.1, draft_scores=3e-5)


class Prices:
    """One estimate of all costs, in seconds."""

    def __init__(self, verify: Vector, draft: Vector) -> None:
        self.verify = VerifyTerms(*verify[: len(_VERIFY_PRIOR)].tolist())
        self.draft = DraftTerms(*draft.tolist())
        slopes = verify[len(_VERIFY_PRIOR) :] + self.verify.logits
        self._slopes = slopes.tolist()
        self._totals = [0.0, *(slopes * _WIDTHS).cumsum().tolist()]

    def row(self, num_before: int) -> float:
        """One more verified row, apart from its attention."""
        return float(self._slopes[max(0, bisect.bisect_right(_KNOTS, num_before) - 1)])

    def rows(self, counts: Vector) -> Vector:
        """All rows after the first, likewise."""
        return np.asarray(np.interp(counts, _KNOTS, self._totals))

    def plain_step(self, requests: int, keys: int) -> float:
        terms = self.verify
        knot = bisect.bisect_right(_KNOTS, requests) - 1
        rows = self._totals[knot] + self._slopes[knot] * (requests - _KNOTS[knot]) + terms.logits
        return float(terms.step + rows + terms.requests * requests + (terms.keys + terms.scores) * keys)

    def ingest(self, rows: float, context: float) -> float:
        """Apart from what any call costs."""
        return rows * (self.draft.rows + self.draft.scores * context)

    def deeper(self, requests: int, keys: int) -> float:
        """One more draft for each request."""
        return self.draft.depth + self.draft.drafts * requests + self.draft.draft_scores * keys


class Costs:
    def __init__(self) -> None:
        prior = np.array([*_VERIFY_PRIOR, *[_ROW_PRIOR] * len(_STARTS)])
        correlation = np.eye(len(prior))
        segments = np.arange(len(_STARTS))
        correlation[-len(segments) :, -len(segments) :] = np.exp(-abs(segments[:, None] - segments) / 4)
        self._verify = OnlineFit(prior, correlation * np.outer(prior, prior))
        self._draft = OnlineFit(np.array(_DRAFT_PRIOR), np.diag(np.square(_DRAFT_PRIOR)))

    @property
    def knows_verifying(self) -> bool:
        return self._verify.is_known

    @property
    def knows_drafting(self) -> bool:
        return self._draft.is_known

    def expected(self) -> Prices:
        return Prices(self._verify.mean, self._draft.mean)

    def sample(self, rng: np.random.Generator) -> Prices:
        return Prices(self._verify.sample(rng), self._draft.sample(rng) if self.knows_drafting else self._draft.mean)

    def doubt_drafting(self) -> None:
        """For a step without any. A price that was measured at a bad moment would otherwise stand for good."""
        self._draft.doubt_scale(_DOUBT)

    def observe(self, plan: ScheduledBatch, verify_seconds: float, draft_seconds: float) -> None:
        """A step with a prompt in it would set a scale that is far off, so it never comes first."""
        is_decode = not any(work.is_context for work in plan.work)
        if is_decode or self._verify.is_known:
            self._verify.observe(_verify_features(plan), verify_seconds)
        if any(work.num_ingest_rows for work in plan.work) and (self._draft.is_known or (is_decode and plan.depth)):
            self._draft.observe(_draft_features(plan), draft_seconds)


def _verify_features(plan: ScheduledBatch) -> Vector:
    rows = logits = keys = scores = 0.0
    for work in plan.work:
        rows = rows + work.num_rows
        logits = logits + work.num_logits
        keys = keys + work.start
        scores += work.num_rows * (work.start + work.num_rows / 2)
    return np.concatenate([VerifyTerms(1, len(plan.work), logits, keys, scores), (rows - _STARTS).clip(0, _WIDTHS)])


def _draft_features(plan: ScheduledBatch) -> Vector:
    batch = [work for work in plan.work if work.num_ingest_rows]
    depth = plan.depth
    terms = DraftTerms(
        ingests=1,
        rows=sum(work.num_ingest_rows for work in batch),
        scores=sum(work.num_ingest_rows * (work.start + work.num_rows - work.num_ingest_rows / 2) for work in batch),
        proposes=depth > 0,
        requests=len(batch) * (depth > 0),
        depth=depth,
        drafts=depth * len(batch),
        draft_scores=depth * sum(work.start for work in batch if work.draft_len),
    )
    return np.array(terms, dtype=float)
