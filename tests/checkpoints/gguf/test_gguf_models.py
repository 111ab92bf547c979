"""Tiny models as GGUF files, against transformers on their twins: the same weights, dequantised by `gguf`."""

import json
from itertools import cycle

import numpy as np
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

from spec_exec import CheckpointError, SamplingParams
from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.checkpoints.weights import Weights
from spec_exec.distributed.group import ALONE
from spec_exec.kernels import Ragged, create_kernels
from spec_exec.kernels.quantised import QuantisedMatrix
from spec_exec.models.batch import Sequences, SlotState
from spec_exec.models.causal_lm import CausalLM

from gguf_files import write_gguf
from probes import accept_length, ids
from thread_ranks import on_ranks
from tiny_models import DATA, DEEPSEEK, EXPERTS, GROUPED, PROMPTS, byte_tokenizer, copy_model, oracle, write_model

SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 32, "factor": 16.0}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
NO_MTP = {"num_nextn_predict_layers": 0}
FAMILIES = {
    "llama3-rope-tied": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
    "llama-linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
    "mistral-window": ("mistral", {"sliding_window": 9, "head_dim": 16}),
    "qwen2": ("qwen2", {}),
    "qwen3-yarn": ("qwen3", {"head_dim": 16, "rope_parameters": YARN | {"beta_fast": 2.0}}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"num_experts": 7, "norm_topk_prob": True, "head_dim": 16}),
    "glm4.5": ("glm4_moe", GROUPED | NO_MTP | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "deepseek-v3-yarn": (
        "deepseek_v3",
        DEEPSEEK | NO_MTP | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    ),
    "deepseek-v3-full-rank": (
        "deepseek_v3",
        DEEPSEEK | NO_MTP | {"q_lora_rank": None, "norm_topk_prob": False, "attention_bias": True},
    ),
}
# Rows that are whole blocks of 32, and of 256.
NARROW = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
QUANTISED_TYPES = [Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.MXFP4]
TOKENS = torch.randint(256, (48,), generator=torch.Generator().manual_seed(0))
PARAMS = SamplingParams(max_tokens=24, ignore_eos=True)

# The root mean square of the logits' error, over that of the logits. The C++ kernels round activations to 8 bits.
BOUNDS = {"reference": 1e-5, "cpu": 0.05}


def our_logits(path, backend="cpu", group=ALONE):
    checkpoint = open_checkpoint(str(path))
    kernels = create_kernels(backend, torch.float32, 1)
    model = CausalLM(checkpoint, read_decoder_spec(checkpoint), kernels, group)
    caches = [kernels.allocate_kv(shape, 3, 16) for shape in model.kv_layers]
    state = SlotState(kernels, 1, 48, 16)
    state.tokens[0, :48] = TOKENS
    state.page_table[0, :3] = torch.arange(3)
    length = torch.tensor([48])
    batch = Sequences.select(state, torch.tensor([0]), 3).stored_rows(Ragged.of(length, 48), torch.tensor([0]), length)
    return model.logits(model.forward(batch, caches).hidden)


def logits_of(model):
    return model(TOKENS[None]).logits[0].detach()


def error_of(logits, expected):
    return float((logits - expected).norm() / expected.norm())


def assert_matches_twin(path, twin):
    expected = logits_of(oracle(twin))
    for backend, bound in BOUNDS.items():
        assert error_of(our_logits(path, backend), expected) < bound


def mixture(*types):
    """Gives the types to the kinds of matrix in turn, so that the projections of one input differ."""
    turns = cycle(types)
    chosen = {}
    return lambda name, _: chosen[name] if name in chosen else chosen.setdefault(name, next(turns))


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("wide"), tokenizer=False, **WIDE)


@pytest.fixture(scope="module")
def narrow_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("narrow"), **NARROW)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_has_the_logits_of_its_original(tmp_path, name):
    family, config = FAMILIES[name]
    folder = write_model(tmp_path / "model", family, tokenizer=False, **config)
    path = write_gguf(folder, tmp_path / "model.gguf")
    assert_close(our_logits(path), logits_of(oracle(folder)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("ggml_type", [*QUANTISED_TYPES, Type.F16, Type.BF16], ids=lambda each: each.name)
@pytest.mark.sampled(5)
def test_every_type_has_the_logits_of_its_twin(wide_model, tmp_path, ggml_type):
    path = write_gguf(wide_model, tmp_path / "model.gguf", ggml_type, twin=tmp_path / "twin")
    assert_matches_twin(path, tmp_path / "twin")


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", NARROW | EXPERTS | {"num_experts": 4, "norm_topk_prob": True, "moe_intermediate_size": 32}),
        ("llama", NARROW | {"attention_bias": True}),
        ("glm4_moe", NARROW | GROUPED | NO_MTP | {"moe_intermediate_size": 32}),
        (
            "deepseek_v3",
            DEEPSEEK
            | NO_MTP
            | {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "q_lora_rank": 32}
            | {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 16},
        ),
    ],
)
@pytest.mark.sampled(4)
def test_mixed_types_are_held_as_predicted_and_shard_over_ranks(tmp_path, family, config):
    folder = write_model(tmp_path / "model", family, tokenizer=False, **config)
    types = mixture(Type.Q4_0, Type.Q8_0, Type.Q5_1, Type.MXFP4, Type.Q5_0)
    path = write_gguf(folder, tmp_path / "model.gguf", types, twin=tmp_path / "twin")
    expected = logits_of(oracle(tmp_path / "twin"))
    for logits in our_logits(path, "reference"), *on_ranks(2, lambda group: our_logits(path, "reference", group)):
        assert error_of(logits, expected) < BOUNDS["reference"]

    checkpoint = open_checkpoint(str(path))
    tensors = checkpoint.tensors()
    for spec in read_decoder_spec(checkpoint).layer_matrices():
        matrix = tensors[f"model.{spec.name}.weight"].read()
        is_quantised = not spec.name.endswith((".gate", "kv_b_proj"))
        assert isinstance(matrix, QuantisedMatrix) == checkpoint.stored_format(spec.name).is_quantised == is_quantised
        assert not is_quantised or matrix.format == checkpoint.stored_format(spec.name)


