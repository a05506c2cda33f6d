"""`inline restart`: the installed version starts beside the running one, and takes over from it.

The old daemon runs its own command line again, and the two talk over a socket pair. The new one asks, and
waits for each answer:

    pause          It has read the rules, and its workers have done their imports. The old daemon closes its
                   ports, saves what it knows, prolongs its leases, and sends the queues' sockets and the XDP
                   links. Its workers and its web process stay at work. The new one starts as it always does.
    release NAME   The old worker of that name stops reading, and packets wait in its queue.
    judging        The new worker reads that queue.
    ready          All is in place, so the old daemon ends.

Until `ready`, the old daemon has given up nothing that it cannot take back. If the new one fails, ends or is
late, it is killed, and the old workers go on with the old chains. So the new one never cleans up.

One version speaks and another listens, so a change to any of this needs a new `VERSION`.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Protocol

from inline.child import ending
from inline.errors import InlineError
from inline.kernel import privileges
from inline.kernel.xdp.links import Held
from inline.rules import Rules
from inline.tasks import readable
from inline.text import printable

VARIABLE = "INLINE_INHERITANCE"
VERSION = 2
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
PREPARING_SECONDS = 120  # until `pause`
PAUSED_SECONDS = 60  # from there until `ready`; the leases are prolonged by as much
UNREAD_SECONDS = 5  # from `release` until `judging`
MAX_MESSAGE_BYTES = 1 << 16
MAX_ERROR_CHARACTERS = 4000
MAX_DESCRIPTORS = 253  # the kernel's limit for one message


@dataclass
class Inheritance:
    """What a new daemon gets from the old one. At an ordinary start it is empty."""

    saved_at: float = field(default_factory=time.monotonic)  # nothing that was saved lapses after this
    queues: dict[int, int] = field(default_factory=dict)  # the descriptor of each bound queue
    xdp_links: Held = field(default_factory=dict)


class OldDaemon(Protocol):
    """The daemon that this one replaces."""

    state_dir: Path
    has_ended: bool  # already, and has left this one its process id and its children
    waiter: int | None  # see `NewDaemon`

    async def pause(self, rules: Rules) -> Inheritance: ...

    def releasing(self, worker: str) -> contextlib.AbstractAsyncContextManager[None]:
        """Nobody reads the worker's queue while the block runs, so it only starts the new reader."""

    async def finish(self) -> None:
        """After this there is no way back."""

    async def gone(self) -> None:
        """Returns when nothing is left of it."""

    def fail(self, cause: str) -> None: ...


class RunningDaemon:
    """The new daemon's end of the socket pair."""

    has_ended = False

    def __init__(self, channel: int, state_dir: str, waiter: int) -> None:
        self.state_dir = Path(state_dir)
        self.waiter: int | None = waiter
        self._channel = socket.socket(fileno=channel)
        self._releasing = asyncio.Lock()

    async def pause(self, rules: Rules) -> Inheritance:
        if self.waiter:
            # Whoever kills the process that they started means the daemon.
            is_killed = privileges.watch_process(self.waiter)
            asyncio.get_running_loop().add_reader(is_killed, signal.raise_signal, signal.SIGKILL)
        (saved_at, queues, modes), descriptors = await self._ask("pause")
        links = zip(modes.items(), descriptors[len(queues) :], strict=True)
        held = {name: (link, mode) for (name, mode), link in links}
        return Inheritance(saved_at, dict(zip(queues, descriptors, strict=False)), held)

    @contextlib.asynccontextmanager
    async def releasing(self, worker: str) -> AsyncIterator[None]:
        async with self._releasing:
            await self._ask("release", worker)
            with reporting_to(self):  # at once, since packets are waiting
                yield
            await self._ask("judging")

    async def finish(self) -> None:
        await self._ask("ready")

    async def gone(self) -> None:
        with self._channel, contextlib.suppress(OSError):
            await _receive(self._channel, PAUSED_SECONDS)

    def fail(self, cause: str) -> None:
        with contextlib.suppress(OSError):
            _send(self._channel, ["failed", cause[:MAX_ERROR_CHARACTERS]])

    async def _ask(self, step: str, argument: str = "") -> tuple[Any, list[int]]:
        try:
            _send(self._channel, [step, argument])
            return await _receive(self._channel, PAUSED_SECONDS)
        except OSError:
            raise InlineError("the old daemon has ended or hung in the middle of the restart") from None


