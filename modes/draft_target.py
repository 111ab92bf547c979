"""Draft_Target (Leviathan et al., 2023): a smaller language model with the same tokenizer drafts one token per pass.

It reads the committed tokens that it has not yet seen, and then each of its own drafts but the last:

    pass      ingest                  advance   advance
    input     ...  unseen   anchor    draft 1   draft 2
    output                  draft 1   draft 2   draft 3

It needs only tokens, and none of the target's states. The KV of accepted drafts stays valid, so the next step does not
read those again. Its second choice at each depth is offered as a leaf.

A rounded copy of the target (`self`) attends to the target's own KV, so it never reads a prompt, and nothing is unseen.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters.routing import DrafterKind
from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.tokenizer import check_same_tokens
from spec_exec.config.draft_words import DraftWord, draft_word
from spec_exec.config.drafters import DraftTargetDecodingConfig, NeuralDecodingConfig
from spec_exec.errors import CheckpointError
from spec_exec.kernels import AttentionLayout, Cache
from spec_exec.kernels.interface import Layers
from spec_exec.models.batch import Batch
from spec_exec.models.causal_lm import CausalLM
from spec_exec.models.tensor_check import check_tensors
from spec_exec.modes import (
    DraftBatch,
    DraftDraw,
    Drafter,
    Drafts,
    Leaves,
    ModeNeeds,
    ModeSetup,
    SpecSampler,
    Target,
    chain_length,
)
from spec_exec.modes.common.autoregressive import ChainLayouts
from spec_exec.modes.common.neural import NeuralMode
from spec_exec.samplers.draft_drawer import DraftDrawer, DrawSettings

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
            state_layers=self.plan.state_layers,
            draft_width=draft_len,  # the anchor, and a row for every draft but the last
            weight_bytes=self.plan.language_model_bytes(),
        )

    def check_tensors(self) -> None:
        if not self.plan.is_in_target_checkpoint:
            check_tensors(self.plan.checkpoint, self.spec)

    def load_model(self, target: Target | None = None) -> CausalLM:
        """Loads the drafter. Given the `target`, one that is loaded from the same checkpoint shares its tables."""
        return self.plan.load_language_model(target)

    def _check_tokens(self) -> None:
        """Refuses a drafter whose token ids are not the target's. Without both tokenizers, it compares only sizes."""
        drafter = self.route.checkpoint
        target = self.setup.checkpoint
        if drafter is target:
            return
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
        self.needs = replace(self.chain_needs(draft_len, max_total_draft_tokens=draft_len), leaves=True)
        if draft_word(config.speculative_model) is DraftWord.SELF:
            self.needs = replace(self.needs, kv_layers=(), state_layers=(), shares_target_kv=True)

    def load_drafter(self, target: Target, sampler: SpecSampler) -> "LanguageModelDrafter":
        return LanguageModelDrafter(self.load_model(target), sampler)


class LanguageModelDrafter(Drafter[Tensor]):
    """Draft_Target's drafter. All that it carries from one pass to the next is in its caches.

    A small model's pass is so short that Python's time shows. So all that lies between one draft and the next, from
    the embedding to the draw, is one fused pass.
    """

    stops_early = True

    def __init__(self, model: CausalLM, sampler: SpecSampler) -> None:
        self.model = model
        self.sampler = sampler
        self._draw: Layers = partial(_draw, model, sampler.drawer)
        self._read_and_draw: Layers = partial(_read_and_draw, model, sampler.drawer)
        if model.group.size == 1:  # a sharded embedding or head cannot be in a fused pass
            self._draw = model.kernels.fuse(self._draw)
            self._read_and_draw = model.kernels.fuse(self._read_and_draw)

    def ingest(self, batch: DraftBatch) -> Tensor:
        hidden = read_rows(self.model, batch, batch.rows)
        return hidden[batch.last_rows]

    def propose(self, batch: DraftBatch, ingested: Tensor) -> Drafts:
        draws = [draw for _, draw in self._passes(batch, ingested, self._first_settings(batch))]
        return _chain(batch, draws)

    def propose_with_leaves(self, batch: DraftBatch, ingested: Tensor) -> tuple[Drafts, Leaves]:
        settings = self._first_settings(batch)
        logits, draws = zip(*self._passes(batch, ingested, settings), strict=True)
        drafts = _chain(batch, draws)
        tokens, confidences = self.sampler.drawer.second_choices(torch.stack(logits, dim=1), drafts.tokens, settings)
        return drafts, Leaves(tokens, confidences)

    def _first_settings(self, batch: DraftBatch) -> DrawSettings:
        return self.sampler.draw_settings(batch.sequences.slots, batch.anchors + 1)

    def _passes(self, batch: DraftBatch, hidden: Tensor, settings: DrawSettings) -> Iterator[tuple[Tensor, DraftDraw]]:
        """Yields the logits at each depth and the draw from them, until the chain is deep enough."""
        layouts = ChainLayouts(batch, first_positions=batch.anchors + 1)
        caches = (*batch.caches, *batch.states)
        by_depth = settings.along_chain(batch.draft_len)
        logits, *outputs = self._draw(hidden, settings)
        for depth in range(1, batch.draft_len + 1):
            draw = self.sampler.drawer.finish(outputs)
            yield logits, draw
            if depth == batch.draft_len or batch.stops_after(draw):
                return
            logits, *outputs = self._read_and_draw(draw.tokens, layouts.at(depth), caches, by_depth[depth])


def _chain(batch: DraftBatch, draws: Sequence[DraftDraw]) -> Drafts:
    """Returns the draws as a chain, of which all but the last draft have been fed back."""
    drafts = Drafts.chain(batch, draws)
    return drafts._replace(num_cached=(drafts.lengths - 1).clamp(min=0))


def _draw(model: CausalLM, drawer: DraftDrawer, hidden: Tensor, settings: DrawSettings) -> tuple[Tensor, ...]:
    """Returns the logits of each `[requests, hidden]` state, and then a draw from them. This is a fused pass."""
    logits = drawer.as_wide_as_target(model.logits(hidden))
    return logits, *drawer.run(logits, settings)


def _read_and_draw(
    model: CausalLM,
    drawer: DraftDrawer,
    drafts: Tensor,
    layout: AttentionLayout,
    caches: Sequence[Cache],
    settings: DrawSettings,
) -> tuple[Tensor, ...]:
    """Feeds each request's newest draft back, and draws the next. This is a fused pass."""
    hidden = model.forward(Batch(drafts, layout), caches).hidden
    return _draw(model, drawer, hidden, settings)


def read_rows(model: CausalLM, batch: DraftBatch, rows: Batch) -> Tensor:
    """Runs the model over `rows`, which it caches, and returns their `[rows, hidden]` states."""
    tokens = rows.tokens.clamp(max=model.vocab_size - 1)  # the target's vocabulary may be padded further
    return model.forward(Batch(tokens, rows.layout), (*batch.caches, *batch.states)).hidden
