"""The life of a server's process: it loads the model and serves it, or only rehearses that for `--dry-run`."""

import gc
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spec_exec import host
from spec_exec.cli.terminal import announce_loading, print_status
from spec_exec.config.llm_args import LlmArgs
from spec_exec.config.server import ServerArgs
from spec_exec.errors import ConfigError, SpecExecError

if TYPE_CHECKING:
    from spec_exec.executor.startup.summary import RunSummary

# A step gives up the GIL at each of its hundreds of kernels. Beside a busy worker thread it waits this long to get it
# back every time, which at Python's default of 5 ms makes a step take seconds.
_GIL_SWITCH_SECONDS = 0.0001
_EXIT_SECONDS = 30  # after the drain; more than the executor takes to give up on a hung step and end its ranks


def run(args: ServerArgs, options: dict[str, Any], log_level: str, report_addr: Path | None) -> None:
    """Loads the model that `options` describes, and serves it until a signal arrives or the executor stops."""
    _check_writable(report_addr)
    announce_loading(options["model"])

    # These are slow to import, so only once the flags are checked.
    from spec_exec.executor import PyExecutor
    from spec_exec.serve.server import DrainingServer, bind, listen
    from spec_exec.serve.service import Service

    # The port is bound first, so that one in use is reported before the model is loaded.
    with bind(args) as listener, PyExecutor(options) as executor, _logging_requests():
        service = Service(executor, args)
        with suppress(ConfigError):  # a tokenizer that cannot serve grammars matters only to requests that have one
            executor.prepare_guided_decoding()
        server = DrainingServer(service, log_level)
        # uvicorn takes the signal over while it runs, and raises it again once it has drained.
        signal.signal(signal.SIGTERM, server.handle_exit)
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        gc.freeze()  # a full collection stops every thread, and need not visit the libraries' objects
        listen(listener, args)

        address = _bound_address(listener)
        if report_addr is not None:
            _write_atomically(report_addr, address)
        description = _describe(executor.args, executor.summary, executor.status().kv_pages_total)
        print(f"Running {description}.", file=sys.stderr)
        speculation = getattr(executor.args.speculative_config, "decoding_type", "none")
        print(f"Serving {service.model_name} at http://{address}; speculation: {speculation}", file=sys.stderr)

        server.run([listener])

        reason = executor.status().stopped_because
        _exit_after(_EXIT_SECONDS, status=0 if reason is None else 1)
        if reason is not None:
            raise SpecExecError(f"The server has lost its executor: {reason}")


def rehearse(args: ServerArgs, options: dict[str, Any], report_addr: Path | None) -> None:
    """Goes through start-up as far as it can without loading weights, and prints what would run."""
    _check_writable(report_addr)
    print_status(f"Checking {options['model']}...")

    from spec_exec.executor.startup.args import parse_args
    from spec_exec.executor.startup.build_executor import prepare
    from spec_exec.executor.startup.summary import RunSummary
    from spec_exec.serve.server import bind
    from spec_exec.serve.templates import Templates

    bind(args).close()
    resolved = prepare(parse_args(options)).resolved
    capacity = resolved.capacity()
    capacity.announce()
    Templates(resolved.tokenizer, args, resolved.args)  # which checks --chat_template

    llm_args = resolved.args.model_copy(update={"max_seq_len": capacity.max_seq_len})
    summary = RunSummary.of(resolved, cache_bytes=capacity.total_bytes)
    print(f"Would run {_describe(llm_args, summary, capacity.num_pages)}.")
    print(f"Would listen on {args.host}:{args.port}.")


def _exit_after(seconds: float, status: int) -> None:
    """Ends the process if it is still there by then. Python would wait for a worker that is deep in some template."""
    timer = threading.Timer(seconds, os._exit, [status])
    timer.daemon = True
    timer.start()


def _describe(args: LlmArgs, summary: "RunSummary", num_kv_pages: int) -> str:
    """Returns the start line, from the model's name on: its context, KV cache, kernels and drafter."""
    kv_tokens = num_kv_pages * args.kv_cache_config.tokens_per_block
    kv_size = host.format_bytes(summary.cache_bytes)
    if args.tensor_parallel_size > 1:
        kv_size += " on each rank"
    sizes = f"a context of {args.max_seq_len} tokens; a KV cache of {kv_tokens} tokens ({kv_size})"
    return f"{args.model}: {sizes}; {summary}"


@contextmanager
def _logging_requests() -> Iterator[None]:
    """Sends the request log to standard output. Notes go to standard error, so JSON lines stay apart from them."""
    logger = logging.getLogger("spec_exec.requests")
    handler = logging.StreamHandler(sys.stdout)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.propagate = True
        logger.removeHandler(handler)


def _bound_address(listener: socket.socket) -> str:
    """Returns the socket's `host:port`, as it is written in a URL."""
    address, port = listener.getsockname()[:2]
    is_ipv6 = ":" in address
    return f"[{address}]:{port}" if is_ipv6 else f"{address}:{port}"


def _check_writable(report_addr: Path | None) -> None:
    """Raises `ConfigError` now if `--report_addr` could not be written once the model is loaded."""
    if report_addr is None:
        return
    if not report_addr.parent.is_dir():
        raise ConfigError(f"--report_addr: the folder {report_addr.parent} does not exist. Create it.")
    if report_addr.is_dir():
        raise ConfigError(f"--report_addr: {report_addr} is a folder. Name a file.")
    with _explaining_write_errors(report_addr):
        tempfile.TemporaryFile(dir=report_addr.parent).close()


def _write_atomically(report_addr: Path, text: str) -> None:
    """Writes the file so that a process which waits for it never reads it half written."""
    partial = report_addr.with_name(f".{report_addr.name}.partial")
    with _explaining_write_errors(report_addr):
        partial.write_text(text)
        partial.replace(report_addr)


@contextmanager
def _explaining_write_errors(report_addr: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"--report_addr: cannot write {report_addr}: {error.strerror}. Choose another.") from None
