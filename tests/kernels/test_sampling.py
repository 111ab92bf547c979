import itertools

import pytest
import torch
from scipy import stats
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from spec_exec.kernels import Filters, philox
from spec_exec.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.float32, 1)
SETTINGS = list(itertools.product([0.3, 1.0, 2.0], [0, 1, 7, 5000], [1.0, 0.9, 0.2], [0.0, 0.05]))


def as_filters(settings):
    return Filters(*(torch.tensor(column) for column in zip(*settings, strict=True)))


def random_logits(rows):
    return torch.randn(rows, 1003, generator=torch.Generator().manual_seed(0)) * 3


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # the known answers published with Random123
        (0, [0] * 4, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, [0xFFFFFFFF] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            0x299F31D0_A4093822,
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_known_answers(key, counter, expected):
    assert [int(word) for word in philox.philox(torch.tensor(key), tuple(torch.tensor(counter)))] == expected


def test_noise_has_the_right_distributions():
    seeds, offsets = torch.arange(5000), torch.full((5000,), 7)
    gumbel, uniform = philox.gumbel(seeds, offsets, 5), philox.uniform(seeds, offsets)
    assert stats.kstest(gumbel.flatten(), "gumbel_r").pvalue > 1e-3
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3
    assert stats.spearmanr(uniform, gumbel[:, 0]).pvalue > 1e-3


def test_the_reference_filters_as_transformers_does():
    logits = random_logits(len(SETTINGS))
    scores = REFERENCE.filter_logits(logits, as_filters(SETTINGS))
    for row, ours, (temperature, top_k, top_p, min_p) in zip(logits, scores, SETTINGS, strict=True):
        expected = row[None] / temperature
        for warper in MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or len(row)), TopPLogitsWarper(top_p):
            expected = warper(None, expected)
        assert_close(ours.softmax(0), expected[0].softmax(0))


def test_filters_and_draws_match_the_reference(cpu):
    settings = [*SETTINGS, (0.0, 0, 1.0, 0.0), (1e-38, 0, 0.5, 0.0), (1e30, 3, 1.0, 0.0)]
    kernels, logits, filters = cpu(torch.float32), random_logits(len(settings)), as_filters(settings)
    scores = kernels.filter_logits(logits, filters)
    assert_close(scores, REFERENCE.filter_logits(logits, filters))
    seeds = torch.randint(-(2**63), 2**63 - 1, (len(logits),), generator=torch.Generator().manual_seed(1))
    for offset in 0, 17, 2**30 + 5, 2**40:
        offsets = torch.full_like(seeds, offset)
        tokens = kernels.gumbel_argmax(scores, seeds, offsets)
        assert torch.equal(tokens, REFERENCE.gumbel_argmax(scores, seeds, offsets))


def test_ties_and_non_finite_rows(cpu):
    logits = torch.zeros(5, 40)
    logits[0, [9, 30]] = 1
    logits[1, 39] = logits[4, 2] = torch.nan
    logits[2, 3] = torch.inf
    logits[3] = -torch.inf
    filters, zeros = as_filters([(0.0, 0, 1.0, 0.0)] * 4 + [(1.0, 5, 0.5, 0.0)]), torch.zeros(5, dtype=torch.int64)
    for kernels in cpu(torch.float32), REFERENCE:
        assert kernels.gumbel_argmax(kernels.filter_logits(logits, filters), zeros, zeros).tolist() == [9] + [-1] * 4


def test_the_top_share_is_near_the_reference(cpu):
    logits, seeds = random_logits(40), torch.arange(40)
    logits[0, 5], logits[1] = torch.nan, -torch.inf
    for scale, tolerance in (0.0, 1e-5), (0.3, 0.01), (0.8, 0.05):
        arguments = logits, torch.full((40,), scale), seeds, seeds + 9
        assert_close(cpu(torch.float32).top_share(*arguments), REFERENCE.top_share(*arguments), atol=tolerance, rtol=0)
