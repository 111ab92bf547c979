"""Which formats the names of `tool_parser` and `reasoning_parser` stand for."""

from spec_exec.chat.call_formats import CALL_FORMATS
from spec_exec.chat.call_syntax import CallFormat
from spec_exec.chat.thought_formats import THINK, THOUGHT_FORMATS, ThoughtFormat

# Other engines' names. Where one covers several versions of a family, the template decides among them.
_CALL_FORMATS_BY_ALIAS = {
    "qwen3": ("hermes",),
    "qwen3_json": ("hermes",),
    "qwen25": ("hermes",),
    "granite4": ("hermes",),
    "qwen3_xml": ("qwen3_coder",),
    "step3p5": ("qwen3_coder",),
    "llama4_json": ("llama3_json",),
    "glm4": ("glm45", "glm47"),
    "poolside_v1": ("glm45", "glm47"),
    "deepseek_v4": ("deepseek_v4", "deepseek_v41"),
    "mistral": ("mistral", "mistral_v11", "mistral_v3"),
    "openai": ("gpt_oss",),
}


def call_formats_named(name: str) -> list[CallFormat]:
    """Returns the formats that a `tool_parser` other than `auto` may mean, the likeliest first."""
    by_name = {call_format.name: call_format for call_format in CALL_FORMATS}
    return [by_name[each] for each in _CALL_FORMATS_BY_ALIAS.get(name, (name,))]


def thought_format_named(name: str) -> ThoughtFormat:
    """Returns the format of a `reasoning_parser` other than `auto`. Most families share `<think>`."""
    by_name = {thought_format.name: thought_format for thought_format in THOUGHT_FORMATS}
    by_name["openai_gptoss"] = by_name["gpt_oss"]
    return by_name.get(name.replace("-", "_"), THINK)
