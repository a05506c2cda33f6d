"""Child processes: how the supervisor starts one, talks to it, notices that it has hung, and replaces it.

The packet workers and the web process are all run this way. The supervisor holds a `Child`, the child
holds a `Parent`, and a socket pair carries frames between them. Commands go down as pickles, because they
are typed values that carry whole `Rules`. Everything that comes up is JSON of a bounded size: a child
reads hostile bytes with few privileges, and must not be able to make the supervisor run code.

A child sends a beat every second or two, or more often, with whatever it has to tell. One that falls silent
is killed, which frees its queue or its ports, and `keep_running` starts another. But a command may take
long, with large rules or on a loaded host, and its next child would need as long. So a child raises a flag,
an eventfd, while it carries out a command, and is then given up to `START_SECONDS`.
"""

import asyncio
import contextlib
import io
import itertools
import json
import logging
import os
import pickle
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, Generic, NoReturn, Self, TypeVar

from inline.errors import InlineError
from inline.text import printable

HEADER = struct.Struct("!BQI")  # kind, ticket, size of the body
NO_TICKET = 0  # of a command that wants no answer, and of a beat
READ_BYTES = 1 << 16
MAX_OFFERED_COMMANDS = 256
MAX_UNSENT_COMMANDS = 50_000
LAST_CHANCE_SECONDS = 0.25  # so that a pause of the supervisor is not blamed on the child
PARTING_SECONDS = 2
START_SECONDS = 60  # for a command, the first of which waits for the child's imports
# A child that keeps failing is restarted ever more slowly, until one has lasted this long.
SETTLED_SECONDS = 5
RESTART_DELAYS = (0, 0, 0, 0.5, 1, 2, 5)

BeatT = TypeVar("BeatT")

log = logging.getLogger(__name__)


class FrameKind(IntEnum):
    COMMAND = 0
    BEAT = 1
    PIECE = 2  # the first items of an answer that is a long list
    ANSWER = 3
    REFUSAL = 4

    def pack(self, ticket: int, body: bytes) -> bytes:
        return HEADER.pack(self, ticket, len(body)) + body


class ChildGoneError(InlineError):
    """The child ended, or took too long, before it answered."""


@dataclass(frozen=True)
class Role(Generic[BeatT]):
    """One kind of child, and how far it is trusted."""

    name: str
    module: str  # which makes a `Parent`
    parse_beat: Callable[[bytes], BeatT]  # raises ValueError
    hung_seconds: float
    max_bytes: int  # of one beat, or of all the pieces of one answer
    rest_seconds: float = 0  # after each frame, so that it gets only so much of the supervisor's time


@dataclass
class _Question:
    answer: asyncio.Future[Any]
    pieces: list[Any] = field(default_factory=list)
    size: int = 0


