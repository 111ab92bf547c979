"""`NativePlan`: checks the options and sizes the memory of a native target, before its weights are loaded."""

import logging

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.llm_args import LlmArgs
from spec_exec.distributed.group import Group
from spec_exec.errors import ConfigError
from spec_exec.kernels import Kernels, StateShape, weight_format_named
from spec_exec.models.causal_lm import CausalLM
from spec_exec.models.sizes import WeightSizes
from spec_exec.models.target import TargetPlan
from spec_exec.models.tensor_check import check_tensors

logger = logging.getLogger(__name__)

_SLOW_TO_LOAD_BYTES = 8 << 30  # from this size on, a checkpoint's tensors are checked before any is loaded


class NativePlan(TargetPlan):
    """The plan to load a checkpoint as a `CausalLM`."""

    runs_on = "native code"
    spec: DecoderSpec

    def __init__(self, checkpoint: Checkpoint, args: LlmArgs) -> None:
        self.spec = read_decoder_spec(checkpoint)
        self.supports_fp8_cache = not self.spec.caches_entries
        if self.spec.state_layers(ranks=1):  # a state follows one chain
            self.supports_trees = False
            self.runs_on = "native code with recurrent layers"
        if self.spec.caches_entries:  # and so does a choice among entries, or a group that is compressed
            self.supports_trees = False
            self.runs_on = "native code with sparse attention"
        self._checkpoint = checkpoint
        self._weight_format = weight_format_named(args.quantization)
        stored_format = checkpoint.quantisation()
        if self._weight_format.is_quantised and stored_format is not None:
            raise ConfigError(
                f"quantization: {checkpoint.name} is already quantised ({stored_format}), and rounding it again to "
                f"{args.quantization} would lose accuracy. Remove it, or name the model's 16-bit checkpoint."
            )
        if args.device_map is not None:
            raise ConfigError(
                f"device_map: is for models that run on transformers, and {checkpoint.name} runs on native code. "
                "Spread it with tensor_parallel_size."
            )
        _check_shards_over(self.spec, args.tensor_parallel_size)
        self._expert_parallel_size = _expert_parallel_size(self.spec, args)

    def weight_bytes(self, kernels: Kernels, group: Group) -> int:
        return self._sizes(kernels, group.size).target_bytes(self.spec)

    def streamed_bytes(self, kernels: Kernels) -> int:
        return self._sizes(kernels).streamed_bytes(self.spec)

    def page_bytes(self, kernels: Kernels, group: Group, page_size: int) -> int:
        return sum(kernels.kv_bytes_per_page(shape, page_size) for shape in self.spec.kv_layers(group.size))

    def window_page_bytes(self, kernels: Kernels, group: Group, page_size: int) -> int:
        layers = zip(self.spec.kv_layers(group.size), self.spec.kv_windows, strict=True)
        return sum(kernels.kv_bytes_per_page(shape, page_size) for shape, window in layers if window)

    @property
    def window(self) -> int:
        return max((window or 0 for window in self.spec.kv_windows), default=0)

    def state_layers(self, group: Group) -> tuple[StateShape, ...]:
        return self.spec.state_layers(group.size)

    def loading_bytes(self, kernels: Kernels) -> int:
        return self._sizes(kernels).loading_bytes(self.spec)

    def checks_tensors_first(self, kernels: Kernels) -> bool:
        return self._sizes(kernels).target_bytes(self.spec) >= _SLOW_TO_LOAD_BYTES

    def load(self, kernels: Kernels, group: Group, drafter_bytes: int) -> CausalLM:
        if self.checks_tensors_first(kernels):
            check_tensors(self._checkpoint, self.spec)
        return CausalLM(
            self._checkpoint,
            self.spec,
            kernels,
            group,
            weight_format=self._weight_format,
            expert_parallel_size=self._expert_parallel_size,
        )

    def _sizes(self, kernels: Kernels, ranks: int = 1) -> WeightSizes:
        dtype = kernels.weight_dtype(self.spec.dtype)
        return WeightSizes(checkpoint=self._checkpoint, dtype=dtype, weight_format=self._weight_format, ranks=ranks)


def _check_shards_over(spec: DecoderSpec, ranks: int) -> None:
    for layer in spec.layers:
        attention = layer.attention
        if not attention.shards_over(ranks):
            heads = attention.num_attention_heads
            choices = [str(size) for size in range(1, heads + 1) if spec.shards_over(size)]
            raise ConfigError(
                f"tensor_parallel_size: the model's {heads} heads ({attention.num_key_value_heads} for KV) do not "
                f"divide among {ranks} ranks. Choose from {', '.join(choices)}."
            )


def _expert_parallel_size(spec: DecoderSpec, args: LlmArgs) -> int:
    """Returns into how many sets the experts are divided.

    A size that cannot apply gets a warning, so that option files of release 0.1.0, which ignored it, keep working. It
    is an error for sparse attention on several ranks, which that release could not run.
    """
    ranks = args.tensor_parallel_size
    ranks_per_set = max(0, args.moe_tensor_parallel_size or 0)  # 0 if it is left open, which -1 also says
    num_sets = max(0, args.moe_expert_parallel_size or 0) or max(1, ranks // (ranks_per_set or ranks))
    num_experts = max((layer.experts.num_experts for layer in spec.layers if layer.experts), default=0)
    if ranks % num_sets != 0:
        problem = f"{num_sets} does not divide tensor_parallel_size, which is {ranks}"
    elif ranks_per_set and num_sets * ranks_per_set != ranks:
        problem = f"{num_sets} times moe_tensor_parallel_size ({ranks_per_set}) is not tensor_parallel_size ({ranks})"
    elif num_sets > 1 and num_experts == 0:
        problem = "the model has no experts"
    elif num_experts % num_sets != 0:
        problem = f"{num_sets} does not divide the model's {num_experts} experts"
    else:
        return num_sets
    if ranks > 1 and num_experts > 0 and spec.caches_entries:
        choices = [str(size) for size in range(1, ranks + 1) if ranks % size == 0 and num_experts % size == 0]
        raise ConfigError(f"moe_expert_parallel_size: {problem}. Give it alone, as one of {', '.join(choices)}.")
    logger.warning("moe_expert_parallel_size has no effect, since %s.", problem)
    return 1
