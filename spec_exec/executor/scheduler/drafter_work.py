"""The drafter's part in a batch: which rows it ingests after the verification, and how deep it then drafts."""

from collections.abc import Sequence
from dataclasses import replace

from spec_exec.executor.batch import ScheduledRequest
from spec_exec.executor.messages import DraftlessReason
from spec_exec.executor.planner import DraftingSpec, KeepDrafting, Planner
from spec_exec.executor.requests.allocation import Progress
from spec_exec.executor.requests.draft_record import DraftSource


def add_drafter_work(
    entries: Sequence[ScheduledRequest],
    running: Sequence[Progress],
    drafting: DraftingSpec,
    planner: Planner | None,
    *,
    allowed_draft_len: int,
    max_backlog: int,
) -> tuple[list[ScheduledRequest], KeepDrafting | None]:
    """Returns the entries with the drafter's work filled in, and the rule that may stop its passes early.

    A drafter that has skipped some text catches up by at most `max_backlog` rows for the whole batch, so that one long
    backlog cannot stall every other request.
    """
    progress_of = {progress.allocation: progress for progress in running}
    planned = []
    max_draft_lens = []
    for entry in entries:
        progress = progress_of[entry.allocation]
        max_draft_len = min(allowed_draft_len, entry.request.max_useful_drafts(progress.min_tokens + 1))
        wanted_len = max_draft_len if planner is None else planner.choose_depth(progress, max_draft_len)

        num_ingest_rows = 0
        is_caught_up = True
        if not drafting.may_lag:
            num_ingest_rows = _max_kept_rows(entry, drafting)
        elif drafting.shares_target_kv:  # it lacks only the new anchor, and reads that only to draft from it
            num_ingest_rows = min(1, wanted_len, entry.num_logits)
        elif wanted_len > 0:
            num_unread = _max_unread_tokens(entry, progress)
            own_rows = entry.num_rows + 1  # and the token that the step yields
            num_ingest_rows = min(num_unread, own_rows + max_backlog)
            max_backlog -= max(0, num_ingest_rows - own_rows)
            is_caught_up = num_ingest_rows == num_unread

        can_draft = is_caught_up and entry.num_logits > 0
        planned.append(
            replace(
                entry,
                num_ingest_rows=num_ingest_rows,
                draft_len=wanted_len if can_draft else 0,
                why_no_next_drafts=_why_no_next_drafts(wanted_len, allowed_draft_len),
            )
        )
        max_draft_lens.append(max_draft_len)

    if planner is None or not planner.may_stop_early(planned):
        return planned, None
    # The drafter's own confidences will say where to stop, so those that draft at all may go as deep as is allowed.
    planned = [
        replace(entry, draft_len=max_draft_len) if entry.draft_len else entry
        for entry, max_draft_len in zip(planned, max_draft_lens, strict=True)
    ]
    return planned, planner.early_stop(planned)


def _max_kept_rows(entry: ScheduledRequest, drafting: DraftingSpec) -> int:
    """Returns the most rows that the step may commit, all of which a drafter with taps has to ingest at once."""
    has_host_drafts = entry.drafts is not None and entry.drafts.source is not DraftSource.DEVICE
    verifies_tree = drafting.max_tree_nodes > 0 and not entry.is_context and not has_host_drafts
    if verifies_tree:  # only one path through it is kept
        return min(entry.num_rows, entry.request.max_draft_len + 1)
    return entry.num_rows - entry.num_leaves


def _max_unread_tokens(entry: ScheduledRequest, progress: Progress) -> int:
    """Returns the most tokens that a drafter without taps may lack after the step, up to the new anchor."""
    num_new_anchors = min(entry.num_logits, 1)
    after_the_chain = progress.max_draft_lag + entry.num_rows - entry.num_leaves + num_new_anchors
    after_a_leaf = 2 if entry.num_leaves else 1  # it has read neither the leaf nor the anchor
    return max(after_the_chain, after_a_leaf)


def _why_no_next_drafts(wanted_len: int, allowed_len: int) -> DraftlessReason:
    if wanted_len:
        return "catching_up"
    return "does_not_pay" if allowed_len else "schedule"
