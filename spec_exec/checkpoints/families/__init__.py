"""The model families. Each has one file, which turns its config into a `DecoderSpec`.

To run another family natively, add its file and a line in `NATIVE_FAMILIES`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families import (
    deepseek_v3,
    deepseek_v4,
    deepseek_v32,
    gemma3,
    gemma4,
    glm,
    gpt_oss,
    llama,
    mistral,
    olmo,
    phi,
    qwen,
    qwen3_next,
)
from spec_exec.checkpoints.families.common import Config
from spec_exec.checkpoints.families.multimodal import TOWER_PREFIXES, WRAPPERS, text_config
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.transformers_config import parse_config, reading_config
from spec_exec.errors import CheckpointError


class Family(NamedTuple):
    """A family that runs on native code."""

    architecture: str  # what a config.json must list under `architectures`
    read: Callable[[Config], DecoderSpec]  # raises a `ValueError` for a config that cannot run
    falls_back: bool = True  # such a config runs on transformers; otherwise it is refused
    other_names: tuple[str, ...] = ()  # that a config.json may list in place of `architecture`


# By `model_type`.
NATIVE_FAMILIES = {
    "deepseek_ref": Family("DeepseekV4ForCausalLM", deepseek_v4.read_deepseek_v4),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", deepseek_v3.read_deepseek_v3, falls_back=False),
    "deepseek_v32": Family("DeepseekV32ForCausalLM", deepseek_v32.read_deepseek_v32),
    "deepseek_v4": Family("DeepseekV4ForCausalLM", deepseek_v4.read_deepseek_v4),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma3.read_gemma3),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4.read_gemma4),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", gemma4.read_gemma4),
    "glm4_moe": Family("Glm4MoeForCausalLM", glm.read_glm4_moe, falls_back=False),
    "glm_moe_dsa": Family("GlmMoeDsaForCausalLM", deepseek_v32.read_glm_moe_dsa),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.read_gpt_oss),
    "granite": Family("GraniteForCausalLM", llama.read_granite),
    "kimi_k2": Family("DeepseekV3ForCausalLM", deepseek_v3.read_deepseek_v3, falls_back=False),
    "llama": Family("LlamaForCausalLM", llama.read_llama, falls_back=False),
    "ministral": Family("MinistralForCausalLM", mistral.read_mistral),
    "ministral3": Family("Ministral3ForCausalLM", mistral.read_ministral3),
    "mistral": Family("MistralForCausalLM", mistral.read_mistral, falls_back=False),
    "mixtral": Family("MixtralForCausalLM", mistral.read_mixtral),
    "olmo2": Family("Olmo2ForCausalLM", olmo.read_olmo2),
    "olmo3": Family("Olmo3ForCausalLM", olmo.read_olmo2),
    "phi3": Family("Phi3ForCausalLM", phi.read_phi3),
    "qwen2": Family("Qwen2ForCausalLM", qwen.read_qwen2, falls_back=False),
    "qwen3": Family("Qwen3ForCausalLM", qwen.read_qwen3, falls_back=False),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_next.read_qwen3_next),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_next.read_qwen3_next),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.read_qwen3_moe, falls_back=False),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen3_next.read_qwen3_next),
    "qwen3_vl_moe_text": Family("Qwen3VLMoeTextModel", qwen.read_qwen3_moe),
    "qwen3_vl_text": Family("Qwen3VLTextModel", qwen.read_qwen3),
    "smollm3": Family("SmolLM3ForCausalLM", llama.read_smollm3),
}


def family_of(raw: dict[str, Any]) -> Family | None:
    """Returns the native family of a config.json, or of the language model within it, if there is one."""
    family = NATIVE_FAMILIES.get(str(text_config(raw).get("model_type")))
    wrapper = WRAPPERS.get(str(raw.get("model_type")))
    if family is None or wrapper is None:
        return family
    return family._replace(architecture=wrapper.architecture, falls_back=True, other_names=wrapper.other_names)


def read_decoder_spec(checkpoint: Checkpoint) -> DecoderSpec:
    """Returns the spec of a whole language model, and refuses one that cannot run natively."""
    checkpoint.check_readable()
    raw = checkpoint.config
    model_type = str(raw.get("model_type"))
    family = family_of(raw)
    names = (family.architecture, *family.other_names) if family else (model_type,)
    declared = raw.get("architectures") or [names[0]]
    if family is None or declared not in [[name] for name in names]:
        remedy = f"Use a {family.architecture}" if family else f"Use one of {', '.join(NATIVE_FAMILIES)}"
        raise CheckpointError(
            f"{checkpoint.name} has the architecture {declared} (model_type {model_type}), which cannot run natively. "
            f"{remedy}."
        )
    spec = decoder_spec(text_config(raw), checkpoint.name)
    # Release 0.1.0 ran these families on transformers, which passes over extra tensors such as a value head. It could
    # not read them from GGUF, nor hold a model with sparse attention at its real size.
    ran_on_transformers = family.falls_back and checkpoint.config_name == Checkpoint.config_name
    spec = replace(spec, allows_surplus=ran_on_transformers and not spec.caches_entries)
    return replace(spec, other_parts=spec.other_parts + TOWER_PREFIXES) if model_type in WRAPPERS else spec


def decoder_spec(raw: dict[str, Any], name: str) -> DecoderSpec:
    """Returns the spec for a raw config.json. It goes by `model_type` alone, so it also serves a drafter's layers."""
    with reading_config(name):
        config = parse_config(raw)
        if not config.model_type.startswith("gemma") and config.hidden_act != "silu":  # Gemma's readers check theirs
            raise ValueError(f"hidden_act is {config.hidden_act}, and only silu is supported.")
        return NATIVE_FAMILIES[raw["model_type"]].read(config)
