"""The `spec-exec bench` command: checks its flags, runs a `Session`, and prints the tables to standard output."""

import importlib.util
import math
import os
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument

from spec_exec.bench.names import check_names, local_names
from spec_exec.bench.workload import DEFAULT_MAX_TOKENS, from_file, synthetic
from spec_exec.cli.options import (
    DRAFT_HELP,
    DRAFT_QUANTIZATION_HELP,
    LORA_HELP,
    NO_LOOKUP_HELP,
    QUANTIZATION_HELP,
    DrafterFlags,
    File,
    Integer,
    Panel,
    Text,
    Texts,
    json_object,
    llm_options,
)
from spec_exec.cli.terminal import announce_loading
from spec_exec.cli.variants import parse_variant
from spec_exec.errors import ConfigError

if TYPE_CHECKING:
    from spec_exec.bench.contender import Contender
    from spec_exec.bench.report import Report

_DEFAULT_NUM_PROMPTS = 8
_SAFE_VOCAB_SIZE = 10_000  # random token ids stay below this, since a server's vocabulary is unknown
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_SERVER_PATTERN = re.compile(r"(?:(?P<name>[^=]+)=)?(?P<url>https?://(?P<authority>[^/]+).*)")
_VARIANT_HELP = "One more contender, with other options: 'NAME={quantization: int4}'; repeatable."

_local = Panel("In this process").flag
_servers = Panel("Servers").flag
_load = Panel("Load").flag
_output = Panel("Output").flag


