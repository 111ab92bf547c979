"""From a request body to `SamplingParams`, within the server's limits."""

from typing import Any

from spec_exec.config.sampling_params import LogitsProcessor, SamplingParams
from spec_exec.config.server import ServerArgs
from spec_exec.errors import ConfigError
from spec_exec.serve.body import text_of
from spec_exec.serve.errors import LimitError
from spec_exec.serve.protocol import GenerationRequest, Sampling
from spec_exec.serve.service import Service


def shared_sampling_fields(body: GenerationRequest, service: Service) -> dict[str, Any]:
    """Returns the fields of `SamplingParams` that all generating routes fill in the same way."""
    fields = {name: getattr(body, name) for name in Sampling.model_fields}
    if body.temperature is None:  # unlike the Python API, HTTP samples by default
        fields["temperature"] = service.executor.sampling_defaults.get("temperature", 1.0)
    if body.top_k == -1:  # vLLM's way to say that there is no limit
        fields["top_k"] = 0
    if body.bad_words:  # vLLM's name for `bad`
        fields["bad"] = _as_list(body.bad) + body.bad_words
    fields["logits_processor"] = [_find_processor(name, service.args) for name in body.logits_processors or ()]
    fields["guided_decoding"] = body.answer_grammar()
    fields["prediction"] = None if body.prediction is None else text_of(body.prediction.content, separator="")
    return fields | body.own_sampling_fields()


def check_limits(params: SamplingParams, num_prompt_tokens: int, args: ServerArgs) -> None:
    """Raises `LimitError` if a request asks for more than one of the server's `--max_*` flags allows."""

    def check(what: str, amount: int, flag: str) -> None:
        limit = getattr(args, flag)
        if amount > limit:
            raise LimitError(f"{what} is above {limit}. Lower it", flag)

    longest_stop = max(map(len, params.stop_strings), default=0)
    num_alternatives = max(params.logprobs or 0, params.prompt_logprobs or 0)
    check("stop: the number of strings", len(params.stop_strings), "max_stop_strings")
    check("stop: a string's length", longest_stop, "max_stop_length")
    check("bad: the number of words", len(_as_list(params.bad)), "max_bad_words")
    check("logprobs: the number of alternatives", num_alternatives, "max_logprobs")
    if params.prompt_logprobs is not None:
        num_logprobs = num_prompt_tokens * (params.prompt_logprobs + 1)
        check("prompt_logprobs: their number over all the prompts' tokens", num_logprobs, "max_prompt_logprobs")


def _find_processor(name: str, args: ServerArgs) -> LogitsProcessor:
    """Returns the logits processor that the server was started with under this name. Requests cannot bring code."""
    if name not in args.logits_processors:
        raise ConfigError(f"logits_processors: the server has no {name!r:.80}; add it with --logits_processor.")
    return args.logits_processors[name]


def _as_list(words: str | list[str] | None) -> list[str]:
    if isinstance(words, str):
        return [words]
    return words or []
