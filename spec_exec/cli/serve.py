"""The `spec-exec serve` command: it declares the flags of `trtllm-serve`, and serve_run.py acts on them."""

import logging
from typing import Annotated, Any

import typer
from typer import Argument, Option

from spec_exec.cli.options import (
    DRAFT_HELP,
    DRAFT_QUANTIZATION_HELP,
    LORA_HELP,
    NO_LOOKUP_HELP,
    QUANTIZATION_HELP,
    File,
    Integer,
    Panel,
    Real,
    Switch,
    Text,
    Texts,
    hidden_flag,
)
from spec_exec.cli.serve_options import parse_log_level, split_options
from spec_exec.cli.serve_run import rehearse, run
from spec_exec.config.server import ServerArgs

_FLAGS_OF_THE_COMMAND = ("log_level", "report_addr", "dry_run")

_speculation = Panel("Speculation").flag
_model = Panel("Model").flag


def _server(name: str, help_text: str) -> Any:
    return Panel("Server").flag(name, _with_default(name, help_text))


def _limit(name: str, help_text: str) -> Any:
    return Panel("Limits").flag(name, _with_default(name, help_text))


def _with_default(name: str, help_text: str) -> str:
    """Returns a flag's help text, followed by the default that `ServerArgs` has for it, if any."""
    field = ServerArgs.model_fields.get(name)
    if field is None or field.default_factory is not None or not field.default:
        return help_text
    return f"{help_text} By default {field.default}."