def bench(
    model: Annotated[Text, Argument(help="A folder or hub id, to run in this process.")] = None,
    # In this process
    draft: Annotated[Text, _local("draft", DRAFT_HELP)] = None,
    max_draft_len: Annotated[Integer, _local("max-draft-len", "The most drafts per step.")] = None,
    draft_quantization: Annotated[Text, _local("draft-quantization", DRAFT_QUANTIZATION_HELP)] = None,
    no_lookup: Annotated[bool, _local("no-lookup", NO_LOOKUP_HELP)] = False,
    config: Annotated[File, _local("config", "A YAML file of LLM options.", "--extra_llm_api_options")] = None,
    revision: Annotated[Text, _local("revision", "A branch, tag or commit.", "--hf_revision")] = None,
    lora: Annotated[Text, _local("lora", LORA_HELP)] = None,
    dtype: Annotated[Text, _local("dtype", "auto, bfloat16, float16 or float32.")] = None,
    quantization: Annotated[Text, _local("quantization", QUANTIZATION_HELP)] = None,
    device: Annotated[Text, _local("device", "auto, cpu or cuda.")] = None,
    tp_size: Annotated[Integer, _local("tp-size", "Tensor-parallel ranks.", "--tensor_parallel_size", "--tp")] = None,
    num_threads: Annotated[Integer, _local("num-threads", "By default, one per core.")] = None,
    fixed: Annotated[Text, _local("fixed", "Also run these draft lengths without the planner: 2,5.")] = None,
    control: Annotated[bool, _local("control", "Run plain decoding twice, to show the noise.")] = False,
    variant: Annotated[Texts, _local("variant", _VARIANT_HELP)] = None,
    # Servers
    url: Annotated[Texts, _servers("url", "A server, as URL or NAME=URL; repeatable.")] = None,
    served_model_name: Annotated[Text, _servers("served-model-name", "By default, the first it lists.")] = None,
    api_key: Annotated[Text, _servers("api-key", "Sent as a bearer token.")] = None,
    server_body: Annotated[Text, _servers("server-body", "JSON with more fields for servers only.")] = None,
    plain_body: Annotated[Text, _servers("plain-body", "JSON that turns drafting off, for a plain run too.")] = None,
    # Load
    dataset: Annotated[File, _load("dataset", "Spec-Bench or trtllm-bench JSONL, or a prompt per line.")] = None,
    num_prompts: Annotated[Integer, _load("num-prompts", "By default all of a file, else 8.", "--num_requests")] = None,
    output_len: Annotated[Integer, _load("output-len", "Most tokens per reply; by default 96.", "--max_tokens")] = None,
    input_len: Annotated[Integer, _load("input-len", "Use random prompts of this many tokens.")] = None,
    prefix_hit: Annotated[float, _load("prefix-hit", "The share of each random prompt that is cached, 0 to 1.")] = 0.0,
    concurrency: Annotated[str, _load("concurrency", "Clients, or a list to sweep: 1,4,16.")] = "1",
    rounds: Annotated[int, _load("rounds", "Passes over the prompts.")] = 1,
    temperature: Annotated[float, _load("temperature", "0 is greedy. Each prompt has a seed of its own.")] = 0.0,
    extra_body: Annotated[Text, _load("extra-body", "JSON with more fields for every request.")] = None,
    raw: Annotated[bool, _load("raw", "Do not apply the chat template.")] = False,
    chat_template_kwargs: Annotated[Text, _load("chat-template-kwargs", "The template's variables, as JSON.")] = None,
    # Output
    baseline: Annotated[Text, _output("baseline", "The contender to compare with; by default the first.")] = None,
    json: Annotated[File, _output("json", "Write the report to this file.", "--report_json")] = None,
    plot: Annotated[File, _output("plot", "Draw the speeds in this file: .png, .svg or .pdf.")] = None,
) -> None:
    """Measure plain against speculative decoding, or any OpenAI-compatible servers, side by side."""
    concurrencies = _parse_numbers("--concurrency", concurrency)
    fixed_lengths = _parse_numbers("--fixed", fixed) if fixed else []
    model_flags: dict[str, Any] = {
        "revision": revision,
        "lora": lora,
        "dtype": dtype,
        "quantization": quantization,
        "device": device,
        "tensor_parallel_size": tp_size,
        "num_threads": num_threads,
    }
    drafter = DrafterFlags(
        draft=draft, max_draft_len=max_draft_len, draft_quantization=draft_quantization, no_lookup=no_lookup
    )
    server_flags = {
        "served_model_name": served_model_name,
        "api_key": api_key,
        "server_body": server_body,
        "plain_body": plain_body,
    }

    # Refuse flags that would have no effect.
    if model is None and not url:
        raise ConfigError("There is nothing to measure. Name a MODEL, a --url, or both.")
    if not model:
        _refuse_without("a MODEL", **model_flags)
        _refuse_without("a MODEL", **asdict(drafter))
        _refuse_without("a MODEL", config=config, fixed=fixed, control=control, variant=variant)
    if not url:
        _refuse_without("--url", **server_flags)
    if not input_len:
        _refuse_without("--input-len", prefix_hit=prefix_hit)
    if input_len is not None:
        _refuse_without("text prompts, not --input-len", dataset=dataset, raw=raw)
    if raw or input_len:
        _refuse_without("the chat template", chat_template_kwargs=chat_template_kwargs)

    # Check the values.
    _check_positive(num_prompts=num_prompts, output_len=output_len, input_len=input_len, rounds=rounds)
    if not 0 <= temperature < math.inf:
        raise ConfigError(f"--temperature should be 0 or more, but is {temperature:g}. For greedy decoding, write 0.")
    if not 0 <= prefix_hit <= 1:
        raise ConfigError(f"--prefix-hit is a share, from 0 to 1, but is {prefix_hit:g}. For 90%, write 0.9.")
    _check_outputs(json, plot)
    options = llm_options(config, drafter, model=model, **model_flags)
    variants = [parse_variant(flag_value, options) for flag_value in variant or ()]
    has_drafter = options.get("speculative_config") is not None
    if not has_drafter:
        _refuse_without("a drafter", fixed=fixed)
    extra_fields = json_object("--extra-body", extra_body)
    template_kwargs = json_object("--chat-template-kwargs", chat_template_kwargs)

    # Read text prompts and reach the servers before a model is loaded, since either may fail.
    most_clients = max(concurrencies)
    default_num_prompts = max(_DEFAULT_NUM_PROMPTS, most_clients)
    if input_len:
        num_prompts = num_prompts or default_num_prompts
    else:
        workload = from_file(dataset, num_prompts, output_len, raw=raw)
        if dataset is None and num_prompts is None:
            workload = replace(workload, items=workload.items[:default_num_prompts])
        num_prompts = len(workload.items)
    if most_clients > num_prompts:
        raise ConfigError(
            f"{most_clients} clients need as many prompts, not {num_prompts}. "
            "Give more with --num-prompts, --dataset or --input-len, or lower --concurrency."
        )
    servers: list[Contender] = []
    for server in url or ():
        servers += _server_contenders(server, **server_flags)

    names = local_names(has_drafter=has_drafter, control=control, fixed_lengths=fixed_lengths) if model else []
    names += [name for name, _ in variants]
    names += [contender.name for contender in servers]
    check_names(names, baseline)

    if model is not None:
        announce_loading(model)
    from spec_exec.bench.session import Session  # slow to import, so only once the flags are checked

    with Session() as session:
        if model is not None:
            session.load(options, control=control, fixed_lengths=fixed_lengths, reuse_prefixes=prefix_hit > 0)
        for name, variant_options in variants:
            session.load_variant(name, variant_options, reuse_prefixes=prefix_hit > 0)
        session.contenders += servers
        if baseline is not None:
            session.put_first(baseline)
        if input_len:  # random prompts had to wait for the model's vocabulary
            workload = synthetic(
                count=num_prompts,
                input_len=input_len,
                output_len=output_len or DEFAULT_MAX_TOKENS,
                prefix_hit=prefix_hit,
                vocab_size=min(session.vocab_size or _SAFE_VOCAB_SIZE, _SAFE_VOCAB_SIZE),
            )
        workload = replace(
            workload, temperature=temperature, extra_fields=extra_fields, template_kwargs=template_kwargs
        )
        report = session.run(workload, concurrencies, rounds)

    _write_outputs(report, json, plot, plot_title=Path(model).name if model else "")
    if any(result.failed for result in report.results):
        raise typer.Exit(1)


