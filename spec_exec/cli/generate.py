"""The `spec-exec generate` command: streams one answer to standard output, and its figures to standard error."""

import itertools
import os
import secrets
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from spec_exec.cli.options import (
    ADD_A_DRAFTER,
    DRAFT_HELP,
    DRAFT_QUANTIZATION_HELP,
    LORA_HELP,
    NO_LOOKUP_HELP,
    QUANTIZATION_HELP,
    DrafterFlags,
    File,
    Integer,
    Panel,
    Real,
    Text,
    Texts,
    as_chat,
    json_object,
    llm_options,
)
from spec_exec.cli.streaming import TimedRun, follow
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError

_speculation = Panel("Speculation").flag
_sampling = Panel("Sampling").flag
_model = Panel("Model").flag


def generate(
    model: Annotated[str, Argument(help="A checkpoint folder or a hub id.")],
    prompt: Annotated[str, Option("--prompt", "-p", help="The prompt; - reads it from standard input.")],
    # Speculation
    draft: Annotated[Text, _speculation("draft", DRAFT_HELP)] = None,
    max_draft_len: Annotated[Integer, _speculation("max-draft-len", "The most drafts per step.")] = None,
    draft_quantization: Annotated[Text, _speculation("draft-quantization", DRAFT_QUANTIZATION_HELP)] = None,
    no_lookup: Annotated[bool, _speculation("no-lookup", NO_LOOKUP_HELP)] = False,
    compare: Annotated[bool, _speculation("compare", "Also decode plainly; compare speed and tokens.")] = False,
    # Sampling
    max_tokens: Annotated[int, _sampling("max-tokens", "The most tokens to generate.")] = 256,
    temperature: Annotated[Real, _sampling("temperature", "Greedy if no sampler is set.")] = None,
    top_k: Annotated[Integer, _sampling("top-k", "Keep the k likeliest tokens.")] = None,
    top_p: Annotated[Real, _sampling("top-p", "Keep the likeliest tokens up to this mass.")] = None,
    min_p: Annotated[Real, _sampling("min-p", "Drop tokens below this share of the best.")] = None,
    seed: Annotated[Integer, _sampling("seed", "Makes sampling repeatable.")] = None,
    stop: Annotated[Texts, _sampling("stop", "Stop before this text; repeatable.")] = None,
    # Model
    raw: Annotated[bool, _model("raw", "Do not apply the chat template.")] = False,
    chat_template_kwargs: Annotated[Text, _model("chat-template-kwargs", "The template's variables, as JSON.")] = None,
    config: Annotated[File, _model("config", "A YAML file of LLM options.", "--extra_llm_api_options")] = None,
    revision: Annotated[Text, _model("revision", "A branch, tag or commit.", "--hf_revision")] = None,
    lora: Annotated[Text, _model("lora", LORA_HELP)] = None,
    dtype: Annotated[Text, _model("dtype", "auto, bfloat16, float16 or float32.")] = None,
    quantization: Annotated[Text, _model("quantization", QUANTIZATION_HELP)] = None,
    device: Annotated[Text, _model("device", "auto, cpu or cuda.")] = None,
    tp_size: Annotated[Integer, _model("tp-size", "Tensor-parallel ranks.", "--tensor_parallel_size")] = None,
    num_threads: Annotated[Integer, _model("num-threads", "By default, one per core.")] = None,
) -> None:
    """Stream one answer. On a terminal, accepted drafts are green."""
    drafter = DrafterFlags(
        draft=draft, max_draft_len=max_draft_len, draft_quantization=draft_quantization, no_lookup=no_lookup
    )
    options = llm_options(
        config,
        drafter,
        model=model,
        revision=revision,
        lora=lora,
        dtype=dtype,
        quantization=quantization,
        device=device,
        tensor_parallel_size=tp_size,
        num_threads=num_threads,
    )
    options["stream_interval"] = 1  # the first token and the last are timed as they arrive
    if seed is None:
        seed = secrets.randbits(63)  # drawn here, since a comparison needs the same one twice
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        stop=stop,
    )
    template_kwargs = json_object("--chat-template-kwargs", chat_template_kwargs)
    text = _read_prompt(prompt)
    if compare and options.get("speculative_config") is None:
        raise ConfigError(f"--compare needs a drafter. {ADD_A_DRAFTER}")
    if raw and template_kwargs:
        raise ConfigError("--chat-template-kwargs has no effect with --raw. Remove one of the two.")

    from spec_exec.llm import LLM  # slow to import, so only once the flags are checked

    with LLM(**options) as llm:
        model_input = text if raw else as_chat(llm, text, template_kwargs)
        _print_status(f"Running {model}: {llm.summary}.")
        speculation = llm.args.speculative_config
        use_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")

        request = llm.generate_async(model_input, params, streaming=True)
        run = follow(request, show=True, colour=use_colour)
        _print_status(f"\n{_describe(run, has_drafter=speculation is not None)}; kernels: {llm.kernels_name}")

        if compare and isinstance(speculation, DecodingBaseConfig):
            _print_status("Decoding plainly...")
            params.max_draft_len = 0
            # The salt keeps this request from finding the first one's prompt in the prefix cache.
            plain_request = llm.generate_async(model_input, params, streaming=True, cache_salt="plain")
            plain_run = follow(plain_request, show=False)
            _print_status(_describe(plain_run, has_drafter=False))
            _compare(run, plain_run, may_differ=speculation.use_rejection_sampling and not params.is_greedy)
        elif compare:
            _print_status("There is nothing to compare, since nothing drafts.")


def _read_prompt(flag_value: str) -> str:
    """Returns the prompt's text, which for `-` is read from standard input."""
    text = flag_value
    if flag_value == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not text:
        raise ConfigError("The prompt is empty. Give some text after --prompt.")
    return text


def _describe(run: TimedRun, has_drafter: bool) -> str:
    """Returns one line with a run's length, its speed and its accept length."""
    line = f"{run.output.length} tokens, the first after {run.seconds_to_first_token:.2f} s"
    if run.decode_tokens:
        line += f", then {run.tokens_per_second:.1f} tokens/s"

    stats = run.output.speculative_decoding
    if stats.num_spec_steps:
        accepted = f"{stats.total_accepted_draft_tokens} of {stats.total_draft_tokens} drafts"
        line += f"; accept length {stats.acceptance_length:.2f} ({accepted})"
    elif has_drafter:
        line += "; nothing was drafted"
    return line


def _compare(run: TimedRun, plain_run: TimedRun, may_differ: bool) -> None:
    """Prints the speed-up and whether the tokens are the same. Exits with 1 if they differ where they should not."""
    if run.decode_tokens and plain_run.decode_tokens:
        speed = f"Speed-up {run.tokens_per_second / plain_run.tokens_per_second:.2f}x"
    else:
        speed = "Too short to time"

    if run.output.token_ids == plain_run.output.token_ids:
        _print_status(f"\n{speed}; the tokens are identical.")
    elif may_differ:
        _print_status(f"\n{speed}; the tokens differ, as rejection sampling keeps only their distribution.")
    else:
        pairs = itertools.zip_longest(run.output.token_ids, plain_run.output.token_ids)
        first_difference = next(index for index, (token, plain_token) in enumerate(pairs) if token != plain_token)
        _print_status(
            f"\n{speed}; the tokens DIFFER from token {first_difference} on. Only a native target on the C++ kernels "
            "is exact to the bit. Elsewhere, --dtype float32 makes this rare."
        )
        raise typer.Exit(1)


def _print_status(line: str) -> None:
    """Prints to standard error, which leaves standard output to the answer alone."""
    print(line, file=sys.stderr, flush=True)
