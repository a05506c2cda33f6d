"""The supervisor's end of one web process."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Awaitable, Callable
from typing import Any, Self

from pydantic import ValidationError

from inline.child import ending_of, frame_command, relay_errors, start_module
from inline.errors import InlineError
from inline.text import printable
from inline.web.messages import Message
from inline.web.web_socket import BEAT_SECONDS, MAX_MESSAGE_BYTES, MESSAGE_SECONDS

MAX_UNSENT_COMMANDS = 50_000
# Counted in beats, not by the clock, so that a pause of the supervisor is not blamed on the process.
SILENT_BEATS = 20
PATIENCE_SECONDS = 60  # for starting, when it is not yet watched

log = logging.getLogger(__name__)


class Child:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        link: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        hear: Callable[[Message], Awaitable[None]],
    ) -> None:
        self.pid = process.pid
        self._process = process
        self._reader, self._writer = link
        self._hear = hear
        self._commands: asyncio.Queue[tuple[Any, ...]] = asyncio.Queue()
        self._fault = ""
        self._silent_beats = 0
        self._is_being_heard = False  # a slow disk here is not the process's silence
        self._editions_asked = self._edition = 0
        self._listening = asyncio.create_task(self._listen())
        self._sending = asyncio.create_task(self._send())
        self._relaying = asyncio.create_task(relay_errors(process, log, "web process"))

    @classmethod
    async def spawn(cls, hear: Callable[[Message], Awaitable[None]]) -> Self:
        try:
            ours, theirs = socket.socketpair()
            process = await start_module("inline.web.main", theirs, stdin=asyncio.subprocess.PIPE)
        except OSError as error:
            raise InlineError(f"cannot start the web process: {error.strerror}") from None
        return cls(process, await asyncio.open_connection(sock=ours, limit=MAX_MESSAGE_BYTES), hear)

    @property
    def is_serving(self) -> bool:
        return self._edition > 0 and not self._listening.done()

    def tell(self, *command: Any) -> None:
        if self._commands.qsize() < MAX_UNSENT_COMMANDS:
            self._commands.put_nowait(command)
        else:
            self._fault = "stopped taking commands"
            self._listening.cancel()

    async def order(self, *command: Any) -> None:
        """Return once the command is in effect."""
        self._editions_asked += 1
        self.tell(*command)
        for _ in range(int(PATIENCE_SECONDS / MESSAGE_SECONDS)):
            await asyncio.wait([self._listening], timeout=MESSAGE_SECONDS)
            if self._listening.done():
                raise InlineError(self._fault or "the web process ended; the lines above may say why")
            if self._edition >= self._editions_asked:
                return
        raise InlineError(f"the web process did not answer in {PATIENCE_SECONDS} s")

    async def feed(self, lines: bytes) -> None:
        """Waits while the process is behind, so that a backlog stays in the log file."""
        assert self._process.stdin is not None
        with contextlib.suppress(ConnectionError):
            self._process.stdin.write(lines)
            await self._process.stdin.drain()

    async def watch(self) -> None:
        """Return when the process has gone, has broken the protocol, or has been silent for too long."""
        while not self._listening.done():
            await asyncio.wait([self._listening], timeout=BEAT_SECONDS)
            self._silent_beats += not self._is_being_heard
            if self._silent_beats > SILENT_BEATS:
                self._fault = "hung"
                return

    async def end(self) -> str:
        """Once this returns, the ports are free. The result says what became of the process."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._writer.transport.abort()
        self._sending.cancel()
        self._listening.cancel()
        # Bounded, because a process that it forked could hold the pipes open for ever.
        waits = [asyncio.create_task(self._process.wait()), self._relaying]
        for late in (await asyncio.wait(waits, timeout=2))[1]:
            late.cancel()
        code = self._process.returncode or 0
        return self._fault or ending_of(code)

    async def _send(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                self._writer.write(frame_command(await self._commands.get()))
                await self._writer.drain()
                await asyncio.sleep(0)

    async def _listen(self) -> None:
        while message := await self._next_message():
            if message.error:
                self._fault = printable(message.error, 300)
                return
            self._silent_beats, self._edition = 0, message.edition
            self._is_being_heard = True
            await self._hear(message)
            self._is_being_heard = False
            # However fast it writes, it gets only so much of the supervisor's time.
            await asyncio.sleep(MESSAGE_SECONDS / 2)

    async def _next_message(self) -> Message | None:
        try:
            return Message.model_validate_json(await self._reader.readuntil(b"\n"))
        except (asyncio.LimitOverrunError, ValidationError):
            self._fault = "sent a message that breaks the protocol"
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        return None
