"""The daemon's main process. It judges nothing itself: it starts, watches, reloads and stops the rest."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from inline import __version__
from inline.daemon import restart
from inline.daemon.control_server import ControlServer, NamespaceClaim
from inline.daemon.dataplane import Dataplane
from inline.daemon.health import Health, RunningMark
from inline.daemon.log import BoundedLog, logging_to
from inline.daemon.metrics_server import serving_metrics
from inline.daemon.reload import LoadedRules, Overrides, Reloader
from inline.daemon.restart import WEB_PROCESS, Inheritance
from inline.daemon.standby import failure_text
from inline.daemon.status import Status
from inline.daemon.systemd import Notifier
from inline.decisions.service import DecisionService
from inline.errors import InlineError
from inline.kernel import privileges
from inline.kernel.privileges import Capability
from inline.rules import Rules
from inline.tasks import repeat
from inline.web import service as web_service
from inline.web.service import WebService

STOP_SECONDS = 10

log = logging.getLogger(__name__)


def run_daemon(
    loaded: LoadedRules,
    overrides: Overrides,
    parser: str,
    confirm: float | None,
    inheritance: Inheritance | None,
) -> None:
    if not privileges.holds(Capability.NET_ADMIN):
        raise InlineError("`inline run` needs root, or CAP_NET_ADMIN and CAP_NET_RAW; try sudo")
    with logging_to(sys.stderr.fileno()) as bounded_log:
        supervisor = Supervisor(loaded, overrides, parser, bounded_log)
        if inheritance and inheritance.is_rehearsal:
            asyncio.run(supervisor.rehearse(inheritance))
        else:
            asyncio.run(supervisor.run(None if inheritance else confirm, inheritance))
    if supervisor.bequest:
        restart.execute(supervisor.bequest)


class Supervisor:
    def __init__(
        self, loaded: LoadedRules, overrides: Overrides, parser: str, bounded_log: BoundedLog
    ) -> None:
        self._notifier = Notifier(os.environ)
        self._reloader = Reloader(loaded, overrides, self._apply, self._notifier)
        self._decisions = DecisionService(loaded.rules)
        self._dataplane = Dataplane(loaded.rules, parser, self._decisions.allowed)
        self._decisions.mirror_lists(self._dataplane.xdp.set_lists)
        self._web = WebService(loaded.rules, self._decisions)
        self._web.on_attack_reports = partial(self._dataplane.attacks.receive, "web")
        self._status = Status(self._reloader, self._dataplane, self._decisions, self._web, bounded_log)
        self._state_dir = loaded.rules.gateway.state_dir.absolute()
        self._running_mark = RunningMark(self._state_dir)
        self._control = ControlServer(
            self._state_dir,
            {
                "status": self._status.status,
                "why": self._status.why,
                "explain": self._web.explain,
                "sample": self._status.sample,
                "attacks": self._dataplane.attacks.unsaved,
                "reload": self._reloader.reload,
                "confirm": self._reloader.confirm,
                "rules": self._reloader.in_force,
                "restart": self._restart,
                "restarted": self._restarted,
                "decisions_changed": self._refresh_decisions,
                "filters": self._list_filters,
                "filters_changed": self._reload_filters,
            },
        )
        self.bequest: Inheritance | None = None  # set once a restart has been rehearsed
        self._bequeathed_web: object = None
        self._ready = asyncio.Event()
        self._stopping = asyncio.Event()
        self._hung_up = asyncio.Event()
        self._parting_error: InlineError | None = None

    async def run(self, confirm: float | None, inheritance: Inheritance | None) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGHUP, self._hung_up.set)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, restart.SIGNALS)
        async with contextlib.AsyncExitStack() as started:
            # In a restart, systemd's watchdog is running already.
            showing_life = repeat(self._notifier.alive, 1) if inheritance else None
            try:
                await self._start(started, inheritance)
            except Exception as error:
                if inheritance:
                    self._hand_back(inheritance, error)
                raise
            if confirm:
                self._reloader.start_trial(confirm, None)
            tasks = [*self._start_tasks(), showing_life or repeat(self._notifier.alive, 1)]
            self._say_ready()
            self._running_mark.set(self._dataplane.faults)
            self._ready.set()
            await self._stopping.wait()
            if not self.bequest:
                self._notifier.stopping()
                # Held to the end, so that no reload or repair puts back what is being removed.
                await self._reloader.changing.acquire()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._running_mark.remove()
            if not self.bequest:
                self._report_stop()
        if not self.bequest:
            log.info("stopped; the chains are removed")
        if self._parting_error:
            raise self._parting_error

    async def rehearse(self, inheritance: Inheritance) -> None:
        """Fail as a start would, but leave the queues and the ports to the daemon that is running."""
        rules = self._reloader.loaded.rules
        if str(self._state_dir) != inheritance.state_dir:
            raise InlineError("gateway.state_dir: changing it needs a stop and a start")
        if rules.metrics and str(rules.metrics.listen) != inheritance.metrics_listen:
            async with serving_metrics(rules.metrics.listen, self._status.scrape):
                pass
        await web_service.rehearse(rules)
        await self._dataplane.rehearse(inheritance)

    async def _start(self, started: contextlib.AsyncExitStack, inheritance: Inheritance | None) -> None:
        """Whatever can show that another daemon is here comes before the first change to the kernel."""
        rules = self._reloader.loaded.rules
        async with self._reloader.changing:
            started.enter_context(NamespaceClaim(self._whereabouts))
            await started.enter_async_context(self._control)
            if rules.metrics:
                await started.enter_async_context(serving_metrics(rules.metrics.listen, self._status.scrape))
            await self._dataplane.attacks.start()
            started.push_async_callback(_without_fail, self._stop_attacks)
            started.push_async_callback(self._stop_dataplane)
            if inheritance:
                inheritance.set_inheritable(False)
            await self._dataplane.start(inheritance)
            await self._decisions.start()
            started.push_async_callback(_without_fail, self._decisions.stop)
            await self._web.start()
            started.push_async_callback(_without_fail, self._stop_web)
            if inheritance:
                await inheritance.retire_the_rest()

    def _hand_back(self, inheritance: Inheritance, error: Exception) -> None:
        """Leave every child at work, old or new, for `standby`."""
        if not inheritance.is_retry:
            self._dataplane.faults.report("restart_failed", failure_text(error))
        self._bequeath(inheritance)
        if self._stopping.is_set():
            self._stop()

    def _bequeath(self, inheritance: Inheritance) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, restart.SIGNALS)
        self.bequest = inheritance

    def _stop(self) -> None:
        if self.bequest:  # it is too late to stop, so the signal is left pending for the next program
            signal.raise_signal(signal.SIGTERM)
        self._stopping.set()

    async def _stop_web(self) -> None:
        if self.bequest and (process := self._web.process):
            self._bequeathed_web = process
            self.bequest.children[WEB_PROCESS] = process.bequeath()
        await self._web.stop()

    async def _stop_dataplane(self) -> None:
        if not self.bequest:
            await self._dataplane.stop()
        elif self._ready.is_set():
            await self._dataplane.bequeath(self.bequest)
        else:  # it may not know yet what is in the kernel, and so leaves that alone
            await self._dataplane.pool.bequeath(self.bequest)

    async def _stop_attacks(self) -> None:
        await self._dataplane.attacks.stop(for_good=not self.bequest)

    async def _restart(self) -> dict[str, Any]:
        await self._ready.wait()
        metrics = self._reloader.loaded.rules.metrics
        async with contextlib.AsyncExitStack() as held:
            await held.enter_async_context(self._reloader.changing)
            if self._reloader.is_on_trial:
                raise InlineError(
                    "the rules are on trial; run `inline confirm`, or wait until they are undone"
                )
            listen, queues = str(metrics.listen) if metrics else "", self._dataplane.pool.queues()
            try:
                await restart.rehearse(Inheritance(str(self._state_dir), listen, queues, is_rehearsal=True))
            except InlineError as error:
                log.error("restart failed, so this version goes on: %s", " ".join(str(error).splitlines()))
                raise InlineError(
                    f"the installed version cannot start, so the running one goes on:\n{error}"
                ) from None
            if self._stopping.is_set():
                raise InlineError("Inline is stopping")
            held.pop_all()  # to the end, so that no repair takes the new version's chains for damage
        log.info("restarting")
        self._notifier.reloading()
        self._bequeath(Inheritance(str(self._state_dir)))
        self._stopping.set()
        return {"pid": os.getpid(), "version": __version__}

    async def _restarted(self) -> dict[str, Any]:
        if self.bequest:
            raise InlineError("the restart is still under way")
        await self._ready.wait()
        return await self._status.status()

    async def _apply(self, rules: Rules, *, going_back: bool) -> None:
        # The web process comes first because it is the likeliest to refuse, over a port or a page.
        try:
            await self._web.apply(rules)
        except InlineError as error:
            if not going_back:
                raise
            # An operator who is locked out needs the old chains back, whatever else fails.
            log.error("the web layer keeps the rules that it has: %s", error)
        await self._dataplane.apply(rules)
        await self._decisions.apply(rules)
        await self._dataplane.attacks.apply(rules)

    def _start_tasks(self) -> list[asyncio.Task[None]]:
        return [
            *self._dataplane.leases.start_tasks(),
            repeat(self._dataplane.xdp.keep_attached, 1),
            repeat(self._dataplane.relay_xdp_samples, 1),
            repeat(self._reload_on_hangup, 0),
            repeat(self._end_overdue_trial, 1),
            repeat(self._status.poll_metrics, 1),
            repeat(Health(self._dataplane, self._decisions, self._web).check, 1),
            repeat(self._dataplane.pool.keep_a_spare, 1),
            repeat(self._dataplane.pool.saved.write, 1),
            repeat(self._control.keep_open, 4),
            repeat(self._check_chains, 1),
            repeat(self._dataplane.check_kernel_tables, 1),
            repeat(self._dataplane.check_for_bypass, 1),
            repeat(self._dataplane.count_if_busy, 2),
        ]

    async def _reload_on_hangup(self) -> None:
        await self._hung_up.wait()
        self._hung_up.clear()
        with contextlib.suppress(InlineError):  # the reloader has logged it
            await self._reloader.reload()

    async def _end_overdue_trial(self) -> None:
        if await self._reloader.end_overdue_trial():
            self._parting_error = InlineError(
                "`inline confirm` did not follow in time, so Inline has stopped"
            )
            self._stopping.set()

    async def _check_chains(self) -> None:
        async with self._reloader.changing:
            if await self._dataplane.repair():
                await self._decisions.resync()
            await self._dataplane.follow_ipvs()
            await self._dataplane.follow_the_clock()

    async def _refresh_decisions(self) -> dict[str, Any]:
        async with self._reloader.changing:
            await self._decisions.refresh()
        return self._decisions.status()

    async def _list_filters(self) -> dict[str, Any]:
        await self._dataplane.leases.count()
        return {"filters": self._dataplane.leases.filters(), "store_fault": self._dataplane.manual.fault}

    async def _reload_filters(self) -> dict[str, Any]:
        async with self._reloader.changing:
            await self._dataplane.reload_filters()
        return await self._list_filters()

    def _report_stop(self) -> None:
        cause = ", because `inline confirm` did not follow in time" if self._parting_error else ""
        self._dataplane.faults.report("stopped", f"the daemon is stopping{cause}, so nothing is protected")

    def _whereabouts(self) -> dict[str, str]:
        return {"state_dir": str(self._state_dir), "rules_file": str(self._reloader.loaded.file)}

    def _say_ready(self) -> None:
        loaded = self._reloader.loaded
        self._reloader.log_warnings()
        workers = ", ".join(slot.name for slot in self._dataplane.pool.slots) or "none"
        log.info(
            "Inline %s is ready: %s, rules %s from %s, workers: %s",
            *(__version__, self._status.mode().replace("_", " "), loaded.version, loaded.file, workers),
        )
        self._reloader.announce()


async def _without_fail(stop: Callable[[], Awaitable[None]]) -> None:
    """A service that will not stop must not keep the chains in place."""
    try:
        await asyncio.wait_for(stop(), STOP_SECONDS)
    except Exception:
        log.exception("a service did not stop cleanly")
