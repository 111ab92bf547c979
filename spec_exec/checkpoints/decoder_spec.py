"""The description of a whole decoder, whichever family's config.json it came from: its layers and its two tables."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from spec_exec.checkpoints.layer_spec import CacheSpec, DeltaNetSpec, LayerSpec, MatrixSpec
from spec_exec.checkpoints.released_fields import ReleasedFields
from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.kernels import KvShape, StateShape


@dataclass(frozen=True, kw_only=True)
class DecoderSpec(ReleasedFields, TargetSpec):
    """A native target, or the layers of a drafter. The files in `families/` build it."""

    layers: tuple[LayerSpec, ...]
    norm_eps: float
    norm_offset: float = 0.0  # a norm's gain is its stored weight plus this
    tied_embeddings: bool
    embedding_name: str = "embed_tokens"
    head_name: str = "lm_head"
    embedding_scale: float | None = None
    logit_scale: float | None = None
    logit_cap: float | None = None  # logits become `cap * tanh(logits / cap)`
    # The multi-token prediction modules that are stored after the last layer, and the layer that each of them has.
    num_mtp_layers: int = 0
    mtp_layer: LayerSpec | None = None
    other_parts: tuple[str, ...] = ()  # prefixes of tensors that are not the language model's, such as a vision tower
    allows_surplus: bool = False  # a tensor that nothing explains gets only a warning
    respellings: tuple[tuple[str, str], ...] = ()  # as `Weights` takes them
    # These two follow from the layers.
    windows: tuple[int | None, ...] = field(init=False)
    streams: int = field(init=False)

    def __post_init__(self) -> None:
        streams = [layer.hyper_connections.hc_mult for layer in self.layers if layer.hyper_connections]
        object.__setattr__(self, "streams", max(streams, default=1))
        object.__setattr__(self, "windows", tuple(layer.attention.window for layer in self.layers))

    @property
    def has_hyper_connections(self) -> bool:
        return any(layer.hyper_connections for layer in self.layers)

    @property
    def caches_entries(self) -> bool:
        """Whether its attention is sparse, and so caches the entries of `kernels/sparse.py`."""
        return any(shape.ratio for shape in self.kv_layers(ranks=1))

    @property
    def layer_parameters(self) -> int:
        """The size of the matrices in all the layers. Norms and biases are too small to matter."""
        return sum(matrix.count * matrix.num_weights for matrix in self.layer_matrices())

    @property
    def num_parameters(self) -> int:
        """The size of all the matrices, with the embedding and the head."""
        num_tables = 1 if self.tied_embeddings else 2
        return num_tables * self.vocab_size * self.hidden_size + self.layer_parameters

    @property
    def active_parameters(self) -> int:
        """How many parameters one token is multiplied by: neither the embedding, nor the experts that it skips."""
        head = self.vocab_size * self.hidden_size
        return head + sum(matrix.active_count * matrix.num_weights for matrix in self.layer_matrices())

    def layer_matrices(self, prefix: str = "layers") -> list[MatrixSpec]:
        """Returns the matrices of all the layers, which are stored as `prefix.0`, `prefix.1` and so on."""
        matrices = []
        for index, layer in enumerate(self.layers):
            matrices += layer.matrices(f"{prefix}.{index}", self.hidden_size)
            if size := layer.per_layer_input_size:  # each layer has a slice of these two
                table = MatrixSpec("embed_tokens_per_layer", self.vocab_size * size, may_be_rounded=False)
                matrices.append(replace(table, active_count=0))
                matrices.append(MatrixSpec("per_layer_model_projection", self.hidden_size * size))
        return matrices

    def shards_over(self, ranks: int) -> bool:
        """Returns whether the heads of every layer divide among this many ranks."""
        return all(layer.attention.shards_over(ranks) for layer in self.layers)

    def kv_layers(self, ranks: int) -> tuple[KvShape, ...]:
        """Returns what each paged cache holds on each of this many ranks. A layer may have none, one or several."""
        return tuple(cache.shape for cache in self._caches(ranks))

    @property
    def kv_windows(self) -> tuple[int | None, ...]:
        """The sliding window of each of `kv_layers`."""
        return tuple(cache.window for cache in self._caches(ranks=1))

    def state_layers(self, ranks: int) -> tuple[StateShape, ...]:
        """Returns what each recurrent layer keeps for a request, on each of this many ranks."""
        attentions = [layer.attention for layer in self.layers]
        return tuple(each.state_shape(ranks) for each in attentions if isinstance(each, DeltaNetSpec))

    def cache_slices(self) -> list[slice]:
        """Returns the caches that each layer uses, if those of `kv_layers` are followed by those of `state_layers`."""
        next_cache = 0
        next_state = len(self.kv_windows)
        slices: list[slice] = []
        for layer in self.layers:
            if layer.is_recurrent:
                slices.append(slice(next_state, next_state + 1))
                next_state += 1
            elif layer.kv_source is not None:
                slices.append(slices[layer.kv_source])
            else:
                slices.append(slice(next_cache, next_cache + len(layer.attention.caches(ranks=1))))
                next_cache = slices[-1].stop
        return slices

    def _caches(self, ranks: int) -> list[CacheSpec]:
        return [cache for layer in self.layers for cache in layer.attention.caches(ranks)]

    def with_layers(self, layers: Iterable[LayerSpec]) -> Self:
        return replace(self, layers=tuple(layers))

    def with_windows(self, windows: Iterable[int | None]) -> Self:
        """Returns a copy whose layers have these sliding windows."""
        pairs = zip(self.layers, windows, strict=True)
        return self.with_layers(layer.with_attention(window=window) for layer, window in pairs)
