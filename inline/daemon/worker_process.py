"""The supervisor's handle on one worker process."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import socket
from collections.abc import Callable
from typing import Any, Self

from inline.child import ending_of, frame_command, relay_errors, start_module
from inline.daemon.worker_socket import Command, Message, read_message
from inline.errors import InlineError

MAX_UNSENT_BYTES = 1 << 18
CHECK_SECONDS = 0.1
# Counted in checks, not by the clock, so that a pause of the supervisor is not blamed on a worker.
SILENT_CHECKS = 15
HUNG_SECONDS = SILENT_CHECKS * CHECK_SECONDS

log = logging.getLogger(__name__)


class WorkerGoneError(InlineError):
    """The worker ended, or took too long, before it answered."""


class WorkerProcess:
    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.pid = process.pid
        self.on_beat: Callable[[Message], None] = lambda beat: None
        self._process = process
        self._writer = writer
        self._tickets = itertools.count()
        self._awaited: dict[int, tuple[asyncio.Future[Any], list[Any]]] = {}
        self._silent_checks = 0
        self._listening = asyncio.create_task(self._listen(reader))
        self._relaying = asyncio.create_task(relay_errors(process, log, "worker process"))

    @classmethod
    async def spawn(cls) -> Self:
        try:
            ours, theirs = socket.socketpair()
            process = await start_module("inline.daemon.worker", theirs)
        except OSError as error:
            raise InlineError(f"cannot start a worker process: {error.strerror}") from None
        return cls(process, *await asyncio.open_connection(sock=ours))

    @property
    def is_gone(self) -> bool:
        return self._listening.done()

    def tell(self, name: str, **arguments: Any) -> None:
        """Send a command that can be spared: it is left out if the worker is behind."""
        if not self.is_gone and self._writer.transport.get_write_buffer_size() < MAX_UNSENT_BYTES:
            self._writer.write(frame_command(Command(name, arguments)))

    async def ask(self, name: str, within: float, **arguments: Any) -> Any:
        if self.is_gone:
            raise WorkerGoneError("the worker has ended")
        ticket = next(self._tickets)
        answer = asyncio.get_running_loop().create_future()
        self._awaited[ticket] = answer, []
        self._writer.write(frame_command(Command(name, arguments, ticket)))
        try:
            async with asyncio.timeout(within):
                return await answer
        except TimeoutError:
            raise WorkerGoneError(f"the worker did not answer in {within:g} s") from None
        finally:
            del self._awaited[ticket]

    async def watch(self) -> None:
        """Return when the worker has gone, or has been silent for too long."""
        self._silent_checks = 0
        while not self.is_gone and self._silent_checks < SILENT_CHECKS:
            await asyncio.wait([self._listening], timeout=CHECK_SECONDS)
            self._silent_checks += 1

    async def stop(self) -> None:
        """Let the worker answer the packets that it holds, if it can do so promptly."""
        self.signal(signal.SIGTERM)
        await asyncio.wait([self._listening], timeout=HUNG_SECONDS)
        await self.kill()

    async def kill(self) -> str:
        """Once this returns, the queue is free. The result says how the process ended."""
        self.signal(signal.SIGKILL)
        self._writer.close()
        code = await self._process.wait()
        await asyncio.wait([self._listening, self._relaying])
        return ending_of(code)

    def signal(self, number: signal.Signals) -> None:
        # Not Process.send_signal, which may reap the child behind asyncio's back and lose its status.
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while (message := await read_message(reader)) is not None:
                self._silent_checks = 0
                if "ticket" in message:
                    self._settle(message)
                else:
                    self.on_beat(message)
        except Exception:
            log.exception("worker process %d sent a message that could not be used", self.pid)
        for answer, _ in self._awaited.values():
            if not answer.done():
                answer.set_exception(WorkerGoneError("the worker ended; the lines above may say why"))

    def _settle(self, message: Message) -> None:
        answer, pieces = self._awaited.get(message["ticket"], (None, []))
        if answer is None or answer.done():
            return
        if "error" in message:
            answer.set_exception(InlineError(message["error"]))
        elif "more" not in message:
            answer.set_result(message["answer"])
        else:
            pieces += message["answer"]
            if not message["more"]:
                answer.set_result(pieces)
