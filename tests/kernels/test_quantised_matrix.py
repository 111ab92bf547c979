"""Cutting, joining and sorting a quantised matrix changes no weight."""

import pytest
import torch

from spec_exec.kernels.quantised import E2M1_VALUES, CodeType, QuantisedMatrix

from random_matrices import FORMS, random_matrix


def test_e2m1_codes_have_their_values():
    assert CodeType.E2M1.values_of(torch.arange(16, dtype=torch.uint8)).tolist() == list(E2M1_VALUES)


@pytest.mark.parametrize("form", FORMS)
def test_any_part_has_the_weights_of_the_whole(form):
    matrix = random_matrix(form, 6, 600)
    weights = matrix.dequantise()
    assert weights.shape == matrix.shape == (6, 600)
    for start, stop in (0, 100), (128, 600), (256, 512), (32, 48), (7, 301), (599, 600):
        part = matrix.take_inputs(slice(start, stop))
        assert torch.equal(part.dequantise(), weights[:, start:stop])
        assert torch.equal(part.take_inputs(slice(0, 1)).dequantise(), weights[:, start : start + 1])
    rows = torch.tensor([5, 0, 3])
    joined = QuantisedMatrix.join([matrix[rows], matrix[1:3]]).pad_rows(2)
    assert torch.equal(joined.dequantise(), torch.cat([weights[rows], weights[1:3], torch.zeros(2, 600)]))


@pytest.mark.parametrize("group_size", [5, 32, 40, 128])
def test_scattered_groups_keep_their_scales(group_size):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (4, 256), generator=generator, dtype=torch.uint8)
    groups = torch.randperm(256, generator=generator) // group_size
    scales = torch.rand(4, int(groups.max()) + 1, generator=generator)
    matrix = QuantisedMatrix.from_scattered_groups(CodeType.UINT4, codes, groups, scales=scales, zero_point=8)
    assert torch.equal(matrix.dequantise(), scales[:, groups] * (codes.float() - 8))


def test_different_formats_are_not_joined():
    with pytest.raises(ValueError, match="different quantised formats"):
        QuantisedMatrix.join([random_matrix("q4_k", 2, 256), random_matrix("q6_k", 2, 256)])
