"""Compiles the kernels that real models launch, for a GPU that is not there. Prints what each needs, as JSON.

    python compile_kernels.py 90 bfloat16 qwen3_8b deepseek_v3 others

The back end runs on meta tensors, so the kernels get the arguments and the specialisation that they would on a GPU.
It fails if a kernel's machine code has a race on the tensor cores' registers.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from spec_exec.executor.runner.slot_options import SlotOptions
from spec_exec.kernels import AttentionLayout, Filters, KvShape, Norm, Router, StateShape, TreeMask
from spec_exec.kernels.combinations import Combination, Formula
from spec_exec.kernels.indexing import Lengths
from spec_exec.kernels.options import RowHistories
from spec_exec.kernels.recurrence import DeltaWeights, Recurrence
from spec_exec.kernels.sparse import Reading, Source
from spec_exec.kernels.streams import StreamProjection

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from random_matrices import FORMS, random_matrix
from register_races import disassemble, find_races

PAGES = 1280
DECODE = (1, 8)  # (sequences, rows)
PREFILL = (4, 8192)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def layout(sequences, rows, nodes=0):
    tree = TreeMask(ints(rows), ints(rows, nodes).bool()) if nodes else None
    return AttentionLayout(ints(sequences, PAGES), ints(rows), ints(rows), ints(rows), ints(rows), tree)


def norm(size):
    return Norm(torch.ones(size), 1e-6)


def dense_layer(kernels, hidden, heads, kv_heads, dim, mlp, *, rotary_dim=None, window=None, qk_norm=False, bias=False):
    cache = kernels.allocate_kv(KvShape(kv_heads, dim), PAGES, 32)
    width = (heads + 2 * kv_heads) * dim
    for batch in layout(*DECODE), layout(*PREFILL), layout(64, 64 * 33, nodes=33):
        x = torch.zeros(len(batch.sequence), hidden)
        qkv = kernels.linear(
            x, kernels.pack(torch.zeros(width, hidden), torch.zeros(width) if bias else None), norm(hidden)
        )
        rotary = kernels.rotary(batch.positions, torch.zeros((rotary_dim or dim) // 2), 1.0)
        queries = kernels.rope_and_cache(qkv, rotary, cache, batch, (norm(dim), norm(dim)) if qk_norm else None)
        kernels.attention(queries, cache, batch, 0.1, window)
        inner = kernels.linear(x, kernels.pack(torch.zeros(2 * mlp, hidden), gated=True))
        kernels.linear(inner, kernels.pack(torch.zeros(hidden, mlp)), residual=kernels.rms_norm(x, norm(hidden)))
    kernels.embed(ints(8), kernels.pack(torch.zeros(1000, hidden)))


def grouped_weight(kernels, count, outputs, inputs, gated=False):
    return kernels.pack_grouped(count, lambda _: torch.zeros(outputs * (1 + gated), inputs), gated=gated)


def experts(kernels, hidden, count, size, router):
    gate_up = grouped_weight(kernels, count, size, hidden, gated=True)
    down = grouped_weight(kernels, count, hidden, size)
    for _, rows in DECODE, PREFILL:
        x = torch.zeros(rows, hidden)
        choices, weights = kernels.route(torch.zeros(rows, count), router)
        kernels.mix(kernels.grouped_linear(kernels.grouped_linear(x, gate_up, choices), down, choices), weights, x)


def sampling(kernels, vocab):
    logits = torch.zeros(8, vocab)
    reals = torch.zeros(8)
    seeds = ints(8)
    kernels.gumbel_argmax(kernels.filter_logits(logits, Filters(reals, seeds, reals, reals)), seeds, seeds)
    kernels.top_share(logits, reals, seeds, seeds)
    kernels.gumbel_at(seeds, seeds, ints(8, 64))
    kernels.uniform(seeds, seeds)
    kernels.count_matches(ints(8, 7), ints(8, 8), seeds)
    kernels.walk_tree(ints(8, 65), ints(8, 64), ints(8, 65), seeds)
    kernels.clock()
    kernels.edit_logits(logits, SlotOptions(kernels, 8, vocab, 8).tables, RowHistories(seeds, seeds, ints(8, 7)))
    kernels.score_tokens(logits, seeds, seeds, seeds, 21)


def index_arithmetic(indexing):
    column = ints(8)
    lengths = Lengths(column, column, column, column)
    rows = indexing.divide_rows(column, 8)
    indexing.gather((column, torch.zeros(8)), column)
    indexing.row_bounds(lengths, column, column, column, column)
    indexing.stored_rows(ints(8, 100), column, rows, column, column)
    indexing.causal_places(ints(8, PAGES), 32, column, column, rows.live)
    indexing.append_tokens(ints(8, 100), column, column, ints(8, 8), column)
    indexing.advance(lengths, column, column, column)


def quantised_matrix(form, outputs, inputs):
    """One row in that form, repeated on the meta device."""
    with torch.device("cpu"):
        row = random_matrix(form, 1, inputs)
    tensors = {name: table.to("meta").expand(outputs, -1) for name, table in {"codes": row.codes, **row.tables}.items()}
    return replace(row, **tensors, input_order=None)


def quantised(kernels, forms=("q4_0", "q6_k", "nvfp4"), counts=(8, 8192)):
    for form in forms:
        matrix = quantised_matrix(form, 4096, 4096)
        for rows in counts:
            kernels.linear(torch.zeros(rows, 4096), kernels.pack(matrix))
    kernels.grouped_linear(torch.zeros(8, 4096), kernels.pack_grouped(8, lambda _: matrix, gated=True), ints(8, 2))
    kernels.embed(ints(8), kernels.pack(matrix))


def every_format(kernels):
    quantised(kernels, FORMS, counts=(8, 64, 256, 8192))


def invariant_with_fp8_cache(kernels):
    kernels.has_fp8_cache = kernels.is_row_invariant = True
    dense_layer(kernels, 4096, 32, 8, 128, 12288, qk_norm=True)


def qwen3_8b(kernels):
    dense_layer(kernels, 4096, 32, 8, 128, 12288, qk_norm=True)
    sampling(kernels, 151936)
    index_arithmetic(kernels.indexing)


def deepseek_v3(kernels):
    cache = kernels.allocate_kv(KvShape(1, 576, 512), PAGES, 32)
    for batch in layout(*DECODE), layout(*PREFILL, nodes=3):
        rows = len(batch.sequence)
        absorbed = kernels.grouped_linear(torch.zeros(rows, 128 * 128), grouped_weight(kernels, 128, 512, 128))
        queries = (absorbed, torch.zeros(rows, 128 * 64))
        key = (torch.zeros(rows, 512), torch.zeros(rows, 64))
        joined = kernels.cache_latent(queries, key, norm(512), torch.zeros(rows, 64), cache, batch)
        kernels.grouped_linear(
            kernels.attention(joined, cache, batch, 0.1, None), grouped_weight(kernels, 128, 128, 512)
        )
    experts(kernels, 7168, 256, 2048, Router(8, 8, 4, True, torch.zeros(256), True, 2.5))


def hybrids(kernels):
    """Qwen3.5's DeltaNet, gpt-oss's sinks and experts, and Gemma 4's norms."""
    shape = StateShape(num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128, kernel_size=4)
    states = kernels.allocate_states(shape, 8, 8, 8)
    batch = replace(layout(*DECODE), recurrence=Recurrence(*[ints(1)] * 5))
    projected = torch.zeros(8, shape.num_channels + 4096)
    convolved = kernels.delta_net.short_convolution(projected, torch.zeros(4, shape.num_channels), states, batch)
    weights = DeltaWeights(torch.zeros(32), torch.zeros(32), torch.zeros(128), 1e-6)
    kernels.delta_net.delta_rule(convolved, projected, torch.zeros(8, 64), weights, states, batch)

    x = torch.zeros(8, 4096)
    kernels.attention(x, kernels.allocate_kv(KvShape(8, 64), PAGES, 32), batch, 0.1, 128, torch.zeros(64))
    kernels.take_rows(torch.zeros(32, 2880), ints(8, 4))
    for formula in Formula:
        kernels.combine(Combination(formula), x, None if formula <= Formula.SOFT_CAP else x)

    cache = kernels.allocate_kv(KvShape(2, 512), PAGES, 32)
    queries = kernels.rope_and_cache(x, torch.zeros(8, 512), cache, batch, (norm(512), norm(512)), True)
    kernels.attention(queries, cache, batch, 1.0, None)
    kernels.rotate(kernels.rms_norm(x, norm(256), x), torch.zeros(8, 256), 256)


