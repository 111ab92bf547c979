"""Squares `quantization` and `draft_quantization` with what a checkpoint holds, and names the format that results.

Here those options round floating-point weights as they load. In vLLM and TensorRT-LLM they name the format that a
checkpoint is in already, and such a name is accepted if it is true.
"""

import logging
import re

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.errors import ConfigError
from spec_exec.kernels import INT4, INT8, WeightFormat

logger = logging.getLogger(__name__)

ROUNDED_FORMATS = (INT8.name, INT4.name)  # those that can be made while loading

# Words of other engines' names that pick a kernel or a layout, and so say nothing of what a checkpoint is.
_KERNEL_WORDS = {"marlin", "bitblas", "block", "scales", "per", "channel", "token"}
# Other engines' names whose words are not those of the checkpoint's own description.
_SYNONYMS = {
    "modelopt-fp4": "modelopt nvfp4",
    "int4-awq": "awq",
    "w4a16-awq": "awq",
    "w4a16-gptq": "gptq",
    "w4a16-mxfp4": "mxfp4",
}


def check_stated_format(key: str, stated: str, checkpoint: Checkpoint) -> None:
    """Refuses the option `key` unless its value, which is not a format to round to, is what the checkpoint is in."""
    actual = checkpoint.quantisation()
    if actual is None:
        raise ConfigError(
            f"{key}: is {stated}, but {checkpoint.name} is not quantised, and loading can make only "
            f"{' or '.join(ROUNDED_FORMATS)}. Use one of those, or name a checkpoint that is quantised already."
        )
    stated_words = _words(_SYNONYMS.get(stated, stated)) - _KERNEL_WORDS
    if not stated_words or not stated_words <= _words(actual):
        raise ConfigError(
            f"{key}: is {stated}, but {checkpoint.name} is in {actual}, and is never requantised. "
            "Remove it: the checkpoint says what its format is."
        )


def warn_if_quantised_already(key: str, value: str, checkpoint: Checkpoint) -> None:
    """Warns that the option `key`, which asks for rounding, will leave most of a quantised checkpoint as it is."""
    actual = checkpoint.quantisation()
    if actual is not None:
        logger.warning(
            "%s: %s is in %s, and is never requantised. Only matrices that it stores as floats become %s.",
            key,
            checkpoint.name,
            actual,
            value,
        )


def describe_weights(checkpoint: Checkpoint, rounded_to: WeightFormat, float_type: str) -> str:
    """Returns the name of the format in which a model's matrices are held, such as "int4" or "bfloat16"."""
    stored = checkpoint.quantisation()
    if stored is not None:
        return stored
    return rounded_to.name if rounded_to.is_quantised else float_type


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
