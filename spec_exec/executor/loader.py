"""Loads the weights, and builds an executor's parts around them."""

from dataclasses import dataclass, replace

import torch

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.tokenizer import end_of_sequence_ids
from spec_exec.config.llm_args import LlmArgs
from spec_exec.executor.blueprint import Blueprint
from spec_exec.executor.engine import Engine
from spec_exec.executor.gpu_memory import explaining_out_of_memory, spare_after_profiling
from spec_exec.executor.graphs import Graphs
from spec_exec.executor.intake import Intake, sampling_defaults
from spec_exec.executor.ledger import DraftLedger
from spec_exec.executor.page_pool import PagePool
from spec_exec.executor.plan import Drafting
from spec_exec.executor.planner import Planner
from spec_exec.executor.scheduler import Scheduler
from spec_exec.executor.step import Step
from spec_exec.kernels import Kernels
from spec_exec.models.batch import SlotState
from spec_exec.models.causal_lm import CausalLM
from spec_exec.modes import HostDrafter
from spec_exec.modes.registry import choose_mode
from spec_exec.samplers import SpecSampler

_SMALLER_POOL = "Lower kv_cache_config.free_gpu_memory_fraction or max_tokens."


@dataclass(frozen=True)
class Parts:
    args: LlmArgs  # with the choices that were left open filled in
    kernels: Kernels
    intake: Intake
    scheduler: Scheduler
    engine: Engine
    host_drafter: HostDrafter | None
    streamed_bytes: int


def load(args: LlmArgs) -> Parts:
    checkpoint = Checkpoint(args.model, args.revision)
    choice = choose_mode(args.speculative_config, checkpoint)
    blueprint = Blueprint.draw(args, checkpoint, choice)
    capacity, needs, tokenizer = blueprint.capacity(), blueprint.needs, blueprint.tokenizer
    eos_ids = end_of_sequence_ids(checkpoint, tokenizer)
    defaults = sampling_defaults(checkpoint) if args.generation_config == "auto" else {}

    with explaining_out_of_memory("the weights", "Free some, lower max_batch_size, or use a smaller model."):
        step = _load_step(blueprint, checkpoint, capacity.max_seq_len)
    if args.device == "cuda":  # so far, the capacity was an estimate
        with torch.inference_mode():
            spare = spare_after_profiling(_with_pages(step, 1), blueprint.args)
        capacity = min(capacity, blueprint.capacity_within(spare), key=lambda each: each.num_pages)
        step.sampler.args = blueprint.sampler_args(capacity.max_seq_len)
    capacity.announce()
    args = blueprint.args.model_copy(update={"max_seq_len": capacity.max_seq_len})
    with explaining_out_of_memory("the KV cache", _SMALLER_POOL):
        step = _with_pages(step, capacity.num_pages)

    reuse = args.kv_cache_config.enable_block_reuse and step.target.supports_prefix_reuse
    pool = PagePool(capacity.num_pages, step.state.page_size, reuse=reuse, lookahead=needs.lookahead)
    may_read_mid_step = bool(args.disable_overlap_scheduler) and args.cuda_graph_config is None
    drafting = Drafting(
        max_draft_len=needs.max_draft_len,
        draft_len_at=lambda batch_size: choice.config.draft_len_at(batch_size, needs.max_draft_len) if choice else 0,
        on_device=step.drafter is not None,
        may_lag=not needs.taps,
        width=needs.draft_width,
        overhang=needs.overhang,
        tree_nodes=needs.max_drafts * needs.tree,
        stops_early=step.drafter is not None and step.drafter.stops_early and may_read_mid_step,
    )
    scheduler = Scheduler(
        args, pool, drafting, step.target.release, Planner(drafting) if blueprint.is_adaptive else None
    )
    return Parts(
        args=args,
        kernels=blueprint.kernels,
        intake=Intake(args, step.sampler, step.target.vocab_size, tokenizer, eos_ids, defaults),
        scheduler=scheduler,
        engine=Engine(step, _capture_graphs(step, args, scheduler.num_slots)),
        host_drafter=blueprint.mode.create_host_drafter() if blueprint.mode else None,
        streamed_bytes=blueprint.streamed_bytes,
    )


def _load_step(blueprint: Blueprint, checkpoint: Checkpoint, max_seq_len: int) -> Step:
    """Without KV pages."""
    args, kernels, needs = blueprint.args, blueprint.kernels, blueprint.needs
    sampler = SpecSampler(
        blueprint.sampler_args(max_seq_len),
        kernels,
        blueprint.spec.vocab_size,
        use_rejection_sampling=blueprint.use_rejection_sampling,
        relaxed=needs.relaxed,
        with_confidences=blueprint.is_adaptive,
    )
    target = CausalLM(checkpoint, blueprint.spec, kernels, int8=bool(args.quantization))
    drafter = blueprint.mode.load_drafter(target, sampler) if blueprint.mode else None
    page_size = args.kv_cache_config.tokens_per_block
    max_drafts = max(needs.max_total_draft_tokens, args.max_prediction_len)
    state = SlotState(kernels, args.max_batch_size, max_seq_len, page_size, max_drafts, needs.overhang)
    ledger = None
    if not args.disable_overlap_scheduler:
        ledger = DraftLedger(kernels, state, needs.max_drafts if drafter else 0, blueprint.is_adaptive)
    return Step(kernels, state, sampler, target, (), needs, drafter, (), torch.empty(0), ledger)


def _with_pages(step: Step, num_pages: int) -> Step:
    kernels, page_size = step.kernels, step.state.page_size
    return replace(
        step,
        target_caches=[kernels.allocate_kv(shape, num_pages, page_size) for shape in step.target.kv_layers],
        draft_caches=[kernels.allocate_kv(shape, num_pages, page_size) for shape in step.needs.kv_layers],
        page_state=kernels.zeros((num_pages + 1, step.needs.page_state), torch.float32),
    )


def _capture_graphs(step: Step, args: LlmArgs, num_slots: int) -> Graphs | None:
    if args.cuda_graph_config is None:
        return None
    graphs = Graphs(step, args.cuda_graph_config, num_slots, args.token_budget)
    remedy = f"{_SMALLER_POOL} Or lower cuda_graph_config.max_batch_size."
    with explaining_out_of_memory("CUDA graphs", remedy), torch.inference_mode():
        graphs.capture_common()
    return graphs
