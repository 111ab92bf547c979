"""`spec-exec bench`: the tables go to standard output."""

import importlib.util
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument

from spec_exec.bench import workload
from spec_exec.cli.options import flag, json_object, llm_options
from spec_exec.errors import ConfigError

if TYPE_CHECKING:
    from spec_exec.bench.contender import Contender

Text = str | None
Number = int | None

_DEFAULT_PROMPTS = 8
_SAFE_VOCAB_SIZE = 10_000  # for a server, whose vocabulary is unknown
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def bench(
    model: Annotated[Text, Argument(help="A folder or hub id, to run in this process.")] = None,
    draft: Annotated[Text, flag("draft", "A drafter of any kind; MODEL itself for MTP.", "In this process")] = None,
    max_draft_len: Annotated[Number, flag("max-draft-len", "The most drafts per step.", "In this process")] = None,
    config: Annotated[Path | None, flag("config", "A YAML file.", "In this process", "--extra_llm_api_options")] = None,
    dtype: Annotated[Text, flag("dtype", "auto, bfloat16, float16 or float32.", "In this process")] = None,
    quantization: Annotated[Text, flag("quantization", "int8.", "In this process")] = None,
    device: Annotated[Text, flag("device", "auto, cpu or cuda.", "In this process")] = None,
    tp_size: Annotated[Number, flag("tp-size", "Ranks.", "In this process", "--tensor_parallel_size", "--tp")] = None,
    num_threads: Annotated[Number, flag("num-threads", "By default, one per core.", "In this process")] = None,
    fixed: Annotated[
        Text, flag("fixed", "Also these draft lengths without the planner: 2,5.", "In this process")
    ] = None,
    control: Annotated[
        bool, flag("control", "Run plain decoding twice, to show the noise.", "In this process")
    ] = False,
    url: Annotated[list[str] | None, flag("url", "A server, as URL or NAME=URL; repeatable.", "Servers")] = None,
    served_model_name: Annotated[Text, flag("served-model-name", "By default, the first it lists.", "Servers")] = None,
    api_key: Annotated[Text, flag("api-key", "Sent as a bearer token.", "Servers")] = None,
    server_body: Annotated[Text, flag("server-body", "JSON with more fields for servers only.", "Servers")] = None,
    plain_body: Annotated[
        Text, flag("plain-body", "JSON that turns drafting off, for a plain run too.", "Servers")
    ] = None,
    dataset: Annotated[Path | None, flag("dataset", "Spec-Bench or trtllm-bench JSONL, or lines.", "Load")] = None,
    num_prompts: Annotated[
        Number, flag("num-prompts", "By default all of a file, else 8.", "Load", "--num_requests")
    ] = None,
    output_len: Annotated[Number, flag("output-len", "The most tokens of a reply; 96.", "Load", "--max_tokens")] = None,
    input_len: Annotated[Number, flag("input-len", "Use random prompts of this many tokens.", "Load")] = None,
    prefix_hit: Annotated[float, flag("prefix-hit", "The share of each that is cached, 0 to 1.", "Load")] = 0.0,
    concurrency: Annotated[str, flag("concurrency", "Clients, or a list to sweep: 1,4,16.", "Load")] = "1",
    rounds: Annotated[int, flag("rounds", "Passes over the prompts.", "Load")] = 1,
    temperature: Annotated[float, flag("temperature", "Each prompt has a seed of its own.", "Load")] = 0.0,
    extra_body: Annotated[Text, flag("extra-body", "JSON with more fields for every request.", "Load")] = None,
    raw: Annotated[bool, flag("raw", "Do not apply the chat template.", "Load")] = False,
    chat_template_kwargs: Annotated[Text, flag("chat-template-kwargs", "As JSON.", "Load")] = None,
    json: Annotated[Path | None, flag("json", "Write the report to this file.", "Output", "--report_json")] = None,
    plot: Annotated[Path | None, flag("plot", "Draw it, as .png, .svg or .pdf.", "Output")] = None,
) -> None:
    """Measure plain against speculative decoding, or any OpenAI-compatible servers, side by side."""
    levels = _numbers("--concurrency", concurrency)
    lengths = _numbers("--fixed", fixed) if fixed else []
    if model is None and not url:
        raise ConfigError("There is nothing to measure. Name a MODEL, a --url, or both.")
    of_model: dict[str, Any] = {
        "dtype": dtype,
        "quantization": quantization,
        "device": device,
        "tensor_parallel_size": tp_size,
        "num_threads": num_threads,
    }
    _needs(
        "a MODEL",
        model,
        **of_model,
        draft=draft,
        max_draft_len=max_draft_len,
        config=config,
        fixed=fixed,
        control=control,
    )
    _needs(
        "--url",
        url,
        served_model_name=served_model_name,
        api_key=api_key,
        server_body=server_body,
        plain_body=plain_body,
    )
    _needs("--input-len", input_len, prefix_hit=prefix_hit)
    _needs("text prompts, not --input-len", input_len is None, dataset=dataset, raw=raw)
    _needs("the chat template", not (raw or input_len), chat_template_kwargs=chat_template_kwargs)
    for name, count in {
        "num-prompts": num_prompts,
        "output-len": output_len,
        "input-len": input_len,
        "rounds": rounds,
    }.items():
        if count is not None and count < 1:
            raise ConfigError(f"--{name} should be at least 1, but is {count}.")
    if not 0 <= prefix_hit <= 1:
        raise ConfigError(f"--prefix-hit is a share, from 0 to 1, but is {prefix_hit:g}. For 90%, write 0.9.")
    _check_outputs(json, plot)
    options = llm_options(config, draft, max_draft_len, model=model, **of_model)
    _needs("a drafter", options.get("speculative_config"), fixed=fixed)
    settings: dict[str, Any] = {
        "temperature": temperature,
        "extra_fields": json_object("--extra-body", extra_body),
        "template_kwargs": json_object("--chat-template-kwargs", chat_template_kwargs),
    }

    count = num_prompts or (None if dataset else max(_DEFAULT_PROMPTS, *levels))
    load = None if input_len else workload.from_file(dataset, count, output_len, raw=raw)
    if max(levels) > (available := count or len(load.items if load else ())):
        raise ConfigError(
            f"{max(levels)} clients need as many prompts, not {available}. Give more, or lower --concurrency."
        )
    servers = [
        each for given in url or () for each in _servers(given, served_model_name, api_key, server_body, plain_body)
    ]

    from spec_exec.bench.session import Session  # slow, so only once the command line has passed

    with Session() as session:
        if model is not None:
            session.load(options, control=control, fixed_lengths=lengths, reuse=prefix_hit > 0)
        session.contenders += servers
        if load is None:
            vocab_size = min(session.vocab_size or _SAFE_VOCAB_SIZE, _SAFE_VOCAB_SIZE)
            load = workload.synthetic(
                available, input_len or 0, output_len or workload.DEFAULT_MAX_TOKENS, prefix_hit, vocab_size
            )
        report = session.run(replace(load, **settings), levels, rounds)
    report.show()
    if json is not None:
        json.write_text(report.to_json())
    if plot is not None:
        from spec_exec.bench.plot import save_plot

        save_plot(report.results, Path(model).name if model else "", plot)
    if any(result.failed for result in report.results):
        raise typer.Exit(1)


