"""`BatchIO`: sends a scheduled batch to the device, and reads the step's result back.

`launch` turns a `ScheduledBatch` into a command for the runner, and `collect` turns the runner's outputs into a
`StepResult`. Neither changes a request: that is left to `Scheduler.update`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from spec_exec.executor.batch import DeviceTimes, RequestResult, ScheduledBatch, ScheduledRequest, StepResult
from spec_exec.executor.graph_dispatch import GraphDispatcher
from spec_exec.executor.host_logits import HostLogits
from spec_exec.executor.messages import UncapturedReason
from spec_exec.executor.requests.draft_record import DraftRecord, DraftSource, Leaf
from spec_exec.executor.runner.draft_budget import UNSTATED_CONFIDENCE
from spec_exec.executor.runner.inputs import Admission, GraphKey, SlotUpdates, StepCommand, StepInputs, StepSizes
from spec_exec.executor.runner.model_runner import ModelRunner
from spec_exec.executor.runner.outputs import StepOutputs
from spec_exec.kernels.options import TokenScores
from spec_exec.modes import Drafts, Leaves
from spec_exec.samplers import SpecSampler
from spec_exec.samplers.logprobs import TokenLogprobs, as_logprobs

_NANOSECONDS_PER_SECOND = 1e9


@dataclass(frozen=True, slots=True)
class LaunchedStep:
    """What `BatchIO.collect` needs in order to read the result of a step."""

    batch: ScheduledBatch
    wait_for_outputs: Callable[[], StepOutputs]
    host_logits: HostLogits | None
    uncaptured: UncapturedReason | None  # why the step is not one graph


class BatchIO:
    """The translator between the scheduler's records and the runner's. It knows what the device has been told."""

    def __init__(
        self, runner: ModelRunner, sampler: SpecSampler, graphs: GraphDispatcher | None, *, drafts_trees: bool
    ) -> None:
        self.runner = runner
        self._sampler = sampler
        self._graphs = graphs
        self._drafts_trees = drafts_trees
        self._num_pages_uploaded: dict[int, int] = {}  # by slot, for the slots whose request the device knows
        self._last_end: int | None = None  # of the latest step, on the device's clock

    def reset_idle_clock(self) -> None:
        """Keeps the time until the next step from counting as the device's waiting for the host."""
        self._last_end = None

    def launch(self, batch: ScheduledBatch) -> LaunchedStep:
        """Starts a step. It reads nothing back, unless the host has to see the logits or the drafts' confidences."""
        updates = self._prepare_resources(batch)
        if any(entry.num_leaves for entry in batch.entries):
            _upload_leaves(updates, batch.entries)
        inputs = _step_inputs(batch.entries)
        host_logits = HostLogits.for_batch(batch)

        graph = self._choose_graph(batch)
        if isinstance(graph, GraphKey):
            command = StepCommand(updates, graph, inputs)
            uncaptured = None
        else:
            command = StepCommand(updates, _step_sizes(batch), inputs)
            uncaptured = graph
        wait_for_outputs = self.runner.launch(command, host_logits, batch.keep_drafting)
        return LaunchedStep(batch, wait_for_outputs, host_logits, uncaptured)

    def collect(self, launched: LaunchedStep) -> StepResult:
        """Waits for a step, checks how many tokens each request accepted, and returns the result."""
        outputs = launched.wait_for_outputs()
        entries = launched.batch.entries
        # A graph's outputs are padded, so they may be longer than `entries`.
        num_rows = outputs.num_rows.tolist()
        sampled_tokens = outputs.tokens.tolist()
        counts = outputs.counts.tolist()
        drafter_results = _read_drafter_results(entries, outputs)

        results = []
        for index, entry in enumerate(entries):
            if not entry.is_current:
                results.append(RequestResult(num_rows=num_rows[index]))
                continue
            if entry.num_logits:
                self._sampler.check_accepted(entry.request.id, counts[index], entry.num_predicted)
            num_draft_cached, next_drafts = drafter_results.get(index, (None, None))
            result = RequestResult(
                num_rows=num_rows[index],
                tokens=sampled_tokens[index][: counts[index]],
                num_draft_cached=num_draft_cached,
                next_drafts=next_drafts,
                logprobs=_read_logprobs(outputs, index, counts[index], entry.request.step_options.num_scores),
            )
            if launched.host_logits is not None:
                result = launched.host_logits.complete(index, result, outputs.paths)
            results.append(result)
        return StepResult(
            entries=tuple(results), draft_depth=_draft_depth(entries, outputs), times=self._read_times(outputs)
        )

    def why_uncaptured(self, batch: ScheduledBatch) -> UncapturedReason | None:
        """Returns why the batch cannot be replayed as one graph, or `None` if it can."""
        graph = self._choose_graph(batch)
        return None if isinstance(graph, GraphKey) else graph

    def _choose_graph(self, batch: ScheduledBatch) -> GraphKey | UncapturedReason:
        """Returns the graph to replay, or the reason why there is none."""
        return "no_graphs" if self._graphs is None else self._graphs.choose(batch)

    def _prepare_resources(self, batch: ScheduledBatch) -> SlotUpdates:
        """Returns what the device has yet to hear of: freed slots, new requests, new pages and the host's drafts."""
        updates = SlotUpdates(released=list(batch.released_slots), window_pages=batch.window_pages)
        for slot in batch.released_slots:
            self._num_pages_uploaded.pop(slot, None)
        for entry in batch.entries:
            if entry.allocation.slot not in self._num_pages_uploaded:
                self._upload_request(updates, entry)
            self._upload_new_pages(updates, entry)
            if entry.next_snapshot is not None:
                updates.write("snapshot_positions", entry.allocation.slot, [entry.next_snapshot.position])
                updates.write("snapshots", entry.allocation.slot, [entry.next_snapshot.number])
            if entry.drafts is not None and entry.drafts.source is not DraftSource.DEVICE:
                self._upload_host_drafts(updates, entry, entry.drafts)
        return updates

    def _upload_request(self, updates: SlotUpdates, entry: ScheduledRequest) -> None:
        request = entry.request
        allocation = entry.allocation
        slot = allocation.slot
        updates.write("tokens", slot, request.tokens)
        updates.write("num_tokens", slot, [len(request.tokens)])
        updates.write("max_len", slot, [request.max_len])
        updates.write("num_cached", slot, [allocation.num_cached])
        updates.write("num_draft_cached", slot, [allocation.num_draft_cached])
        if self.runner.info.capacity.num_state_slots:
            updates.write("num_settled", slot, [allocation.num_cached])
            updates.write("num_draft_settled", slot, [0])
            if entry.next_snapshot is None:
                updates.write("snapshot_positions", slot, [0])
        settings = self._sampler.settings_of(request)
        admission = Admission(slot, len(request.tokens), settings, request.step_options, entry.resumed_from)
        updates.admitted.append(admission)
        self._num_pages_uploaded[slot] = 0

    def _upload_new_pages(self, updates: SlotUpdates, entry: ScheduledRequest) -> None:
        slot = entry.allocation.slot
        pages = entry.allocation.pages
        num_uploaded = self._num_pages_uploaded[slot]
        if len(pages) > num_uploaded:
            updates.write("page_table", slot, pages[num_uploaded:], column=num_uploaded)
            self._num_pages_uploaded[slot] = len(pages)

    def _upload_host_drafts(self, updates: SlotUpdates, entry: ScheduledRequest, drafts: DraftRecord) -> None:
        """Puts the host's drafts where the drafter's would be: after the request's committed tokens."""
        slot = entry.allocation.slot
        if self.runner.info.has_drafter:  # the KV that the drafter holds for its own drafts is stale
            updates.write("num_draft_cached", slot, [entry.allocation.num_draft_cached])
            updates.host_drafted.append(slot)
        if entry.num_drafts:
            updates.write("tokens", slot, drafts.tokens[: entry.num_drafts], column=len(entry.request.tokens))
            if self._drafts_trees:  # they are a chain, in which each node's parent is the node before it
                updates.write("parents", slot, range(entry.num_drafts), column=1)

    def _read_times(self, outputs: StepOutputs) -> DeviceTimes:
        start, drafting_start, end = outputs.clock.tolist()
        idle = max(0, start - self._last_end) if self._last_end else 0
        self._last_end = end
        return DeviceTimes(
            busy=(end - start) / _NANOSECONDS_PER_SECOND,
            drafting=(end - drafting_start) / _NANOSECONDS_PER_SECOND,
            idle=idle / _NANOSECONDS_PER_SECOND,
            is_borrowed=outputs.is_borrowed,
        )


