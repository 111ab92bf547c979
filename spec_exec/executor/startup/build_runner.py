"""The device's half of start-up: it loads the weights, allocates the KV pages and captures the graphs."""

import logging
from dataclasses import replace
from itertools import starmap, zip_longest

import torch

from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import ConfigError
from spec_exec.executor.graph_dispatch import GraphDispatcher
from spec_exec.executor.runner.cuda_graphs import CudaGraphs
from spec_exec.executor.runner.draft_budget import DeviceDraftBudget
from spec_exec.executor.runner.graph_cache import CaptureError
from spec_exec.executor.runner.kv_capacity import KvCapacity
from spec_exec.executor.runner.model_runner import LocalRunner, RunnerInfo
from spec_exec.executor.runner.slot_options import SlotOptions
from spec_exec.executor.runner.step import Step
from spec_exec.executor.startup.gpu_memory import explaining_out_of_memory, spare_after_profiling, warm_up
from spec_exec.executor.startup.resolved_config import ResolvedConfig, may_speculate
from spec_exec.executor.startup.self_check import check_graph, check_kernels
from spec_exec.kernels import KvCache, KvShape
from spec_exec.models.batch import SlotState

logger = logging.getLogger(__name__)

_SMALLER_POOL = "Lower kv_cache_config.free_gpu_memory_fraction or max_tokens."


def build_runner(resolved: ResolvedConfig, capacity: KvCapacity) -> LocalRunner:
    """Returns a runner on this process's device. On a GPU, its KV cache may be smaller than `capacity` estimated."""
    args = resolved.args
    with explaining_out_of_memory("the weights", "Free some, lower max_batch_size, or use a smaller model."):
        step = _load_step(resolved, capacity.max_seq_len)
    resolved.group.exchange(None)  # a barrier: here ranks may wait for long, which NCCL would take for a failure

    if args.device == "cuda":
        capacity = _profiled_capacity(resolved, step, capacity)
    with explaining_out_of_memory("the KV cache", _SMALLER_POOL):
        step = _with_caches(step, capacity, resolved.max_unsettled)

    graphs = None if args.cuda_graph_config is None else _capture_graphs(step, args)
    info = RunnerInfo(
        capacity=capacity,
        num_threads=args.num_threads or 1,
        has_graphs=graphs is not None,
        has_drafter=step.drafter is not None,
        stops_early=step.drafter is not None and step.drafter.stops_early,
        supports_prefix_reuse=step.target.supports_prefix_reuse,
        takes_drafts=not step.target.why_no_rollback,
    )
    runner = LocalRunner(step, graphs, info)
    if args.enable_self_check and step.kernels.device.type == "cuda" and resolved.target.is_native:
        with explaining_out_of_memory("the check at start-up", _SMALLER_POOL):
            _check(runner)
    return runner


def _load_step(resolved: ResolvedConfig, max_seq_len: int) -> Step:
    """Loads the target and the drafter, and returns a step that has no KV pages yet."""
    args = resolved.args
    kernels = resolved.kernels
    if resolved.mode and resolved.target.checks_tensors_first(kernels):
        resolved.mode.check_tensors()
    target = resolved.target.load(kernels, resolved.group, resolved.needs.weight_bytes)
    # Some targets show that they cannot take drafts only once they have run.
    if resolved.choice is not None and not may_speculate(args.model, resolved.choice, target.why_no_rollback):
        resolved = resolved.without_mode()
    needs = resolved.needs
    sampler = resolved.create_sampler(max_seq_len, kernels)
    drafter = resolved.mode.load_drafter(target, sampler) if resolved.mode else None

    state = SlotState(
        kernels,
        num_slots=args.max_batch_size,
        max_seq_len=max_seq_len,
        page_size=args.kv_cache_config.tokens_per_block,
        max_drafts=max(needs.max_total_draft_tokens, args.max_prediction_len),
        overhang=needs.overhang,
    )
    draft_budget = None
    if not args.disable_overlap_scheduler:
        max_drafts = needs.max_drafts if drafter else 0
        draft_budget = DeviceDraftBudget(kernels, state, max_drafts, is_planned=resolved.is_adaptive)
    return Step(
        kernels=kernels,
        group=resolved.group,
        state=state,
        sampler=sampler,
        options=SlotOptions(kernels, args.max_batch_size, target.vocab_size, args.max_logit_rows(needs.max_drafts)),
        target=target,
        needs=needs,
        drafter=drafter,
        draft_budget=draft_budget,
        page_map=torch.empty(0),
        page_state=torch.empty(0),
    )


