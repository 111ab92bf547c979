"""The entry point of `spec-exec`: registers the commands, and turns expected failures into one plain message."""

import logging
import sys
from typing import Annotated

import typer

import spec_exec
from spec_exec.cli.batch import batch
from spec_exec.cli.bench import bench
from spec_exec.cli.chat import chat
from spec_exec.cli.flag_translation import TranslatingCommand
from spec_exec.cli.generate import generate
from spec_exec.cli.inspect import inspect
from spec_exec.cli.serve import serve
from spec_exec.cli.train import train
from spec_exec.errors import SpecExecError

_MAX_REMEMBERED_WARNINGS = 1000  # so that a server's memory stays bounded

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={
        "help_option_names": ["-h", "--help"],
        # TensorRT-LLM spells flags with underscores, so both spellings are accepted.
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
app.command(no_args_is_help=True)(generate)
app.command(no_args_is_help=True)(chat)
app.command(no_args_is_help=True)(batch)
app.command(no_args_is_help=True)(inspect)
app.command(no_args_is_help=True, cls=TranslatingCommand)(serve)
app.command(no_args_is_help=True)(bench)
app.command(no_args_is_help=True)(train)


def _print_version(asked: bool) -> None:
    if asked:
        print(spec_exec.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Speculative decoding: same tokens, sooner."""


class _DropRepeatedWarnings(logging.Filter):
    """A log filter that lets each distinct warning through once.

    A command may load a model more than once, and many requests may earn the same warning.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        message = record.getMessage()
        if message in self._seen:
            return False
        if len(self._seen) < _MAX_REMEMBERED_WARNINGS:
            self._seen.add(message)
        return True


def main() -> None:
    """Runs the command line. Log messages go to standard error as notes."""
    handler = logging.StreamHandler()
    handler.addFilter(_DropRepeatedWarnings())
    handler.setFormatter(logging.Formatter("note: %(message)s"))
    logger = logging.getLogger("spec_exec")
    logger.addHandler(handler)
    try:
        app(prog_name="spec-exec")
    except SpecExecError as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: Out of memory. Free some, lower kv_cache_config.max_tokens, or use a smaller model.")
    finally:
        logger.removeHandler(handler)


if __name__ == "__main__":
    main()
