"""The base of the modes whose drafter is a neural network: it decides how the weights are sharded and quantised."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters import quarot
from spec_exec.checkpoints.layer_spec import MatrixSpec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.drafters import NeuralDecodingConfig
from spec_exec.config.speculative import MAX_POOL_MATCH
from spec_exec.distributed.group import ALONE, Group
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.kernels import INT8, UNQUANTISED, Kernels, KvShape, StateShape, WeightFormat, weight_format_named
from spec_exec.kernels.quantised import QuantisedMatrix
from spec_exec.models.causal_lm import CausalLM
from spec_exec.models.layers.linear import Linear
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.matrices import widen
from spec_exec.models.sizes import WeightSizes
from spec_exec.models.tables import TablesLoader, borrow_tables, load_drafter_tables
from spec_exec.models.target import Target
from spec_exec.models.tensor_check import open_shapes
from spec_exec.modes.common.suffix_drafter import SuffixDrafter, default_pool_size
from spec_exec.modes.interface import Mode, ModeSetup

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DrafterPlan:
    """How a drafter's layers will be held: on which ranks, and in which format. It reads no weights until asked."""

    checkpoint: Checkpoint
    spec: DecoderSpec
    kernels: Kernels
    group: Group  # the ranks over which the layers are sharded
    weight_format: WeightFormat  # to which floats are rounded
    is_in_target_checkpoint: bool

    @property
    def kv_layers(self) -> tuple[KvShape, ...]:
        return self.spec.kv_layers(self.group.size)

    @property
    def state_layers(self) -> tuple[StateShape, ...]:
        return self.spec.state_layers(self.group.size)

    def weight_bytes(self, matrices: Iterable[MatrixSpec]) -> int:
        """Returns the most that each rank holds of these matrices.

        It may be less, because a table that turns out to be the target's is shared.
        """
        return self._sizes().held_bytes(matrices)

    def language_model_bytes(self) -> int:
        """Returns the size of what `load_language_model` loads, on each rank."""
        sizes = self._sizes()
        return sizes.borrower_bytes(self.spec) if self.is_in_target_checkpoint else sizes.drafter_bytes(self.spec)

    def load_language_model(self, target: Target | None) -> CausalLM:
        """Loads a drafter that is a whole language model. A copy of the `target` shares its tables."""
        load_tables: TablesLoader = load_drafter_tables
        if target is not None and self.is_in_target_checkpoint:
            load_tables = partial(borrow_tables, target)
        return CausalLM(
            self.checkpoint,
            self.spec,
            self.kernels,
            self.group,
            weight_format=self.weight_format,
            load_tables=load_tables,
        )

    def open_weights(self) -> WeightLoader:
        return WeightLoader.open(self.checkpoint, self.spec, self.kernels, self.group, self.weight_format)

    def open_shapes(self) -> WeightLoader:
        """Returns a loader for `Mode.check_tensors`. The layers that it builds have no values, and cannot run."""
        return open_shapes(self.checkpoint, self.spec)

    def _sizes(self) -> WeightSizes:
        dtype = self.kernels.weight_dtype(self.spec.dtype)
        return WeightSizes(
            checkpoint=self.checkpoint, dtype=dtype, weight_format=self.weight_format, ranks=self.group.size
        )


