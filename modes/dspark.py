"""DSpark and DFlash: one pass over a block yields every draft. DFlash is DSpark without its heads."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters import quarot
from spec_exec.checkpoints.drafters.block import BlockNames, BlockSpec, read_block_spec
from spec_exec.checkpoints.drafters.mask_embedding import read_mask_embedding
from spec_exec.checkpoints.drafters.routing import DrafterKind
from spec_exec.config.drafters import DFlashDecodingConfig, DSparkDecodingConfig
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError
from spec_exec.kernels import KvShape
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.target import Target
from spec_exec.modes.common.block_backbone import BlockBackbone
from spec_exec.modes.common.deepseek_v4 import StreamBackbone
from spec_exec.modes.common.dspark_heads import ConfidenceHead, MarkovHead
from spec_exec.modes.common.neural import NeuralMode
from spec_exec.modes.common.vocabulary import DraftVocabulary
from spec_exec.modes.interface import DraftBatch, Drafter, Drafts, ModeNeeds, ModeSetup, chain_length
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
        spec = block.layers
        size = block.layers.hidden_size
        self._rotates = config.quarot is not None
        if self._rotates and block.names != BlockNames():
            raise ConfigError("speculative_config.quarot needs a dense drafter with an fc. Remove it.")
        if self._rotates:
            quarot.check_pair(setup.checkpoint, self.route.checkpoint, (setup.spec.hidden_size, size))
        else:
            quarot.warn_if_rotated(setup.checkpoint, "For one that was not, set speculative_config.quarot: original.")
        self._plan = self.plan_drafter(spec)
        attentions = [layer.attention for layer in spec.layers]
        # Each layer holds its K and V projections a second time, for the context.
        context_projections = sum(2 * each.num_key_value_heads * each.head_dim * size for each in attentions)
        layers = spec.layer_parameters + context_projections
        ends = size * len(block.taps) * block.target_hidden_size + block.draft_vocab_size * (size + block.markov_rank)
        table_rows = spec.vocab_size * (size + block.markov_rank) // size
        if spec.has_hyper_connections:  # such layers keep their cache in the page state
            kv_layers: tuple[KvShape, ...] = ()
            page_state = setup.page_size * sum(each.head_dim for each in attentions)
        else:
            kv_layers = self._plan.kv_layers
            page_state = 0
        self.needs = ModeNeeds(
            max_draft_len=draft_len,
            max_total_draft_tokens=draft_len,
            taps=block.taps,
            kv_layers=kv_layers,
            page_state=page_state,
            draft_width=block.draft_width,
            weight_bytes=self._plan.weight_bytes(matrices=layers + ends, table_rows=table_rows),
        )

    def load_drafter(self, target: Target, sampler: SpecSampler) -> "BlockDrafter":
        block = self._block
        load = self._plan.open_weights()
        rotation = None
        if self._rotates:
            quarot.check_own_tensors(load.weights.name, load.weights)
            rotation = quarot.read_rotation(self.setup.checkpoint, block.target_hidden_size)
        backbone = (
            StreamBackbone(load, block) if block.layers.has_hyper_connections else BlockBackbone(load, block, rotation)
        )
        drafter = BlockDrafter(
            load, block, backbone, target, sampler, read_mask_embedding(self.route.checkpoint, block)
        )
        heads = (f"{block.names.heads}{head}_head." for head in ("markov", "confidence") if self._turns_markov_off)
        load.weights.skip("verifier_", *heads)
        load.weights.check_all_read(block.names.scope)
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
        block = self._block
        shifts = [{"target_layer_ids": ids} for ids in self.neighbouring_layer_ids()]
        flip: dict[str, Any] = {"sample_from_anchor": not block.anchor_first}
        return [flip, *shifts, *(flip | shift for shift in shifts)]


class DSparkMode(DFlashMode):
    config_class = DSparkDecodingConfig
    checkpoint_kind = DrafterKind.DSPARK


class BlockDrafter(Drafter[None]):
    def __init__(
        self,
        load: WeightLoader,
        block: BlockSpec,
        backbone: BlockBackbone | StreamBackbone,
        target: Target,
        sampler: SpecSampler,
        mask: Tensor | None,
    ) -> None:
        self.block = block
        self.sampler = sampler
        device = load.kernels.device
        self.backbone = backbone
        self.vocabulary = DraftVocabulary(load, target, block.layers, block.draft_vocab_size)
        self.markov = MarkovHead(load, block) if block.markov_rank else None
        has_confidence = block.has_confidence and f"{block.names.heads}confidence_head.proj.weight" in load.weights
        self.confidence = ConfidenceHead(load, block) if has_confidence else None
        mask = self.vocabulary.embed(torch.tensor([block.mask_token], device=device)) if mask is None else mask
        self.masks = mask.to(device).view(1, 1, -1).expand(1, block.draft_width - 1, -1)

    def ingest(self, batch: DraftBatch) -> None:
        self.backbone.cache_context(batch)

    def propose(self, batch: DraftBatch, ingested: None) -> Drafts:
        slots = batch.sequences.slots
        previous = batch.anchor_tokens()
        first = int(not self.block.anchor_first)
        embedded = torch.cat([self.vocabulary.embed(previous)[:, None], self.masks.expand(len(slots), -1, -1)], dim=1)
        by_slot, for_confidence = (states.transpose(0, 1) for states in self.backbone.run_block(batch, embedded))
        depths = slice(first, first + batch.draft_len)
        hidden = by_slot[depths].contiguous()  # [depths, requests, hidden]
        base_logits = self.vocabulary.logits(hidden.flatten(0, 1)).chunk(batch.draft_len)

        markov = self.markov
        state = None
        draws = []
        looked_up = []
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
        return (
            drafts._replace(confidences=self.confidence(for_confidence[depths], looked_up))
            if self.confidence
            else drafts
        )
