"""The restart as 0.2.0 asks for it, with version 1 of the inheritance.

0.2.0 runs the new program twice. The first run gets no sockets, and only says by its exit status whether it
could start. Then 0.2.0 executes the program in its own place, with its children still at work and their
descriptors open. From there it is an ordinary restart, except that no old daemon is left to go back to. So
the first run tries all that it can without disturbing the old one.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from inline.child import PARTING_SECONDS, START_SECONDS, Child, Role
from inline.daemon.http_server import listen_on
from inline.daemon.restart import Inheritance
from inline.daemon.worker_messages import WORKER, Start
from inline.kernel import ipvs
from inline.kernel.firewall import director
from inline.kernel.firewall.install import Firewall
from inline.kernel.firewall.steering import SAMPLING_GUARD, queue_numbers
from inline.kernel.nfqueue import binding
from inline.rules import Rules
from inline.web.messages import WEB, Configure
from inline.web.setup import prepare


class ReplacedDaemon:
    has_ended = True
    waiter: int | None = None

    def __init__(self, **fields: Any) -> None:
        self.state_dir = Path(fields["state_dir"])
        queues = {int(number): descriptor for number, descriptor in fields["queues"].items()}
        self._inheritance = Inheritance(fields["saved_at"], queues, fields.get("xdp_links", {}))
        # By name: each one's process id, and our ends of its socket and pipes, without which it would end.
        self._children: dict[str, tuple[int, list[int]]] = fields["children"]
        self._metrics_listen = fields["metrics_listen"]
        self._is_first_run = fields["is_rehearsal"]

    async def pause(self, rules: Rules) -> Inheritance:
        if self._is_first_run:
            await self._try_out(rules)
            os._exit(0)
        return self._inheritance

    @contextlib.asynccontextmanager
    async def releasing(self, worker: str) -> AsyncIterator[None]:
        await self._stop(worker)
        yield

    async def finish(self) -> None:
        """There is nobody to tell."""

    async def gone(self) -> None:
        await asyncio.gather(*map(self._stop, list(self._children)))

    def fail(self, cause: str) -> None:
        print(*(f"error: {line}" for line in cause.splitlines()), sep="\n", file=sys.stderr, flush=True)

    async def _try_out(self, rules: Rules) -> None:
        if rules.metrics and str(rules.metrics.listen) != self._metrics_listen:
            listen_on(rules.metrics.listen, "metrics.listen").close()
        if rules.http:  # the process binds its ports, and does not listen yet
            await _try_child(WEB, Configure(pickle.dumps(prepare(rules, rules.http))))
        balanced = ipvs.services()
        firewall = Firewall(director.for_director(rules, balanced))
        firewall.balanced = balanced
        for kind, numbers in queue_numbers(firewall.rules).items():
            if numbers:
                await _try_child(WORKER, Start(kind, numbers[0], firewall.rules, 0, "fast", []))
            for number in set(numbers) - self._inheritance.queues.keys() if kind != SAMPLING_GUARD else ():
                binding.bind([number], binding.Limit(0, rules.gateway.fail_open)).close()
        firewall.try_out()

    async def _stop(self, name: str) -> None:
        """Let the child finish what it holds, if it can do so promptly."""
        if name not in self._children:
            return
        pid, descriptors = self._children.pop(name)
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            for number in (signal.SIGTERM, signal.SIGKILL):
                deadline = time.monotonic() + PARTING_SECONDS
                # Until it has been waited for, no other process can have its id.
                if not os.waitpid(pid, os.WNOHANG)[0]:
                    os.kill(pid, number)
                while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                    await asyncio.sleep(0.002)
        for descriptor in descriptors:
            os.close(descriptor)


async def _try_child(role: Role[Any], first_command: object) -> None:
    child = await Child.spawn(role)
    try:
        await child.ask(first_command, START_SECONDS)
    finally:
        await child.reap()
