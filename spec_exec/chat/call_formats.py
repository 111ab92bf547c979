"""How each family of models writes a call. `call_syntax.py` defines the terms.

To add a family, add its format here. `auto` then finds it in any template that writes calls in this way.
"""

from dataclasses import replace

from spec_exec.chat.call_syntax import CallFormat, JsonArguments, LiteralArguments, TaggedArguments

_JSON = JsonArguments()
_JSON_WITH_NAME = JsonArguments(envelope='{"name": "$name", "arguments": ')
_PYTHON = LiteralArguments(brackets="()", assignment="=", comma=", ")
_NOT_STRINGS = ("integer", "number", "boolean", "null", "array", "object")

HERMES = CallFormat(
    name="hermes",
    head="<tool_call>\n",
    arguments=_JSON_WITH_NAME,
    tail="\n</tool_call>",
    separator="\n",
)
_LLAMA3 = CallFormat(
    name="llama3_json",
    head_pattern=r"(?:<\|python_tag\|>)?",
    arguments=JsonArguments(envelope='{"name": "$name", "parameters": '),
    separator="; ",
)
_NEMOTRON = CallFormat(
    name="nemotron_json",
    opening="<TOOLCALL>[",
    arguments=_JSON_WITH_NAME,
    separator=", ",
    closing="]</TOOLCALL>",
)

QWEN_XML = CallFormat(
    name="qwen3_coder",
    head="<tool_call>\n<function=$name>\n",
    head_pattern=r"(?:<tool_call>\s{0,8})?<function=$name>",
    arguments=TaggedArguments("<parameter=$key>", "</parameter>", padding="\n", after="\n"),
    tail="</function>\n</tool_call>",
    separator="\n",
)
_SEED_OSS = CallFormat(
    name="seed_oss",
    head="<seed:tool_call>\n<function=$name>\n",
    arguments=TaggedArguments("<parameter=$key>", "</parameter>", after="\n"),
    tail="</function>\n</seed:tool_call>",
    separator="\n",
)
_MINIMAX_M2 = CallFormat(
    name="minimax_m2",
    opening="<minimax:tool_call>\n",
    head='<invoke name="$name">\n',
    arguments=TaggedArguments('<parameter name="$key">', "</parameter>", after="\n"),
    tail="</invoke>\n",
    closing="</minimax:tool_call>",
)

_GLM45 = CallFormat(
    name="glm45",
    head="<tool_call>$name\n",
    arguments=TaggedArguments("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>", after="\n"),
    tail="</tool_call>",
    separator="\n",
)
_GLM47 = CallFormat(
    name="glm47",
    head="<tool_call>$name",
    arguments=TaggedArguments("<arg_key>$key</arg_key><arg_value>", "</arg_value>"),
    tail="</tool_call>",
)

_DEEPSEEK_V3 = CallFormat(
    name="deepseek_v3",
    opening="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
    arguments=_JSON,
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
    closing="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V31 = replace(
    _DEEPSEEK_V3,
    name="deepseek_v31",
    head="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    separator="",
)


def _dsml(name: str, prefix: str, block: str) -> CallFormat:
    """Returns a version of DeepSeek's markup, in which every tag's name begins with `prefix`."""
    return CallFormat(
        name=name,
        opening=f"<{prefix}{block}>\n",
        head=f'<{prefix}invoke name="$name">\n',
        arguments=TaggedArguments(
            start_tag=f'<{prefix}parameter name="$key" string="$type">',
            end_tag=f"</{prefix}parameter>",
            after="\n",
            type_labels={"string": "true"} | dict.fromkeys(_NOT_STRINGS, "false"),
        ),
        tail=f"</{prefix}invoke>\n",
        closing=f"</{prefix}{block}>",
    )


