"""`build_components`: loads the models, here or on ranks, and builds the scheduler and the host's other parts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from spec_exec.checkpoints.hub import pinned_commits
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.checkpoints.tokenizer import end_of_sequence_ids
from spec_exec.config.llm_args import LlmArgs
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.distributed.job import check_ranks
from spec_exec.executor.batch_io import BatchIO
from spec_exec.executor.graph_dispatch import GraphDispatcher
from spec_exec.executor.planner import DraftingSpec, Planner
from spec_exec.executor.requests.input_processor import InputProcessor, sampling_defaults
from spec_exec.executor.runner.model_runner import ModelRunner, RunnerInfo
from spec_exec.executor.scheduler import PagePool, Scheduler
from spec_exec.executor.scheduler.acceptance_cutoff import AcceptanceCutoff
from spec_exec.executor.scheduler.snapshot_pool import SnapshotPool
from spec_exec.executor.scheduler.window_pool import WindowPool
from spec_exec.executor.startup.build_runner import build_runner
from spec_exec.executor.startup.remote_runner import RemoteRunner
from spec_exec.executor.startup.resolved_config import ResolvedConfig
from spec_exec.executor.startup.summary import RunSummary
from spec_exec.kernels import Kernels
from spec_exec.kernels.reference import ReferenceKernels
from spec_exec.modes import HostDrafter
from spec_exec.modes.registry import choose_mode


@dataclass(frozen=True, kw_only=True)
class Components:
    """The parts of a loaded executor."""

    args: LlmArgs  # with every choice that was left open filled in
    kernels: Kernels
    input_processor: InputProcessor
    scheduler: Scheduler
    batch_io: BatchIO
    streamed_bytes: int  # of the target's weights, for one token
    summary: RunSummary


class Preparation(NamedTuple):
    """What start-up learns from the options and the checkpoints' small files."""

    resolved: ResolvedConfig
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]


def prepare(args: LlmArgs) -> Preparation:
    """Does the part of start-up that needs no weights. `serve --dry-run` does it too, and so fails in the same way."""
    check_ranks(args.tensor_parallel_size)
    checkpoint = open_checkpoint(args.model, args.revision, args.lora)
    choice = choose_mode(args.speculative_config, checkpoint)
    resolved = ResolvedConfig.resolve(args, checkpoint, choice)
    eos_ids = end_of_sequence_ids(checkpoint, resolved.tokenizer)
    defaults = sampling_defaults(checkpoint) if args.generation_config == "auto" else {}
    return Preparation(resolved, eos_ids, defaults)


@pinned_commits()
def build_components(args: LlmArgs) -> Components:
    """Loads the models and returns an executor's parts. What can fail without the weights fails first."""
    resolved, eos_ids, defaults = prepare(args)
    host_drafter = resolved.mode.create_host_drafter() if resolved.mode else None

    runner: ModelRunner
    if args.tensor_parallel_size == 1:
        runner = build_runner(resolved, resolved.capacity())
    else:
        choice = resolved.choice
        drafter_checkpoints = [choice.route.checkpoint] if choice and choice.route else []
        runner = RemoteRunner(args, [resolved.checkpoint, *drafter_checkpoints])
    info = runner.info
    if not info.takes_drafts:
        resolved = resolved.without_mode()
    info.capacity.announce()
    max_seq_len = info.capacity.max_seq_len
    args = resolved.args.model_copy(update={"max_seq_len": max_seq_len, "num_threads": info.num_threads})

    # The runner may be on other ranks, so the host has a sampler of its own. That only checks requests and accepted
    # counts, and so its tables are on the meta device, where they take no memory.
    sampler = resolved.create_sampler(max_seq_len, ReferenceKernels(torch.float32, 1, torch.device("meta")))
    input_processor = InputProcessor(
        args,
        sampler,
        tokenizer=resolved.tokenizer,
        vocab_size=resolved.spec.vocab_size,
        eos_ids=eos_ids,
        defaults=defaults,
        takes_drafts=info.takes_drafts,
    )
    graphs = GraphDispatcher(args, resolved.needs, has_drafter=info.has_drafter) if info.has_graphs else None
    return Components(
        args=args,
        kernels=resolved.kernels,
        input_processor=input_processor,
        scheduler=_build_scheduler(resolved, info, resolved.choice.config if resolved.choice else None, host_drafter),
        batch_io=BatchIO(runner, sampler, graphs, drafts_trees=resolved.needs.may_branch),
        streamed_bytes=resolved.streamed_bytes,
        summary=RunSummary.of(resolved, takes_drafts=info.takes_drafts, cache_bytes=info.capacity.total_bytes),
    )


def _build_pool(resolved: ResolvedConfig, info: RunnerInfo) -> PagePool:
    config = resolved.args.kv_cache_config
    capacity = info.capacity
    costs = resolved.cache_costs
    windows = None
    if capacity.num_window_pages is not None:
        windows = WindowPool(
            capacity.num_window_pages,
            config.tokens_per_block,
            window=resolved.target.window,
            pages_per_request=costs.window_pages_per_request,
        )
    return PagePool(
        capacity.num_pages,
        config.tokens_per_block,
        reuse=config.enable_block_reuse and info.supports_prefix_reuse,
        lookahead=resolved.needs.lookahead,
        windows=windows,
        snapshots=SnapshotPool(capacity.num_snapshots, config.tokens_per_block) if costs.snapshot else None,
    )


def _build_scheduler(
    resolved: ResolvedConfig, info: RunnerInfo, speculation: DecodingBaseConfig | None, host_drafter: HostDrafter | None
) -> Scheduler:
    args = resolved.args
    if info.capacity.num_state_slots:
        args = args.model_copy(update={"max_batch_size": info.capacity.num_state_slots})
    needs = resolved.needs
    pool = _build_pool(resolved, info)
    if speculation is None:
        return Scheduler(args, pool, DraftingSpec())

    drafting = DraftingSpec(
        max_draft_len=needs.max_draft_len,
        draft_len_at=lambda batch_size: speculation.draft_len_at(batch_size, needs.max_draft_len),
        max_tree_nodes=needs.max_drafts if needs.tree else 0,
        has_drafter=info.has_drafter,
        may_lag=not needs.taps,
        shares_target_kv=needs.shares_target_kv,
        is_recurrent=bool(needs.state_layers),
        stops_early=info.stops_early and resolved.host_waits,
        draft_width=needs.draft_width,
        overhang=needs.overhang,
    )
    return Scheduler(
        args,
        pool,
        drafting,
        planner=Planner(drafting) if resolved.is_adaptive else None,
        host_drafter=host_drafter,
        cutoff=AcceptanceCutoff(speculation),
    )
