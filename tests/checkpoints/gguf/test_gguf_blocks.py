"""Every type of tensor unpacks to exactly the weights that the `gguf` package finds in its bytes."""

import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from spec_exec import CheckpointError
from spec_exec.checkpoints.gguf import blocks
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.kernels.quantised import QuantisedMatrix

from gguf_files import quantize, write_file

# Where each block of a quantised type has its float16 numbers.
HALVES = {
    Type.Q4_0: [0],
    Type.Q4_1: [0, 2],
    Type.Q5_0: [0],
    Type.Q5_1: [0, 2],
    Type.Q8_0: [0],
    Type.Q4_K: [0, 2],
    Type.Q5_K: [0, 2],
    Type.Q6_K: [208],
    Type.MXFP4: [],
}
SETTINGS = {
    "llama.block_count": 1,
    "llama.context_length": 64,
    "llama.embedding_length": 512,
    "llama.feed_forward_length": 32,
    "llama.attention.head_count": 4,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}


def random_blocks(ggml_type, num_rows, num_columns=512):
    """Any bytes are valid blocks, as long as their scales are finite. Those may be negative or subnormal."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    stored = np.random.default_rng(0).integers(
        256, size=(num_rows, num_columns // block_weights, block_bytes), dtype="u1"
    )
    for start in HALVES[ggml_type]:
        high_bytes = stored[..., start + 1]
        high_bytes[high_bytes & 0x7C == 0x7C] &= 0x83
    if ggml_type is Type.MXFP4:
        stored[..., 0] %= 253  # above which a weight may overflow
    return stored.reshape(num_rows, -1)


def open_embedding(tmp_path, stored, ggml_type):
    tensors = {"token_embd.weight": (stored, ggml_type), "blk.0.attn_norm.weight": (np.ones(512, "f4"), Type.F32)}
    path = write_file(tmp_path / "model.gguf", SETTINGS, tensors)
    checkpoint = open_checkpoint(str(path))
    return checkpoint, checkpoint.tensors()["model.embed_tokens.weight"]


@pytest.mark.parametrize("ggml_type", HALVES, ids=lambda each: each.name)
def test_random_blocks_unpack_exactly_and_take_no_more_room(tmp_path, monkeypatch, ggml_type):
    monkeypatch.setattr(blocks, "_CHUNK_WEIGHTS", 7 * 256)  # so that chunks end within rows, and the last is short
    stored = random_blocks(ggml_type, num_rows=41)
    checkpoint, tensor = open_embedding(tmp_path, stored, ggml_type)
    matrix = tensor.read()
    assert isinstance(matrix, QuantisedMatrix)
    assert torch.equal(matrix.dequantise(), torch.from_numpy(gguf.dequantize(stored, ggml_type)))
    assert checkpoint.stored_format("embed_tokens") == checkpoint.stored_format("lm_head") == matrix.format
    assert checkpoint.quantisation() == f"GGUF {ggml_type.name}"
    assert 1 <= matrix.format.weight_bytes(41 * 512, torch.bfloat16) / stored.nbytes < 1.03


@pytest.mark.parametrize(
    ("ggml_type", "dtype"), [(Type.F16, "float16"), (Type.BF16, "bfloat16"), (Type.F32, "float32")], ids=str
)
def test_floats_keep_their_dtype(tmp_path, ggml_type, dtype):
    stored = quantize(np.random.default_rng(0).normal(size=(5, 512)).astype("f4"), ggml_type)
    checkpoint, tensor = open_embedding(tmp_path, stored, ggml_type)
    assert torch.equal(tensor.read().float(), torch.from_numpy(gguf.dequantize(stored, ggml_type)))
    assert tensor.read().dtype is getattr(torch, dtype)
    assert checkpoint.config["dtype"] == dtype
    assert checkpoint.quantisation() is None


@pytest.mark.parametrize(
    ("ggml_type", "start", "damage"),
    [
        (Type.Q4_0, 0, np.float16("nan")),
        (Type.Q5_1, 2, np.float16("-inf")),
        (Type.Q4_K, 2, np.float16("inf")),
        (Type.Q6_K, 208, np.float16("inf")),
        (Type.MXFP4, 0, np.uint8(255)),
    ],
)
def test_a_scale_that_is_not_finite_names_its_tensor(tmp_path, ggml_type, start, damage):
    stored = random_blocks(ggml_type, num_rows=3)
    stored[1, start : start + damage.nbytes] = list(damage.tobytes())
    _, tensor = open_embedding(tmp_path, stored, ggml_type)
    with pytest.raises(CheckpointError, match=r"token_embd\.weight has a scale that is infinite or NaN"):
        tensor.read()


@pytest.mark.parametrize("ggml_type", [Type.Q5_0, Type.Q6_K], ids=lambda each: each.name)
def test_unpacking_needs_little_more_memory_than_its_result(tmp_path, ggml_type):
    _, tensor = open_embedding(tmp_path, random_blocks(ggml_type, num_rows=16384), ggml_type)
    tracemalloc.start()
    try:
        matrix = tensor.read()
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    result_bytes = matrix.codes.nbytes + sum(table.nbytes for table in matrix.tables.values())
    assert result_bytes < peak_bytes < 1.25 * result_bytes
