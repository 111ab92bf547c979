"""The entry point: registers the commands, and turns expected failures into one plain message."""

import logging
import sys
from typing import Annotated

import typer

import spec_exec
from spec_exec.cli.bench import bench
from spec_exec.cli.generate import generate
from spec_exec.cli.inspect import inspect
from spec_exec.cli.serve import serve
from spec_exec.errors import SpecExecError

_REMEMBERED_NOTICES = 1000

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"token_normalize_func": lambda name: name.replace("_", "-")},
)
app.command(no_args_is_help=True)(generate)
app.command(no_args_is_help=True)(inspect)
app.command(no_args_is_help=True)(serve)
app.command(no_args_is_help=True)(bench)


def _print_version(asked: bool) -> None:
    if asked:
        print(spec_exec.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Speculative decoding: same tokens, sooner."""


class _Once(logging.Filter):
    """A command may load a model more than once, and many requests may earn the same notice."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        is_new = record.getMessage() not in self._seen
        if len(self._seen) < _REMEMBERED_NOTICES:
            self._seen.add(record.getMessage())
        return is_new


def main() -> None:
    notices = logging.StreamHandler()
    notices.addFilter(_Once())
    notices.setFormatter(logging.Formatter("note: %(message)s"))
    logging.getLogger("spec_exec").addHandler(notices)
    try:
        app(prog_name="spec-exec")
    except SpecExecError as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: Out of memory. Free some, lower kv_cache_config.max_tokens, or use a smaller model.")
    finally:
        logging.getLogger("spec_exec").removeHandler(notices)


if __name__ == "__main__":
    main()
