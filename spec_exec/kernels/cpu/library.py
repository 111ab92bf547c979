"""Loads the compiled library, and sends it programs of commands (see `csrc/commands.h`)."""

import ctypes
import importlib.util
import itertools
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from spec_exec.errors import ConfigError
from spec_exec.kernels.formats import INT8, WeightFormat

T = TypeVar("T")


class Command:
    """The wire format of one struct in `commands.h`: P is a pointer, q an integer, d a double."""

    def __init__(self, opcode: int, fields: str) -> None:
        self.header = struct.pack("qq", opcode, struct.calcsize(fields))
        self.pack = struct.Struct(fields).pack


_KV_CACHE = "2P6q"
LINEAR = Command(0, "7P6qd")
RMS_NORM = Command(1, "3P2qd")
ROTARY = Command(2, "3P2qd")
ROPE_AND_CACHE = Command(3, "6P3qd" + _KV_CACHE)
ATTENTION = Command(4, "8P6qd" + _KV_CACHE)
FILTER_LOGITS = Command(5, "6P2q")
GUMBEL_ARGMAX = Command(6, "4P2q")
READ_MEMORY = Command(7, "P3q")
BANK_LINEAR = Command(8, "7P6qd" + "P5q")
ROUTE = Command(9, "4P7qd")
MIX = Command(10, "4P3q")
CACHE_LATENT = Command(11, "8P2qd" + _KV_CACHE)
TOP_SHARE = Command(12, "5P2q")

FORMATS: dict[torch.dtype | WeightFormat, int] = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, INT8: 3}

# Allocating from a template is quick, and ignores whatever default dtype and device the user has set.
_empty = torch.empty(0, dtype=torch.float32, device="cpu").new_empty

_SIGNATURES = {  # the result, then the arguments
    "spec_exec_isa_name": (ctypes.c_char_p, ctypes.c_int),
    "spec_exec_create": (ctypes.c_void_p, ctypes.c_int, ctypes.c_int),
    "spec_exec_destroy": (None, ctypes.c_void_p),
    "spec_exec_run": (ctypes.c_char_p, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64),
}


def load(path: str | None = None) -> ctypes.CDLL:
    """Raises `OSError` if the library was not built, or cannot be loaded."""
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
    """The compiled instruction sets that this processor has, best first."""
    return [name.decode() for name in itertools.takewhile(bool, map(native.spec_exec_isa_name, itertools.count()))]


@dataclass(slots=True)
class Program:
    """Commands, and everything that their addresses point into."""

    commands: bytearray = field(default_factory=bytearray)
    head: list[tuple[bytes, Callable[[], None]]] = field(
        default_factory=list
    )  # earlier commands, and Python after them
    held: list[object] = field(default_factory=list)
    buffer_bytes: int = 0


class Runtime:
    """A thread pool, and the program being queued for it.

    A program runs in one call, without the GIL. Taking the GIL back can cost a whole switch interval when
    another thread is busy, so a forward pass should do that a few times, not once per kernel.
    """

    def __init__(self, native: ctypes.CDLL, isa: str | None, num_threads: int) -> None:
        isas = runnable_isas(native)
        self.isa = isa or isas[0]
        if self.isa not in isas:
            raise ConfigError(f"SPEC_EXEC_CPU_ISA={isa} cannot run here. Unset it, or choose from {', '.join(isas)}.")
        self._handle = native.spec_exec_create(isas.index(self.isa), num_threads)
        if not self._handle:
            raise ConfigError(f"The system refused to start {num_threads} threads. Lower num_threads.")
        weakref.finalize(self, native.spec_exec_destroy, self._handle).atexit = False  # a step may still be running
        self._run = native.spec_exec_run
        self._program = Program()
        self._spare: defaultdict[object, list[Tensor]] | None = None  # buffers by shape and dtype, while queueing

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        """An output. Within a program it takes the place of one that was dropped, which is still in the cache."""
        if self._spare is None:
            return _empty(shape, dtype=dtype)
        if spare := self._spare[shape, dtype]:
            buffer = spare.pop()
        else:
            buffer = _empty(shape, dtype=dtype)
            self._program.buffer_bytes += buffer.nbytes
        output = buffer.detach()
        weakref.finalize(output, spare.append, buffer)  # commands run in order, so all that read it come first
        return output

    def pointer(self, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int:
        """The address of a checked tensor, which the program keeps alive; 0 for `None`."""
        if tensor is None:
            return 0
        if tensor.dtype is not dtype or tensor.shape != shape or not tensor.is_cpu or not tensor.is_contiguous():
            raise ValueError(
                f"a kernel needs a contiguous CPU tensor of {dtype} {list(shape)}, "
                f"but got {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}"
            )
        self._program.held.append(tensor.untyped_storage())
        return tensor.data_ptr()

    def submit(self, command: Command, output: Tensor, owner: object, *fields: float) -> Tensor:
        """Runs or queues a command that fills `output`. `owner` holds memory whose address `pointer` did not give."""
        program = self._program
        program.commands += command.header + command.pack(*fields)
        program.held += output.untyped_storage(), owner
        if self._spare is None:
            self._program = Program()
            self.run(program)
        return output

    def interrupt(self, call: Callable[[], None]) -> None:
        """Makes or queues a call to Python."""
        if self._spare is None:
            call()
        else:
            self._program.head.append((bytes(self._program.commands), call))
            self._program.commands.clear()

    def queue(self, calls: Callable[[], T]) -> tuple[T, Program]:
        """Makes the calls, and returns the program that fills their outputs."""
        self._spare = defaultdict(list)
        try:
            return calls(), self._program
        finally:
            self._program = Program()
            self._spare = None

    def run(self, program: Program) -> None:
        for commands, call in program.head:
            self._run_commands(commands)
            call()
        self._run_commands(bytes(program.commands))

    def _run_commands(self, commands: bytes) -> None:
        if error := self._run(self._handle, commands, len(commands)):
            raise RuntimeError(f"C++ kernels: {error.decode()}")
