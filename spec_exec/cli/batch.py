"""The `spec-exec batch` command: checks its files, runs the lines that have no result yet, and shows the progress."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from spec_exec.batch_job.identity import JobIdentity
from spec_exec.batch_job.result_file import Result, ResultFile, open_results
from spec_exec.batch_job.settings import BatchSettings
from spec_exec.cli import shared_flags as flags
from spec_exec.cli.options import Integer, Real, Text, json_object, override
from spec_exec.cli.terminal import announce_loading, print_status
from spec_exec.config.llm_args import LlmArgs
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError
from spec_exec.request_file import Line, RequestLine, read_request_file

_MODEL_HELP = "A checkpoint folder or a hub id. By default, the one that the lines name."
_TEMPERATURE_HELP = "By default, plain prompts are greedy and OpenAI's lines have 1."
_SEED_HELP = "Each line without a seed gets one that is derived from this."
_LOG_INTERVAL_SECONDS = 10  # between updates of the progress, where standard error is a file
_TERMINAL_INTERVAL_SECONDS = 0.1


def batch(
    context: typer.Context,
    input_path: Annotated[Path, Argument(metavar="IN", help="OpenAI's batch lines, or plain prompts.")],
    output_path: Annotated[Path, Argument(metavar="OUT", help="The JSON lines of results, to create or to resume.")],
    model: Annotated[Text, Option("--model", "-m", help=_MODEL_HELP)] = None,
    system: Annotated[Text, Option("--system", help="The system message of plain prompts.")] = None,
    # Speculation
    draft: flags.Draft = None,
    max_draft_len: flags.MaxDraftLen = None,
    draft_quantization: flags.DraftQuantization = None,
    no_lookup: flags.NoLookup = False,
    # Sampling
    max_tokens: flags.MaxTokens = None,
    temperature: Annotated[Real, flags.sampling_flag("temperature", _TEMPERATURE_HELP)] = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = None,
    min_p: flags.MinP = None,
    seed: Annotated[int, flags.sampling_flag("seed", _SEED_HELP)] = 0,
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
    max_batch_size: Annotated[Integer, flags.model_flag("max-batch-size", "Requests that run at once.")] = None,
) -> None:
    """Answer a file of requests. After Ctrl-C or a kill, the same command resumes. A line's fields outrank flags."""
    options = override(flags.model_options(context.params), {"max_batch_size": max_batch_size})
    settings = _settings(context.params)
    requests = read_request_file(input_path)
    options["model"] = options.get("model") or _named_model(requests.lines)
    identity = JobIdentity.of(requests.digest, LlmArgs.coerce(options), asdict(settings))
    num_lines = len(requests.lines)

    with open_results(output_path, identity) as results:
        remaining = [line for line in requests.lines if line.number not in results.done_lines]
        if results.done_lines:
            print_status(f"{output_path} has the results of {len(results.done_lines)} of {num_lines} lines already.")
        try:
            if remaining:
                _run(options, remaining, settings, results)
        except KeyboardInterrupt:
            print_status(f"Stopped at {len(results.done_lines)} of {num_lines} lines. Run the same command to resume.")
            raise

    num_succeeded = num_lines - results.num_failed
    print_status(f"{output_path} is complete: {num_succeeded} succeeded, {results.num_failed} failed.")
    if results.first_error is not None:
        print_status(f"The first error: {results.first_error}")
    if num_succeeded == 0:
        raise typer.Exit(1)


def _settings(given: dict[str, Any]) -> BatchSettings:
    """Returns the defaults of the requests, from the command's `context.params`."""
    sampling = flags.sampling_options(given)
    SamplingParams(**sampling)  # so that a wrong flag is one error, and not one for each line
    template_kwargs = json_object("--chat-template-kwargs", given["chat_template_kwargs"])
    if given["raw"] and (given["system"] or template_kwargs):
        raise ConfigError("--system and --chat-template-kwargs need the chat template. Remove them, or --raw.")
    max_tokens = sampling.pop("max_tokens")
    seed = sampling.pop("seed")
    return BatchSettings(
        max_tokens=max_tokens,
        seed=seed,
        sampling={name: value for name, value in sampling.items() if value is not None},
        template_kwargs=template_kwargs,
        system=given["system"],
        raw=given["raw"],
    )


def _named_model(lines: list[Line]) -> str:
    """Returns the one model that the bodies of the lines name, or raises `ConfigError`."""
    names = {str(line.body["model"]) for line in lines if isinstance(line, RequestLine) and line.body.get("model")}
    if len(names) != 1:
        cause = f"The lines name {len(names)} models, and a batch runs one" if names else "No line names a model"
        raise ConfigError(f"{cause}. Add --model with a checkpoint folder or a hub id.")
    [name] = names
    print_status("The model is the one that the lines name. To run another, add --model.")
    return name


def _run(options: dict[str, Any], lines: list[Line], settings: BatchSettings, results: ResultFile) -> None:
    """Loads the model, and appends the result of each line."""
    announce_loading(options["model"])
    # These are slow to import, so only once the flags and the files are checked.
    from tqdm import tqdm

    from spec_exec.batch_job.runner import run_lines
    from spec_exec.executor import PyExecutor

    with PyExecutor(options) as executor:
        print_status(f"Running {executor.args.model}: {executor.summary}.")
        num_done = len(results.done_lines)
        interval = _TERMINAL_INTERVAL_SECONDS if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
        # Lines end in bursts, so the estimate of the time left uses the mean speed (`smoothing`).
        progress = tqdm(
            total=num_done + len(lines), initial=num_done, unit="line", mininterval=interval, miniters=1, smoothing=0
        )

        def on_result(line: Line, result: Result) -> None:
            results.append(line, result)
            progress.set_postfix_str(f"{results.num_failed} failed", refresh=False)
            progress.update()

        with progress:
            run_lines(executor, lines, settings, on_result)
