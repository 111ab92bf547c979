"""Finds a checkpoint's quantisation settings, wherever its library puts them, and picks the scheme that reads it."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from spec_exec.checkpoints.quantised.awq import AwqScheme
from spec_exec.checkpoints.quantised.compressed_tensors import CompressedTensorsScheme
from spec_exec.checkpoints.quantised.fp8 import FP8_KEYS, Fp8Scheme
from spec_exec.checkpoints.quantised.gptq import GptqScheme
from spec_exec.checkpoints.quantised.modelopt import MODELOPT_KEYS, ModelOptScheme
from spec_exec.checkpoints.quantised.mxfp4 import Mxfp4Scheme
from spec_exec.checkpoints.quantised.scheme import Scheme
from spec_exec.checkpoints.quantised.settings import Settings
from spec_exec.errors import CheckpointError

logger = logging.getLogger(__name__)

MODELSLIM = "quant_model_description.json"  # where ModelSlim records how it quantised or rotated a model
_MODELOPT = "hf_quant_config.json"
_GPTQ = "quantize_config.json"
_AWQ = "quant_config.json"
_CONFIG_KEYS = ("quantization_config", "compression_config", "quantization")
_MODELSLIM_FORMAT = re.compile(r"W\d+A\d")  # the bits of weights and activations, as in W8A8

JsonReader = Callable[[str], dict[str, Any] | None]
"""A function that returns the object in one of a checkpoint's JSON files, or None if there is no such file."""


def find_settings(name: str, config: Mapping[str, Any], read_json: JsonReader) -> Settings | None:
    """Returns the settings of the checkpoint `name`, in whatever format, or None if its weights are plain floats."""
    settings = _find_in_config(name, config)
    if settings is None:
        return _find_in_other_files(name, read_json)

    if settings.format_name == "gptq":  # config.json may lack some settings, such as the version of the format
        stated = {key: value for key, value in settings.values.items() if value is not None}
        return settings.with_values({**(read_json(_GPTQ) or {}), **stated})
    if settings.format_name == "fp8":  # ModelOpt may have quantised it further, and left config.json as it was
        return _find_modelopt_file(name, read_json, settings.values) or settings
    return settings


def read_scheme(settings: Settings, config: Mapping[str, Any]) -> Scheme:
    """Returns the scheme that the settings describe, or refuses them by name."""
    text_config = _text_config(config)
    has_fp4_experts = text_config.get("expert_dtype") == "fp4"
    match settings.format_name.partition(" ")[0]:
        case "gptq":
            return GptqScheme(settings)
        case "awq":
            return AwqScheme(settings)
        case "compressed-tensors":
            is_float32 = "float32" in (text_config.get("dtype"), text_config.get("torch_dtype"))
            return CompressedTensorsScheme(settings, scale_bits=32 if is_float32 else 16)
        case "fp8" | "fbgemm_fp8":
            return Fp8Scheme(settings, has_fp4_experts=has_fp4_experts)
        case "mxfp4":
            return Mxfp4Scheme(settings)
        case "ModelOpt" if settings.get("quant_method") == "fp8":
            # One object holds the settings of both. A key that neither knows is left in, for ModelOpt to refuse.
            items = settings.values.items()
            fp8_values = {key: value for key, value in items if key in FP8_KEYS}
            own_values = {key: value for key, value in items if key in MODELOPT_KEYS or key not in FP8_KEYS}
            base = Fp8Scheme(settings.with_values(fp8_values), has_fp4_experts=has_fp4_experts)
            return ModelOptScheme(settings.with_values(own_values), base)
        case "ModelOpt":
            return ModelOptScheme(settings)
    raise settings.refusal()


def check_unquantised(name: str, keys: Iterable[str]) -> None:
    """Refuses packed codes among the tensors of a checkpoint that has no settings."""
    for key in keys:
        if key.endswith((".qweight", ".weight_packed")):
            raise CheckpointError(
                f"{name} holds {key}, which is quantised, but has no settings that say how. "
                "Restore the quantization_config in its config.json, or download it again."
            )


def warn_of_unused_settings(scheme: Scheme) -> None:
    """Says, once for a checkpoint, that its activations and its KV cache are not quantised as it asks."""
    asked = {"activations": scheme.quantises_activations, "KV cache": scheme.quantises_kv_cache}
    unused = " and ".join(what for what, is_asked in asked.items() if is_asked)
    if unused:
        _warn_once(scheme.settings.checkpoint_name, unused)


@functools.cache
def _warn_once(name: str, unused: str) -> None:
    logger.warning(
        "The weights of %s are used as stored, but its settings for quantising the %s are not.", name, unused
    )


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the config with the language model's own keys on top, if it is a multimodal model's."""
    inner = config.get("text_config")
    return {**config, **inner} if isinstance(inner, dict) else config


def _find_in_config(name: str, config: Mapping[str, Any]) -> Settings | None:
    for holder in (config, _text_config(config)):
        key = next((key for key in _CONFIG_KEYS if holder.get(key)), None)
        if key is None:
            continue
        values = holder[key] if isinstance(holder[key], dict) else {}
        unnamed = "MLX" if "quantization" in holder else key  # MLX names no method, but has a key of its own
        return Settings(name, _name_format(values) or unnamed, values)
    return None


def _find_in_other_files(name: str, read_json: JsonReader) -> Settings | None:
    modelopt = _find_modelopt_file(name, read_json, {})
    if modelopt is not None:
        return modelopt
    for filename, usual_method in ((_GPTQ, "gptq"), (_AWQ, "awq")):
        values = read_json(filename)
        if values:
            return Settings(name, _name_format(values) or usual_method, values)

    modelslim = read_json(MODELSLIM) or {}
    formats = [value for value in modelslim.values() if isinstance(value, str) and _MODELSLIM_FORMAT.match(value)]
    return Settings(name, f"ModelSlim {min(formats)}", {}) if formats else None


def _find_modelopt_file(name: str, read_json: JsonReader, earlier: Mapping[str, Any]) -> Settings | None:
    """Returns the settings in ModelOpt's own file, laid over any that the model had `earlier`."""
    content = read_json(_MODELOPT)
    if content is None:
        return None
    whole_file = Settings(name, "ModelOpt", content)
    values = whole_file.section("quantization").values or content  # a few files are in config.json's flat form
    return Settings(name, _name_modelopt(values), {**earlier, **values})


def _name_format(values: Mapping[str, Any]) -> str | None:
    method = str(values.get("quant_method") or values.get("method") or "").lower()
    if method.startswith("modelopt") or (values.get("quant_algo") and method in ("", "fp8")):
        return _name_modelopt(values)
    if not method and (values.get("load_in_4bit") or values.get("load_in_8bit")):
        return "bitsandbytes"
    return method or None


def _name_modelopt(values: Mapping[str, Any]) -> str:
    return f"ModelOpt {values.get('quant_algo') or ''}".strip()