class Child(Generic[BeatT]):
    """The supervisor's end."""

    def __init__(
        self,
        role: Role[BeatT],
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        busy_flag: io.FileIO,
    ) -> None:
        self.pid = process.pid
        self.on_beat: Callable[[BeatT], Awaitable[None]] | None = None
        self.has_hung = False  # and was given up for that, as against ending by itself
        self._role = role
        self._process = process
        self._writer = writer
        self._busy_flag = busy_flag
        self._unsent: asyncio.Queue[tuple[int, object]] = asyncio.Queue()
        self._tickets = itertools.count(NO_TICKET + 1)
        self._questions: dict[int, _Question] = {}
        self._fault = ""
        self._is_watched = False
        self._is_handling_beat = False
        self._silence: asyncio.TimerHandle | None = None
        self._receiving = asyncio.create_task(self._receive(reader))
        self._receiving.add_done_callback(self._fail_questions)
        self._sending = asyncio.create_task(self._send_unsent())
        self._relaying = asyncio.create_task(self._relay_errors())

    @classmethod
    async def spawn(cls, role: Role[BeatT]) -> Self:
        try:
            ours, theirs = socket.socketpair()
            busy_flag = io.FileIO(os.eventfd(0))
            descriptors = [theirs.fileno(), busy_flag.fileno()]
            with theirs:
                process = await asyncio.create_subprocess_exec(
                    # -P: a root process must not import from whatever folder it was started in.
                    *(sys.executable, "-P", "-m", role.module, *map(str, descriptors)),
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.DEVNULL,
                    stderr=asyncio.subprocess.PIPE,
                    pass_fds=descriptors,
                    env=_environment(),
                    start_new_session=True,  # the terminal's signals are for the supervisor alone
                )
        except OSError as error:
            raise InlineError(f"cannot start the {role.name}: {error.strerror}") from None
        return cls(role, process, *await asyncio.open_connection(sock=ours), busy_flag)

    @property
    def is_gone(self) -> bool:
        return self._receiving.done()

    def send(self, command: object, ticket: int = NO_TICKET) -> None:
        """A child that cannot keep up with these is given up, because it would be out of date."""
        if self._unsent.qsize() < MAX_UNSENT_COMMANDS:
            self._unsent.put_nowait((ticket, command))
        else:
            self._give_up("stopped taking commands")

    def offer(self, command: object) -> None:
        """Send a command that can be spared: it is left out if the child is behind."""
        if self._unsent.qsize() < MAX_OFFERED_COMMANDS:
            self.send(command)

    async def ask(self, command: object, within: float) -> Any:
        """Raises InlineError with the child's refusal, or ChildGoneError."""
        if self.is_gone:
            raise ChildGoneError(f"the {self._role.name} has ended")
        ticket = next(self._tickets)
        question = self._questions[ticket] = _Question(asyncio.get_running_loop().create_future())
        self.send(command, ticket)
        try:
            async with asyncio.timeout(within):
                return await question.answer
        except TimeoutError:
            raise ChildGoneError(f"the {self._role.name} did not answer in {within:g} s") from None
        finally:
            del self._questions[ticket]

    def share(self, descriptors: list[int]) -> None:
        """Give it copies of these. It must be in `wait_for_descriptors`, with no command on its way."""
        with contextlib.suppress(OSError), self._writer.get_extra_info("socket").dup() as ours:
            socket.send_fds(ours, [b"\0"], descriptors)

    async def feed(self, chunk: bytes) -> None:
        """Write to its standard input, and wait while it is behind."""
        assert self._process.stdin is not None
        with contextlib.suppress(ConnectionError):
            self._process.stdin.write(chunk)
            await self._process.stdin.drain()

    async def watch(self) -> None:
        """Return when the child has gone, has broken the protocol, or has been silent for too long."""
        self._is_watched = True
        self._time_silence()
        try:
            await asyncio.wait([self._receiving])
        finally:
            self._is_watched = False
            self._time_silence()

    async def stop(self) -> None:
        """Let the child finish what it holds, if it can do so promptly."""
        self.signal(signal.SIGTERM)
        await asyncio.wait([self._receiving], timeout=self._role.hung_seconds)
        await self.reap()

    async def reap(self) -> str:
        """Kill the child. Once this returns, its queue or ports are free. The result says how it ended."""
        self.signal(signal.SIGKILL)
        self._writer.transport.abort()
        self._busy_flag.close()
        self._sending.cancel()
        self._receiving.cancel()
        # Bounded, because a process that it forked could hold the pipes open for ever.
        waits = [asyncio.create_task(self._process.wait()), self._relaying]
        for late in (await asyncio.wait(waits, timeout=PARTING_SECONDS))[1]:
            late.cancel()
        return self._fault or ending(self._process.returncode or 0)

    def signal(self, number: signal.Signals) -> None:
        # Not Process.send_signal, which may reap the child behind asyncio's back and lose its status.
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _time_silence(self, so_far: float = 0) -> None:
        """Start afresh. The timer of a healthy child never fires, so watching wakes nobody."""
        if self._silence:
            self._silence.cancel()
        if self._is_watched and not self._is_handling_beat:
            seconds = self._role.hung_seconds
            self._silence = asyncio.get_running_loop().call_later(seconds, self._suspect, so_far + seconds)

    def _suspect(self, silent: float, is_last_chance: bool = False) -> None:
        if silent < START_SECONDS and self._is_busy():
            self._time_silence(silent)
        elif is_last_chance:
            self._give_up(f"hung: it was silent for {silent:g} s, and has been killed")
        else:
            call_later = asyncio.get_running_loop().call_later
            self._silence = call_later(LAST_CHANCE_SECONDS, self._suspect, silent, True)

    def _is_busy(self) -> bool:
        """Whether it is in the middle of a command, and has not been stopped there."""
        with contextlib.suppress(OSError, ValueError):  # it has ended
            state = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
            flag = select.poll()
            flag.register(self._busy_flag, select.POLLIN)
            return state not in b"Tt" and bool(flag.poll(0))
        return False

    def _give_up(self, fault: str) -> None:
        self.has_hung = True
        self._fault = fault
        self._receiving.cancel()

    async def _send_unsent(self) -> None:
        """One at a time, so that pickling a long list of decisions never pauses the supervisor."""
        with contextlib.suppress(ConnectionError):
            while True:
                ticket, command = await self._unsent.get()
                self._writer.write(FrameKind.COMMAND.pack(ticket, pickle.dumps(command)))
                await self._writer.drain()
                await asyncio.sleep(0)

    async def _receive(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                kind, ticket, size = HEADER.unpack(await reader.readexactly(HEADER.size))
                if size > self._role.max_bytes:
                    raise ValueError
                body = await reader.readexactly(size)
                if kind == FrameKind.BEAT:
                    await self._handle_beat(self._role.parse_beat(body))
                else:
                    self._settle(FrameKind(kind), ticket, body)
                self._time_silence()
                await asyncio.sleep(self._role.rest_seconds)
        except (asyncio.IncompleteReadError, ConnectionError):
            pass
        except (ValueError, TypeError, RecursionError):
            self._fault = "sent a message that breaks the protocol"

    async def _handle_beat(self, beat: BeatT) -> None:
        self._is_handling_beat = True  # a slow disk here is not the child's silence
        self._time_silence()
        try:
            if self.on_beat:
                await self.on_beat(beat)
        except Exception:
            log.exception("%s %d sent a message that could not be used", self._role.name, self.pid)
            raise ValueError from None
        finally:
            self._is_handling_beat = False

    def _settle(self, kind: FrameKind, ticket: int, body: bytes) -> None:
        question = self._questions.get(ticket)
        if question is None or question.answer.done():  # it came too late
            return
        question.size += len(body)
        if question.size > self._role.max_bytes:
            raise ValueError
        value = json.loads(body)
        if kind == FrameKind.REFUSAL:
            question.answer.set_exception(InlineError(printable(str(value), 500)))
        elif kind == FrameKind.PIECE:
            question.pieces += value
        else:
            question.answer.set_result(question.pieces + value if question.pieces else value)

    def _fail_questions(self, _: object) -> None:
        ending = self._fault or "ended; the lines above may say why"
        for question in self._questions.values():
            if not question.answer.done():
                question.answer.set_exception(ChildGoneError(f"the {self._role.name} {ending}"))

    async def _relay_errors(self) -> None:
        assert self._process.stderr is not None
        while chunk := await self._process.stderr.read(4096):
            # A line's end is often written apart from its text.
            for line in filter(None, chunk.decode(errors="replace").splitlines()):
                log.error("%s %d: %s", self._role.name, self.pid, printable(line, 400))
            await asyncio.sleep(0)


def ending(code: int | None) -> str:
    """How a process ended, given its `returncode`."""
    if code is None:
        return "stopped talking"
    return f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"


async def keep_running(
    child: Child[BeatT] | None,
    reap: Callable[[Child[BeatT]], Awaitable[None]],
    replace: Callable[[], Awaitable[Child[BeatT]]],
) -> NoReturn:
    """Whenever the child ends or hangs, reap it, and try to replace it until that raises no InlineError."""
    failures = 0
    while True:
        if child:
            since = time.monotonic()
            await child.watch()
            failures = 0 if time.monotonic() - since > SETTLED_SECONDS else failures + 1
            await reap(child)
        while True:
            await asyncio.sleep(RESTART_DELAYS[min(failures, len(RESTART_DELAYS) - 1)])
            try:
                child = await replace()
                break
            except InlineError as error:
                log.error("%s", error)
                failures += 1


class Parent:
    """The child's end. Each method raises ConnectionError if the supervisor is gone."""

    def __init__(self) -> None:
        descriptor, self._busy_flag = map(int, sys.argv[1:])
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._incoming = bytearray()
        self._outgoing = bytearray()

    def fileno(self) -> int:
        return self._socket.fileno()

    def wait_for_command(self) -> tuple[int, Any]:
        """The next command, with its ticket. Only the methods that say `wait` block."""

        def exactly(size: int) -> bytes:
            if len(received := self._socket.recv(size, socket.MSG_WAITALL)) < size:
                raise ConnectionResetError
            return received

        _, ticket, size = HEADER.unpack(exactly(HEADER.size))
        return ticket, pickle.loads(exactly(size))

    def wait_for_descriptors(self, most: int) -> list[int]:
        return socket.recv_fds(self._socket, 1, most)[1]

    def receive(self) -> Iterator[tuple[int, Any]]:
        """The commands that have arrived whole, with their tickets. Finish each before taking the next."""
        with contextlib.suppress(BlockingIOError):
            if not (received := self._socket.recv(READ_BYTES, socket.MSG_DONTWAIT)):
                raise ConnectionResetError
            self._incoming += received
        while len(self._incoming) >= HEADER.size:
            _, ticket, size = HEADER.unpack_from(self._incoming)
            end = HEADER.size + size
            if len(self._incoming) < end:
                return
            os.eventfd_write(self._busy_flag, 1)
            command = pickle.loads(self._incoming[HEADER.size : end])
            del self._incoming[:end]
            yield ticket, command
            os.eventfd_read(self._busy_flag)

    def beat(self, beat: object) -> None:
        self._send(FrameKind.BEAT, NO_TICKET, beat)

    def answer(self, ticket: int, value: object = None, more: bool = False) -> None:
        """A long list can go up in pieces, all but the last with `more`."""
        if ticket != NO_TICKET:
            self._send(FrameKind.PIECE if more else FrameKind.ANSWER, ticket, value)

    def refuse(self, ticket: int, reason: str) -> None:
        self._send(FrameKind.REFUSAL, ticket, reason)

    def flush(self) -> bool:
        """Whether all has been sent. Until it has, the caller holds back whatever nobody asked for."""
        if self._outgoing:
            with contextlib.suppress(BlockingIOError):
                del self._outgoing[: self._socket.send(self._outgoing, socket.MSG_DONTWAIT)]
        return not self._outgoing

    def _send(self, kind: FrameKind, ticket: int, value: object) -> None:
        self._outgoing += kind.pack(ticket, json.dumps(value, separators=(",", ":"), default=str).encode())
        self.flush()


def _environment() -> dict[str, str]:
    """Ours, and a way to this very copy of Inline if that is a checkout in the current folder."""
    home = Path(__file__).parent.parent
    if home != Path.cwd():
        return dict(os.environ)
    search_path = filter(None, [str(home), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}
