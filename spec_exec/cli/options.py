"""Helpers that all commands share, to declare flags and to merge them with a YAML file into `LLM` options."""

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

# The types of flags that may be left out. `None` means "not given", so that the YAML file or a default decides.
Text = str | None
Integer = int | None
Real = float | None
Switch = bool | None
File = Path | None
Texts = list[str] | None  # a flag that may be repeated

# The help of the flags that several commands have.
DRAFT_HELP = "A drafter of any kind; MODEL itself for MTP."
DRAFT_QUANTIZATION_HELP = "The drafter's weights: auto, none, int8 or int4."
LORA_HELP = "A LoRA adapter to merge in: a folder or a hub id."
QUANTIZATION_HELP = "int8 or int4: smaller and faster, and a little lossy."


class Panel:
    """A titled group of flags in `--help`."""

    def __init__(self, title: str) -> None:
        self._title = title

    def flag(self, name: str, help_text: str, *aliases: str) -> Any:
        """Declares the flag `--name` in this panel, for use in an `Annotated` parameter."""
        return Option(*_spellings(name, aliases), help=help_text, rich_help_panel=self._title)


def hidden_flag(name: str, *aliases: str) -> Any:
    """Declares a flag that is accepted, but that `--help` does not list."""
    return Option(*_spellings(name, aliases), hidden=True)


def _spellings(name: str, aliases: tuple[str, ...]) -> list[str]:
    """Returns a flag's distinct names, with dashes, as `--help` shows them.

    TensorRT-LLM spells flags with underscores. That works too, since `main.py` turns typed underscores into dashes.
    """
    with_dashes = [spelling.replace("_", "-") for spelling in (f"--{name}", *aliases)]
    return list(dict.fromkeys(with_dashes))


def llm_options(
    config: Path | None,
    draft: str | None,
    max_draft_len: int | None,
    *,
    draft_quantization: str | None = None,
    default_to_auto: bool = False,
    **flags: Any,
) -> dict[str, Any]:
    """Returns the options for `LLM`: those of the YAML file `config`, overridden by the flags that were given.

    `draft`, `max_draft_len` and `draft_quantization` go into `speculative_config`. With `default_to_auto` there always
    is one: if none is given, its mode is AUTO.
    """
    from_file = read_options(config) if config else {}
    options = override(from_file, flags)
    if default_to_auto and not options.get("speculative_config"):
        options["speculative_config"] = {"decoding_type": "AUTO"}
    drafter_flags = {
        "speculative_model": draft,
        "max_draft_len": max_draft_len,
        "draft_quantization": draft_quantization,
    }
    if all(value is None for value in drafter_flags.values()):
        return options

    speculation = as_mapping(options.get("speculative_config") or {}, "speculative_config")
    if draft is None and not speculation:
        flag = "--draft-quantization" if max_draft_len is None else "--max-draft-len"
        raise ConfigError(f"{flag} needs a drafter. Add --draft MODEL, or a --config with speculative_config.")
    if "speculative_model_dir" in speculation:
        # This is an alias of `speculative_model`, and `--draft` has to override it too.
        aliased_model = speculation.pop("speculative_model_dir")
        speculation.setdefault("speculative_model", aliased_model)
    options["speculative_config"] = override(speculation, drafter_flags)
    return options


def override(from_file: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Returns a file's options with the given flags laid over them, and logs each value that a flag replaces."""
    given = {key: value for key, value in flags.items() if value is not None}
    for key, value in given.items():
        if from_file.get(key) not in (None, value):
            logger.warning("The command line sets %s to %s, overriding %s in the file.", key, value, from_file[key])
    return from_file | given


def json_object(flag: str, text: str | None) -> dict[str, Any]:
    """Parses the value of a flag that takes a JSON object. A flag that was not given yields an empty one."""
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ConfigError(f"""{flag} takes a JSON object, such as '{{"enable_thinking": false}}', not {text}""")
    return value


def as_chat(llm: "LLM", text: str, template_kwargs: dict[str, Any]) -> "Prompt":
    """Returns `text` as a user's message in the model's chat template, or as it is if the model has none."""
    lacks_template = llm.tokenizer is not None and not llm.tokenizer.chat_template
    if lacks_template and not template_kwargs:
        logger.warning("%s has no chat template, so the prompt is sent as it is.", llm.args.model)
        return text
    return llm.chat_prompt([{"role": "user", "content": text}], chat_template_kwargs=template_kwargs)
