"""The model families. Each has one file, which turns its config into a `DecoderSpec`.

To run another family natively, add its file and a line in `NATIVE_FAMILIES`. Gemma 4, Qwen3-Next and DeepSeek-V4 are
not in that table: their targets run on transformers, and their files describe only the layers of their drafters.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families import deepseek_v3, glm, llama, qwen
from spec_exec.checkpoints.families.common import Config
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.transformers_config import parse_config, reading_config
from spec_exec.errors import CheckpointError


class Family(NamedTuple):
    """A family that runs on native code."""

    architecture: str  # what a config.json must list under `architectures`
    read: Callable[[Config], DecoderSpec]  # raises a `ValueError` for a config that cannot run


# By `model_type`.
NATIVE_FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama.read_llama),
    "mistral": Family("MistralForCausalLM", llama.read_mistral),
    "qwen2": Family("Qwen2ForCausalLM", qwen.read_qwen2),
    "qwen3": Family("Qwen3ForCausalLM", qwen.read_qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.read_qwen3_moe),
    "glm4_moe": Family("Glm4MoeForCausalLM", glm.read_glm4_moe),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", deepseek_v3.read_deepseek_v3),
}


def is_native(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.config.get("model_type")) in NATIVE_FAMILIES


def read_decoder_spec(checkpoint: Checkpoint) -> DecoderSpec:
    """Returns the spec of a whole language model, and refuses one that cannot run natively."""
    checkpoint.check_readable()
    raw = checkpoint.config
    model_type = str(raw.get("model_type"))
    family = NATIVE_FAMILIES.get(model_type)
    expected = [family.architecture if family else model_type]
    declared = raw.get("architectures") or expected
    if family is None or declared != expected:
        supported = ", ".join(each.architecture for each in NATIVE_FAMILIES.values())
        raise CheckpointError(
            f"{checkpoint.name} has the architecture {declared} (model_type {model_type}), which cannot run natively. "
            f"Use one of {supported}."
        )
    return decoder_spec(raw, checkpoint.name)


def decoder_spec(raw: dict[str, Any], name: str) -> DecoderSpec:
    """Returns the spec for a raw config.json. It goes by `model_type` alone, so it also serves a drafter's layers."""
    with reading_config(name):
        config = parse_config(raw)
        if config.hidden_act != "silu":
            raise ValueError(f"hidden_act is {config.hidden_act}, and only silu is supported.")
        return NATIVE_FAMILIES[config.model_type].read(config)
