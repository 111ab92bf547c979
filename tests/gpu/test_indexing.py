"""The fused index arithmetic against the same in torch, on random tables."""

import pytest
import torch
from torch.testing import assert_close

from spec_exec.kernels import Ragged
from spec_exec.kernels.indexing import IndexKernels, Lengths

from gpu_stand_ins import DEVICE
from triton_proxy import Triton, moved

pytest.importorskip("triton")

SLOTS = 90
COLUMNS = 50


def assert_same(name, *args):
    """Compares what the method returns, and what it leaves in its arguments."""
    found = []
    for indexing, device in (Triton().kernels.indexing, DEVICE), (IndexKernels(), "cpu"):
        own = moved(torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, args), device)
        result = getattr(indexing, name)(*own)
        if isinstance(result, Ragged):
            result = result.starts, result.sequence, result.offset, result.live
        if name == "append_tokens":
            own = own[0][:, :-1]  # the last column is anybody's
        found.append(moved((result, own), "cpu"))
    (result, changed), (expected, expected_changed) = found
    assert_close(result, expected)
    assert_close(*([part for part in parts if not isinstance(part, Ragged)] for parts in (changed, expected_changed)))


@pytest.mark.parametrize("requests", [1, 70])
def test_every_method(requests):
    torch.manual_seed(requests)
    slots = torch.randperm(SLOTS)[:requests]
    lengths = Lengths(*torch.randint(20, (4, SLOTS)))
    tokens = torch.randint(1000, (SLOTS, COLUMNS))

    def counts(limit):
        return torch.randint(limit, (requests,))

    assert_same("gather", (lengths.max_len, torch.rand(SLOTS)), slots)
    assert_same("row_bounds", lengths, torch.randint(5, (SLOTS,)), slots, counts(4), counts(3) * 3)
    assert_same("advance", lengths, slots, counts(9), counts(4))
    assert_same("append_tokens", tokens, slots, counts(COLUMNS) - 1, torch.randint(-1, 9, (requests, 6)), counts(7))

    row_counts = counts(3) * 2 + (requests == 1)
    for num_padding in 0, 37:
        num_rows = int(row_counts.sum()) + num_padding
        assert_same("divide_rows", row_counts, num_rows)
    rows = Ragged.of(row_counts, num_rows)
    assert_same("stored_rows", tokens, slots, rows, counts(COLUMNS), counts(2 * COLUMNS))
    for shape in (num_rows,), (3, num_rows):
        positions = torch.randint(6 * 7, shape)
        assert_same("causal_places", torch.randint(99, (requests, 6)), 7, rows.sequence, positions, positions % 4 > 0)
