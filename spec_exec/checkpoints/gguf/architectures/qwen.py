"""Qwen2, Qwen3 and Qwen3-MoE, and the language models of Qwen3-VL, which are the latter two."""

import numpy as np

from spec_exec.checkpoints.gguf.architectures.common import (
    Config,
    read_dense_layer,
)
from spec_exec.checkpoints.gguf.header import Header
from spec_exec.checkpoints.gguf.metadata import Metadata


def read_qwen2(settings: Metadata, header: Header) -> Config:
    return read_dense_layer(settings, header) | {"model_type": "qwen2"}


def read_qwen3(settings: Metadata, header: Header) -> Config:
    return read_dense_layer(settings, header) | {"model_type": "qwen3"}


def read_qwen3_moe(settings: Metadata, header: Header) -> Config:
    return read_dense_layer(settings, header) | {
        "model_type": "qwen3_moe",
        "num_experts": settings.require("expert_count", int),
        "num_experts_per_tok": settings.require("expert_used_count", int),
        "moe_intermediate_size": settings.require("expert_feed_forward_length", int),
        "norm_topk_prob": settings.get("expert_weights_norm", bool, True),
    }


def read_qwen3_vl(settings: Metadata, header: Header) -> Config:
    accept_image_settings(settings)
    return read_qwen3(settings, header)


def read_qwen3_vl_moe(settings: Metadata, header: Header) -> Config:
    accept_image_settings(settings)
    return read_qwen3_moe(settings, header)


def accept_image_settings(settings: Metadata) -> None:
    """Accepts the keys that matter only to images.

    RoPE's frequencies are shared out among time, height and width, which for text are all the token's position.
    """
    settings.get("n_deepstack_layers", int)
    sections = settings.get("rope.dimension_sections", np.ndarray)
    if sections is not None and sections[3:].any():  # text has no position on a fourth axis
        raise settings.unsupported("rope.dimension_sections")
