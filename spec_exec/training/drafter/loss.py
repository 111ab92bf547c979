"""`Objective`: how far a drafter is from its target on some blocks, and which of its drafts would be accepted."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from spec_exec.training.drafter.blocks import NO_LABEL, Blocks
from spec_exec.training.drafter.model import TrainableDrafter
from spec_exec.training.logit_edits import LogitEdits

_DEPTH_DECAY = 4  # a draft this much deeper weighs 1/e as much, since it counts only if all before it are accepted
_TARGET_TEMPERATURE = 0.7  # below 1, so that more of the effort goes into the token that the target would choose
_CONFIDENCE_WEIGHT = 0.5
_MAX_LOGITS_AT_ONCE = 1 << 25


class Scores(NamedTuple):
    """The result of one pass."""

    loss: Tensor  # what training minimises
    draft_loss: Tensor  # the part of it that is the drafts' cross-entropy against the target's distribution
    num_accepted: Tensor  # [blocks] how many leading drafts equal their labels, if each is the likeliest token


class Objective(nn.Module):
    """The drafter with its loss. They are one module so that DDP sees every parameter in one `forward`."""

    def __init__(self, drafter: TrainableDrafter, target_edits: LogitEdits) -> None:
        super().__init__()
        self.drafter = drafter
        self._target_edits = target_edits

    def forward(self, blocks: Blocks) -> Scores:
        states = self.drafter(blocks)
        losses, drafts = self._score_in_chunks(states.hidden, states.markov_features, blocks.target_states)

        has_label = blocks.labels != NO_LABEL
        depths = torch.arange(self.drafter.num_drafts, device=losses.device)
        weights = has_label * torch.exp(-depths / _DEPTH_DECAY)
        draft_loss = (losses * weights).sum() / weights.sum()

        is_right = drafts == blocks.labels
        num_accepted = is_right.cumprod(dim=1).sum(dim=1)
        loss = draft_loss
        if states.confidence_logits is not None:
            is_reached = has_label & (depths <= num_accepted[:, None])
            confidence_loss = functional.binary_cross_entropy_with_logits(
                states.confidence_logits[is_reached].float(), is_right[is_reached].float()
            )
            loss = loss + _CONFIDENCE_WEIGHT * confidence_loss
        return Scores(loss, draft_loss.detach(), num_accepted)

    def _score_in_chunks(self, hidden: Tensor, features: Tensor | None, target_states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns what `_score` does. Logits that are too many to keep are computed again in the backward pass."""
        chunk_size = max(1, _MAX_LOGITS_AT_ONCE // (self.drafter.num_drafts * self.drafter.spec.draft_vocab_size))
        if len(hidden) <= chunk_size:
            return self._score(hidden, features, target_states)

        losses = []
        drafts = []
        for start in range(0, len(hidden), chunk_size):
            chunk = slice(start, start + chunk_size)
            inputs = (hidden[chunk], None if features is None else features[chunk], target_states[chunk])
            chunk_losses, chunk_drafts = checkpoint(self._score, *inputs, use_reentrant=False)
            losses.append(chunk_losses)
            drafts.append(chunk_drafts)
        return torch.cat(losses), torch.cat(drafts)

    def _score(self, hidden: Tensor, features: Tensor | None, target_states: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each draft's cross-entropy and its likeliest token, as `[blocks, drafts]`. Ids are the target's."""
        tables = self.drafter.tables
        logits = self.drafter.logits(hidden, features)
        target_logits = self._target_edits.apply(functional.linear(target_states, tables.target_head).float())
        wanted = (target_logits / _TARGET_TEMPERATURE).softmax(-1)
        losses = -(wanted * logits.log_softmax(-1, dtype=torch.float32)).sum(-1)
        return losses, tables.draft_token_ids[logits.argmax(-1)]
