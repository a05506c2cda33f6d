"""The control socket: one line of JSON in, one line out, for root alone."""

import asyncio
import contextlib
import errno
import inspect
import json
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from inline.daemon.control_client import (
    DISKLESS_NAME,
    INFO_SOCKET,
    SOCKET_NAME,
    is_trusted,
    peer_of,
    running_daemon,
    socket_address,
)
from inline.errors import BadInputError, InlineError
from inline.files import DISK_FAULTS
from inline.text import printable

Handler = Callable[..., Awaitable[dict[str, Any]]]

PATIENCE_SECONDS = 10

log = logging.getLogger(__name__)


class NamespaceClaim:
    """Keeps a second daemon away from this network namespace's chains, and tells commands where we are."""

    def __init__(self, describe: Callable[[], dict[str, str]]) -> None:
        self._describe = describe
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    def __enter__(self) -> None:
        try:
            self._listener.bind(INFO_SOCKET)
        except OSError:
            if other := running_daemon():
                self._listener.close()
                raise InlineError(
                    f"Inline is already running on this host, as process {other.pid};"
                    " use `inline reload` to change its rules"
                ) from None
            # Any user can take the name, and that must not keep the gateway unprotected.
            log.warning("another program holds the socket name @%s; commands need --rules", INFO_SOCKET[1:])
            return
        self._listener.listen(socket.SOMAXCONN)
        asyncio.get_running_loop().add_reader(self._listener, self._answer)

    def __exit__(self, *_: object) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()

    def _answer(self) -> None:
        with contextlib.suppress(OSError), self._listener.accept()[0] as connection:
            connection.send(json.dumps(self._describe()).encode() + b"\n", socket.MSG_DONTWAIT)


class ControlServer:
    def __init__(self, state_dir: Path, handlers: Mapping[str, Handler]) -> None:
        self._state_dir = state_dir
        self._handlers = handlers
        self._server: asyncio.Server | None = None
        self._diskless: asyncio.Server | None = None

    async def __aenter__(self) -> None:
        try:
            await self._open()
        except OSError as error:
            problem = f"gateway.state_dir: cannot use {self._state_dir}: {error.strerror}"
            if error.errno not in DISK_FAULTS:
                raise InlineError(problem) from None
            log.error("%s; packets are judged, but nothing can be stored until that is put right", problem)
            with contextlib.suppress(OSError):  # any user can take the name
                self._diskless = await asyncio.start_unix_server(self._serve, DISKLESS_NAME)

    async def __aexit__(self, *_: object) -> None:
        if self._diskless:
            self._diskless.close()
        if self._server:
            with contextlib.suppress(OSError):
                (self._state_dir / SOCKET_NAME).unlink()
            self._server.close()
        self._server = self._diskless = None

    async def keep_open(self) -> None:
        """Open the socket if a full disk prevented it, or if somebody has deleted it."""
        with contextlib.suppress(OSError, InlineError):
            if not (self._server and (self._state_dir / SOCKET_NAME).is_socket()):
                await self._open()
                log.info("opened the control socket in %s", self._state_dir)

    async def _open(self) -> None:
        self._state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._is_answered():
            raise InlineError(
                f"gateway.state_dir: another Inline is using {self._state_dir}; give each its own folder"
            )
        with contextlib.ExitStack() as on_failure, socket_address(self._state_dir) as address:
            listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            Path(address).unlink(missing_ok=True)
            os.fchmod(listener.fileno(), 0o600)  # the file takes this mode, so it is never open to others
            listener.bind(address)
            on_failure.pop_all()
        if self._server:
            self._server.close()
        self._server = await asyncio.start_server(self._serve, sock=listener)

    def _is_answered(self) -> bool:
        """Whether the socket that is there belongs to a daemon, and is not left from a killed one."""
        with socket.socket(socket.AF_UNIX) as probe, socket_address(self._state_dir) as address:
            probe.setblocking(False)
            return probe.connect_ex(address) in (0, errno.EAGAIN)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, asyncio.CancelledError):
            if not is_trusted(peer_of(writer.get_extra_info("socket"))[1]):
                return
            request = await asyncio.wait_for(reader.readline(), PATIENCE_SECONDS)
            writer.write(json.dumps(await self._answer(request), default=str).encode() + b"\n")
            await asyncio.wait_for(writer.drain(), PATIENCE_SECONDS)

    async def _answer(self, request: bytes) -> dict[str, Any]:
        try:
            return {"result": await self._call(request)}
        except InlineError as error:
            return {"error": str(error), "bad_input": isinstance(error, BadInputError)}
        except Exception as error:
            log.exception("a control command failed")
            return {"error": f"the daemon failed with {error!r}; its log has more", "bad_input": False}

    def _call(self, request: bytes) -> Awaitable[dict[str, Any]]:
        try:
            parsed = json.loads(request)
            name, arguments = str(parsed["command"]), dict(parsed.get("arguments", {}))
        except (ValueError, TypeError, KeyError):
            raise BadInputError('a request is one line: {"command": NAME, "arguments": {...}}') from None
        if name not in self._handlers:
            raise BadInputError(f"the daemon has no command {printable(name)}; is it an older version?")
        try:
            inspect.signature(self._handlers[name]).bind(**arguments)
        except TypeError as error:
            raise BadInputError(f"{name}: {printable(str(error))}") from None
        return self._handlers[name](**arguments)
