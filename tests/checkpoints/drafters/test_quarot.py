"""A drafter that was trained on the original target, beside a rotated one."""

import pytest
import torch
from safetensors.torch import load_file

from spec_exec import CheckpointError, ConfigError, SamplingParams
from spec_exec.checkpoints.drafters.quarot import fold
from spec_exec.kernels import INT8, UNQUANTISED
from spec_exec.kernels.cpu import CpuKernels

import foreign_models
from conformance import altered
from foreign_maths import generated
from probes import accept_length, ids, record_draft_logits, script_drafts
from random_drafters import HIDDEN, write_block_drafter
from rotation import describe, orthogonal, rotate
from tiny_models import DATA, PROMPTS, TARGET, copy_model

DRAFTER = DATA / "dspark-deepspec"
ORIGINAL = {"speculative_model": DRAFTER, "quarot": "original"}
PARAMS = SamplingParams(max_tokens=40)


@pytest.fixture(scope="module")
def rotated(tmp_path_factory):
    return rotate(TARGET, tmp_path_factory.mktemp("quarot") / "target", orthogonal(64))


@pytest.mark.parametrize("name", ["dspark-deepspec", "dspark-speculators"])
@pytest.mark.sampled(2)
def test_with_the_opt_in_the_drafts_are_as_before_and_without_it_they_fail(make_llm, rotated, tmp_path, name, caplog):
    embedding = {"embed_tokens.weight": load_file(TARGET / "model.safetensors")["model.embed_tokens.weight"]}
    drafter = altered(name, tmp_path / "drafter", tensors=lambda own: embedding | own)

    def run(target, **option):
        llm = make_llm(target, speculative_config={"speculative_model": drafter, **option}, dtype="float32")
        outputs = llm.generate(PROMPTS, PARAMS)
        return ids(outputs), accept_length(outputs)

    files = {path: path.read_bytes() for path in (*drafter.iterdir(), *rotated.rglob("*.*"))}
    tokens, length = run(TARGET)
    for _ in range(2):  # a second load does not fold twice
        assert run(rotated, quarot="original") == (tokens, pytest.approx(length, rel=0.01))
    assert "QuaRot" not in caplog.text
    assert all(path.read_bytes() == content for path, content in files.items())
    same_tokens, collapsed = run(rotated)
    assert same_tokens == tokens
    assert collapsed - 1 < (length - 1) / 4  # the Markov head still guesses a few
    assert "speculative_config.quarot: original" in caplog.text


def test_glm_with_a_speculators_drafter(make_llm, tmp_path):
    model = foreign_models.write_target(target := tmp_path / "glm", "glm_moe_dsa")
    flat = write_block_drafter(tmp_path / "flat", 300, markov_rank=8)
    tensors = {name: value.float() for name, value in load_file(flat / "model.safetensors").items()}
    decoder = foreign_models.TINY | {"model_type": "qwen3", "head_dim": 16}
    config = {
        "speculators_model_type": "dspark",
        "transformer_layer_config": decoder,
        "block_size": 4,
        "markov_rank": 8,
    }
    drafter = foreign_models.write(
        tmp_path / "drafter", config | {"aux_hidden_state_layer_ids": [1, 2], "mask_token_id": 0}, tensors
    )
    answer, logits = generated(model, PROMPTS[0], 20), []
    turned = rotate(target, tmp_path / "rotated", orthogonal(HIDDEN))
    for folder, option in (target, None), (turned, "original"), (turned, None):
        speculation = {"speculative_model": drafter, "quarot": option}
        llm = make_llm(folder, speculative_config=speculation, dtype="float32", skip_tokenizer_init=True)
        script_drafts(llm, [PROMPTS[0] + answer])
        seen = record_draft_logits(llm)
        assert ids([llm.generate(PROMPTS[0], SamplingParams(max_tokens=20, ignore_eos=True))]) == [answer]
        logits.append(torch.cat(seen))
    assert (logits[1] - logits[0]).abs().max() < 1e-3 < 0.5 < (logits[2] - logits[0]).abs().max()


@pytest.mark.parametrize("quantisation", ["none", "int8"])
def test_each_block_is_exactly_f_q_before_it_is_quantised(make_llm, tmp_path, monkeypatch, quantisation):
    rough = orthogonal(64).float() * 1.1 + 0.01
    pack, packed = CpuKernels.pack, {}

    def recording(self, weight, *args, weight_format=UNQUANTISED, **options):
        packed[weight.shape] = weight, weight_format is INT8
        return pack(self, weight, *args, weight_format=weight_format, **options)

    monkeypatch.setattr(CpuKernels, "pack", recording)
    make_llm(
        describe(copy_model(TARGET, tmp_path / "t"), rough),
        speculative_config=ORIGINAL | {"draft_quantization": quantisation},
    )
    stored = load_file(DRAFTER / "model.safetensors")["fc.weight"]
    weight, int8 = packed[stored.shape]
    assert (weight.dtype, int8) == (stored.dtype, quantisation == "int8")
    for first in range(0, stored.shape[1], 64):
        assert torch.equal(
            weight[:, first : first + 64], (stored[:, first : first + 64].float() @ rough).to(stored.dtype)
        )


@pytest.mark.usefixtures("no_weights_fetched")
@pytest.mark.parametrize("missing", ["embed_tokens.weight", "lm_head.weight", "fc.weight"])
def test_the_drafter_may_borrow_nothing(make_llm, rotated, tmp_path, missing):
    drafter = altered(
        DRAFTER.name, tmp_path / "d", tensors=lambda own: {key: own[key] for key in own.keys() - {missing}}
    )
    with pytest.raises(CheckpointError, match=f"lacks {missing}"):
        make_llm(rotated, speculative_config=ORIGINAL | {"speculative_model": drafter})


@pytest.mark.usefixtures("no_weights_fetched")
def test_what_is_refused_before_any_weights(make_llm, rotated, tmp_path):
    fp8 = altered(
        DRAFTER.name, tmp_path / "d", quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]}
    )
    with pytest.raises(CheckpointError, match=r"already quantised \(fp8\)"):
        make_llm(rotated, speculative_config=ORIGINAL | {"speculative_model": fp8})
    with pytest.raises(ConfigError, match="is_rot_used"):
        make_llm(speculative_config=ORIGINAL)
    integers = describe(
        copy_model(TARGET, tmp_path / "t"), torch.eye(64), **{"model.layers.0.mlp.up_proj.weight": "W4A8_DYNAMIC"}
    )
    with pytest.raises(CheckpointError, match="ModelSlim W4A8_DYNAMIC"):
        make_llm(integers)


@pytest.mark.parametrize(
    ("rotation", "more", "message"),
    [
        (torch.eye(32), {}, "64 by 64 finite"),
        (torch.eye(64) / 0, {}, "64 by 64 finite"),
        (
            torch.eye(64),
            {"optional": {"quarot": {"rotation_map": {"global_rotation": "../q"}}}},
            "a file of that checkpoint",
        ),
    ],
)
def test_a_bad_rotation_is_refused(make_llm, tmp_path, rotation, more, message):
    with pytest.raises(CheckpointError, match=message):
        make_llm(describe(copy_model(TARGET, tmp_path / "t"), rotation, **more), speculative_config=ORIGINAL)


def test_a_fold_that_overflows_the_stored_dtype_is_refused():
    with pytest.raises(CheckpointError, match="not finite"):
        fold(torch.full((2, 4), 6e4, dtype=torch.float16), torch.ones(2, 2))