def _upload_leaves(updates: SlotUpdates, entries: Sequence[ScheduledRequest]) -> None:
    """Adds the chosen leaves to the device's chains. The step then takes all drafts for trees, so all need parents."""
    for entry in entries:
        if entry.drafts is None:
            continue
        slot = entry.allocation.slot
        if entry.num_leaves:
            updates.write("tokens", slot, entry.drafts.tokens, column=len(entry.request.tokens))
        if entry.num_drafts and entry.drafts.source is DraftSource.DEVICE:  # the host's drafts come with theirs
            updates.write("parents", slot, entry.drafts.parents[: entry.num_drafts], column=1)


def _step_inputs(entries: Sequence[ScheduledRequest]) -> StepInputs[list[int]]:
    """Returns the few integers that the step needs to know of each request."""
    drafting = [entry for entry in entries if entry.num_ingest_rows]
    return StepInputs(
        slots=[entry.allocation.slot for entry in entries],
        num_rows=[entry.row_range[0] if entry.row_range else entry.num_rows for entry in entries],
        max_rows=[entry.row_range[-1] if entry.row_range else 0 for entry in entries],
        draft_slots=[entry.allocation.slot for entry in drafting],
        num_ingest_rows=[entry.num_ingest_rows + entry.max_rows - entry.num_rows for entry in drafting],
        draft_lens=[entry.draft_len for entry in drafting],
    )


