"""The local socket between a program and rank 0. Messages are pickles, so each end must first prove its key."""

import copyreg
import io
import os
import pickle
import secrets
import socket
import tempfile
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple, Self

VARIABLE = "SPEC_EXEC_RANKS"
_LONGEST_PARENT = 75  # bytes; a socket's whole path may have about 100


class Handover(NamedTuple):
    """How to reach the ranks of one launch. It travels in the environment."""

    size: int
    key: str
    folder: str  # only its owner can enter it

    @classmethod
    def fresh(cls, size: int) -> Self:
        parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_PARENT else "/tmp"
        return cls(size, secrets.token_hex(32), tempfile.mkdtemp(prefix="spec-exec-", dir=parent))

    @classmethod
    def inherited(cls) -> Self | None:
        if VARIABLE not in os.environ:
            return None
        size, key, folder = os.environ[VARIABLE].split(":", 2)
        return cls(int(size), key, folder)

    @property
    def environment(self) -> dict[str, str]:
        return {VARIABLE: ":".join(map(str, self))}

    @property
    def address(self) -> str:
        return os.path.join(self.folder, "ranks")

    def listen(self) -> socket.socket:
        return socket.create_server(self.address, family=socket.AF_UNIX)

    def accept(self, listener: socket.socket) -> "Connection[Any, Any]":
        link: Connection[Any, Any] = Connection(listener.accept()[0].detach())
        deliver_challenge(link, self.key.encode())
        answer_challenge(link, self.key.encode())
        return link

    def connect(self) -> "Connection[Any, Any]":
        return Client(self.address, "AF_UNIX", self.key.encode())


def encode(message: object) -> bytes:
    """Tensors travel as arrays, which pickle many times faster, and arrive on the CPU."""
    import torch

    pickler = pickle.Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: lambda x: (torch.from_numpy, (x.cpu().numpy(),))}
    pickler.dump(message)
    return buffer.getvalue()
