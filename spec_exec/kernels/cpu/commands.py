"""The commands that the C++ library runs, and their encoding as bytes.

Each class mirrors the struct of the same name in `csrc/commands.h`, which gives the shapes. A test holds the two to the
same names, order and types.
"""

import struct
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple, NewType, get_args, get_type_hints

import torch

Address = NewType("Address", int)
NULL = Address(0)


class Format(IntEnum):
    """How the elements of a packed weight, of one of its tables, or of a KV cache are stored."""

    F32 = 0
    BF16 = 1
    F16 = 2
    UINT4 = 3
    UINT5 = 4
    UINT6 = 5
    UINT8 = 6
    E2M1 = 7
    E4M3 = 8
    INT8 = 9
    E8M0 = 10


FORMATS = {
    torch.float32: Format.F32,
    torch.bfloat16: Format.BF16,
    torch.float16: Format.F16,
    torch.uint8: Format.UINT8,
    torch.int8: Format.INT8,
    torch.float8_e4m3fn: Format.E4M3,
    torch.float8_e8m0fnu: Format.E8M0,
}


class Table(NamedTuple):
    """A quantised weight's scales, zero points or offsets."""

    entries: Address
    format: Format
    entries_per_panel: int
    columns_per_entry: int


NO_TABLE = Table(entries=NULL, format=Format.F32, entries_per_panel=0, columns_per_entry=0)


class Weight(NamedTuple):
    """A packed matrix, or the first of several that lie end to end."""

    data: Address
    input_order: Address
    format: Format
    columns: int
    first_panel: int = 0
    zero_point: int = 0
    scales: Table = NO_TABLE
    zero_points: Table = NO_TABLE
    offsets: Table = NO_TABLE
    super_scales: Table = NO_TABLE
    super_offsets: Table = NO_TABLE


class Linear(NamedTuple):
    """A matmul, with an optional RMS norm before it, and an optional bias, SwiGLU and residual after it."""

    weight: Weight
    input: Address
    bias: Address
    norm_gain: Address
    residual: Address
    output: Address
    rows: int
    in_features: int
    out_features: int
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
    may_skip: bool


class Embed(NamedTuple):
    """Some rows of a packed matrix, as floats."""

    weight: Weight
    tokens: Address
    output: Address
    rows: int
    in_features: int
    out_features: int


class CopyColumns(NamedTuple):
    """A copy of each row into a part of a wider one."""

    input: Address
    output: Address
    rows: int
    width: int
    output_width: int
    first_column: int


class SearchScales(NamedTuple):
    """The search for each group's scale, before it is rounded to a few bits."""

    weights: Address
    trial_peaks: Address
    scales: Address
    groups: int
    group_size: int
    num_trials: int
    bits: int


class Route(NamedTuple):
    """The choice of each row's experts, and of their weights."""

    logits: Address
    bias: Address
    given: Address
    choices: Address
    weights: Address
    rows: int
    experts: int
    top_k: int
    groups: int
    top_groups: int
    sigmoid: bool
    sqrt_softplus: bool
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
    residual: Address
    output: Address
    rows: int
    width: int
    eps: float


class Combine(NamedTuple):
    """An elementwise formula."""

    a: Address
    b: Address
    output: Address
    rows: int
    width: int
    b_width: int
    formula: int
    constant: float


class TakeRows(NamedTuple):
    """Some rows of a small table."""

    table: Address
    choices: Address
    output: Address
    rows: int
    width: int
    table_rows: int


class Rotate(NamedTuple):
    """RoPE, applied to heads that are not cached."""

    input: Address
    rotary: Address
    output: Address
    rows: int
    heads: int
    head_dim: int
    rotary_dim: int
    last_pairs: bool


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
    normalises_values: bool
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
    sinks: Address
    output: Address
    rows: int
    query_heads: int
    sequences: int
    table_width: int
    tree_width: int
    window: int
    scale: float
    cache: KvCache


class StateCache(NamedTuple):
    """One recurrent layer's states. It is a part of other commands, and not one itself."""

    states: Address
    updates: Address
    inputs: Address
    snapshot_states: Address
    snapshot_inputs: Address
    slots: int
    snapshots: int
    max_unsettled: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int


class RecurrentRows(NamedTuple):
    """The rows of a pass through a recurrent layer. It is a part of other commands, and not one itself."""

    sequence: Address
    positions: Address
    key_end: Address
    slots: Address
    num_settled: Address
    settle_end: Address
    snapshot_positions: Address
    snapshots: Address
    rows: int
    sequences: int


class ShortConvolution(NamedTuple):
    """A causal convolution along each channel, and then SiLU."""

    projected: Address
    taps: Address
    output: Address
    width: int
    channels: int
    cache: StateCache
    layout: RecurrentRows


