"""Sorts the flags of `spec-exec serve` into the server's options and the model's.

Among the model's options, `--set` outranks the other flags, and those outrank the YAML file.
"""

import json
import logging
import os
import pkgutil
from pathlib import Path
from typing import Any

import yaml

from spec_exec.cli.options import DrafterFlags, json_object, llm_options, override
from spec_exec.config.llm_args import OLDER_CACHE_KEYS
from spec_exec.config.options import as_mapping
from spec_exec.config.server import ServerArgs
from spec_exec.config.vllm import from_vllm
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

# TensorRT-LLM's log levels, and the nearest of Python's.
_LOG_LEVELS = {
    "trace": "debug",
    "debug": "debug",
    "verbose": "debug",
    "info": "info",
    "warning": "warning",
    "error": "error",
    "internal_error": "critical",
}
# These flags of trtllm-serve ask for more than one plain HTTP server for text.
_REFUSED_FLAGS = (
    "otlp_traces_endpoint",
    "server_role",
    "metadata_server_config_file",
    "disagg_cluster_uri",
    "grpc",
    "middleware",
    "media_io_kwargs",
)


def parse_log_level(name: str) -> str:
    """Returns Python's name, in lower case, for the level that `--log_level` names."""
    level = _LOG_LEVELS.get(name.lower())
    if level is None:
        raise ConfigError(f"--log_level: should be one of {', '.join(_LOG_LEVELS)}, but is {name}")
    return level


def split_options(flags: dict[str, Any]) -> tuple[ServerArgs, dict[str, Any]]:
    """Returns the server's options and the model's, from the values of all flags by name."""
    # A flag that was left out is None, or an empty tuple if it is repeatable.
    given = {name: value for name, value in flags.items() if value not in (None, ())}

    refused = [f"--{name}" for name in _REFUSED_FLAGS if name in given]
    if refused:
        raise ConfigError(f"{', '.join(refused)}: not supported; this is one plain HTTP server for text. Remove it.")
    wants_telemetry = given.pop("telemetry", False)
    if wants_telemetry:
        logger.warning("--telemetry has no effect: nothing is ever reported.")

    server_flags = {}
    model_flags = {}
    for name, value in given.items():
        if name in ServerArgs.model_fields or name == "logits_processor":
            server_flags[name] = value
        else:
            model_flags[name] = value
    return _server_args(**server_flags), _model_options(**model_flags)


def _server_args(*, logits_processor: tuple[str, ...] = (), **fields: Any) -> ServerArgs:
    """Returns the server's options. Each flag in `fields` sets the option of its name."""
    api_key = fields.get("api_key", os.environ.get("SPEC_EXEC_API_KEY"))
    if api_key is not None:  # a secret's file often ends with a line break, which no header could match
        fields["api_key"] = api_key.strip()
    fields["logits_processors"] = dict(_import_processor(flag_value) for flag_value in logits_processor)
    if "allowed_origins" in fields:
        fields["allowed_origins"] = [origin for text in fields["allowed_origins"] for origin in _read_origins(text)]
    if "chat_template" in fields:
        fields["chat_template"] = _read_template(fields["chat_template"])
    return ServerArgs(**fields)


def _model_options(
    *,
    config: str | None = None,
    draft: str | None = None,
    max_draft_len: int | None = None,
    draft_quantization: str | None = None,
    no_lookup: bool = False,
    free_gpu_memory_fraction: float | None = None,
    kv_cache_dtype: str | None = None,
    assignments: tuple[str, ...] = (),
    **flags: Any,
) -> dict[str, Any]:
    """Returns the model's options. Each of the remaining `flags` sets the top-level option of its name."""
    if "speculative_config" in flags:
        vllm_config = json_object("--speculative-config", flags["speculative_config"])
        flags["speculative_config"] = from_vllm(vllm_config)
    config_path = Path(config) if config else None
    drafter = DrafterFlags(
        draft=draft, max_draft_len=max_draft_len, draft_quantization=draft_quantization, no_lookup=no_lookup
    )
    options = llm_options(config_path, drafter, **flags)

    if free_gpu_memory_fraction is not None or kv_cache_dtype is not None:
        _override_kv_cache(options, {"free_gpu_memory_fraction": free_gpu_memory_fraction, "dtype": kv_cache_dtype})
    for assignment in assignments:
        _apply_assignment(options, assignment)
    return options


def _override_kv_cache(options: dict[str, Any], cache_flags: dict[str, Any]) -> None:
    """Lays flags over the `kv_cache_config` in `options`."""
    from_file = as_mapping(options.get("kv_cache_config") or {}, "kv_cache_config")
    for older_key, key in OLDER_CACHE_KEYS.items():  # the flags have to override these too
        top_level_value = options.pop(older_key, None)
        if top_level_value is not None:
            from_file.setdefault(key, top_level_value)
    options["kv_cache_config"] = override(from_file, cache_flags)


def _apply_assignment(options: dict[str, Any], assignment: str) -> None:
    """Applies one `--set PATH=YAML_VALUE` to `options`, and creates the sections on its path."""
    path, equals_sign, text = assignment.partition("=")
    *section_names, key = path.split(".")
    if not (equals_sign and key and all(section_names)):
        raise ConfigError(f"--set takes PATH=YAML_VALUE, such as kv_cache_config.max_tokens=4096, not {assignment}")

    section = options
    for name in section_names:
        section[name] = as_mapping(section.get(name) or {}, name)
        section = section[name]
    try:
        section[key] = yaml.safe_load(text)
    except yaml.YAMLError:
        raise ConfigError(f"--set {path}: {text} is not valid YAML. Quote it.") from None


def _read_origins(flag_value: str) -> list[str]:
    """Returns the origins in one `--allowed_origins`: a JSON list as in vLLM, or names with commas between them."""
    if not flag_value.lstrip().startswith("["):
        return [origin.strip() for origin in flag_value.split(",") if origin.strip()]
    try:
        origins: list[str] = json.loads(flag_value)
    except ValueError:
        raise ConfigError(
            f"""--allowed_origins takes an origin or a JSON list, such as '["http://localhost"]', not {flag_value}"""
        ) from None
    return origins


def _read_template(flag_value: str) -> str:
    """Returns the Jinja template that `--chat_template` either is, or names the file of."""
    if "{{" in flag_value or "{%" in flag_value:
        return flag_value
    try:
        template = Path(flag_value).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"--chat_template is neither a Jinja template nor a file that can be read: {error}") from None
    if not template.strip():
        raise ConfigError(f"--chat_template: {flag_value} is empty. Put a Jinja template in it, or drop the flag.")
    return template


def _import_processor(flag_value: str) -> tuple[str, Any]:
    """Returns the name and the logits processor for a `NAME=module:callable`. A class is instantiated."""
    name, _, location = flag_value.partition("=")
    try:
        processor = pkgutil.resolve_name(location)
        if isinstance(processor, type):
            processor = processor()
    except Exception as error:  # importing runs the operator's own code, which may raise anything
        raise ConfigError(
            f"--logits_processor takes NAME=module:callable, and {flag_value} failed: {error!r}"
        ) from None
    return name, processor
