"""The C++ kernels of sparse attention and hyper-connections. Tests of whole models check the reference."""

import pytest
import torch
from torch.testing import assert_close

from spec_exec.kernels import KvShape
from spec_exec.kernels.reference import ReferenceKernels
from spec_exec.kernels.sparse import NO_ENTRY, Source

from sparse_kernels import PAGE_SIZE, PAGES_EACH, layout_of, run_sparse_kernels


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)], ids=str)
def test_the_kernels_match_the_reference(cpu, dtype, tolerance):
    expected = run_sparse_kernels(ReferenceKernels(dtype, 1))
    assert_close(run_sparse_kernels(cpu(dtype)), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("rows", [slice(138, 139), slice(99, 104), slice(135, 144)], ids=str)
def test_a_row_has_the_same_bits_beside_any_others(cpu, rows):
    among_all = {name: result[rows] for name, result in run_sparse_kernels(cpu(torch.bfloat16)).items()}
    assert_close(run_sparse_kernels(cpu(torch.bfloat16, 1), rows), among_all, atol=0, rtol=0)


def test_of_equal_scores_the_earliest_entries_win(cpu):
    kernels = cpu(torch.float32)
    keys = Source(kernels.allocate_kv(KvShape(1, 8, 8, 4), 2 * PAGES_EACH, PAGE_SIZE), layout_of("cpu", [6, 138]))
    chosen = kernels.sparse.select(torch.ones(2, 8), torch.ones(2, 1), keys, 3)
    assert chosen.tolist() == [[0, NO_ENTRY, NO_ENTRY], [0, 1, 2]]
