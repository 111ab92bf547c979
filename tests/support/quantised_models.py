"""Tiny quantised checkpoints, each with the weights that its own library reads from it.

compressed-tensors and transformers write theirs as the tests run. The other libraries' are in tests/data/quantised.
"""

import json
from functools import partial
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from spec_exec import SamplingParams
from spec_exec.checkpoints.lora.adapter import read_floats
from spec_exec.checkpoints.source import Checkpoint

from foreign_models import randomised, write
from tiny_models import DATA, TINY

FIXTURES = DATA / "quantised"
FIXTURE_NAMES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))
SIZES = TINY | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "tie_word_embeddings": False}


def read_checkpoint(folder):
    """Returns the config and a copy of the tensors, for `foreign_models.write` to save again once they are changed."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    return json.loads((folder / "config.json").read_text()), tensors


def float_model(family="llama", dtype=torch.bfloat16, **changes):
    config = AutoConfig.for_model(family, **SIZES | changes)
    return randomised(AutoModelForCausalLM.from_config(config), seed=0).to(dtype)


def _config_of(model):
    return json.loads(model.config.to_json_string()) | {"dtype": str(model.dtype).removeprefix("torch.")}


def _untied_tensors(model):
    is_tied = model.config.tie_word_embeddings
    return {key: tensor for key, tensor in model.state_dict().items() if not (is_tied and key == "lm_head.weight")}


def write_twin(folder, quantised):
    """Writes the float32 checkpoint that has a quantised one's weights, as the readers unpack them."""
    checkpoint = Checkpoint(str(quantised))
    config = {key: value for key, value in checkpoint.config.items() if key != "quantization_config"}
    tensors = {key: read_floats(stored) for key, stored in checkpoint.tensors().items() if not stored.is_filler}
    return write(folder, config | {"dtype": "float32"}, tensors)


def logit_error(llm, model, prompt=None):
    """Returns how far the logits over a prompt are from those of a transformers model, as a share of their spread.

    Both are taken as log-probabilities, less their mean at each position, and measured by their root mean square.
    """
    vocab_size = model.config.get_text_config().vocab_size
    if prompt is None:
        prompt = torch.randint(vocab_size, (24,), generator=torch.Generator().manual_seed(0))
    output = llm.generate(prompt.tolist(), SamplingParams(max_tokens=1, prompt_logprobs=vocab_size)).outputs[0]
    ours = torch.tensor([[row[token].logprob for token in range(vocab_size)] for row in output.prompt_logprobs[1:]])
    with torch.no_grad():
        theirs = model(input_ids=prompt[None]).logits[0, :-1]
    ours -= ours.mean(1, keepdim=True)
    theirs -= theirs.mean(1, keepdim=True)
    return float((ours - theirs).norm() / theirs.norm())


def write_compressed_tensors(folder, groups, *, ignore=("lm_head",), model=None, **model_options):
    """Rounds a model, by default a random one, to the nearest with the library. Returns the weights it reads back."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = model or float_model(**model_options)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)), show_progress=False)
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in modules.values():
        _calibrate(module)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write(folder, _config_of(model), _untied_tensors(model))
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.data for name, module in modules.items()}


def _calibrate(module):
    """Sets a module's scales from its smallest and largest weights, as LLM Compressor's simplest observer does."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = module.quantization_scheme.weights
    weight = module.weight.data
    num_rows, num_groups = module.weight_scale.shape if module.weight_scale.dim() == 2 else (1, 1)
    blocks = weight.view(num_rows, len(weight) // num_rows, num_groups, -1)
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = generate_gparam(weight.min(), weight.max())
        module.weight_global_scale.data.copy_(global_scale)

    scales, zero_points = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale)
    module.weight_scale.data.copy_(scales.view(module.weight_scale.shape))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zero_points.view(module.weight_zero_point.shape))
    for name in "input_scale", "input_global_scale":
        if hasattr(module, name):
            getattr(module, name).data.fill_(1)


def write_transformers_fp8(folder, block, scale_fmt="float"):
    """Quantises with transformers' own code. Returns the weights that it reads back, by key."""
    settings = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantiser = Fp8Quantize(SimpleNamespace(quantization_config=settings))
    model = float_model()
    tensors = model.state_dict()
    weights = {}
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors |= quantiser.convert({key: tensors[key]})
        weights[key] = read_with_transformers(tensors[key], tensors[f"{key}_scale_inv"])
    write(folder, _config_of(model) | {"quantization_config": settings.to_dict()}, tensors)
    return weights


def read_with_transformers(codes, scales):
    """Returns float32 weights from FP8 codes, or from FP4 codes in int8, with a scale for each block."""
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def write_fp8_by_channel(folder):
    """Meta's form. Its library needs a GPU to write it, so these are compressed-tensors' files under its settings."""
    write_compressed_tensors(folder, {"FP8_DYNAMIC": ["Linear"]}, dtype=torch.float32)
    config, tensors = read_checkpoint(folder)
    settings = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": ["lm_head"]}
    write(folder, config | {"quantization_config": settings}, tensors)
    keys = [key.removesuffix("_scale") for key in tensors if key.endswith("_scale")]
    return {key: read_with_transformers(tensors[key], tensors[f"{key}_scale"]) for key in keys}


def _preset(name, targets=("Linear",), **options):
    return partial(write_compressed_tensors, groups={name: list(targets)}, **options)


def _custom(**weights):
    return partial(write_compressed_tensors, groups={"group_0": {"targets": ["Linear"], "weights": weights}})


_BLOCKS = {"num_key_value_heads": 4}  # so that blocks of 128 divide every matrix
_MIXED = {"W4A16": [r"re:.*mlp\..*"], "FP8_DYNAMIC": ["Linear"], "W8A16": ["model.layers.0.self_attn.k_proj"]}

WRITERS = {
    "ct-w4a16": _preset("W4A16"),
    "ct-w4a16-asymmetric": _preset("W4A16_ASYM"),
    "ct-w4a16-float32": _preset("W4A16", dtype=torch.float32),
    "ct-w4a16-tables": _preset("W4A16", targets=("Linear", "Embedding"), ignore=()),
    "ct-w4a8": _preset("W4A8"),
    "ct-w4afp8": _preset("W4AFP8"),
    "ct-w8a16": _preset("W8A16"),
    "ct-w8a8": _preset("W8A8"),
    "ct-int4-channel-asymmetric": _custom(num_bits=4, strategy="channel", symmetric=False),
    "ct-int8-group-asymmetric": _custom(num_bits=8, strategy="group", group_size=32, symmetric=False),
    "ct-int8-tensor-asymmetric": _custom(num_bits=8, strategy="tensor", symmetric=False),
    "ct-fp8-tensor": _preset("FP8"),
    "ct-fp8-channel": _preset("FP8_DYNAMIC"),
    "ct-fp8-block": _preset("FP8_BLOCK", **_BLOCKS),
    "ct-nvfp4": _preset("NVFP4"),
    "ct-mxfp4": _preset("MXFP4A16"),
    "ct-mxfp8": _preset("MXFP8A16"),
    "ct-mixed": partial(write_compressed_tensors, groups=_MIXED, ignore=("lm_head", "re:.*v_proj")),
    "fp8-block": partial(write_transformers_fp8, block=(32, 64)),
    "fp8-block-ue8m0": partial(write_transformers_fp8, block=(64, 128), scale_fmt="ue8m0"),
    "fp8-tensor": partial(write_transformers_fp8, block=None),
    "fp8-channel": write_fp8_by_channel,
}
"""Functions that write a checkpoint into a folder, and return the library's own weights for it."""
