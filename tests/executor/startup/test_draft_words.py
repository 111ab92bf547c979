"""`self`, `lookup` and `auto`, and lookup beside a drafter. Any drafter gives the right text, so these see drafts."""

from copy import deepcopy

import pytest
import torch
from transformers import DynamicCache

from spec_exec import AutoDecodingConfig, ConfigError, DraftTargetDecodingConfig, SamplingParams
from spec_exec.executor.startup.summary import RunSummary
from spec_exec.kernels import INT4
from spec_exec.kernels.rounding import round_matrix, search_scales
from spec_exec.modes import draft_target

from conformance import EVERY_MODE, MTP, altered
from probes import accept_length, ids, price_steps, record_drafts
from random_drafters import write_eagle3
from resolving import resolve, summary
from tiny_models import DATA, PROMPTS, TARGET, copy_model, oracle, write_model

LONG = SamplingParams(max_tokens=40, ignore_eos=True)
SELF = {"speculative_model": "self"}
RELAXED = {"use_relaxed_acceptance_for_thinking": True, "begin_thinking_phase_token": 1, "end_thinking_phase_token": 2}
DSPARK = {"speculative_model": DATA / "dspark-deepspec"}


def rounded_to_int4(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = round_matrix(module.weight.data, INT4, search_scales).dequantise()
    return model


def greedy_share(output, drafts, *, reader, drafter):
    """The share of steps whose drafts are all `drafter`'s greedy choices, on `reader`'s KV from before the anchor."""
    text = output.prompt_token_ids + output.outputs[0].token_ids
    hits = []
    for (_, anchor), draft in drafts.items():
        cache = reader(torch.tensor([text[:anchor]]), use_cache=True).past_key_values
        logits = drafter(torch.tensor([[text[anchor], *draft]]), cache=cache).logits
        hits.append(logits[0, :-1].argmax(-1).tolist() == draft)
    return sum(hits) / len(hits)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("gpt2"), "gpt2", n_embd=48, n_layer=2, n_head=4)


def test_self_drafts_in_int4_on_the_targets_own_kv(make_llm, random_model):
    options = {"dtype": "float32", "backend_kernels": "reference"}  # which leave the activations as they are
    llm = make_llm(random_model, speculative_config=SELF | {"max_draft_len": 3}, **options)
    drafts = record_drafts(llm)
    output = llm.generate("the tea", LONG)
    exact = oracle(random_model)
    rounded = rounded_to_int4(oracle(random_model))
    assert greedy_share(output, drafts, reader=exact, drafter=rounded) == 1
    assert greedy_share(output, drafts, reader=exact, drafter=exact) < 0.9
    assert greedy_share(output, drafts, reader=rounded, drafter=rounded) < 0.9


def test_self_reads_no_prompt_and_takes_no_kv_of_its_own(make_llm, monkeypatch):
    rows_read = []
    read_rows = draft_target.read_rows

    def recording(model, batch, rows):
        rows_read.append(len(rows.tokens))
        return read_rows(model, batch, rows)

    monkeypatch.setattr(draft_target, "read_rows", recording)
    make_llm(speculative_config=SELF | {"max_draft_len": 3}, max_num_tokens=8).generate(PROMPTS[0] * 3, LONG)
    assert set(rows_read) == {1}
    assert resolve(SELF, TARGET).needs.kv_layers == ()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::peft")
def test_the_copy_has_the_adapter_merged_in(make_llm, random_model, tmp_path):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    tuned = get_peft_model(oracle(random_model), LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    tuned.save_pretrained(tmp_path)
    options = {"dtype": "float32", "backend_kernels": "reference", "lora": tmp_path}
    llm = make_llm(random_model, speculative_config=SELF | {"max_draft_len": 3}, **options)
    drafts = record_drafts(llm)
    output = llm.generate("the tea", LONG)
    merged = tuned.merge_and_unload().eval()
    assert greedy_share(output, drafts, reader=merged, drafter=rounded_to_int4(deepcopy(merged))) > 0.9
    assert greedy_share(output, drafts, reader=merged, drafter=rounded_to_int4(oracle(random_model))) < 0.3


@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "seed": 3}])
def test_self_keeps_the_tokens_of_the_16_bit_model(make_llm, plain, settings):
    params = LONG.model_copy(update=settings)
    outputs = make_llm(speculative_config=SELF | {"max_draft_len": 4}).generate(PROMPTS[:4], params)
    assert ids(outputs) == ids(plain.generate(PROMPTS[:4], params))
    assert accept_length(outputs) > 4


