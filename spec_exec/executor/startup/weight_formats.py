"""Squares `quantization` and `draft_quantization` with what a checkpoint holds, and names the format that results.

Here those options round floating-point weights as they load. In vLLM and TensorRT-LLM they name the format that a
checkpoint is in already, and such a name is accepted if it is true.
"""

import re

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.errors import ConfigError
from spec_exec.kernels import INT4, INT8, WeightFormat

ROUNDED_FORMATS = (INT8.name, INT4.name)  # those that can be made while loading

# Words of other engines' names that pick a kernel or a layout, and so say nothing of what a checkpoint is.
_KERNEL_WORDS = {"marlin", "bitblas", "block", "scales", "per", "channel", "token"}
# Other engines' names whose words are not those of the checkpoint's own description, with all that each may mean.
_SYNONYMS = {
    "modelopt-fp4": ("modelopt nvfp4",),
    "nvfp4": ("nvfp4", "compressed-tensors fp4"),
    "int4-awq": ("awq",),
    "w4a16-awq": ("awq",),
    "w4a16-gptq": ("gptq",),
    "w4a16-mxfp4": ("mxfp4",),
    "gpt-oss-mxfp4": ("mxfp4",),
    "moe-wna16": ("awq", "gptq"),
    "marlin": ("gptq",),
}
# compressed-tensors is a container for many formats. These matrices show which of them a checkpoint has.
_TELLING_MODULES = ("layers.0.self_attn.o_proj", "layers.0.mlp.down_proj", "layers.3.mlp.experts.0.down_proj")


def check_stated_format(key: str, stated: str, checkpoint: Checkpoint) -> None:
    """Refuses the option `key` unless its value, which is not a format to round to, is what the checkpoint is in."""
    if stated == "gguf" and checkpoint.is_gguf:  # even if it holds floats
        return
    actual = _stored_as(checkpoint)
    if actual is None:
        raise ConfigError(
            f"{key}: is {stated}, but {checkpoint.name} is not quantised, and loading can make only "
            f"{' or '.join(ROUNDED_FORMATS)}. Use one of those, or name a checkpoint that is quantised already."
        )
    meanings = [_words(name) - _KERNEL_WORDS for name in _SYNONYMS.get(stated, (stated,))]
    if not any(words and words <= _words(actual) for words in meanings):
        raise ConfigError(
            f"{key}: is {stated}, but {checkpoint.name} is in {actual}, and is never requantised. "
            "Remove it: the checkpoint says what its format is."
        )


def describe_weights(checkpoint: Checkpoint, rounded_to: WeightFormat, float_type: str) -> str:
    """Returns the name of the format in which a model's matrices are held, such as "int4" or "bfloat16"."""
    stored = _stored_as(checkpoint)
    if stored is not None:
        return stored
    return rounded_to.name if rounded_to.is_quantised else float_type


def _stored_as(checkpoint: Checkpoint) -> str | None:
    """Returns the name of a checkpoint's quantised format, such as "GGUF Q4_K_M", or None if it holds floats."""
    name = checkpoint.quantisation()
    if name != "compressed-tensors":
        return name
    formats = [checkpoint.stored_format(module) for module in _TELLING_MODULES]
    numbers = dict.fromkeys(weight_format.name for weight_format in formats if weight_format.is_quantised)
    return f"{name} {' and '.join(numbers)}".strip()


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
