"""The contender for an executor in this process."""

import asyncio
import time
from typing import Any

from spec_exec import prompts
from spec_exec.bench.contender import Contender, Reply
from spec_exec.bench.workload import Item, Workload
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import SpecExecError
from spec_exec.executor import ExecutorRequest, ExecutorResponse, PyExecutor


class LocalContender(Contender):
    """A `PyExecutor` in this process.

    Several contenders may share one executor, and differ only in the `max_draft_len` that their requests ask for.
    """

    def __init__(self, name: str, executor: PyExecutor, max_draft_len: int | None = None, **facts: Any) -> None:
        args = executor.args
        self.name = name
        self.facts = {
            "model": args.model,
            "revision": args.revision,
            "kernels": executor.kernels_name,
            "threads": args.num_threads,
            "ranks": args.tensor_parallel_size,
            "dtype": args.dtype,
            "quantization": args.quantization,
            "weights_format": executor.summary.weights_format,
            **facts,
        }
        self._executor = executor
        self._max_draft_len = max_draft_len
        # Under rejection sampling a seed would turn the planner off, and the tokens differ in any case.
        self._sends_seed = not getattr(args.speculative_config, "use_rejection_sampling", False)

    async def ask(self, item: Item, workload: Workload, salt: str) -> Reply:
        loop = asyncio.get_running_loop()
        done = asyncio.Event()
        token_ids: list[int] = []
        reply = Reply(sent_at=time.perf_counter(), token_ids=token_ids)

        def on_response(response: ExecutorResponse) -> None:
            """Adds a response to the reply. It runs on the executor's thread."""
            if response.token_ids:
                reply.note_token(time.perf_counter())
            reply.text += response.text
            token_ids.extend(response.token_ids)
            if response.is_final:
                _record_totals(reply, response)
                if not loop.is_closed():
                    loop.call_soon_threadsafe(done.set)

        try:
            params = self._sampling_params(item, workload)
            prompt_token_ids = self._encode(item, workload, params)
            request = ExecutorRequest(prompt_token_ids, params, streaming=True, cache_salt=salt)
            self._executor.enqueue_request(request, on_response)
        except SpecExecError as error:
            return Reply(reply.sent_at, error=str(error))
        await done.wait()
        return reply

    def _sampling_params(self, item: Item, workload: Workload) -> SamplingParams:
        fields: dict[str, Any] = {
            "temperature": workload.temperature,
            "max_tokens": item.max_tokens,
            "ignore_eos": item.ignore_eos,
            "seed": item.seed if self._sends_seed else None,
        }
        fields.update(workload.extra_fields)
        if self._max_draft_len is not None:
            fields["max_draft_len"] = self._max_draft_len
        return SamplingParams(**fields)

    def _encode(self, item: Item, workload: Workload, params: SamplingParams) -> list[int]:
        """Returns the prompt's token ids, after the chat template if the item asks for it."""
        tokenizer = self._executor.tokenizer
        prompt: object = item.prompt
        if item.is_chat:
            messages = [{"role": "user", "content": prompt}]
            prompt = prompts.render_chat(messages, tokenizer, template=None, template_kwargs=workload.template_kwargs)
        return prompts.encode(prompt, params, tokenizer).token_ids


def _record_totals(reply: Reply, final: ExecutorResponse) -> None:
    """Copies the counts and the outcome from a request's final response into its reply."""
    reply.prompt_tokens = final.num_prompt_tokens
    reply.output_tokens = final.num_output_tokens
    reply.cached_tokens = final.cached_tokens
    reply.finish_reason = final.finish_reason
    if final.error is not None:
        reply.error = str(final.error)

    stats = final.speculative_decoding
    reply.drafted = stats.total_draft_tokens
    reply.accepted = stats.total_accepted_draft_tokens
    reply.histogram = stats.acceptance_histogram
    reply.draftless_steps.update(stats.draftless_steps.items())
