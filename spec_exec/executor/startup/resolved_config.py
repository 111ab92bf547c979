"""All that can be decided about an executor without its weights. What a config shows to be wrong is refused here."""

import logging
import os
from dataclasses import dataclass, replace
from typing import Self

import torch

from spec_exec import host
from spec_exec.arithmetic import ceil_div
from spec_exec.checkpoints.files import ModelFiles
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.checkpoints.tokenizer import Tokenizer, load_tokenizer
from spec_exec.config.drafters import NeuralDecodingConfig
from spec_exec.config.llm_args import LlmArgs
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.distributed.group import ALONE, Group
from spec_exec.distributed.job import planned_group
from spec_exec.errors import CheckpointError, ConfigError, InsufficientMemoryError
from spec_exec.executor.runner.kv_capacity import CacheCosts, KvCapacity, plan_capacity
from spec_exec.executor.startup import devices
from spec_exec.executor.startup.drafting import settle_drafter_options
from spec_exec.executor.startup.weight_formats import ROUNDED_FORMATS, check_stated_format
from spec_exec.kernels import Kernels, create_kernels, plan_gpu_kernels
from spec_exec.models import plan_target
from spec_exec.models.target import TargetPlan
from spec_exec.modes import Mode, ModeNeeds, ModeSetup
from spec_exec.modes.registry import ModeChoice
from spec_exec.samplers import SpecSampler

logger = logging.getLogger(__name__)

