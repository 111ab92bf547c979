"""Has each quantisation library write a tiny Llama into tests/data/quantised/, with digests of its own weights.

The libraries are too heavy to be dependencies. In another environment, name the fixtures to make, or none for all:

    pip install gptqmodel==7.7.0 nvidia-modelopt==0.49.0 auto-round==0.16.1
    pip install --no-deps autoawq==0.2.7.post3
    GPTQMODEL_CPU_WORKERS=2 python scripts/make_quantised_fixtures.py gptq-act-order

The fixtures were made on a CPU with torch 2.13.0 and transformers 5.27.1, although gptqmodel asks for a newer torch.
"""

import copy
import hashlib
import importlib.util
import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

FIXTURES = Path(__file__).parents[1] / "tests" / "data" / "quantised"
KEPT_FILES = ("config.json", "quantize_config.json", "hf_quant_config.json", "model.safetensors")
VOCAB_SIZE = 32


def write_float_model(folder, *, is_tied=True, intermediate_size=96, num_key_value_heads=2):
    """Saves a one-layer Llama, and a tokenizer, which some of the libraries insist on."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=intermediate_size,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=num_key_value_heads,
        tie_word_embeddings=is_tied,
    )
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, *((1, 0.2) if "norm" in name else (0, 0.15)))
    model.model.layers[0].self_attn.q_proj.weight.data[3].abs_()  # which gives this output zero points of 0
    model.half().save_pretrained(folder)

    tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB_SIZE)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w2", pad_token="w0").save_pretrained(folder)
    return str(folder)


def calibration_ids():
    return torch.randint(3, VOCAB_SIZE, (8, 1, 64), generator=torch.Generator().manual_seed(0))


def read_with_gptqmodel(folder):
    """Returns the weights that GPTQModel's own loader and torch kernel make of a GPTQ checkpoint."""
    from gptqmodel import BACKEND, GPTQModel

    model = GPTQModel.load(str(folder), backend=BACKEND.GPTQ_TORCH, device="cpu", dtype=torch.float16).model
    return {name: module.dequantize_weight().T for name, module in model.named_modules() if hasattr(module, "qweight")}


def import_autoawq():
    """Makes AutoAWQ's modules importable without its `__init__`, which needs an older transformers."""
    if "awq" not in sys.modules:
        sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))


