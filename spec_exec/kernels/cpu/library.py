"""The compiled C++ library: loading it, and sending it programs of commands."""

import ctypes
import importlib.util
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from spec_exec.errors import ConfigError
from spec_exec.kernels.cpu.commands import NULL, Address, Command, encode
from spec_exec.kernels.cpu.pending import buffer_of, pending

T = TypeVar("T")

# Allocating from a template is quick, and ignores whatever default dtype and device the user has set.
_empty = torch.empty(0, dtype=torch.float32, device="cpu").new_empty

# Each C function's result type, then its argument types.
_SIGNATURES = {
    "spec_exec_isa_name": (ctypes.c_char_p, ctypes.c_int),
    "spec_exec_create": (ctypes.c_void_p, ctypes.c_int, ctypes.c_int),
    "spec_exec_destroy": (None, ctypes.c_void_p),
    "spec_exec_run": (ctypes.c_char_p, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64),
}


def load(path: str | None = None) -> ctypes.CDLL:
    """Loads the library at `path`, or else the installed one. Raises `OSError` if it is missing or cannot be loaded."""
    if path is None:
        spec = importlib.util.find_spec("spec_exec.kernels.cpu._native")
        if spec is None:
            raise OSError("they were not compiled at installation")
        path = spec.origin
    native = ctypes.CDLL(path)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(native, name)
        function.restype = result
        function.argtypes = arguments
    return native


def runnable_isas(native: ctypes.CDLL) -> list[str]:
    """Returns the names of the compiled instruction sets that this processor has, best first."""
    names: list[str] = []
    while name := native.spec_exec_isa_name(len(names)):
        names.append(name.decode())
    return names


@dataclass(slots=True)
class Program:
    """Encoded commands in order, with any calls to Python between them, and all that their addresses point into."""

    # Each segment is some commands, and the call that follows them. `commands` come after the last segment.
    segments: list[tuple[bytes, Callable[[], None]]] = field(default_factory=list)
    commands: bytearray = field(default_factory=bytearray)
    held: list[Tensor] = field(default_factory=list)
    buffer_bytes: int = 0  # the size of the buffers that were allocated for outputs


class Runtime:
    """A C++ thread pool, and the program that is being built for it.

    A command runs as soon as it is submitted, except within `queue`, which collects commands into one program. That
    runs in one call, without the GIL. Taking the GIL back can cost a whole switch interval when another thread is
    busy, so a forward pass should do it a few times, not once per kernel.
    """

    def __init__(self, native: ctypes.CDLL, isa: str | None, num_threads: int) -> None:
        isas = runnable_isas(native)
        self.isa = isa or isas[0]
        if self.isa not in isas:
            raise ConfigError(f"SPEC_EXEC_CPU_ISA={isa} cannot run here. Unset it, or choose from {', '.join(isas)}.")

        self._handle = native.spec_exec_create(isas.index(self.isa), num_threads)
        if not self._handle:
            raise ConfigError(f"The system refused to start {num_threads} threads. Lower num_threads.")
        finalizer = weakref.finalize(self, native.spec_exec_destroy, self._handle)
        finalizer.atexit = False  # a step may still be running when the interpreter exits
        self._run = native.spec_exec_run

        self.is_queueing = False
        self._program = Program()
        # The buffers that the pass being queued has dropped, by shape and dtype.
        self._free_lists: defaultdict[tuple[tuple[int, ...], torch.dtype], list[Tensor]] = defaultdict(list)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns an uninitialised output, which is a `PendingTensor` while commands are being queued.

        It then reuses a buffer that the pass has dropped, if there is one, since that is still in the CPU's cache.
        """
        if not self.is_queueing:
            return _empty(shape, dtype=dtype)
        free_list = self._free_lists[shape, dtype]
        if free_list:
            buffer = free_list.pop()
        else:
            buffer = _empty(shape, dtype=dtype)
            self._program.buffer_bytes += buffer.nbytes
        return pending(buffer, free_list)

    def address(self, tensor: Tensor | None) -> Address:
        """Returns the address of a tensor that this back end made, and keeps it alive for the program."""
        if tensor is None:
            return NULL
        tensor = buffer_of(tensor)
        self._program.held.append(tensor)
        return Address(tensor.data_ptr())

    def checked_address(self, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> Address:
        """Returns the address of a caller's tensor and keeps it alive, after checking its dtype, shape and layout."""
        if tensor is None:
            return NULL
        tensor = buffer_of(tensor)
        if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_cpu or not tensor.is_contiguous():
            raise ValueError(
                f"a kernel needs a contiguous CPU tensor of {dtype} {list(shape)}, "
                f"but got {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
            )
        self._program.held.append(tensor)
        return Address(tensor.data_ptr())

    def submit(self, command: Command) -> None:
        """Runs a command, or queues it."""
        program = self._program
        program.commands += encode(command)
        if not self.is_queueing:
            self._program = Program()
            self.run(program)

    def submit_python(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """Calls `function` on the tensors, or queues that call. Either way it gets real tensors, with their values."""
        call = partial(function, *map(buffer_of, tensors))
        if self.is_queueing:
            self._program.segments.append((bytes(self._program.commands), call))
            self._program.commands.clear()
        else:
            call()

    def queue(self, function: Callable[[], T]) -> tuple[T, Program]:
        """Calls `function`, and returns its result and the program of all that it submitted, which has not yet run."""
        self.is_queueing = True
        try:
            return function(), self._program
        finally:
            self.is_queueing = False
            self._program = Program()
            self._free_lists.clear()

    def run(self, program: Program) -> None:
        for commands, call in program.segments:
            self._run_commands(commands)
            call()
        self._run_commands(bytes(program.commands))

    def _run_commands(self, commands: bytes) -> None:
        error = self._run(self._handle, commands, len(commands))
        if error:
            raise RuntimeError(f"C++ kernels: {error.decode()}")
