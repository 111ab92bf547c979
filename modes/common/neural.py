"""What all modes with a checkpoint share."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters import quarot
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.drafters import NeuralDecodingConfig
from spec_exec.config.speculative import MAX_POOL_MATCH
from spec_exec.distributed.group import ALONE, Group
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.kernels import INT8, UNQUANTISED, Kernels, KvShape, WeightFormat, weight_format_named
from spec_exec.models.layers.linear import Linear
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.modes.interface import Mode, ModeSetup
from spec_exec.modes.sa import SuffixDrafter, default_pool_size

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DrafterPlan:
    """How a drafter's layers will be held: on which ranks, and in which format. It reads no weights until asked."""

    checkpoint: Checkpoint
    spec: DecoderSpec
    kernels: Kernels
    group: Group  # the ranks over which the layers are sharded
    weight_format: WeightFormat

    @property
    def kv_layers(self) -> tuple[KvShape, ...]:
        return self.spec.kv_layers(self.group.size)

    def weight_bytes(self, *, matrices: int, table_rows: int) -> int:
        """Returns the most that each rank holds of `matrices` weights, and of tables, which are never quantised.

        It may be less, because a table that turns out to be the target's is shared.
        """
        dtype = self.kernels.weight_dtype(self.spec.dtype)
        matrix_bytes = self.weight_format.weight_bytes(matrices, dtype)
        table_bytes = UNQUANTISED.weight_bytes(table_rows * self.spec.hidden_size, dtype)
        return (matrix_bytes + table_bytes) // self.group.size

    def open_weights(self) -> WeightLoader:
        return WeightLoader.open(self.checkpoint, self.spec, self.kernels, self.group, self.weight_format)


class NeuralMode(Mode):
    def __init__(self, config: NeuralDecodingConfig, setup: ModeSetup) -> None:
        if setup.route is None:
            raise TypeError(f"{type(self).__name__} must set checkpoint_kind")
        self.route = setup.route
        self.setup = setup
        self.weight_format = _draft_weight_format(config, setup.kernels)
        self._enhancer = enhancer = config.enhancer
        if enhancer and enhancer.enable_global_pool and enhancer.threshold > MAX_POOL_MATCH:
            raise ConfigError(
                f"speculative_config.sa_config.threshold is {enhancer.threshold}, but the global pool matches at most "
                f"{MAX_POOL_MATCH} tokens. Lower it."
            )

    def create_host_drafter(self) -> SuffixDrafter | None:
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
        )

    def neighbouring_layer_ids(self) -> Iterator[list[int]]:
        """The taps one layer earlier, and one later, as `target_layer_ids`."""
        for shift in (-1, 1):
            if all(0 <= tap + shift <= self.setup.spec.num_layers for tap in self.needs.taps):
                yield [tap + shift - 1 for tap in self.needs.taps]


def load_tap_projection(
    load: WeightLoader,
    taps: Sequence[int],
    target_size: int,
    size: int,
    name: str = "fc",
    rotation: Tensor | None = None,
) -> Linear:
    """A `rotation` goes into what has just been read, before that is quantised, and so never twice."""
    key = f"{name}.weight"
    if key in load.weights and (width := load.weights.shape(key)[-1]) != len(taps) * target_size:
        raise CheckpointError(
            f"The {key} of {load.weights.name} takes {width} features, but {len(taps)} target_layer_ids at the "
            f"target's hidden_size ({target_size}) make {len(taps) * target_size}. Check the layer ids and the target."
        )
    weight = load.weights.read(key, size, len(taps) * target_size)
    if rotation is not None:
        weight = quarot.fold(weight, rotation)
    return Linear(load.kernels, [name], weight, load.weight_format)


def _draft_weight_format(config: NeuralDecodingConfig, kernels: Kernels) -> WeightFormat:
    """Returns the format of the drafter's matrices. Drafts are verified, so quantising them costs no exactness."""
    if config.draft_quantization == "auto":
        return INT8 if kernels.supports(INT8) and kernels.dtype is not torch.float32 else UNQUANTISED
    weight_format = weight_format_named(config.draft_quantization)
    if not kernels.supports(weight_format):
        raise ConfigError(
            f"speculative_config.draft_quantization: the {kernels.name} kernels have no {weight_format.name}; use auto"
        )
    return weight_format
