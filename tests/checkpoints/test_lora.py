"""A merged LoRA adapter gives the model that peft trained, and one that cannot be merged is refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from spec_exec import CheckpointError, ConfigError, SamplingParams
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.checkpoints.weights import Weights
from spec_exec.kernels.quantised import QuantisedMatrix

import mock_hub
from quantised_models import FIXTURES, logit_error, write_twin
from sparse_models import write_sparse
from tiny_models import CHATML, byte_tokenizer, copy_model, oracle, with_chat_template, write_model

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

PROMPT = [299, 5, 17, 120, 5, 64, 250, 3, 77, 5, 17, 201]
GREEDY = SamplingParams(max_tokens=24, ignore_eos=True)
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EVERYWHERE = {"target_modules": "all-linear"}
TIED = {"tie_word_embeddings": True}
GPT2 = {"family": "gpt2", "n_embd": 48, "n_layer": 2, "n_head": 4}
PATTERNS = {"rank_pattern": {r"layers\.1\..*_proj": 6, "v_proj": 2}, "alpha_pattern": {"q_proj": 3, "proj": 99}}

# The base model's config, its new vocabulary size, and the adapter's config.
CASES = {
    "patterns": ({}, None, EVERYWHERE | PATTERNS | {"use_rslora": True}),
    "resized-tied-saved-head": (TIED, 320, ATTENTION | {"modules_to_save": ["lm_head"]}),
    "plain": ({}, None, ATTENTION),
    "dora": ({}, None, {"target_modules": ["embed_tokens", "lm_head", "o_proj", "up_proj"], "use_dora": True}),
    "saved-modules": ({}, None, ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    "resized-saved": ({}, 320, ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "resized-updated": ({}, 320, {"target_modules": ["embed_tokens", "lm_head"]}),
    "resized-tied": (TIED, 320, ATTENTION),
    "resized-tied-saved-embedding": (TIED, 320, ATTENTION | {"modules_to_save": ["embed_tokens"]}),
    "tied-saved-embedding": (TIED, None, ATTENTION | {"modules_to_save": ["embed_tokens"]}),
    "tied-saved-head": (TIED, None, ATTENTION | {"modules_to_save": ["lm_head"]}),
    "kept-tied": (TIED, None, ATTENTION | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "all-biases": ({"family": "qwen2"}, None, ATTENTION | {"bias": "all"}),
    "own-biases": ({"family": "qwen2"}, None, ATTENTION | {"bias": "lora_only", "lora_bias": True}),
    "gpt2": (GPT2, None, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "gpt2-resized": (GPT2, 320, EVERYWHERE | {"modules_to_save": ["wte"], "bias": "all"}),
    "gemma": ({"family": "gemma2", "head_dim": 12}, None, EVERYWHERE),
}
# peft's merge adds these updates to the one matrix that is both embedding and head, and so gives another model.
TIED_UPDATES = {
    "embedding": (TIED, 320, {"target_modules": ["embed_tokens"]}),
    "head": (TIED, 320, {"target_modules": ["lm_head"]}),
    "both": (TIED, None, {"target_modules": ["embed_tokens", "lm_head"]}),
    "kept-tied": (TIED, None, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "gpt2-head": (GPT2, None, {"target_modules": ["c_proj", "lm_head"]}),
}


def train(base, folder, vocab_size=None, **settings):
    """Saves an adapter in which everything that can be trained has moved, and returns peft's model."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = oracle(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def scores(llm, prompt=PROMPT):
    """The log-probability of each token of the prompt but the first."""
    output = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0)).outputs[0]
    return torch.tensor([own[token].logprob for own, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)])


def assert_scores(llm, model):
    prompt = [*PROMPT, model.config.vocab_size - 1, 8]
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    assert_close(scores(llm, prompt), expected, atol=2e-4, rtol=1e-4)


def altered(adapter, folder, tensors=lambda stored: stored, **settings):
    shutil.copytree(adapter, folder)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(tensors(load_file(adapter / weights.name)), weights)
    return folder


@pytest.fixture(scope="module")
def trained(random_model, tmp_path_factory):
    """An adapter of `random_model`, and what peft's merge makes of the two."""
    folder = tmp_path_factory.mktemp("adapter")
    return folder, train(random_model, folder, **ATTENTION).merge_and_unload()


@pytest.fixture
def adapter(trained):
    return trained[0]


@pytest.mark.parametrize(
    "case", [*list(CASES)[:2], *(pytest.param(n, marks=pytest.mark.slow) for n in list(CASES)[2:])]
)
def test_it_matches_pefts_merge(make_llm, tmp_path, case):
    config, vocab_size, settings = CASES[case]
    model = train(write_model(tmp_path / "base", **config), tmp_path / "adapter", vocab_size, **settings)
    assert_scores(make_llm(tmp_path / "adapter", dtype="float32"), model.merge_and_unload())


