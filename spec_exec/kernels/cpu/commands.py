"""The commands that the C++ library runs, and their encoding as bytes.

Each class mirrors the struct of the same name in `csrc/commands.h`, which gives the shapes. A test holds the two to the
same names, order and types.
"""

import struct
from enum import IntEnum
from typing import Any, NamedTuple, NewType, get_args, get_type_hints

Address = NewType("Address", int)
NULL = Address(0)


class Format(IntEnum):
    """How the elements of a packed weight or of a KV cache are stored."""

    F32 = 0
    BF16 = 1
    F16 = 2
    INT8 = 3


class Linear(NamedTuple):
    """A matmul, with an optional RMS norm before it, and an optional bias, SwiGLU and residual after it."""

    input: Address
    weight: Address
    scales: Address
    bias: Address
    norm_gain: Address
    residual: Address
    output: Address
    rows: int
    in_features: int
    out_features: int
    format: Format
    gated: bool
    bf16_activations: bool
    norm_eps: float


class GroupedLinear(NamedTuple):
    """A grouped GEMM, in which each part of each token is multiplied by one of several matrices."""

    matmul: Linear
    choices: Address
    num_parts: int
    shared_input: bool
    num_matrices: int
    bytes_per_matrix: int
    scales_per_matrix: int


class Route(NamedTuple):
    """The choice of each row's experts, and of their weights."""

    logits: Address
    bias: Address
    choices: Address
    weights: Address
    rows: int
    experts: int
    top_k: int
    groups: int
    top_groups: int
    sigmoid: bool
    normalise: bool
    scale: float


class Mix(NamedTuple):
    """The weighted sum of the outputs of each row's experts."""

    parts: Address
    weights: Address
    residual: Address
    output: Address
    rows: int
    num_parts: int
    width: int


class RmsNorm(NamedTuple):
    """An RMS norm of each row."""

    input: Address
    gain: Address
    output: Address
    rows: int
    width: int
    eps: float


class Rotary(NamedTuple):
    """The cosines and sines of RoPE at each row's position."""

    positions: Address
    inv_freq: Address
    output: Address
    rows: int
    pairs: int
    scale: float


class KvCache(NamedTuple):
    """One layer's pages. It is a part of other commands, and not one itself."""

    keys: Address
    values: Address
    pages: int
    heads: int
    page_size: int
    head_dim: int
    value_dim: int
    format: Format


class RopeAndCache(NamedTuple):
    """The norms and RoPE of queries and keys, and the write of keys and values into the cache."""

    qkv: Address
    rotary: Address
    query_gain: Address
    key_gain: Address
    write_slots: Address
    queries: Address
    rows: int
    query_heads: int
    rotary_dim: int
    norm_eps: float
    cache: KvCache


class CacheLatent(NamedTuple):
    """MLA's counterpart of `RopeAndCache`."""

    query_latents: Address
    query_ropes: Address
    key_latents: Address
    key_ropes: Address
    gain: Address
    rotary: Address
    write_slots: Address
    queries: Address
    rows: int
    query_heads: int
    norm_eps: float
    cache: KvCache


class Attention(NamedTuple):
    """Attention over the paged cache."""

    queries: Address
    page_table: Address
    sequence: Address
    positions: Address
    key_end: Address
    tree_start: Address
    ancestors: Address
    output: Address
    rows: int
    query_heads: int
    sequences: int
    table_width: int
    tree_width: int
    window: int
    scale: float
    cache: KvCache


class FilterLogits(NamedTuple):
    """Temperature, min-p, top-k and top-p, applied to each row's logits."""

    logits: Address
    temperature: Address
    top_k: Address
    top_p: Address
    min_p: Address
    scores: Address
    rows: int
    vocab: int


class GumbelArgmax(NamedTuple):
    """A draw of one token from each row's scores."""

    scores: Address
    seeds: Address
    offsets: Address
    tokens: Address
    rows: int
    vocab: int


class TopShare(NamedTuple):
    """The largest entry of the softmax of each row's noisy logits."""

    logits: Address
    scales: Address
    seeds: Address
    offsets: Address
    shares: Address
    rows: int
    vocab: int


class ReadMemory(NamedTuple):
    """A read of memory that computes nothing, for measuring bandwidth."""

    data: Address
    bytes: int
    streams: int
    prefetch_distance: int


# A command's opcode is its place here, and in the list that `Runtime::run` dispatches over in `csrc/runtime.cpp`.
Command = (
    Linear
    | RmsNorm
    | Rotary
    | RopeAndCache
    | Attention
    | FilterLogits
    | GumbelArgmax
    | ReadMemory
    | GroupedLinear
    | Route
    | Mix
    | CacheLatent
    | TopShare
)

_STRUCT_CODES = {Address: "P", int: "q", bool: "q", Format: "q", float: "d"}  # all are 8 bytes wide


def _struct_format(field_type: Any) -> str:
    """Returns the `struct` codes of a scalar, or those of all the fields of a struct."""
    if field_type in _STRUCT_CODES:
        return _STRUCT_CODES[field_type]
    return "".join(map(_struct_format, get_type_hints(field_type).values()))


class _Encoder:
    """Encodes one kind of command as its opcode, its size, and its fields."""

    def __init__(self, opcode: int, command_type: type) -> None:
        body = struct.Struct(_struct_format(command_type))
        self._header = struct.pack("qq", opcode, body.size)
        self._pack = body.pack

        field_types = get_type_hints(command_type).values()
        self._nested = [index for index, field_type in enumerate(field_types) if field_type not in _STRUCT_CODES]

    def encode(self, fields: tuple[Any, ...]) -> bytes:
        # A nested struct's fields take its place. Going backwards leaves the earlier indices valid.
        for index in reversed(self._nested):
            fields = fields[:index] + fields[index] + fields[index + 1 :]
        return self._header + self._pack(*fields)


_ENCODERS = {command_type: _Encoder(opcode, command_type) for opcode, command_type in enumerate(get_args(Command))}


def encode(command: Command) -> bytes:
    """Returns the bytes that stand for a command in a program."""
    return _ENCODERS[type(command)].encode(command)
