from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from spec_exec import CheckpointError, SamplingParams
from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.kernels.reference import ReferenceKernels

from native_logits import TOKENS, our_logits
from probes import ids
from thread_ranks import on_ranks
from tiny_models import CASES, DEEPSEEK, EXPERTS, GROUPED, PROMPTS, copy_model, oracle, write_model

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 32}
DEEPSEEK_YARN = {"rope_type": "yarn", "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-biases-fp32": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32}),
    "llama3-rope-sharded": ("llama", {"rope_parameters": LLAMA3 | SCALED, "shard": "20KB"}),
    "llama-linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
    "mistral-window-fp16": ("mistral", {"sliding_window": 9, "head_dim": 16, "dtype": torch.float16}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"sliding_window": 9, "use_sliding_window": False}),
    "qwen2-some-windows": ("qwen2", {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen3-yarn": ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "factor": 16.0} | SCALED}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"num_experts": 7, "norm_topk_prob": True, "head_dim": 16}),
    "qwen3-moe-half-dense": ("qwen3_moe", EXPERTS | {"num_experts": 5, "decoder_sparse_step": 2}),
    "glm4.5": ("glm4_moe", GROUPED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "glm4.5-air": ("glm4_moe", GROUPED | {"n_group": 1, "topk_group": 1, "n_shared_experts": 2}),
    "deepseek-v3-yarn": ("deepseek_v3", DEEPSEEK | {"rope_parameters": DEEPSEEK_YARN | SCALED, "rms_norm_eps": 1e-2}),
    "deepseek-v3-full-rank": (
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "attention_bias": True},
    ),
}


def assert_matches_transformers(folder, backend="cpu"):
    assert_close(our_logits(folder, backend), oracle(folder)(TOKENS[None]).logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(tmp_path, name):
    family, config = FAMILIES[name]
    write_model(tmp_path, family, tokenizer=False, **config)
    assert ("shard" in config) == (tmp_path / "model.safetensors.index.json").exists()
    matrices = sum(parameter.numel() for parameter in oracle(tmp_path).parameters() if parameter.dim() > 1)
    assert read_decoder_spec(Checkpoint(str(tmp_path))).num_parameters == matrices
    for backend in "cpu", "reference":
        assert_matches_transformers(tmp_path, backend)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *(("llama", 2), ("llama-biases-fp32", 4), ("qwen2-some-windows", 2), ("qwen3-moe", 2), ("glm4.5", 4)),
        *(("deepseek-v3-yarn", 2), ("deepseek-v3-full-rank", 4)),
    ],
)
@pytest.mark.sampled(2)
def test_ranks_match_transformers_and_each_other_however_the_text_is_chunked(tmp_path, name, size):
    """Neither the vocabulary nor the MLP divides evenly."""
    family, config = FAMILIES[name]
    write_model(tmp_path, family, tokenizer=False, **config, vocab_size=301, intermediate_size=83)
    first, *others = on_ranks(size, lambda group: our_logits(tmp_path, group=group))
    assert_close(first, oracle(tmp_path)(TOKENS[None]).logits[0], atol=1e-4, rtol=1e-4)
    others += on_ranks(size, lambda group: our_logits(tmp_path, group=group, chunks=(3, 3, 64)))
    assert all(torch.equal(first, other) for other in others)


def test_a_rank_holds_its_share_and_sends_what_the_docs_say(random_model, monkeypatch):
    packed, pack = Counter(), ReferenceKernels.pack

    def counting(self, weight, *args, **kwargs):
        packed[self] += weight.numel()
        return pack(self, weight, *args, **kwargs)

    monkeypatch.setattr(ReferenceKernels, "pack", counting)
    sent = on_ranks(2, lambda group: (our_logits(random_model, "reference", group, chunks=(7,)), group.sent)[1])
    assert list(packed.values()) == [read_decoder_spec(Checkpoint(str(random_model))).num_parameters // 2] * 2
    assert sent == [[4 * 7 * 48] * (2 * 2 + 1) + [4 * 7 * 300 // 2]] * 2


def test_the_older_spelling_of_a_config_is_read(tmp_path, random_model):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    folder = copy_model(random_model, tmp_path / "old", rope_parameters=None, rope_theta=777.0, rope_scaling=scaling)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"rope_parameters": null, ', "").replace('"dtype"', '"torch_dtype"'))
    assert_matches_transformers(folder)
    assert not torch.allclose(our_logits(folder), our_logits(random_model), atol=1e-2)
    assert read_decoder_spec(Checkpoint(str(folder))).max_positions == 2048


def test_fp8_blocks_are_dequantised(tmp_path):
    """Blocks of 16 by 32 divide few of these matrices. The oracle gets the values that the blocks stand for."""
    exact = write_model(tmp_path / "exact", "deepseek_v3", tokenizer=False, **DEEPSEEK)
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
    quantised = copy_model(exact, tmp_path / "fp8", quantization_config=settings)
    tensors = {name: tensor.clone() for name, tensor in load_file(exact / "model.safetensors").items()}
    stored = dict(tensors)
    for name in (name for name in tensors if "_proj" in name):
        rows, columns = tensors[name].shape
        scales = stored[f"{name}_scale_inv"] = (torch.rand(-(-rows // 16), -(-columns // 32)) + 1) / 300
        each = torch.kron(scales, torch.ones(16, 32))[:rows, :columns]
        stored[name] = (tensors[name] / each).to(torch.float8_e4m3fn)
        tensors[name] = stored[name].float() * each
    save_file(tensors, exact / "model.safetensors", {"format": "pt"})
    save_file(stored, quantised / "model.safetensors")
    for logits in our_logits(quantised), *on_ranks(2, lambda group: our_logits(quantised, group=group)):
        assert_close(logits, oracle(exact)(TOKENS[None]).logits[0], atol=1e-4, rtol=1e-4)

    del stored["model.layers.1.mlp.experts.3.up_proj.weight_scale_inv"]
    save_file(stored, quantised / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"lacks the tensor layers.1.mlp.experts.3.up_proj.weight_scale_inv"):
        our_logits(quantised)


def test_a_stored_head_outranks_a_config_that_calls_it_tied(tmp_path, random_model):
    assert_matches_transformers(copy_model(random_model, tmp_path / "tied", tie_word_embeddings=True))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_trained_target_gives_its_recorded_continuations(make_llm, drafter, backend):
    llm = make_llm(dtype="float32", backend_kernels=backend, speculative_config={"speculative_model": drafter})
    assert ids(llm.generate(PROMPTS, SamplingParams(max_tokens=64))) == [case["continuation"] for case in CASES]
