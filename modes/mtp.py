"""MTP (DeepSeek-AI, 2024): the multi-token prediction modules that were trained with the target draft for it.

A module is one more decoder layer. It reads a hidden state and the token that was drawn from it, and yields the next
state, from which a draft is drawn:

    target's last state --> module --> state --> module --> state --> ...
                              ^          |         ^          |
                            anchor    draft 1 -----+       draft 2

*Eagle-style* drafting runs one module repeatedly, over one cache, and can draft a tree. *Vanilla* drafting gives each
depth a stage with a cache of its own, as in training. It is used if it is asked for, or if there are several modules.
"""

import logging
from typing import Any

from spec_exec.checkpoints.drafters.mtp import MtpNames, read_mtp_spec
from spec_exec.checkpoints.drafters.routing import DrafterKind
from spec_exec.checkpoints.layer_spec import MatrixSpec
from spec_exec.config.drafters import MTPDecodingConfig
from spec_exec.errors import ConfigError
from spec_exec.models.sizes import embedding_matrix
from spec_exec.models.target import Target
from spec_exec.modes.common.deepseek_v4 import DeepseekV4MtpDrafter
from spec_exec.modes.common.dynamic_tree import DraftShape
from spec_exec.modes.common.mtp_drafters import MtpEagleDrafter, MtpModule, VanillaMtpDrafter
from spec_exec.modes.common.neural import NeuralMode
from spec_exec.modes.interface import Drafter, ModeNeeds, ModeSetup
from spec_exec.samplers import RelaxedAcceptance, SpecSampler

logger = logging.getLogger(__name__)

_THINKING_MARKER_KEYS = ("begin_thinking_phase_token", "end_thinking_phase_token")
_RELAXED_KEYS = ("relaxed_topk", "relaxed_delta", *_THINKING_MARKER_KEYS)


class MTPMode(NeuralMode):
    """The MTP plug-in. It chooses between the ways of drafting, sizes their memory and loads the modules."""

    config_class = MTPDecodingConfig
    checkpoint_kind = DrafterKind.MTP

    def __init__(self, config: MTPDecodingConfig, setup: ModeSetup) -> None:
        super().__init__(config, setup)
        mtp = read_mtp_spec(self.route, setup.spec)
        decoder = mtp.decoder
        self._decoder = decoder
        self._num_modules = len(mtp.modules)
        self._shape = DraftShape.read(config, self._num_modules, decoder.windows)
        self._used_modules = mtp.modules[: self._shape.depth]
        self._is_vanilla = config.use_mtp_vanilla or self._num_modules > 1
        if self._is_vanilla:
            self._check_vanilla(config)

        self._plan = self.plan_drafter(decoder)
        num_stages = self._shape.depth if self._is_vanilla else 1
        self.needs = ModeNeeds(
            max_draft_len=self._shape.depth,
            max_total_draft_tokens=self._shape.nodes,
            tree=self._shape.is_tree,
            relaxed=_relaxed_acceptance(config, decoder.vocab_size),
            taps=(setup.spec.num_layers,),
            kv_layers=self._plan.kv_layers * num_stages,
            draft_width=self._shape.cached_rows,
            lookahead=1,
            page_state=(num_stages - 1) * decoder.hidden_size,  # an output of each stage that another one reads
            weight_bytes=sum(self._module_bytes(names) for names in self._used_modules),
        )

    def check_tensors(self) -> None:
        load = self._plan.open_shapes()
        module_class = DeepseekV4MtpDrafter if self._decoder.has_hyper_connections else MtpModule
        for names in self._used_modules:
            module_class.check_tensors(load, self._decoder, names)
            load.weights.skip(f"{names.embedding}.", f"{names.head}.")
            load.weights.check_all_read(f"{names.layer}.")

    def load_drafter(self, target: Target, sampler: SpecSampler) -> Drafter[Any]:
        load = self._plan.open_weights()
        if self._decoder.has_hyper_connections:
            return DeepseekV4MtpDrafter(load, self._decoder, self._used_modules[0], target=target, sampler=sampler)

        modules = [MtpModule(load, self._decoder, names, target) for names in self._used_modules]
        if self._is_vanilla:
            # If there are more stages than modules, the modules come round again.
            stages = [modules[stage % len(modules)] for stage in range(self._shape.depth)]
            return VanillaMtpDrafter(stages, target, sampler)
        return self._shape.drafter(MtpEagleDrafter(modules[0], target, sampler))

    def describe(self) -> dict[str, Any]:
        return {"convention": "vanilla" if self._is_vanilla else "Eagle-style", "gamma": self._num_modules}

    def _check_vanilla(self, config: MTPDecodingConfig) -> None:
        """Refuses what only Eagle-style drafting can do."""
        if self._shape.is_tree:
            raise ConfigError(
                f"speculative_config.use_dynamic_tree needs one MTP layer that is run repeatedly, but there are "
                f"{self._num_modules} and use_mtp_vanilla is {config.use_mtp_vanilla}. Draft a chain."
            )
        if self._decoder.caches_entries:
            rule = "A model with sparse attention drafts with one MTP layer that is run repeatedly"
            if self._num_modules > 1:
                raise ConfigError(f"{rule}, but this one has {self._num_modules}. Name a drafter, or use lookup.")
            raise ConfigError(f"{rule}. Remove speculative_config.use_mtp_vanilla.")

    def _module_bytes(self, names: MtpNames) -> int:
        decoder = self._decoder
        hidden_size = decoder.hidden_size
        matrices = [
            embedding_matrix(decoder, names.embedding),
            MatrixSpec(names.projection, 2 * hidden_size * hidden_size),
            *decoder.layers[0].matrices(names.layer, hidden_size),
            MatrixSpec(names.head, decoder.vocab_size * hidden_size),
        ]
        return self._plan.weight_bytes(matrices)


def _relaxed_acceptance(config: MTPDecodingConfig, vocab_size: int) -> RelaxedAcceptance | None:
    """Returns the lossy rule by which drafts are accepted while the model thinks, or None if it is not asked for."""
    if not config.use_relaxed_acceptance_for_thinking:
        unused = [key for key in _RELAXED_KEYS if key in config.model_fields_set]
        if unused:
            logger.warning("Without use_relaxed_acceptance_for_thinking, these have no effect: %s.", ", ".join(unused))
        return None

    for key in _THINKING_MARKER_KEYS:
        token = getattr(config, key)
        if token >= vocab_size:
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