_WORKING_BYTES = 256 << 20  # for activations, and for the tensor that is being loaded
_RECURRENT_PREDICTION_LEN = 8  # the default where each slot has to keep room for that many rows
_PLAIN_DECODING = ModeNeeds(max_draft_len=0, max_total_draft_tokens=0)


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig:
    """The target, kernels and mode that the options and the config files lead to. `spec-exec inspect` shows it.

    All sizes in bytes are for one rank.
    """

    args: LlmArgs  # with `dtype`, `num_threads`, `max_num_tokens` and the mode's `max_draft_len` filled in
    checkpoint: Checkpoint  # the target's
    target: TargetPlan
    tokenizer: "Tokenizer | None"
    kernels: Kernels
    group: Group
    choice: ModeChoice | None = None  # its config is that of `args`
    mode: Mode | None = None
    needs: ModeNeeds = _PLAIN_DECODING
    use_rejection_sampling: bool = False

    @classmethod
    def resolve(
        cls,
        args: LlmArgs,
        checkpoint: Checkpoint,
        choice: ModeChoice | None,
        group: Group | None = None,
        *,
        assumes_gpu: bool = False,
    ) -> Self:
        """Resolves dtype, kernels and mode from config files, without reading weights.

        A rank passes its `group`. The driver process has none, and gets one that only knows the number of ranks.
        With `assumes_gpu`, the result is a plan for a GPU that need not be there, and cannot be run.
        """
        if args.quantization is not None and args.quantization not in ROUNDED_FORMATS:
            check_stated_format("quantization", args.quantization, checkpoint)
            args = args.model_copy(update={"quantization": None})
        target = plan_target(checkpoint, args)
        tokenizer = _choose_tokenizer(args, checkpoint)
        if target.notice:
            logger.warning(target.notice)

        dtype = target.spec.dtype if args.dtype == "auto" else getattr(torch, args.dtype)
        num_threads = args.num_threads or host.usable_cores()
        kernels = _choose_kernels(args, target, dtype, num_threads, assumes_gpu=assumes_gpu)

        filled_in = {
            "dtype": str(dtype).removeprefix("torch."),
            "num_threads": num_threads,
            "max_num_tokens": args.token_budget,
        }
        if not target.supports_graphs:
            filled_in["cuda_graph_config"] = None
        if target.state_layers(ALONE) and "max_prediction_len" not in args.model_fields_set:
            filled_in["max_prediction_len"] = _RECURRENT_PREDICTION_LEN
        plain = cls(
            args=args.model_copy(update=filled_in),
            checkpoint=checkpoint,
            target=target,
            tokenizer=tokenizer,
            kernels=kernels,
            group=group or planned_group(args.tensor_parallel_size),
        )
        return plain if choice is None else plain._with_mode(choice)

    def without_mode(self) -> Self:
        """Returns this config for plain decoding."""
        return replace(
            self,
            args=self.args.model_copy(update={"speculative_config": None}),
            choice=None,
            mode=None,
            needs=_PLAIN_DECODING,
            use_rejection_sampling=False,
        )

    def _with_mode(self, choice: ModeChoice) -> Self:
        """Returns this config with a speculative mode, which has checked itself against the target."""
        checkpoint = self.checkpoint
        if not may_speculate(checkpoint.name, choice, self.target.why_no_rollback):
            return self.without_mode()
        config = choice.config
        if isinstance(config, NeuralDecodingConfig):
            config = settle_drafter_options(config, choice, self.target, self.args, self.kernels)
        setup = ModeSetup(
            checkpoint=checkpoint,
            spec=self.spec,
            tokenizer=self.tokenizer,
            kernels=self.kernels,
            max_batch_size=self.args.max_batch_size,
            page_size=self.args.kv_cache_config.tokens_per_block,
            route=choice.route,
            group=self.group,
        )
        mode = choice.mode_class(config, setup)
        if mode.needs.tree and not self.target.supports_trees:
            raise ConfigError(
                f"speculative_config: {checkpoint.name} runs on {self.target.runs_on}, which cannot verify a tree. "
                "Remove use_dynamic_tree, to draft a chain."
            )
        if mode.needs.tree and self.args.batch_invariant and not self.kernels.are_trees_invariant:
            raise ConfigError(
                "batch_invariant: does not hold for a tree on a GPU. Remove use_dynamic_tree, to draft a chain."
            )
        _warn_of_limits(self.args, config, mode.needs)
        needs = replace(mode.needs, leaves=mode.needs.leaves and self._may_verify_leaves(config, mode.needs))
        config = config.model_copy(update={"max_draft_len": mode.needs.max_draft_len})
        return replace(
            self,
            args=self.args.model_copy(update={"speculative_config": config}),
            choice=replace(choice, config=config),
            mode=mode,
            needs=needs,
            use_rejection_sampling=config.use_rejection_sampling and not mode.needs.tree,
        )

    def _may_verify_leaves(self, config: DecodingBaseConfig, needs: ModeNeeds) -> bool:
        """Returns whether the planner may add leaves to a chain, which it does on the host, between two steps."""
        counts_rejections = config.acceptance_rate_window_size > 0  # the cut-off would hold leaves against the drafter
        fits_windows = all(window > needs.max_draft_len for window in self.spec.windows if window)
        is_exact_and_planned = config.plans_every_draft and needs.relaxed is None
        can_verify_trees = self.target.supports_trees and fits_windows
        if self.args.batch_invariant and not self.kernels.are_trees_invariant:
            return False
        return is_exact_and_planned and can_verify_trees and self.host_waits and not counts_rejections

    @property
    def host_waits(self) -> bool:
        """Whether the host follows each step as it runs, which neither a graph nor the overlap scheduler allows."""
        return bool(self.args.disable_overlap_scheduler) and self.args.cuda_graph_config is None

    @property
    def spec(self) -> TargetSpec:
        return self.target.spec

    @property
    def is_adaptive(self) -> bool:
        """Whether the planner chooses the draft lengths."""
        config = self.args.speculative_config
        return isinstance(config, DecodingBaseConfig) and config.adaptive

    @property
    def target_bytes(self) -> int:
        """The size of the target's weights, once they are loaded."""
        return self.target.weight_bytes(self.kernels, self.group)

    @property
    def streamed_bytes(self) -> int:
        """The size of the target's weights that are read for one token."""
        return self.target.streamed_bytes(self.kernels)

    @property
    def page_bytes(self) -> int:
        """The size of one page: the target's KV, the drafter's, and the drafter's own state."""
        page_size = self.args.kv_cache_config.tokens_per_block
        kv_bytes = self.target.page_bytes(self.kernels, self.group, page_size)
        kv_bytes += sum(self.kernels.kv_bytes_per_page(shape, page_size) for shape in self.needs.kv_layers)
        return kv_bytes + self.needs.page_state * torch.float32.itemsize

    @property
    def max_unsettled(self) -> int:
        """The most positions by which a pass may go beyond the state of a recurrent target."""
        num_verified = max(self.needs.max_drafts, self.args.max_prediction_len)
        return num_verified + (self.needs.draft_width if self.needs.shares_target_kv else 0)

    @property
    def cache_costs(self) -> CacheCosts:
        page_size = self.args.kv_cache_config.tokens_per_block
        needs = self.needs
        # Beyond its window, a request has the rows of a step in flight, those of the next, and the drafter's.
        in_flight = 2 * (1 + needs.max_total_draft_tokens) + self.args.max_prediction_len + needs.draft_width
        span = self.target.window + in_flight
        state_layers = self.target.state_layers(self.group)
        target_slot = sum(shape.slot_bytes(self.max_unsettled) for shape in state_layers)
        return CacheCosts(
            page=max(1, self.page_bytes),
            window_page=self.target.window_page_bytes(self.kernels, self.group, page_size),
            window_pages_per_request=ceil_div(span, page_size) + 1,
            slot=target_slot + sum(shape.slot_bytes(needs.draft_width) for shape in needs.state_layers),
            snapshot=sum(shape.snapshot_bytes for shape in state_layers),
        )

    def available_bytes(self) -> int:
        """Returns the memory that is free right now, and that the target can use."""
        return self.target.reachable_bytes(devices.available_memory(self.args.device, self.group.local_size))

    def capacity(self, device_bytes: int | None = None) -> KvCapacity:
        """Returns the KV cache that will fit beside the weights, in `device_bytes` or else in what is free now."""
        weight_bytes = self.target_bytes + self.needs.weight_bytes
        available = device_bytes or min(self.group.exchange(self.available_bytes()))
        spare = available - weight_bytes - _WORKING_BYTES
        if spare < self.page_bytes:
            where = " on each rank" if self.group.size > 1 else ""
            memory = "GPU memory" if self.args.device == "cuda" else "memory"
            raise InsufficientMemoryError(
                f"The weights need {host.format_bytes(weight_bytes)}{where}, and only {host.format_bytes(available)} "
                f"of {memory} is available, which leaves no room for a KV cache. "
                "Free some memory, or use a smaller or a quantised model."
            )
        return self.capacity_within(spare)

    def capacity_within(self, spare_bytes: int) -> KvCapacity:
        """Returns the KV cache that the options ask for, cut to `spare_bytes`."""
        return plan_capacity(
            self.args,
            max_positions=self.spec.max_positions,
            spare_bytes=spare_bytes,
            costs=self.cache_costs,
            overhang=self.needs.overhang,
        )

    def create_sampler(self, max_seq_len: int, kernels: Kernels) -> SpecSampler:
        """Returns a sampler whose tables are on the device of `kernels`."""
        return SpecSampler(
            self.sampler_args(max_seq_len),
            kernels,
            self.spec.vocab_size,
            use_rejection_sampling=self.use_rejection_sampling,
            relaxed=self.needs.relaxed,
            with_confidences=self.is_adaptive,
        )

    def sampler_args(self, max_seq_len: int) -> SpecSampler.Args:
        """Returns the sampler's sizes.

        They follow what the mode really drafts, not its config: `eagle_choices` runs as a chain, for example, and so is
        as deep as it has nodes.
        """
        return SpecSampler.Args(
            max_num_sequences=self.args.max_batch_size,
            max_seq_len=max_seq_len,
            max_draft_len=self.needs.max_draft_len,
            max_total_draft_tokens=self.needs.max_total_draft_tokens,
        )


