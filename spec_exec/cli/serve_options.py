"""Sorts the flags of `serve` into the server's options and the model's. `--set` outranks flags, and flags the file."""

import logging
import os
import pkgutil
from pathlib import Path
from typing import Any

import yaml

from spec_exec.cli.options import json_object, llm_options, override
from spec_exec.config.options import as_mapping
from spec_exec.config.server import ServerArgs
from spec_exec.config.vllm import from_vllm
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

LOG_LEVELS = {
    **dict.fromkeys(("trace", "debug", "verbose"), "debug"),
    **{name: name for name in ("info", "warning", "error")},
    "internal_error": "critical",
}
_REFUSED = (
    *("otlp_traces_endpoint", "server_role", "metadata_server_config_file", "disagg_cluster_uri"),
    *("grpc", "middleware", "media_io_kwargs"),
)


def split_options(flags: dict[str, Any]) -> tuple[ServerArgs, dict[str, Any]]:
    typed = {key: value for key, value in flags.items() if value not in (None, ())}
    if refused := [f"--{name}" for name in _REFUSED if name in typed]:
        raise ConfigError(f"{', '.join(refused)}: not supported; this is one plain HTTP server for text. Remove it.")
    if typed.pop("telemetry", False):
        logger.warning("--telemetry has no effect: nothing is ever reported.")

    server = {key: typed.pop(key) for key in ServerArgs.model_fields if key in typed}
    server.setdefault("api_key", os.environ.get("SPEC_EXEC_API_KEY"))
    server["logits_processors"] = dict(map(_processor, typed.pop("logits_processor", ())))
    if "chat_template" in server:
        server["chat_template"] = _template(server["chat_template"])
    return ServerArgs(**server), _model_options(typed)


def _model_options(typed: dict[str, Any]) -> dict[str, Any]:
    assignments = typed.pop("assignments", ())
    config = typed.pop("config", None)
    cache = {
        "free_gpu_memory_fraction": typed.pop("free_gpu_memory_fraction", None),
        "dtype": typed.pop("kv_cache_dtype", None),
    }
    if "speculative_config" in typed:
        typed["speculative_config"] = from_vllm(json_object("--speculative-config", typed["speculative_config"]))
    options = llm_options(config and Path(config), typed.pop("draft", None), typed.pop("max_draft_len", None), **typed)
    if any(value is not None for value in cache.values()):
        from_file = as_mapping(options.get("kv_cache_config") or {}, "kv_cache_config")
        if (older := options.pop("kv_cache_free_gpu_memory_fraction", None)) is not None:
            from_file.setdefault("free_gpu_memory_fraction", older)
        options["kv_cache_config"] = override(from_file, cache)
    for assignment in assignments:
        _assign(options, assignment)
    return options


def _assign(options: dict[str, Any], assignment: str) -> None:
    path, equals, text = assignment.partition("=")
    *parents, key = path.split(".")
    if not (equals and key and all(parents)):
        raise ConfigError(f"--set takes PATH=YAML_VALUE, such as kv_cache_config.max_tokens=4096, not {assignment}")
    for parent in parents:
        options[parent] = as_mapping(options.get(parent) or {}, parent)
        options = options[parent]
    try:
        options[key] = yaml.safe_load(text)
    except yaml.YAMLError:
        raise ConfigError(f"--set {path}: {text} is not valid YAML. Quote it.") from None


def _template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"--chat_template is neither a Jinja template nor a file that can be read: {error}") from None


def _processor(given: str) -> tuple[str, Any]:
    name, _, location = given.partition("=")
    try:
        found = pkgutil.resolve_name(location)
        return name, found() if isinstance(found, type) else found
    except Exception as error:  # importing runs the operator's own code
        raise ConfigError(f"--logits_processor takes NAME=module:callable, and {given} failed: {error!r}") from None