def sparse(kernels):
    """GLM-5.2 and DeepSeek-V4-Flash, with a rank's 8 heads as they decode, and with all 64 on a prompt."""
    for batch, heads in (layout(*DECODE), 8), (layout(*PREFILL), 64):
        rows = len(batch.sequence)

        def filled(width, value_dim, ratio=1, batch=batch, rows=rows):
            source = Source(kernels.allocate_kv(KvShape(1, width, value_dim, ratio), PAGES, 32), batch)
            kernels.sparse.cache_entries(torch.zeros(rows, width), source)
            return source

        kernels.sparse.layer_norm(torch.zeros(rows, 128), norm(128), torch.zeros(128))
        queries = torch.zeros(rows, heads * 512)
        chosen = kernels.sparse.select(torch.zeros(rows, 32 * 128), torch.zeros(rows, 32), filled(128, 128), 2048)
        reading = Reading(distant=filled(576, 512), selection=chosen)
        kernels.sparse.attend(queries, torch.zeros(rows, heads * 64), reading, 0.1, None)

        kernels.sparse.compress(filled(2048, 2048), torch.zeros(4, 1024), 512)
        kernels.sparse.compress(filled(1024, 1024), torch.zeros(128, 512), 512)
        kernels.rotate(queries, torch.zeros(rows, 64), 512, last_pairs=True)
        chosen = kernels.sparse.select(torch.zeros(rows, 64 * 128), torch.zeros(rows, 64), filled(128, 128, 4), 512)
        for distant in (None, None), (filled(512, 512, 4), chosen), (filled(512, 512, 128), None):
            kernels.sparse.attend(queries, None, Reading(filled(512, 512), 128, *distant), 0.1, torch.zeros(heads))

    streams = torch.zeros(8, 4 * 4096)
    projection = StreamProjection(torch.zeros(24, 4 * 4096), torch.zeros(24), torch.zeros(24), 1e-6)
    logits = kernels.streams.project(streams, projection)
    kernels.streams.write(streams, logits, kernels.streams.read(streams, logits, 4, 1e-6), 20, 1e-6)
    router = Router(6, 1, 1, False, None, True, 1.5, sqrt_softplus=True)
    kernels.route(torch.zeros(8, 256), router, ints(8, 6))


