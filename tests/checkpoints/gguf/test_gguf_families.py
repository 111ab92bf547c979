"""The families with windows, states, sinks or towers as GGUF files, against transformers on their originals."""

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf_families import write_family_gguf
from safetensors.numpy import load_file
from torch.testing import assert_close

from spec_exec import CheckpointError, SamplingParams
from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.checkpoints.weights import Weights
from spec_exec.kernels import UNQUANTISED, create_kernels
from spec_exec.kernels.quantised import QuantisedMatrix
from spec_exec.models.layers.linear import Linear

from family_models import FULL, MINISTRAL_ROPE, SLIDING, write_family
from foreign_models import add_qwen_mtp
from native_logits import TOKENS, our_logits
from probes import accept_length, ids
from thread_ranks import on_ranks

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
# With two key heads and two value heads for each, the order of the value heads would be its own inverse.
SIX_VALUE_HEADS = {"linear_num_value_heads": 6}
# What makes each of the tiny models one that GGUF can describe.
CHANGES = {
    "qwen3.5": SIX_VALUE_HEADS,
    "gemma3": {"num_hidden_layers": 7, "layer_types": [SLIDING] * 5 + [FULL, SLIDING], "query_pre_attn_scalar": 16},
    "gemma4-small": {},
    "gpt-oss": {"swiglu_limit": 7.0},
    "qwen3-next": SIX_VALUE_HEADS | {"mlp_only_layers": []},
    "gemma4-moe": {},
    "phi4-mini": {},
    "ministral3": {
        "rope_parameters": MINISTRAL_ROPE
        | {"original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 0.5}
    },
    "mixtral": {},
    "qwen3.5-moe": SIX_VALUE_HEADS,
    "olmo3": {
        "rope_parameters": {
            FULL: YARN | {"attention_factor": 1.3},
            SLIDING: {"rope_type": "default", "rope_theta": 50.0},
        }
    },
    "gemma4": {},
    "granite": {},
    "olmo2": {},
    "smollm3": {"num_hidden_layers": 5, "no_rope_layers": [1, 1, 1, 0, 1]},
    "phi3": {},
    "qwen3-vl-moe": {},
    "mistral3": {},
    "qwen3-vl": {},
}
NARROW = {"hidden_size": 64, "intermediate_size": 64}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Returns the folder of one of the models, which is written only once, and its logits in transformers."""
    written = {}

    def get(name):
        if name not in written:
            folder = tmp_path_factory.mktemp(name)
            written[name] = folder, write_family(folder, name, **CHANGES[name])(TOKENS[None]).logits[0]
        return written[name]

    return get


@pytest.mark.parametrize("name", CHANGES)
def test_every_family_has_the_logits_of_its_original(original, tmp_path, name):
    folder, expected = original(name)
    assert_close(our_logits(write_family_gguf(folder, tmp_path / "model.gguf")), expected, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "ggml_type"),
    [
        # Two value heads share each block, as in the published models.
        ("qwen3.5", {"linear_value_head_dim": 128}, Type.Q4_K),
        ("qwen3.5", {"linear_value_head_dim": 128}, Type.Q6_K),
        ("qwen3.5", {"linear_value_head_dim": 16}, Type.Q5_1),  # and here each group
        ("gpt-oss", {}, Type.MXFP4),
        (
            "qwen3-next",
            {"linear_value_head_dim": 32, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
            Type.Q4_0,
        ),
        ("gemma4-small", {"hidden_size_per_layer_input": 96}, Type.Q4_0),
        (
            "gemma4-small",
            {
                "hidden_size_per_layer_input": 128,
                "num_hidden_layers": 2,
                "layer_types": [SLIDING, FULL],
                "num_kv_shared_layers": 0,
            },
            Type.Q6_K,
        ),
        ("gemma4-moe", {"moe_intermediate_size": 32}, Type.Q4_1),
    ],
)
@pytest.mark.sampled(3)
def test_quantised_matrices_stay_so_and_shard_over_ranks(tmp_path, name, changes, ggml_type):
    def type_of(_, shape):
        return Type.Q8_0 if ggml_type.name.endswith("_K") and shape[-1] % 256 else ggml_type

    write_family(tmp_path, name, **CHANGES[name] | NARROW | changes)
    path = write_family_gguf(tmp_path, tmp_path / "model.gguf", type_of)
    expected = our_logits(write_family_gguf(tmp_path, tmp_path / "twin.gguf", type_of, dequantised=True))
    for logits in our_logits(path, "reference"), *on_ranks(2, lambda group: our_logits(path, "reference", group)):
        assert (logits - expected).norm() < 1e-4 * expected.norm()

    checkpoint = open_checkpoint(str(path))
    tensors = checkpoint.tensors()
    kernels = create_kernels("cpu", torch.float32, 1)
    for spec in read_decoder_spec(checkpoint).layer_matrices():
        if spec.may_be_rounded or spec.name == "embed_tokens_per_layer":
            matrix = tensors[f"model.{spec.name}.weight"].read()
            assert isinstance(matrix, QuantisedMatrix)
            assert matrix.format == checkpoint.stored_format(spec.name)
            x = torch.randn(4, matrix.shape[1], generator=torch.Generator().manual_seed(0))
            product = x @ matrix.dequantise().T
            rounded = Linear(kernels, [spec.name], matrix, UNQUANTISED)(x)  # these kernels round `x` to 8 bits
            assert (rounded - product).norm() < 0.02 * product.norm()


@pytest.mark.parametrize(("name", "family"), [("qwen3.5", "qwen3_5_text"), ("qwen3-next", "qwen3_next")])
@pytest.mark.sampled(2)
def test_the_mtp_layer_drafts_as_the_originals_does(make_llm, tmp_path, name, family):
    folder = tmp_path / "model"
    write_family(folder, name, **CHANGES[name])
    add_qwen_mtp(folder, family)
    path = write_family_gguf(folder, tmp_path / "model.gguf")

    ours, theirs = (Weights(open_checkpoint(str(model))) for model in (path, folder))
    for key in theirs.stored_keys():
        if key.startswith("mtp."):
            assert_close(ours.read_any(key), theirs.read_any(key).float())
    options = {"skip_tokenizer_init": True, "dtype": "float32", "speculative_config": {"decoding_type": "MTP"}}
    params = SamplingParams(max_tokens=24, ignore_eos=True, temperature=3.0, seed=0)
    outputs, expected = (make_llm(model, **options).generate([[1, 2, 3]], params) for model in (path, folder))
    assert ids(outputs) == ids(expected)
    assert accept_length(outputs) == accept_length(expected) > 1


def test_other_ways_to_store_a_delta_net(original, tmp_path):
    def merge(tensors):
        for merged, parts in (
            ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ):
            tensors[f"blk.0.{merged}.weight"] = np.concatenate([tensors.pop(f"blk.0.{part}.weight") for part in parts])
        tensors["blk.1.attn_qkv.weight"] = np.concatenate([tensors.pop(f"blk.1.attn_{part}.weight") for part in "qkv"])

    folder, expected = original("qwen3.5")
    listed = {"attention.recurrent_layers": [True, False, True], "full_attention_interval": 4}
    path = write_family_gguf(folder, tmp_path / "merged.gguf", edit=merge, metadata=listed)
    assert_close(our_logits(path), expected, atol=3e-4, rtol=1e-4)

    def as_in_older_files(tensors):
        del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
        weights = load_file(folder / "model.safetensors")
        tensors["blk.0.ssm_in.weight"] = weights["model.layers.0.linear_attn.in_proj_qkvz.weight"]
        tensors["blk.0.ffn_gate_inp_shexp.weight"] = tensors["blk.0.ffn_gate_inp_shexp.weight"][0]

    folder, expected = original("qwen3-next")
    path = write_family_gguf(folder, tmp_path / "older.gguf", edit=as_in_older_files)
    assert_close(our_logits(path), expected, atol=3e-4, rtol=1e-4)


def test_the_largest_gemma3_scales_its_scores_by_its_width(original, tmp_path):
    def add_a_last_layer(tensors):
        tensors["blk.61.attn_norm.weight"] = tensors["blk.0.attn_norm.weight"]

    folder, _ = original("gemma3")
    path = write_family_gguf(folder, tmp_path / "model.gguf", edit=add_a_last_layer, metadata={"block_count": 62})
    assert read_decoder_spec(open_checkpoint(str(path))).layers[0].attention.scale == (48 / 4) ** -0.5


def test_gemma_never_defaults_to_float16(original, tmp_path):
    path = write_family_gguf(original("gemma3")[0], tmp_path / "model.gguf", lambda *_: Type.F16)
    assert read_decoder_spec(open_checkpoint(str(path))).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "attention.sliding_window_pattern", [True, False]),
        ("gemma4-small", "attention.sliding_window_pattern", [True, True, False, False, True]),
        ("gemma4-small", "feed_forward_length", [80, 80, 80, 80, 160]),
        ("gemma4-small", "attention.shared_kv_layers", 5),
        ("gemma4-small", "rope.dimension_count_swa", 4),
        ("gemma4-small", "rope.scaling.factor", 2.0),
        ("gpt-oss", "rope.freq_base_swa", 10.0),
        ("granite", "rope.scaling.finetuned", False),
        ("granite", "expert_count", 4),
        ("qwen3.5", "full_attention_interval", 0),
        ("qwen3.5", "ssm.time_step_rank", 3),
        ("qwen3.5", "rope.dimension_sections", [1, 0, 0, 1]),
        ("qwen3-next", "expert_weights_norm", False),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_on_opening(original, tmp_path, name, key, value):
    path = write_family_gguf(original(name)[0], tmp_path / "model.gguf", metadata={key: value})
    with pytest.raises(CheckpointError, match=rf"sets \S+\.{key} to"):
        open_checkpoint(str(path))


@pytest.mark.parametrize(
    ("name", "tensor", "factor", "message"),
    [
        ("qwen3.5", "blk.2.ssm_a", None, r"lacks the tensor blk\.2\.ssm_a\."),
        ("qwen3.5", "blk.2.ssm_a", -1, r"its tensor blk\.2\.ssm_a has a value that it cannot have"),
        ("gpt-oss", "blk.1.ffn_up_exps.bias", None, r"lacks the tensor blk\.1\.ffn_up_exps\.bias"),
        ("mixtral", "blk.1.ffn_up_exps.weight", None, r"lacks the tensor blk\.1\.ffn_up_exps\.weight"),
        ("gemma4-small", "rope_freqs.weight", 2, r"scales RoPE in rope_freqs\.weight"),
        ("phi4-mini", "rope_factors_long.weight", None, r"3 positive numbers in rope_factors_long\.weight"),
    ],
)
def test_a_tensor_that_is_missing_or_wrong_is_named(original, tmp_path, name, tensor, factor, message):
    def edit(tensors):
        floats = tensors.pop(tensor)
        if factor is not None:
            tensors[tensor] = factor * floats

    with pytest.raises(CheckpointError, match=message):
        our_logits(write_family_gguf(original(name)[0], tmp_path / "model.gguf", edit=edit))
