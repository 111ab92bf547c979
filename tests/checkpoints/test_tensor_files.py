"""Tensors are read from a safetensors file as its own library reads them."""

import json

import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from spec_exec.checkpoints import tensor_files
from spec_exec.checkpoints.tensor_files import open_tensor_file
from spec_exec.errors import CheckpointError

DTYPE_NAMES = (
    *("float64", "float32", "float16", "bfloat16", "complex64", "bool"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"),
    *("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8"),
)


def write_raw(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def bytes_of(tensor):
    return tensor.flatten().view(torch.uint8).tolist() if tensor.numel() else []


def test_every_dtype_and_shape_is_read_as_the_library_reads_it(tmp_path):
    torch.manual_seed(0)
    tensors = {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3)}
    for name in DTYPE_NAMES:
        codes = torch.randint(2 if name == "bool" else 256, (3, 5, 16), dtype=torch.uint8)
        tensors[name] = codes.view(getattr(torch, name))
    path = tmp_path / "model.safetensors"
    save_file(tensors, path, {"format": "pt"})

    listed = open_tensor_file(path)
    assert listed.keys() == tensors.keys()
    with safe_open(path, "pt") as file:
        for key, stored in listed.items():
            ours = stored.read()
            expected = file.get_tensor(key)
            assert (ours.dtype, ours.shape) == (stored.dtype, stored.shape) == (expected.dtype, expected.shape)
            assert bytes_of(ours) == bytes_of(expected) == bytes_of(tensors[key])


def test_a_tensor_may_start_at_any_byte(tmp_path):
    header = {
        "odd": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "floats": {"dtype": "F32", "shape": [2], "data_offsets": [1, 9]},
    }
    write_raw(tmp_path / "model.safetensors", header, b"\x07" + torch.tensor([1.5, -2.0]).numpy().tobytes())
    assert open_tensor_file(tmp_path / "model.safetensors")["floats"].read().tolist() == [1.5, -2.0]


def test_a_change_to_a_tensor_reaches_neither_the_file_nor_the_next_read(tmp_path):
    save_file({"weight": torch.ones(4)}, tmp_path / "model.safetensors")
    stored = open_tensor_file(tmp_path / "model.safetensors")["weight"]
    changed = stored.read().zero_()
    assert changed.tolist() == [0] * 4
    assert stored.read().tolist() == [1] * 4


def test_reading_neither_parses_the_header_again_nor_holds_the_file_open(tmp_path, monkeypatch):
    save_file({str(index): torch.tensor([index]) for index in range(200)}, tmp_path / "model.safetensors")
    listed = open_tensor_file(tmp_path / "model.safetensors")
    for parser in "safe_open", "_read_header":
        monkeypatch.setattr(tensor_files, parser, lambda *_: pytest.fail("the header was parsed again"))

    tensors = {key: stored.read() for key, stored in listed.items()}
    assert all(tensor.item() == int(key) for key, tensor in tensors.items())
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]


@pytest.mark.parametrize(("dtype", "shape"), [("F6_E2M3", [4]), ("F4", [2, 3])])
def test_what_torch_cannot_hold_is_named(tmp_path, dtype, shape):
    header = {"weight": {"dtype": dtype, "shape": shape, "data_offsets": [0, 3]}}
    write_raw(tmp_path / "model.safetensors", header, bytes(3))
    with pytest.raises(CheckpointError, match=f"stores weight as {dtype}"):
        open_tensor_file(tmp_path / "model.safetensors")["weight"].read()
