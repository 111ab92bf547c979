"""MTP: the target's own multi-token prediction layers draft."""

import logging
from typing import Any

from spec_exec.checkpoints.drafters.mtp import read_mtp_spec
from spec_exec.checkpoints.drafters.routing import DrafterKind
from spec_exec.config.drafters import MTPDecodingConfig
from spec_exec.errors import ConfigError
from spec_exec.kernels import KvShape
from spec_exec.models.target import Target
from spec_exec.modes.common.deepseek_v4 import StreamMtpDrafter
from spec_exec.modes.common.dynamic_tree import DraftShape
from spec_exec.modes.common.mtp_drafters import MtpEagleDrafter, MtpModule, VanillaMtpDrafter
from spec_exec.modes.common.neural import NeuralMode
from spec_exec.modes.interface import Drafter, ModeNeeds, ModeSetup
from spec_exec.samplers import RelaxedAcceptance, SpecSampler

logger = logging.getLogger(__name__)

_RELAXED_KEYS = ("relaxed_topk", "relaxed_delta", "begin_thinking_phase_token", "end_thinking_phase_token")


class MTPMode(NeuralMode):
    config_class = MTPDecodingConfig
    checkpoint_kind = DrafterKind.MTP

    def __init__(self, config: MTPDecodingConfig, setup: ModeSetup) -> None:
        super().__init__(config, setup)
        self._mtp = read_mtp_spec(self.route, setup.spec)
        spec = self._mtp.decoder
        self._num_modules = len(self._mtp.modules)
        self._shape = shape = DraftShape.read(config, self._num_modules, spec.windows)
        self._is_vanilla = config.use_mtp_vanilla or self._num_modules > 1
        if self._is_vanilla and shape.is_tree:
            raise ConfigError(
                f"speculative_config.use_dynamic_tree needs one MTP layer that is run repeatedly, but there are "
                f"{self._num_modules} and use_mtp_vanilla is {config.use_mtp_vanilla}. Draft a chain."
            )
        if self._is_vanilla and spec.has_hyper_connections:
            raise ConfigError(
                f"DeepSeek-V4 drafts with one MTP layer that is run repeatedly, but there are {self._num_modules} and "
                f"speculative_config.use_mtp_vanilla is {config.use_mtp_vanilla}. Remove that, or draft with SA."
            )
        num_stages = shape.depth if self._is_vanilla else 1
        self._num_loaded = min(shape.depth, self._num_modules)
        self._plan = self.plan_drafter(spec)
        per_module = spec.layer_parameters + spec.hidden_size * (2 * spec.hidden_size + spec.vocab_size)
        if spec.has_hyper_connections:  # such a layer keeps its cache in the page state
            kv_layers: tuple[KvShape, ...] = ()
            page_state = setup.page_size * spec.layers[0].attention.head_dim
        else:
            kv_layers = self._plan.kv_layers * num_stages
            page_state = (num_stages - 1) * spec.hidden_size
        self.needs = ModeNeeds(
            max_draft_len=shape.depth,
            max_total_draft_tokens=shape.nodes,
            tree=shape.is_tree,
            relaxed=_relaxed(config, spec.vocab_size),
            taps=(setup.spec.num_layers,),
            kv_layers=kv_layers,
            draft_width=shape.cached_rows,
            lookahead=1,
            page_state=page_state,
            weight_bytes=self._num_loaded * self._plan.weight_bytes(matrices=per_module, table_rows=spec.vocab_size),
        )

    def load_drafter(self, target: Target, sampler: SpecSampler) -> Drafter[Any]:
        load = self._plan.open_weights()
        spec = self._mtp.decoder
        if spec.has_hyper_connections:
            return StreamMtpDrafter(load, spec, self._mtp.modules[0], target, sampler)
        modules = [MtpModule(load, spec, names, target) for names in self._mtp.modules[: self._num_loaded]]
        if self._is_vanilla:  # past the last module, they come round again
            return VanillaMtpDrafter(
                [modules[stage % len(modules)] for stage in range(self._shape.depth)], target, sampler
            )
        return self._shape.drafter(MtpEagleDrafter(modules[0], target, sampler))

    def describe(self) -> dict[str, Any]:
        return {"convention": "vanilla" if self._is_vanilla else "Eagle-style", "gamma": self._num_modules}


def _relaxed(config: MTPDecodingConfig, vocab_size: int) -> RelaxedAcceptance | None:
    if not config.use_relaxed_acceptance_for_thinking:
        if unused := [key for key in _RELAXED_KEYS if key in config.model_fields_set]:
            logger.warning("Without use_relaxed_acceptance_for_thinking, these have no effect: %s.", ", ".join(unused))
        return None
    for key in _RELAXED_KEYS[2:]:
        if (token := getattr(config, key)) >= vocab_size:
            raise ConfigError(
                f"speculative_config.{key} is {token}, but vocab_size is {vocab_size}. Give this model's marker."
            )
    if config.relaxed_topk == 1 or config.relaxed_delta == 0:
        logger.warning("Relaxed acceptance has no effect until relaxed_topk is above 1 and relaxed_delta above 0.")
    else:
        logger.warning(
            "Relaxed acceptance is lossy: between the thinking markers, greedy output depends on the drafts."
        )
    return RelaxedAcceptance(
        top_k=config.relaxed_topk,
        delta=config.relaxed_delta,
        begin_token=config.begin_thinking_phase_token,
        end_token=config.end_thinking_phase_token,
    )