def serve(
    context: typer.Context,
    model: Annotated[str, Argument(help="A checkpoint folder or a hub id.")],
    # Server
    host: Annotated[Text, _server("host", "The address to listen on.")] = None,
    port: Annotated[Integer, _server("port", "0 picks a free one.")] = None,
    report_addr: Annotated[File, _server("report_addr", "A file for the bound host:port.")] = None,
    api_key: Annotated[
        Text, _server("api_key", "Guards all but /health and the page. Or set SPEC_EXEC_API_KEY.")
    ] = None,
    allowed_origins: Annotated[
        Texts, _server("allowed_origins", "Web pages that may call the server, or *; repeatable, or a JSON list.")
    ] = None,
    served_model_name: Annotated[Text, _server("served_model_name", "The name that clients see.")] = None,
    chat_template: Annotated[Text, _server("chat_template", "A file, or the template itself.")] = None,
    allow_request_chat_template: Annotated[
        Switch, _server("allow_request_chat_template", "Let requests bring their own template.")
    ] = None,
    allow_special_tokens_in_messages: Annotated[
        Switch, _server("allow_special_tokens_in_messages", "Let users' and tools' text spell special tokens.")
    ] = None,
    reasoning_parser: Annotated[
        Text, _server("reasoning_parser", "auto, or a family such as qwen3: split off thoughts.")
    ] = None,
    tool_parser: Annotated[Text, _server("tool_parser", "auto, or a family such as hermes.")] = None,
    logits_processor: Annotated[Texts, _server("logits_processor", "NAME=module:callable; repeatable.")] = None,
    drain_timeout: Annotated[Integer, _server("drain_timeout", "Seconds to finish requests after SIGTERM.")] = None,
    log_level: Annotated[str, _server("log_level", "debug, info, warning or error.")] = "info",
    log_format: Annotated[Text, _server("log_format", "text or json, for the line about each request.")] = None,
    dry_run: Annotated[bool, _server("dry_run", "Check everything but the weights, and exit.")] = False,
    # Limits
    max_body_bytes: Annotated[Integer, _limit("max_body_bytes", "The size of a request's body.")] = None,
    max_json_depth: Annotated[Integer, _limit("max_json_depth", "Nesting in a body, schemas included.")] = None,
    max_json_objects: Annotated[Integer, _limit("max_json_objects", "Objects and arrays in a body.")] = None,
    max_choices: Annotated[Integer, _limit("max_choices", "Prompts times n, in one request.")] = None,
    max_stop_strings: Annotated[Integer, _limit("max_stop_strings", "Stop strings in one request.")] = None,
    max_stop_length: Annotated[Integer, _limit("max_stop_length", "Characters of a stop string.")] = None,
    max_bad_words: Annotated[Integer, _limit("max_bad_words", "Bad words in one request.")] = None,
    max_logprobs: Annotated[Integer, _limit("max_logprobs", "Alternatives for each token.")] = None,
    max_prompt_logprobs: Annotated[Integer, _limit("max_prompt_logprobs", "Over all of a request's prompts.")] = None,
    max_counted_tokens: Annotated[Integer, _limit("max_counted_tokens", "In /tokenize and its like.")] = None,
    max_queue_size: Annotated[Integer, _limit("max_queue_size", "Sequences waiting beyond a full batch.")] = None,
    max_stored_bytes: Annotated[Integer, _limit("max_stored_bytes", "Kept for previous_response_id.")] = None,
    # Speculation
    draft: Annotated[Text, _speculation("draft", DRAFT_HELP)] = None,
    max_draft_len: Annotated[Integer, _speculation("max_draft_len", "The most drafts per step.")] = None,
    draft_quantization: Annotated[Text, _speculation("draft_quantization", DRAFT_QUANTIZATION_HELP)] = None,
    no_lookup: Annotated[bool, _speculation("no_lookup", NO_LOOKUP_HELP)] = False,
    speculative_config: Annotated[Text, _speculation("speculative_config", "As JSON, in vLLM's form.", "-sc")] = None,
    # Model
    config: Annotated[File, _model("config", "A YAML file of LLM options.", "--extra_llm_api_options")] = None,
    assignments: Annotated[Texts, _model("set", "PATH=YAML_VALUE; repeatable. Outranks all else.")] = None,
    tokenizer: Annotated[Text, _model("tokenizer", "Another folder or hub id.")] = None,
    revision: Annotated[Text, _model("revision", "A branch, tag or commit.", "--hf_revision")] = None,
    lora: Annotated[Text, _model("lora", LORA_HELP)] = None,
    dtype: Annotated[Text, _model("dtype", "auto, bfloat16, float16 or float32.")] = None,
    quantization: Annotated[Text, _model("quantization", QUANTIZATION_HELP)] = None,
    device: Annotated[Text, _model("device", "auto, cpu or cuda.")] = None,
    tensor_parallel_size: Annotated[Integer, _model("tensor_parallel_size", "Number of ranks.", "--tp_size")] = None,
    moe_expert_parallel_size: Annotated[
        Integer, _model("moe_expert_parallel_size", "Sets of experts, each on ranks of its own.", "--ep_size")
    ] = None,
    num_threads: Annotated[Integer, _model("num_threads", "By default, one per core.")] = None,
    max_batch_size: Annotated[Integer, _model("max_batch_size", "Requests that run at once.")] = None,
    max_num_tokens: Annotated[Integer, _model("max_num_tokens", "Tokens in one step, drafts included.")] = None,
    max_seq_len: Annotated[Integer, _model("max_seq_len", "Tokens of prompt plus output.")] = None,
    free_gpu_memory_fraction: Annotated[
        Real, _model("free_gpu_memory_fraction", "For the KV cache.", "--kv_cache_free_gpu_memory_fraction")
    ] = None,
    generation_config: Annotated[Text, _model("generation_config", "auto: the checkpoint's sampling defaults.")] = None,
    # Scripts written for trtllm-serve bring these along. Each is honoured, gets a notice, or is refused.
    enable_chunked_prefill: Annotated[Switch, hidden_flag("enable_chunked_prefill")] = None,
    trust_remote_code: Annotated[Switch, hidden_flag("trust_remote_code")] = None,
    enable_attention_dp: Annotated[Switch, hidden_flag("enable_attention_dp")] = None,
    kv_cache_dtype: Annotated[Text, hidden_flag("kv_cache_dtype")] = None,
    backend: Annotated[Text, hidden_flag("backend")] = None,
    custom_tokenizer: Annotated[Text, hidden_flag("custom_tokenizer")] = None,
    max_beam_width: Annotated[Integer, hidden_flag("max_beam_width")] = None,
    pipeline_parallel_size: Annotated[Integer, hidden_flag("pipeline_parallel_size", "--pp_size")] = None,
    context_parallel_size: Annotated[Integer, hidden_flag("context_parallel_size", "--cp_size")] = None,
    moe_cluster_parallel_size: Annotated[Integer, hidden_flag("moe_cluster_parallel_size", "--cluster_size")] = None,
    gpus_per_node: Annotated[Integer, hidden_flag("gpus_per_node")] = None,
    num_postprocess_workers: Annotated[Integer, hidden_flag("num_postprocess_workers")] = None,
    telemetry: Annotated[Switch, Option("--telemetry/--no-telemetry", hidden=True)] = None,
    otlp_traces_endpoint: Annotated[Text, hidden_flag("otlp_traces_endpoint")] = None,
    server_role: Annotated[Text, hidden_flag("server_role")] = None,
    metadata_server_config_file: Annotated[Text, hidden_flag("metadata_server_config_file")] = None,
    disagg_cluster_uri: Annotated[Text, hidden_flag("disagg_cluster_uri")] = None,
    grpc: Annotated[Switch, hidden_flag("grpc")] = None,
    middleware: Annotated[Text, hidden_flag("middleware")] = None,
    media_io_kwargs: Annotated[Text, hidden_flag("media_io_kwargs")] = None,
) -> None:
    """Serve OpenAI's and Anthropic's APIs. Flags take dashes or underscores; trtllm-serve's and vLLM's work too."""
    level = parse_log_level(log_level)
    logging.getLogger("spec_exec").setLevel(level.upper())

    # `context.params` holds every parameter above by name. Most are passed on as the option of the same name.
    flags = {name: value for name, value in context.params.items() if name not in _FLAGS_OF_THE_COMMAND}
    server_args, llm_options = split_options(flags)
    if dry_run:
        rehearse(server_args, llm_options, report_addr)
    else:
        run(server_args, llm_options, level, report_addr)
