"""All that is decided about an executor without its weights. Whatever a config can show to be wrong is refused here."""

import logging
import os
from dataclasses import dataclass
from typing import Self

import torch

from spec_exec import host
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.checkpoints.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from spec_exec.config.llm_args import LlmArgs
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.distributed.group import Group
from spec_exec.errors import CheckpointError, ConfigError, InsufficientMemoryError
from spec_exec.executor.runner.kv_capacity import KvCapacity, plan_capacity
from spec_exec.executor.startup import devices
from spec_exec.kernels import Kernels, create_kernels
from spec_exec.models import plan_target
from spec_exec.models.target import TargetPlan
from spec_exec.modes import Mode, ModeNeeds, ModeSetup
from spec_exec.modes.registry import ModeChoice
from spec_exec.samplers import SpecSampler

logger = logging.getLogger(__name__)

_WORKING_BYTES = 256 << 20  # activations, and the tensor that is being loaded
_PLAIN_DECODING = ModeNeeds(max_draft_len=0, max_total_draft_tokens=0)


@dataclass(frozen=True)
class ResolvedConfig:
    args: LlmArgs  # with most of the choices that were left open filled in
    target: TargetPlan
    tokenizer: "Tokenizer | None"
    kernels: Kernels
    group: Group  # sizes in bytes are for one of its ranks
    mode: Mode | None
    needs: ModeNeeds
    use_rejection_sampling: bool

    @classmethod
    def resolve(
        cls, args: LlmArgs, checkpoint: Checkpoint, choice: ModeChoice | None, group: Group | None = None
    ) -> Self:
        """Only a rank has a `group`."""
        target = plan_target(checkpoint, args)
        group = group or Group(size=args.tensor_parallel_size)
        spec = target.spec
        tokenizer = _tokenizer(args, checkpoint)
        if target.notice:
            logger.warning(target.notice)
        if not target.supports_graphs:
            args = args.model_copy(update={"cuda_graph_config": None})
        dtype = spec.dtype if args.dtype == "auto" else getattr(torch, args.dtype)
        num_threads = args.num_threads or host.usable_cores()
        kernels = create_kernels(args.backend_kernels, dtype, num_threads, devices.torch_device(args.device))
        if args.quantization and not kernels.supports_int8:
            raise ConfigError(
                f"quantization: the {kernels.name} kernels have no int8. "
                "Remove it, or use the C++ kernels, on device cpu."
            )
        settled = {"dtype": str(dtype).removeprefix("torch."), "num_threads": num_threads}
        args = args.model_copy(update=settled | {"max_num_tokens": args.token_budget})
        if choice is None:
            return cls(args, target, tokenizer, kernels, group, None, _PLAIN_DECODING, False)

        check_rollback(checkpoint.name, target.why_no_rollback)
        page_size = args.kv_cache_config.tokens_per_block
        setup = ModeSetup(checkpoint, spec, tokenizer, kernels, args.max_batch_size, page_size, choice.route, group)
        mode = choice.mode_class(choice.config, setup)
        if mode.needs.tree and not target.supports_trees:
            raise ConfigError(
                f"speculative_config: {checkpoint.name} runs on {target.runs_on}, which cannot verify a tree. "
                "Remove use_dynamic_tree, to draft a chain."
            )
        _note_limits(args, choice.config, mode.needs)
        config = choice.config.model_copy(update={"max_draft_len": mode.needs.max_draft_len})
        args = args.model_copy(update={"speculative_config": config})
        rejection = config.use_rejection_sampling and not mode.needs.tree
        return cls(args, target, tokenizer, kernels, group, mode, mode.needs, rejection)

    @property
    def spec(self) -> TargetSpec:
        return self.target.spec

    @property
    def is_adaptive(self) -> bool:
        return isinstance(config := self.args.speculative_config, DecodingBaseConfig) and config.adaptive

    @property
    def target_bytes(self) -> int:
        return self.target.weight_bytes(self.kernels, self.group)

    @property
    def streamed_bytes(self) -> int:
        """Of the target's weights, for one token."""
        return self.target.streamed_bytes(self.kernels)

    @property
    def page_bytes(self) -> int:
        per_token = self.target.kv_bytes_per_token(self.kernels, self.group)
        per_token += sum(map(self.kernels.kv_bytes_per_token, self.needs.kv_layers))
        return per_token * self.args.kv_cache_config.tokens_per_block + self.needs.page_state * torch.float32.itemsize

    def available_bytes(self) -> int:
        return self.target.reachable_bytes(devices.available_memory(self.args.device, self.group.local_size))

    def capacity(self) -> KvCapacity:
        """Depends on the memory that is free right now."""
        weights = self.target_bytes + self.needs.weight_bytes
        available = min(self.group.exchange(self.available_bytes()))
        if (spare := available - weights - _WORKING_BYTES) < self.page_bytes:
            raise InsufficientMemoryError(
                f"The weights need {host.format_bytes(weights)}{' on each rank' * (self.group.size > 1)}, "
                f"and only {host.format_bytes(available)} of "
                f"{'GPU ' * (self.args.device == 'cuda')}memory is available, which leaves no room for a KV cache. "
                "Free some memory, or use a smaller model."
            )
        return self.capacity_within(spare)

    def capacity_within(self, spare_bytes: int) -> KvCapacity:
        return plan_capacity(self.args, self.spec.max_positions, spare_bytes, self.page_bytes, self.needs.overhang)

    def create_sampler(self, max_seq_len: int, kernels: Kernels) -> SpecSampler:
        return SpecSampler(
            self.sampler_args(max_seq_len),
            kernels,
            self.spec.vocab_size,
            use_rejection_sampling=self.use_rejection_sampling,
            relaxed=self.needs.relaxed,
            with_confidences=self.is_adaptive,
        )

    def sampler_args(self, max_seq_len: int) -> SpecSampler.Args:
        """Sized by what the mode really drafts: `eagle_choices` runs as a chain, and so is as deep as it has nodes."""
        return SpecSampler.Args(
            max_num_sequences=self.args.max_batch_size,
            max_seq_len=max_seq_len,
            max_draft_len=self.needs.max_draft_len,
            max_total_draft_tokens=self.needs.max_total_draft_tokens,
        )


def check_rollback(model: str, why_not: str | None) -> None:
    if why_not:
        raise ConfigError(f"speculative_config: {model} cannot forget rejected drafts, since {why_not}. Remove it.")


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


def _note_limits(args: LlmArgs, config: DecodingBaseConfig, needs: ModeNeeds) -> None:
    if needs.max_drafts >= args.token_budget:
        logger.warning(
            "max_num_tokens (%d) leaves room for only %d of %d drafts. Raise it, or draft less.",
            *(args.token_budget, args.token_budget - 1, needs.max_drafts),
        )
    if config.use_rejection_sampling and needs.tree:
        logger.warning("use_rejection_sampling does not apply to a tree, whose drafts are matched exactly.")
