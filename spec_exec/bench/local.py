"""An executor in this process."""

import asyncio
import time
from typing import Any

from spec_exec import prompts
from spec_exec.bench.contender import Contender, Reply
from spec_exec.bench.workload import Item, Workload
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import SpecExecError
from spec_exec.executor import ExecutorRequest, ExecutorResponse, PyExecutor


class Local(Contender):
    """Several may share an executor, and differ in each request's `max_draft_len`."""

    def __init__(self, name: str, executor: PyExecutor, max_draft_len: int | None = None, **facts: Any) -> None:
        self.name = name
        self._executor = executor
        self._max_draft_len = max_draft_len
        args = executor.args
        # Under rejection sampling a seed would turn the planner off, and the tokens differ in any case.
        self._sends_seed = not getattr(args.speculative_config, "use_rejection_sampling", False)
        self.facts = {"model": args.model, "kernels": executor.kernels_name, "threads": args.num_threads}
        self.facts |= {
            "ranks": args.tensor_parallel_size,
            "dtype": args.dtype,
            "quantization": args.quantization,
            **facts,
        }

    async def ask(self, item: Item, workload: Workload, salt: str) -> Reply:
        loop = asyncio.get_running_loop()
        done = asyncio.Event()
        tokens = list[int]()
        reply = Reply(time.perf_counter(), token_ids=tokens)

        def listen(response: ExecutorResponse) -> None:
            if response.token_ids:
                reply.note_token(time.perf_counter())
            reply.text += response.text
            tokens.extend(response.token_ids)
            if response.is_final:
                _finish(reply, response)
                if not loop.is_closed():
                    loop.call_soon_threadsafe(done.set)

        fields = {
            "max_tokens": item.max_tokens,
            "ignore_eos": item.ignore_eos,
            "seed": item.seed if self._sends_seed else None,
        }
        cap = {} if self._max_draft_len is None else {"max_draft_len": self._max_draft_len}
        try:
            params = SamplingParams(**{"temperature": workload.temperature, **fields, **workload.extra_fields, **cap})
            request = ExecutorRequest(self._encode(item, workload, params), params, streaming=True, cache_salt=salt)
            self._executor.enqueue_request(request, listen)
        except SpecExecError as error:
            return Reply(reply.sent, error=str(error))
        await done.wait()
        return reply

    def _encode(self, item: Item, workload: Workload, params: SamplingParams) -> list[int]:
        prompt: object = item.prompt
        if item.is_chat:
            messages = [{"role": "user", "content": prompt}]
            prompt = prompts.render_chat(messages, self._executor.tokenizer, None, workload.template_kwargs)
        return prompts.encode(prompt, params, self._executor.tokenizer).token_ids


def _finish(reply: Reply, final: ExecutorResponse) -> None:
    stats = final.speculative_decoding
    reply.prompt_tokens = final.num_prompt_tokens
    reply.output_tokens = final.num_output_tokens
    reply.cached_tokens = final.cached_tokens
    reply.finish_reason = final.finish_reason
    reply.error = None if final.error is None else str(final.error)
    reply.drafted = stats.total_draft_tokens
    reply.accepted = stats.total_accepted_draft_tokens
    reply.histogram = stats.acceptance_histogram
    reply.draftless_steps.update(stats.draftless_steps.items())
