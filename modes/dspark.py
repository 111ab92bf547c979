"""DSpark and DFlash: a few layers draft a whole block of tokens in one pass, from the target's hidden states.

The drafter reads the text only through its *context*: keys and values projected from the target's taps, at every
position before the anchor. Its input is a *block*, the anchor followed by masks, which attends over the context and
over itself. Each block position then yields the logits of one draft:

    block position              0         1         2         3
    input           context     anchor    mask      mask      mask
                                |         |         |         |
    backbone        ==========> [   one pass, for all positions   ]
                                |         |         |         |
    base logits                 U1        U2        U3        U4
                                +         +         +         +
    Markov bias                 B(anchor) B(d1)     B(d2)     B(d3)
                                |         |         |         |
    drafts                      d1        d2        d3        d4

That is the *anchor-first* layout. In the *fill-in* layout each mask yields the token that it stands in for, so block
position 0 drafts nothing. The checkpoint decides which applies. The most drafts that a block yields is its *gamma*.

DFlash stops at the base logits, so each of its drafts is drawn without knowing the one before. DSpark adds two light
heads. The Markov head biases each draft's logits by the previous draft, which takes a small matmul and no further
pass. The confidence head estimates whether each draft will be accepted, so that the planner can verify only those
that are worth their time. DFlash2 ties its drafts together in other ways, which common/dflash2.py explains.
"""

from dataclasses import asdict, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters import quarot
from spec_exec.checkpoints.drafters.block import BlockNames, BlockSpec, read_block_spec
from spec_exec.checkpoints.drafters.mask_embedding import read_mask_embedding
from spec_exec.checkpoints.drafters.routing import DrafterKind
from spec_exec.checkpoints.layer_spec import MatrixSpec
from spec_exec.config.drafters import DFlashDecodingConfig, DSparkDecodingConfig
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.sizes import embedding_matrix
from spec_exec.models.target import Target
from spec_exec.modes.common.block_backbone import BlockBackbone, DenseBackbone
from spec_exec.modes.common.deepseek_v4 import DeepseekV4Backbone
from spec_exec.modes.common.dflash2 import CandidateSelector
from spec_exec.modes.common.dspark_heads import ConfidenceHead, MarkovHead
from spec_exec.modes.common.neural import NeuralMode
from spec_exec.modes.common.vocabulary import DraftVocabulary
from spec_exec.modes.interface import DraftBatch, Drafter, Drafts, ModeNeeds, ModeSetup, chain_length
from spec_exec.samplers import DraftDraw, SpecSampler


class BlockDrafter(Drafter[None]):
    """The drafter of both modes. `ingest` extends the context, and `propose` runs one block for each request."""

    def __init__(
        self,
        load: WeightLoader,
        block: BlockSpec,
        backbone: BlockBackbone,
        *,
        target: Target,
        sampler: SpecSampler,
        mask_embedding: Tensor | None,
    ) -> None:
        """Loads all that surrounds the backbone. A `mask_embedding` replaces the mask token's own."""
        self.block = block
        self.backbone = backbone
        self.sampler = sampler
        self.vocabulary = DraftVocabulary(load, target, block.decoder, block.draft_vocab_size)
        self.selector = CandidateSelector(load, block.selector, block.decoder) if block.selector else None
        self.markov = MarkovHead(load, block) if block.markov_rank else None
        self.confidence = ConfidenceHead.load_if_present(load, block)
        # A confidence head makes the draws' own confidences needless.
        self.drawer = sampler.drawer if self.confidence is None else replace(sampler.drawer, with_confidences=False)

        device = load.kernels.device
        if mask_embedding is None:
            mask_embedding = self.vocabulary.embed(torch.tensor([block.mask_token], device=device))
        else:
            mask_embedding = self.vocabulary.scale_embeddings(mask_embedding)
        num_masks = block.draft_width - 1
        self.mask_embeddings = mask_embedding.to(device).view(1, 1, -1).expand(1, num_masks, -1)

    def ingest(self, batch: DraftBatch) -> None:
        self.backbone.cache_context(batch)

    def propose(self, batch: DraftBatch, ingested: None) -> Drafts:
        # One pass yields a state for every block position. The block always has its trained width, so a shorter
        # draft is a prefix of the full one.
        anchor_tokens = batch.anchor_tokens()
        states = self.backbone.run_block(batch, self._embed_block(anchor_tokens))
        first = self.block.first_drafting_position
        drafting = slice(first, first + batch.draft_len)
        hidden = states.for_logits[drafting].contiguous()  # [draft_len, requests, hidden]
        hidden_rows = hidden.flatten(0, 1)
        base_logits = self.vocabulary.logits(hidden_rows)  # [draft_len * requests, vocab]

        selector = self.selector
        candidates = [] if selector is None else selector.candidates(hidden_rows, base_logits, batch.draft_len)

        markov = self.markov
        recurrent_state = None
        if markov is not None and not self.block.anchor_first:
            # In training, the head also stepped on the block position that drafts nothing.
            _, recurrent_state = markov.step(states.for_logits[0], markov.embed(anchor_tokens), recurrent_state)

        # Only the Markov head or the selector makes a draft wait for the one before it.
        settings = self.sampler.draw_settings(batch.sequences.slots, batch.anchors + 1).along_chain(batch.draft_len)
        draws: list[DraftDraw] = []
        markov_embeddings = []  # of the token before each draft
        previous_tokens = anchor_tokens
        for index, logits in enumerate(base_logits.chunk(batch.draft_len)):
            if selector is not None:
                logits = selector.logits(candidates[index], previous_tokens)
            if markov is not None:
                previous = markov.embed(previous_tokens)
                markov_embeddings.append(previous)
                features, recurrent_state = markov.step(hidden[index], previous, recurrent_state)
                logits = markov.add_bias(logits, features)
            draw = self.drawer.draw(self.vocabulary.widen(logits), settings[index])
            draws.append(draw)
            previous_tokens = draw.tokens

        drafts = Drafts.chain(batch, draws)
        if self.confidence is None:
            return drafts
        return drafts._replace(confidences=self.confidence(states.for_confidence[drafting], markov_embeddings))

    def _embed_block(self, anchor_tokens: Tensor) -> Tensor:
        """Returns each request's anchor and then its masks, as `[requests, draft_width, hidden]`."""
        anchors = self.vocabulary.embed(anchor_tokens)[:, None]
        masks = self.mask_embeddings.expand(len(anchor_tokens), -1, -1)
        return torch.cat([anchors, masks], dim=1)