def others(kernels):
    dense_layer(kernels, 576, 9, 3, 64, 1536)  # SmolLM2-135M
    dense_layer(kernels, 3584, 28, 4, 128, 18944, window=4096, bias=True)  # Qwen2-7B
    dense_layer(kernels, 5120, 96, 8, 128, 12288, rotary_dim=64, qk_norm=True, bias=True)  # GLM-4.5
    dense_layer(kernels, 16384, 64, 8, 256, 53248)  # the widest of several models
    dense_layer(kernels, 3840, 16, 1, 512, 15360, qk_norm=True)  # the drafters of Gemma 4 12B
    experts(kernels, 2048, 128, 768, Router(8, 1, 1, False, None, True, 1.0))  # Qwen3-30B-A3B
    sampling(kernels, 256)


def main(capability, dtype, *models):
    target = GPUTarget("cuda", int(capability), 32)
    needs = {}
    searched = set()
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    from spec_exec.kernels.triton import TritonKernels  # its import asks the driver for the target

    def compile_only(kernel, grid):
        def launch(*args, **options):
            compiled = kernel.warmup(*args, grid=grid, **options)
            assert compiled.asm["cubin"]
            assert max(grid[1:], default=0) < 1 << 16, grid
            needs[kernel.__name__] = max(needs.get(kernel.__name__, 0), compiled.metadata.shared)
            if "wgmma" in compiled.asm["ptx"] and compiled.hash not in searched:
                searched.add(compiled.hash)
                races = find_races(disassemble(compiled.asm["cubin"]))
                assert not races, f"{kernel.__name__} overwrites a running matmul's operand: {races[0]}, with {options}"

        return launch

    triton.JITFunction.__getitem__ = compile_only
    with torch.device("meta") as device:
        for model in models:
            globals()[model](TritonKernels(getattr(torch, dtype), device, num_processors=132))
    print(json.dumps(needs))


if __name__ == "__main__":
    main(*sys.argv[1:])
