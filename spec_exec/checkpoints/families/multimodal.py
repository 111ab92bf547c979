"""The multimodal models whose language model runs natively. Their towers for images and sound are not loaded."""

from typing import Any, NamedTuple


class Wrapper(NamedTuple):
    """A multimodal family."""

    architecture: str  # what a config.json must list under `architectures`
    text_model_type: str  # if its `text_config` names none
    other_names: tuple[str, ...] = ()  # that it may list in place of `architecture`


# By `model_type`.
WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": Wrapper("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "kimi_k25": Wrapper("KimiK25ForConditionalGeneration", "kimi_k2", ("Kimi_K25ForConditionalGeneration",)),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral"),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
}

TOWER_PREFIXES = (
    "audio_tower.",
    "embed_audio.",
    "embed_vision.",
    "mm_projector.",
    "multi_modal_projector.",
    "vision_embedder.",
    "vision_tower.",
    "visual.",
)

_DTYPE_KEYS = ("dtype", "torch_dtype")


def text_config(raw: dict[str, Any]) -> dict[str, Any]:
    """Returns the raw config of a model's language model, which is all of it unless the model is multimodal."""
    wrapper = WRAPPERS.get(str(raw.get("model_type")))
    if wrapper is None:
        return raw
    own = raw.get("text_config")
    text = {"model_type": wrapper.text_model_type} | (own if isinstance(own, dict) else {})
    if not any(text.get(key) for key in _DTYPE_KEYS):
        text |= {key: raw[key] for key in _DTYPE_KEYS if key in raw}
    if raw.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    elif "tie_word_embeddings" in raw:
        text.setdefault("tie_word_embeddings", False)
    return text
