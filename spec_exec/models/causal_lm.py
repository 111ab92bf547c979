"""The native language model. It runs any family that a `DecoderSpec` describes, as a target or as a drafter."""

from collections.abc import Sequence
from functools import partial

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
from spec_exec.models.target import Forward, Target


def weight_bytes(spec: DecoderSpec, kernels: Kernels, group: Group, weight_format: WeightFormat) -> int:
    """Returns the size of a `CausalLM` on each rank. The few matrices that several ranks hold are counted once."""
    dtype = kernels.weight_dtype(spec.dtype)
    total = weight_format.weight_bytes(spec.num_parameters, dtype)
    if weight_format.is_quantised:  # the embedding never is
        total += UNQUANTISED.weight_bytes(spec.vocab_size * spec.hidden_size, dtype)
    return total // group.size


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
    ) -> None:
        self.spec = spec
        self.kernels = kernels
        self.group = group
        self.vocab_size = spec.vocab_size
        self.hidden_size = spec.hidden_size
        self.kv_layers = spec.kv_layers(group.size)
        self._checkpoint = checkpoint
        load = WeightLoader.open(checkpoint, spec, kernels, group, weight_format)

        # The two tables go first, while there is most room for the copy that is being read.
        self.embedding = VocabParallelEmbedding.read(
            load.unquantised, "embed_tokens", spec.vocab_size, spec.hidden_size
        )
        self.head = self._load_head(load)
        self._heads = {weight_format: self.head}  # drafters may borrow it in other formats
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
        if weight_format not in self._heads:
            load = WeightLoader.open(self._checkpoint, self.spec, self.kernels, self.group, weight_format)
            self._heads[weight_format] = self._load_head(load)
        return self._heads[weight_format]

    def move_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        self.kernels.copy_kv(caches, sources, destinations)

    def _load_head(self, load: WeightLoader) -> VocabParallelEmbedding:
        if not self._head_is_tied(load):
            return VocabParallelEmbedding.read(load, "lm_head", self.vocab_size, self.hidden_size)
        if load.weight_format.is_quantised:
            return VocabParallelEmbedding.read(load, "embed_tokens", self.vocab_size, self.hidden_size)
        return self.embedding

    def _head_is_tied(self, load: WeightLoader) -> bool:
        """Returns whether the head is the embedding. As in transformers, a stored head outranks the config."""
        if not self.spec.tied_embeddings:
            return False
        return "lm_head.weight" not in load.weights or self.embedding.equals(load, "lm_head")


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
