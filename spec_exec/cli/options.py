"""Builds `LLM` options from a YAML file and flags. A flag that was typed outranks the file."""

import json
import logging
from pathlib import Path
from typing import Any

from spec_exec.config.options import as_mapping
from spec_exec.config.yaml_file import read_options
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)


def llm_options(config: Path | None, draft: str | None, max_draft_len: int | None, **flags: Any) -> dict[str, Any]:
    options = _override(read_options(config) if config else {}, flags)
    if draft is None and max_draft_len is None:
        return options
    speculative = as_mapping(options.get("speculative_config") or {}, "speculative_config")
    if draft is None and not speculative:
        raise ConfigError("--max-draft-len needs a drafter. Add --draft MODEL, or a --config with speculative_config.")
    if "speculative_model_dir" in speculative:
        speculative.setdefault("speculative_model", speculative.pop("speculative_model_dir"))
    typed = {"speculative_model": draft, "max_draft_len": max_draft_len}
    return options | {"speculative_config": _override(speculative, typed)}


def json_object(flag: str, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ConfigError(f"""{flag} takes a JSON object, such as '{{"enable_thinking": false}}', not {text}""")
    return value


def _override(options: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    typed = {key: value for key, value in flags.items() if value is not None}
    for key, value in typed.items():
        if options.get(key) not in (None, value):
            logger.warning("The command line sets %s to %s, overriding %s in the file.", key, value, options[key])
    return options | typed
