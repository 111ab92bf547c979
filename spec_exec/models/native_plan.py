"""The plan of a target whose family has native code."""

from spec_exec.checkpoints.decoder_spec import DecoderSpec, read_decoder_spec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.llm_args import LlmArgs
from spec_exec.distributed.group import Group
from spec_exec.errors import ConfigError
from spec_exec.kernels import Kernels
from spec_exec.models.causal_lm import CausalLM, kv_layers, weight_bytes
from spec_exec.models.target import TargetPlan


class NativePlan(TargetPlan):
    runs_on = "native code"
    spec: DecoderSpec

    def __init__(self, checkpoint: Checkpoint, args: LlmArgs) -> None:
        self.spec = spec = read_decoder_spec(checkpoint)
        self._checkpoint = checkpoint
        self._int8 = bool(args.quantization)
        if args.device_map is not None:
            raise ConfigError(
                f"device_map: is for models that run on transformers, and {checkpoint.name} runs on native code. "
                "Spread it with tensor_parallel_size."
            )
        if not spec.shards_over(args.tensor_parallel_size):
            sizes = [str(size) for size in range(1, spec.num_heads + 1) if spec.shards_over(size)]
            raise ConfigError(
                f"tensor_parallel_size: the model's {spec.num_heads} heads ({spec.num_kv_heads} for KV) do not divide "
                f"among {args.tensor_parallel_size} ranks. Choose from {', '.join(sizes)}."
            )

    def weight_bytes(self, kernels: Kernels, group: Group) -> int:
        return weight_bytes(self.spec, kernels, group, int8=self._int8)

    def streamed_bytes(self, kernels: Kernels) -> int:
        return self.spec.active_parameters * (1 if self._int8 else kernels.weight_dtype(self.spec.dtype).itemsize)

    def kv_bytes_per_token(self, kernels: Kernels, group: Group) -> int:
        return sum(map(kernels.kv_bytes_per_token, kv_layers(self.spec, group)))

    def load(self, kernels: Kernels, group: Group, drafter_bytes: int) -> CausalLM:
        return CausalLM(self._checkpoint, self.spec, kernels, group, int8=self._int8)
