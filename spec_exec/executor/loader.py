"""Loads the weights, and builds an executor's parts around them."""

from dataclasses import dataclass

import torch

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.tokenizer import end_of_sequence_ids
from spec_exec.config.llm_args import LlmArgs
from spec_exec.executor.blueprint import Blueprint
from spec_exec.executor.capacity import Capacity
from spec_exec.executor.engine import Engine
from spec_exec.executor.intake import Intake, sampling_defaults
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
    args = blueprint.args.model_copy(update={"max_seq_len": capacity.max_seq_len})
    eos_ids = end_of_sequence_ids(checkpoint, tokenizer)
    defaults = sampling_defaults(checkpoint) if args.generation_config == "auto" else {}

    step = _load_step(blueprint, checkpoint, capacity)
    reuse = args.kv_cache_config.enable_block_reuse and step.target.supports_prefix_reuse
    pool = PagePool(capacity.num_pages, step.state.page_size, reuse=reuse, lookahead=needs.lookahead)
    drafting = Drafting(
        max_draft_len=needs.max_draft_len,
        draft_len_at=lambda batch_size: choice.config.draft_len_at(batch_size, needs.max_draft_len) if choice else 0,
        on_device=step.drafter is not None,
        may_lag=not needs.taps,
        width=needs.draft_width,
        overhang=needs.overhang,
        is_tree=needs.tree,
        stops_early=step.drafter is not None and step.drafter.stops_early,
    )
    planner = Planner(drafting) if blueprint.is_adaptive else None
    return Parts(
        args=args,
        kernels=blueprint.kernels,
        intake=Intake(args, step.sampler, step.target.vocab_size, tokenizer, eos_ids, defaults),
        scheduler=Scheduler(args, pool, drafting, step.target.release, planner),
        engine=Engine(step),
        host_drafter=blueprint.mode.create_host_drafter() if blueprint.mode else None,
        streamed_bytes=blueprint.streamed_bytes,
    )


def _load_step(blueprint: Blueprint, checkpoint: Checkpoint, capacity: Capacity) -> Step:
    args, kernels, needs = blueprint.args, blueprint.kernels, blueprint.needs
    sampler = SpecSampler(
        blueprint.sampler_args(capacity.max_seq_len),
        kernels,
        blueprint.spec.vocab_size,
        use_rejection_sampling=blueprint.use_rejection_sampling,
        relaxed=needs.relaxed,
        with_confidences=blueprint.is_adaptive,
    )
    target = CausalLM(checkpoint, blueprint.spec, kernels, int8=bool(args.quantization))
    page_size = args.kv_cache_config.tokens_per_block
    max_drafts = max(needs.max_total_draft_tokens, args.max_prediction_len)
    return Step(
        state=SlotState(kernels, args.max_batch_size, capacity.max_seq_len, page_size, max_drafts, needs.overhang),
        sampler=sampler,
        target=target,
        target_caches=[kernels.allocate_kv(shape, capacity.num_pages, page_size) for shape in target.kv_layers],
        needs=needs,
        drafter=blueprint.mode.load_drafter(target, sampler) if blueprint.mode else None,
        draft_caches=[kernels.allocate_kv(shape, capacity.num_pages, page_size) for shape in needs.kv_layers],
        page_state=kernels.zeros((capacity.num_pages + 1, needs.page_state), torch.float32),
    )