def may_speculate(model: str, choice: ModeChoice, why_no_rollback: str | None) -> bool:
    """Returns whether a target can be given drafts, which it cannot if there is a reason why it cannot forget them.

    Such a target runs plainly if the choice of mode was left open, and is refused if a mode was asked for.
    """
    if not why_no_rollback:
        return True
    problem = f"{model} cannot forget rejected drafts, since {why_no_rollback}"
    if not choice.is_automatic:
        raise ConfigError(f"speculative_config: {problem}. Remove it.")
    logger.warning("%s. It runs without speculation.", problem)
    return False


def _choose_kernels(
    args: LlmArgs, target: TargetPlan, dtype: torch.dtype, num_threads: int, *, assumes_gpu: bool
) -> Kernels:
    """Returns the back end. It refuses a `batch_invariant` that cannot be kept, and warns of an FP8 cache."""
    wants_fp8 = args.kv_cache_config.dtype == "fp8"
    wishes = {"prefers_fp8_cache": wants_fp8 and target.supports_fp8_cache, "batch_invariant": args.batch_invariant}
    if assumes_gpu and args.device == "cuda":
        kernels = plan_gpu_kernels(args.backend_kernels, dtype, **wishes)
    else:
        kernels = create_kernels(args.backend_kernels, dtype, num_threads, devices.torch_device(args.device), **wishes)
    runs_on = f"the {kernels.name} kernels" if target.is_native else target.runs_on
    if wants_fp8 and not kernels.has_fp8_cache:
        cause = runs_on if target.supports_fp8_cache else target.runs_on
        logger.warning("kv_cache_config.dtype is fp8, but on %s the KV cache is kept at the model's precision.", cause)
    if args.batch_invariant and not (target.is_native and kernels.is_row_invariant):
        raise ConfigError(
            f"batch_invariant: cannot be kept on {runs_on}, where rounding varies with the batch. It needs a native "
            "model on the C++ or Triton kernels. Remove it."
        )
    return kernels


