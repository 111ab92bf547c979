"""Measures what each feature of the GPU path costs or gains, in turns with plain decoding in 16 bits.

Each function returns one entry of the `features` in gpu_check.py's report, whose keys are a stored format.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

from gpu_rig import Contender, Rig

from spec_exec import LLM, SamplingParams

_SHORT_PROMPT = 32
_LOAD_ROUNDS = 4  # a mixed load has so many requests for each slot


def options(rig: Rig, plain: LLM) -> dict[str, Any]:
    """Returns the cost of a step in which every request has a penalty, or logprobs, in plain steps."""
    penalised = Contender(plain, options={"repetition_penalty": 1.1, "frequency_penalty": 0.2})
    scored = Contender(plain, options={"logprobs": 5})
    return {"penalty_cost": _step_costs(rig, plain, penalised), "logprobs_cost": _step_costs(rig, plain, scored)}


def prefill(rig: Rig, plain: LLM) -> dict[str, Any]:
    """Returns the milliseconds to the first token on an idle executor, by the prompt's length."""
    lengths = sorted({min(_SHORT_PROMPT, rig.load.context), rig.load.context, rig.load.long_prompt})
    return {"first_token_ms": {length: _first_token_ms(rig, [plain], length)[0] for length in lengths}}


def mixed_load(rig: Rig, plain: LLM) -> dict[str, Any]:
    """Returns the throughput while requests keep finishing and joining, with graphs for such steps and without."""
    with rig.open(cuda_graph_config={"max_num_tokens": 0}) as decoding_only:
        count = _LOAD_ROUNDS * max(rig.load.batches)
        prompts = rig.prompts(count, rig.load.context // 4)
        lengths = [1 + (37 * index) % (2 * rig.load.num_steps) for index in range(count)]
        plain.get_stats()
        with_graphs, without = _seconds_in_turns(
            rig, [_answering(llm, prompts, lengths) for llm in (plain, decoding_only)]
        )
    return {
        "tokens_per_second": sum(lengths) / with_graphs,
        "tokens_per_second_without_mixed_graphs": sum(lengths) / without,
        "captured_share": statistics.mean(step["deviceStats"]["captured"] for step in plain.get_stats()),
    }


def planner(rig: Rig, plain: LLM) -> dict[str, Any]:
    """Returns the speed of one request with a drafter at its defaults, over the plain speed.

    Random drafts are never accepted, so this shows how far the planner backs off.
    """
    lengths = [2 * rig.load.num_steps]
    with rig.open(speculative_config={"speculative_model": rig.drafter}) as planned:
        runs = [_answering(llm, rig.prompts(1), lengths) for llm in (plain, planned)]
        plain_seconds, planned_seconds = _seconds_in_turns(rig, runs)
    return {"speed_with_useless_drafter": plain_seconds / planned_seconds}


def quantised(rig: Rig, plain: LLM) -> dict[str, Any]:
    """Returns the costs of weights that are rounded as they load."""
    results = {}
    for weight_format in ("int4", "int8"):
        with rig.open(quantization=weight_format) as llm:
            results[weight_format] = _costs(rig, plain, llm)
    return results


def fp8_cache(rig: Rig, plain: LLM) -> dict[str, Any]:
    """Returns the costs of a KV cache in FP8."""
    with rig.open(kv_dtype="fp8") as llm:
        return _costs(rig, plain, llm)


def invariance(rig: Rig, plain: LLM) -> dict[str, Any]:
    """Returns the costs of `batch_invariant`, and how many logprobs depend on the batch with it and without."""
    is_offered = rig.device == "cuda"  # a rehearsal runs on the reference kernels, which refuse it
    with rig.open(batch_invariant=is_offered) as llm:
        differing = {"default": _differing_logprobs(rig, plain), "invariant": _differing_logprobs(rig, llm)}
        return _costs(rig, plain, llm) | {"differing_logprobs": differing}


FEATURES = (options, prefill, mixed_load, planner, quantised, fp8_cache, invariance)


def _costs(rig: Rig, plain: LLM, other: LLM) -> dict[str, Any]:
    """Returns the other's times over the plain ones: of a step by batch size, and of a long prompt."""
    plain_ms, other_ms = _first_token_ms(rig, [plain, other], rig.load.long_prompt)
    return {"step_cost": _step_costs(rig, plain, Contender(other)), "prefill_cost": other_ms / plain_ms}


def _step_costs(rig: Rig, plain: LLM, other: Contender) -> dict[int, float]:
    """Returns the other's step time over the plain one, at the smallest batch size and at the largest."""
    costs = {}
    for batch_size in (min(rig.load.batches), max(rig.load.batches)):
        plain_times, other_times = rig.race([Contender(plain), other], batch_size)
        costs[batch_size] = other_times["step_ms"] / plain_times["step_ms"]
    return costs


def _first_token_ms(rig: Rig, llms: list[LLM], length: int) -> list[float]:
    runs = [_answering(llm, rig.prompts(1, length), lengths=[1]) for llm in llms]
    return [1000 * seconds for seconds in _seconds_in_turns(rig, runs)]


def _answering(llm: LLM, prompts: list[list[int]], lengths: list[int]) -> Callable[[], object]:
    """Returns a function that answers the prompts, with so many tokens each."""
    params = [SamplingParams(max_tokens=length, ignore_eos=True) for length in lengths]
    return lambda: llm.generate(prompts, params, use_tqdm=False)


def _seconds_in_turns(rig: Rig, runs: list[Callable[[], object]]) -> list[float]:
    """Returns the median time of each function. They take turns, after one turn each that is not counted."""
    seconds: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + rig.load.turns):
        for run, own_seconds in zip(runs, seconds, strict=True):
            started = time.perf_counter()
            run()
            own_seconds.append(time.perf_counter() - started)
    return [statistics.median(own_seconds[1:]) for own_seconds in seconds]


def _differing_logprobs(rig: Rig, llm: LLM) -> dict[str, int]:
    """Counts the tokens of one answer whose logprobs change in a full batch, and when verified as drafts."""
    prompts = rig.prompts(max(rig.load.batches))
    params = SamplingParams(max_tokens=rig.load.num_steps, ignore_eos=True, logprobs=1)
    alone = llm.generate(prompts[0], params, use_tqdm=False).outputs[0]
    in_batch = llm.generate(prompts, params, use_tqdm=False)[0].outputs[0]
    drafted = params.model_copy(update={"prediction": alone.token_ids})
    verified = llm.generate(prompts[0], drafted, use_tqdm=False).outputs[0]

    def count(others: Any) -> int:
        return sum(own != other for own, other in zip(alone.logprobs or (), others, strict=True))

    return {
        "tokens": len(alone.token_ids),
        "in_a_batch": count(in_batch.logprobs),
        "as_drafts": count(verified.logprobs),
    }