def _server_contenders(
    server: str, *, served_model_name: Text, api_key: Text, server_body: Text, plain_body: Text
) -> list["Contender"]:
    """Returns the contenders for one `--url`: the server, and with `--plain-body` its plain decoding before it."""
    from spec_exec.bench.remote import RemoteContender

    match = _SERVER_PATTERN.fullmatch(server)
    if match is None:
        raise ConfigError(f"--url should be like http://localhost:8000, or NAME=that, but is {server}")
    host_and_port = match["authority"].rpartition("@")[2]  # without a user name or password
    name = match["name"] or host_and_port

    common_body = json_object("--server-body", server_body)
    bodies = {}
    if plain_body:
        bodies[f"{name} plain"] = common_body | json_object("--plain-body", plain_body)
    bodies[name] = common_body

    return [
        RemoteContender(
            label,
            match["url"],
            model=served_model_name,
            api_key=api_key,
            extra_body=body or None,
            # Without salts, a server that is run in two ways would find the first way's prompts in its cache.
            sends_salt=bool(plain_body),
        )
        for label, body in bodies.items()
    ]


def _parse_numbers(flag: str, text: str) -> list[int]:
    """Parses a comma-separated list of positive numbers, and drops repeats."""
    if not re.fullmatch(r" *[1-9]\d{0,5}( *, *[1-9]\d{0,5})* *", text):
        raise ConfigError(f"{flag} takes positive numbers, such as 1,4,16, not {text}")
    numbers = [int(part) for part in text.split(",")]
    return list(dict.fromkeys(numbers))


def _refuse_without(missing: str, **flags: object) -> None:
    """Raises `ConfigError` if any of `flags` was given. They have an effect only with the thing that is `missing`."""
    for parameter, value in flags.items():
        if value:
            raise ConfigError(f"{_flag_name(parameter)} has an effect only with {missing}. Remove it.")


def _check_positive(**flags: int | None) -> None:
    for parameter, value in flags.items():
        if value is not None and value < 1:
            raise ConfigError(f"{_flag_name(parameter)} should be at least 1, but is {value}.")


def _flag_name(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


def _check_outputs(json_path: Path | None, plot_path: Path | None) -> None:
    """Checks that the output files can be written, so that a run of many minutes is not wasted."""
    for path in (json_path, plot_path):
        if path is not None and not _is_writable(path):
            raise ConfigError(f"Cannot write {path}. Name a file in a folder that exists.")
    if plot_path is not None:
        if plot_path.suffix.lower() not in _PLOT_SUFFIXES:
            raise ConfigError(f"--plot should end in {', '.join(_PLOT_SUFFIXES)}, but is {plot_path}")
        if importlib.util.find_spec("matplotlib") is None:
            raise ConfigError("--plot needs matplotlib. Run: pip install matplotlib")


def _is_writable(path: Path) -> bool:
    if path.is_dir() or not path.parent.is_dir():
        return False
    return os.access(path if path.exists() else path.parent, os.W_OK)


def _write_outputs(report: "Report", json_path: Path | None, plot_path: Path | None, plot_title: str) -> None:
    """Prints the tables, and writes the files that were asked for."""
    report.show()
    if json_path is not None:
        json_path.write_text(report.to_json())
    if plot_path is not None:
        from spec_exec.bench.plot import save_plot  # matplotlib is optional

        save_plot(report.results, plot_title, plot_path)
