"""Draft_Target: a smaller language model with the same tokenizer drafts."""

import logging

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import read_decoder_spec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.tokenizer import check_same_tokens, has_tokenizer, load_tokenizer
from spec_exec.config.speculative import DraftModelConfig, DraftTargetDecodingConfig
from spec_exec.errors import ConfigError
from spec_exec.kernels import Kernels
from spec_exec.models.batch import Batch
from spec_exec.models.causal_lm import CausalLM, kv_layers, weight_bytes
from spec_exec.models.target import Target
from spec_exec.modes.autoregressive import AutoregressiveDrafter
from spec_exec.modes.interface import DraftBatch, Mode, ModeNeeds, ModeSetup, chain_length
from spec_exec.samplers import SpecSampler

logger = logging.getLogger(__name__)

DEFAULT_DRAFT_LEN = 5


class DraftTargetMode(Mode):
    config_class = DraftTargetDecodingConfig

    def __init__(self, config: DraftTargetDecodingConfig, setup: ModeSetup) -> None:
        draft_len = chain_length(config, DEFAULT_DRAFT_LEN)
        self._kernels = setup.kernels
        self._int8 = wants_int8(config, setup.kernels)
        self._checkpoint = Checkpoint(config.speculative_model)
        self._spec = read_decoder_spec(self._checkpoint)
        check_tokenizer(self._checkpoint, setup)
        self.needs = ModeNeeds(
            max_draft_len=draft_len,
            max_total_draft_tokens=draft_len,
            kv_layers=kv_layers(self._spec),
            draft_width=draft_len,  # the anchor, and every draft but the last
            weight_bytes=weight_bytes(self._spec, setup.kernels, int8=self._int8),
        )

    def load_drafter(self, target: Target, sampler: SpecSampler) -> "LanguageModelDrafter":
        return LanguageModelDrafter(CausalLM(self._checkpoint, self._spec, self._kernels, int8=self._int8), sampler)


class LanguageModelDrafter(AutoregressiveDrafter):
    def __init__(self, model: CausalLM, sampler: SpecSampler) -> None:
        super().__init__(sampler)
        self.model = model

    def ingest(self, batch: DraftBatch) -> Tensor:
        return self._forward(batch, batch.rows)[batch.last_rows]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)

    def advance(self, batch: DraftBatch, rows: Batch, hidden: Tensor) -> Tensor:
        return self._forward(batch, rows)

    def _forward(self, batch: DraftBatch, rows: Batch) -> Tensor:
        tokens = rows.tokens.clamp(max=self.model.vocab_size - 1)  # the target's vocabulary may be padded further
        return self.model.forward(Batch(tokens, rows.layout), batch.caches).hidden


def wants_int8(config: DraftModelConfig, kernels: Kernels) -> bool:
    """Drafts are verified, so quantising a drafter costs no exactness."""
    if config.draft_quantization == "auto":
        return kernels.supports_int8 and kernels.dtype is not torch.float32
    if config.draft_quantization == "int8" and not kernels.supports_int8:
        raise ConfigError(f"speculative_config.draft_quantization: the {kernels.name} kernels have no int8; use auto")
    return config.draft_quantization == "int8"


def check_tokenizer(drafter: Checkpoint, setup: ModeSetup) -> None:
    target = setup.tokenizer
    if target is None and has_tokenizer(setup.checkpoint):
        target = load_tokenizer(setup.checkpoint.name, setup.checkpoint.revision)
    if target is None or not has_tokenizer(drafter):
        logger.warning("Without both tokenizers, %s cannot be checked against the target's tokens.", drafter.name)
    else:
        check_same_tokens(target, load_tokenizer(drafter.name), drafter.name)
