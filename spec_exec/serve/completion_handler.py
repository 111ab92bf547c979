"""The handler of `POST /v1/completions`: its prompts, `echo`, and the shape of its choices."""

from dataclasses import dataclass, replace
from typing import Any

from spec_exec import prompts
from spec_exec.errors import ConfigError, naming_item
from spec_exec.executor import ExecutorResponse
from spec_exec.serve.choices_handler import ChoicesHandler
from spec_exec.serve.encoding import EncodedArray, EncodedText, Json
from spec_exec.serve.protocol import CompletionRequest
from spec_exec.serve.sampling import shared_sampling_fields
from spec_exec.serve.service import Service
from spec_exec.serve.text_offsets import Echo, TextOffsets, echo_tokens, offsets_in_prompt


@dataclass(frozen=True)
class _EncodedEcho:
    """What `echo` puts at the start of each choice of one prompt."""

    text: EncodedText
    num_chars: int
    logprobs: dict[str, EncodedArray] | None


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
        self._echoes: dict[int, _EncodedEcho] = {}  # by prompt index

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

        prompt_index = choice_index // body.n
        echo = None
        if choice_index not in self._text_offsets:  # this is the choice's first response
            echo = self._encoded_echo(prompt_index, response) if body.echo else None
            self._text_offsets[choice_index] = self._start_offsets(prompt_index, echo.num_chars if echo else 0)

        choice["text"] = response.text if echo is None else echo.text + EncodedText.of(response.text)
        if body.logprobs is not None:
            choice["logprobs"] = self._logprobs(response, self._text_offsets[choice_index], echo)
        if not body.detokenize or self.tokenizer is None:
            choice["token_ids"] = response.token_ids
            if echo is not None:
                choice["token_ids"] = self.encoded_prompt_ids(prompt_index) + EncodedArray.of(response.token_ids)
        return choice

    def num_completion_tokens(self, response: ExecutorResponse) -> int:
        return 0 if self._only_scores_prompt else response.num_output_tokens

    def _logprobs(
        self, response: ExecutorResponse, finder: TextOffsets | None, echo: _EncodedEcho | None
    ) -> Json | None:
        """Returns the `logprobs` of a response's tokens, after those of the echo if there is one."""
        token_ids = response.token_ids
        offsets = [0] * len(token_ids) if finder is None else [finder.add(token) for token in token_ids]
        own = self.service.logprob_formatter.for_completion(token_ids, response.logprobs or [], offsets)
        if echo is None:
            return own
        if echo.logprobs is None:
            return None
        return {name: echo.logprobs[name] + own[name] for name in own}

    def _encoded_echo(self, prompt_index: int, first_response: ExecutorResponse) -> _EncodedEcho:
        if prompt_index not in self._echoes:
            echo = self._echo(prompt_index)
            prompt = self.prompt_token_ids[prompt_index]
            entries = first_response.prompt_logprobs or []
            logprobs = None
            # The lengths differ only if the request was cancelled during its prompt.
            if self.body.logprobs is not None and len(entries) == len(prompt):
                offsets = echo.offsets or [0] * len(prompt)
                logprobs = self.service.logprob_formatter.for_completion(prompt, entries, offsets)
            self._echoes[prompt_index] = _EncodedEcho(EncodedText.of(echo.text), len(echo.text), logprobs)
        return self._echoes[prompt_index]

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
