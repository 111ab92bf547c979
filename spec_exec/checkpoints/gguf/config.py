"""Turns the metadata of a GGUF model into the config.json of transformers.

Every key under the architecture's name describes the model's maths. So each is honoured by the architecture's reader,
or else refused here.
"""

import numpy as np

from spec_exec.checkpoints.families import NATIVE_FAMILIES
from spec_exec.checkpoints.gguf.architectures import Architecture
from spec_exec.checkpoints.gguf.architectures.common import Config, read_decoder
from spec_exec.checkpoints.gguf.header import Header

# A key that nothing reads is refused, unless it has one of these values, which change nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.finetuned": (False, True),
    "rope.scaling.yarn_ext_factor": (1,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}


def read_config(header: Header, architecture: Architecture) -> Config:
    """Returns the config.json of the model, and refuses a setting that cannot run."""
    metadata = header.metadata
    settings = metadata.under(metadata.require("general.architecture", str))
    config = read_decoder(settings, header) | architecture.read(settings, header)
    if config["dtype"] == "float16" and architecture.overflows_float16:
        config["dtype"] = "bfloat16"
    config["architectures"] = [NATIVE_FAMILIES[config["model_type"]].architecture]
    for key, value in settings.unasked().items():
        if isinstance(value, np.ndarray) or value not in _NEUTRAL_VALUES.get(key, ()):
            raise settings.unsupported(key)
    if metadata.get("tokenizer.ggml.suppress_tokens", object) is not None:
        raise metadata.unsupported("tokenizer.ggml.suppress_tokens")
    return config
