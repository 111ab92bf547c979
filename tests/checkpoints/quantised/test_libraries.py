"""Each format unpacks to exactly its own library's weights, and runs as the float model with those weights does."""

import functools
import hashlib
import json

import pytest
import torch

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.kernels.quantised import QuantisedMatrix

from foreign_models import write
from quantised_models import FIXTURE_NAMES, FIXTURES, WRITERS, logit_error, read_checkpoint, write_twin
from tiny_models import oracle

CASES = [*FIXTURE_NAMES, *WRITERS]
# Bounds on `logit_error`. The C++ kernels round the activations of integer and FP4 matrices to 8 bits.
BOUNDS = {"reference": 1e-5, "cpu": 0.04}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a case's folder, with the library's weights if it is written here. Each is written once."""

    @functools.cache
    def write_case(case):
        if case in FIXTURE_NAMES:
            return FIXTURES / case, None
        folder = tmp_path_factory.mktemp(case)
        return folder, WRITERS[case](folder)

    return write_case


def quantised_matrices(folder):
    tensors = {key: stored.read() for key, stored in Checkpoint(str(folder)).tensors().items()}
    return {key: tensor for key, tensor in tensors.items() if isinstance(tensor, QuantisedMatrix)}


@pytest.mark.parametrize("case", FIXTURE_NAMES)
def test_weights_have_the_digests_of_the_librarys_own(case):
    digests = json.loads((FIXTURES / case / "expected.json").read_text())
    matrices = quantised_matrices(FIXTURES / case)
    assert matrices.keys() == {f"{module}.weight" for module in digests} != set()
    for module, expected in digests.items():
        weights = matrices[f"{module}.weight"].dequantise(getattr(torch, expected["dtype"])) + 0.0  # without -0.0
        assert hashlib.sha256(weights.view(torch.uint8).numpy().tobytes()).hexdigest() == expected["sha256"], module


@pytest.mark.parametrize("case", WRITERS)
def test_weights_equal_the_librarys_own(written, case):
    folder, expected = written(case)
    matrices = quantised_matrices(folder)
    assert matrices.keys() == expected.keys() != set()
    for key, weights in expected.items():
        assert torch.equal(matrices[key].dequantise(weights.dtype), weights), key


@pytest.mark.parametrize("case", CASES)
def test_a_shard_has_the_whole_matrixs_weights_wherever_it_is_cut(written, case):
    folder, _ = written(case)
    matrices = quantised_matrices(folder)
    widest = max(matrices, key=lambda key: matrices[key].shape[1])
    stored = Checkpoint(str(folder)).tensors()[widest]
    whole = matrices[widest].dequantise()
    for rows in (slice(None), slice(3, 37), slice(32, 10_000)):
        for columns in (slice(None), slice(32, 64), slice(48, None), slice(5, 71), slice(33, 35)):
            assert torch.equal(stored.read_shard(rows, columns).dequantise(), whole[rows, columns]), (rows, columns)


@pytest.mark.parametrize("case", CASES)
def test_the_settings_predict_each_matrixs_format(written, case):
    """A prediction leaves out what a row has only once: its own scale, or the rest of a short last group."""
    checkpoint = Checkpoint(str(written(case)[0]))
    for key, stored in checkpoint.tensors().items():
        if len(stored.shape) != 2:
            continue
        predicted = checkpoint.stored_format(key.removeprefix("model.").removesuffix(".weight"))
        matrix = stored.read()
        assert matrix.shape == stored.shape
        assert predicted.is_quantised == isinstance(matrix, QuantisedMatrix), key
        if predicted.is_quantised:
            actual = matrix.format
            assert (predicted.name, predicted.bits, predicted.group_size) == (
                actual.name,
                actual.bits,
                actual.group_size,
            )
            unpredicted_bytes = (actual.scale_bits - predicted.scale_bits) * stored.shape[1] / 8
            once_a_row = predicted.group_size in (None, 16) or stored.shape[1] % predicted.group_size
            assert 0 <= unpredicted_bytes <= (4.001 if once_a_row else 0), key


@pytest.mark.sampled(5)
@pytest.mark.parametrize("case", CASES)
def test_logits_are_those_of_the_dequantised_twin(make_llm, written, tmp_path, case):
    folder, _ = written(case)
    twin = oracle(write_twin(tmp_path / "twin", folder))
    for backend, bound in BOUNDS.items():
        llm = make_llm(folder, dtype="float32", backend_kernels=backend, skip_tokenizer_init=True)
        assert logit_error(llm, twin) < bound, backend


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gptq-act-order", "modelopt-mixed"])
def test_logits_on_two_ranks(make_llm, tmp_path, case):
    """The ranks cut the MLP's 96 inputs, and the attention's 64, into two."""
    llm = make_llm(FIXTURES / case, dtype="float32", tensor_parallel_size=2, skip_tokenizer_init=True)
    assert logit_error(llm, oracle(write_twin(tmp_path / "twin", FIXTURES / case))) < BOUNDS["cpu"]


def test_the_looser_bound_would_notice_one_matrixs_zero_points_being_off_by_one(make_llm, tmp_path):
    config, tensors = read_checkpoint(FIXTURES / "gptq-v2")
    tensors["model.layers.0.mlp.down_proj.qzeros"] -= 0x11111111
    llm = make_llm(write(tmp_path / "wrong", config, tensors), dtype="float32", skip_tokenizer_init=True)
    assert logit_error(llm, oracle(write_twin(tmp_path / "twin", FIXTURES / "gptq-v2"))) > 2 * BOUNDS["cpu"]


def test_the_act_order_fixture_has_scattered_groups_and_zero_points_of_zero():
    """Version 1 stores a zero point less one, so one of 0 borrows from its neighbour."""
    matrix = quantised_matrices(FIXTURES / "gptq-act-order")["model.layers.0.self_attn.q_proj.weight"]
    assert matrix.input_order is not None
    assert (matrix.zero_points == 0).any()


@pytest.mark.parametrize("case", ["gptq-v2", "modelopt-nvfp4", "modelopt-mixed"])
def test_settings_may_be_in_the_librarys_own_file_alone(tmp_path, case):
    config, tensors = read_checkpoint(FIXTURES / case)
    del config["quantization_config"]
    write(tmp_path, config, tensors)
    (own_file,) = (FIXTURES / case).glob("*_config.json")
    (tmp_path / own_file.name).write_bytes(own_file.read_bytes())

    expected = quantised_matrices(FIXTURES / case)
    matrices = quantised_matrices(tmp_path)
    assert matrices.keys() == expected.keys()
    assert all(torch.equal(matrices[key].dequantise(), expected[key].dequantise()) for key in expected)


def test_unused_settings_are_announced_once(caplog, tmp_path):
    folder = write(tmp_path, *read_checkpoint(FIXTURES / "modelopt-fp8"))
    for each in folder, folder, FIXTURES / "gptq":
        Checkpoint(str(each)).tensors()
    assert caplog.text.count("are used as stored") == 1
    assert "quantising the activations and KV cache are not" in caplog.text