class NewDaemon:
    """The old daemon's end. Each method that waits raises InlineError if the new one fails.

    systemd is told the new process id. A shell, a container or any other supervisor would take the end of the
    process that it started for the end of Inline. So there that first process stays as the *waiter*: it
    passes signals on to the daemon of the day, and ends when and as the last of them does. All later daemons
    share one process group, by which it finds them.
    """

    def __init__(self, command: list[str], state_dir: Path, waiter: int | None) -> None:
        """`waiter` is None in the first process. In later ones it is the waiter's process id, or 0."""
        self._is_waiter = waiter is None and not _is_systemds_main_process()
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        told = {"version": VERSION, "channel": theirs.fileno(), "state_dir": str(state_dir)}
        told["waiter"] = os.getpid() if self._is_waiter else waiter or 0
        environment = {**os.environ, VARIABLE: json.dumps(told)}
        environment.pop("WATCHDOG_PID", None)  # the watchdog is for whichever is the main process
        try:
            with theirs:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=environment,
                    process_group=0 if self._is_waiter else None,
                )
        except OSError as error:
            self._channel.close()
            raise InlineError(f"{command[0]} cannot be run: {error.strerror}") from None
        self.pid = self._process.pid

    async def prepared(self) -> None:
        await self._next_step(PREPARING_SECONDS, "to prepare")

    async def take_over(self, inheritance: Inheritance, release: Callable[[str], Awaitable[None]]) -> None:
        """Returns when it is ready, and waits for `let_go`."""
        deadline, links = time.monotonic() + PAUSED_SECONDS, inheritance.xdp_links
        self._answer(
            [inheritance.saved_at, list(inheritance.queues), {name: each[1] for name, each in links.items()}],
            [*inheritance.queues.values(), *(each[0] for each in links.values())],
        )
        while worker := await self._next_step(deadline - time.monotonic(), "to take over"):
            await release(worker)
            self._answer()
            await self._next_step(UNREAD_SECONDS, f"to start worker {worker}")
            self._answer()

    def let_go(self) -> None:
        """It is the daemon from here on, and gets the signals that are sent to this process."""
        if self._is_waiter:
            privileges.adopt_orphans()
        for number in SIGNALS:
            asyncio.get_running_loop().remove_signal_handler(number)
            signal.signal(number, self._pass_on)
        self._answer()

    def interrupt(self) -> None:
        self._process.kill()

    async def kill(self) -> None:
        """Its children are killed with it."""
        self.interrupt()
        await asyncio.to_thread(self._process.wait)
        self._channel.close()

    def exit_after_it(self) -> NoReturn:
        """End this process: at once, or if it is the waiter, as the last daemon ends."""
        self._channel.close()
        status = 0
        if self._is_waiter:
            privileges.name_process("inline-waiter")
            with contextlib.suppress(ChildProcessError):
                while True:
                    status = os.waitstatus_to_exitcode(os.waitpid(-self.pid, 0)[1])
        os._exit(128 - status if status < 0 else status)  # as a shell reports a signal

    def _pass_on(self, number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(-self.pid if self._is_waiter else self.pid, number)

    def _answer(self, value: object = None, descriptors: list[int] | None = None) -> None:
        with contextlib.suppress(ConnectionError):  # the next step finds that it has ended
            _send(self._channel, value, descriptors)

    async def _next_step(self, seconds: float, task: str) -> str:
        """The argument of its next message."""
        try:
            (step, argument), _ = await _receive(self._channel, seconds)
        except TimeoutError:
            raise InlineError(f"it took too long {task}, and has been killed") from None
        except ConnectionError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(self._process.wait, 1)
            raise InlineError(f"it {ending(self._process.returncode)}; the log may say why") from None
        if step == "failed":
            raise InlineError("\n".join(printable(line, 500) for line in argument.splitlines()))
        return str(argument)


def command_line() -> list[str]:
    """The `inline` script is run itself, because an upgrade may have given it another Python."""
    is_script = sys.modules["__main__"].__spec__ is None and os.access(sys.argv[0], os.X_OK)
    return sys.argv if is_script else [sys.executable, *sys.orig_argv[1:]]


def find_old_daemon(environment: MutableMapping[str, str]) -> OldDaemon | None:
    """None at an ordinary start."""
    if VARIABLE not in environment:
        return None
    try:
        fields = json.loads(environment.pop(VARIABLE))
        if (version := fields.pop("version")) == VERSION:
            return RunningDaemon(**fields)
        if version != 1:
            raise ValueError(f"it has version {version!r}, and not {VERSION}")
        from inline.daemon.restart_v1 import ReplacedDaemon

        return ReplacedDaemon(**fields)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InlineError(f"{VARIABLE} cannot be read: {error}; stop Inline, and start it") from None


@contextlib.contextmanager
def reporting_to(old: OldDaemon | None) -> Iterator[None]:
    """If the block fails in a restart, the process ends as in a crash: what is in the kernel stays."""
    try:
        yield
    except Exception as error:
        if old is None:
            raise
        if isinstance(error, InlineError):
            old.fail(str(error))
        else:
            traceback.print_exception(error)
            old.fail(repr(error))
        os._exit(1)


def _is_systemds_main_process() -> bool:
    return "NOTIFY_SOCKET" in os.environ and os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())


def _send(channel: socket.socket, value: object, descriptors: list[int] | None = None) -> None:
    socket.send_fds(channel, [json.dumps(value).encode()], descriptors or [])


async def _receive(channel: socket.socket, seconds: float) -> tuple[Any, list[int]]:
    """Raises TimeoutError, or ConnectionError if the other daemon has ended."""
    await asyncio.wait_for(readable(channel.fileno()), seconds)
    body, descriptors, _, _ = socket.recv_fds(channel, MAX_MESSAGE_BYTES, MAX_DESCRIPTORS)
    if not body:
        raise ConnectionResetError
    return json.loads(body), descriptors