def _choose_tokenizer(args: LlmArgs, checkpoint: Checkpoint) -> "Tokenizer | None":
    """Returns the tokenizer that the options name or hold, or else the checkpoint's own."""
    if args.skip_tokenizer_init:
        return None
    use_fast = args.tokenizer_mode == "auto"
    if args.tokenizer is None:
        if args.tokenizer_revision is not None:
            checkpoint = open_checkpoint(args.model, args.tokenizer_revision, args.lora)
        if not checkpoint.has_tokenizer():
            raise CheckpointError(
                f"{checkpoint.name} has no tokenizer. Name one with `tokenizer`, "
                "or set skip_tokenizer_init and send token ids."
            )
        return checkpoint.load_tokenizer(use_fast=use_fast)
    if isinstance(args.tokenizer, str | os.PathLike):
        return load_tokenizer(ModelFiles(os.fspath(args.tokenizer), args.tokenizer_revision), use_fast=use_fast)
    if not all(hasattr(args.tokenizer, name) for name in ("encode", "decode", "eos_token_id")):
        raise ConfigError(f"tokenizer: should be a folder, a hub id or a tokenizer, but is {args.tokenizer!r:.80}")
    given: Tokenizer = args.tokenizer
    return given


def _warn_of_limits(args: LlmArgs, config: DecodingBaseConfig, needs: ModeNeeds) -> None:
    if needs.max_drafts >= args.token_budget:
        logger.warning(
            "max_num_tokens (%d) leaves room for only %d of %d drafts. Raise it, or draft less.",
            args.token_budget,
            args.token_budget - 1,
            needs.max_drafts,
        )
    if args.batch_invariant and (config.use_rejection_sampling or needs.relaxed is not None):
        logger.warning("Under rejection sampling or relaxed acceptance, drafts change tokens despite batch_invariant.")
    if config.use_rejection_sampling and needs.tree:
        logger.warning("use_rejection_sampling does not apply to a tree, whose drafts are matched exactly.")
