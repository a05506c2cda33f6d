"""Finding the daemon and talking to it. Nothing heavy is imported, so that commands start fast."""

import contextlib
import json
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from inline.errors import BadInputError, InlineError

SOCKET_NAME = "control.sock"
# An abstract name belongs to one network namespace, as the chains and the queues do.
INFO_SOCKET = "\0inline-gateway"
# Where the daemon takes commands when its `state_dir` is full or read-only.
DISKLESS_NAME = "\0inline-gateway-control"
CREDENTIALS = struct.Struct("iII")
ANSWER_SECONDS = 60
INFO_SECONDS = 2


class NotRunningError(InlineError):
    """No daemon listens there."""


class DaemonInfo(NamedTuple):
    """What the daemon of this network namespace says of itself. A stopped one gives only its `pid`."""

    pid: int
    state_dir: Path | None
    rules_file: Path | None


@contextlib.contextmanager
def socket_address(state_dir: Path) -> Iterator[str]:
    """A name for the control socket that fits a socket address, however long the folder's path is."""
    folder = os.open(state_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET_NAME}"
    finally:
        os.close(folder)


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The process id and the user id at the other end."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
    pid, uid, _ = CREDENTIALS.unpack(raw)
    return pid, uid


def is_trusted(uid: int) -> bool:
    return uid in (0, os.geteuid())


def ask(
    state_dir: Path, command: str, *, patience: float = ANSWER_SECONDS, **arguments: Any
) -> dict[str, Any]:
    """Send one command and return its result. A refusal is raised as the error that the daemon raised."""
    path = Path(state_dir) / SOCKET_NAME
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(patience)
            _connect(connection, Path(state_dir))
            connection.sendall(json.dumps({"command": command, "arguments": arguments}).encode() + b"\n")
            answer = _read_answer(connection)
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        raise NotRunningError(f"Inline is not running: nothing listens on {path}") from None
    except PermissionError:
        raise InlineError(f"only root may open {path}; try sudo") from None
    except (TimeoutError, BlockingIOError):
        raise InlineError(f"the daemon at {path} did not answer in {patience:g} s") from None
    except (OSError, ValueError):
        raise InlineError(f"the daemon at {path} went away before it answered") from None
    if "error" in answer:
        raise (BadInputError if answer["bad_input"] else InlineError)(answer["error"])
    result: dict[str, Any] = answer["result"]
    return result


def _connect(connection: socket.socket, state_dir: Path) -> None:
    try:
        with socket_address(state_dir) as address:
            connection.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        daemon = running_daemon()
        if not (daemon and daemon.state_dir == state_dir.absolute()):
            raise
        connection.connect(DISKLESS_NAME)
        if peer_of(connection)[0] != daemon.pid:
            raise
        if os.geteuid() not in (0, peer_of(connection)[1]):
            raise PermissionError from None


def running_daemon() -> DaemonInfo | None:
    """The daemon of this network namespace. Anyone can take an abstract name, so only root is believed."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(INFO_SECONDS)
        try:
            connection.connect(INFO_SOCKET)
        except OSError:
            return None
        pid, uid = peer_of(connection)
        if not is_trusted(uid):
            return None
        try:
            answer = _read_answer(connection)
        except (OSError, ValueError):
            return DaemonInfo(pid, None, None)
    return DaemonInfo(pid, Path(answer["state_dir"]), Path(answer["rules_file"]))


def _read_answer(connection: socket.socket) -> dict[str, Any]:
    with connection.makefile("rb") as stream:
        answer: dict[str, Any] = json.loads(stream.readline())
    return answer
