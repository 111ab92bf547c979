"""The native language model. It runs any family that a `DecoderSpec` describes, as a target or as a drafter."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.distributed.group import ALONE, Group
from spec_exec.kernels import UNQUANTISED, Cache, Kernels, KvCache, WeightFormat
from spec_exec.kernels.combinations import Combination, Formula
from spec_exec.models import window_pages
from spec_exec.models.batch import Batch
from spec_exec.models.decoder_stack import DecoderStack
from spec_exec.models.layers.embedding import VocabParallelEmbedding
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.tables import TablesLoader, load_head, load_target_tables
from spec_exec.models.target import Forward, Target


class CausalLM(Target):
    """An embedding, a stack of decoder layers, a final norm and a head, sharded over the ranks of `group`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: DecoderSpec,
        kernels: Kernels,
        group: Group = ALONE,
        *,
        weight_format: WeightFormat = UNQUANTISED,
        load_tables: TablesLoader = load_target_tables,
        expert_parallel_size: int = 1,
    ) -> None:
        """Loads the weights. Floats are rounded to `weight_format`, and quantised matrices stay as they are stored."""
        self.spec = spec
        self.kernels = kernels
        self.group = group
        self.vocab_size = spec.vocab_size
        self.hidden_size = spec.hidden_size
        self.kv_layers = spec.kv_layers(group.size)
        self.kv_windows = spec.kv_windows
        self.state_layers = spec.state_layers(group.size)
        self._checkpoint = checkpoint
        load = WeightLoader.open(checkpoint, spec, kernels, group, weight_format)
        load = replace(load, expert_parallel_size=expert_parallel_size)

        # The two tables go first, while there is most room for the copy that is being read.
        self.embedding, self.head = load_tables(load, spec)
        # The head in each format in which a drafter holds it.
        self._heads = WeakValueDictionary({self.head.weight.format: self.head})
        self.norm = load.norm("norm", spec.hidden_size)

        # As in transformers, the embedding's scale is rounded to the model's dtype. It was so in training.
        self._scale_embedding = None
        if spec.embedding_scale is not None:
            scale = torch.tensor(spec.embedding_scale, dtype=kernels.dtype).item()
            self._scale_embedding = Combination(Formula.SCALE, scale)
        logit_edits = ((Formula.SCALE, spec.logit_scale), (Formula.SOFT_CAP, spec.logit_cap))
        self._logit_edits = [Combination(formula, constant) for formula, constant in logit_edits if constant]

        self._run_layers = kernels.fuse(DecoderStack(load, spec))
        load.weights.check_all_read(only_warn=spec.allows_surplus)

    def forward(self, batch: Batch, caches: Sequence[Cache], taps: Sequence[int] = ()) -> Forward:
        embedded = self.embedding.look_up(batch.tokens)
        if self._scale_embedding is not None:
            embedded = self.kernels.combine(self._scale_embedding, embedded)
        hidden, *tapped = self._run_layers(embedded, batch.tokens, batch.layout, tuple(caches), tuple(taps))
        return Forward(hidden, tuple(tapped))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head.logits(hidden, self.norm)
        for edit in self._logit_edits:
            logits = self.kernels.combine(edit, logits)
        return logits

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self.kernels.rms_norm(hidden, self.norm)

    def lend_embedding(self) -> VocabParallelEmbedding:
        return self.embedding

    def lend_head_as(self, weight_format: WeightFormat) -> VocabParallelEmbedding:
        if self.head.is_stored_quantised:
            return self.head
        head = self._heads.get(weight_format)
        if head is None:
            load = WeightLoader.open(self._checkpoint, self.spec, self.kernels, self.group, weight_format)
            head = load_head(load, self.spec, self.embedding)
            self._heads[weight_format] = head
        return head

    def move_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        window_pages.copy_kv(self.kernels, caches, sources, destinations)
