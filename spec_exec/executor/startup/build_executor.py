"""Has the models loaded, here or on several ranks, and builds the host's parts of an executor around them."""

from dataclasses import dataclass

import torch

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.tokenizer import end_of_sequence_ids
from spec_exec.config.llm_args import LlmArgs
from spec_exec.distributed.job import check_ranks
from spec_exec.executor.batch import DraftingSpec
from spec_exec.executor.batch_io import BatchIO
from spec_exec.executor.graph_dispatch import GraphDispatcher
from spec_exec.executor.planner import Planner
from spec_exec.executor.requests.input_processor import InputProcessor, sampling_defaults
from spec_exec.executor.runner.model_runner import Runner
from spec_exec.executor.scheduler.page_pool import PagePool
from spec_exec.executor.scheduler.scheduler import Scheduler
from spec_exec.executor.startup.build_runner import load_runner
from spec_exec.executor.startup.remote_runner import RemoteRunner
from spec_exec.executor.startup.resolved_config import ResolvedConfig
from spec_exec.kernels import Kernels
from spec_exec.kernels.reference import ReferenceKernels
from spec_exec.modes import HostDrafter
from spec_exec.modes.registry import choose_mode


@dataclass(frozen=True)
class Components:
    args: LlmArgs  # with the choices that were left open filled in
    kernels: Kernels
    intake: InputProcessor
    scheduler: Scheduler
    engine: BatchIO
    host_drafter: HostDrafter | None
    streamed_bytes: int


def load(args: LlmArgs) -> Components:
    check_ranks(args.tensor_parallel_size)
    checkpoint = Checkpoint(args.model, args.revision)
    choice = choose_mode(args.speculative_config, checkpoint)
    resolved = ResolvedConfig.resolve(args, checkpoint, choice)
    needs = resolved.needs
    tokenizer = resolved.tokenizer
    eos_ids = end_of_sequence_ids(checkpoint, tokenizer)
    defaults = sampling_defaults(checkpoint) if args.generation_config == "auto" else {}
    host_drafter = resolved.mode.create_host_drafter() if resolved.mode else None

    runner: Runner
    if args.tensor_parallel_size == 1:
        runner = load_runner(resolved, resolved.capacity())
    else:
        runner = RemoteRunner(args, [checkpoint, *([choice.route.checkpoint] if choice and choice.route else [])])
    traits = runner.traits
    capacity = runner.traits.capacity
    capacity.announce()
    args = resolved.args.model_copy(update={"max_seq_len": capacity.max_seq_len, "num_threads": traits.num_threads})

    # The host's sampler only checks requests and hands them their tokens, so it needs no memory.
    sampler = resolved.create_sampler(capacity.max_seq_len, ReferenceKernels(torch.float32, 1, torch.device("meta")))
    engine = BatchIO(
        runner,
        sampler,
        GraphDispatcher(args, needs, traits.has_drafter) if args.cuda_graph_config else None,
        needs.tree,
    )
    reuse = args.kv_cache_config.enable_block_reuse and traits.supports_prefix_reuse
    pool = PagePool(capacity.num_pages, args.kv_cache_config.tokens_per_block, reuse=reuse, lookahead=needs.lookahead)
    drafting = DraftingSpec(
        max_draft_len=needs.max_draft_len,
        draft_len_at=lambda batch_size: choice.config.draft_len_at(batch_size, needs.max_draft_len) if choice else 0,
        on_device=traits.has_drafter,
        may_lag=not needs.taps,
        width=needs.draft_width,
        overhang=needs.overhang,
        tree_nodes=needs.max_drafts * needs.tree,
        stops_early=traits.stops_early and bool(args.disable_overlap_scheduler) and args.cuda_graph_config is None,
    )
    return Components(
        args=args,
        kernels=resolved.kernels,
        intake=InputProcessor(
            args, sampler, resolved.spec.vocab_size, tokenizer, eos_ids, defaults, traits.takes_drafts
        ),
        scheduler=Scheduler(args, pool, drafting, engine.release, Planner(drafting) if resolved.is_adaptive else None),
        engine=engine,
        host_drafter=host_drafter,
        streamed_bytes=resolved.streamed_bytes,
    )
