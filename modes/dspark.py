"""DSpark and DFlash: one pass over a block yields every draft. DFlash is DSpark without its heads."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from spec_exec.checkpoints.block_spec import BlockSpec, read_block_spec
from spec_exec.checkpoints.routing import DrafterKind
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.weights import load_pickled
from spec_exec.config.drafters import DFlashDecodingConfig, DSparkDecodingConfig
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.models.causal_lm import kv_layers
from spec_exec.models.loading import WeightLoader
from spec_exec.models.target import Target
from spec_exec.modes.block_backbone import BlockBackbone
from spec_exec.modes.dspark_heads import ConfidenceHead, MarkovHead
from spec_exec.modes.interface import DraftBatch, Drafter, Drafts, ModeNeeds, ModeSetup, chain_length
from spec_exec.modes.neural import NeuralMode
from spec_exec.modes.vocabulary import DraftVocabulary
from spec_exec.samplers import SpecSampler


class DFlashMode(NeuralMode):
    config_class: ClassVar[type[DecodingBaseConfig]] = DFlashDecodingConfig
    checkpoint_kind = DrafterKind.DFLASH

    def __init__(self, config: DFlashDecodingConfig, setup: ModeSetup) -> None:
        super().__init__(config, setup)
        self._block = block = read_block_spec(self.route, config, setup.spec)
        self._turns_markov_off = isinstance(config, DSparkDecodingConfig) and config.markov_rank == 0
        if (draft_len := chain_length(config, block.gamma)) > block.gamma:
            reason = f"block_size {block.draft_width}, with sample_from_anchor {str(block.anchor_first).lower()}"
            if block.gamma < block.draft_width - (not block.anchor_first):
                reason = "its dspark_block_size or speculative_tokens"
            raise ConfigError(
                f"speculative_config.max_draft_len is {draft_len}, but {self.route.config.name} makes at most "
                f"{block.gamma} drafts ({reason}). Leave it out; `spec-exec inspect --probe` checks the layout."
            )
        spec, size = block.layers, block.layers.hidden_size
        layers = sum(
            spec.layer_parameters(index) + 2 * spec.num_kv_heads * spec.head_dim * size
            for index in range(spec.num_layers)
        )
        ends = size * len(block.taps) * block.target_hidden_size + block.draft_vocab_size * (size + block.markov_rank)
        table_rows = spec.vocab_size * (size + block.markov_rank) // size
        self.needs = ModeNeeds(
            max_draft_len=draft_len,
            max_total_draft_tokens=draft_len,
            taps=block.taps,
            kv_layers=kv_layers(spec, self.spread(spec)),
            draft_width=block.draft_width,
            weight_bytes=self.weight_bytes(spec, matrices=layers + ends, table_rows=table_rows),
        )

    def load_drafter(self, target: Target, sampler: SpecSampler) -> "BlockDrafter":
        load = self.open_weights(self._block.layers)
        drafter = BlockDrafter(load, self._block, target, sampler, _stored_mask(self.route.checkpoint, self._block))
        load.weights.skip("verifier_", *(("markov_head.", "confidence_head.") if self._turns_markov_off else ()))
        load.weights.check_all_read()
        return drafter

    def describe(self) -> dict[str, Any]:
        block = self._block
        return {
            "convention": "anchor-first" if block.anchor_first else "fill-in",
            "gamma": block.gamma,
            "mask_token_id": block.mask_token,
            "markov_head": f"{block.markov_type}, rank {block.markov_rank}" if block.markov_rank else None,
            "draft_vocab_size": block.draft_vocab_size,
        }

    def alternatives(self) -> list[dict[str, Any]]:
        block, shifts = self._block, [{"target_layer_ids": ids} for ids in self.neighbouring_layer_ids()]
        flip: dict[str, Any] = {"sample_from_anchor": not block.anchor_first}
        return [flip, *shifts, *(flip | shift for shift in shifts)]


class DSparkMode(DFlashMode):
    config_class = DSparkDecodingConfig
    checkpoint_kind = DrafterKind.DSPARK


class BlockDrafter(Drafter[None]):
    def __init__(
        self, load: WeightLoader, block: BlockSpec, target: Target, sampler: SpecSampler, mask: Tensor | None
    ) -> None:
        self.block, self.sampler, device = block, sampler, load.kernels.device
        self.backbone = BlockBackbone(load, block)
        self.vocabulary = DraftVocabulary(load, target, block.layers.hidden_size, block.draft_vocab_size)
        self.markov = MarkovHead(load, block) if block.markov_rank else None
        has_confidence = block.has_confidence and "confidence_head.proj.weight" in load.weights  # it is optional
        self.confidence = ConfidenceHead(load, block) if has_confidence else None
        mask = self.vocabulary.embed(torch.tensor([block.mask_token], device=device)) if mask is None else mask
        self.masks = mask.to(device).view(1, 1, -1).expand(1, block.draft_width - 1, -1)

    def ingest(self, batch: DraftBatch) -> None:
        self.backbone.cache_context(batch)

    def propose(self, batch: DraftBatch, ingested: None) -> Drafts:
        slots, previous, first = batch.sequences.slots, batch.anchor_tokens(), int(not self.block.anchor_first)
        embedded = torch.cat([self.vocabulary.embed(previous)[:, None], self.masks.expand(len(slots), -1, -1)], dim=1)
        by_slot = self.backbone.run_block(batch, embedded).transpose(0, 1).contiguous()
        hidden = by_slot[first : first + batch.draft_len]  # [depths, requests, hidden]
        base_logits = self.vocabulary.head.logits(hidden.flatten(0, 1)).chunk(batch.draft_len)

        markov, state, draws, looked_up = self.markov, None, [], []
        if markov and first:  # in training, the recurrence also stepped on the slot that drafts nothing
            _, state = markov.step(by_slot[0], markov.look_up(previous), state)
        for index, logits in enumerate(base_logits):
            if markov:
                looked_up.append(markov.look_up(previous))
                features, state = markov.step(hidden[index], looked_up[-1], state)
                logits = markov.add_bias(logits, features)
            draws.append(self.sampler.draw_drafts(self.vocabulary.widen(logits), slots, batch.anchors + (index + 1)))
            previous = draws[-1].tokens
        drafts = Drafts.chain(batch, draws)
        return drafts._replace(confidences=self.confidence(hidden, looked_up)) if self.confidence else drafts


def _stored_mask(checkpoint: Checkpoint, block: BlockSpec) -> Tensor | None:
    """Some DFlash drafters train the mask's embedding, and keep it in a file of its own."""
    if (path := checkpoint.find("mask_embedding.pt")) is None:
        return None
    stored = load_pickled(path)
    fields = stored if isinstance(stored, dict) else {"embedding": stored}
    mask, token = fields.get("embedding"), fields.get("mask_token_id", block.mask_token)
    if not isinstance(mask, Tensor) or mask.numel() != block.layers.hidden_size or token != block.mask_token:
        raise CheckpointError(
            f"{path} should hold one embedding of hidden_size ({block.layers.hidden_size}) for mask_token_id "
            f"{block.mask_token}, but is for {token} or of another size. Check that it belongs to this drafter."
        )
    return mask.to(torch.float32, copy=True)