def _servers(given: str, model: Text, api_key: Text, server_body: Text, plain_body: Text) -> list["Contender"]:
    """A server that is run in two ways gets salts, or the second would find the first's prompts in its cache."""
    from spec_exec.bench.remote import Remote

    if not (match := re.fullmatch(r"(?:([^=]+)=)?(https?://([^/]+).*)", given)):
        raise ConfigError(f"--url should be like http://localhost:8000, or NAME=that, but is {given}")
    name = match[1] or match[3].rpartition("@")[2]
    body = json_object("--server-body", server_body)
    bodies = {f"{name} plain": body | json_object("--plain-body", plain_body)} if plain_body else {}
    return [
        Remote(label, match[2], model=model, api_key=api_key, extra_body=own or None, sends_salt=bool(plain_body))
        for label, own in (bodies | {name: body}).items()
    ]


def _numbers(name: str, text: str) -> list[int]:
    if not re.fullmatch(r" *[1-9]\d{0,5}( *, *[1-9]\d{0,5})* *", text):
        raise ConfigError(f"{name} takes positive numbers, such as 1,4,16, not {text}")
    return list(dict.fromkeys(map(int, text.split(","))))


def _needs(what: str, is_there: object, **flags: object) -> None:
    if not is_there and (given := [name for name, value in flags.items() if value]):
        raise ConfigError(f"--{given[0].replace('_', '-')} has an effect only with {what}. Remove it.")


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    """Now, and not after a run of many minutes."""
    for path in filter(None, (json, plot)):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
            raise ConfigError(f"Cannot write {path}. Name a file in a folder that exists.")
    if plot is not None and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise ConfigError(f"--plot should end in {', '.join(_PLOT_SUFFIXES)}, but is {plot}")
    if plot is not None and importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib. Run: pip install matplotlib")
