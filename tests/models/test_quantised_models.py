"""Models whose matrices are stored quantised: they stay so in memory, and compute what their twins do."""

import pytest
import torch
from torch.testing import assert_close

from spec_exec import ConfigError, LlmArgs, SamplingParams
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.distributed.group import ALONE
from spec_exec.kernels import INT8, Kernels, create_kernels
from spec_exec.models import plan_target

from form_models import FAMILIES, MIXED, opening_forms, round_trained, write_random
from native_logits import TOKENS, our_logits
from probes import step_of
from random_matrices import FORMS
from thread_ranks import on_ranks
from tiny_models import PROMPTS, TARGET, oracle, write_model

# The C++ kernels round a quantised matrix's inputs to 8 bits. This bounds the error of a typical row of logits, as a
# share of the row's size. It is not a bound for every row, since a router may choose another expert at a near tie.
CPU_ERROR = 0.05
# A row of these has whole groups and whole super groups in every form, and needs no padding.
ALIGNED = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "vocab_size": 320}
ALIGNED_HEADS = {
    "dense": {},
    "moe": {"head_dim": 64},
    "mla": {"q_lora_rank": 256, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64},
}


def every_form_and_family(*quick):
    """Parametrises over all pairs, of which only the `quick` ones are not slow."""
    pairs = [(form, family) for form in (*FORMS, MIXED) for family in FAMILIES]
    params = [pytest.param(*pair, marks=[] if pair in quick else [pytest.mark.slow]) for pair in pairs]
    return pytest.mark.parametrize(("form", "family"), params)


@pytest.fixture(autouse=True)
def forms():
    with opening_forms():
        yield


@pytest.fixture
def packed(monkeypatch):
    """A list that fills with every weight that is packed."""
    weights = []
    pack_grouped = Kernels.pack_grouped

    def recording(*args, **kwargs):
        weights.append(pack_grouped(*args, **kwargs))
        return weights[-1]

    monkeypatch.setattr(Kernels, "pack_grouped", recording)
    return weights


def twin_logits(twin):
    return oracle(twin)(TOKENS[None]).logits[0]


def typical_error(logits, expected):
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()


def load_with_prediction(folder, **options):
    """Loads a target, and returns the size that was predicted for its weights."""
    kernels = create_kernels("cpu", torch.bfloat16, 1)
    plan = plan_target(open_checkpoint(str(folder)), LlmArgs(model=folder, **options))
    plan.load(kernels, ALONE, drafter_bytes=0)
    return plan.weight_bytes(kernels, ALONE)


@every_form_and_family((MIXED, "dense"), (MIXED, "mla"))
def test_logits_match_the_twin_in_transformers(tmp_path, form, family):
    quantised, twin = write_random(tmp_path, family, form)
    expected = twin_logits(twin)
    assert_close(our_logits(quantised, "reference"), expected, atol=2e-4, rtol=2e-4)
    assert typical_error(our_logits(quantised), expected) < CPU_ERROR


@every_form_and_family(("gptq_act_order", "moe"))
def test_two_ranks_match_the_twin_and_each_other_however_the_text_is_chunked(tmp_path, form, family):
    """The ranks' shares of the heads end in the middle of a group, and the vocabulary does not divide evenly."""
    quantised, twin = write_random(tmp_path, family, form)
    expected = twin_logits(twin)
    exact, _ = on_ranks(2, lambda group: our_logits(quantised, "reference", group))
    assert_close(exact, expected, atol=2e-4, rtol=2e-4)

    first, *others = on_ranks(2, lambda group: our_logits(quantised, group=group))
    others += on_ranks(2, lambda group: our_logits(quantised, group=group, chunks=(3, 1, 66)))
    assert typical_error(first, expected) < CPU_ERROR
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.slow
def test_act_order_experts_of_whole_groups_are_sharded_in_their_sorted_order(tmp_path, packed):
    quantised, twin = write_random(tmp_path, "moe", "gptq_act_order", moe_intermediate_size=128)
    logits, _ = on_ranks(2, lambda group: our_logits(quantised, "reference", group))
    assert_close(logits, twin_logits(twin), atol=2e-4, rtol=2e-4)
    downs = [weight for weight in packed if len(weight.data) == 5 and weight.in_features == 64]
    assert [weight.quantisation.input_order for weight in downs] == [None] * 4  # two layers on two ranks


