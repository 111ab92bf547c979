"""Inputs for attention kernels, the same on every back end."""

from dataclasses import replace

import torch

from spec_exec.kernels import AttentionLayout, KvShape, Norm, TreeMask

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


def every_mask(layer):
    outputs = [layer.causal(0, 70), layer.causal(0, 20, sequence=1)]
    ragged = layer.layout([0, 0, 0, 1, 1, 1], [70, 71, 0, 20, 21, 0])
    padding = torch.tensor([0, 0, 1, 0, 0, 1], dtype=torch.bool)
    write_slots, key_end = ragged.write_slots.masked_fill(padding, -1), ragged.key_end * ~padding
    outputs.append(layer.run(replace(ragged, write_slots=write_slots, key_end=key_end), layer.qkv[1, 90:96]))
    outputs.append(layer.run(layer.layout([1] * 5, list(range(22, 27)), key_end=torch.full((5,), 27))))
    outputs.append(layer.run(tree_layout(layer, 72, [-1, 0, 0, 1, 2, 2, 4]), layer.qkv[1, 80:87]))
    return torch.cat(outputs)


def latent_attention(kernels):
    layer = Layer(kernels)
    cache, layout = kernels.allocate_kv(KvShape(1, 82, 70), NUM_PAGES, 8), layer.layout([0] * 40, list(range(40)))
    queries, key = ((torch.randn(40, heads * 70), torch.randn(40, heads * 12)) for heads in (5, 1))
    rotary = kernels.rotary(layout.positions, layer.inv_freq[:6], 1.0)
    joined = kernels.cache_latent(queries, key, Norm(torch.rand(70), 1e-6), rotary, cache, layout)
    return kernels.attention(joined, cache, layout, 0.2, None)


def rows_that_a_nan_reaches(kernels, part):
    """Returns which rows are NaN in a chain of 9 and then in a tree, if a `part` of row 5 and of node 1 holds one."""
    layer = Layer(kernels, heads=2, kv_heads=2)
    chain, tree = layer.layout([0] * 9, list(range(9))), tree_layout(layer, 5, [-1, 0, 0, 1, 2])
    latents = kernels.allocate_kv(KvShape(1, 82, 70), NUM_PAGES, 8)
    outputs = []
    for layout, broken_row in (chain, 5), (tree, 1):
        rows = len(layout.positions)
        if part == "latent":
            queries, key = ((torch.randn(rows, heads * 70), torch.randn(rows, heads * 12)) for heads in (2, 1))
            key[0][broken_row, 3] = torch.nan
            rotary = kernels.rotary(layout.positions, layer.inv_freq[:6], 1.0)
            joined = kernels.cache_latent(queries, key, Norm(torch.rand(70), 1e-6), rotary, latents, layout)
            outputs.append(kernels.attention(joined, latents, layout, 0.2, None))
        else:
            qkv = torch.randn(rows, 3, 48)
            qkv[broken_row, ("query", "key", "value").index(part), 3] = torch.nan
            outputs.append(layer.run(layout, qkv.flatten(1)))
    return torch.cat(outputs).isnan().any(1).nonzero()[:, 0].tolist()


ROWS_THAT_SEE_THE_NAN = [5, 6, 7, 8, 9 + 1, 9 + 3]
