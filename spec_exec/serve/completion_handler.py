"""The handler of `POST /v1/completions`: its prompts, `echo`, and the shape of its choices."""

from dataclasses import replace
from typing import Any

from spec_exec import prompts
from spec_exec.errors import ConfigError, naming_item
from spec_exec.executor import ExecutorResponse
from spec_exec.serve.choices_handler import ChoicesHandler
from spec_exec.serve.encoding import Json
from spec_exec.serve.protocol import CompletionRequest
from spec_exec.serve.sampling import shared_sampling_fields
from spec_exec.serve.service import Service
from spec_exec.serve.text_offsets import Echo, TextOffsets, echo_tokens, offsets_in_prompt


class CompletionHandler(ChoicesHandler[CompletionRequest]):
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
        # For each choice that has begun, what finds the `text_offset` of its tokens, if it has logprobs and a text.
        self._text_offsets: dict[int, TextOffsets | None] = {}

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
        echo = Echo("", [])
        if choice_index not in self._text_offsets:  # this is the choice's first response
            prompt_index = choice_index // body.n
            if body.echo:
                echo = self._echo(prompt_index)
                text = echo.text + text
                token_ids = self.prompt_token_ids[prompt_index] + token_ids
                logprobs = (response.prompt_logprobs or []) + logprobs
            self._text_offsets[choice_index] = self._start_offsets(prompt_index, len(echo.text))

        formatter = self.service.logprob_formatter
        # The lengths differ only if the request was cancelled during its prompt.
        if body.logprobs is not None and len(logprobs) == len(token_ids):
            finder = self._text_offsets[choice_index]
            offsets = [0] * len(token_ids) if finder is None else [*echo.offsets, *map(finder.add, response.token_ids)]
            choice["logprobs"] = formatter.for_completion(token_ids, logprobs, offsets)
        if body.prompt_logprobs is not None and response.prompt_logprobs:
            choice["prompt_logprobs"] = formatter.for_prompt(response.prompt_logprobs)
        if not body.detokenize or self.tokenizer is None:
            choice["token_ids"] = token_ids
        choice["text"] = text
        return choice

    def num_completion_tokens(self, response: ExecutorResponse) -> int:
        return 0 if self._only_scores_prompt else response.num_output_tokens

    def _echo(self, prompt_index: int) -> Echo:
        """Returns what `echo` repeats: the prompt as it was sent, or else its token ids decoded."""
        body = self.body
        if not body.detokenize or self.tokenizer is None:
            return Echo("", [])
        given = self._given_prompts[prompt_index]
        if not isinstance(given, str) or body.truncate_prompt_tokens is not None:
            return echo_tokens(
                self.tokenizer,
                self.prompt_token_ids[prompt_index],
                skip_special_tokens=body.skip_special_tokens,
                with_offsets=body.logprobs is not None,
                is_continued=not self._only_scores_prompt,
            )
        if body.logprobs is None:
            return Echo(given, [])
        return Echo(given, offsets_in_prompt(self.tokenizer, given, add_special_tokens=body.add_special_tokens))

    def _start_offsets(self, prompt_index: int, num_echoed_chars: int) -> TextOffsets | None:
        """Returns what finds the offsets of a choice's own tokens, or None if it has no logprobs or no text."""
        body = self.body
        if body.logprobs is None or not body.detokenize or self.tokenizer is None:
            return None
        prompt = self.prompt_token_ids[prompt_index]
        return TextOffsets(self.tokenizer, body.skip_special_tokens, prompt, num_echoed_chars)
