"""The names that `tool_parser` and `reasoning_parser` take: ours, TensorRT-LLM's and vLLM's.

`spec_exec/chat/format_names.py` says which format each one stands for.
"""

from typing import Literal

# fmt: off
ToolParserName = Literal[
    "auto",
    "hermes", "qwen3", "qwen3_json", "qwen25", "granite4",
    "qwen3_coder", "qwen3_xml", "step3p5",
    "llama3_json", "llama4_json",
    "glm4", "glm45", "glm47", "poolside_v1",
    "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "deepseek_v41",
    "mistral", "mistral_v3", "mistral_v11",
    "kimi_k2", "kimi_k3",
    "gpt_oss", "openai",
    "gemma4", "inkling", "lfm2", "minimax_m2", "muse", "nemotron_json", "olmo3", "seed_oss",
]

# `LlmArgs` turns underscores into dashes before it compares a name with these.
ReasoningParserName = Literal[
    "auto",
    "deepseek-r1", "deepseek-v3", "deepseek-v4", "deepseek-v41", "qwen3", "qwen3-5", "glm45", "glm47",
    "kimi-k2", "kimi-k25", "minimax-m2", "nano-v3", "nemotron-v3", "olmo3", "laguna", "poolside-v1", "step3", "step3p5",
    "gpt-oss", "openai-gptoss",
    "gemma4", "inkling", "kimi-k3", "mistral", "muse", "seed-oss",
]
# fmt: on
