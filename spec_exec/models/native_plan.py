"""`NativePlan`: checks the options and sizes the memory of a native target, before its weights are loaded."""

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


class NativePlan(TargetPlan):
    """The plan to load a checkpoint as a `CausalLM`."""

    runs_on = "native code"
    spec: DecoderSpec

    def __init__(self, checkpoint: Checkpoint, args: LlmArgs) -> None:
        self.spec = read_decoder_spec(checkpoint)
        self.supports_trees = not self.spec.state_layers(ranks=1)  # a state follows one chain
        if not self.supports_trees:
            self.runs_on = "native code with recurrent layers"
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

    def weight_bytes(self, kernels: Kernels, group: Group) -> int:
        return self._sizes(kernels).target_bytes(self.spec) // group.size

    def streamed_bytes(self, kernels: Kernels) -> int:
        return self._sizes(kernels).streamed_bytes(self.spec)

    def kv_bytes_per_token(self, kernels: Kernels, group: Group) -> int:
        return sum(kernels.kv_bytes_per_token(shape) for shape in self.spec.kv_layers(group.size))

    def window_bytes_per_token(self, kernels: Kernels, group: Group) -> int:
        layers = zip(self.spec.kv_layers(group.size), self.spec.kv_windows, strict=True)
        return sum(kernels.kv_bytes_per_token(shape) for shape, window in layers if window)

    def state_layers(self, group: Group) -> tuple[StateShape, ...]:
        return self.spec.state_layers(group.size)

    def loading_bytes(self, kernels: Kernels) -> int:
        return self._sizes(kernels).loading_bytes(self.spec)

    def load(self, kernels: Kernels, group: Group, drafter_bytes: int) -> CausalLM:
        return CausalLM(self._checkpoint, self.spec, kernels, group, weight_format=self._weight_format)

    def _sizes(self, kernels: Kernels) -> WeightSizes:
        dtype = kernels.weight_dtype(self.spec.dtype)
        return WeightSizes(checkpoint=self._checkpoint, dtype=dtype, weight_format=self._weight_format)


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