def _capture_graphs(step: Step, args: LlmArgs) -> CudaGraphs | None:
    """Captures the graphs that cover all steps, or returns `None` with a warning if the step cannot be captured."""
    keys = GraphDispatcher(args, step.needs, has_drafter=step.drafter is not None).widest_keys()
    remedy = f"{_SMALLER_POOL} Or lower cuda_graph_config.max_batch_size."
    try:
        with explaining_out_of_memory("CUDA graphs", remedy), torch.inference_mode():
            return CudaGraphs(step, keys)
    except CaptureError as error:
        if step.group.size > 1:  # the other ranks may be waiting in the next capture's collectives
            raise ConfigError(f"cuda_graph_config: a step cannot be captured. {error} Set it to null.") from error
        logger.warning("Steps run without CUDA graphs, and so more slowly. %s", error)
        return None


@torch.inference_mode()
def _check(runner: LocalRunner) -> None:
    """Raises if a kernel or a graph gives a wrong result."""
    check_kernels(runner)
    if runner.graphs is not None:
        check_graph(runner)


def _profiled_capacity(resolved: ResolvedConfig, step: Step, estimate: KvCapacity) -> KvCapacity:
    """Warms the step up. Returns the estimate, or a smaller capacity if a step leaves less than that on any rank."""
    with torch.inference_mode():
        with_one_page = _with_caches(step, KvCapacity(num_pages=1, max_seq_len=1), resolved.max_unsettled)
        if resolved.target.is_native:
            warm_up(with_one_page, resolved.args)
        spare = spare_after_profiling(with_one_page, resolved.args)
    measured = resolved.capacity_within(min(resolved.group.exchange(spare)))
    return measured if measured.total_bytes < estimate.total_bytes else estimate


def _with_caches(step: Step, capacity: KvCapacity, max_unsettled: int) -> Step:
    """Returns the step with the KV pages and the recurrent states of the target and of the drafter."""
    kernels = step.kernels
    needs = step.needs
    page_size = step.state.page_size
    num_pages = capacity.num_pages
    page_map = kernels.zeros((num_pages,), torch.int64)

    def allocate(shape: KvShape, window: int | None = None) -> KvCache:
        if window is None or capacity.num_window_pages is None:
            return kernels.allocate_kv(shape, num_pages, page_size)
        return replace(kernels.allocate_kv(shape, capacity.num_window_pages, page_size), page_map=page_map)

    num_slots = capacity.num_state_slots
    target_caches = list(starmap(allocate, zip_longest(step.target.kv_layers, step.target.kv_windows)))
    target_states = [
        kernels.allocate_states(shape, num_slots, max_unsettled, capacity.num_snapshots)
        for shape in step.target.state_layers
    ]
    draft_caches = [allocate(shape) for shape in needs.kv_layers]
    draft_states = [kernels.allocate_states(shape, num_slots, needs.draft_width, 0) for shape in needs.state_layers]
    return replace(
        step,
        target_caches=target_caches,
        target_states=target_states,
        draft_caches=target_caches if needs.shares_target_kv else draft_caches,
        draft_states=target_states if needs.shares_target_kv else draft_states,
        page_map=page_map,
        page_state=kernels.zeros((num_pages + 1, needs.page_state), torch.float32),
    )