def test_self_is_the_whole_model_even_if_it_has_a_drafter_of_its_own(make_llm):
    llm = make_llm(MTP, speculative_config=SELF | {"max_draft_len": 4})
    assert "a copy of the model (Draft_Target), with int4 weights" in llm.summary
    assert accept_length(llm.generate(PROMPTS[:2], LONG)) > 3.5


@pytest.mark.parametrize(
    ("model", "word", "meaning"),
    [
        (TARGET, "lookup", {"decoding_type": "SA"}),
        (TARGET, "auto", {"decoding_type": "SA", "enable_global_pool": True}),
        (MTP, "auto", {"decoding_type": "MTP"}),
    ],
    ids=["lookup", "auto", "auto-mtp"],
)
def test_a_word_drafts_as_the_mode_that_it_stands_for(make_llm, model, word, meaning):
    histograms = []
    for speculation in ({"speculative_model": word}, meaning):
        output = make_llm(model, speculative_config=speculation).generate(PROMPTS[0] * 2, LONG)
        histograms.append(output.outputs[0].speculative_decoding.acceptance_histogram)
    assert histograms[0] == histograms[1]
    assert sum(histograms[0][1:]) > 0


@pytest.mark.parametrize(
    ("model", "speculation", "drafter", "draft_format"),
    [
        (TARGET, DraftTargetDecodingConfig(speculative_model="self"), "a copy of the model (Draft_Target)", "int4"),
        (TARGET, {"speculative_model_dir": "SELF"}, "a copy of the model (Draft_Target)", "int4"),
        (TARGET, SELF | {"draft_quantization": "int8"}, "a copy of the model (Draft_Target)", "int8"),
        (TARGET, AutoDecodingConfig(speculative_model="lookup"), "lookup (SA)", None),
        (TARGET, {"speculative_model": "lookup", "decoding_type": "NGram"}, "lookup (NGram)", None),
        (MTP, {"speculative_model": "lookup"}, "lookup (SA)", None),
        (MTP, SELF | {"decoding_type": "MTP"}, "the model's own (MTP)", "int8"),
        (MTP, {"speculative_model": "auto", "draft_quantization": "int4"}, "the model's own (MTP)", "int4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_each_spelling_runs(model, speculation, drafter, draft_format):
    found = summary(speculation, model)
    assert (found.drafter, found.draft_format, found.suggestions) == (drafter, draft_format, {})


def test_auto_is_lookup_if_the_models_own_drafter_was_not_saved(tmp_path, caplog):
    def without_mtp(tensors):
        return {key: value for key, value in tensors.items() if ".layers.3." not in key}

    model = altered(MTP.name, tmp_path / "model", tensors=without_mtp)
    assert summary({"speculative_model": "auto", "draft_quantization": "int4"}, model).drafter == "lookup (SA)"
    assert "these have no effect: draft_quantization" in caplog.text


def test_auto_decodes_plainly_if_the_model_cannot_take_drafts(make_llm, gpt2, monkeypatch, caplog):
    monkeypatch.setattr(DynamicCache, "is_croppable", False)
    llm = make_llm(gpt2, speculative_config={"speculative_model": "auto"})
    output = llm.generate("the tea the tea", SamplingParams(max_tokens=4))
    assert (llm.args.speculative_config, output.outputs[0].speculative_decoding.total_draft_tokens) == (None, 0)
    assert "It runs without speculation" in caplog.text
    assert "this model cannot speculate" in llm.summary


@pytest.mark.usefixtures("no_weights_fetched")
@pytest.mark.parametrize(
    ("speculation", "options", "message"),
    [
        (SELF, {"quantization": "int4"}, "the target int4 too.*Use lookup"),
        (SELF | {"draft_quantization": "none"}, {}, "smaller than the target"),
        (SELF | {"draft_quantization": "int8"}, {"quantization": "int8"}, "smaller than the target"),
        (SELF | {"decoding_type": "Eagle3"}, {}, "Eagle3"),
        (SELF | {"decoding_type": "SA"}, {}, "has no draft model"),
        ({"speculative_model": "lookup", "decoding_type": "DSpark"}, {}, "contradicts decoding_type DSpark"),
        ({"speculative_model": "auto", "decoding_type": "Draft_Target"}, {}, "contradicts decoding_type Draft_Target"),
        ({"speculative_model": "lookup", "draft_quantization": "int4"}, {}, "has no draft model"),
        ({"speculative_model": "lookup", "speculative_model_dir": "self"}, {}, "given twice"),
    ],
)
def test_a_word_that_cannot_work_is_refused(make_llm, speculation, options, message):
    with pytest.raises(ConfigError, match=message):
        make_llm(speculative_config=speculation, **options)


def test_self_is_neither_run_nor_suggested_where_no_copy_can_be_made(gpt2, tmp_path):
    fp8 = copy_model(TARGET, tmp_path / "fp8", quantization_config={"quant_method": "fp8"})
    for model, message in ((gpt2, "runs on transformers"), (fp8, "is in fp8 already")):
        with pytest.raises(ConfigError, match=f"{message}.*Use lookup or auto"):
            resolve(SELF, model)
        assert list(summary(None, model).suggestions) == ["lookup", "auto"]
    assert list(summary(None).suggestions) == ["self", "lookup", "auto"]
    assert list(summary(None, backend_kernels="reference").suggestions) == ["lookup", "auto"]


@pytest.mark.parametrize("word", ["self", "lookup", "auto"])
def test_a_folder_outranks_the_word_only_if_it_holds_a_checkpoint(tmp_path, monkeypatch, word):
    expected = summary({"speculative_model": word})
    monkeypatch.chdir(tmp_path)
    (tmp_path / word).mkdir()
    assert summary({"speculative_model": word}) == expected
    copy_model(DATA / "dspark-deepspec", tmp_path / "drafter").rename(tmp_path / word)
    assert summary({"speculative_model": word}).drafter == f"{word} (DSpark)"


@pytest.mark.parametrize(
    ("model", "speculation", "options", "joins"),
    [
        (TARGET, DSPARK, {}, True),
        (TARGET, DraftTargetDecodingConfig(speculative_model="self"), {}, True),
        (TARGET, DraftTargetDecodingConfig(speculative_model="self", sa_config=None), {}, False),
        (TARGET, DSPARK | {"sa_config": None}, {}, False),
        (TARGET, DSPARK | {"use_sa_spec": False}, {}, False),
        (TARGET, DSPARK | {"adaptive": False}, {}, False),
        (TARGET, DSPARK | {"adaptive": False, "sa_config": {}}, {}, True),
        (TARGET, DSPARK | {"use_rejection_sampling": True}, {}, False),
        (TARGET, DSPARK | {"acceptance_rate_window_size": 9, "acceptance_rate_threshold": 0.5}, {}, False),
        (TARGET, DSPARK, {"disable_overlap_scheduler": False}, False),
        (MTP, {"decoding_type": "MTP"}, {}, True),
        (*EVERY_MODE["eagle3-tree"], {}, False),
        (MTP, {"decoding_type": "MTP"} | RELAXED, {}, False),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_lookup_joins_unasked_only_where_it_changes_nothing_but_the_speed(model, speculation, options, joins):
    resolved = resolve(speculation, model, **options)
    assert (resolved.mode.create_host_drafter() is not None) == RunSummary.of(resolved).lookup_joins == joins


def test_lookup_drafts_a_repeat_that_the_drafter_misses(make_llm, random_model, tmp_path):
    speculation = {"speculative_model": write_eagle3(tmp_path, 300), "max_draft_len": 3, "adaptive": True}
    one_token_forever = SamplingParams(max_tokens=40, logit_bias={7: 100})
    accepted = []
    for lookup in ({}, {"sa_config": None}):
        llm = make_llm(random_model, speculative_config=speculation | lookup)
        price_steps(llm, lambda report: (1, 0.001))
        output = llm.generate([5, 6], one_token_forever)
        accepted.append(output.outputs[0].speculative_decoding.total_accepted_draft_tokens)
    assert accepted[0] > 10 > 3 > accepted[1]
