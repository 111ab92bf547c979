"""Loads the weights onto this process's device, and builds a step around them."""

from dataclasses import replace

import torch

from spec_exec.executor.graph_dispatch import GraphDispatcher
from spec_exec.executor.runner.cuda_graphs import CudaGraphs
from spec_exec.executor.runner.draft_budget import DeviceDraftBudget
from spec_exec.executor.runner.kv_capacity import KvCapacity
from spec_exec.executor.runner.model_runner import LocalRunner, RunnerInfo
from spec_exec.executor.runner.step import Step
from spec_exec.executor.startup.gpu_memory import explaining_out_of_memory, spare_after_profiling
from spec_exec.executor.startup.resolved_config import ResolvedConfig, check_rollback
from spec_exec.models.batch import SlotState

_SMALLER_POOL = "Lower kv_cache_config.free_gpu_memory_fraction or max_tokens."


def load_runner(resolved: ResolvedConfig, capacity: KvCapacity) -> LocalRunner:
    args = resolved.args
    graphs = None
    with explaining_out_of_memory("the weights", "Free some, lower max_batch_size, or use a smaller model."):
        step = _load_step(resolved, capacity.max_seq_len)
    resolved.group.exchange(None)  # here ranks may wait for long, which NCCL would take for a failure
    if args.device == "cuda":  # so far, the capacity was an estimate
        with torch.inference_mode():
            spare = min(resolved.group.exchange(spare_after_profiling(_with_pages(step, 1), args)))
        capacity = min(capacity, resolved.capacity_within(spare), key=lambda each: each.num_pages)
    with explaining_out_of_memory("the KV cache", _SMALLER_POOL):
        step = _with_pages(step, capacity.num_pages)
    if args.cuda_graph_config is not None:
        remedy = f"{_SMALLER_POOL} Or lower cuda_graph_config.max_batch_size."
        with explaining_out_of_memory("CUDA graphs", remedy), torch.inference_mode():
            graphs = CudaGraphs(step, GraphDispatcher(args, step.needs, step.drafter is not None).widest())
    traits = RunnerInfo(
        capacity=capacity,
        num_threads=args.num_threads or 1,
        has_drafter=step.drafter is not None,
        stops_early=step.drafter is not None and step.drafter.stops_early,
        supports_prefix_reuse=step.target.supports_prefix_reuse,
        takes_drafts=not step.target.why_no_rollback,
    )
    return LocalRunner(step, graphs, traits)


def _load_step(resolved: ResolvedConfig, max_seq_len: int) -> Step:
    """Without KV pages."""
    args = resolved.args
    kernels = resolved.kernels
    group = resolved.group
    needs = resolved.needs
    sampler = resolved.create_sampler(max_seq_len, kernels)
    target = resolved.target.load(kernels, group, needs.weight_bytes)
    if resolved.mode:
        check_rollback(args.model, target.why_no_rollback)
    drafter = resolved.mode.load_drafter(target, sampler) if resolved.mode else None
    page_size = args.kv_cache_config.tokens_per_block
    max_drafts = max(needs.max_total_draft_tokens, args.max_prediction_len)
    state = SlotState(kernels, args.max_batch_size, max_seq_len, page_size, max_drafts, needs.overhang)
    ledger = None
    if not args.disable_overlap_scheduler:
        ledger = DeviceDraftBudget(kernels, state, needs.max_drafts if drafter else 0, resolved.is_adaptive)
    return Step(kernels, group, state, sampler, target, (), needs, drafter, (), torch.empty(0), ledger)


def _with_pages(step: Step, num_pages: int) -> Step:
    kernels = step.kernels
    page_size = step.state.page_size
    return replace(
        step,
        target_caches=[kernels.allocate_kv(shape, num_pages, page_size) for shape in step.target.kv_layers],
        draft_caches=[kernels.allocate_kv(shape, num_pages, page_size) for shape in step.needs.kv_layers],
        page_state=kernels.zeros((num_pages + 1, step.needs.page_state), torch.float32),
    )
