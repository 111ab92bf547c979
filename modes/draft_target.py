"""Draft_Target (Leviathan et al., 2023): a smaller language model with the same tokenizer drafts one token per pass.

It reads the committed tokens that it has not yet seen, and then each of its own drafts but the last:

    pass      ingest                  advance   advance
    input     ...  unseen   anchor    draft 1   draft 2
    output                  draft 1   draft 2   draft 3

It needs only tokens, and none of the target's states. The KV of accepted drafts stays valid, so the next step does not
read those again. The loop around these passes is in common/autoregressive.py.
"""

import logging

from torch import Tensor

from spec_exec.checkpoints.drafters.routing import DrafterKind
from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.tokenizer import check_same_tokens
from spec_exec.config.drafters import DraftTargetDecodingConfig, NeuralDecodingConfig
from spec_exec.errors import CheckpointError
from spec_exec.models.batch import Batch
from spec_exec.models.causal_lm import CausalLM, weight_bytes
from spec_exec.modes import DraftBatch, ModeNeeds, ModeSetup, SpecSampler, Target, chain_length
from spec_exec.modes.common.autoregressive import AutoregressiveDrafter
from spec_exec.modes.common.neural import NeuralMode

logger = logging.getLogger(__name__)

DEFAULT_DRAFT_LEN = 5
DEFAULT_PLANNED_LEN = 11  # the default when the planner drops the drafts that do not pay


class LanguageModelMode(NeuralMode):
    """The base for modes whose drafter is a whole language model."""

    def __init__(self, config: NeuralDecodingConfig, setup: ModeSetup) -> None:
        super().__init__(config, setup)
        self.spec = read_decoder_spec(self.route.checkpoint)
        self._check_tokens()
        self.plan = self.plan_drafter(self.spec)

    def chain_needs(self, draft_len: int, max_total_draft_tokens: int) -> ModeNeeds:
        """Returns what the model needs to draft a chain of `draft_len`."""
        return ModeNeeds(
            max_draft_len=draft_len,
            max_total_draft_tokens=max_total_draft_tokens,
            kv_layers=self.plan.kv_layers,
            draft_width=draft_len,  # the anchor, and a row for every draft but the last
            weight_bytes=weight_bytes(self.spec, self.setup.kernels, self.plan.group, self.weight_format),
        )

    def load_model(self) -> CausalLM:
        return CausalLM(
            self.route.checkpoint, self.spec, self.setup.kernels, self.plan.group, weight_format=self.weight_format
        )

    def _check_tokens(self) -> None:
        """Refuses a drafter whose token ids are not the target's. Without both tokenizers, it compares only sizes."""
        drafter = self.route.checkpoint
        target = self.setup.checkpoint
        tokenizer = self.setup.tokenizer
        if tokenizer is None and target.has_tokenizer():
            tokenizer = target.load_tokenizer()

        if tokenizer is not None and drafter.has_tokenizer():
            check_same_tokens(tokenizer, drafter.load_tokenizer(), drafter.name)
        elif self.spec.vocab_size != self.setup.spec.vocab_size:
            raise CheckpointError(
                f"The vocab_size of {drafter.name} is {self.spec.vocab_size}, but the target's is "
                f"{self.setup.spec.vocab_size}. If they differ only in padding, add the tokenizers that show it."
            )
        else:
            logger.warning("Without both tokenizers, %s cannot be checked against the target's tokens.", drafter.name)


class DraftTargetMode(LanguageModelMode):
    """The Draft_Target plug-in. Its base class checks the drafter's vocabulary, sizes its memory and loads it."""

    config_class = DraftTargetDecodingConfig
    checkpoint_kind = DrafterKind.LANGUAGE_MODEL

    def __init__(self, config: DraftTargetDecodingConfig, setup: ModeSetup) -> None:
        super().__init__(config, setup)
        default_len = DEFAULT_PLANNED_LEN if config.plans_every_draft else DEFAULT_DRAFT_LEN
        draft_len = chain_length(config, default_len)
        self.needs = self.chain_needs(draft_len, max_total_draft_tokens=draft_len)

    def load_drafter(self, target: Target, sampler: SpecSampler) -> "LanguageModelDrafter":
        return LanguageModelDrafter(self.load_model(), sampler)


class LanguageModelDrafter(AutoregressiveDrafter):
    """Draft_Target's drafter. All that it carries from one pass to the next is in its KV cache."""

    def __init__(self, model: CausalLM, sampler: SpecSampler) -> None:
        super().__init__(sampler)
        self.model = model

    def ingest(self, batch: DraftBatch) -> Tensor:
        hidden = read_rows(self.model, batch, batch.rows)
        return hidden[batch.last_rows]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)

    def advance(self, batch: DraftBatch, rows: Batch, hidden: Tensor) -> Tensor:
        return read_rows(self.model, batch, rows)


def read_rows(model: CausalLM, batch: DraftBatch, rows: Batch) -> Tensor:
    """Runs the model over `rows`, which it caches, and returns their `[rows, hidden]` states."""
    tokens = rows.tokens.clamp(max=model.vocab_size - 1)  # the target's vocabulary may be padded further
    return model.forward(Batch(tokens, rows.layout), batch.caches).hidden
