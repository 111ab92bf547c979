"""A chat request's tools: how the model is told of them, how `tool_choice` is enforced, and how calls are read."""

import json
from typing import Any

from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.sampling_params import GuidedDecodingParams
from spec_exec.errors import ConfigError
from spec_exec.samplers.grammar_compiler import lark_json, lark_literal, lark_tagged
from spec_exec.serve.parsers import CALL_END, CALL_START, HermesParser, Llama3Parser, ToolParser
from spec_exec.serve.protocol import ChatRequest, Function, NamedTool

_OBJECT = {"type": "object"}
_NOT_JSON = r"/[^{\s](?s:.*)/"


class Tools:
    def __init__(self, body: ChatRequest, tokenizer: Tokenizer, template: str, parser: str) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._is_llama = parser == "llama3_json" or (
            parser == "auto" and CALL_START not in template and "ipython" in template
        )
        self.offered = [
            tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in body.tools or ()
        ]
        self._callable = [tool.function for tool in body.tools or () if body.tool_choice != "none"]
        self.is_named = isinstance(body.tool_choice, NamedTool)
        self._is_forced = self.is_named or body.tool_choice == "required"
        if isinstance(choice := body.tool_choice, NamedTool):
            self._callable = [function for function in self._callable if function.name == choice.function.name]
        if self._is_forced and not self._callable:
            raise ConfigError("tool_choice: asks for a tool that is not among `tools`. Add it there.")

    def parser(self) -> ToolParser | None:
        names = {function.name for function in self._callable}
        return (Llama3Parser if self._is_llama else HermesParser)(names) if names else None

    def instructions(self) -> str:
        """For a model whose chat template has no place for tools."""
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in self.offered)
        return f"You can call these functions:\n{functions}\nTo call one, reply with:\n{self.spell('NAME', {})}"

    def spell(self, name: str, arguments: object) -> str:
        if self._is_llama:
            return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)
        return f"{CALL_START}\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n{CALL_END}"

    def guide(self, answer: GuidedDecodingParams | None) -> GuidedDecodingParams | None:
        """The grammar of the whole reply, given that of an answer without calls."""
        if not self._callable:
            return answer
        if answer is not None:
            if self._is_forced or not (answer.json_object or isinstance(answer.json_schema, dict)):
                raise ConfigError("response_format: with tools, it must be JSON, and tool_choice must be auto or none.")
            return self._calls(
                or_else=lark_json(answer.json_schema if isinstance(answer.json_schema, dict) else _OBJECT)
            )
        if self._is_forced:
            return self._calls()
        if not any(function.strict for function in self._callable):
            return None
        return self._calls(or_else=_NOT_JSON) if self._is_llama else self._calls_within_text()

    def _calls(self, or_else: str | None = None) -> GuidedDecodingParams:
        separator = lark_literal("; " if self._is_llama else "\n", self._tokenizer)
        calls = f"call ({separator} call)*" if self._body.parallel_tool_calls and not self.is_named else "call"
        call = " | ".join(lark_tagged(*self._parts(function), self._tokenizer) for function in self._callable)
        start = " | ".join(filter(None, [calls, or_else]))
        return GuidedDecodingParams(grammar=f"%llguidance {{}}\nstart: {start}\ncall: {call}")

    def _calls_within_text(self) -> GuidedDecodingParams:
        structures = [dict(zip(("begin", "schema", "end"), self._parts(each), strict=True)) for each in self._callable]
        return GuidedDecodingParams(structural_tag={"structures": structures, "triggers": [CALL_START]})

    def _parts(self, function: Function) -> tuple[str, dict[str, Any], str]:
        """A call's text before its arguments, their schema, and the text after them."""
        before, _, after = self.spell(function.name, None).rpartition("null")
        schema = function.parameters or {"properties": {}}
        closed = {"additionalProperties": False} if "properties" in schema else {}  # or a model may invent keys
        leniency = {"x-guidance": {"lenient": not function.strict}}  # passes over keywords that cannot be enforced
        return before, _OBJECT | closed | schema | leniency, after
