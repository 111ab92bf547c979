"""The main loops of the ranks. Rank 0, the leader, relays the driver's messages to the followers, in one order.

Each link from a driver carries one session, such as the life of one model. Every rank handles its messages alike:

1. The first is a function, which the rank calls with its `Channel`. It returns the `Session`.
2. Each later one is handed to that `Session`.
3. `None` ends the session. It stands for the closing of the link.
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
from spec_exec.distributed.link import Handover, Link, encode
from spec_exec.distributed.world import World
from spec_exec.errors import RankError, SpecExecError

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 5  # for the command to report a failure, or for the ranks to finish once it has ended
_LINK_CLOSED = pickle.dumps(None)

Session = Callable[[Any], None]
"""A rank's handler for the messages of one session."""


class Channel:
    """A session's link to the driver, as any rank sees it.

    All ranks receive what the driver sends, and only rank 0's replies go back. Only rank 0 has the `link` itself.
    """

    def __init__(self, world: World, session_id: int, link: "Link | None" = None) -> None:
        self.world = world
        self.session_id = session_id
        self._link = link
        self._send_lock = threading.Lock()  # the leader's watchdog thread may send a failure at any time

    def receive(self) -> Any:
        """Waits for the driver's next message, which rank 0 also relays. Returns `None` once the driver has closed."""
        if self._link is None:
            _, data = self.world.receive_from_leader()
            return pickle.loads(data)

        try:
            data = self._link.recv_bytes()
        except (EOFError, OSError):
            data = _LINK_CLOSED
        self.world.send_to_followers((self.session_id, data))
        return pickle.loads(data)

    def send(self, message: object) -> None:
        """Sends a reply to the driver, if that is still there. On a follower, it does nothing."""
        if self._link is not None:
            with self._send_lock, suppress(OSError):
                self._link.send_bytes(encode(message))


def follow(world: World) -> int:
    """Runs a follower: handles what rank 0 relays, until that sends `None`. Returns the exit code."""
    sessions: dict[int, Session] = {}
    try:
        while (relayed := world.receive_from_leader()) is not None:
            session_id, data = relayed
            _dispatch(sessions, Channel(world, session_id), pickle.loads(data))
    except Exception as error:
        world.report_failure(_as_failure(error, world))
        time.sleep(3 * _GRACE_SECONDS)  # by then rank 0 has ended the job, unless it is stuck itself
        world.abort(1)
    return 0


class Leader:
    """Rank 0's main loop, which serves the driver's links for as long as the command runs.

    After a failure the ranks are out of step, so any failure ends the job.
    """

    def __init__(self, world: World, handover: Handover, listener: socket.socket, command: Command) -> None:
        self._world = world
        self._handover = handover
        self._listener = listener
        self._command = command
        self._channels: dict[Link, Channel] = {}
        self._is_done = threading.Event()  # set once the main thread has stopped serving
        self._failure_lock = threading.Lock()

    def run(self) -> int:
        """Serves until the command ends, then stops the followers. Returns the command's exit code."""
        watchdog = threading.Thread(target=self._watch, daemon=True)
        watchdog.start()

        sessions: dict[int, Session] = {}
        try:
            while (code := self._command.exit_code()) is None:
                self._serve_ready_links(sessions)
        except Exception as error:
            self._fail(_as_failure(error, self._world))

        self._is_done.set()
        watchdog.join()
        self._check_followers()
        self._world.send_to_followers(None)
        self._clean_up()
        return code

    def _serve_ready_links(self, sessions: dict[int, Session]) -> None:
        """Waits briefly, then accepts any new link, and handles one message from each link that has one."""
        for ready in wait([self._listener, *self._channels], _POLL_SECONDS):
            if isinstance(ready, Connection):
                self._handle_message(sessions, ready)
            else:
                self._accept_link()

    def _accept_link(self) -> None:
        with suppress(AuthenticationError, EOFError, OSError):
            link = self._handover.accept(self._listener)
            self._channels[link] = Channel(self._world, session_id=link.fileno(), link=link)

    def _handle_message(self, sessions: dict[int, Session], link: Link) -> None:
        channel = self._channels[link]
        message = channel.receive()
        _dispatch(sessions, channel, message)
        if message is None:
            del self._channels[link]
            link.close()

    def _watch(self) -> None:
        """Ends the job if a follower fails, or if the command has ended and the main thread does not finish.

        It has a thread of its own, as the main thread may be loading, or waiting for a rank that has failed.
        """
        while not self._is_done.wait(_POLL_SECONDS):
            self._check_followers()
            code = self._command.exit_code()
            if code is not None and not self._is_done.wait(_GRACE_SECONDS):
                self._abort(code)

    def _check_followers(self) -> None:
        """Ends the job if a follower has reported a failure."""
        failure = self._world.poll_failure()
        if failure is not None:
            self._fail(failure)

    def _fail(self, failure: Exception) -> NoReturn:
        """Sends a failure down every link, gives the command time to report it, and ends the job."""
        self._failure_lock.acquire()  # never released, so that only the first failure is sent
        for channel in list(self._channels.values()):
            channel.send(failure)
        code = self._command.exit_code(timeout=_GRACE_SECONDS)
        self._abort(code or 1)

    def _abort(self, code: int) -> NoReturn:
        self._clean_up()
        self._world.abort(code)

    def _clean_up(self) -> None:
        self._command.close()
        shutil.rmtree(self._handover.folder, ignore_errors=True)


def _dispatch(sessions: dict[int, Session], channel: Channel, message: Any) -> None:
    """Ends, continues or opens the channel's session with a message."""
    session_id = channel.session_id
    if message is None:
        sessions.pop(session_id, None)
    elif session_id in sessions:
        try:
            sessions[session_id](message)
        except SpecExecError as error:  # whatever it would mean on one rank, on several it ends the job
            raise RankError(str(error)) from error
    else:
        logging.getLogger("spec_exec").setLevel(logging.ERROR)  # the driver has logged each notice already
        open_session: Callable[[Channel], Session] = message
        sessions[session_id] = open_session(channel)


def _as_failure(error: Exception, world: World) -> Exception:
    """Returns the exception that the driver should raise for an error on this rank.

    One of our own errors keeps its type. Any other is printed, and becomes a `RankError` that carries its traceback.
    """
    if isinstance(error, SpecExecError):
        if world.rank == 0:
            return error
        return type(error)(f"On rank {world.rank}: {error}")

    traceback.print_exception(error)
    failure = RankError(f"Rank {world.rank} failed: {type(error).__name__}: {error}")
    failure.add_note("".join(traceback.format_exception(error)))
    return failure
