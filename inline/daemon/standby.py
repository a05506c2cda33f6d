"""What is left of the daemon when a new version fails after its rehearsal.

The old supervisor is gone by then, but its workers and its web process are not, and they would end with this
process. So it stays, leaves them at work, and tries the restart again. It needs no rules and little code.
"""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from inline import __version__
from inline.daemon import restart
from inline.daemon.control_server import ControlServer, NamespaceClaim
from inline.daemon.log import logging_to
from inline.daemon.restart import Inheritance
from inline.daemon.systemd import Notifier
from inline.errors import InlineError
from inline.kernel.firewall.install import remove_firewall
from inline.tasks import repeat

RETRY_SECONDS = 30

log = logging.getLogger(__name__)


@contextlib.contextmanager
def standing_by(inheritance: Inheritance | None, rules_file: Path | None) -> Iterator[None]:
    """Stands by if the block fails before it has taken over all that was inherited."""
    try:
        yield
    except Exception as error:
        if inheritance is None or inheritance.is_rehearsal or inheritance.is_taken_over:
            raise
        with logging_to(sys.stderr.fileno()):
            if not isinstance(error, InlineError):
                log.exception("a bug in starting")
            is_restarting = asyncio.run(Standby(inheritance, rules_file, error).run())
        if is_restarting:
            restart.execute(replace(inheritance, is_retry=True))


def failure_text(error: Exception) -> str:
    cause = " ".join(str(error).splitlines()) if isinstance(error, InlineError) else repr(error)
    return (
        f"the new version failed after its rehearsal: {cause}; the chains and the workers go on, and the"
        f" restart is tried again every {RETRY_SECONDS} s, or by `inline restart`"
    )


class Standby:
    def __init__(self, inheritance: Inheritance, rules_file: Path | None, error: Exception) -> None:
        self._inheritance = inheritance
        self._whereabouts = {"state_dir": inheritance.state_dir, "rules_file": str(rules_file or "")}
        self._failure = failure_text(error)
        self._notifier = Notifier(os.environ)
        self._rehearsing = asyncio.Lock()
        self._ending = asyncio.Event()
        self._is_restarting = False

    async def run(self) -> bool:
        """True if the program is to be executed again, and False if it was stopped."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, signal.SIGINT})
        log.error("%s", self._failure)
        self._notifier.ready(self._failure)
        handlers = {"restart": self._restart, "restarted": self._restarted}
        async with contextlib.AsyncExitStack() as started:
            with contextlib.suppress(InlineError):  # which may be just what failed
                started.enter_context(NamespaceClaim(lambda: self._whereabouts))
                control = ControlServer(Path(self._inheritance.state_dir), handlers, self._failure)
                await started.enter_async_context(control)
            for task in (repeat(self._notifier.alive, 1), repeat(self._retry, 0)):
                started.callback(task.cancel)
            await self._ending.wait()
        if not self._is_restarting:
            self._notifier.stopping()
            try:
                remove_firewall()
            finally:
                await self._inheritance.retire_the_rest()
            log.info("stopped; the chains are removed")
        return self._is_restarting

    def _stop(self) -> None:
        if self._is_restarting:  # the signal is left pending for the next program
            signal.raise_signal(signal.SIGTERM)
        self._ending.set()

    async def _retry(self) -> None:
        await asyncio.sleep(RETRY_SECONDS)
        await self._restart()

    async def _restart(self) -> dict[str, Any]:
        async with self._rehearsing:
            await restart.rehearse(replace(self._inheritance, children={}, is_rehearsal=True))
        if self._ending.is_set():
            raise InlineError("Inline is stopping, or restarting already")
        log.info("restarting")
        self._notifier.reloading()
        signal.pthread_sigmask(signal.SIG_BLOCK, restart.SIGNALS)
        self._is_restarting = True
        self._ending.set()
        return {"pid": os.getpid(), "version": __version__}

    async def _restarted(self) -> dict[str, Any]:
        if self._is_restarting:
            raise InlineError("the restart is still under way")
        return {"failure": self._failure}
