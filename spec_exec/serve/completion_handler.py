"""`POST /v1/completions`."""

from dataclasses import replace
from typing import Any

from spec_exec import prompts
from spec_exec.errors import ConfigError, naming_item
from spec_exec.executor import ExecutorResponse
from spec_exec.serve.handler import GenerationHandler, Json
from spec_exec.serve.protocol import CompletionRequest
from spec_exec.serve.service import Service


class CompletionHandler(GenerationHandler[CompletionRequest]):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionRequest) -> None:
        self._given: list[Any] = list(body.prompt) if body.prompt and prompts.is_batch(body.prompt) else [body.prompt]
        super().__init__(service, body, len(self._given))
        self._only_scores = (
            body.echo and body.max_tokens == 0
        )  # as evaluation harnesses ask; a token is made and dropped
        self._offsets: dict[int, int] = {}  # by choice, once it has begun

    def prepare(self) -> tuple[list[list[int]], Json]:
        body = self.body
        encoded = []
        if body.echo and body.detokenize and self.tokenizer is None:
            raise ConfigError("echo: needs a tokenizer; set detokenize: false.")
        for index, prompt in enumerate(self._given):
            with naming_item("Prompt", index, len(self._given)):
                encoded.append(self.encode(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt)
        own = {
            "max_tokens": 1 if self._only_scores else body.max_tokens,
            **body.model_dump(include={"logprobs", "detokenize", "return_context_logits"}),
        }
        if body.echo and body.logprobs is not None:
            if body.prompt_logprobs not in (None, body.logprobs):
                raise ConfigError(
                    "prompt_logprobs: differs from logprobs, which echo applies to the prompt; remove it."
                )
            own["prompt_logprobs"] = body.logprobs
        return encoded, own

    def choice(self, index: int, response: ExecutorResponse) -> Json:
        body = self.body
        choice = Json(logprobs=None)
        if self._only_scores:
            response = replace(response, text="", token_ids=[], logprobs=[])
            choice.update(finish_reason="length", stop_reason=None)
        text = response.text
        tokens = response.token_ids
        entries = response.logprobs or []
        if body.echo and index not in self._offsets:
            text = self._prompt_text(index // body.n) + text
            tokens = self.prompts[index // body.n] + tokens
            entries = (response.prompt_logprobs or []) + entries
        offset = self._offsets.setdefault(index, 0)
        if body.logprobs is not None and len(entries) == len(tokens):  # they differ only for a cancelled prompt
            choice["logprobs"], self._offsets[index] = self.service.logprobs.for_completion(tokens, entries, offset)
        if body.prompt_logprobs is not None and response.prompt_logprobs:
            choice["prompt_logprobs"] = self.service.logprobs.for_prompt(response.prompt_logprobs)
        if not body.detokenize or self.tokenizer is None:
            choice["token_ids"] = tokens
        return choice | {"text": text}

    def num_returned(self, response: ExecutorResponse) -> int:
        return 0 if self._only_scores else response.num_output_tokens

    def _prompt_text(self, index: int) -> str:
        if not self.body.detokenize or self.tokenizer is None:
            return ""
        if isinstance(given := self._given[index], str) and self.body.truncate_prompt_tokens is None:
            return given
        return str(self.tokenizer.decode(self.prompts[index], skip_special_tokens=self.body.skip_special_tokens))
