from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from spec_exec.kernels.reference import ReferenceKernels

from attention_layer import (
    NUM_PAGES,
    ROWS_THAT_SEE_THE_NAN,
    Layer,
    every_mask,
    latent_attention,
    rows_that_a_nan_reaches,
    tree_layout,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"heads": 2, "kv_heads": 2, "head_dim": 64, "page_size": 32},
        {"heads": 7, "kv_heads": 1, "head_dim": 100, "page_size": 3, "window": 11},
        {"heads": 4, "kv_heads": 2, "head_dim": 128, "page_size": 80, "window": 40},
    ],
)
def test_every_mask_kind_matches_the_reference(cpu, dtype, shape):
    tolerance = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}[dtype]  # a key may round either way
    expected = every_mask(Layer(ReferenceKernels(dtype, 1), **shape))
    assert_close(every_mask(Layer(cpu(dtype), **shape)), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("window", [None, 13])
@pytest.mark.parametrize("heads", [2, 6])
def test_a_row_has_the_same_bits_alone_or_in_a_chunk(cpu, window, heads):
    alone = Layer(cpu(torch.bfloat16, threads=1), heads=heads, window=window)
    expected = torch.cat([alone.causal(i, i + 1) for i in range(90)])
    for chunk, page_size in [(2, 8), (5, 32), (9, 4), (90, 16)]:
        layer = Layer(cpu(torch.bfloat16, threads=3), heads=heads, window=window, page_size=page_size)
        assert torch.equal(torch.cat([layer.causal(i, i + chunk) for i in range(0, 90, chunk)]), expected)


def test_a_tree_node_has_the_bits_of_the_same_token_in_a_chain(cpu):
    layer, path = Layer(cpu(torch.bfloat16)), [0, 2, 4, 6]
    layer.causal(0, 30)
    nodes = layer.qkv[1, :7]
    in_tree = layer.run(tree_layout(layer, 30, [-1, 0, 0, 1, 2, 2, 4]), nodes)
    assert torch.equal(in_tree[path], layer.run(layer.layout([0] * 4, [30, 31, 32, 33]), nodes[path]))


def test_a_moved_path_is_read_as_a_chain(cpu):
    moved, chain, path = Layer(cpu(torch.bfloat16)), Layer(cpu(torch.bfloat16)), [0, 2, 4, 6]
    for layer in moved, chain:
        layer.causal(0, 30)
    nodes, tree = moved.qkv[1, :7], tree_layout(moved, 30, [-1, 0, 0, 1, 2, 2, 4])
    moved.run(tree, nodes)
    destinations = tree.write_slots[:4].clone().index_fill(0, torch.tensor(0), -1)
    moved.kernels.copy_kv([moved.cache], tree.write_slots[path], destinations)
    chain.run(chain.layout([0] * 4, [30, 31, 32, 33]), nodes[path])
    assert torch.equal(moved.causal(34, 35), chain.causal(34, 35))


def test_latent_attention_matches_the_reference(cpu):
    assert_close(latent_attention(cpu(torch.float32)), latent_attention(ReferenceKernels(torch.float32, 1)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_values_are_rounded_as_torch_rounds_them(cpu, dtype):
    layer = Layer(cpu(dtype), heads=1, kv_heads=1, head_dim=4096, page_size=1)
    qkv = torch.randn(1, 3 * 4096) * torch.logspace(-9, 4, 4096).repeat(3)
    layer.run(layer.layout([0], [0]), qkv)
    assert torch.equal(layer.cache.values[layer.table[0, 0]].flatten(), qkv[0, -4096:].to(dtype))


@pytest.mark.parametrize(
    "fault",
    [
        {"write_slots": torch.tensor([NUM_PAGES * 8])},
        {"page_table": torch.full((2, 32), NUM_PAGES)},
        {"key_end": torch.tensor([10_000])},
        {"sequence": torch.tensor([2])},
    ],
)
def test_an_index_out_of_range_is_an_error(cpu, fault):
    layer = Layer(cpu(torch.float32))
    with pytest.raises(RuntimeError, match=r"outside|beyond"):
        layer.run(replace(layer.layout([0], [0]), **fault), layer.qkv[0, :1])


@pytest.mark.parametrize("part", ["key", "value", "latent"])
def test_a_nan_reaches_just_the_rows_that_see_it(cpu, part):
    for dtype in torch.float32, torch.bfloat16, torch.float16:
        for kernels in cpu(dtype), ReferenceKernels(dtype, 1):
            assert rows_that_a_nan_reaches(kernels, part) == ROWS_THAT_SEE_THE_NAN
