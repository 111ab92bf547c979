"""In vLLM and TensorRT-LLM, `quantization` names the format that a checkpoint is in. Here that must be true."""

import json

import pytest
from gguf import GGMLQuantizationType

from spec_exec import ConfigError
from spec_exec.config.llm_args import LlmArgs

from gguf_files import write_gguf
from resolving import summary
from tiny_models import TARGET, write_model

INT4_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
FP8_WEIGHTS = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}


def compressed_tensors(layout, weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}


# Each checkpoint's settings, and all of `NAMES` that are true of it.
CHECKPOINTS = {
    "bfloat16": (None, set()),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [32, 32]}, {"fp8", "FP8_BLOCK_SCALES"}),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True},
        {"awq", "awq_marlin", "W4A16_AWQ", "moe_wna16"},
    ),
    "gptq": ({"quant_method": "gptq", "bits": 4, "group_size": 32}, {"gptq", "gptq_marlin", "marlin", "moe_wna16"}),
    "ModelOpt FP8": ({"quant_method": "modelopt", "quant_algo": "FP8"}, {"modelopt", "fp8", "FP8_BLOCK_SCALES"}),
    "ModelOpt NVFP4": ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {"modelopt", "modelopt_fp4", "NVFP4"}),
    "compressed-tensors int4": (compressed_tensors("pack-quantized", INT4_WEIGHTS), {"compressed-tensors"}),
    "compressed-tensors fp8": (
        compressed_tensors("float-quantized", FP8_WEIGHTS),
        {"compressed-tensors", "fp8", "FP8_BLOCK_SCALES"},
    ),
}
NAMES = {"gguf", "bitsandbytes", "int3"}.union(*(names for _, names in CHECKPOINTS.values()))


@pytest.fixture
def config_in(tmp_path):
    """Writes the trained target's config, as if it were in a format."""

    def write(format_name):
        config = json.loads((TARGET / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": CHECKPOINTS[format_name][0]}))
        return tmp_path

    return write


@pytest.mark.parametrize("format_name", CHECKPOINTS)
def test_only_true_names_are_accepted(config_in, format_name):
    model = config_in(format_name)
    for name in sorted(NAMES):
        if name in CHECKPOINTS[format_name][1]:
            assert summary(None, model, quantization=name).weights_format == format_name
        else:
            cause = "is not quantised.*int8 or int4" if format_name == "bfloat16" else f"is in {format_name}, .*Remove"
            with pytest.raises(ConfigError, match=f"^quantization: is {name.lower().replace('_', '-')}, .*{cause}"):
                summary(None, model, quantization=name)


@pytest.mark.parametrize(("matrix_type", "held_as"), [("Q8_0", "GGUF Q8_0"), ("BF16", "bfloat16")])
def test_gguf_is_true_of_any_gguf_file(tmp_path, matrix_type, held_as):
    folder = write_model(tmp_path / "model", hidden_size=64, intermediate_size=96, tokenizer=False)
    model = write_gguf(folder, tmp_path / "model.gguf", GGMLQuantizationType[matrix_type])
    found = summary(None, model, quantization="gguf")
    assert (found.weights_format, "self" in found.suggestions) == (held_as, matrix_type == "BF16")
    with pytest.raises(ConfigError, match="quantization: is awq"):
        summary(None, model, quantization="awq")


def test_a_drafters_format_may_be_stated_too(config_in):
    speculation = {"speculative_model": config_in("gptq")}
    assert summary(speculation | {"draft_quantization": "gptq_marlin"}).draft_format == "gptq"
    with pytest.raises(ConfigError, match=r"draft_quantization: is awq, but .* is in gptq"):
        summary(speculation | {"draft_quantization": "awq"})


def test_tensorrt_llms_quant_config_may_name_the_format():
    assert LlmArgs(model=TARGET, quant_config={"quant_algo": "FP8", "group_size": None}).quantization == "fp8"
    assert LlmArgs(model=TARGET, quant_config={"quant_algo": "NO_QUANT"}).quantization is None
    with pytest.raises(ConfigError, match="keep only its quant_algo"):
        LlmArgs(model=TARGET, quant_config={"quant_algo": "FP8", "exclude_modules": ["lm_head"]})
    with pytest.raises(ConfigError, match="differs from quantization"):
        LlmArgs(model=TARGET, quant_config={"quant_algo": "FP8"}, quantization="int4")
