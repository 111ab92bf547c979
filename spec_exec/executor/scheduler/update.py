"""The one place where a step's result changes a request: its tokens, its cached lengths and its next drafts."""

from spec_exec.executor.batch import RequestReport, RequestResult, ScheduledRequest
from spec_exec.executor.messages import DraftlessReason
from spec_exec.executor.planner import Planner
from spec_exec.executor.requests.allocation import Allocation
from spec_exec.executor.requests.draft_record import DraftRecord, DraftSource
from spec_exec.executor.requests.output_processor import Delivery
from spec_exec.modes import HostDrafter


def apply_result(entry: ScheduledRequest, result: RequestResult) -> RequestReport:
    """Gives a request what its step computed, and returns the account of that.

    A request that has ended or been preempted since the launch gets nothing.
    """
    if not entry.is_current:
        return report_without_result(entry)
    allocation = entry.allocation
    request = entry.request

    # What the step ran. With the overlap scheduler, the host may not have known this when it made the entry.
    start = allocation.num_cached
    drafts = allocation.drafts
    num_logits = entry.num_logits if entry.is_context else result.num_rows
    why_no_drafts = _why_no_drafts(entry, result.num_rows)

    if request.output.prompt_logprobs is not None:
        request.output.prompt_logprobs += result.prompt_logprobs
    if num_logits:
        delivery = _deliver_tokens(allocation, result, num_logits - 1, entry.num_leaves, why_no_drafts)
        allocation.is_prefilling = False
        allocation.num_cached = len(request.tokens) - 1  # the new anchor has no KV yet
    else:
        delivery = Delivery()
        allocation.num_cached += result.num_rows

    if result.num_draft_cached is None:  # the drafter did not run, and the KV of its rejected drafts is stale
        num_valid = allocation.num_cached
        if entry.num_leaves and drafts is not None:  # so is that of a draft whose leaf was accepted
            num_valid = min(num_valid, start + 1 + drafts.count_shared(result.tokens))
        allocation.num_draft_cached = min(allocation.num_draft_cached, num_valid)
    else:
        allocation.num_draft_cached = result.num_draft_cached
    allocation.drafts = result.next_drafts
    allocation.why_no_drafts = entry.why_no_next_drafts

    return RequestReport(
        request=request,
        is_context=entry.is_context,
        is_dropped=False,
        start=start,
        num_rows=result.num_rows,
        num_logits=num_logits,
        drafts=drafts,
        why_no_drafts=why_no_drafts,
        num_ingest_rows=_num_ingest_rows(entry, result.num_rows),
        draft_len=entry.draft_len,
        tokens=result.tokens,
        delivery=delivery,
    )


def report_without_result(entry: ScheduledRequest) -> RequestReport:
    """Returns the account of a request that got nothing from its step. Its sizes are the scheduled ones."""
    return RequestReport(
        request=entry.request,
        is_context=entry.is_context,
        is_dropped=not entry.is_current,
        start=entry.allocation.num_cached,
        num_rows=entry.num_rows,
        num_logits=entry.num_logits,
        drafts=entry.drafts,
        why_no_drafts=entry.why_no_drafts,
        num_ingest_rows=entry.num_ingest_rows,
        draft_len=entry.draft_len,
        tokens=(),
        delivery=Delivery(),
    )


def draft_on_host(
    allocation: Allocation, host_drafter: HostDrafter | None, planner: Planner | None, allowed_draft_len: int
) -> None:
    """Makes the host's drafts for a request's next step.

    The mode's host drafter outranks the device's drafter, unless the planner prefers that one's drafts. The request's
    own `prediction` outranks both.
    """
    request = allocation.request
    if allocation.is_prefilling:
        return

    if host_drafter is not None and request.max_draft_len:
        host_drafter.observe(request.id, request.tokens, request.cache_salt)
        draft_len = min(allowed_draft_len, request.max_useful_drafts(len(request.tokens)))
        if draft_len and not request.output.is_finished:
            tokens = host_drafter.propose(request.id, draft_len)[:draft_len]
            if tokens and not (planner and planner.prefers_device_drafts(allocation, tokens)):
                replace_drafts(allocation, DraftSource.HOST, tokens, host_drafter.match_length(request.id))

    if request.prediction is not None and not request.output.is_finished:
        room = request.max_len - len(request.tokens) - 1
        tokens = request.prediction.propose(request.output.token_ids, room, has_rival=allocation.drafts is not None)
        replace_drafts(allocation, DraftSource.PREDICTION, tokens, request.prediction.match_length)


def replace_drafts(allocation: Allocation, source: DraftSource, tokens: list[int], match_len: int) -> None:
    """Puts drafts from the host in the place of those that a request has, unless `tokens` is empty."""
    if not tokens:
        return
    # The drafter may have cached its own drafts. That KV stays valid only as far as the new drafts are the same.
    replaced = allocation.drafts
    num_shared = replaced.count_shared(tokens) if replaced else 0
    allocation.num_draft_cached = min(allocation.num_draft_cached, len(allocation.request.tokens) + num_shared)
    seconded = replaced.confidences[:num_shared] if replaced else ()
    allocation.drafts = DraftRecord.after_match(source, tokens, match_len, seconded)


def _deliver_tokens(
    allocation: Allocation,
    result: RequestResult,
    num_drafts: int,
    num_leaves: int,
    why_no_drafts: DraftlessReason | None,
) -> Delivery:
    """Appends the step's tokens up to any stop, and counts how its `num_drafts` verified drafts fared."""
    request = allocation.request
    output = request.output
    num_delivered = output.add_tokens(result.tokens, result.logprobs, result.logits_error)
    request.tokens += result.tokens[:num_delivered]
    if output.error is not None:
        return Delivery(num_delivered)
    if why_no_drafts is not None:
        output.tally.add_draftless_step(why_no_drafts)
    if not num_drafts:
        return Delivery(num_delivered)

    are_predicted = allocation.drafts is not None and allocation.drafts.source is DraftSource.PREDICTION
    num_accepted = num_delivered - 1
    depth = num_drafts - num_leaves
    num_drafted = output.tally.add_step(
        num_drafts=num_drafts,
        depth=depth if are_predicted else min(depth, request.max_draft_len),  # a tree has more nodes
        num_accepted=num_accepted,
        was_cut=num_delivered < len(result.tokens),
        are_predicted=are_predicted,
    )
    return Delivery(num_delivered, num_drafted, num_accepted)


def _why_no_drafts(entry: ScheduledRequest, num_rows: int) -> DraftlessReason | None:
    """Returns why a request verified no draft, given the number of rows that the device ran for it."""
    if entry.row_range is None or entry.max_rows == 1:
        return entry.why_no_drafts
    if num_rows > 1:
        return None
    request = entry.request
    return "unlikely_drafts" if request.max_useful_drafts(len(request.tokens)) else "last_token"


def _num_ingest_rows(entry: ScheduledRequest, num_rows: int) -> int:
    """Returns the most rows that the drafter ingested, given the number of rows that the device ran."""
    if entry.row_range is None or not entry.num_ingest_rows:
        return entry.num_ingest_rows
    return num_rows + entry.backlog