class DeltaRule(NamedTuple):
    """The gated delta rule, with the norm and the gate of its output."""

    convolved: Address
    projected: Address
    strengths: Address
    decay_rates: Address
    decay_biases: Address
    output_gain: Address
    output: Address
    width: int
    channels: int
    output_eps: float
    cache: StateCache
    layout: RecurrentRows


class LayerNorm(NamedTuple):
    """A layer norm of each row."""

    input: Address
    gain: Address
    bias: Address
    output: Address
    rows: int
    width: int
    eps: float


class Entries(NamedTuple):
    """A cache of entries, with its page table. It is a part of other commands, and not one itself."""

    data: Address
    page_table: Address
    pages: int
    page_size: int
    table_width: int
    ratio: int
    dim: int
    stride: int
    format: Format


class EntryRows(NamedTuple):
    """The rows that read entries. It is a part of other commands."""

    sequence: Address
    positions: Address
    key_end: Address
    rows: int
    sequences: int


class CacheEntries(NamedTuple):
    """The write of each row that is the last position of an entry."""

    input: Address
    write_slots: Address
    positions: Address
    rows: int
    entries: Entries


class Compress(NamedTuple):
    """The pooling of the group of positions that each row ends."""

    position_bias: Address
    output: Address
    ratio: int
    halves: int
    dim: int
    inputs: Entries
    layout: EntryRows


class SelectEntries(NamedTuple):
    """An indexer's choice of each row's entries."""

    queries: Address
    weights: Address
    selection: Address
    heads: int
    top_k: int
    keys: Entries
    layout: EntryRows


class AttendEntries(NamedTuple):
    """Attention over recent and distant entries."""

    queries: Address
    extra_queries: Address
    sinks: Address
    selection: Address
    output: Address
    heads: int
    value_dim: int
    extra_dim: int
    window: int
    top_k: int
    scale: float
    recent: Entries
    distant: Entries
    layout: EntryRows


class ProjectStreams(NamedTuple):
    """The logits of each row's residual streams."""

    streams: Address
    matrix: Address
    scales: Address
    biases: Address
    logits: Address
    rows: int
    width: int
    outputs: int
    norm_eps: float


class MixStreams(NamedTuple):
    """The weighted sum of each row's streams, or with a sublayer's output the new streams."""

    streams: Address
    logits: Address
    sublayer_output: Address
    output: Address
    rows: int
    num_streams: int
    hidden: int
    num_logits: int
    iterations: int
    eps: float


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


class EditLogits(NamedTuple):
    """Penalties, biases, bans and masks, applied in place."""

    logits: Address
    originals: Address
    slots: Address
    positions: Address
    drafts: Address
    is_edited: Address
    is_masked: Address
    num_scores: Address
    repetition: Address
    presence: Address
    frequency: Address
    min_len: Address
    counts: Address
    marks: Address
    biases: Address
    masks: Address
    rows: int
    vocab: int
    num_drafts: int
    num_slots: int
    mask_rows: int


class ScoreTokens(NamedTuple):
    """The log-probabilities and ranks of some tokens, with the likeliest in their places."""

    logits: Address
    rows: Address
    tokens: Address
    counts: Address
    scored: Address
    logprobs: Address
    ranks: Address
    num_tokens: int
    width: int
    logit_rows: int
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
    | Embed
    | CopyColumns
    | SearchScales
    | EditLogits
    | ScoreTokens
    | Combine
    | TakeRows
    | Rotate
    | ShortConvolution
    | DeltaRule
    | LayerNorm
    | CacheEntries
    | Compress
    | SelectEntries
    | AttendEntries
    | ProjectStreams
    | MixStreams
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

    def encode(self, command: tuple[Any, ...]) -> bytes:
        return self._header + self._pack(*_flatten(command))


def _flatten(fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns a struct's scalars in order. A nested struct's fields take its place."""
    for index in _nested_fields_backwards(type(fields)):  # going backwards leaves the earlier indices valid
        fields = fields[:index] + _flatten(fields[index]) + fields[index + 1 :]
    return fields


@cache
def _nested_fields_backwards(struct_type: type) -> list[int]:
    field_types = get_type_hints(struct_type).values()
    return [index for index, field_type in enumerate(field_types) if field_type not in _STRUCT_CODES][::-1]


_ENCODERS = {command_type: _Encoder(opcode, command_type) for opcode, command_type in enumerate(get_args(Command))}


def encode(command: Command) -> bytes:
    """Returns the bytes that stand for a command in a program."""
    return _ENCODERS[type(command)].encode(command)
