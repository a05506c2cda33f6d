"""`inline restart`: the daemon becomes the installed version, and no packet goes unjudged meanwhile.

1. The daemon runs its own command line again as a rehearsal. That process does what a start does, short of
   taking over the queues and the ports. If it fails, so does the restart, and the daemon goes on as it was.
2. The daemon saves what it knows, prolongs the leases of what it has put in the kernel, and executes the same
   command line in its own place. So its process id stays the same, for systemd or whatever else started it.
3. The old workers and the old web process are still its children, and go on working. Their sockets and those
   of the queues stay open, and an `Inheritance` in the environment tells the new program which is which.
4. Each old child is stopped when its successor is ready to take over.
5. If the new program fails all the same, `standby` keeps the children at work, and tries again.

One version writes the inheritance and another reads it, so a change to it needs a new `VERSION`.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import MutableMapping
from dataclasses import asdict, dataclass, field
from typing import NoReturn

from inline.child import Predecessor
from inline.errors import InlineError
from inline.kernel.xdp.links import Held
from inline.text import printable

VARIABLE = "INLINE_INHERITANCE"
VERSION = 1
WEB_PROCESS = "web"
REHEARSAL_SECONDS = 300
# Long enough for the new program to start on a slow host, and to renew the leases itself.
LEASE_SECONDS = 30
SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


@dataclass
class Inheritance:
    state_dir: str = ""
    metrics_listen: str = ""
    queues: dict[int, int] = field(default_factory=dict)  # descriptors, which a rehearsal does not get
    children: dict[str, Predecessor] = field(default_factory=dict)  # by the worker's name, or WEB_PROCESS
    saved_at: float = 0  # on the monotonic clock; nothing that the workers saved lapses during the restart
    is_rehearsal: bool = False
    is_retry: bool = False  # of a restart that failed after its rehearsal
    is_taken_over: bool = False
    xdp_links: Held = field(default_factory=dict)

    @classmethod
    def take_from(cls, environment: MutableMapping[str, str]) -> "Inheritance | None":
        """None at an ordinary start."""
        if VARIABLE not in environment:
            return None
        try:
            fields = json.loads(environment.pop(VARIABLE))
            if (version := fields.pop("version")) != VERSION:
                raise ValueError(f"it has version {version!r}, and not {VERSION}")
            queues = {int(number): descriptor for number, descriptor in fields.pop("queues").items()}
            children = {name: Predecessor(*child) for name, child in fields.pop("children").items()}
            return cls(queues=queues, children=children, **fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InlineError(f"{VARIABLE} cannot be read: {error}; stop Inline, and start it") from None

    def environment(self) -> dict[str, str]:
        return {**os.environ, VARIABLE: json.dumps({"version": VERSION, **asdict(self)})}

    def set_inheritable(self, is_inheritable: bool) -> None:
        children = (descriptor for child in self.children.values() for descriptor in child.descriptors)
        for descriptor in (*self.queues.values(), *children, *(link for link, _ in self.xdp_links.values())):
            os.set_inheritable(descriptor, is_inheritable)

    async def retire(self, name: str) -> None:
        """Stop one of the old children, if there is one by that name."""
        if child := self.children.pop(name, None):
            await child.stop()

    async def retire_the_rest(self) -> None:
        """Stop the children, and free the queues, that the new rules have no use for."""
        await asyncio.gather(*map(self.retire, list(self.children)))
        while self.queues:
            os.close(self.queues.popitem()[1])
        self.is_taken_over = True


async def rehearse(inheritance: Inheritance) -> None:
    """Raises InlineError if the installed version could not start."""
    try:
        process = await asyncio.create_subprocess_exec(
            *_command_line(),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
            env=inheritance.environment(),
            start_new_session=True,
        )
    except OSError as error:
        raise InlineError(f"{_command_line()[0]} cannot be run: {error.strerror}") from None
    try:
        _, complaint = await asyncio.wait_for(process.communicate(), REHEARSAL_SECONDS)
    except TimeoutError:
        raise InlineError(f"its rehearsal did not finish in {REHEARSAL_SECONDS} s") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        lines = complaint.decode(errors="replace").splitlines() or [f"exit status {process.returncode}"]
        # Our own errors each have a line. Anything else is a traceback, whose last line says most.
        ours = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        raise InlineError("\n".join(printable(line, 500) for line in ours[:20] or lines[-1:]))


def execute(inheritance: Inheritance) -> NoReturn:
    """Call with `SIGNALS` blocked, so that they wait for the new program's handlers."""
    inheritance.set_inheritable(True)
    command = _command_line()
    os.execve(command[0], command, inheritance.environment())


def _command_line() -> list[str]:
    """The `inline` script is run itself, because an upgrade may have given it another Python."""
    is_script = sys.modules["__main__"].__spec__ is None and os.access(sys.argv[0], os.X_OK)
    return sys.argv if is_script else [sys.executable, *sys.orig_argv[1:]]