@pytest.mark.slow
def test_experts_that_differ_in_format_are_widened_with_a_warning(tmp_path, caplog):
    quantised, twin = write_random(tmp_path, "moe", lambda key: "q8_0" if ".experts.3." in key else "q4_0")
    assert_close(our_logits(quantised, "reference"), twin_logits(twin), atol=2e-4, rtol=2e-4)
    assert "experts in layers.0.mlp.experts" in caplog.text


@every_form_and_family(("q4_k", "mla"))
def test_the_weights_take_their_stored_size_which_is_predicted(tmp_path, packed, form, family):
    quantised, _ = write_random(tmp_path, family, form, **ALIGNED | ALIGNED_HEADS[family])
    predicted = load_with_prediction(quantised)
    held = sum(weight.nbytes for weight in packed)
    router_padding = 2 * 32 * 256 * 2  # in each layer, less than a panel of 32 bfloat16 rows
    assert predicted <= held <= predicted + router_padding

    matrices = open_checkpoint(str(quantised)).matrices.values()
    stored = sum(matrix.format.weight_bytes(matrix.shape.numel(), torch.bfloat16) for matrix in matrices)
    held_quantised = sum(weight.nbytes for weight in packed if weight.format.is_quantised)
    if family == "mla":  # the keys' half of `kv_b_proj` is widened
        assert 0.9 * stored < held_quantised < stored
    else:
        assert held_quantised == stored


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("quantization", ["int4", "int8", None])
@pytest.mark.sampled(3)
def test_the_size_of_weights_that_are_rounded_while_they_load_is_predicted(tmp_path, packed, quantization, is_tied):
    write_model(tmp_path, tokenizer=False, tie_word_embeddings=is_tied, **ALIGNED)
    assert load_with_prediction(tmp_path, quantization=quantization) == sum(weight.nbytes for weight in packed)


def test_a_stored_table_serves_as_embedding_and_as_tied_head(tmp_path, make_llm):
    quantised, _ = write_random(tmp_path, "dense", "q6_k")
    target = step_of(make_llm(quantised)).target
    assert target.head is target.embedding is target.lend_head_as(INT8)
    assert target.head.weight.format.name == "int6"


def test_an_int4_target_has_a_finer_head_and_an_exact_embedding(make_llm, packed):
    make_llm(quantization="int4")
    embedding, head, *layers = (weight.format.name for weight in packed)
    assert (embedding, head, set(layers)) == ("none", "int6", {"int4"})


@pytest.mark.usefixtures("no_weights_fetched")
def test_a_quantised_checkpoint_is_never_rounded_again(tmp_path, make_llm):
    quantised, _ = round_trained(TARGET, tmp_path, INT8)
    with pytest.raises(ConfigError, match=r"already quantised \(test forms\).*int4.*Remove it, or name"):
        make_llm(quantised, quantization="int4")
    speculation = {"decoding_type": "Draft_Target", "speculative_model": quantised, "draft_quantization": "int4"}
    with pytest.raises(ConfigError, match=r"draft_quantization.*already quantised.*Use auto"):
        make_llm(speculative_config=speculation)


@pytest.mark.slow
def test_a_transformers_target_widens_its_weights_with_a_warning(tmp_path, make_llm, caplog):
    source = write_model(tmp_path / "source", "olmo2")
    quantised, twin = round_trained(source, tmp_path, INT8)
    llm = make_llm(quantised, dtype="float32", model_impl="transformers")
    assert "(test forms) are widened to float32" in caplog.text

    prompt = PROMPTS[0]
    expected = oracle(twin).generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
    assert llm.generate(prompt, SamplingParams(max_tokens=8, ignore_eos=True)).outputs[0].token_ids == expected.tolist()
    with pytest.raises(ConfigError, match=r"quantization.*Remove it"):
        make_llm(quantised, quantization="int8", model_impl="transformers")