_MISTRAL = CallFormat(
    name="mistral",
    head="[TOOL_CALLS]$name[ARGS]",
    head_pattern=r"\[TOOL_CALLS\] ?$name(?:\[CALL_ID\]$id)?(?:\[ARGS\])?",
    arguments=_JSON,
)
_MISTRAL_WITH_ID = replace(_MISTRAL, name="mistral_v11", head="[TOOL_CALLS]$name[CALL_ID]$id[ARGS]")
_MISTRAL_LIST = CallFormat(
    name="mistral_v3",
    opening="[TOOL_CALLS][",
    arguments=_JSON_WITH_NAME,
    separator=", ",
    closing="]",
)

_GEMMA4 = CallFormat(
    name="gemma4",
    head="<|tool_call>call:$name",
    arguments=LiteralArguments(brackets="{}", assignment=":", comma=",", raw_quote='<|"|>'),
    tail="<tool_call|>",
)
_LFM2 = CallFormat(
    name="lfm2",
    opening="<|tool_call_start|>[",
    head="$name",
    arguments=_PYTHON,
    separator=", ",
    closing="]<|tool_call_end|>",
)
_OLMO3 = CallFormat(
    name="olmo3",
    opening="<function_calls>",
    head="$name",
    arguments=_PYTHON,
    separator="\n",
    closing="</function_calls>",
)

_KIMI_K2 = CallFormat(
    name="kimi_k2",
    opening="<|tool_calls_section_begin|>",
    head="<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
    arguments=_JSON,
    tail="<|tool_call_end|>",
    closing="<|tool_calls_section_end|>",
    id_spelling="functions.$name:$index",
)
_KIMI_K3 = CallFormat(
    name="kimi_k3",
    opening="<|open|>tools<|sep|>",
    head='<|open|>call tool="$name" index="$index"<|sep|>',
    arguments=TaggedArguments(
        start_tag='<|open|>argument key="$key" type="$type"<|sep|>',
        end_tag="<|close|>argument<|sep|>",
        type_labels={name: name for name in ("string", *_NOT_STRINGS)} | {"integer": "number"},
    ),
    tail="<|close|>call<|sep|>",
    closing="<|close|>tools<|sep|>",
)

# In these families each call is a message of its own, between the frames of `thought_formats.py`.
_GPT_OSS = CallFormat(
    name="gpt_oss",
    head=" to=functions.$name<|channel|>commentary json<|message|>",
    # The model names the function before the channel or after it, and may leave out the type.
    head_pattern=(
        r"(?:to=functions\.$name ?<\|channel\|>\w{1,16}|<\|channel\|>\w{1,16} to=functions\.$name)"
        r" ?(?:<\|constrain\|>)? ?(?:json|code)?<\|message\|>"
    ),
    other_heads=("<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",),
    arguments=_JSON,
    separator="<|end|><|start|>assistant",
    allows_several=False,
)
_MUSE = CallFormat(
    name="muse",
    head=' to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">\n',
    arguments=TaggedArguments('<atem:parameter name="$key">', "</atem:parameter>", after="\n"),
    tail="</atem:invoke>\n</atem:function_calls>",
    separator="<|eom|><|start|>assistant",
)
_INKLING = CallFormat(
    name="inkling",
    head="$name<|content_invoke_tool_json|>",
    arguments=JsonArguments(envelope='{"name":"$name","args":'),
    tail="<|end_message|>",
    separator="<|message_model|>",
)

CALL_FORMATS = (
    HERMES,
    _LLAMA3,
    _NEMOTRON,
    QWEN_XML,
    _SEED_OSS,
    _MINIMAX_M2,
    _GLM45,
    _GLM47,
    _DEEPSEEK_V3,
    _DEEPSEEK_V31,
    _dsml("deepseek_v32", "｜DSML｜", "function_calls"),
    _dsml("deepseek_v4", "｜DSML｜", "tool_calls"),
    _dsml("deepseek_v41", "｜DSML｜ ", "calls"),
    _MISTRAL,
    _MISTRAL_WITH_ID,
    _MISTRAL_LIST,
    _GEMMA4,
    _LFM2,
    _OLMO3,
    _KIMI_K2,
    _KIMI_K3,
    _GPT_OSS,
    _MUSE,
    _INKLING,
)