def test_projections_that_the_file_has_merged_are_taken_apart(tmp_path):
    def merge(tensors):
        for layer in range(2):
            for merged, parts, axis in (
                ("attn_qkv", "attn_q attn_k attn_v", 0),
                ("ffn_gate_up_exps", "ffn_gate_exps ffn_up_exps", 1),
            ):
                stored = [tensors.pop(f"blk.{layer}.{part}.weight")[0] for part in parts.split()]
                tensors[f"blk.{layer}.{merged}.weight"] = np.concatenate(stored, axis), Type.F32

    family, config = FAMILIES["qwen3-moe"]
    folder = write_model(tmp_path / "model", family, tokenizer=False, **config)
    merged = write_gguf(folder, tmp_path / "merged.gguf", edit=merge)
    assert torch.equal(our_logits(merged), our_logits(write_gguf(folder, tmp_path / "plain.gguf")))


def test_reading_floats_leaves_no_page_of_the_file_mapped(narrow_model, tmp_path):
    path = write_gguf(narrow_model, tmp_path / "model.gguf", Type.BF16)

    def is_mapped():
        return any(mapping.path == str(path) for mapping in psutil.Process().memory_maps())

    weights = Weights(open_checkpoint(str(path)))
    matrix = weights.read_matrix("embed_tokens.weight", 300, 64)
    assert is_mapped()
    del matrix
    assert not is_mapped()


@pytest.mark.parametrize(("target", "drafter"), [("gguf", "twin"), ("twin", "gguf")])
def test_gguf_and_safetensors_draft_for_each_other(make_llm, narrow_model, tmp_path, target, drafter):
    """The vocabulary is padded, which only the GGUF file fills with tokens."""
    models = {"twin": tmp_path / "twin"}
    models["gguf"] = write_gguf(narrow_model, tmp_path / "model.gguf", Type.Q4_0, twin=models["twin"])
    speculation = {"speculative_model": models[drafter], "max_draft_len": 3, "draft_quantization": "none"}
    llm = make_llm(models[target], dtype="float32", speculative_config=speculation)
    prompts = ["the café sells", "naïve 寿司"]
    drafted = llm.generate(prompts, PARAMS)
    plain = llm.generate(prompts, PARAMS.model_copy(update={"max_draft_len": 0}), cache_salt="plain")
    assert [output.prompt_token_ids for output in drafted] == byte_tokenizer()(prompts).input_ids
    assert ids(drafted) == ids(plain)
    assert accept_length(drafted) > 3


def test_a_drafter_with_other_tokens_is_refused(make_llm, narrow_model, tmp_path):
    folder = copy_model(narrow_model, tmp_path / "other")
    byte_tokenizer("other words make other merges, " * 20).save_pretrained(folder)
    path = write_gguf(folder, tmp_path / "other.gguf")
    with pytest.raises(CheckpointError, match="different tokenizer from the target: id 256"):
        make_llm(narrow_model, speculative_config={"speculative_model": path})


def test_the_files_own_mtp_layers_draft_as_the_originals_do(make_llm, tmp_path):
    original = DATA / "mtp-deepseek-v3"
    folder = copy_model(original, tmp_path / "model")
    (folder / "tokenizer.json").unlink()  # GGUF has no tokenizers of whole words
    options = {"skip_tokenizer_init": True, "dtype": "float32", "speculative_config": {"decoding_type": "MTP"}}
    path = write_gguf(folder, tmp_path / "model.gguf")
    outputs, expected = (make_llm(model, **options).generate(PROMPTS[:3], PARAMS) for model in (path, original))
    assert ids(outputs) == ids(expected)
    assert accept_length(outputs) == accept_length(expected) > 1.3


@pytest.mark.slow
def test_an_adapter_merges_into_a_gguf_model(narrow_model, tmp_path):
    path = write_gguf(narrow_model, tmp_path / "model.gguf", Type.Q8_0, twin=tmp_path / "twin")
    lora = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(oracle(tmp_path / "twin"), lora)
    model.save_pretrained(tmp_path / "adapter")
    settings = tmp_path / "adapter" / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"base_model_name_or_path": str(path)}))
    expected = logits_of(model.merge_and_unload())
    assert error_of(our_logits(tmp_path / "adapter", "reference"), expected) < 0.01
    assert error_of(our_logits(path, "reference"), expected) > 0.1