def test_an_adapter_fits_deepseek_v4_under_its_published_names(make_llm, tmp_path):
    write_sparse(tmp_path / "base", "deepseek-v4")
    modules = ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "compressor.gate_proj"]
    model = train(tmp_path / "base", tmp_path / "adapter", target_modules=modules)
    assert_scores(make_llm(tmp_path / "adapter", dtype="float32", skip_tokenizer_init=True), model)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("case", TIED_UPDATES)
def test_an_update_to_a_tied_matrix_gives_the_model_that_was_trained(make_llm, tmp_path, case):
    config, vocab_size, settings = TIED_UPDATES[case]
    model = train(write_model(tmp_path / "base", **config), tmp_path / "adapter", vocab_size, **settings)
    assert_scores(make_llm(tmp_path / "adapter", dtype="float32"), model)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_lora_names_an_adapter_for_a_base_that_has_moved(make_llm, random_model, trained, tmp_path, ranks):
    moved = altered(trained[0], tmp_path / "moved", base_model_name_or_path="/trainer/base")
    with pytest.raises(CheckpointError, match=r"base model cannot be opened.*/trainer/base.*--lora"):
        make_llm(moved)
    assert_scores(make_llm(random_model, lora=moved, dtype="float32", tensor_parallel_size=ranks), trained[1])


def test_an_adapter_on_the_hub_gets_the_revision_of_its_base(make_llm, random_model, trained, tmp_path):
    published = altered(trained[0], tmp_path / "published", base_model_name_or_path="someone/base", revision="v1")
    shutil.copy(random_model / "config.json", published)  # as some trainers leave it
    with mock_hub.serving(tmp_path / "cache") as hub:
        hub.publish("someone/base", random_model, "v1")
        hub.publish("someone/base", write_model(tmp_path / "newer", seed=1, tokenizer=False))
        hub.publish("someone/adapter", published)
        assert_scores(make_llm("someone/adapter", dtype="float32"), trained[1])
        hub.failures["/"] = 503
        assert_scores(make_llm("someone/adapter", dtype="float32"), trained[1])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("quantization", ["int4", "int8"])
def test_it_is_merged_before_any_rounding(make_llm, random_model, trained, tmp_path, quantization):
    # peft's floats may differ from ours in the last bit, which can tip a code, so the twin that is rounded holds ours.
    merged = {key: stored.read().float() for key, stored in open_checkpoint(str(trained[0])).tensors().items()}
    assert_close(merged, trained[1].state_dict(), atol=1e-6, rtol=0)
    twin = copy_model(random_model, tmp_path / "twin")
    save_file(merged, twin / "model.safetensors")

    options = {"dtype": "float32", "quantization": quantization, "skip_tokenizer_init": True}
    expected = scores(make_llm(twin, **options))
    assert_close(scores(make_llm(trained[0], **options)), expected, atol=1e-5, rtol=0)
    assert (scores(make_llm(random_model, **options)) - expected).abs().max() > 0.1


def test_only_the_merged_matrices_of_a_quantised_base_become_floats(make_llm, random_model, adapter, tmp_path, caplog):
    from peft import PeftModel

    # FP8 in blocks of 16 by 16, and its twin in floats.
    fp8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    base = copy_model(random_model, tmp_path / "base", quantization_config=fp8)
    twin = copy_model(random_model, tmp_path / "twin")
    stored = load_file(random_model / "model.safetensors")
    floats = dict(stored)
    for key in [key for key in stored if key.endswith("_proj.weight")]:
        stored[key] = (stored[key] * 8).to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"] = torch.full([-(-size // 16) for size in stored[key].shape], 1 / 8)
        floats[key] = stored[key].float() / 8
    save_file(stored, base / "model.safetensors")
    save_file(floats, twin / "model.safetensors")

    checkpoint = open_checkpoint(str(base), lora=str(adapter))
    assert "changes 4 quantised matrices" in caplog.text
    for module, is_quantised in ("layers.1.self_attn.v_proj", False), ("layers.1.self_attn.k_proj", True):
        assert checkpoint.stored_format(module).is_quantised == is_quantised
        assert isinstance(Weights(checkpoint).read_matrix(f"{module}.weight", 24, 48), QuantisedMatrix) == is_quantised

    merged = PeftModel.from_pretrained(oracle(twin), adapter).merge_and_unload()
    assert_scores(make_llm(base, lora=adapter, dtype="float32", backend_kernels="reference"), merged)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("case", ["gptq-act-order", "gptq-head", "awq", "modelopt-nvfp4"])
def test_an_adapter_on_a_librarys_quantised_base_matches_peft_on_its_twin(make_llm, tmp_path, case):
    """The adapter changes one of the matrices that the layers fuse, and leaves the others quantised."""
    twin = write_twin(tmp_path / "twin", FIXTURES / case)
    model = train(twin, tmp_path / "adapter", target_modules=["q_proj", "up_proj", "lm_head"])
    options = {"lora": tmp_path / "adapter", "dtype": "float32", "skip_tokenizer_init": True}
    assert logit_error(make_llm(FIXTURES / case, backend_kernels="reference", **options), model) < 1e-5
    assert logit_error(make_llm(FIXTURES / case, **options), model) < 0.04


