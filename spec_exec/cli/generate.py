"""`spec-exec generate`: the answer goes to standard output, and the figures to standard error."""

import itertools
import os
import secrets
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from spec_exec.cli.options import as_chat, flag, json_object, llm_options
from spec_exec.cli.streaming import TimedRun, follow
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError


def generate(
    model: Annotated[str, Argument(help="A checkpoint folder or a hub id.")],
    prompt: Annotated[str, Option("--prompt", "-p", help="The prompt; - reads it from standard input.")],
    draft: Annotated[str | None, flag("draft", "A drafter of any kind; MODEL itself for MTP.", "Speculation")] = None,
    max_draft_len: Annotated[int | None, flag("max-draft-len", "Drafts per step.", "Speculation")] = None,
    compare: Annotated[bool, flag("compare", "Also decode plainly; compare speed and tokens.", "Speculation")] = False,
    max_tokens: Annotated[int, flag("max-tokens", "The most tokens to generate.", "Sampling")] = 256,
    temperature: Annotated[float | None, flag("temperature", "Greedy if no sampler is set.", "Sampling")] = None,
    top_k: Annotated[int | None, flag("top-k", "Keep the k likeliest tokens.", "Sampling")] = None,
    top_p: Annotated[float | None, flag("top-p", "Keep the likeliest tokens up to this mass.", "Sampling")] = None,
    min_p: Annotated[float | None, flag("min-p", "Drop tokens below this share of the best.", "Sampling")] = None,
    seed: Annotated[int | None, flag("seed", "Makes sampling repeatable.", "Sampling")] = None,
    stop: Annotated[list[str] | None, flag("stop", "Stop before this text; repeatable.", "Sampling")] = None,
    raw: Annotated[bool, flag("raw", "Do not apply the chat template.", "Model")] = False,
    chat_template_kwargs: Annotated[str | None, flag("chat-template-kwargs", "As JSON.", "Model")] = None,
    config: Annotated[Path | None, flag("config", "A YAML file.", "Model", "--extra_llm_api_options")] = None,
    revision: Annotated[str | None, flag("revision", "A branch, tag or commit.", "Model", "--hf_revision")] = None,
    dtype: Annotated[str | None, flag("dtype", "auto, bfloat16, float16 or float32.", "Model")] = None,
    quantization: Annotated[str | None, flag("quantization", "int8: faster, and a little lossy.", "Model")] = None,
    device: Annotated[str | None, flag("device", "auto, cpu or cuda.", "Model")] = None,
    tp_size: Annotated[int | None, flag("tp-size", "Ranks.", "Model", "--tensor_parallel_size")] = None,
    num_threads: Annotated[int | None, flag("num-threads", "By default, one per core.", "Model")] = None,
) -> None:
    """Stream one answer. On a terminal, accepted drafts are green."""
    options = llm_options(
        config,
        draft,
        max_draft_len,
        model=model,
        revision=revision,
        dtype=dtype,
        quantization=quantization,
        device=device,
        tensor_parallel_size=tp_size,
        num_threads=num_threads,
    )
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=secrets.randbits(63) if seed is None else seed,  # a comparison needs the same one twice
        stop=stop,
    )
    template_kwargs = json_object("--chat-template-kwargs", chat_template_kwargs)
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if prompt == "-" else prompt
    if not text:
        raise ConfigError("The prompt is empty. Give some text after --prompt.")
    if compare and options.get("speculative_config") is None:
        raise ConfigError("--compare needs a drafter. Add --draft MODEL, or a --config with speculative_config.")
    if raw and template_kwargs:
        raise ConfigError("--chat-template-kwargs has no effect with --raw. Remove one of the two.")

    from spec_exec.llm import LLM  # slow, so only once the command line has passed

    options["stream_interval"] = 1  # the first token and the last are timed as they arrive
    with LLM(**options) as llm:
        request = text if raw else as_chat(llm, text, template_kwargs)
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        run = follow(llm.generate_async(request, params, streaming=True), show=True, colour=colour)
        speculation = llm.args.speculative_config
        _say(f"\n{_describe(run, speculated=speculation is not None)}; kernels: {llm.kernels_name}")
        if compare and isinstance(speculation, DecodingBaseConfig):
            _say("Decoding plainly...")
            params.max_draft_len = 0
            plain = follow(llm.generate_async(request, params, streaming=True, cache_salt="plain"), show=False)
            _compare(run, plain, may_differ=speculation.use_rejection_sampling and not params.is_greedy)


def _describe(run: TimedRun, speculated: bool) -> str:
    line = f"{run.output.length} tokens, the first after {run.seconds_to_first_token:.2f} s"
    if run.decode_tokens:
        line += f", then {run.tokens_per_second:.1f} tokens/s"
    stats = run.output.speculative_decoding
    if stats.num_spec_steps:
        accepted = f"{stats.total_accepted_draft_tokens} of {stats.total_draft_tokens} drafts"
        return f"{line}; accept length {stats.acceptance_length:.2f} ({accepted})"
    return f"{line}; nothing was drafted" if speculated else line


def _compare(run: TimedRun, plain: TimedRun, may_differ: bool) -> None:
    _say(_describe(plain, speculated=False))
    measured = run.decode_tokens and plain.decode_tokens
    speed = f"Speed-up {run.tokens_per_second / plain.tokens_per_second:.2f}x" if measured else "Too short to time"
    if run.output.token_ids == plain.output.token_ids:
        _say(f"\n{speed}; the tokens are identical.")
    elif may_differ:
        _say(f"\n{speed}; the tokens differ, as rejection sampling keeps only their distribution.")
    else:
        pairs = itertools.zip_longest(run.output.token_ids, plain.output.token_ids)
        first = next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
        _say(
            f"\n{speed}; the tokens DIFFER from token {first} on. Only a native target on the C++ kernels is "
            "exact to the bit. Elsewhere, --dtype float32 makes this rare."
        )
        raise typer.Exit(1)


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
