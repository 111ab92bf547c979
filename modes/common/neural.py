"""What all modes with a checkpoint share."""

import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters import quarot
from spec_exec.checkpoints.weights import Weights
from spec_exec.config.drafters import NeuralDecodingConfig
from spec_exec.config.speculative import MAX_POOL_MATCH
from spec_exec.distributed.group import ALONE, Group
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.kernels import Kernels, LinearWeight
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.modes.interface import Mode, ModeSetup
from spec_exec.modes.sa import SuffixDrafter, default_pool_size

logger = logging.getLogger(__name__)


class NeuralMode(Mode):
    def __init__(self, config: NeuralDecodingConfig, setup: ModeSetup) -> None:
        if setup.route is None:
            raise TypeError(f"{type(self).__name__} must set checkpoint_kind")
        self.route = setup.route
        self.setup = setup
        self.group = setup.group
        self.int8 = _wants_int8(config, setup.kernels)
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

    def spread(self, spec: DecoderSpec) -> Group:
        """Settles which ranks share the drafter's layers: the target's, unless its heads do not divide."""
        self.group = self.setup.group if spec.shards_over(self.setup.group.size) else ALONE
        if self.group is not self.setup.group:
            logger.warning(
                "The drafter's %d heads (%d for KV) do not divide among %d ranks, so each runs all of its layers.",
                *(spec.num_heads, spec.num_kv_heads, self.setup.group.size),
            )
        return self.group

    def open_weights(self, spec: DecoderSpec) -> WeightLoader:
        weights = Weights(self.route.checkpoint)
        return WeightLoader(weights, self.setup.kernels, spec.norm_eps, self.int8, self.group, float(spec.is_gated))

    def weight_bytes(self, spec: DecoderSpec, *, matrices: int, table_rows: int) -> int:
        """At most: a table that turns out to be the target's is shared. Tables are never quantised."""
        itemsize = self.setup.kernels.weight_dtype(spec.dtype).itemsize
        return (matrices * (1 if self.int8 else itemsize) + table_rows * spec.hidden_size * itemsize) // self.group.size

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
) -> LinearWeight:
    """A `rotation` goes into what has just been read, before that is quantised, and so never twice."""
    name = f"{name}.weight"
    if name in load.weights and (width := load.weights.shape(name)[-1]) != len(taps) * target_size:
        raise CheckpointError(
            f"The {name} of {load.weights.name} takes {width} features, but {len(taps)} target_layer_ids at the "
            f"target's hidden_size ({target_size}) make {len(taps) * target_size}. Check the layer ids and the target."
        )
    weight = load.weights.read(name, size, len(taps) * target_size)
    return load.kernels.pack(weight if rotation is None else quarot.fold(weight, rotation), int8=load.int8)


def _wants_int8(config: NeuralDecodingConfig, kernels: Kernels) -> bool:
    """Drafts are verified, so quantising a drafter costs no exactness."""
    if config.draft_quantization == "auto":
        return kernels.supports_int8 and kernels.dtype is not torch.float32
    if config.draft_quantization == "int8" and not kernels.supports_int8:
        raise ConfigError(f"speculative_config.draft_quantization: the {kernels.name} kernels have no int8; use auto")
    return config.draft_quantization == "int8"
