"""The check that a GPU computes what it should, before it serves anyone. It runs a few made-up requests.

A driver, a version of Triton or a model's shape that nobody has tried could give wrong tokens without any error.
"""

from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.executor.runner.inputs import (
    Admission,
    GraphKey,
    SlotUpdates,
    StepCommand,
    StepInputs,
    StepSizes,
    pad_inputs,
)
from spec_exec.executor.runner.model_runner import LocalRunner
from spec_exec.executor.runner.outputs import StepLogits
from spec_exec.kernels.checking import WrongResultError, checked_against_reference, is_close
from spec_exec.kernels.reference import ReferenceKernels
from spec_exec.samplers import SlotSettings
from spec_exec.samplers.logits_processing import EditTables
from spec_exec.samplers.step_options import StepOptions, step_edits

_SLOT = 0
_PROMPT_LENS = (5, 40, 150)  # they reach each of the matmul's tiles, and several blocks of keys
_SETTINGS = SlotSettings(temperature=0.8, top_k=8, top_p=1.0, min_p=0.0, seed=1, is_thinking=False)
_PARAMS = SamplingParams(repetition_penalty=1.5, frequency_penalty=0.5, logit_bias={0: 1.0})


def check_kernels(runner: LocalRunner) -> set[str]:
    """Compares each kernel that a step uses with the reference, and returns their names."""
    kernels = runner.step.kernels
    assert isinstance(kernels, ReferenceKernels)
    with checked_against_reference(kernels) as names:
        for prompt_len in _PROMPT_LENS:
            probe = _Probe(runner, prompt_len)
            probe.prefill()
            probe.decode(probe.sizes(num_rows=1))
            probe.verify()
    return names


def check_graph(runner: LocalRunner) -> None:
    """Compares a captured step with the same step uncaptured."""
    assert runner.graphs is not None
    probe = _Probe(runner, _PROMPT_LENS[0])
    sizes = probe.sizes(num_rows=1)
    own_key = GraphKey(1, sizes.num_rows, sizes.num_ingest_rows, sizes.draft_len, sizes.num_rows, has_options=True)
    key = runner.graphs.cache.cheapest_covering(own_key)

    probe.prefill()
    captured = probe.decode(key)
    probe.prefill()
    uncaptured = probe.decode(key.step_sizes(runner.step.state.page_table.shape[1]), key.num_requests)
    if not all(map(is_close, captured, uncaptured)):
        raise WrongResultError(
            "A step gives other results as a CUDA graph than without one. Set cuda_graph_config to null, and report "
            "it. A plug-in causes this if its Python decides anything that changes from step to step."
        )


class _Probe:
    """A made-up request, in a slot and pages that nobody has yet. Whoever gets those next overwrites them."""

    def __init__(self, runner: LocalRunner, prompt_len: int) -> None:
        self._runner = runner
        self._step = runner.step
        needs = self._step.needs
        self._has_drafter = self._step.drafter is not None
        self._draft_len = needs.max_draft_len if self._has_drafter else 0
        state = self._step.state
        capacity = runner.info.capacity
        self._max_len = min(capacity.max_seq_len, prompt_len + 2 * needs.max_draft_len + 4)
        if capacity.num_window_pages is not None:
            self._max_len = min(self._max_len, capacity.num_window_pages * state.page_size - state.overhang)
        self._prompt_len = max(1, min(prompt_len, self._max_len - 2))
        self._num_pages = ceil_div(self._max_len + state.overhang, state.page_size)

    def sizes(self, num_rows: int, *, is_prefill: bool = False) -> StepSizes:
        """Returns the sizes of a step in which the request is alone."""
        max_backlog = 0 if self._step.needs.taps else 1
        return StepSizes(
            num_rows=num_rows,
            num_logits=1 if is_prefill else num_rows,
            num_pages=self._num_pages,
            num_ingest_rows=num_rows + max_backlog if self._has_drafter else 0,
            draft_len=self._draft_len,
            has_prompt_rows=is_prefill,
            has_options=True,
        )

    def prefill(self) -> None:
        """Starts the request afresh, and reads its prompt."""
        vocab_size = self._step.target.vocab_size
        prompt = [(7 * index + 3) ** 2 % vocab_size for index in range(self._prompt_len)]
        tables = EditTables.of(_PARAMS, bad_words=())
        edits = step_edits(_PARAMS, tables, prompt_len=len(prompt), stop_ids=(), vocab_size=vocab_size)
        updates = SlotUpdates(admitted=[Admission(_SLOT, len(prompt), _SETTINGS, StepOptions(edits, num_scores=2))])
        updates.write("tokens", _SLOT, prompt)
        updates.write("num_tokens", _SLOT, [len(prompt)])
        updates.write("max_len", _SLOT, [self._max_len])
        for table in ("num_cached", "num_draft_cached", "num_settled", "num_draft_settled"):
            updates.write(table, _SLOT, [0])
        updates.window_pages = {page: page for page in range(self._num_pages)}
        updates.write("page_table", _SLOT, range(self._num_pages))
        sizes = self.sizes(len(prompt), is_prefill=True)
        self._runner.launch(StepCommand(updates, sizes, self._inputs(sizes)), None, None)()

    def decode(self, sizes: GraphKey | StepSizes, num_requests: int = 1) -> list[Tensor]:
        """Runs the step after the prompt, and returns its logits, its tokens and its drafts."""
        results: list[Tensor] = []

        def keep_logits(logits: StepLogits) -> None:
            results.append(logits.read(slice(0, 1)))

        inputs = pad_inputs(self._inputs(self.sizes(num_rows=1)), num_requests, self._step.state.padding_slot)
        outputs = self._runner.launch(StepCommand(SlotUpdates(), sizes, inputs), keep_logits, None)()
        results.append(outputs.tokens[0, : outputs.counts[0]].clone())
        if outputs.drafted is not None and outputs.drafted.drafts is not None:
            drafts = outputs.drafted.drafts
            results.append(drafts.tokens[0, : drafts.lengths[0]].clone())
        return results

    def verify(self) -> None:
        """Runs a step that verifies the drafts which `decode` has left, if the request has room for them."""
        num_drafts = min(self._draft_len, self._max_len - self._prompt_len - 3)
        if num_drafts > 0:
            sizes = self.sizes(num_rows=1 + num_drafts)
            self._runner.launch(StepCommand(SlotUpdates(), sizes, self._inputs(sizes)), None, None)()

    def _inputs(self, sizes: StepSizes) -> StepInputs[list[int]]:
        drafting = [_SLOT] if self._has_drafter else []
        return StepInputs(
            slots=[_SLOT],
            num_rows=[sizes.num_rows],
            max_rows=[0],
            draft_slots=drafting,
            num_ingest_rows=[sizes.num_ingest_rows for _ in drafting],
            draft_lens=[sizes.draft_len for _ in drafting],
        )
