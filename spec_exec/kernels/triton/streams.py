"""The kernels of hyper-connections in Triton. `kernels/streams.py` says what they compute."""

import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.streams import StreamKernels, StreamProjection
from spec_exec.kernels.triton.launch import block_of, contiguous, follow_last_kernel, launched, next_power_of_two

_BLOCK = tl.constexpr(1024)


class TritonStreamKernels(StreamKernels):
    """A program takes one row, so its results depend on no other."""

    def project(self, streams: Tensor, projection: StreamProjection) -> Tensor:
        num_rows, width = streams.shape
        logits = streams.new_empty(num_rows, len(projection.matrix))
        matrix, scales, biases, norm_eps = projection
        _project[num_rows, len(matrix)](streams.contiguous(), matrix, scales, biases, logits, eps=norm_eps, WIDTH=width)
        return logits

    def read(self, streams: Tensor, logits: Tensor, count: int, eps: float) -> Tensor:
        hidden = streams.shape[1] // count
        out = streams.new_empty(len(streams), hidden)
        _read[len(streams), ceil_div(hidden, _BLOCK.value)](
            *contiguous(streams, logits), out, eps=eps, COUNT=count, HIDDEN=hidden, LOGITS=logits.shape[1]
        )
        return out

    def write(self, streams: Tensor, logits: Tensor, output: Tensor, iterations: int, eps: float) -> Tensor:
        hidden = output.shape[1]
        count = streams.shape[1] // hidden
        out = streams.new_empty(streams.shape)
        _write[len(streams), ceil_div(hidden, _BLOCK.value)](
            *contiguous(streams, logits, output),
            out,
            eps=eps,
            ITERATIONS=iterations,
            COUNT=count,
            HIDDEN=hidden,
            BLOCK_COUNT=next_power_of_two(count),
        )
        return out


@launched
def _project(
    streams: tl.tensor,  # [rows, WIDTH]
    matrix: tl.tensor,  # [logits, WIDTH]
    scales: tl.tensor,  # [logits]
    biases: tl.tensor,  # [logits]
    out: tl.tensor,  # out: [rows, logits]
    eps: float,
    WIDTH: tl.constexpr,
) -> None:
    """Computes one logit of one row."""
    follow_last_kernel()
    row = tl.program_id(0).to(tl.int64)
    logit = tl.program_id(1)
    products = tl.zeros([_BLOCK], tl.float32)
    squares = tl.zeros([_BLOCK], tl.float32)
    for first in range(0, WIDTH, _BLOCK):
        columns = tl.arange(0, _BLOCK) + first
        values = tl.load(streams + row * WIDTH + columns, columns < WIDTH, 0)
        products += values * tl.load(matrix + logit * WIDTH + columns, columns < WIDTH, 0)
        squares += values * values
    normed = tl.sum(products) * tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    tl.store(out + row * tl.num_programs(1) + logit, normed * tl.load(scales + logit) + tl.load(biases + logit))


@launched
def _read(
    streams: tl.tensor,  # [rows, COUNT, HIDDEN]
    logits: tl.tensor,  # [rows, LOGITS]
    out: tl.tensor,  # out: [rows, HIDDEN]
    eps: float,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    LOGITS: tl.constexpr,
) -> None:
    follow_last_kernel()
    row = tl.program_id(0).to(tl.int64)
    columns = block_of(1, _BLOCK)
    total = tl.zeros([_BLOCK], tl.float32)
    for stream in tl.static_range(COUNT):
        weight = tl.sigmoid(tl.load(logits + row * LOGITS + stream)) + eps
        total += weight * tl.load(streams + (row * COUNT + stream) * HIDDEN + columns, columns < HIDDEN, 0)
    tl.store(out + row * HIDDEN + columns, total, columns < HIDDEN)


@launched
def _write(
    streams: tl.tensor,  # [rows, COUNT, HIDDEN]
    logits: tl.tensor,  # [rows, COUNT + 2, COUNT]
    output: tl.tensor,  # [rows, HIDDEN]
    out: tl.tensor,  # out: like `streams`
    eps: float,
    ITERATIONS: tl.constexpr,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
) -> None:
    """Mixes a block of one row's features. Each program works out the small matrix for itself."""
    follow_last_kernel()
    row = tl.program_id(0).to(tl.int64)
    own_logits = logits + row * COUNT * (COUNT + 2)
    indices = tl.arange(0, BLOCK_COUNT)
    is_stream = indices < COUNT
    is_entry = is_stream[:, None] & is_stream[None, :]
    mixing = tl.load(own_logits + (indices[:, None] + 2) * COUNT + indices[None, :], is_entry, -1e30)  # [from, to]
    mixing = tl.exp(mixing - tl.max(mixing, 1)[:, None])
    mixing = tl.where(is_entry, mixing / tl.sum(mixing, 1)[:, None] + eps, 0)
    mixing /= tl.sum(mixing, 0)[None, :] + eps
    for _ in range(ITERATIONS - 1):
        mixing /= tl.sum(mixing, 1)[:, None] + eps
        mixing /= tl.sum(mixing, 0)[None, :] + eps

    columns = block_of(1, _BLOCK)[None, :]
    shares = 2 * tl.sigmoid(tl.load(own_logits + COUNT + indices, is_stream, 0))
    mixed = shares[:, None] * tl.load(output + row * HIDDEN + columns, columns < HIDDEN, 0)
    for stream in tl.static_range(COUNT):
        weights = tl.sum(tl.where(indices[:, None] == stream, mixing, 0), 0)
        mixed += weights[:, None] * tl.load(streams + (row * COUNT + stream) * HIDDEN + columns, columns < HIDDEN, 0)
    tl.store(out + (row * COUNT + indices[:, None]) * HIDDEN + columns, mixed, is_stream[:, None] & (columns < HIDDEN))
