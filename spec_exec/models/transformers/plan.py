"""Plans a transformers target from its config alone: its spec, its memory, and the options that it cannot serve."""

import logging
from collections.abc import Iterable
from typing import Any

import torch

from spec_exec import host
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.target_spec import MODEL_DTYPES, TargetSpec
from spec_exec.checkpoints.transformers_config import known_as, parse_config, reading_config
from spec_exec.config.llm_args import LlmArgs
from spec_exec.distributed.group import Group
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.kernels import Kernels
from spec_exec.models.target import TargetPlan
from spec_exec.models.transformers import memory
from spec_exec.models.transformers.decoder import can_roll_back_states
from spec_exec.models.transformers.loading import load_model
from spec_exec.models.transformers.target import TransformersTarget

logger = logging.getLogger(__name__)

_UNSTATED_POSITIONS = 1 << 17  # for a recurrent model, which has no limit
# The layer types whose cache is a recurrent or compressed state, from which a token cannot simply be cut off.
_STATEFUL_LAYERS = {"linear_attention", "compressed_sparse_attention", "heavily_compressed_attention"}


class TransformersPlan(TargetPlan):
    """What is known of a transformers target before its weights are fetched."""

    runs_on = "transformers"
    is_native = False
    supports_trees = False
    supports_graphs = False

    def __init__(self, checkpoint: Checkpoint, args: LlmArgs, why_not_native: str) -> None:
        checkpoint.check_readable()
        self._checkpoint = checkpoint
        self._args = args

        with reading_config(checkpoint.name):
            self._model_class, self._config = _causal_model(checkpoint)
            text_config = self._config.get_text_config(decoder=True)  # of a multimodal model, its language model's
            self.spec = _target_spec(self._config, text_config, is_quantised=checkpoint.quantisation() is not None)
            self._cached_features = memory.cached_features(text_config)
            with torch.device("meta"):  # builds the model without allocating its weights
                self._num_parameters: int = self._model_class(self._config).num_parameters()

        why = f"{checkpoint.name} ({checkpoint.config['model_type']}) runs on transformers"
        if args.tensor_parallel_size > 1:
            raise ConfigError(f"tensor_parallel_size: {why}, which has one rank. Spread its layers with device_map.")
        if args.quantization:
            raise ConfigError(f"quantization: {why}, which holds only floats here. Remove it.")
        if (args.moe_expert_parallel_size or 1) > 1:
            logger.warning("moe_expert_parallel_size has no effect, since %s.", why)

        layer_types = set(getattr(text_config, "layer_types", None) or ())
        if layer_types & _STATEFUL_LAYERS and not can_roll_back_states():
            self.why_no_rollback = "that needs a newer transformers, such as 5.27"
        self.notice = (
            f"{why}, as {why_not_native}. That gives up batched passes, prefix reuse, CUDA graphs, trees, "
            "tensor parallelism, quantised weights, and exactness: unless dtype is float32, speculation may tip a "
            "near tie."
        )
        stored_format = checkpoint.quantisation()
        if stored_format is not None:
            dtype = self.spec.dtype if args.dtype == "auto" else getattr(torch, args.dtype)
            self.notice += (
                f" Its weights ({stored_format}) are widened to {str(dtype).removeprefix('torch.')}, "
                f"and then take {host.format_bytes(self._num_parameters * dtype.itemsize)}."
            )

    def weight_bytes(self, kernels: Kernels, group: Group) -> int:
        return self._num_parameters * kernels.dtype.itemsize

    def streamed_bytes(self, kernels: Kernels) -> int:
        return 0  # not known

    def page_bytes(self, kernels: Kernels, group: Group, page_size: int) -> int:
        return page_size * self._cached_features * kernels.dtype.itemsize

    def reachable_bytes(self, on_device: int) -> int:
        device_map = self._args.device_map
        if not device_map:
            return on_device
        ample_disk_bytes = 2 * self._num_parameters * torch.float32.itemsize  # so that the disk is never the limit
        return memory.reachable_bytes(device_map, ample_disk_bytes)

    def load(self, kernels: Kernels, group: Group, drafter_bytes: int) -> TransformersTarget:
        kernels.torch_threads = self._args.num_threads or host.usable_cores()  # torch does most of the work here
        placement = memory.placement(self._args.device_map, kernels.device, drafter_bytes)
        model = load_model(self._model_class, self._config, self._checkpoint, dtype=kernels.dtype, placement=placement)
        return TransformersTarget(model, self._checkpoint.name, self.spec, kernels)


def _causal_model(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """Returns transformers' class for a checkpoint, and the config object that it takes.

    It refuses a checkpoint that is not a causal language model, or a multimodal model with one inside.
    """
    import transformers

    family = str(checkpoint.config.get("model_type"))
    declared = checkpoint.config.get("architectures")
    class_name = _causal_class_name(known_as(family), declared or ())
    if class_name is not None:
        config = parse_config(checkpoint.config)
        if not config.is_encoder_decoder:
            model_class = getattr(transformers, class_name)
            if not isinstance(config, model_class.config_class):  # the class is only a multimodal model's text part
                config = config.get_text_config()
            return model_class, config
    raise CheckpointError(
        f"{checkpoint.name} has the architecture {declared} (model_type {family}), which is not a causal language "
        f"model that transformers {transformers.__version__} has. Code in a checkpoint is never run. Use another "
        "model, or for a new family upgrade transformers."
    )


def _causal_class_name(family: str, architectures: Iterable[str]) -> str | None:
    """Returns the name of the family's class for generating text.

    The result is None if there is none, or if the checkpoint declares another use of the family, such as a classifier.
    """
    from transformers.models.auto import modeling_auto as auto

    name = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)
    if name is None:
        name = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family)
    if name is None:
        return None
    generates_text = all(each == name or each.endswith("ForConditionalGeneration") for each in architectures)
    return str(name) if generates_text else None


def _target_spec(config: Any, text_config: Any, *, is_quantised: bool) -> TargetSpec:
    """Returns what the executor and the drafters need to know of the model's shape."""
    stated_dtypes = [dtype for dtype in (config.dtype, text_config.dtype) if dtype in MODEL_DTYPES]
    default_dtype = torch.bfloat16 if is_quantised else torch.float32
    return TargetSpec(
        vocab_size=text_config.vocab_size,
        hidden_size=text_config.hidden_size,
        windows=(None,) * text_config.num_hidden_layers,  # the model applies any sliding windows itself
        max_positions=_max_positions(text_config),
        dtype=stated_dtypes[0] if stated_dtypes else default_dtype,
        streams=getattr(text_config, "hc_mult", 1),
    )


def _max_positions(config: Any) -> int:
    """Returns the length of the longest text that the model is given.

    With LongRoPE that is the original length. A longer text changes all positions, so a token would depend on chunking.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None) or _UNSTATED_POSITIONS
