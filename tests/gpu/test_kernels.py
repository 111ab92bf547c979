"""Each Triton kernel against the reference, which runs on the CPU."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from spec_exec.kernels import Filters, Norm, Router
from spec_exec.kernels.reference import ReferenceKernels

from attention_layer import (
    ROWS_THAT_SEE_THE_NAN,
    Layer,
    every_mask,
    latent_attention,
    rows_that_a_nan_reaches,
    tree_layout,
)
from gpu_stand_ins import slow_without_a_gpu
from triton_proxy import DTYPES, Triton, assert_near

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on masked lanes

REFERENCE = ReferenceKernels(torch.float32, 1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.sampled(3)
def test_a_matmul_with_its_norm_bias_activation_and_residual(dtype, gated):
    for rows, inputs, outputs in (37, 7, 5), (70, 1500, 1100):  # ours takes the first, and torch's the second
        weight, bias = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5, torch.randn(outputs * (1 + gated))
        x, norm, residual = torch.randn(rows, inputs), Norm(torch.rand(inputs) + 0.5, 1e-2), torch.randn(rows, outputs)
        for own_bias, *extras in (None,), (bias,), (None, norm), (bias, norm, residual):
            ours, expected = (
                kernels.linear(x, kernels.pack(weight, own_bias, gated=gated), *extras)
                for kernels in (Triton(dtype), ReferenceKernels(dtype, 1))
            )
            assert_near(ours, expected, dtype)
        assert_close(Triton(dtype).rms_norm(x, norm), REFERENCE.rms_norm(x, norm))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "num_processors"),
    [
        ({}, 1),
        ({"heads": 2, "kv_heads": 2, "head_dim": 64, "page_size": 32}, 6),
        ({"heads": 7, "kv_heads": 1, "head_dim": 100, "page_size": 3, "window": 11}, 3),
        ({"heads": 4, "kv_heads": 2, "head_dim": 128, "page_size": 80, "window": 40}, 1),
    ],
)
@pytest.mark.sampled(5)
def test_attention_under_every_mask_with_ragged_and_padding_rows(dtype, shape, num_processors):
    expected = every_mask(Layer(ReferenceKernels(dtype, 1), **shape))
    assert_near(every_mask(Layer(Triton(dtype, num_processors), **shape)), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_processors", [1, 40])
@pytest.mark.sampled(4)
def test_latent_attention(dtype, num_processors):
    assert_near(latent_attention(Triton(dtype, num_processors)), latent_attention(ReferenceKernels(dtype, 1)), dtype)


@pytest.mark.parametrize("dtype", slow_without_a_gpu(DTYPES[1:]))
def test_an_fp8_cache(dtype):
    ours, reference = Triton(dtype, 4, has_fp8_cache=True), ReferenceKernels(dtype, 1, has_fp8_cache=True)
    # A value that lies half-way between two of FP8's may be rounded either way, which moves a few results by much.
    for run in (lambda kernels: every_mask(Layer(kernels)), latent_attention):
        expected = run(reference)
        assert (run(ours) - expected).norm() < 0.02 * expected.norm()
    assert rows_that_a_nan_reaches(ours, "value") == ROWS_THAT_SEE_THE_NAN


def test_an_fp8_cache_rounds_as_torch_does_and_saturates():
    every_value = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(1e6).sort().values
    values = torch.cat([every_value, (every_value + every_value.roll(1)) / 2, every_value * 1.03])
    layer = Layer(Triton(has_fp8_cache=True), heads=1, kv_heads=1, head_dim=256)
    layout = layer.layout([0] * 3, [0, 1, 2], key_end=torch.ones(3, dtype=torch.int64))
    attended = layer.run(layout, values.view(3, 256).repeat(1, 3))
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(layer.cache.values.float().cpu()[layout.write_slots].flatten(), expected)
    assert torch.equal(attended[0], expected[:256])  # it sees only itself


@pytest.mark.parametrize("num_processors", [1, 4])
@pytest.mark.parametrize("part", ["value", "latent", "key"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
@pytest.mark.sampled(3)
def test_a_nan_reaches_just_the_rows_that_see_it(part, num_processors):
    assert rows_that_a_nan_reaches(Triton(DTYPES[-1], num_processors), part) == ROWS_THAT_SEE_THE_NAN


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.sampled(2)
def test_a_long_context_is_split_whatever_its_length(window):
    def run(kernels):
        layer = Layer(kernels, heads=2, kv_heads=1, head_dim=200, page_size=16, window=window)
        layer.qkv, layer.norms, layer.inv_freq = torch.randn(2, 400, 800), None, layer.inv_freq[:20]  # partial RoPE
        for sequence, length in enumerate((390, 3)):
            layout = layer.layout([sequence] * length, list(range(length)))
            rotary = kernels.rotary(layout.positions, layer.inv_freq, 1.0)
            kernels.rope_and_cache(layer.qkv[sequence, :length], rotary, layer.cache, layout, None)
        ragged = layer.run(layer.layout([0, 0, 1], [390, 391, 3]))
        return torch.cat([ragged, layer.run(tree_layout(layer, 392, [-1, 0, 0, 2]), layer.qkv[1, :4])])

    assert_near(run(Triton(num_processors=7)), run(REFERENCE), torch.float32)


def test_hundreds_of_sequences_of_which_most_have_no_rows():
    def run(kernels):
        layer = Layer(kernels, heads=1, kv_heads=1)
        layer.table = torch.arange(300)[:, None] % 64
        return layer.run(layer.layout([3] * 2 + [257] * 5 + [280], [0, 1, 0, 1, 2, 3, 4, 0]), layer.qkv[0, :8])

    assert_near(run(Triton()), run(REFERENCE), torch.float32)


def test_the_cache_takes_nothing_from_padding_and_saturates():
    layer = Layer(Triton(torch.float16))
    layer.run(layer.layout([0, 0], [0, 1], write_slots=torch.tensor([-1, 5])), torch.full_like(layer.qkv[0, :2], 1e6))
    for written in layer.cache.keys, layer.cache.values:
        assert written.isfinite().any(2).any(1).nonzero().tolist() == [[5]]
    assert (layer.cache.values[5] == 65504).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(
    ("gated", "shared", "chosen"), [(True, True, True), (False, False, True), (False, False, False)]
)
@pytest.mark.sampled(5)
def test_grouped_gemms(dtype, rows, gated, shared, chosen):
    matrices, x = torch.randn(5, 140, 70) / 8, torch.randn(rows, 70 if shared else 350)
    choices = torch.randint(3, (rows, 5)) * 2 if chosen else None  # two matrices are left out
    ours, expected = (
        kernels.grouped_linear(x, kernels.pack_grouped(5, matrices.__getitem__, gated=gated), choices)
        for kernels in (Triton(dtype), ReferenceKernels(dtype, 1))
    )
    assert_near(ours, expected, dtype)


@pytest.mark.parametrize(
    "router",
    [Router(4, 1, 1, False, None, True, 1.0), Router(5, 6, 2, True, torch.linspace(-0.2, 0.2, 18), False, 2.5)],
)
def test_routing_and_mixing(router):
    logits = torch.randn(20, 18)
    logits[0] = 0  # ties
    choices, weights = Triton().route(logits, router)
    assert_close((choices, weights), REFERENCE.route(logits, router))
    parts, residual = torch.randn(20, router.top_k * 137), torch.randn(20, 137)
    for own in residual, None:
        assert_close(Triton().mix(parts, weights, own), REFERENCE.mix(parts, weights, own))
    lost = set(Triton().route(torch.full((1, 18), torch.nan), router)[0][0].tolist())
    assert len(lost & set(range(18))) == router.top_k


def as_filters(settings):
    return Filters(*(torch.tensor(column) for column in zip(*settings, strict=True)))


@pytest.mark.parametrize("vocab", [301, 2503])
@pytest.mark.sampled(2)
def test_filters(vocab):
    cuts = itertools.product([0, 3, 70, 9000], [1.0, 0.9], [0.0, 0.02])
    settings = [(temperature, *cut) for temperature, cut in zip(itertools.cycle([0.3, 1.0, 4.0]), cuts)]
    settings += [
        (0.0, 5, 0.5, 0.0),
        (1e-30, 0, 0.5, 0.0),
        (1e30, 3, 1.0, 0.0),
        (1.0, 1, 0.01, 1.0),
        (9.0, 0, 0.99, 0.0),
    ]
    logits = torch.randn(len(settings), vocab) * 3
    logits[::2, ::3] = -torch.inf
    logits[4] = logits[4].round()  # ties at the cut
    assert_close(
        Triton().filter_logits(logits, as_filters(settings)), REFERENCE.filter_logits(logits, as_filters(settings))
    )


def test_ties_and_non_finite_rows():
    logits = torch.zeros(6, 2100)
    logits[0, [1030, 1040, 2050]] = 1
    logits[1, 2099] = logits[4, 2] = torch.nan
    logits[2, 3] = torch.inf
    logits[[3, 5]] = -torch.inf
    filters, zeros = as_filters([(0.0, 0, 1.0, 0.0)] * 4 + [(1.0, 5, 0.5, 0.0)] * 2), torch.zeros(6, dtype=torch.int64)
    assert Triton().gumbel_argmax(Triton().filter_logits(logits, filters), zeros, zeros).tolist() == [1030] + [-1] * 5
    assert Triton().top_share(logits, torch.ones(6), zeros, zeros)[1:].tolist() == [0] * 5


def test_the_noise_is_that_of_the_cpu():
    seeds, offsets = torch.randint(-(2**63), 2**63 - 1, (12,)), torch.tensor([0, 17, 2**30 + 5, 2**40] * 3)
    logits, tokens = torch.randn(12, 3001), torch.randint(3001, (12, 70))
    logits[0, :2048] = -torch.inf
    assert torch.equal(Triton().gumbel_argmax(logits, seeds, offsets), REFERENCE.gumbel_argmax(logits, seeds, offsets))
    assert torch.equal(Triton().gumbel_at(seeds, offsets, tokens), REFERENCE.gumbel_at(seeds, offsets, tokens))
    assert torch.equal(Triton().uniform(seeds, offsets), REFERENCE.uniform(seeds, offsets))
    arguments = logits * 3, torch.tensor([0.0, 0.3, 1.0] * 4), seeds, offsets
    assert_close(Triton().top_share(*arguments), REFERENCE.top_share(*arguments))


@pytest.mark.parametrize("nodes", [1, 6, 40])
def test_acceptance_of_chains_and_trees(nodes):
    tokens, num_drafts = torch.randint(2, (30, nodes)), torch.randint(-1, nodes, (30,))  # -1 is a request without rows
    parents = (torch.rand(30, nodes).sqrt() * torch.arange(nodes)).long()
    mistakes = (torch.rand(30, nodes - 1) < 0.25).long()
    chain = tokens[:, :-1] + mistakes, tokens, num_drafts
    assert torch.equal(Triton().count_matches(*chain), REFERENCE.count_matches(*chain))
    tree = parents, tokens.gather(1, parents[:, 1:]) + mistakes, tokens, num_drafts
    assert_close(Triton().walk_tree(*tree), REFERENCE.walk_tree(*tree))
    assert REFERENCE.walk_tree(*tree)[1].max() >= min(3, nodes - 1)
