"""The `spec-exec generate` command: streams one answer to standard output, and its figures to standard error."""

import itertools
import secrets
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from spec_exec.cli import shared_flags as flags
from spec_exec.cli.options import ADD_A_DRAFTER, Text, as_chat, json_object
from spec_exec.cli.streaming import TimedRun, follow
from spec_exec.cli.terminal import announce_loading, print_status
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError

_COMPARE_HELP = "Also decode plainly; compare speed and tokens."
_GIVE_A_PROMPT = "Give some text after the model's name, in quotes, or on standard input."


def generate(
    context: typer.Context,
    model: Annotated[str, Argument(help="A checkpoint folder or a hub id.")],
    prompt: Annotated[Text, Argument(help="The prompt. Without one, or for -, standard input is read.")] = None,
    prompt_flag: Annotated[Text, Option("--prompt", "-p", help="Another way to give the prompt.")] = None,
    # Speculation
    draft: flags.Draft = None,
    max_draft_len: flags.MaxDraftLen = None,
    draft_quantization: flags.DraftQuantization = None,
    no_lookup: flags.NoLookup = False,
    compare: Annotated[bool, flags.speculation_flag("compare", _COMPARE_HELP)] = False,
    # Sampling
    max_tokens: Annotated[int, flags.sampling_flag("max-tokens", "The most tokens to generate.")] = 256,
    temperature: flags.Temperature = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    # Model
    raw: flags.Raw = False,
    chat_template_kwargs: flags.TemplateKwargs = None,
    config: flags.Config = None,
    revision: flags.Revision = None,
    lora: flags.Lora = None,
    dtype: flags.Dtype = None,
    quantization: flags.Quantization = None,
    device: flags.Device = None,
    tp_size: flags.TpSize = None,
    num_threads: flags.NumThreads = None,
    max_seq_len: flags.MaxSeqLen = None,
) -> None:
    """Stream one answer. On a terminal, accepted drafts are green."""
    options = flags.model_options(context.params)
    options["stream_interval"] = 1  # the first token and the last are timed as they arrive
    params = SamplingParams(**flags.sampling_options(context.params))
    if seed is None:
        params.seed = secrets.randbits(63)  # drawn here, since a comparison needs the same one twice
    template_kwargs = json_object("--chat-template-kwargs", chat_template_kwargs)
    if compare and options.get("speculative_config") is None:
        raise ConfigError(f"--compare needs a drafter. {ADD_A_DRAFTER}")
    if raw and template_kwargs:
        raise ConfigError("--chat-template-kwargs has no effect with --raw. Remove one of the two.")
    text = _read_prompt(prompt, prompt_flag)

    announce_loading(model)
    from spec_exec.llm import LLM  # slow to import, so only once the flags are checked

    with LLM(**options) as llm:
        model_input = text if raw else as_chat(llm, text, template_kwargs)
        print_status(f"Running {model}: {llm.summary}.")
        speculation = llm.args.speculative_config

        request = llm.generate_async(model_input, params, streaming=True)
        run = follow(request, show=True, verbatim=not sys.stdout.isatty())
        print_status(f"\n{run.describe(has_drafter=speculation is not None)}; kernels: {llm.kernels_name}")

        if compare and isinstance(speculation, DecodingBaseConfig):
            print_status("Decoding plainly...")
            params.max_draft_len = 0
            # The salt keeps this request from finding the first one's prompt in the prefix cache.
            plain_request = llm.generate_async(model_input, params, streaming=True, cache_salt="plain")
            plain_run = follow(plain_request, show=False)
            print_status(plain_run.describe(has_drafter=False))
            _compare(run, plain_run, may_differ=speculation.use_rejection_sampling and not params.is_greedy)
        elif compare:
            print_status("There is nothing to compare, since nothing drafts.")


def _read_prompt(argument: Text, flag_value: Text) -> str:
    """Returns the prompt's text, from the argument, from `--prompt` or from standard input."""
    if argument is not None and flag_value is not None:
        raise ConfigError("There are two prompts: an argument and --prompt. Give one, in quotes if it has spaces.")
    text = flag_value if argument is None else argument
    if text is None and sys.stdin.isatty():
        raise ConfigError(f"There is no prompt. {_GIVE_A_PROMPT} For a conversation, run spec-exec chat.")
    if text is None or text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    if not text:
        raise ConfigError(f"The prompt is empty. {_GIVE_A_PROMPT}")
    return text


def _compare(run: TimedRun, plain_run: TimedRun, may_differ: bool) -> None:
    """Prints the speed-up and whether the tokens are the same. Exits with 1 if they differ where they should not."""
    if run.decode_tokens and plain_run.decode_tokens:
        speed = f"Speed-up {run.tokens_per_second / plain_run.tokens_per_second:.2f}x"
    else:
        speed = "Too short to time"

    if run.output.token_ids == plain_run.output.token_ids:
        print_status(f"\n{speed}; the tokens are identical.")
    elif may_differ:
        print_status(f"\n{speed}; the tokens differ, as rejection sampling keeps only their distribution.")
    else:
        pairs = itertools.zip_longest(run.output.token_ids, plain_run.output.token_ids)
        first_difference = next(index for index, (token, plain_token) in enumerate(pairs) if token != plain_token)
        print_status(
            f"\n{speed}; the tokens DIFFER from token {first_difference} on. Only a native target on the C++ kernels "
            "is exact to the bit. Elsewhere, --dtype float32 makes this rare."
        )
        raise typer.Exit(1)
