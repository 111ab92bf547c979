"""`LLM`: the Python API, with TensorRT-LLM's names and behaviour."""

import asyncio
import os
import uuid
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, overload

from tqdm.auto import tqdm

from spec_exec import prompts
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError, naming_item
from spec_exec.executor import ExecutorRequest, PyExecutor
from spec_exec.executor.messages import DEFAULT_PRIORITY
from spec_exec.outputs import RequestOutput, check_streamable
from spec_exec.prompts import Conversation, Prompt

Params = SamplingParams | Sequence[SamplingParams | None] | None


class LLM:
    """A loaded model that any thread may send requests to. Further options are in docs/configuration.md."""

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
        weakref.finalize(self, self._executor.shutdown)
        self.args = self._executor.args
        self.tokenizer = self._executor.tokenizer
        self.kernels_name = self._executor.kernels_name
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
        """One prompt gives one output; a list gives a list. Options are given once, or once per prompt."""
        _refuse(lora_request=lora_request, **unknown)
        is_batch = prompts.is_batch(inputs)
        batch: list[Any] = list(inputs) if is_batch else [inputs]
        outputs = self._submit(batch, sampling_params, cache_salt, priority, streaming=False)
        try:
            with tqdm(outputs, "Generating", unit="request", disable=not (use_tqdm and is_batch)) as progress:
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
        """Queues one prompt and returns at once."""
        _refuse(lora_request=lora_request, prompt_adapter_request=prompt_adapter_request, **unknown)
        return self._submit([inputs], sampling_params, cache_salt, priority, streaming)[0]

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
        """`generate` for one conversation, or a list of them, under the model's chat template."""
        is_batch = prompts.is_batch(messages) and all(map(prompts.is_batch, messages))
        batch: Sequence[Any] = messages if is_batch and messages else [messages]
        rendered = [
            self.chat_prompt(conversation, chat_template=chat_template, chat_template_kwargs=chat_template_kwargs)
            for conversation in batch
        ]
        return self.generate(rendered if is_batch else rendered[0], sampling_params, use_tqdm, **options)

    def chat_prompt(
        self,
        messages: Conversation,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """A conversation as a prompt, for streaming it with `generate_async`."""
        return prompts.render_chat(messages, self.tokenizer, chat_template, chat_template_kwargs or {})

    def get_stats(self, timeout: float | None = 2) -> list[dict[str, Any]]:
        """One dict per step since the last call. Needs `enable_iter_perf_stats`."""
        return self._executor.get_latest_iteration_stats(timeout)

    async def get_stats_async(self, timeout: float | None = 2) -> AsyncIterator[dict[str, Any]]:
        """Yields step records until the executor is idle, or none comes for `timeout` seconds."""
        while records := await asyncio.to_thread(self.get_stats, timeout):
            for record in records:
                yield record

    def shutdown(self) -> None:
        """Cancels what is unfinished and frees the models. Also runs at exit, and when the `LLM` is dropped."""
        self._executor.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _submit(
        self, batch: Sequence[Prompt], params: object, salts: Any, priorities: Any, streaming: bool
    ) -> list[RequestOutput]:
        given = {"sampling_params": params, "cache_salt": salts, "priority": priorities}
        columns = [_one_each(name, value, len(batch)) for name, value in given.items()]
        outputs = []
        requests = []
        listeners = []
        for index, (prompt, own, salt, priority) in enumerate(zip(batch, *columns, strict=True)):
            with naming_item("Prompt", index, len(batch)):
                sampling = SamplingParams() if own is None else SamplingParams.coerce(own)
                check_streamable(sampling, streaming)
                text, token_ids = prompts.encode(prompt, sampling, self.tokenizer)
            output = RequestOutput(text, token_ids[-(sampling.truncate_prompt_tokens or 0) :], sampling, streaming)
            outputs.append(output)
            for sample in range(sampling.num_samples):
                requests.append(ExecutorRequest(token_ids, sampling, streaming, priority, salt, sample))
                listeners.append(partial(output._receive, sample))
        counts = [len(output.outputs) for output in outputs]  # before any can finish, and keep only its best
        ids = iter(self._executor.enqueue_requests(requests, listeners))
        for output, count in zip(outputs, counts, strict=True):
            own_ids = [next(ids) for _ in range(count)]
            output._start(own_ids[0], partial(self._cancel, own_ids))
        return outputs

    def _cancel(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            self._executor.cancel_request(request_id)


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ConfigError(f"{name}: has {len(value)} entries for {count} prompt(s); give one, or one per prompt.")
    return value


def _refuse(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            hint = "set it in SamplingParams" if name in SamplingParams.model_fields else "remove it"
            raise ConfigError(f"{name}: is not supported here; {hint}.")
