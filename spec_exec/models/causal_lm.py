"""The native language model. It runs any family that a `DecoderSpec` describes, as a target or as a drafter."""

from collections.abc import Sequence
from functools import partial
from weakref import WeakValueDictionary

from torch import Tensor
from tqdm.auto import tqdm

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.distributed.group import ALONE, Group
from spec_exec.kernels import UNQUANTISED, AttentionLayout, Kernels, KvCache, WeightFormat
from spec_exec.models.batch import Batch
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.embedding import VocabParallelEmbedding
from spec_exec.models.layers.loader import WeightLoader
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
        self._checkpoint = checkpoint
        load = WeightLoader.open(checkpoint, spec, kernels, group, weight_format)

        # The two tables go first, while there is most room for the copy that is being read.
        self.embedding, self.head = load_tables(load, spec)
        # The head in each format in which a drafter holds it.
        self._heads = WeakValueDictionary({self.head.weight.format: self.head})
        self.norm = load.norm("norm", spec.hidden_size)

        with tqdm(spec.layers, f"Loading {checkpoint.name}", unit="layer", leave=False, disable=None) as progress:
            layers = [
                DecoderLayer(load, f"layers.{index}", layer, spec.hidden_size) for index, layer in enumerate(progress)
            ]
        for module in range(spec.num_mtp_layers):
            load.weights.skip(f"layers.{spec.num_layers + module}.")
        load.weights.check_all_read()
        self._run_layers = kernels.fuse(partial(_run_layers, RotaryEmbedding(kernels, spec.layers), layers))

    def forward(self, batch: Batch, caches: Sequence[KvCache], taps: Sequence[int] = ()) -> Forward:
        embedded = self.embedding.look_up(batch.tokens)
        hidden, *tapped = self._run_layers(embedded, batch.layout, tuple(caches), tuple(taps))
        return Forward(hidden, tuple(tapped))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head.logits(hidden, self.norm)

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
        self.kernels.copy_kv(caches, sources, destinations)


def _run_layers(
    rope: RotaryEmbedding,
    layers: Sequence[DecoderLayer],
    x: Tensor,
    layout: AttentionLayout,
    caches: Sequence[KvCache],
    taps: Sequence[int],
) -> tuple[Tensor, ...]:
    """Returns the last layer's output, and then the taps.

    This is a fused pass: the back end may only queue its kernels, so no torch operation may touch their results.
    """
    tapped = {0: x}
    for depth, (layer, rotary, cache) in enumerate(zip(layers, rope(layout), caches, strict=True), start=1):
        x = layer(x, rotary, cache, layout)
        if depth in taps:
            tapped[depth] = x
    return x, *(tapped[tap] for tap in taps)
