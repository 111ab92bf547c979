"""Builds an executor's parts from its arguments. Whatever can be refused is refused before a weight is fetched."""

import logging
import os
from dataclasses import dataclass

import torch

from spec_exec import host
from spec_exec.checkpoints.decoder_spec import read_decoder_spec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.tokenizer import Tokenizer, end_of_sequence_ids, has_tokenizer, load_tokenizer
from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.executor.capacity import plan_capacity
from spec_exec.executor.engine import Engine
from spec_exec.executor.intake import Intake
from spec_exec.executor.page_pool import PagePool
from spec_exec.executor.scheduler import Drafting, Scheduler
from spec_exec.executor.step import Step
from spec_exec.kernels import Kernels, create_kernels
from spec_exec.models.batch import SlotState
from spec_exec.models.causal_lm import CausalLM, kv_layers, weight_bytes
from spec_exec.modes import HostDrafter, ModeNeeds, ModeSetup
from spec_exec.modes.registry import resolve_mode
from spec_exec.samplers import SpecSampler

logger = logging.getLogger(__name__)

_PLAIN_DECODING = ModeNeeds(max_draft_len=0, max_total_draft_tokens=0)


@dataclass(frozen=True)
class Parts:
    args: LlmArgs  # with the choices that were left open filled in
    kernels: Kernels
    intake: Intake
    scheduler: Scheduler
    engine: Engine
    host_drafter: HostDrafter | None


def load(args: LlmArgs) -> Parts:
    mode_class, config = (None, None) if args.speculative_config is None else resolve_mode(args.speculative_config)
    checkpoint = Checkpoint(args.model, args.revision)
    spec = read_decoder_spec(checkpoint)
    tokenizer = _tokenizer(args, checkpoint)
    eos_ids = end_of_sequence_ids(checkpoint, tokenizer)
    dtype = spec.dtype if args.dtype == "auto" else getattr(torch, args.dtype)
    num_threads = args.num_threads or host.usable_cores()
    kernels = create_kernels(args.backend_kernels, dtype, num_threads)

    setup = ModeSetup(checkpoint, spec, tokenizer, kernels, args.max_batch_size)
    mode = mode_class(config, setup) if mode_class else None
    needs = mode.needs if mode else _PLAIN_DECODING
    _check_drafts_fit(args, needs)
    if config is not None and config.adaptive and "adaptive" in config.model_fields_set:
        logger.warning("speculative_config.adaptive has no effect in this release: every draft is verified in full.")
    kv_bytes = sum(shape.bytes_per_token(dtype) for shape in kv_layers(spec) + needs.kv_layers)
    capacity = plan_capacity(args, spec.max_positions, weight_bytes(spec, kernels) + needs.weight_bytes, kv_bytes)
    limits = SpecSampler.Args(
        max_num_sequences=args.max_batch_size,
        max_seq_len=capacity.max_seq_len,
        max_draft_len=needs.max_draft_len,
        max_total_draft_tokens=needs.max_total_draft_tokens,
    )
    rejection = config is not None and config.use_rejection_sampling
    sampler = SpecSampler(limits, kernels, spec.vocab_size, use_rejection_sampling=rejection)

    target = CausalLM(checkpoint, spec, kernels)
    drafter = mode.load_drafter(target, sampler) if mode else None

    page_size = args.kv_cache_config.tokens_per_block
    target_caches, draft_caches = (
        [kernels.allocate_kv(shape, capacity.num_pages, page_size) for shape in layers]
        for layers in (target.kv_layers, needs.kv_layers)
    )
    state = SlotState(kernels, args.max_batch_size, capacity.max_seq_len, page_size)
    reuse = args.kv_cache_config.enable_block_reuse and target.supports_prefix_reuse
    drafting = Drafting(
        max_draft_len=needs.max_draft_len,
        draft_len_at=lambda batch_size: config.draft_len_at(batch_size, needs.max_draft_len) if config else 0,
        on_device=drafter is not None,
        may_lag=not needs.taps,
        width=needs.draft_width,
    )
    pool = PagePool(capacity.num_pages, page_size, reuse=reuse, lookahead=needs.lookahead)
    args = args.model_copy(
        update={
            "dtype": str(dtype).removeprefix("torch."),
            "num_threads": num_threads,
            "max_seq_len": capacity.max_seq_len,
            "max_num_tokens": args.token_budget,
            "speculative_config": config and config.model_copy(update={"max_draft_len": needs.max_draft_len}),
        }
    )
    return Parts(
        args=args,
        kernels=kernels,
        intake=Intake(args, limits, spec.vocab_size, tokenizer, eos_ids),
        scheduler=Scheduler(args, pool, drafting, target.release),
        engine=Engine(Step(state, sampler, target, target_caches, drafter, draft_caches, needs.taps)),
        host_drafter=mode.create_host_drafter() if mode else None,
    )


def _tokenizer(args: LlmArgs, checkpoint: Checkpoint) -> "Tokenizer | None":
    use_fast = args.tokenizer_mode == "auto"
    if args.skip_tokenizer_init:
        return None
    if args.tokenizer is None:
        if not has_tokenizer(checkpoint):
            raise CheckpointError(
                f"{checkpoint.name} has no tokenizer. Name one with `tokenizer`, "
                "or set skip_tokenizer_init and send token ids."
            )
        return load_tokenizer(checkpoint.name, args.tokenizer_revision or args.revision, use_fast=use_fast)
    if isinstance(args.tokenizer, str | os.PathLike):
        return load_tokenizer(os.fspath(args.tokenizer), args.tokenizer_revision, use_fast=use_fast)
    if not all(hasattr(args.tokenizer, name) for name in ("encode", "decode", "eos_token_id")):
        raise ConfigError(f"tokenizer: should be a folder, a hub id or a tokenizer, but is {args.tokenizer!r:.80}")
    given: Tokenizer = args.tokenizer
    return given


def _check_drafts_fit(args: LlmArgs, needs: ModeNeeds) -> None:
    if needs.max_draft_len >= args.token_budget:
        logger.warning(
            "max_num_tokens (%d) leaves room for only %d of %d drafts. Raise it, or lower max_draft_len.",
            *(args.token_budget, args.token_budget - 1, needs.max_draft_len),
        )
