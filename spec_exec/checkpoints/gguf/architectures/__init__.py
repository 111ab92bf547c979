"""The architectures of GGUF. Each has a reader for its keys, and a `TensorMapper` for its tensors.

To read another, add those two and a line in `ARCHITECTURES`. Its family must be in `NATIVE_FAMILIES`.
"""

from collections.abc import Callable
from typing import NamedTuple

from spec_exec.checkpoints.gguf.architectures import deepseek, gemma, gpt_oss, llama, olmo, phi, qwen, qwen3_next
from spec_exec.checkpoints.gguf.architectures.common import Config
from spec_exec.checkpoints.gguf.header import Header
from spec_exec.checkpoints.gguf.metadata import Metadata
from spec_exec.checkpoints.gguf.tensors import TensorMapper
from spec_exec.errors import CheckpointError


class Architecture(NamedTuple):
    """How the files with one `general.architecture` are read."""

    read: Callable[[Metadata, Header], Config]  # returns the config's keys that `read_decoder` does not
    mapper: type[TensorMapper] = TensorMapper
    overflows_float16: bool = False  # its activations are too large for that, even where its weights are stored in it


ARCHITECTURES = {
    "deepseek2": Architecture(deepseek.read_deepseek2, deepseek.DeepseekMapper),
    "gemma3": Architecture(gemma.read_gemma3, gemma.Gemma3Mapper, overflows_float16=True),
    "gemma4": Architecture(gemma.read_gemma4, gemma.Gemma4Mapper, overflows_float16=True),
    "glm4moe": Architecture(deepseek.read_glm4_moe, deepseek.DeepseekMapper),
    "gpt-oss": Architecture(gpt_oss.read_gpt_oss, gpt_oss.GptOssMapper, overflows_float16=True),
    "granite": Architecture(llama.read_granite, llama.LlamaMapper),
    "llama": Architecture(llama.read_llama, llama.LlamaMapper),
    "mistral3": Architecture(llama.read_mistral3, llama.LlamaMapper),
    "olmo2": Architecture(olmo.read_olmo2, olmo.OlmoMapper),
    "phi3": Architecture(phi.read_phi3, phi.PhiMapper),
    "qwen2": Architecture(qwen.read_qwen2),
    "qwen3": Architecture(qwen.read_qwen3),
    "qwen35": Architecture(qwen3_next.read_dense, qwen3_next.Qwen35Mapper),
    "qwen35moe": Architecture(qwen3_next.read_moe, qwen3_next.Qwen35Mapper),
    "qwen3moe": Architecture(qwen.read_qwen3_moe),
    "qwen3next": Architecture(qwen3_next.read_moe, qwen3_next.Qwen3NextMapper),
    "qwen3vl": Architecture(qwen.read_qwen3_vl),
    "qwen3vlmoe": Architecture(qwen.read_qwen3_vl_moe),
    "smollm3": Architecture(llama.read_smollm3, llama.LlamaMapper),
}


def architecture_of(metadata: Metadata) -> Architecture:
    """Returns the architecture of a file, and refuses one that cannot run."""
    if metadata.get("general.type", str) == "adapter":
        raise CheckpointError(
            f"{metadata.model_name} is a GGUF adapter, which cannot be read. Use its PEFT checkpoint."
        )
    name = metadata.require("general.architecture", str)
    if name not in ARCHITECTURES:
        raise CheckpointError(
            f"{metadata.model_name} has the GGUF architecture {name}, and only {', '.join(ARCHITECTURES)} "
            "can run from GGUF. Use the model's safetensors checkpoint."
        )
    return ARCHITECTURES[name]
