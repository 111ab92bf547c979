"""What the ranks do. Rank 0 runs the user's command, and passes what that sends to all ranks, in one order.

Each link is a session. Its first message is an `Opener`, and every rank hands the others to what that returns.
"""

import logging
import pickle
import shutil
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from spec_exec.distributed.command import Command
from spec_exec.distributed.link import Handover, encode
from spec_exec.distributed.world import World
from spec_exec.errors import RankError, SpecExecError

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5  # for the command to report a failure, or for the ranks to finish once it has ended
_CLOSED = pickle.dumps(None)


class Channel:
    """A session's link, as every rank sees it: all get what it sends, and only rank 0's replies go back."""

    def __init__(self, world: World, key: int, link: "Connection[Any, Any] | None" = None) -> None:
        self.world = world
        self.key = key
        self._link = link
        self._sending = threading.Lock()

    def receive(self) -> Any:
        """`None` once the other end has closed."""
        if self._link is None:
            return pickle.loads(self.world.listen()[1])
        try:
            data = self._link.recv_bytes()
        except (EOFError, OSError):
            data = _CLOSED
        self.world.tell((self.key, data))
        return pickle.loads(data)

    def send(self, message: object) -> None:
        if self._link is not None:
            with self._sending, suppress(OSError):
                self._link.send_bytes(encode(message))


Session = Callable[[Any], None]
Opener = Callable[[Channel], Session]


def follow(world: World) -> int:
    """The life of every rank but the first."""
    sessions: dict[int, Session] = {}
    try:
        while (order := world.listen()) is not None:
            _deliver(sessions, Channel(world, order[0]), pickle.loads(order[1]))
    except Exception as error:
        world.report(_explained(error, world))
        time.sleep(3 * _GRACE_SECONDS)  # by then rank 0 has ended the job, if it is well
        world.abort(1)
    return 0


class Leader:
    """The life of rank 0. After a failure the ranks are out of step, so any failure ends the job."""

    def __init__(self, world: World, handover: Handover, listener: socket.socket, command: Command) -> None:
        self._world = world
        self._handover = handover
        self._listener = listener
        self._command = command
        self._channels: dict[Connection[Any, Any], Channel] = {}
        self._is_done = threading.Event()
        self._ending = threading.Lock()

    def run(self) -> int:
        """Returns the command's exit code."""
        (watcher := threading.Thread(target=self._watch, daemon=True)).start()
        sessions: dict[int, Session] = {}
        try:
            while (code := self._command.exit_code()) is None:
                self._serve(sessions)
        except Exception as error:
            self._fail(_explained(error, self._world))
        self._is_done.set()
        watcher.join()
        if failure := self._world.reported_failure():
            self._fail(failure)
        self._world.tell(None)
        self._clean_up()
        return code

    def _serve(self, sessions: dict[int, Session]) -> None:
        for ready in wait([self._listener, *self._channels], _POLL_SECONDS):
            if not isinstance(ready, Connection):
                with suppress(AuthenticationError, EOFError, OSError):
                    link = self._handover.accept(self._listener)
                    self._channels[link] = Channel(self._world, link.fileno(), link)
                continue
            channel = self._channels[ready]
            _deliver(sessions, channel, message := channel.receive())
            if message is None:
                del self._channels[ready]
                ready.close()

    def _watch(self) -> None:
        """On a thread of its own, as the other may be loading, or waiting for a rank that has failed."""
        while not self._is_done.wait(_POLL_SECONDS):
            if failure := self._world.reported_failure():
                self._fail(failure)
            if (code := self._command.exit_code()) is not None and not self._is_done.wait(_GRACE_SECONDS):
                self._abort(code)

    def _fail(self, failure: Exception) -> NoReturn:
        self._ending.acquire()  # for good: only the first failure is told
        for channel in list(self._channels.values()):
            channel.send(failure)
        self._abort(self._command.exit_code(_GRACE_SECONDS) or 1)

    def _abort(self, code: int) -> NoReturn:
        self._clean_up()
        self._world.abort(code)

    def _clean_up(self) -> None:
        self._command.close()
        shutil.rmtree(self._handover.folder, ignore_errors=True)


def _deliver(sessions: dict[int, Session], channel: Channel, message: Any) -> None:
    if message is None:
        sessions.pop(channel.key, None)
    elif channel.key in sessions:
        try:
            sessions[channel.key](message)
        except SpecExecError as error:  # whatever it would mean on one rank, here it is the end
            raise RankError(str(error)) from error
    else:
        logging.getLogger("spec_exec").setLevel(logging.ERROR)  # the program has given each notice already
        sessions[channel.key] = message(channel)


def _explained(error: Exception, world: World) -> Exception:
    if isinstance(error, SpecExecError):
        return type(error)(f"On rank {world.rank}: {error}") if world.rank else error
    traceback.print_exception(error)
    failure = RankError(f"Rank {world.rank} failed: {type(error).__name__}: {error}")
    failure.add_note("".join(traceback.format_exception(error)))
    return failure
