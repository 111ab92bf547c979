"""Runs every kernel of sparse attention and of hyper-connections once, on seeded inputs of awkward sizes."""

import torch

from spec_exec.kernels import AttentionLayout, KvShape, Norm, Router
from spec_exec.kernels.sparse import Reading, Source
from spec_exec.kernels.streams import StreamProjection

PAGE_SIZE = 6  # which no ratio divides
PAGES_EACH = 24
LENGTHS = (139, 11)
NUM_ROWS = sum(LENGTHS) + 1  # the last is padding


def layout_of(device, rows=slice(None)):
    table = torch.randperm(2 * PAGES_EACH, generator=torch.Generator().manual_seed(0)).view(2, -1)
    sequence = torch.tensor([0] * LENGTHS[0] + [1] * (LENGTHS[1] + 1))
    positions = torch.cat([*map(torch.arange, LENGTHS), torch.tensor([0])])
    live = torch.arange(NUM_ROWS) < NUM_ROWS - 1
    slots = table[sequence, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    by_row = (sequence, positions, slots.where(live, -1), positions + live)
    return AttentionLayout(table.to(device), *(column[rows].clone().to(device) for column in by_row))


def run_sparse_kernels(kernels, rows=slice(None)):
    """Returns each kernel's results for `rows`, after all the rows have been cached."""
    generator = torch.Generator().manual_seed(1)
    device = kernels.device
    sparse = kernels.sparse

    def floats(*shape):
        return torch.randn(shape, generator=generator).to(device)

    def by_row(width):
        return floats(NUM_ROWS, width)[rows].clone()

    def filled(x, ratio=1, value_dim=None):
        width = x.shape[1]
        cache = kernels.allocate_kv(KvShape(1, width, value_dim or width, ratio), 2 * PAGES_EACH, PAGE_SIZE)
        sparse.cache_entries(x, Source(cache, layout_of(device)))
        return Source(cache, layout_of(device, rows))

    # Small integers make the indexer's scores exact, and many of them equal.
    index_queries = by_row(3 * 10).round()
    index_weights = by_row(3).round()
    chosen = sparse.select(index_queries, index_weights, filled(floats(NUM_ROWS, 10).round()), 9)
    chosen_groups = sparse.select(index_queries, index_weights, filled(floats(NUM_ROWS, 10).round(), 4), 5)

    queries = by_row(5 * 22)
    latents = Reading(distant=filled(floats(NUM_ROWS, 28), value_dim=22), selection=chosen)
    recent = filled(floats(NUM_ROWS, 22))
    groups = filled(floats(NUM_ROWS, 22), ratio=4)
    sinks = floats(5)

    streams = by_row(3 * 20)
    logits = kernels.streams.project(streams, StreamProjection(floats(15, 60) / 8, floats(15), floats(15), 1e-6))
    router = Router(2, 1, 1, False, floats(7), True, 1.5, sqrt_softplus=True)
    given = floats(NUM_ROWS, 7).argsort()[rows, :2].contiguous()
    matrices = floats(3, 9, 20).cpu()
    experts = kernels.pack_grouped(3, lambda index: matrices[index])
    results = {
        "chosen": chosen,
        "chosen groups": chosen_groups,
        "latents": sparse.attend(queries, by_row(5 * 6), latents, 0.3, None),
        "window": sparse.attend(queries, None, Reading(recent, 7), 0.3, sinks),
        "window and all groups": sparse.attend(queries, None, Reading(recent, 7, groups), 0.3, sinks),
        "window and chosen groups": sparse.attend(queries, None, Reading(recent, 7, groups, chosen_groups), 0.3, sinks),
        "overlapping groups": sparse.compress(filled(floats(NUM_ROWS, 44)), floats(4, 22), 11),
        "long groups": sparse.compress(filled(floats(NUM_ROWS, 22)), floats(16, 11), 11),
        "layer norm": sparse.layer_norm(by_row(19), Norm(floats(19), 1e-6), floats(19)),
        "last pairs": kernels.rotate(queries, by_row(6), 22, last_pairs=True),
        "read": kernels.streams.read(streams, logits, 3, 1e-6),
        "write": kernels.streams.write(streams, logits, by_row(20), 4, 1e-6),
        "routed": torch.cat(kernels.route(by_row(7), router), dim=1),
        "hashed": torch.cat(kernels.route(by_row(7), router, given), dim=1),
        "skipped": kernels.grouped_linear(by_row(20), experts, given.clamp(max=3), may_skip=True),
    }
    return {name: result.cpu() for name, result in results.items()}
