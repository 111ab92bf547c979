"""How much of a GPU's memory is left for KV pages, and what to lower when it runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from spec_exec import host
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import InsufficientMemoryError
from spec_exec.executor.runner.inputs import StepInputs, StepSizes, padded_inputs
from spec_exec.executor.runner.step import Step
from spec_exec.executor.runner.transfer import send
from spec_exec.executor.startup import devices


def spare_after_profiling(step: Step, args: LlmArgs) -> int:
    """Runs the largest step that can be scheduled, on padding, and sets its memory aside. Graphs get as much again."""
    state = step.state
    needs = step.needs
    rows = args.token_budget
    size = args.num_slots
    drafts = step.drafter is not None
    bucket = StepSizes(
        num_rows=rows,
        num_logits=min(rows, size + args.draft_budget(needs.max_drafts)),
        num_pages=state.page_table.shape[1],
        num_ingest_rows=drafts * (rows if needs.taps else 2 * rows + size),
        draft_len=drafts * needs.max_draft_len,
    )
    remedy = f"Lower max_num_tokens ({rows}) or max_batch_size ({args.max_batch_size})."
    with explaining_out_of_memory("a step of the largest size", remedy):
        torch.cuda.reset_peak_memory_stats()
        step(bucket, StepInputs(*send(padded_inputs([], size, state.padding_slot), step.kernels.device)))
    working = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) * (2 if args.cuda_graph_config else 1)
    if (available := devices.available_memory(args.device)) <= working:
        raise InsufficientMemoryError(
            f"Steps need {host.format_bytes(working)} of the {host.format_bytes(available)} of GPU memory that the "
            f"weights leave, so there is no room for a KV cache. {remedy}"
        )
    return available - working


@contextmanager
def explaining_out_of_memory(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise InsufficientMemoryError(f"The GPU has too little free memory for {what}. {remedy}") from None
