"""`LLM`: the Python API, with TensorRT-LLM's names and behaviour."""

import asyncio
import logging
import os
import uuid
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Self, overload

from tqdm.auto import tqdm

from spec_exec import prompts
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError, check_same_process, naming_item
from spec_exec.executor import PyExecutor
from spec_exec.executor.messages import DEFAULT_PRIORITY
from spec_exec.outputs import RequestOutput, check_streamable
from spec_exec.prompts import Conversation, Prompt

logger = logging.getLogger(__name__)

Params = SamplingParams | Sequence[SamplingParams | None] | None  # for all prompts, or for each

# What to do about an argument that other engines take in this place.
_REMEDIES = {
    "add_generation_prompt": "put it in chat_template_kwargs",
    "continue_final_message": "put it in chat_template_kwargs",
    "lora_request": "give LLM one adapter as lora, and pass any later argument by keyword",
    "streaming": "use generate_async, with chat_prompt for a conversation",
    "tools": "put it in chat_template_kwargs",
}


class LLM:
    """A loaded model that any thread may send requests to.

    It tokenises prompts on the caller's thread and hands them to a `PyExecutor`, whose own thread generates.
    The further `options` are described in docs/configuration.md.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: Any = None,
        tokenizer_mode: str = "auto",
        skip_tokenizer_init: bool = False,
        trust_remote_code: bool = False,
        tensor_parallel_size: int = 1,
        dtype: str = "auto",
        revision: str | None = None,
        tokenizer_revision: str | None = None,
        **options: Any,
    ) -> None:
        options.update(
            model=model,
            tokenizer=tokenizer,
            tokenizer_mode=tokenizer_mode,
            skip_tokenizer_init=skip_tokenizer_init,
            trust_remote_code=trust_remote_code,
            tensor_parallel_size=tensor_parallel_size,
            dtype=dtype,
            revision=revision,
            tokenizer_revision=tokenizer_revision,
        )
        self._executor = PyExecutor(options)
        self._owner_pid = os.getpid()
        weakref.finalize(self, self._executor.shutdown)
        self.args = self._executor.args
        self.tokenizer = self._executor.tokenizer
        self.kernels_name = self._executor.kernels_name
        self.summary = str(self._executor.summary)
        logger.info("Running %s: %s.", self.args.model, self.summary)
        self.llm_id = uuid.uuid4().hex

    @overload
    def generate(
        self, inputs: Prompt, sampling_params: Params = None, use_tqdm: bool = True, **options: Any
    ) -> RequestOutput: ...

    @overload
    def generate(
        self, inputs: Sequence[Prompt], sampling_params: Params = None, use_tqdm: bool = True, **options: Any
    ) -> list[RequestOutput]: ...

    def generate(
        self,
        inputs: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        lora_request: None = None,
        *,
        cache_salt: str | Sequence[str | None] | None = None,
        priority: float | Sequence[float] = DEFAULT_PRIORITY,
        **unknown: Any,
    ) -> RequestOutput | list[RequestOutput]:
        """Generates to the end, and returns one output for one prompt or a list of outputs for a list.

        `sampling_params`, `cache_salt` and `priority` are each given once, or once per prompt.
        """
        _refuse_unsupported(lora_request=lora_request, **unknown)
        is_batch = prompts.is_batch(inputs)
        batch: list[Any] = list(inputs) if is_batch else [inputs]
        outputs = self._submit(batch, sampling_params, cache_salt, priority, streaming=False)
        shows_progress = use_tqdm and is_batch
        try:
            with tqdm(outputs, "Generating", unit="request", disable=not shows_progress) as progress:
                for output in progress:
                    output.result()
        except BaseException:  # Ctrl-C too: nobody is left to read the rest
            for output in outputs:
                output.abort()
            raise
        return outputs if is_batch else outputs[0]

    def generate_async(
        self,
        inputs: Prompt,
        sampling_params: SamplingParams | None = None,
        lora_request: None = None,
        prompt_adapter_request: None = None,
        streaming: bool = False,
        *,
        cache_salt: str | None = None,
        priority: float = DEFAULT_PRIORITY,
        **unknown: Any,
    ) -> RequestOutput:
        """Queues one prompt and returns its output at once, to be waited for or, with `streaming`, iterated."""
        _refuse_unsupported(lora_request=lora_request, prompt_adapter_request=prompt_adapter_request, **unknown)
        return self._submit([inputs], sampling_params, cache_salt, priority, streaming=streaming)[0]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Renders one conversation, or a list of them, with the chat template, and returns what `generate` does."""
        is_batch = prompts.is_batch(messages) and len(messages) > 0 and all(map(prompts.is_batch, messages))
        conversations: Sequence[Any] = messages if is_batch else [messages]
        render = partial(self.chat_prompt, chat_template=chat_template, chat_template_kwargs=chat_template_kwargs)
        rendered = []
        for index, conversation in enumerate(conversations):
            with naming_item("Conversation", index, len(conversations)):
                rendered.append(render(conversation))
        inputs = rendered if is_batch else rendered[0]
        return self.generate(inputs, sampling_params, use_tqdm, **options)

    def chat_prompt(
        self,
        messages: Conversation,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """Returns a conversation as a prompt, so that `generate_async` can stream the reply to it."""
        return prompts.render_chat(
            messages,
            self.tokenizer,
            chat_template,
            chat_template_kwargs or {},
            allow_special_tokens=self.args.allow_special_tokens_in_messages,
        )

    def get_stats(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """Returns one record for each step since the last call. It needs `enable_iter_perf_stats`."""
        return self._executor.get_latest_iteration_stats(timeout)

    async def get_stats_async(self, timeout: float | None = 2) -> AsyncIterator[dict[str, Any]]:
        """Yields step records until the executor is idle, or none comes for `timeout` seconds."""
        while records := await asyncio.to_thread(self.get_stats, timeout):
            for record in records:
                yield record

    def shutdown(self) -> None:
        """Cancels what is unfinished and frees the models. It also runs at exit, and when the `LLM` is dropped."""
        self._executor.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _submit(
        self, batch: Sequence[Prompt], params: object, cache_salt: Any, priority: Any, streaming: bool
    ) -> list[RequestOutput]:
        """Queues all of the prompts or, if one is invalid, none. Returns an unfinished output for each."""
        check_same_process(self._owner_pid)  # before the tokenizer, whose locks a fork may have copied while held
        params_by_prompt = _one_per_prompt("sampling_params", params, len(batch))
        cache_salts = _one_per_prompt("cache_salt", cache_salt, len(batch))
        priorities = _one_per_prompt("priority", priority, len(batch))

        # A prompt has one output, which listens to one executor request for each of its samples.
        outputs = []
        sample_counts = []
        requests = []
        listeners = []
        for index, prompt in enumerate(batch):
            with naming_item("Prompt", index, len(batch)):
                given = params_by_prompt[index]
                sampling = SamplingParams() if given is None else SamplingParams.coerce(given)
                if self.args.return_perf_metrics:
                    sampling = sampling.model_copy(update={"return_perf_metrics": True})
                check_streamable(sampling, streaming)
                text, token_ids = prompts.encode(prompt, sampling, self.tokenizer)
            output = RequestOutput(text, prompts.truncate(token_ids, sampling), sampling, streaming)
            samples = prompts.sample_requests(
                token_ids,
                sampling,
                streaming=streaming,
                priority=priorities[index],
                cache_salt=cache_salts[index],
                starts_new_text=isinstance(prompt, prompts.ChatPrompt),
            )
            outputs.append(output)
            sample_counts.append(len(samples))
            requests += samples
            listeners += [partial(output._receive, sample.sample_index) for sample in samples]

        request_ids = iter(self._executor.enqueue_requests(requests, listeners))
        for output, num_samples in zip(outputs, sample_counts, strict=True):
            sample_ids = list(islice(request_ids, num_samples))
            output._mark_enqueued(sample_ids[0], cancel=partial(self._cancel, sample_ids))
        return outputs

    def _cancel(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            self._executor.cancel_request(request_id)


def _one_per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    """Returns an option's value for each of `count` prompts, whether it was given once or as a list."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ConfigError(f"{name}: has {len(value)} entries for {count} prompt(s); give one, or one per prompt.")
    return value


def _refuse_unsupported(**options: object) -> None:
    """Raises `ConfigError` for the first of these options that is not `None`."""
    for name, value in options.items():
        if value is not None:
            hint = (
                "set it in SamplingParams" if name in SamplingParams.model_fields else _REMEDIES.get(name, "remove it")
            )
            raise ConfigError(f"{name}: is not supported here; {hint}.")
