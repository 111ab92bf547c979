"""Drafters whose weights are quantised. Their text is right whatever they draft, so their accept length is tested."""

import pytest

from spec_exec import SamplingParams
from spec_exec.kernels import INT8, Kernels
from spec_exec.kernels.formats import INT4, INT6

from conformance import EVERY_MODE
from form_models import opening_forms, round_trained
from probes import accept_length, ids, step_of
from tiny_models import PROMPTS, TARGET, self_drafting

PARAMS = SamplingParams(max_tokens=40)


@pytest.fixture(autouse=True)
def forms():
    with opening_forms():
        yield


@pytest.fixture
def packed_formats(monkeypatch):
    """A list that fills with the format of every weight that is packed."""
    formats = []
    pack_grouped = Kernels.pack_grouped

    def recording(*args, **kwargs):
        weight = pack_grouped(*args, **kwargs)
        formats.append(weight.format.name)
        return weight

    monkeypatch.setattr(Kernels, "pack_grouped", recording)
    return formats


@pytest.mark.parametrize("mode", EVERY_MODE)
@pytest.mark.sampled(6)
def test_stored_weights_draft_as_well_as_their_twins(make_llm, tmp_path, packed_formats, mode):
    """The target is quantised too, so a drafter that has no tables borrows quantised ones."""
    target, speculation = EVERY_MODE[mode]
    quantised_target, twin_target = round_trained(target, tmp_path / "target", INT6)
    quantised = dict(speculation)
    twin = speculation | {"draft_quantization": "none"}
    if "speculative_model" in speculation:
        drafters = round_trained(speculation["speculative_model"], tmp_path / "drafter", INT6)
        quantised["speculative_model"], twin["speculative_model"] = drafters

    outputs = make_llm(quantised_target, speculative_config=quantised).generate(PROMPTS[:6], PARAMS)
    assert "int8" not in packed_formats  # a drafter's default applies only to floats
    assert packed_formats.count("int6") > 0.8 * len(packed_formats)
    assert ids(outputs) == ids(make_llm(quantised_target).generate(PROMPTS[:6], PARAMS))

    twin_outputs = make_llm(twin_target, speculative_config=twin).generate(PROMPTS[:6], PARAMS)
    assert accept_length(outputs) == pytest.approx(accept_length(twin_outputs), rel=0.1)
    assert accept_length(outputs) > 1.8


@pytest.mark.parametrize("mode", EVERY_MODE)
@pytest.mark.sampled(10)
def test_a_drafter_that_is_rounded_to_int4_keeps_most_of_its_accept_length(make_llm, packed_formats, mode):
    target, speculation = EVERY_MODE[mode]
    exact, rounded = (
        make_llm(target, speculative_config=speculation | {"draft_quantization": name}).generate(PROMPTS[:6], PARAMS)
        for name in ("none", "int4")
    )
    assert "int4" in packed_formats
    assert ids(rounded) == ids(exact)
    assert accept_length(rounded) > 0.85 * accept_length(exact)


def test_a_rounded_copy_of_the_target_borrows_its_embedding(make_llm, plain):
    llm = make_llm(speculative_config=self_drafting(draft_quantization="int4"))
    target = step_of(llm).target
    copy = step_of(llm).drafter.model
    assert copy.embedding is target.embedding
    assert copy.head.weight.format == INT4
    assert not target.head.weight.format.is_quantised

    outputs = llm.generate(PROMPTS[:4], PARAMS)
    assert ids(outputs) == ids(plain.generate(PROMPTS[:4], PARAMS))
    assert accept_length(outputs) > 3.5


@pytest.mark.slow
def test_a_stored_copy_of_the_target_has_every_draft_accepted(make_llm, tmp_path):
    quantised, _ = round_trained(TARGET, tmp_path, INT8)
    llm = make_llm(quantised, speculative_config=self_drafting(target=quantised, draft_quantization="auto"))
    assert step_of(llm).drafter.model.head is step_of(llm).target.head
    stats = llm.generate(PROMPTS[0], SamplingParams(max_tokens=21, ignore_eos=True)).outputs[0].speculative_decoding
    assert stats.total_accepted_draft_tokens == 4 * stats.num_spec_steps == 16
