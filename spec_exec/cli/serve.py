"""`spec-exec serve`, with the command line of `trtllm-serve`."""

import logging
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from spec_exec.cli.options import flag
from spec_exec.cli.serve_options import LOG_LEVELS, split_options
from spec_exec.config.server import ServerArgs
from spec_exec.errors import ConfigError, SpecExecError

Text = str | None
Number = int | None
Switch = bool | None


def _server(name: str, help_text: str, panel: str = "Server") -> Any:
    default = ServerArgs.model_fields[name].default if name in ServerArgs.model_fields else None
    return flag(name, help_text + (f" By default {default}." if default else ""), panel)


def _limit(name: str, help_text: str) -> Any:
    return _server(name, help_text, "Limits")


def _model(name: str, help_text: str, *aliases: str) -> Any:
    return flag(name, help_text, "Model", *aliases)


def _inherited(name: str, *aliases: str) -> Any:
    """Flags that scripts bring along, and that get a notice or a refusal."""
    return flag(name, "", "", *aliases, hidden=True)


def serve(
    context: typer.Context,
    model: Annotated[str, Argument(help="A checkpoint folder or a hub id.")],
    host: Annotated[Text, _server("host", "The address to listen on.")] = None,
    port: Annotated[Number, _server("port", "0 picks a free one.")] = None,
    report_addr: Annotated[Path | None, _server("report_addr", "A file for the bound host:port.")] = None,
    api_key: Annotated[Text, _server("api_key", "Guards all routes but /health. Or set SPEC_EXEC_API_KEY.")] = None,
    served_model_name: Annotated[Text, _server("served_model_name", "The name that clients see.")] = None,
    chat_template: Annotated[Text, _server("chat_template", "A file, or the template itself.")] = None,
    allow_request_chat_template: Annotated[
        Switch, _server("allow_request_chat_template", "Requests may bring one.")
    ] = None,
    reasoning_parser: Annotated[
        Text, _server("reasoning_parser", "auto, deepseek-r1 or qwen3: split off <think>.")
    ] = None,
    tool_parser: Annotated[Text, _server("tool_parser", "hermes, qwen3, llama3_json or auto.")] = None,
    logits_processor: Annotated[
        list[str] | None, _server("logits_processor", "NAME=module:callable; repeatable.")
    ] = None,
    drain_timeout: Annotated[Number, _server("drain_timeout", "Seconds to finish requests after SIGTERM.")] = None,
    log_level: Annotated[str, _server("log_level", "debug, info, warning or error.")] = "info",
    max_body_bytes: Annotated[Number, _limit("max_body_bytes", "Of a request.")] = None,
    max_json_depth: Annotated[Number, _limit("max_json_depth", "Of a body, its schemas included.")] = None,
    max_choices: Annotated[Number, _limit("max_choices", "Prompts times n, in one request.")] = None,
    max_stop_strings: Annotated[Number, _limit("max_stop_strings", "In one request.")] = None,
    max_stop_length: Annotated[Number, _limit("max_stop_length", "Characters of a stop string.")] = None,
    max_bad_words: Annotated[Number, _limit("max_bad_words", "In one request.")] = None,
    max_logprobs: Annotated[Number, _limit("max_logprobs", "Alternatives for each token.")] = None,
    max_queue_size: Annotated[Number, _limit("max_queue_size", "Sequences beyond a full batch.")] = None,
    draft: Annotated[Text, flag("draft", "A drafter of any kind; MODEL itself for MTP.", "Speculation")] = None,
    max_draft_len: Annotated[Number, flag("max_draft_len", "Drafts per step.", "Speculation")] = None,
    speculative_config: Annotated[Text, flag("speculative_config", "vLLM's JSON.", "Speculation", "-sc")] = None,
    config: Annotated[Path | None, _model("config", "A YAML file.", "--extra_llm_api_options")] = None,
    assignments: Annotated[list[str] | None, _model("set", "PATH=YAML_VALUE; repeatable. Outranks all else.")] = None,
    tokenizer: Annotated[Text, _model("tokenizer", "Another folder or hub id.")] = None,
    revision: Annotated[Text, _model("revision", "A branch, tag or commit.", "--hf_revision")] = None,
    dtype: Annotated[Text, _model("dtype", "auto, bfloat16, float16 or float32.")] = None,
    quantization: Annotated[Text, _model("quantization", "int8: faster, and a little lossy.")] = None,
    device: Annotated[Text, _model("device", "auto, cpu or cuda.")] = None,
    tensor_parallel_size: Annotated[Number, _model("tensor_parallel_size", "Ranks.", "--tp_size")] = None,
    num_threads: Annotated[Number, _model("num_threads", "By default, one per core.")] = None,
    max_batch_size: Annotated[Number, _model("max_batch_size", "Requests that run at once.")] = None,
    max_num_tokens: Annotated[Number, _model("max_num_tokens", "Rows in one step, drafts included.")] = None,
    max_seq_len: Annotated[Number, _model("max_seq_len", "Prompt plus output.")] = None,
    free_gpu_memory_fraction: Annotated[
        float | None, _model("free_gpu_memory_fraction", "For the KV cache.", "--kv_cache_free_gpu_memory_fraction")
    ] = None,
    generation_config: Annotated[Text, _model("generation_config", "auto: the checkpoint's sampling defaults.")] = None,
    enable_chunked_prefill: Annotated[Switch, _inherited("enable_chunked_prefill")] = None,
    trust_remote_code: Annotated[Switch, _inherited("trust_remote_code")] = None,
    enable_attention_dp: Annotated[Switch, _inherited("enable_attention_dp")] = None,
    kv_cache_dtype: Annotated[Text, _inherited("kv_cache_dtype")] = None,
    backend: Annotated[Text, _inherited("backend")] = None,
    custom_tokenizer: Annotated[Text, _inherited("custom_tokenizer")] = None,
    max_beam_width: Annotated[Number, _inherited("max_beam_width")] = None,
    pipeline_parallel_size: Annotated[Number, _inherited("pipeline_parallel_size", "--pp_size")] = None,
    context_parallel_size: Annotated[Number, _inherited("context_parallel_size", "--cp_size")] = None,
    moe_expert_parallel_size: Annotated[Number, _inherited("moe_expert_parallel_size", "--ep_size")] = None,
    moe_cluster_parallel_size: Annotated[Number, _inherited("moe_cluster_parallel_size", "--cluster_size")] = None,
    gpus_per_node: Annotated[Number, _inherited("gpus_per_node")] = None,
    num_postprocess_workers: Annotated[Number, _inherited("num_postprocess_workers")] = None,
    telemetry: Annotated[Switch, Option("--telemetry/--no-telemetry", hidden=True)] = None,
    otlp_traces_endpoint: Annotated[Text, _inherited("otlp_traces_endpoint")] = None,
    server_role: Annotated[Text, _inherited("server_role")] = None,
    metadata_server_config_file: Annotated[Text, _inherited("metadata_server_config_file")] = None,
    disagg_cluster_uri: Annotated[Text, _inherited("disagg_cluster_uri")] = None,
    grpc: Annotated[Switch, _inherited("grpc")] = None,
    middleware: Annotated[Text, _inherited("middleware")] = None,
    media_io_kwargs: Annotated[Text, _inherited("media_io_kwargs")] = None,
) -> None:
    """Serve the OpenAI API. Flags take dashes or underscores, and those of trtllm-serve are all understood."""
    if (level := LOG_LEVELS.get(log_level.lower())) is None:
        raise ConfigError(f"--log_level: should be one of {', '.join(LOG_LEVELS)}, but is {log_level}")
    logging.getLogger("spec_exec").setLevel(level.upper())
    flags = {key: value for key, value in context.params.items() if key not in ("log_level", "report_addr")}
    run(*split_options(flags), level, report_addr)


def run(args: ServerArgs, options: dict[str, Any], log_level: str, report_addr: Path | None) -> None:
    from spec_exec.executor import PyExecutor  # slow, so only once the command line has passed
    from spec_exec.serve.server import DrainingServer, bind
    from spec_exec.serve.service import Service

    if report_addr is not None and not report_addr.parent.is_dir():
        raise ConfigError(f"--report_addr: the folder {report_addr.parent} does not exist. Create it.")
    with bind(args) as listener, PyExecutor(options) as executor:
        service = Service(executor, args)
        (host, port) = listener.getsockname()[:2]
        server = DrainingServer(service, log_level)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        # uvicorn takes the signal over while it runs, and raises it again once it has drained.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen()
        if report_addr is not None:
            (partial := report_addr.with_name(f".{report_addr.name}.partial")).write_text(address)
            partial.replace(report_addr)
        speculation = getattr(executor.args.speculative_config, "decoding_type", "none")
        print(
            f"Serving {service.model_name} at http://{address}; speculation: {speculation}",
            file=sys.stderr,
        )
        server.run([listener])
        if (reason := executor.status().stopped_because) is not None:
            raise SpecExecError(f"The server has lost its executor: {reason}")
