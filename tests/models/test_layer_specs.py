"""What a layer's spec and a named `Linear` promise beyond the families that use them."""

from dataclasses import replace

import pytest
import torch

from spec_exec import LlmArgs
from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.distributed.group import ALONE
from spec_exec.kernels import INT8, UNQUANTISED, AttentionLayout, KvShape, create_kernels
from spec_exec.models.causal_lm import CausalLM
from spec_exec.models.layers.decoder_layer import DecoderLayer
from spec_exec.models.layers.layer_pass import LayerPass
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.rotary import RotaryEmbedding
from spec_exec.models.native_plan import NativePlan

from tiny_models import TARGET

CHECKPOINT = Checkpoint(str(TARGET))


@pytest.fixture
def spec():
    return read_decoder_spec(CHECKPOINT)


@pytest.fixture
def kernels():
    return create_kernels("cpu", torch.float32, 1)


def test_layers_with_equal_rope_share_one_computation(spec, kernels):
    layer = spec.layers[0]
    rope = layer.attention.rope
    layers = [layer, layer.with_attention(rope=replace(rope, scale=2.0)), layer.with_attention(rope=replace(rope))]
    rows = torch.arange(3)
    layout = AttentionLayout(rows[None], rows * 0, rows, rows, rows + 1)
    shared = LayerPass(kernels, RotaryEmbedding(kernels, layers), layout)
    first, scaled, equal = (shared.rotary(layer.attention.rope) for layer in layers)
    assert equal is first
    assert torch.equal(scaled, 2 * first)


def test_each_layer_has_its_own_kv_shape_and_window(spec):
    layer = spec.layers[0].with_attention(num_key_value_heads=2, head_dim=32)
    mixed = spec.with_layers([layer, layer.with_attention(num_key_value_heads=1, head_dim=8, window=5)])
    assert (mixed.windows, mixed.kv_layers(1)) == ((None, 5), (KvShape(2, 32), KvShape(1, 8)))


def test_a_linear_knows_its_tensors_and_its_format(spec, kernels):
    load = WeightLoader.open(CHECKPOINT, spec, kernels, ALONE, INT8)
    linear = DecoderLayer(load, "layers.1", spec.layers[1], spec.hidden_size).attention.qkv.qkv_proj
    assert linear.names == tuple(f"layers.1.self_attn.{part}_proj" for part in "qkv")
    assert (linear.weight_format, linear.weight.format) == (INT8, INT8)


def test_the_released_way_to_borrow_the_head(spec, kernels):
    model = CausalLM(CHECKPOINT, spec, kernels)
    assert model.lend_head(int8=False) is model.lend_head_as(UNQUANTISED) is model.head
    assert model.lend_head(True) is model.lend_head_as(INT8)
    assert model.lend_head(True).weight.format == INT8


def test_an_unknown_quantization_is_never_taken_for_int8():
    unchecked = LlmArgs(model=TARGET).model_copy(update={"quantization": "int3"})
    with pytest.raises(ValueError, match="no weight format 'int3'"):
        NativePlan(CHECKPOINT, unchecked)