class DFlashMode(NeuralMode):
    """The DFlash plug-in. It checks a block drafter against the target, sizes its memory and loads it."""

    config_class: ClassVar[type[DecodingBaseConfig]] = DFlashDecodingConfig
    checkpoint_kind = DrafterKind.DFLASH

    def __init__(self, config: DFlashDecodingConfig, setup: ModeSetup) -> None:
        super().__init__(config, setup)
        block = read_block_spec(self.route, config, setup.spec)
        self._block = block
        self._markov_is_turned_off = isinstance(config, DSparkDecodingConfig) and config.markov_rank == 0
        self._applies_quarot = config.quarot is not None

        draft_len = chain_length(config, block.gamma)
        self._check_draft_len(draft_len)
        self._check_quarot()

        self._plan = self.plan_drafter(block.decoder)
        self.needs = ModeNeeds(
            max_draft_len=draft_len,
            max_total_draft_tokens=draft_len,
            taps=block.taps,
            kv_layers=self._plan.kv_layers,
            draft_width=block.draft_width,
            weight_bytes=self._weight_bytes(),
        )

    def check_tensors(self) -> None:
        block = self._block
        load = self._plan.open_shapes()
        if block.markov_rank:
            MarkovHead(load, block)
        ConfidenceHead.load_if_present(load, block)
        if block.decoder.has_hyper_connections:
            DeepseekV4Backbone(load, block)
            self._check_all_read(load)
        else:  # it may have tables, which are read only beside the target's, so a surplus cannot be told yet
            DenseBackbone(load, block, rotation=None)

    def load_drafter(self, target: Target, sampler: SpecSampler) -> BlockDrafter:
        block = self._block
        load = self._plan.open_weights()
        backbone = self._load_backbone(load)
        mask_embedding = read_mask_embedding(self.route.checkpoint, block)
        drafter = BlockDrafter(load, block, backbone, target=target, sampler=sampler, mask_embedding=mask_embedding)
        self._check_all_read(load)
        return drafter

    def describe(self) -> dict[str, Any]:
        block = self._block
        facts: dict[str, Any] = {
            "convention": "anchor-first" if block.anchor_first else "fill-in",
            "gamma": block.gamma,
            "mask_token_id": block.mask_token,
            "markov_head": f"{block.markov_type}, rank {block.markov_rank}" if block.markov_rank else None,
            "draft_vocab_size": block.draft_vocab_size,
            "embedding_scale": block.decoder.embedding_scale or 1.0,
        }
        for dflash2_part in (block.convolution, block.selector):
            if dflash2_part is not None:
                facts |= asdict(dflash2_part)
        return facts

    def alternatives(self) -> list[dict[str, Any]]:
        """Returns the likely misreadings of a config.

        They are the other layout, taps that are off by one layer, both, and the other scale of Gemma's embedding.
        """
        other_layout: dict[str, Any] = {"sample_from_anchor": not self._block.anchor_first}
        other_taps = [{"target_layer_ids": ids} for ids in self.neighbouring_layer_ids()]
        both = [other_layout | taps for taps in other_taps]
        return [other_layout, *other_taps, *both, *self._other_embedding_scales()]

    def _other_embedding_scales(self) -> list[dict[str, Any]]:
        """Returns the untried ways to read a Gemma's embedding: raw, or times the root of its width as Gemma does."""
        if "gemma" not in str(self.setup.checkpoint.config.get("model_type")):
            return []
        own_scale = self._block.decoder.embedding_scale or 1.0
        scales = (1.0, self.setup.spec.hidden_size**0.5)
        return [{"input_embedding_scale": scale} for scale in scales if scale != own_scale]

    def _check_draft_len(self, draft_len: int) -> None:
        block = self._block
        if draft_len <= block.gamma:
            return
        if block.gamma < block.draft_width - block.first_drafting_position:
            reason = "its dspark_block_size or speculative_tokens"
        else:
            reason = f"block_size {block.draft_width}, with sample_from_anchor {str(block.anchor_first).lower()}"
        raise ConfigError(
            f"speculative_config.max_draft_len is {draft_len}, but {self.route.config.name} makes at most "
            f"{block.gamma} drafts ({reason}). Leave it out; `spec-exec inspect --probe` checks the layout."
        )

    def _check_quarot(self) -> None:
        """Checks that the drafter can be fitted to a QuaRot target if that is asked for, and warns if it is not."""
        target = self.setup.checkpoint
        if not self._applies_quarot:
            quarot.warn_if_rotated(target, "For one that was not, set speculative_config.quarot: original.")
            return
        if self._block.names != BlockNames():
            raise ConfigError("speculative_config.quarot needs a dense drafter with an fc. Remove it.")
        hidden_sizes = (self.setup.spec.hidden_size, self._block.decoder.hidden_size)
        quarot.check_pair(target, self.route.checkpoint, hidden_sizes)

    def _weight_bytes(self) -> int:
        """Returns the memory to set aside for the drafter's weights on each rank, from its config alone."""
        block = self._block
        decoder = block.decoder
        hidden_size = decoder.hidden_size
        layers = decoder.layer_matrices(prefix=block.names.scope.removesuffix(".") or "layers")

        # Each layer holds its K and V projections a second time, for the context.
        for_context = [matrix for matrix in layers if matrix.name.endswith(("k_proj", "v_proj"))]
        fc = MatrixSpec(block.names.fc, len(block.taps) * block.target_hidden_size * hidden_size)

        markov_head = block.names.markov_head
        tables = [
            embedding_matrix(decoder),
            MatrixSpec("lm_head", block.draft_vocab_size * hidden_size),
            MatrixSpec(f"{markov_head}.markov_w1", decoder.vocab_size * block.markov_rank, may_be_rounded=False),
            MatrixSpec(f"{markov_head}.markov_w2", block.draft_vocab_size * block.markov_rank),
        ]
        matrices = [*layers, *for_context, fc, *tables]
        for dflash2_part in (block.convolution, block.selector):
            if dflash2_part is not None:
                matrices += dflash2_part.matrices(decoder)
        return self._plan.weight_bytes(matrices)

    def _check_all_read(self, load: WeightLoader) -> None:
        """Refuses a drafter with tensors that nothing has read."""
        names = self._block.names
        load.weights.skip("verifier_")  # a speculators export may hold tensors of its target
        if self._markov_is_turned_off:
            load.weights.skip(f"{names.markov_head}.", f"{names.confidence_head}.")
        load.weights.check_all_read(names.scope)

    def _load_backbone(self, load: WeightLoader) -> BlockBackbone:
        block = self._block
        if block.decoder.has_hyper_connections:
            return DeepseekV4Backbone(load, block)
        rotation = None
        if self._applies_quarot:
            quarot.check_own_tensors(load.weights.name, load.weights)
            rotation = quarot.read_rotation(self.setup.checkpoint, block.target_hidden_size)
        return DenseBackbone(load, block, rotation)


class DSparkMode(DFlashMode):
    """The DSpark plug-in. It differs from DFlash's only in its config and checkpoints, which describe the two heads."""

    config_class = DSparkDecodingConfig
    checkpoint_kind = DrafterKind.DSPARK
