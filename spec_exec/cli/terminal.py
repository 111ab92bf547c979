"""What commands write to a terminal: status lines, and text that cannot control the terminal."""

import os
import sys

# A terminal acts on the C0 and C1 control characters. Of those, only the newline and the tab are text.
_CONTROL_CODES = [code for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"]
# A carriage return is dropped, since it mostly comes before a newline, and alone it would overwrite the line.
_SPELLINGS = {code: f"\\x{code:02x}" for code in _CONTROL_CODES} | {ord("\r"): ""}


def escape_controls(text: str) -> str:
    r"""Returns the text with each control character spelt out, such as `\x1b`.

    It works on single characters, so a sequence that a stream splits in two cannot get past it.
    """
    return text.translate(_SPELLINGS)


def wants_colour() -> bool:
    """Returns whether standard output is a terminal whose user has not turned colours off."""
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def print_status(line: str) -> None:
    """Prints a line to standard error, which leaves standard output to the results alone."""
    print(escape_controls(line), file=sys.stderr, flush=True)


def announce_loading(model: object) -> None:
    """Says that a model is being loaded. Commands call it before they import torch, which takes seconds."""
    print_status(f"Loading {model}...")