def _step_sizes(batch: ScheduledBatch) -> StepSizes:
    """Returns the smallest sizes that hold the batch."""
    entries = batch.entries
    num_rows = sum(entry.num_rows for entry in entries)
    num_ingest_rows = sum(entry.num_ingest_rows for entry in entries)
    if num_ingest_rows and any(entry.row_range for entry in entries):
        # The device may give any of the rows to a request that ingests.
        num_ingest_rows = num_rows + sum(entry.backlog for entry in entries)
    return StepSizes(
        num_rows=num_rows,
        num_logits=max(1, sum(entry.num_logits for entry in entries)),
        num_pages=max(len(entry.allocation.pages) for entry in entries),
        num_ingest_rows=num_ingest_rows,
        draft_len=max(entry.draft_len for entry in entries),
        max_predicted=max(entry.num_predicted for entry in entries),
        has_prompt_rows=any(entry.is_context for entry in entries),
        has_options=batch.has_options,
        may_branch=any(entry.may_branch for entry in entries),
    )


def _read_logprobs(outputs: StepOutputs, index: int, num_tokens: int, num_scores: int) -> Sequence[TokenLogprobs]:
    """Returns the logprobs that the step computed for one request's tokens."""
    if not num_scores:
        return ()
    assert outputs.scores is not None
    return as_logprobs(TokenScores(*(part[index, :num_tokens] for part in outputs.scores)), num_scores)


def _read_drafter_results(
    entries: Sequence[ScheduledRequest], outputs: StepOutputs
) -> dict[int, tuple[int, DraftRecord | None]]:
    """Returns the drafter's cached length and its new drafts, for each request that it served, by batch index."""
    if outputs.drafted is None:
        return {}
    indices = [index for index, entry in enumerate(entries) if entry.num_ingest_rows]
    num_cached = outputs.drafted.num_cached.tolist()
    drafts = outputs.drafted.drafts
    records = [None] * len(indices) if drafts is None else _read_drafts(drafts, outputs.drafted.leaves)
    return {index: (num_cached[place], records[place]) for place, index in enumerate(indices)}


def _read_drafts(drafts: Drafts, leaves: Leaves | None) -> Sequence[DraftRecord | None]:
    """Returns a record for each request in `drafts`, or `None` for one without any."""
    tokens = drafts.tokens.tolist()
    confidences = None if drafts.confidences is None else drafts.confidences.tolist()
    parents = None if drafts.parents is None else drafts.parents.tolist()
    leaves_by_request: list[list[Leaf]] = [[]] * len(tokens)
    if leaves is not None:
        by_request = zip(leaves.tokens.tolist(), leaves.confidences.tolist(), strict=True)
        leaves_by_request = [list(map(Leaf, *columns)) for columns in by_request]

    def record(index: int, length: int) -> DraftRecord:
        return DraftRecord(
            source=DraftSource.DEVICE,
            tokens=tokens[index][:length],
            confidences=[UNSTATED_CONFIDENCE] * length if confidences is None else confidences[index][:length],
            parents=range(length) if parents is None else parents[index][:length],
            leaves=leaves_by_request[index][:length],
        )

    width = drafts.tokens.shape[1]
    lengths = drafts.lengths.tolist()
    return [record(index, min(length, width)) if length else None for index, length in enumerate(lengths)]


def _draft_depth(entries: Sequence[ScheduledRequest], outputs: StepOutputs) -> int:
    """Returns how deep the drafter went, which is less than it was allowed to if it stopped early."""
    if outputs.drafted is None or outputs.drafted.drafts is None:
        return 0
    return min(outputs.drafted.drafts.tokens.shape[1], max(entry.draft_len for entry in entries))
