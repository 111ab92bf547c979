"""What cannot be read is refused by name before its download, and a file that is wrong names the tensor."""

import json
import re

import pytest
import torch

from spec_exec import CheckpointError
from spec_exec.checkpoints.source import Checkpoint

import mock_hub
from foreign_models import write
from quantised_models import FIXTURES, SIZES, WRITERS, read_checkpoint

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
REMEDY = "Use the model's 16-bit checkpoint, with quantization: int4 or int8"


def compressed(file_format="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 128} | weights}
    return {"quant_method": "compressed-tensors", "format": file_format, "config_groups": {"group_0": group}}


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **settings}


UNREADABLE = [
    ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
    ({"load_in_4bit": True}, "bitsandbytes"),
    ({"quant_method": "exl2"}, "exl2"),
    ({"quant_method": "auto-round"}, "auto-round"),
    ({"quant_method": "quark"}, "quark"),
    (GPTQ | {"bits": 3}, "gptq with bits 3"),
    (GPTQ | {"bits": None}, "gptq without bits"),
    (GPTQ | {"group_size": 24}, "gptq with group_size 24"),
    (GPTQ | {"checkpoint_format": "marlin"}, 'gptq with checkpoint_format "marlin"'),
    (GPTQ | {"is_marlin_format": True}, "gptq with is_marlin_format true"),
    (GPTQ | {"pack_dtype": "int16"}, 'gptq with pack_dtype "int16"'),
    (GPTQ | {"rotation": "hadamard"}, 'gptq with rotation "hadamard"'),
    (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "gptq with bits 2"),
    (GPTQ | {"dynamic": {"-:(": {}}}, "gptq with the pattern ("),
    (GPTQ | {"dynamic": ["mlp"]}, 'gptq with dynamic ["mlp"]'),
    (GPTQ | {"new_trick": 1}, "gptq with the unknown setting new_trick"),
    (AWQ | {"version": "gemv"}, 'awq with version "gemv"'),
    (AWQ | {"bits": 8}, "awq with bits 8"),
    (AWQ | {"backend": "llm-awq"}, 'awq with backend "llm-awq"'),
    (compressed(num_bits=3), "compressed-tensors with num_bits 3"),
    (compressed(type="float", num_bits=6), "compressed-tensors with num_bits 6"),
    (compressed("marlin-24"), 'compressed-tensors with format "marlin-24"'),
    (compressed(strategy="token"), 'compressed-tensors with strategy "token"'),
    (compressed() | {"transform_config": {"config_groups": {}}}, "compressed-tensors with transform_config"),
    (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "compressed-tensors with sparsity_config"),
    (FP8 | {"fmt": "e5m2"}, 'fp8 with fmt "e5m2"'),
    (FP8 | {"weight_block_size": [0, 128]}, "fp8 with weight_block_size [0, 128]"),
    (FP8 | {"expert_dtype": "int4"}, 'fp8 with expert_dtype "int4"'),
    (modelopt("W4A16_AWQ"), "ModelOpt W4A16_AWQ"),
    (modelopt("NVFP4", group_size=32), "ModelOpt NVFP4 with group_size 32"),
    (modelopt("NVFP4", pre_quant_scale=True), "ModelOpt NVFP4 with pre_quant_scale"),
    (modelopt("MIXED_PRECISION"), "ModelOpt MIXED_PRECISION without quantized_layers"),
    (modelopt("MIXED_PRECISION", quantized_layers={"lm_head": {"quant_algo": "INT8"}}), 'quant_algo "INT8"'),
]


@pytest.mark.usefixtures("no_weights_fetched")
@pytest.mark.parametrize(("settings", "named"), UNREADABLE)
def test_settings_are_refused_by_name(tmp_path, settings, named):
    for config in {"quantization_config": settings}, {"text_config": {"quantization_config": settings}}:
        write(tmp_path, config, {})
        for action in Checkpoint.check_readable, Checkpoint.tensors:
            with pytest.raises(CheckpointError, match=f"{re.escape(named)}.*cannot be read.*{REMEDY}"):
                action(Checkpoint(str(tmp_path)))


def test_every_preset_of_compressed_tensors_is_read_or_refused_for_its_bits(tmp_path):
    from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES, preset_name_to_scheme

    refused = set()
    schemes = {name: preset_name_to_scheme(name, ["Linear"]) for name in PRESET_SCHEMES if name != "UNQUANTIZED"}
    for name, scheme in schemes.items():
        settings = compressed() | {"config_groups": {"group_0": scheme.model_dump(mode="json")}}
        try:
            Checkpoint(str(write(tmp_path, {"quantization_config": settings}, {}))).check_readable()
        except CheckpointError:
            refused.add(name)
    assert refused == {name for name, scheme in schemes.items() if scheme.weights.num_bits not in (4, 8)} != set()


@pytest.mark.parametrize(
    ("settings", "key", "named"),
    [
        (GPTQ | {"bits": 3}, "model.norm.weight", "gptq with bits 3"),
        (AWQ, "model.layers.0.mlp.act.scales", r"awq with factors for a layer's inputs \(layers.0.mlp.act.scales"),
        (modelopt("NVFP4"), "model.layers.0.mlp.down_proj.pre_quant_scale", "factors for a layer's inputs"),
        (FP8, "model.layers.0.mlp.experts.down_proj_scale_inv", "fp8 with a layer's experts in one tensor"),
        (modelopt("FP8"), "model.layers.0.mlp.experts.down_proj_weight_scale", "a layer's experts in one tensor"),
    ],
)
def test_no_weights_come_from_the_hub_before_a_refusal(make_llm, tmp_path, settings, key, named):
    folder = write(tmp_path / "model", SIZES | {"model_type": "llama", "quantization_config": settings}, {})
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {key: "shard.safetensors"}}))
    with mock_hub.serving(tmp_path / "cache") as hub:
        hub.publish("someone/model", folder)
        with pytest.raises(CheckpointError, match=f"{named}.*{REMEDY}"):
            make_llm("someone/model", skip_tokenizer_init=True)
        assert [path for path in hub.requests if "shard" in path] == []


