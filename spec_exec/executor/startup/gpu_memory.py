"""The steps that a GPU runs on padding at start-up: to compile kernels, and to find the memory left for KV pages."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from spec_exec import host
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import InsufficientMemoryError
from spec_exec.executor.runner.inputs import StepInputs, StepSizes, padding_inputs
from spec_exec.executor.runner.step import Step
from spec_exec.executor.runner.transfer import send
from spec_exec.executor.startup import devices

_FEW_ROWS = 16


def warm_up(step: Step, args: LlmArgs) -> None:
    """Runs steps of every order of size, so that each kernel is compiled and each matmul chosen before anyone waits.

    Kernels choose their tiles by the rows in all, and by the rows for each request.
    """
    with explaining_out_of_memory("a step of the largest size", _smaller_step(args)), step.kernels.tuning():
        for num_rows in _doublings(_FEW_ROWS, args.token_budget):
            for num_requests in {1, min(num_rows, args.num_slots)}:
                _run_on_padding(step, _sizes(step, args, num_requests, num_rows), num_requests)
        for num_requests in _doublings(1, args.num_slots):  # decoding without drafts
            _run_on_padding(step, _sizes(step, args, num_requests, num_requests), num_requests)


def spare_after_profiling(step: Step, args: LlmArgs) -> int:
    """Returns the bytes that are left for KV pages, once steps have their working memory.

    It finds that by running the largest step that can be scheduled, on padding.
    """
    remedy = _smaller_step(args)
    largest = _sizes(step, args, args.num_slots, args.token_budget)
    if largest.num_ingest_rows and not step.needs.taps:  # its backlog may be as long as the budget
        largest = largest._replace(num_ingest_rows=largest.num_ingest_rows + args.token_budget)
    with explaining_out_of_memory("a step of the largest size", remedy):
        torch.cuda.reset_peak_memory_stats()
        _run_on_padding(step, largest, args.num_slots)

    working = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    if args.cuda_graph_config:
        working *= 2  # the graphs have a memory pool of their own
    available = devices.available_memory(args.device)
    if available <= working:
        raise InsufficientMemoryError(
            f"Steps need {host.format_bytes(working)} of the {host.format_bytes(available)} of GPU memory that the "
            f"weights leave, so there is no room for a KV cache. {remedy}"
        )
    return available - working


@contextmanager
def explaining_out_of_memory(what: str, remedy: str) -> Iterator[None]:
    """Turns torch's out-of-memory error into one that says what did not fit, and what to do about it."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise InsufficientMemoryError(f"The GPU has too little free memory for {what}. {remedy}") from None


def _smaller_step(args: LlmArgs) -> str:
    return f"Lower max_num_tokens ({args.token_budget}) or max_batch_size ({args.max_batch_size})."


def _doublings(first: int, last: int) -> list[int]:
    """Returns `first`, twice that and so on, and ends with `last`."""
    return [first << doublings for doublings in range(last.bit_length()) if first << doublings < last] + [last]


def _run_on_padding(step: Step, sizes: StepSizes, num_requests: int) -> None:
    padding = padding_inputs(num_requests, step.state.padding_slot)
    step(sizes, StepInputs(*send(padding, step.kernels.device)))


def _sizes(step: Step, args: LlmArgs, num_requests: int, num_rows: int) -> StepSizes:
    """Returns the sizes of the largest step that has so many requests and rows."""
    needs = step.needs
    has_drafter = step.drafter is not None
    max_ingest_rows = num_rows if needs.taps else num_rows + num_requests  # without taps it reads each new anchor too
    return StepSizes(
        num_rows=num_rows,
        num_logits=min(num_rows, args.max_logit_rows(needs.max_drafts)),
        num_pages=step.state.page_table.shape[1],
        num_ingest_rows=max_ingest_rows if has_drafter else 0,
        draft_len=needs.max_draft_len if has_drafter else 0,
        has_options=True,
    )
