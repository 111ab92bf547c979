"""Helpers that all commands share, to declare flags and to merge them with a YAML file into `LLM` options."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Option

from spec_exec.config.draft_words import DraftWord, draft_word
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
DRAFT_HELP = "A drafter of any kind, or self (an int4 copy), lookup (repeats in the text) or auto."
DRAFT_QUANTIZATION_HELP = "The drafter's weights: auto, none, int8 or int4."
LORA_HELP = "A LoRA adapter to merge in: a folder or a hub id."
NO_LOOKUP_HELP = "Keep lookup from drafting beside a neural drafter."
QUANTIZATION_HELP = "int8 or int4: smaller and faster, and a little lossy. A quantised checkpoint needs none."

ADD_A_DRAFTER = "Add --draft with a model, self, lookup or auto; or a --config with speculative_config."


class Panel:
    """A titled group of flags in `--help`."""

    def __init__(self, title: str) -> None:
        self._title = title

    def flag(self, name: str, help_text: str, *aliases: str) -> Any:
        """Declares the flag `--name` in this panel, for use in an `Annotated` parameter."""
        return Option(*_spellings(name, aliases), help=help_text, rich_help_panel=self._title)


@dataclass(frozen=True, kw_only=True)
class DrafterFlags:
    """The values of the flags that go into `speculative_config`."""

    draft: Text = None
    max_draft_len: Integer = None
    draft_quantization: Text = None
    no_lookup: bool = False

    @property
    def given(self) -> list[str]:
        """The flags that were given, as they are typed."""
        names = [name for name, value in asdict(self).items() if value is not None and value is not False]
        return ["--" + name.replace("_", "-") for name in names]

    def lay_over(self, options: dict[str, Any]) -> dict[str, Any]:
        """Returns the options for `LLM`, with these flags overriding the keys of their `speculative_config`."""
        if not self.given:
            return options
        speculation = as_mapping(options.get("speculative_config") or {}, "speculative_config")
        if self.draft is None and not speculation:
            raise ConfigError(f"{self.given[0]} needs a drafter. {ADD_A_DRAFTER}")
        if self.no_lookup and draft_word(self.draft) is DraftWord.LOOKUP:
            raise ConfigError("--no-lookup contradicts --draft lookup. Remove one of the two.")
        if self.no_lookup and draft_word(self.draft) is DraftWord.AUTO:
            raise ConfigError(
                "--no-lookup contradicts --draft auto, which may mean lookup. "
                "For the model's own drafter alone, give the model's name as --draft."
            )

        if "speculative_model_dir" in speculation:
            # This is an alias of `speculative_model`, and `--draft` has to override it too.
            aliased_model = speculation.pop("speculative_model_dir")
            speculation.setdefault("speculative_model", aliased_model)
        values = {
            "speculative_model": self.draft,
            "max_draft_len": self.max_draft_len,
            "draft_quantization": self.draft_quantization,
        }
        speculation = override(speculation, values)
        if self.no_lookup:
            speculation = _without_lookup(speculation)
        return options | {"speculative_config": speculation}


def _without_lookup(speculation: dict[str, Any]) -> dict[str, Any]:
    """Returns a neural drafter's `speculative_config` with lookup off, in whichever spelling it was on."""
    kept = {key: value for key, value in speculation.items() if key not in ("use_sa_spec", "sa_spec_threshold")}
    return kept | {"sa_config": None}


def hidden_flag(name: str, *aliases: str) -> Any:
    """Declares a flag that is accepted, but that `--help` does not list."""
    return Option(*_spellings(name, aliases), hidden=True)


def _spellings(name: str, aliases: tuple[str, ...]) -> list[str]:
    """Returns a flag's distinct names, with dashes, as `--help` shows them.

    TensorRT-LLM spells flags with underscores. That works too, since `main.py` turns typed underscores into dashes.
    """
    with_dashes = [spelling.replace("_", "-") for spelling in (f"--{name}", *aliases)]
    return list(dict.fromkeys(with_dashes))


def llm_options(config: Path | None, drafter: DrafterFlags, **flags: Any) -> dict[str, Any]:
    """Returns the options for `LLM`: those of the YAML file `config`, overridden by the flags that were given."""
    from_file = read_options(config) if config else {}
    return drafter.lay_over(override(from_file, flags))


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
