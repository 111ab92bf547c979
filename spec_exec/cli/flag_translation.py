"""Rewrites a command line of `vllm serve` or `trtllm-serve` into the flags that `spec-exec serve` declares."""

import json
import logging
from collections import deque
from collections.abc import Collection
from typing import Any

from typer.core import TyperCommand

from spec_exec.cli.flag_rules import SWITCH_OFF, SWITCH_ON, Ignored, Refused, Rule, Speculative, Translation
from spec_exec.cli.foreign_flags import RULES
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

_SPECULATIVE_CONFIG = ("--speculative-config", "-sc")


class TranslatingCommand(TyperCommand):
    """A command that also takes the flags in `RULES`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if each.param_type_name == "option"]
        with_a_value = [name for option in options if not getattr(option, "is_flag", False) for name in option.opts]
        return super().parse_args(ctx, translate(args, with_a_value))


def translate(args: list[str], own_flags_with_a_value: Collection[str]) -> list[str]:
    """Returns the arguments with each foreign flag replaced as its rule says. Those without effect get one notice."""
    translation = Translation()
    remaining = deque(args)
    has_model = False
    while remaining and remaining[0] != "--":
        word = remaining.popleft()
        flag, equals_sign, attached_value = word.partition("=")
        name = flag.replace("_", "-")
        rule = _find_rule(name)

        if name == "--model":  # vLLM's older way to name it
            translation.words += [attached_value] if equals_sign else _pop_values(flag, remaining, takes_several=False)
            has_model = True
        elif rule is None:
            translation.words.append(word)
            if name in own_flags_with_a_value and not equals_sign and remaining:
                translation.words.append(remaining.popleft())
            has_model = has_model or not word.startswith("-")
        elif rule.is_switch:
            if equals_sign:
                raise ConfigError(f"{flag}: takes no value; give it alone, or with no- before its name.")
            rule.apply(flag, [SWITCH_ON if name in RULES else SWITCH_OFF], translation)
        else:
            # vLLM's lists are several words. Until the model has been named, a second word is the model.
            values = [attached_value] if equals_sign else _pop_values(flag, remaining, takes_several=has_model)
            rule.apply(flag, values, translation)

    if translation.ignored:
        logger.warning("These flags of other servers have no effect here: %s.", ", ".join(translation.ignored))
    # These assignments come first, so that the user's own `--set` outranks them.
    assignments = [f"--set={assignment}" for assignment in translation.assignments]
    return [*assignments, *_speculation_words(translation), *translation.words, *remaining]


def _find_rule(name: str) -> Rule | None:
    """Returns the rule for a flag, also in vLLM's forms `--no-SWITCH` and `--FLAG.KEY`, or None if it has none."""
    if name in RULES:
        return RULES[name]
    if name.startswith("--no-"):
        rule = RULES.get("--" + name.removeprefix("--no-"))
        return rule if rule is not None and rule.is_switch else None

    section, _, key = name.partition(".")
    if section in _SPECULATIVE_CONFIG and key:
        return Speculative(key.replace("-", "_"), _json_or_text)
    rule = RULES.get(section)
    return rule if isinstance(rule, Ignored | Refused) and not rule.is_switch else None


def _pop_values(flag: str, remaining: deque[str], takes_several: bool) -> list[str]:
    """Removes and returns a flag's value, and with `takes_several` all further words up to the next flag."""
    if not remaining:
        raise ConfigError(f"{flag}: needs a value.")
    values = [remaining.popleft()]
    while takes_several and remaining and not remaining[0].startswith("-"):
        values.append(remaining.popleft())
    return values


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _speculation_words(translation: Translation) -> list[str]:
    """Returns one `--speculative-config` for the keys of it that were given as flags of their own."""
    if not translation.speculation:
        return []
    if any(word.partition("=")[0].replace("_", "-") in _SPECULATIVE_CONFIG for word in translation.words):
        keys = ", ".join(translation.speculation)
        raise ConfigError(f"--speculative-config: is given both as JSON and key by key; move {keys} into the JSON.")
    return ["--speculative-config", json.dumps(translation.speculation)]
