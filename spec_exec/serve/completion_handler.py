"""The handler of `POST /v1/completions`: its prompts, `echo`, and the shape of its choices."""

from dataclasses import replace
from typing import Any

from spec_exec import prompts
from spec_exec.errors import ConfigError, naming_item
from spec_exec.executor import ExecutorResponse
from spec_exec.serve.encoding import Json
from spec_exec.serve.handler import GenerationHandler
from spec_exec.serve.protocol import CompletionRequest
from spec_exec.serve.sampling import shared_sampling_fields
from spec_exec.serve.service import Service


class CompletionHandler(GenerationHandler[CompletionRequest]):
    """The handler of one completion request, which has one prompt or several, as text or as token ids."""

    id_prefix = "cmpl"
    reply_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionRequest) -> None:
        is_batch = len(body.prompt) > 0 and prompts.is_batch(body.prompt)  # an empty list is one empty prompt
        self._given_prompts: list[Any] = list(body.prompt) if is_batch else [body.prompt]
        super().__init__(service, body, num_prompts=len(self._given_prompts))

        # Evaluation harnesses ask for the prompt's logprobs alone. One token is then generated, and dropped.
        self._only_scores_prompt = body.echo and body.max_tokens == 0
        # For each choice that has begun, the `text_offset` that its next token has in the logprobs.
        self._text_offsets: dict[int, int] = {}

    def encode_prompts(self) -> list[list[int]]:
        body = self.body
        if body.echo and body.detokenize and self.tokenizer is None:
            raise ConfigError("echo: needs a tokenizer; set detokenize: false.")
        encoded = []
        for index, prompt in enumerate(self._given_prompts):
            if isinstance(prompt, str):
                with naming_item("Prompt", index, len(self._given_prompts)):
                    encoded.append(self.tokenize(prompt, body.add_special_tokens))
            else:
                encoded.append(prompt)
        return encoded

    def sampling_fields(self) -> Json:
        body = self.body
        echoes_logprobs = body.echo and body.logprobs is not None
        if echoes_logprobs and body.prompt_logprobs not in (None, body.logprobs):
            raise ConfigError("prompt_logprobs: differs from logprobs, which echo applies to the prompt; remove it.")

        fields = shared_sampling_fields(body, self.service)
        fields["max_tokens"] = 1 if self._only_scores_prompt else body.max_tokens
        fields["logprobs"] = body.logprobs
        fields["detokenize"] = body.detokenize
        fields["return_context_logits"] = body.return_context_logits
        if echoes_logprobs:
            fields["prompt_logprobs"] = body.logprobs
        return fields

    def choice_fields(self, choice_index: int, response: ExecutorResponse) -> Json:
        body = self.body
        choice: Json = {"logprobs": None}
        if self._only_scores_prompt:
            response = replace(response, text="", token_ids=[], logprobs=[])
            choice["finish_reason"] = "length"
            choice["stop_reason"] = None

        text = response.text
        token_ids = response.token_ids
        logprobs = response.logprobs or []
        if choice_index not in self._text_offsets:  # this is the choice's first response
            self._text_offsets[choice_index] = 0
            if body.echo:
                prompt_index = choice_index // body.n
                text = self._prompt_text(prompt_index) + text
                token_ids = self.prompt_token_ids[prompt_index] + token_ids
                logprobs = (response.prompt_logprobs or []) + logprobs

        formatter = self.service.logprob_formatter
        # The lengths differ only if the request was cancelled during its prompt.
        if body.logprobs is not None and len(logprobs) == len(token_ids):
            formatted, next_offset = formatter.for_completion(token_ids, logprobs, self._text_offsets[choice_index])
            choice["logprobs"] = formatted
            self._text_offsets[choice_index] = next_offset
        if body.prompt_logprobs is not None and response.prompt_logprobs:
            choice["prompt_logprobs"] = formatter.for_prompt(response.prompt_logprobs)
        if not body.detokenize or self.tokenizer is None:
            choice["token_ids"] = token_ids
        choice["text"] = text
        return choice

    def num_completion_tokens(self, response: ExecutorResponse) -> int:
        return 0 if self._only_scores_prompt else response.num_output_tokens

    def _prompt_text(self, prompt_index: int) -> str:
        """Returns the text that `echo` repeats: the prompt as it was sent, or else its token ids decoded."""
        body = self.body
        if not body.detokenize or self.tokenizer is None:
            return ""
        given = self._given_prompts[prompt_index]
        if isinstance(given, str) and body.truncate_prompt_tokens is None:
            return given
        token_ids = self.prompt_token_ids[prompt_index]
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=body.skip_special_tokens))
