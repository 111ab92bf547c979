"""How much of a GPU's memory is left for KV pages, and what to lower when it runs out."""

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


def spare_after_profiling(step: Step, args: LlmArgs) -> int:
    """Returns the bytes that are left for KV pages, once steps have their working memory.

    It finds that by running the largest step that can be scheduled, on padding.
    """
    remedy = f"Lower max_num_tokens ({args.token_budget}) or max_batch_size ({args.max_batch_size})."
    with explaining_out_of_memory("a step of the largest size", remedy):
        torch.cuda.reset_peak_memory_stats()
        padding = padding_inputs(args.num_slots, step.state.padding_slot)
        step(_largest_sizes(step, args), StepInputs(*send(padding, step.kernels.device)))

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


def _largest_sizes(step: Step, args: LlmArgs) -> StepSizes:
    needs = step.needs
    num_rows = args.token_budget
    has_drafter = step.drafter is not None
    # A drafter without taps also reads each request's new anchor, and a backlog as long as the budget.
    max_ingest_rows = num_rows if needs.taps else 2 * num_rows + args.num_slots
    return StepSizes(
        num_rows=num_rows,
        num_logits=min(num_rows, args.num_slots + args.draft_budget(needs.max_drafts)),
        num_pages=step.state.page_table.shape[1],
        num_ingest_rows=max_ingest_rows if has_drafter else 0,
        draft_len=needs.max_draft_len if has_drafter else 0,
    )