@pytest.mark.parametrize("as_option", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_drafter_is_merged_only_if_it_is_the_adapter(make_llm, random_model, adapter, as_option):
    model = {"model": random_model, "lora": adapter} if as_option else {"model": adapter}

    def run(drafter):
        speculation = {"speculative_model": drafter, "max_draft_len": 3, "draft_quantization": "none"}
        return make_llm(**model, speculative_config=speculation).generate(PROMPT, GREEDY).outputs[0]

    merged, unmerged = run(adapter), run(random_model)
    assert merged.token_ids == unmerged.token_ids
    assert merged.speculative_decoding.acceptance_rate == 1
    assert unmerged.speculative_decoding.acceptance_rate < 1


def test_the_adapters_tokenizer_template_and_end_tokens_outrank_the_bases(random_model, adapter, tmp_path):
    base = with_chat_template(copy_model(random_model, tmp_path / "base"))
    own = altered(adapter, tmp_path / "own", base_model_name_or_path=str(base))
    base_vocabulary = byte_tokenizer().get_vocab()
    other = byte_tokenizer("some other words entirely " * 20)

    def loaded():
        tokenizer = open_checkpoint(str(own)).load_tokenizer()
        return tokenizer.get_vocab(), tokenizer.chat_template

    assert loaded() == (base_vocabulary, CHATML)
    with_chat_template(own, "its own")
    assert loaded() == (base_vocabulary, "its own")
    other.save_pretrained(own)
    assert loaded() == (other.get_vocab(), "its own")
    (own / "chat_template.jinja").unlink()
    assert loaded() == (other.get_vocab(), CHATML)

    (own / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert open_checkpoint(str(own)).read_json("generation_config.json") == {"eos_token_id": 9}


def test_a_whole_model_keeps_a_leftover_adapter_out(random_model, adapter, tmp_path, caplog):
    both = shutil.copytree(adapter, copy_model(random_model, tmp_path / "both"), dirs_exist_ok=True)
    key = "model.layers.0.self_attn.q_proj.weight"
    assert torch.equal(open_checkpoint(str(both)).tensors()[key].read(), load_file(both / "model.safetensors")[key])
    assert "merged only if `lora` names it" in caplog.text


@pytest.mark.usefixtures("no_weights_fetched")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type: 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type: 'SEQ_CLS'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights: 'pissa'"),
        ({"alora_invocation_tokens": [1, 2]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"use_a_future_variant": True}, "use_a_future_variant"),
        ({"r": "wide"}, "a bad r"),
        ({"rank_pattern": {"(": 2}}, "a bad rank_pattern"),
        ({"r": 8}, r"lora_A as \[4, 48\], but its settings imply \[8, 48\]"),
        ({"use_dora": True}, "lacks the tensor .*lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "names no base model"),
    ],
)
def test_settings_are_refused_before_the_bases_weights(adapter, tmp_path, settings, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(str(altered(adapter, tmp_path / "bad", **settings)))


Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def renamed(old, new):
    return lambda stored: {key.replace(old, new): tensor for key, tensor in stored.items()}


def with_tensor(key, tensor):
    return lambda stored: stored | {key: tensor}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: {}, "holds no tensors"),
        (renamed("layers.1.", "layers.2."), r"does not fit.*layers\.2.*has 2 layers"),
        (renamed("q_proj", "qkv_proj"), "does not fit.*qkv_proj, which that model lacks"),
        (renamed("q_proj", "k_proj"), r"does not fit.*k_proj to be \[48, 48\], and it is \[24, 48\]"),
        (with_tensor(f"{Q_PROJ}.lora_A.weight", torch.ones(4, 64)), "does not fit.*the hidden size is 48"),
        (with_tensor(f"{Q_PROJ}.lora_A.weight", torch.full((4, 48), torch.nan)), "NaN.*q_proj.lora_A"),
        (with_tensor(f"{Q_PROJ}.lora_magnitude_vector", torch.ones(48)), "lora_magnitude_vector, which.*unused"),
        (with_tensor(f"{Q_PROJ}.lora_E", torch.ones(4)), "q_proj.lora_E, which that model lacks"),
        (with_tensor("base_model.model.score.weight", torch.ones(2, 48)), "score.weight, which that model lacks"),
        (with_tensor("base_model.model.model.norm.weight", torch.ones(64)), r"norm.weight is \[64\].*\[48\]"),
    ],
)
def test_tensors_that_have_no_place_are_refused(adapter, tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(str(altered(adapter, tmp_path / "bad", change))).tensors()


def test_options_that_cannot_be_honoured_point_the_way(make_llm, random_model, adapter):
    with pytest.raises(CheckpointError, match="merged twice"):
        make_llm(adapter, lora=adapter)
    with pytest.raises(CheckpointError, match=r"has no adapter_config\.json"):
        make_llm(random_model, lora=random_model)
    for options in {"enable_lora": True}, {"lora_config": {"lora_dir": ["adapter"]}}:
        with pytest.raises(ConfigError, match="merge with `lora`"):
            make_llm(random_model, **options)
