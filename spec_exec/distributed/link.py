"""The link: a local socket between the driver and rank 0. Messages are pickles, so each end must prove its key."""

import copyreg
import io
import os
import pickle
import secrets
import socket
import tempfile
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple, Self, TypeAlias

Link: TypeAlias = "Connection[Any, Any]"

VARIABLE = "SPEC_EXEC_RANKS"  # holds a `Handover`, as "size:key:folder"
_MAX_PARENT_BYTES = 75  # of the folder in which the socket's folder is made; a socket's whole path may have about 100


class Handover(NamedTuple):
    """What a driver needs to reach the ranks of one launch. It passes from parent to child in the environment."""

    size: int  # the number of ranks
    key: str  # the secret that each end of a link must prove that it knows
    folder: str  # holds the socket; only its owner can enter it

    @classmethod
    def fresh(cls, size: int) -> Self:
        """Makes a new key and a new folder, which the caller must remove."""
        is_short_enough = len(os.fsencode(tempfile.gettempdir())) <= _MAX_PARENT_BYTES
        parent = None if is_short_enough else "/tmp"
        return cls(size, key=secrets.token_hex(32), folder=tempfile.mkdtemp(prefix="spec-exec-", dir=parent))

    @classmethod
    def inherited(cls) -> Self | None:
        """Returns the handover in this process's environment, if there is one."""
        if VARIABLE not in os.environ:
            return None
        size, key, folder = os.environ[VARIABLE].split(":", maxsplit=2)
        return cls(int(size), key, folder)

    @property
    def environment(self) -> dict[str, str]:
        """The variable from which a child process inherits this handover."""
        return {VARIABLE: f"{self.size}:{self.key}:{self.folder}"}

    @property
    def address(self) -> str:
        """The socket's path."""
        return os.path.join(self.folder, "ranks")

    def listen(self) -> socket.socket:
        """Creates the socket, on rank 0."""
        return socket.create_server(self.address, family=socket.AF_UNIX)

    def accept(self, listener: socket.socket) -> Link:
        """Returns rank 0's end of the next link, once both ends have proved the key."""
        accepted, _ = listener.accept()
        link: Link = Connection(accepted.detach())
        deliver_challenge(link, self.key.encode())
        answer_challenge(link, self.key.encode())
        return link

    def connect(self) -> Link:
        """Returns the driver's end of a new link, once both ends have proved the key."""
        return Client(self.address, family="AF_UNIX", authkey=self.key.encode())


def encode(message: object) -> bytes:
    """Pickles a message. Tensors travel as NumPy arrays, which pickle many times faster, and arrive on the CPU."""
    import torch

    def reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
        return torch.from_numpy, (tensor.cpu().numpy(),)

    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {torch.Tensor: reduce_tensor}
    pickler.dump(message)
    return buffer.getvalue()
