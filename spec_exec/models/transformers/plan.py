"""What is known of a transformers target before its weights are fetched."""

from typing import Any

import torch

from spec_exec import host
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.target_spec import MODEL_DTYPES, TargetSpec
from spec_exec.checkpoints.transformers_config import parse_config, reading_config
from spec_exec.config.llm_args import LlmArgs
from spec_exec.distributed.group import Group
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.kernels import Kernels
from spec_exec.models.target import TargetPlan
from spec_exec.models.transformers import memory
from spec_exec.models.transformers.decoder import keeps_states
from spec_exec.models.transformers.loading import load_model
from spec_exec.models.transformers.target import TransformersTarget

_UNSTATED_POSITIONS = 1 << 17  # for a recurrent model, which has no limit
_STATEFUL_LAYERS = {"linear_attention", "compressed_sparse_attention", "heavily_compressed_attention"}


class TransformersPlan(TargetPlan):
    runs_on = "transformers"
    supports_trees = supports_graphs = False

    def __init__(self, checkpoint: Checkpoint, args: LlmArgs) -> None:
        checkpoint.check_readable()
        self._checkpoint = checkpoint
        self._args = args
        with reading_config(checkpoint.name):
            self._class, self._config = _causal_model(checkpoint)
            text = self._config.get_text_config(decoder=True)
            stated = [each.dtype for each in (self._config, text) if each.dtype in MODEL_DTYPES]
            self.spec = TargetSpec(
                vocab_size=text.vocab_size,
                hidden_size=text.hidden_size,
                windows=(None,) * text.num_hidden_layers,
                max_positions=_max_positions(text),
                dtype=stated[0] if stated else torch.float32,
                streams=getattr(text, "hc_mult", 1),
            )
            self._cached_features = memory.cached_features(text)
            with torch.device("meta"):
                self._num_parameters: int = self._class(self._config).num_parameters()
        why = f"{checkpoint.name} ({checkpoint.config['model_type']}) runs on transformers"
        if args.tensor_parallel_size > 1:
            raise ConfigError(f"tensor_parallel_size: {why}, which has one rank. Spread its layers with device_map.")
        if args.quantization:
            raise ConfigError(f"quantization: {why}, which has no int8 here. Remove it.")
        if _STATEFUL_LAYERS & {*(getattr(text, "layer_types", None) or ())} and not keeps_states():
            self.why_no_rollback = "that needs a newer transformers, such as 5.27"
        self.notice = (
            f"{why}, as it has no native code. That gives up batched passes, prefix reuse, CUDA graphs, trees, "
            "tensor parallelism, int8, and exactness: unless dtype is float32, speculation may tip a near tie."
        )

    def weight_bytes(self, kernels: Kernels, group: Group) -> int:
        return self._num_parameters * kernels.dtype.itemsize

    def streamed_bytes(self, kernels: Kernels) -> int:
        return 0

    def kv_bytes_per_token(self, kernels: Kernels, group: Group) -> int:
        return self._cached_features * kernels.dtype.itemsize

    def reachable_bytes(self, on_device: int) -> int:
        device_map = self._args.device_map
        return (
            memory.reachable_bytes(device_map, 2 * self._num_parameters * torch.float32.itemsize)
            if device_map
            else on_device
        )

    def load(self, kernels: Kernels, group: Group, drafter_bytes: int) -> TransformersTarget:
        kernels.torch_threads = self._args.num_threads or host.usable_cores()  # torch now does most of the work
        placement = memory.placement(self._args.device_map, kernels.device, drafter_bytes)
        model = load_model(self._class, self._config, self._checkpoint, kernels.dtype, placement)
        return TransformersTarget(model, self._checkpoint.name, self.spec, kernels)


def _causal_model(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """transformers' own class for it, and the config that this takes."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    family = str(checkpoint.config.get("model_type"))
    declared = checkpoint.config.get("architectures")
    name = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family) or auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(
        family
    )
    is_causal = name and all(each == name or each.endswith("ForConditionalGeneration") for each in declared or ())
    if not is_causal or (config := parse_config(checkpoint.config)).is_encoder_decoder:
        raise CheckpointError(
            f"{checkpoint.name} has the architecture {declared} (model_type {family}), which is not a causal language "
            f"model that transformers {transformers.__version__} has. Code in a checkpoint is never run. Use another "
            "model, or for a new family upgrade transformers."
        )
    model_class = getattr(transformers, str(name))
    return model_class, config if isinstance(config, model_class.config_class) else config.get_text_config()


def _max_positions(config: Any) -> int:
    """LongRoPE changes all positions once a text passes the original length, so a token would depend on chunking."""
    if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None) or _UNSTATED_POSITIONS
