from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from spec_exec.kernels import AttentionLayout, Norm, create_kernels
from spec_exec.kernels.cpu.pending import PendingTensorError

from attention_layer import Layer, tree_layout

NORM = Norm(torch.linspace(0.5, 1.5, 8), 1e-6)
replayed_and_not = pytest.mark.parametrize("rows", [3, 40])

MISUSES = {
    "view": lambda x: x.view(-1),
    "transpose": lambda x: x.T,
    "chunk": lambda x: x.chunk(2),
    "add": lambda x: x + 1,
    "reflected": lambda x: 2 * x,
    "real first": lambda x: torch.ones(x.shape) * x,
    "in place": lambda x: x.zero_(),
    "source of a copy": lambda x: torch.empty(x.shape).copy_(x),
    "negate": lambda x: -x,
    "compare": lambda x: x == 0,
    "index": lambda x: x[0],
    "as an index": lambda x: torch.ones(100)[x],
    "assign": lambda x: x.__setitem__(0, 1),
    "item": lambda x: x.item(),
    "truth": bool,
    "iterate": list,
    "cat": lambda x: torch.cat([torch.ones(x.shape), x]),
    "functional": F.silu,
    "out": lambda x: torch.add(torch.ones(x.shape), 1, out=x),
}


@pytest.fixture
def kernels():
    return create_kernels("cpu", torch.float32, 1)


def causal_layout(layer, rows, start=0):
    return layer.layout([0] * rows, list(range(start, start + rows)))


@replayed_and_not
@pytest.mark.parametrize("victim", ["result", "input", "positions", "page table"])
def test_torch_on_a_tensor_of_the_pass_raises_and_the_kernels_go_on(kernels, rows, victim):
    def layers(x, layout, misuse):
        y = kernels.rms_norm(x, NORM)
        misuse({"result": y, "input": x, "positions": layout.positions, "page table": layout.page_table}[victim])
        return (y,)

    fused = kernels.fuse(layers)
    x = torch.randn(rows, 8)
    layout = causal_layout(Layer(kernels), rows)
    expected = kernels.rms_norm(x, NORM)
    for misuse in MISUSES.values():
        with pytest.raises(PendingTensorError, match=r"inside a fused pass.*torch_call"):
            fused(x, layout, misuse)
        assert torch.equal(kernels.rms_norm(x, NORM), expected)
        assert torch.equal(fused(x, layout, len)[0], expected)


@replayed_and_not
def test_a_pass_may_ask_for_shapes(kernels, rows):
    def describe(x):
        return x.shape, x.dtype, x.device, x.ndim, x.dim(), x.size(), x.size(1), x.numel(), len(x)

    def layers(x):
        seen.extend([describe(x), describe(kernels.rms_norm(x, NORM))])
        return ()

    seen = []
    x = torch.randn(rows, 8)
    assert kernels.fuse(layers)(x) == ()
    assert seen == [describe(x)] * 2


@replayed_and_not
def test_a_drafters_pass_takes_many_inputs_and_uses_torch_in_order(kernels, rows):
    projection = torch.randn(16, 32)
    embedding = torch.randn(50, 8)

    def build(kernels):
        weight = kernels.pack(projection)
        table = kernels.pack(embedding)

        def geglu(gate_up):
            gate, up = gate_up.chunk(2, dim=1)
            return F.gelu(gate) * up

        def layers(tokens, taps, hidden):
            traced.append(kernels.name)
            joined = kernels.concat([kernels.embed(tokens, table), *taps, kernels.rms_norm(hidden, NORM)])
            x = kernels.torch_call(geglu, kernels.linear(joined, weight), shape=(len(tokens), 8))
            for _ in range(3):  # these reuse buffers that were dropped
                x = kernels.torch_call(torch.add, kernels.rms_norm(x, NORM), x)
            return x, kernels.torch_call(lambda x: x.argmax(1), x, shape=(len(x),), dtype=torch.int64)

        return layers

    def draw():
        return torch.randint(50, (rows,)), [torch.randn(rows, 8), torch.randn(rows, 8)], torch.randn(rows, 8)

    traced = []
    layers = build(kernels)
    fused = kernels.fuse(layers)
    calls = [draw() for _ in range(3)]
    results = [fused(*inputs) for inputs in calls]
    assert len(traced) == (1 if rows == 3 else 3)
    reference = build(create_kernels("reference", torch.float32, 1))
    for inputs, result in zip(calls, results, strict=True):
        assert_close(result, layers(*inputs), atol=0, rtol=0)
        assert_close(result, reference(*inputs), atol=1e-3, rtol=1e-4)


@replayed_and_not
def test_a_torch_call_that_fails_says_why(kernels, rows):
    def wrong_shape(x):
        return (kernels.torch_call(lambda x: x[:1], x),)

    def closes_over_the_pass(x):
        return (kernels.torch_call(lambda y: y + x, kernels.rms_norm(x, NORM)),)

    x = torch.randn(rows, 8)
    for layers in (wrong_shape, kernels.fuse(wrong_shape)):
        with pytest.raises(ValueError, match=rf"expected shape \[{rows}, 8\].*\[1, 8\]"):
            layers(x)
    with pytest.raises(PendingTensorError):
        kernels.fuse(closes_over_the_pass)(x)


@replayed_and_not
def test_a_host_call_edits_in_order_and_a_fused_pass_may_call_another(kernels, rows):
    def inner(x):
        return (kernels.host_call(torch.Tensor.relu_, kernels.rms_norm(x, NORM)),)

    fused_inner = kernels.fuse(inner)
    fused = kernels.fuse(lambda x: fused_inner(*fused_inner(x)))
    for x in torch.randn(2, rows, 8):
        assert torch.equal(fused(x)[0], inner(*inner(x))[0])


def test_several_layouts_are_replayed_as_their_page_tables_grow(kernels):
    layer = Layer(kernels)
    layer.causal(0, 60)

    def layers(qkv, layouts):
        traced.append(None)
        return tuple(layer.run(layout, qkv) for layout in layouts)

    traced = []
    fused = kernels.fuse(layers)
    for start in (10, 30, 50):
        table = layer.table[:, : start // 8 + 2].contiguous()
        layouts = causal_layout(layer, 4, start), tree_layout(layer, start, [-1, 0, 0, start // 20])
        qkv = layer.qkv[1, start : start + 4]
        results = fused(qkv, [replace(layout, page_table=table) for layout in layouts])
        assert_close(results, tuple(layer.run(layout, qkv) for layout in layouts), atol=0, rtol=0)
    assert len(traced) == 1


@replayed_and_not
def test_a_new_field_of_the_layout_reaches_the_pass(kernels, rows):
    @dataclass(frozen=True, slots=True)
    class WithAdapters(AttentionLayout):
        adapters: torch.Tensor | None = None

    plain = causal_layout(Layer(kernels), rows)
    known = {field.name: getattr(plain, field.name) for field in fields(plain)}
    fused = kernels.fuse(lambda layout: (kernels.rms_norm(layout.adapters, NORM),))
    for adapters in torch.randn(2, rows, 8):
        assert torch.equal(fused(WithAdapters(**known, adapters=adapters))[0], kernels.rms_norm(adapters, NORM))


@replayed_and_not
def test_tensors_in_a_named_tuple_are_inputs(kernels, rows):
    class Pair(NamedTuple):
        x: torch.Tensor
        size: int

    fused, x = kernels.fuse(lambda pair: (kernels.rms_norm(pair.x, NORM),)), torch.empty(rows, 8)
    for _ in range(2):
        assert torch.equal(fused(Pair(x.normal_(), 8))[0], kernels.rms_norm(x, NORM))
