"""OLMo 2, and OLMo 3, which has the same name in GGUF and a window in most layers."""

from collections.abc import Mapping

from spec_exec.checkpoints.gguf.architectures.common import (
    FULL,
    SLIDING,
    Config,
    read_dense_layer,
    read_window_rope,
    read_windows,
)
from spec_exec.checkpoints.gguf.header import Header
from spec_exec.checkpoints.gguf.metadata import Metadata
from spec_exec.checkpoints.gguf.tensors import TensorMapper


def read_olmo2(settings: Metadata, header: Header) -> Config:
    config = read_dense_layer(settings, header)
    windows = read_windows(settings, default_period=4)
    if windows["sliding_window"] is None:
        return config | {"model_type": "olmo2"}
    rope = config["rope_parameters"]
    ropes = {FULL: rope, SLIDING: read_window_rope(settings, rope["rope_theta"])}
    return config | windows | {"model_type": "olmo3", "rope_parameters": ropes}


class OlmoMapper(TensorMapper):
    """Names the norm after the MLP."""

    modules: Mapping[str, str] = {**TensorMapper.modules, "post_ffw_norm": "post_feedforward_layernorm"}