def read_with_autoawq(folder):
    import_autoawq()
    from awq.utils.packing_utils import dequantize_gemm

    tensors = load_file(folder / "model.safetensors")
    group_size = json.loads((folder / "config.json").read_text())["quantization_config"]["group_size"]
    weights = {}
    for name in (key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")):
        parts = [tensors[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales")]
        weights[name] = dequantize_gemm(*parts, 4, group_size).T
    return weights


def make_with_gptqmodel(source, folder, **settings):
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, pack_impl="original", **settings)
    is_awq = settings.get("method") == "awq"
    sizes = (
        {"intermediate_size": 128, "num_key_value_heads": 4} if is_awq else {}
    )  # its search takes 64 outputs at once
    float_model = write_float_model(source, is_tied=not settings.get("lm_head"), **sizes)
    model = GPTQModel.load(float_model, config, dtype=torch.float16)
    model.quantize([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in calibration_ids()])
    model.save(str(folder))
    return read_with_autoawq(folder) if is_awq else read_with_gptqmodel(folder)


def make_with_autoawq(source, folder):
    """Rounds to the nearest with AutoAWQ's own code, and packs with it. Its search for scales cannot be imported."""
    import_autoawq()
    from awq.modules.linear.gemm import WQLinear_GEMM

    model = AutoModelForCausalLM.from_pretrained(write_float_model(source))
    layer = model.model.layers[0]
    for name, linear in list(layer.named_modules()):
        if isinstance(linear, torch.nn.Linear) and "o_proj" not in name:
            groups = linear.weight.data.unflatten(1, (-1, 32))
            lowest = groups.amin(2).clamp(max=0)
            scales = (groups.amax(2) - lowest) / 14
            zeros = (-lowest / scales).round()
            packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
            layer.set_submodule(name, packed)
    model.save_pretrained(folder)

    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": 32,
        "zero_point": True,
        "modules_to_not_convert": ["o_proj"],
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return read_with_autoawq(folder)


def make_with_auto_round(source, folder, *, file_format, **settings):
    from auto_round import AutoRound

    rounder = AutoRound(write_float_model(source), bits=4, group_size=32, iters=0, disable_opt_rtn=True, **settings)
    rounder.quantize_and_save(str(folder / "output"), format=file_format)
    shutil.copytree(next(folder.rglob("config.json")).parent, folder, dirs_exist_ok=True)
    return read_with_autoawq(folder) if file_format == "auto_awq" else read_with_gptqmodel(folder)


def make_with_modelopt(source, folder, *, recipe, additions=(), intermediate_size=96):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = AutoModelForCausalLM.from_pretrained(write_float_model(source, intermediate_size=intermediate_size))
    config = copy.deepcopy(getattr(mtq, recipe))
    config["quant_cfg"] += additions
    mtq.quantize(model, config, lambda model: model(calibration_ids()[:, 0]))
    export_hf_checkpoint(model, export_dir=folder)

    tensors = load_file(folder / "model.safetensors")
    names = [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]
    return {name: read_with_modelopt(tensors, name) for name in names}


def read_with_modelopt(tensors, name):
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor, NVFP4QTensor

    codes = tensors[f"{name}.weight"]
    scale = tensors[f"{name}.weight_scale"]
    if codes.dtype is torch.uint8:
        matrix = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
        return matrix.dequantize(scale=scale, double_scale=tensors[f"{name}.weight_scale_2"], block_sizes={-1: 16})
    if scale.dtype is torch.uint8:
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    matrix = FP8QTensor(codes.shape, torch.float32, codes)
    if scale.dim() < 2:
        return matrix.dequantize(scale=scale.reshape(-1, 1))
    return matrix.dequantize(scale=scale.squeeze((1, 3)), block_sizes={-1: 128, -2: 128})


def write_digests(folder, weights):
    """Records each matrix by the SHA-256 of its bytes, in the dtype that its library computed it in."""
    digests = {}
    for name, weight in sorted(weights.items()):
        stored_bytes = (weight.detach() + 0.0).contiguous().view(torch.uint8)  # adding 0.0 turns -0.0 into 0.0
        digests[name] = {
            "dtype": str(weight.dtype).removeprefix("torch."),
            "sha256": hashlib.sha256(stored_bytes.numpy().tobytes()).hexdigest(),
        }
    (folder / "expected.json").write_text(json.dumps(digests, indent=1) + "\n")


FP8 = {"num_bits": (4, 3), "axis": None}
FP8_ATTENTION = [{"quantizer_name": f"*self_attn.*.{kind}_quantizer", "cfg": FP8} for kind in ("weight", "input")]
FP8_KV_CACHE = {"quantizer_name": "*[kv]_bmm_quantizer", "cfg": FP8}
FLOAT_DOWN_PROJ = {"quantizer_name": "*down_proj*", "enable": False}
GPTQ_OVERRIDES = {
    "dynamic": {r"+:.*\.mlp\.": {"bits": 8, "group_size": -1}, r"-:.*\.k_proj": {}},
    "act_group_aware": False,  # which needs groups
}

MAKERS = {
    "gptq": partial(make_with_gptqmodel, bits=4, group_size=32, sym=True, desc_act=False),
    "gptq-act-order": partial(make_with_gptqmodel, bits=4, group_size=32, sym=False, desc_act=True),
    "gptq-v2": partial(make_with_gptqmodel, bits=4, group_size=64, sym=False, desc_act=False, format="gptq_v2"),
    "gptq-8-bit": partial(make_with_gptqmodel, bits=8, group_size=32, sym=True, desc_act=True),
    "gptq-dynamic": partial(make_with_gptqmodel, bits=4, group_size=32, sym=False, **GPTQ_OVERRIDES),
    "gptq-head": partial(make_with_gptqmodel, bits=4, group_size=32, sym=True, lm_head=True),
    "gptq-auto-round": partial(make_with_auto_round, file_format="auto_gptq", sym=True),
    "awq": make_with_autoawq,
    "awq-gptqmodel": partial(make_with_gptqmodel, method="awq", format="gemm", bits=4, group_size=32, sym=False),
    "awq-auto-round": partial(make_with_auto_round, file_format="auto_awq", sym=False),
    "modelopt-fp8": partial(make_with_modelopt, recipe="FP8_DEFAULT_CFG", additions=[FP8_KV_CACHE]),
    "modelopt-fp8-channel": partial(make_with_modelopt, recipe="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-block": partial(make_with_modelopt, recipe="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", intermediate_size=160),
    "modelopt-mxfp8": partial(make_with_modelopt, recipe="MXFP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(make_with_modelopt, recipe="NVFP4_DEFAULT_CFG", additions=[FLOAT_DOWN_PROJ]),
    "modelopt-mixed": partial(make_with_modelopt, recipe="W4A16_NVFP4_CFG", additions=FP8_ATTENTION),
}


def make(name):
    with tempfile.TemporaryDirectory() as scratch:
        written = Path(scratch, "quantised")
        weights = MAKERS[name](Path(scratch, "floats"), written)
        fixture = FIXTURES / name
        shutil.rmtree(fixture, ignore_errors=True)
        fixture.mkdir(parents=True)
        for filename in KEPT_FILES:
            if (written / filename).exists():
                shutil.copyfile(written / filename, fixture / filename)
        write_digests(fixture, weights)


if __name__ == "__main__":
    for fixture_name in sys.argv[1:] or MAKERS:
        make(fixture_name)
