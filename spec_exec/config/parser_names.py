"""The names that `tool_parser` and `reasoning_parser` take, which are TensorRT-LLM's and vLLM's."""

from typing import Literal

ToolParserName = Literal["auto", "hermes", "qwen3", "llama3_json"]
ReasoningParserName = Literal["auto", "deepseek-r1", "qwen3"]