class NeuralMode(Mode):
    """A mode that loads its drafter from a checkpoint. A subclass must set `checkpoint_kind`.

    Any of them may have the *enhancer*: a suffix automaton, whose drafts may replace the network's after a long match.
    """

    weight_format: WeightFormat

    def __init__(self, config: NeuralDecodingConfig, setup: ModeSetup) -> None:
        if setup.route is None:
            raise TypeError(f"{type(self).__name__} must set checkpoint_kind")
        self.route = setup.route
        self.setup = setup
        self.weight_format = _draft_weight_format(config, self.route.checkpoint, setup.kernels)

        enhancer = config.enhancer
        if enhancer and enhancer.enable_global_pool and enhancer.threshold > MAX_POOL_MATCH:
            raise ConfigError(
                f"speculative_config.sa_config.threshold is {enhancer.threshold}, but the global pool matches at most "
                f"{MAX_POOL_MATCH} tokens. Lower it."
            )
        self._enhancer = enhancer

    def create_host_drafter(self) -> SuffixDrafter | None:
        """Returns the enhancer, if the config asks for it."""
        if self._enhancer is None:
            return None
        pool_size = default_pool_size(self.setup) if self._enhancer.enable_global_pool else 0
        return SuffixDrafter(max_match=None, pool_size=pool_size, min_match=self._enhancer.threshold)

    def plan_drafter(self, spec: DecoderSpec) -> DrafterPlan:
        """Returns the plan for these layers. They are sharded over the target's ranks, if their heads divide."""
        group = self.setup.group
        if not spec.shards_over(group.size):
            attention = next(layer.attention for layer in spec.layers if not layer.attention.shards_over(group.size))
            logger.warning(
                "The drafter's %d heads (%d for KV) do not divide among %d ranks, so each runs all of its layers.",
                attention.num_attention_heads,
                attention.num_key_value_heads,
                group.size,
            )
            group = ALONE
        return DrafterPlan(
            checkpoint=self.route.checkpoint,
            spec=spec,
            kernels=self.setup.kernels,
            group=group,
            weight_format=self.weight_format,
            is_in_target_checkpoint=self.route.checkpoint is self.setup.checkpoint,
        )

    def neighbouring_layer_ids(self) -> Iterator[list[int]]:
        """Yields the `target_layer_ids` that move every tap one layer earlier, and then one later, where those exist.

        Exporters count layers in two ways, so these are the likeliest corrections for `Mode.alternatives` to offer.
        """
        for shift in (-1, 1):
            taps = [tap + shift for tap in self.needs.taps]
            if all(0 <= tap <= self.setup.spec.num_layers for tap in taps):
                yield [tap - 1 for tap in taps]  # tap t is the output of layer t - 1


def load_tap_projection(
    load: WeightLoader,
    taps: Sequence[int],
    target_size: int,
    size: int,
    name: str = "fc",
    rotation: Tensor | None = None,
) -> Linear:
    """Loads the matrix that projects the joined `taps`, of `target_size` features each, onto `size` features.

    A QuaRot `rotation` is folded into the freshly read weights, before they are quantised, so it never applies twice.
    Weights that are stored quantised have to be widened for that, and then stay floats.
    """
    key = f"{name}.weight"
    in_features = len(taps) * target_size
    if key in load.weights:
        stored_features = load.weights.shape(key)[-1]
        if stored_features != in_features:
            raise CheckpointError(
                f"The {key} of {load.weights.name} takes {stored_features} features, but {len(taps)} target_layer_ids "
                f"at the target's hidden_size ({target_size}) make {in_features}. Check the layer ids and the target."
            )

    weight = load.weights.read_matrix(key, size, in_features)
    weight_format = load.weight_format
    if rotation is not None:
        if isinstance(weight, QuantisedMatrix):
            weight_format = UNQUANTISED
        weight = quarot.fold(widen(weight), rotation)
    return Linear(load.kernels, [name], weight, weight_format)


def _draft_weight_format(config: NeuralDecodingConfig, checkpoint: Checkpoint, kernels: Kernels) -> WeightFormat:
    """Returns the format to which the drafter's floats are rounded. Drafts are verified, so that costs no exactness."""
    if config.draft_quantization == "auto":
        if kernels.multiplies_quantised and kernels.dtype is not torch.float32:
            return INT8
        return UNQUANTISED

    weight_format = weight_format_named(config.draft_quantization)
    stored_format = checkpoint.quantisation()
    if weight_format.is_quantised and stored_format is not None:
        raise ConfigError(
            f"speculative_config.draft_quantization: {checkpoint.name} is already quantised ({stored_format}), and is "
            f"never rounded again to {weight_format.name}. Use auto, which keeps its quantised weights as stored."
        )
    return weight_format
