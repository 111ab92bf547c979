from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from spec_exec.kernels import AttentionLayout, KvShape, Norm, TreeMask
from spec_exec.kernels.reference import ReferenceKernels

NUM_PAGES = 64


class Layer:
    """One attention layer with a cache whose unused slots hold NaN, and pages in a shuffled order."""

    def __init__(self, kernels, heads=6, kv_heads=2, head_dim=24, page_size=8, window=None):
        torch.manual_seed(0)
        self.kernels, self.window, self.page_size = kernels, window, page_size
        self.cache = kernels.allocate_kv(KvShape(kv_heads, head_dim), NUM_PAGES, page_size)
        self.cache.keys.fill_(torch.nan)
        self.cache.values.fill_(torch.nan)
        self.table = torch.randperm(NUM_PAGES).view(2, -1)
        self.qkv = torch.randn(2, 100, (heads + 2 * kv_heads) * head_dim)
        self.norms = Norm(torch.rand(head_dim) + 0.5, 1e-6), Norm(torch.rand(head_dim) + 0.5, 1e-6)
        self.inv_freq = torch.rand(head_dim // 2)

    def layout(self, sequence, index, **changes):
        sequence, index = torch.tensor(sequence), torch.tensor(index)
        slots = self.table[sequence, index // self.page_size] * self.page_size + index % self.page_size
        layout = AttentionLayout(self.table, sequence, index, slots, index + 1)
        return replace(layout, **changes)

    def run(self, layout, qkv=None):
        qkv = self.qkv[layout.sequence, layout.positions] if qkv is None else qkv
        rotary = self.kernels.rotary(layout.positions, self.inv_freq, 1.0)
        queries = self.kernels.rope_and_cache(qkv, rotary, self.cache, layout, self.norms)
        return self.kernels.attention(queries, self.cache, layout, 0.3, self.window)

    def causal(self, start, stop, sequence=0):
        return self.run(self.layout([sequence] * (stop - start), list(range(start, stop))))


def tree_layout(layer, start, parents):
    ancestors = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents[1:], 1):
        ancestors[node] |= ancestors[parent]
    mask = TreeMask(torch.full((len(parents),), start), ancestors)
    index = list(range(start, start + len(parents)))
    return layer.layout([0] * len(parents), index, positions=start + ancestors.sum(1) - 1, tree=mask)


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
    def run(layer):
        outputs = [layer.causal(0, 70), layer.causal(0, 20, sequence=1)]
        ragged = layer.layout([0, 0, 0, 1, 1, 1], [70, 71, 0, 20, 21, 0])
        padding = torch.tensor([0, 0, 1, 0, 0, 1], dtype=torch.bool)
        write_slots, key_end = ragged.write_slots.masked_fill(padding, -1), ragged.key_end * ~padding
        outputs.append(layer.run(replace(ragged, write_slots=write_slots, key_end=key_end), layer.qkv[1, 90:96]))
        outputs.append(layer.run(layer.layout([1] * 5, list(range(22, 27)), key_end=torch.full((5,), 27))))
        outputs.append(layer.run(tree_layout(layer, 72, [-1, 0, 0, 1, 2, 2, 4]), layer.qkv[1, 80:87]))
        return torch.cat(outputs)

    tolerance = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}[dtype]  # a key may round either way
    expected = run(Layer(ReferenceKernels(dtype, 1), **shape))
    assert_close(run(Layer(cpu(dtype), **shape)), expected, atol=tolerance, rtol=tolerance)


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
    def run(kernels):
        layer = Layer(kernels)
        cache, layout = kernels.allocate_kv(KvShape(1, 82, 70), NUM_PAGES, 8), layer.layout([0] * 40, list(range(40)))
        queries, key = ((torch.randn(40, heads * 70), torch.randn(40, heads * 12)) for heads in (5, 1))
        rotary = kernels.rotary(layout.positions, layer.inv_freq[:6], 1.0)
        joined = kernels.cache_latent(queries, key, Norm(torch.rand(70), 1e-6), rotary, cache, layout)
        return kernels.attention(joined, cache, layout, 0.2, None)

    assert_close(run(cpu(torch.float32)), run(ReferenceKernels(torch.float32, 1)))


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
