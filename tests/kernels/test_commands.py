"""Holds `cpu/commands.py` against the C++ that reads its bytes."""

import re
import struct
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from spec_exec.kernels.cpu import commands, packing

SOURCES = Path(commands.__file__).with_name("csrc")
HEADER = re.sub(r"//.*", "", (SOURCES / "commands.h").read_text())
STRUCTS = dict(re.findall(r"struct (\w+) \{(.*?)\};", HEADER, re.DOTALL))
C_TYPES = {commands.Address: "pointer", int: "int64_t", bool: "int64_t", float: "double"}


def declared_fields(body):
    for declaration in body.split(";")[:-1]:
        c_type, name = declaration.strip().rsplit(maxsplit=1)
        assert "," not in declaration
        yield name, "pointer" if c_type.endswith("*") else c_type


@pytest.mark.parametrize("name", STRUCTS)
def test_a_struct_has_the_same_names_order_and_types_in_python(name):
    hints = get_type_hints(getattr(commands, name))
    in_python = [(field, C_TYPES.get(hint, hint.__name__)) for field, hint in hints.items()]
    assert in_python == list(declared_fields(STRUCTS[name]))


def test_the_opcodes_are_those_that_the_runtime_dispatches_on():
    listed = re.search(r"dispatch<([\w\s,]+)>\(opcode, program", (SOURCES / "runtime.cpp").read_text())[1]
    names = [command.__name__ for command in get_args(commands.Command)]
    assert names == re.findall(r"\w+", listed)
    assert {*names, "KvCache", "StateCache", "RecurrentRows", "Entries", "EntryRows", "Table", "Weight"} == set(STRUCTS)


def test_the_formats_and_sizes_agree():
    listed = re.search(r"enum class Format : int64_t \{(.*?)\}", HEADER)[1]
    assert [(each.value, each.name.lower()) for each in commands.Format] == list(enumerate(re.findall(r"\w+", listed)))
    assert f"kPanel = {packing.PANEL};" in HEADER
    assert f"kColumnAlignment = {packing.COLUMN_ALIGNMENT};" in HEADER
    assert f"kRun = {packing.RUN};" in HEADER


def test_a_misspelt_or_missing_field_raises():
    fields = {"data": 64, "bytes": 2, "streams": 3}
    assert commands.encode(commands.ReadMemory(**fields, prefetch_distance=4)) == struct.pack("6q", 7, 32, 64, 2, 3, 4)
    with pytest.raises(TypeError, match="prefetch_distance"):
        commands.ReadMemory(**fields)
    with pytest.raises(TypeError, match="prefetch_distanse"):
        commands.ReadMemory(**fields, prefetch_distanse=4)