MODULE = "layers.0.mlp.up_proj"
ACTIVATION_PARTS = ("input_scale", "input_global_scale")


def read_all(folder):
    for stored in Checkpoint(str(folder)).tensors().values():
        stored.read()


def load_case(case, tmp_path):
    if case not in WRITERS:
        return read_checkpoint(FIXTURES / case)
    WRITERS[case](tmp_path / "written")
    return read_checkpoint(tmp_path / "written")


@pytest.mark.parametrize(
    "case", ["gptq-act-order", "awq", "modelopt-nvfp4", "modelopt-mxfp8", "ct-w4a16-asymmetric", "ct-w8a8", "fp8-block"]
)
def test_any_part_that_is_missing_or_of_another_shape_or_dtype_is_named(tmp_path, case):
    config, tensors = load_case(case, tmp_path)
    keys = [key for key in tensors if MODULE in key and not key.endswith(ACTIVATION_PARTS)]
    assert len(keys) >= 2
    for key in keys:
        others = {name: tensor for name, tensor in tensors.items() if name != key}
        doubled = torch.cat([torch.atleast_1d(tensors[key])] * 2)
        for change in {}, {key: tensors[key].double()}, {key: doubled}:
            # If the codes have another shape, it is their tables that do not fit.
            named = MODULE if change.get(key) is doubled else key.removeprefix("model.")
            with pytest.raises(CheckpointError, match=f"{named}.*download it again"):
                read_all(write(tmp_path / "wrong", config, others | change))


def with_first(value):
    def change(tensor):
        flat = tensor.view(torch.uint8).view(-1) if tensor.dtype.itemsize == 1 else tensor.view(-1)
        flat[0] = value

    return change


@pytest.mark.parametrize(
    ("case", "part", "change", "problem"),
    [
        ("modelopt-fp8", "weight", with_first(0x7F), "with weights that are NaN"),
        ("modelopt-mxfp8", "weight", with_first(0xFF), "with weights that are NaN"),
        ("modelopt-mxfp8", "weight_scale", with_first(0xFF), "with scales that are infinite or NaN"),
        ("modelopt-nvfp4", "weight_scale", with_first(0x7F), "with scales that are infinite or NaN"),
        ("modelopt-nvfp4", "weight_scale_2", with_first(torch.nan), "with scales that are infinite or NaN"),
        ("ct-nvfp4", "weight_global_scale", with_first(0), "as zero, although it is a divisor"),
        ("awq", "scales", with_first(torch.inf), "with scales that are infinite or NaN"),
        ("gptq-act-order", "g_idx", with_first(2), "with groups outside 0 to 1"),
        ("gptq-act-order", "g_idx", with_first(-1), "with groups outside 0 to 1"),
        ("gptq", "qzeros", lambda zeros: zeros.add_(0x11111111), "as the checkpoint_format gptq_v2 does"),
    ],
)
def test_values_that_cannot_be_right_are_named(make_llm, tmp_path, case, part, change, problem):
    config, tensors = load_case(case, tmp_path)
    change(tensors[f"model.{MODULE}.{part}"])
    with pytest.raises(CheckpointError, match=f"stores {MODULE}.{part} {problem}"):
        make_llm(write(tmp_path / "wrong", config, tensors), skip_tokenizer_init=True)


def changed_settings(**changes):
    return lambda config, _: config["quantization_config"].update(changes)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        (
            "gptq",
            changed_settings(group_size=64),
            r"layers.0.\w+.\w+.scales as \[2, \d+\], but its format implies \[1,",
        ),
        ("gptq", changed_settings(bits=8), r"q_proj.weight as \[64, 32\], but its config.json implies \[64, 64\]"),
        ("gptq", lambda config, _: config.update(intermediate_size=128), r"_proj.weight as .*96.* implies .*128"),
        ("gptq", lambda config, _: config.pop("quantization_config"), r"holds layers.0.\w+.\w+.qweight.*no settings"),
        ("modelopt-fp8", lambda config, _: config.pop("quantization_config"), r"layers.0.\w+.\w+.weight in .* float8"),
        ("awq", lambda _, tensors: tensors.update({f"model.{MODULE}.g_idx": torch.ones(1)}), f"{MODULE}.g_idx beside"),
    ],
)
def test_files_that_do_not_suit_their_config_are_named(make_llm, tmp_path, case, change, message):
    config, tensors = load_case(case, tmp_path)
    change(config, tensors)
    with pytest.raises(CheckpointError, match=message):
        make_llm(write(tmp_path / "wrong", config, tensors), skip_tokenizer_init=True)


def test_a_truncated_file_names_the_tensor_in_which_it_ends(tmp_path):
    config, tensors = read_checkpoint(FIXTURES / "gptq")
    path = write(tmp_path, config, tensors) / "model.safetensors"
    content = path.read_bytes()
    start = content.index(tensors[f"model.{MODULE}.qweight"].numpy().tobytes())
    for length in start, start + 100:
        path.write_bytes(content[:length])
        with pytest.raises(CheckpointError, match=f"truncated, in the tensor model.{MODULE}.qweight. Delete it"):
            read_all(tmp_path)

    for damaged in content[:100], content + b"more", b"", (2).to_bytes(8, "little") + b"[]":
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match="truncated or damaged"):
            read_all(tmp_path)
