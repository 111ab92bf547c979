"""The native language model. It runs any family that a `DecoderSpec` describes, as a target or as a drafter."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from tqdm.auto import tqdm

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.distributed.group import ALONE, Group
from spec_exec.kernels import UNQUANTISED, AttentionLayout, Cache, Kernels, KvCache, WeightFormat
from spec_exec.kernels.combinations import Combination, Formula
from spec_exec.models import window_pages
from spec_exec.models.batch import Batch
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.embedding import VocabParallelEmbedding
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.per_layer_input import PerLayerInput
from spec_exec.models.layers.rotary import RotaryEmbedding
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

        self._run_layers = kernels.fuse(_Layers(load, spec))
        mtp_layers = [f"layers.{spec.num_layers + module}." for module in range(spec.num_mtp_layers)]
        load.weights.skip(*mtp_layers, *spec.other_parts)
        load.weights.check_all_read()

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


class _Layers:
    """The stack of decoder layers, as a fused pass.

    The back end may only queue the kernels of such a pass, so no torch operation may touch their results.
    """

    def __init__(self, load: WeightLoader, spec: DecoderSpec) -> None:
        self._kernels = load.kernels
        self._rope = RotaryEmbedding(load.kernels, spec.layers)
        self._cache_indices = spec.cache_indices()
        self._layers = []
        self._inputs = {}  # by the index of each layer that has one
        with tqdm(spec.layers, f"Loading {load.weights.name}", unit="layer", leave=False, disable=None) as progress:
            for index, layer in enumerate(progress):
                self._layers.append(DecoderLayer(load, f"layers.{index}", layer, spec.hidden_size))
                if layer.per_layer_input_size:
                    self._inputs[index] = PerLayerInput(load, spec, index)

    def __call__(
        self, embedded: Tensor, tokens: Tensor, layout: AttentionLayout, caches: Sequence[Cache], taps: Sequence[int]
    ) -> tuple[Tensor, ...]:
        """Returns the last layer's output, and then the taps."""
        layouts = window_pages.layouts_for(self._kernels, layout, caches)
        x = embedded
        tapped = {0: x}
        for index, (layer, rotary) in enumerate(zip(self._layers, self._rope(layout), strict=True)):
            add_input = None
            if index in self._inputs:
                add_input = partial(self._inputs[index], tokens=tokens, embedded=embedded)
            cache_index = self._cache_indices[index]
            x = layer(x, rotary, caches[cache_index], layouts[cache_index], add_input)
            if index + 1 in taps:
                tapped[index + 1] = x
        return x, *(tapped[tap] for tap in taps)
