"""`TrainableDrafter`: the backbone and the heads. Its parameters have the names of the checkpoint's tensors."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from spec_exec.checkpoints.drafters.block import BlockSpec
from spec_exec.training.drafter.blocks import Blocks
from spec_exec.training.drafter.heads import ConfidenceHead, MarkovHead
from spec_exec.training.drafter.layers import Layer, Rows, attention_mask

_INITIAL_STD = 0.02


class FrozenTables(NamedTuple):
    """The tables that are not trained. They are the target's, unless a drafter has brought its own."""

    embedding: Tensor  # [vocab, hidden]
    head: Tensor  # [draft vocab, hidden]
    target_head: Tensor  # [draft vocab, target hidden]
    draft_token_ids: Tensor  # [draft vocab] the target's id of each token that can be drafted
    stored: frozenset[str] = frozenset()  # those of `embed_tokens` and `lm_head` that its checkpoint has to hold

    def to(self, device: torch.device, dtype: torch.dtype) -> "FrozenTables":
        """Returns the tables on a device, with the heads in the type in which they will be multiplied."""
        head = self.head.to(device, dtype)
        return self._replace(
            embedding=self.embedding.to(device),
            head=head,
            target_head=head if self.target_head is self.head else self.target_head.to(device, dtype),
            draft_token_ids=self.draft_token_ids.to(device),
        )


class DraftStates(NamedTuple):
    """All that the drafter computes but the logits, which are large. Each starts with `[blocks, drafts]`."""

    hidden: Tensor
    markov_features: Tensor | None
    confidence_logits: Tensor | None


class TrainableDrafter(nn.Module):
    """A DSpark drafter, or without the two heads a DFlash one."""

    # The taps of a target differ in size by orders of magnitude, so `fc` reads them scaled to about 1. The scales are
    # powers of two, and so can be folded into its weights without any rounding.
    tap_scales: Tensor

    def __init__(self, spec: BlockSpec, tables: FrozenTables) -> None:
        super().__init__()
        decoder = spec.decoder
        hidden_size = decoder.hidden_size
        tap_features = len(spec.taps) * spec.target_hidden_size
        self.spec = spec
        self.tables = tables
        self.num_drafts = spec.draft_width - spec.first_drafting_position

        self.register_buffer("tap_scales", torch.ones(tap_features))
        self.fc = nn.Linear(tap_features, hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(hidden_size, decoder.norm_eps)
        self.layers = nn.ModuleList(Layer(layer, hidden_size, decoder.norm_eps) for layer in decoder.layers)
        self.norm = nn.RMSNorm(hidden_size, decoder.norm_eps)
        self.markov_head = MarkovHead(spec) if spec.markov_rank else None
        self.confidence_head = ConfidenceHead(spec) if spec.has_confidence else None

    @torch.no_grad()
    def initialise(self, generator: torch.Generator, final_state_sizes: Tensor) -> None:
        """Sets random weights. The last norm starts from the size of each feature that the target gives its head."""
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                module.weight.normal_(0, _INITIAL_STD, generator=generator)
            if isinstance(module, nn.Linear) and module.bias is not None:
                module.bias.zero_()
        # At the target's full size, and above all that of its few large features, the first logits would be loud noise.
        self.norm.weight.copy_((final_state_sizes / 2).clamp(max=float(final_state_sizes.median())))

    def forward(self, blocks: Blocks) -> DraftStates:
        hidden = self._run_backbone(blocks)  # [blocks, draft_width, hidden]
        first = self.spec.first_drafting_position
        markov_embeddings = None
        markov_features = None
        if self.markov_head is not None:
            markov_embeddings = self.markov_head.markov_w1(blocks.previous_tokens)
            # In the fill-in layout, the head also steps on the block position that drafts nothing, with the anchor.
            by_position = torch.cat([markov_embeddings[:, :first], markov_embeddings], dim=1)
            markov_features = self.markov_head.features(hidden, by_position)[:, first:]
        hidden = hidden[:, first:]
        confidence_logits = self.confidence_head(hidden, markov_embeddings) if self.confidence_head else None
        return DraftStates(hidden, markov_features, confidence_logits)

    def logits(self, hidden: Tensor, markov_features: Tensor | None) -> Tensor:
        """Returns the logits over the draft vocabulary, for any part of the `DraftStates`."""
        logits = functional.linear(hidden, self.tables.head)
        if self.markov_head is not None:
            logits = logits + self.markov_head.markov_w2(markov_features)
        return logits

    def _run_backbone(self, blocks: Blocks) -> Tensor:
        spec = self.spec
        width = spec.draft_width
        anchor_tokens = blocks.previous_tokens[:, :1]
        tokens = functional.pad(anchor_tokens, (0, width - 1), value=spec.mask_token)
        positions = blocks.anchors[:, None] + torch.arange(width, device=tokens.device)
        block_lengths = [count * width for count in blocks.block_counts]
        rows = Rows(blocks.context_positions(), positions.flatten(), blocks.context_lengths, block_lengths)
        examples = list(zip(blocks.anchors.split(blocks.block_counts), blocks.context_lengths, strict=True))

        context = self.hidden_norm(self.fc(blocks.taps * self.tap_scales.to(blocks.taps.dtype)).float())
        x = self.tables.embedding[tokens.flatten()].float()
        for layer, mask, window in zip(self.layers, spec.masks, spec.decoder.windows, strict=True):
            masks = [attention_mask(anchors, width, length, mask, window) for anchors, length in examples]
            x = layer(x, context, rows, masks)
        return torch.unflatten(self.norm(x), 0, (-1, width))
