"""Every native family as one model, told apart by its `DecoderSpec`."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor
from tqdm.auto import tqdm

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.weights import Weights
from spec_exec.distributed.group import ALONE, Group
from spec_exec.kernels import AttentionLayout, Kernels, KvCache, KvShape
from spec_exec.models.batch import Batch
from spec_exec.models.layers.attention import RotaryEmbedding, kv_shape
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.parallel import VocabParallelEmbedding
from spec_exec.models.target import Forward, Target


def kv_layers(spec: DecoderSpec, group: Group) -> tuple[KvShape, ...]:
    return (kv_shape(spec, group),) * spec.num_layers


def weight_bytes(spec: DecoderSpec, kernels: Kernels, group: Group, *, int8: bool = False) -> int:
    """On each rank, less the few matrices that several hold."""
    itemsize = kernels.weight_dtype(spec.dtype).itemsize
    embedding = spec.vocab_size * spec.hidden_size * itemsize  # never quantised
    return (spec.num_parameters + embedding if int8 else spec.num_parameters * itemsize) // group.size


class CausalLM(Target):
    def __init__(
        self, checkpoint: Checkpoint, spec: DecoderSpec, kernels: Kernels, group: Group = ALONE, *, int8: bool = False
    ) -> None:
        self.spec = spec
        self.kernels = kernels
        self.group = group
        self._checkpoint = checkpoint
        self.vocab_size = spec.vocab_size
        self.hidden_size = spec.hidden_size
        self.kv_layers = kv_layers(spec, group)
        load = WeightLoader(Weights(checkpoint), kernels, spec.norm_eps, int8, group)
        # The tables go first, while there is most room for the copy that is being read.
        self.embedding = VocabParallelEmbedding.read(
            load.unquantised, "embed_tokens", spec.vocab_size, spec.hidden_size
        )
        self.head = self._load_head(load)
        self._heads = {int8: self.head}  # by whether it is quantised
        self.norm = load.norm("norm", spec.hidden_size)
        with tqdm(range(spec.num_layers), f"Loading {checkpoint.name}", unit="layer", leave=False, disable=None) as bar:
            layers = [DecoderLayer(load, spec, index) for index in bar]
        load.weights.skip(*(f"layers.{spec.num_layers + module}." for module in range(spec.num_mtp_layers)))
        load.weights.check_all_read()
        self._run_layers = kernels.fuse(partial(_run_layers, RotaryEmbedding(kernels, spec), layers))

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

    def lend_head(self, int8: bool) -> VocabParallelEmbedding:
        if int8 not in self._heads:
            load = WeightLoader(Weights(self._checkpoint), self.kernels, self.spec.norm_eps, int8, self.group)
            self._heads[int8] = self._load_head(load)
        return self._heads[int8]

    def move_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        self.kernels.copy_kv(caches, sources, destinations)

    def _load_head(self, load: WeightLoader) -> VocabParallelEmbedding:
        # As in transformers, a stored head that differs from the embedding outranks the config.
        tied = self.spec.tied_embeddings and (
            "lm_head.weight" not in load.weights or self.embedding.equals(load, "lm_head")
        )
        if tied and not load.int8:
            return self.embedding
        return VocabParallelEmbedding.read(
            load, "embed_tokens" if tied else "lm_head", self.vocab_size, self.hidden_size
        )


def _run_layers(
    rope: RotaryEmbedding,
    layers: Sequence[DecoderLayer],
    x: Tensor,
    layout: AttentionLayout,
    caches: Sequence[KvCache],
    taps: Sequence[int],
) -> tuple[Tensor, ...]:
    """The last layer's output, then the taps."""
    rotary = rope(layout)
    tapped = {0: x}
    for depth, (layer, cache) in enumerate(zip(layers, caches, strict=True), 1):
        x = layer(x, rotary, cache, layout)
        if depth in taps:
            tapped[depth] = x
    return x, *(tapped[tap] for tap in taps)
