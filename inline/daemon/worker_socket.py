"""The socket between the supervisor and one worker.

Commands go down as pickles, because they carry `Rules`. Messages come up as JSON, so that a worker,
which reads hostile bytes with few privileges, cannot make the supervisor run code.
"""

import asyncio
import contextlib
import json
import pickle
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

from inline.child import LENGTH

MAX_MESSAGE_BYTES = 16 << 20
READ_BYTES = 1 << 16

Message = dict[str, Any]


class Command(NamedTuple):
    name: str
    arguments: dict[str, Any]
    ticket: int | None = None  # set if an answer is wanted, which carries it back


async def read_message(reader: asyncio.StreamReader) -> Message | None:
    """The worker's next message, or None once it is gone or makes no sense."""
    try:
        (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        message = json.loads(await reader.readexactly(size)) if size <= MAX_MESSAGE_BYTES else None
    except (asyncio.IncompleteReadError, OSError, ValueError):
        return None
    return message if isinstance(message, dict) else None


def wait_for_command(connection: socket.socket) -> Command:
    """Block for one command, and leave the next unread."""

    def exactly(size: int) -> bytes:
        if len(received := connection.recv(size, socket.MSG_WAITALL)) < size:
            raise ConnectionResetError
        return received

    command: Command = pickle.loads(exactly(*LENGTH.unpack(exactly(LENGTH.size))))
    return command


class Uplink:
    """The worker's end. Nothing here blocks; each method raises ConnectionError if the supervisor is gone."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._incoming = bytearray()
        self._outgoing = bytearray()

    def fileno(self) -> int:
        return self._connection.fileno()

    def receive(self) -> Iterator[Command]:
        """The commands that have arrived whole."""
        with contextlib.suppress(BlockingIOError):
            if not (received := self._connection.recv(READ_BYTES)):
                raise ConnectionResetError
            self._incoming += received
        while len(self._incoming) >= LENGTH.size:
            end = LENGTH.size + LENGTH.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                return
            command = pickle.loads(self._incoming[LENGTH.size : end])
            del self._incoming[:end]
            yield command

    def send(self, message: Message) -> None:
        body = json.dumps(message, separators=(",", ":")).encode()
        self._outgoing += LENGTH.pack(len(body)) + body
        self.flush()

    def flush(self) -> bool:
        """Whether all has been sent. Until it has, the caller holds back whatever nobody asked for."""
        if self._outgoing:
            try:
                del self._outgoing[: self._connection.send(self._outgoing)]
            except BlockingIOError:
                return False
        return not self._outgoing
