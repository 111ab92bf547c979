"""A chat request's tools: how the model is told of them, how `tool_choice` is enforced, and how calls are read."""

import json
from typing import Any, NamedTuple

from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.errors import ConfigError
from spec_exec.samplers.grammar_compiler import lark_json, lark_literal, lark_tagged
from spec_exec.serve.protocol import ChatRequest, Function, NamedTool
from spec_exec.serve.tool_parsers import CALL_END, CALL_START, HermesParser, Llama3Parser, ToolParser

_ANY_OBJECT_SCHEMA = {"type": "object"}
_PROSE_RULE = r"/[^{\s](?s:.*)/"  # in Lark: any text that does not start like a JSON object


class _CallPattern(NamedTuple):
    """What a call of one function looks like: fixed text, arguments that match a schema, and fixed text."""

    begin: str
    schema: dict[str, Any]
    end: str


class ToolSet:
    """The tools of one chat request, in the model's format for calls, which is Hermes's or Llama 3's."""

    def __init__(self, body: ChatRequest, tokenizer: Tokenizer, template: str, parser_name: str) -> None:
        self._tokenizer = tokenizer
        self._is_llama3 = _uses_llama3_format(parser_name, template)
        # The model is shown all of the tools, even those that `tool_choice` rules out.
        self.definitions = [
            tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in body.tools or ()
        ]
        self.names_a_function = isinstance(body.tool_choice, NamedTool)
        self._must_call = self.names_a_function or body.tool_choice == "required"
        self._may_call_several = body.parallel_tool_calls and not self.names_a_function
        self._allowed_functions = _allowed_functions(body)
        if self._must_call and not self._allowed_functions:
            raise ConfigError("tool_choice: asks for a tool that is not among `tools`. Add it there.")

    def new_parser(self) -> ToolParser | None:
        """Returns a parser for one choice's answer, or `None` if no function may be called."""
        names = {function.name for function in self._allowed_functions}
        if not names:
            return None
        return Llama3Parser(names) if self._is_llama3 else HermesParser(names)

    def instructions(self) -> str:
        """Returns a description of the tools, for a model whose chat template has no place for them."""
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.definitions)
        example = self.format_call("NAME", arguments={})
        return f"You can call these functions:\n{functions}\nTo call one, reply with:\n{example}"

    def format_call(self, name: str, arguments: object) -> str:
        """Returns a call as the model would write it."""
        if self._is_llama3:
            return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)
        call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"{CALL_START}\n{call}\n{CALL_END}"

    def guided_decoding(self, answer_format: GuidedDecodingParams | None) -> GuidedDecodingParams | None:
        """Returns the grammar of the whole reply, given what `response_format` asks of an answer without calls."""
        if not self._allowed_functions:
            return answer_format
        if answer_format is not None:
            return self._calls_or_json(answer_format)
        if self._must_call:
            return self._calls()

        # The model is free to call or not, so only strict functions need a grammar.
        if not any(function.strict for function in self._allowed_functions):
            return None
        if self._is_llama3:
            return self._calls(alternative=_PROSE_RULE)
        return self._calls_within_text()

    def _calls(self, alternative: str | None = None) -> GuidedDecodingParams:
        """Returns a grammar for a reply that has only calls, or else matches the Lark rule `alternative`."""
        start_rule = "call"
        if self._may_call_several:
            separator = "; " if self._is_llama3 else "\n"
            start_rule += f" ({lark_literal(separator, self._tokenizer)} call)*"
        if alternative is not None:
            start_rule += f" | {alternative}"

        patterns = map(self._call_pattern, self._allowed_functions)
        call_rule = " | ".join(lark_tagged(begin, schema, end, self._tokenizer) for begin, schema, end in patterns)
        return GuidedDecodingParams(grammar=f"%llguidance {{}}\nstart: {start_rule}\ncall: {call_rule}")

    def _calls_or_json(self, answer_format: GuidedDecodingParams) -> GuidedDecodingParams:
        """Returns a grammar for a reply that has only calls, or else is the JSON that `response_format` asks for."""
        schema = answer_format.json_schema
        is_json = answer_format.json_object or isinstance(schema, dict)
        if self._must_call or not is_json:
            raise ConfigError("response_format: with tools, it must be JSON, and tool_choice must be auto or none.")
        if not isinstance(schema, dict):
            schema = _ANY_OBJECT_SCHEMA
        return self._calls(alternative=lark_json(schema))

    def _calls_within_text(self) -> GuidedDecodingParams:
        """Returns a grammar for free text, in which every `<tool_call>` tag must begin a valid call."""
        structures = [self._call_pattern(function)._asdict() for function in self._allowed_functions]
        return GuidedDecodingParams(structural_tag={"structures": structures, "triggers": [CALL_START]})

    def _call_pattern(self, function: Function) -> _CallPattern:
        # `None` is written as "null", which shows where the arguments go.
        begin, _, end = self.format_call(function.name, arguments=None).rpartition("null")

        parameters = function.parameters or {"properties": {}}
        schema: dict[str, Any] = dict(_ANY_OBJECT_SCHEMA)
        if "properties" in parameters:
            schema["additionalProperties"] = False  # or a model may invent keys
        schema.update(parameters)
        # When lenient, llguidance passes over the keywords that it cannot enforce.
        schema["x-guidance"] = {"lenient": not function.strict}
        return _CallPattern(begin, schema, end)


def _uses_llama3_format(parser_name: str, template: str) -> bool:
    """Returns whether calls are in Llama 3's format. Under `auto`, the `ipython` role of its template gives it away."""
    if parser_name == "auto":
        return "ipython" in template and CALL_START not in template
    return parser_name == "llama3_json"


def _allowed_functions(body: ChatRequest) -> list[Function]:
    """Returns the functions that `tool_choice` lets the model call."""
    if body.tool_choice == "none":
        return []
    functions = [tool.function for tool in body.tools or ()]
    if isinstance(body.tool_choice, NamedTool):
        return [function for function in functions if function.name == body.tool_choice.function.name]
    return functions
