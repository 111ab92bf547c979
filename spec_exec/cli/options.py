"""What the commands share: flags, and `LLM` options from them and a YAML file. A typed flag outranks the file."""

import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Option

from spec_exec.config.options import as_mapping
from spec_exec.config.yaml_file import read_options
from spec_exec.errors import ConfigError

if TYPE_CHECKING:
    from spec_exec.llm import LLM
    from spec_exec.prompts import Prompt

logger = logging.getLogger(__name__)


def flag(name: str, help_text: str, panel: str, *aliases: str, hidden: bool = False) -> Any:
    """TensorRT-LLM spells flags with underscores, so both spellings work. `--help` shows the one with dashes."""
    names = (f"--{name}", *aliases)
    return Option(
        *dict.fromkeys(each.replace("_", "-") for each in names), help=help_text, rich_help_panel=panel, hidden=hidden
    )


def llm_options(
    config: Path | None, draft: str | None, max_draft_len: int | None, *, auto: bool = False, **flags: Any
) -> dict[str, Any]:
    """With `auto`, there is always a `speculative_config`."""
    options = override(read_options(config) if config else {}, flags)
    if auto and not options.get("speculative_config"):
        options["speculative_config"] = {"decoding_type": "AUTO"}
    if draft is None and max_draft_len is None:
        return options
    speculative = as_mapping(options.get("speculative_config") or {}, "speculative_config")
    if draft is None and not speculative:
        raise ConfigError("--max-draft-len needs a drafter. Add --draft MODEL, or a --config with speculative_config.")
    if "speculative_model_dir" in speculative:
        speculative.setdefault("speculative_model", speculative.pop("speculative_model_dir"))
    typed = {"speculative_model": draft, "max_draft_len": max_draft_len}
    return options | {"speculative_config": override(speculative, typed)}


def json_object(flag: str, text: str | None) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ConfigError(f"""{flag} takes a JSON object, such as '{{"enable_thinking": false}}', not {text}""")
    return value


def as_chat(llm: "LLM", text: str, template_kwargs: dict[str, Any]) -> "Prompt":
    if llm.tokenizer is not None and not llm.tokenizer.chat_template and not template_kwargs:
        logger.warning("%s has no chat template, so the prompt is sent as it is.", llm.args.model)
        return text
    return llm.chat_prompt([{"role": "user", "content": text}], chat_template_kwargs=template_kwargs)


def override(options: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    typed = {key: value for key, value in flags.items() if value is not None}
    for key, value in typed.items():
        if options.get(key) not in (None, value):
            logger.warning("The command line sets %s to %s, overriding %s in the file.", key, value, options[key])
    return options | typed
