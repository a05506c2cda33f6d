"""The daemon's main process. It judges nothing itself: it starts, watches, reloads and stops the rest."""

import asyncio
import contextlib
import gc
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
from inline.daemon.drops import SAVING_SECONDS
from inline.daemon.health import LINGER_SECONDS, Health, RunningMark
from inline.daemon.log import BoundedLog, logging_to
from inline.daemon.metrics_server import serving_metrics
from inline.daemon.reload import LoadedRules, Overrides, Reloader
from inline.daemon.restart import NewDaemon, OldDaemon
from inline.daemon.status import Status
from inline.daemon.systemd import Notifier
from inline.dashboard.service import Dashboard
from inline.decisions.service import DecisionService
from inline.errors import InlineError
from inline.filters.sharing import FilterSharing
from inline.kernel import privileges
from inline.kernel.privileges import Capability
from inline.rules import Rules
from inline.tasks import repeat
from inline.web.service import WebService

STOP_SECONDS = 10
COUNTING_SECONDS = 60  # of the operator's filters, for the hour of their drops

log = logging.getLogger(__name__)


def run_daemon(
    loaded: LoadedRules, overrides: Overrides, parser: str, confirm: float | None, old: OldDaemon | None
) -> None:
    if not privileges.holds(Capability.NET_ADMIN):
        raise InlineError("`inline run` needs root, or CAP_NET_ADMIN and CAP_NET_RAW; try sudo")
    with logging_to(sys.stderr.fileno()) as bounded_log:
        with restart.reporting_to(old):
            supervisor = Supervisor(loaded, overrides, parser, bounded_log, old)
        new = asyncio.run(supervisor.run(None if old else confirm))
    if new:
        del supervisor
        gc.collect()  # this process may stay for long, and needs none of its tables
        new.exit_after_it()


class Supervisor:
    def __init__(
        self,
        loaded: LoadedRules,
        overrides: Overrides,
        parser: str,
        bounded_log: BoundedLog,
        old: OldDaemon | None,
    ) -> None:
        self._old = old
        self._notifier = Notifier(os.environ, is_main=old is None or old.has_ended)
        self._reloader = Reloader(loaded, overrides, self._apply, self._notifier)
        self._decisions = DecisionService(loaded.rules)
        self._dataplane = Dataplane(loaded.rules, parser, self._decisions.allowed)
        self._decisions.mirror_lists(self._dataplane.fast_path.set_lists)
        self._sharing = FilterSharing(self._dataplane.manual.store, self._decisions)
        self._web = WebService(loaded.rules, self._decisions)
        self._web.on_attack_reports = partial(self._dataplane.attacks.receive, "web")
        self._status = Status(self._reloader, self._dataplane, self._decisions, self._web, bounded_log)
        self._dashboard = Dashboard(
            lambda: self._reloader.loaded.rules, self._status, self._dataplane.attacks
        )
        self._status.dashboard = self._dashboard.status
        self._health = Health(self._dataplane, self._decisions, self._web)
        self._state_dir = loaded.rules.gateway.state_dir.absolute()
        self._running_mark = RunningMark(self._state_dir)
        self._control = ControlServer(
            self._state_dir,
            {
                "status": self._status.status,
                "why": self._status.fresh_why,
                "services": self._status.services,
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
        self._ports = contextlib.AsyncExitStack()
        self._tasks: list[asyncio.Task[None]] = []
        self._new: NewDaemon | None = None  # while it starts, and once it has taken over
        self._is_replaced = False
        self._ready = asyncio.Event()
        self._stopping = asyncio.Event()
        self._hung_up = asyncio.Event()
        self._parting_error: InlineError | None = None

    async def run(self, confirm: float | None) -> NewDaemon | None:
        """Until it is stopped, or until a new daemon has taken over."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stopping.set)
        loop.add_signal_handler(signal.SIGINT, self._stopping.set)
        loop.add_signal_handler(signal.SIGHUP, self._hung_up.set)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, restart.SIGNALS)  # 0.2.0 leaves them blocked
        async with contextlib.AsyncExitStack() as started:
            started.callback(repeat(self._feed_watchdog, 1).cancel)
            with restart.reporting_to(self._old):
                await self._start(started)
            if confirm:
                self._reloader.start_trial(confirm, None)
            self._start_tasks()
            if self._old:
                await self._old.gone()
            self._say_ready()
            self._running_mark.set(self._dataplane.faults)
            self._ready.set()
            await self._stopping.wait()
            if not self._is_replaced:
                await self._begin_to_stop()
        if self._is_replaced:
            return self._new
        log.info("stopped; the chains are removed")
        if self._parting_error:
            raise self._parting_error
        return None

    async def _start(self, started: contextlib.AsyncExitStack) -> None:
        """Whatever can show that another daemon is here comes before the first change to the kernel."""
        old, dataplane = self._old, self._dataplane
        async with self._reloader.changing:
            if old:
                if old.state_dir != self._state_dir:
                    raise InlineError("gateway.state_dir: changing it needs a stop and a start")
                dataplane.leases.is_writing = False
                await dataplane.pool.add_spares(self._reloader.loaded.rules)
            inheritance = await old.pause(self._reloader.loaded.rules) if old else restart.Inheritance()
            started.push_async_callback(self._ports.aclose)
            await self._open_ports()
            await dataplane.attacks.start()
            started.push_async_callback(_without_fail, self._stop_attacks)
            started.push_async_callback(self._stop_dataplane)
            with dataplane.pool.taking_over(old, inheritance):
                await dataplane.start(inheritance)
            await self._decisions.start()
            started.push_async_callback(_without_fail, self._decisions.stop)
            await self._web.start()
            started.push_async_callback(_without_fail, self._web.stop)
            if old:
                await dataplane.replace_old_leases(inheritance)
                if not old.has_ended:  # so it can still go on in our place
                    await dataplane.pool.require_healthy()
                    if self._stopping.is_set():
                        raise InlineError("it was told to stop")
                await old.finish()
                self._notifier.is_main = True

    async def _open_ports(self) -> None:
        self._ports.enter_context(NamespaceClaim(self._whereabouts))
        await self._ports.enter_async_context(self._control)
        self._ports.callback(self._dashboard.close)  # its task opens it
        if metrics := self._reloader.loaded.rules.metrics:
            await self._ports.enter_async_context(serving_metrics(metrics.listen, self._status.scrape))

    async def _begin_to_stop(self) -> None:
        self._notifier.stopping()
        if self._new:
            self._new.interrupt()
        # Held to the end, so that no reload or repair puts back what is being removed.
        await self._reloader.changing.acquire()
        await self._stop_tasks()
        self._running_mark.remove()
        cause = ", because `inline confirm` did not follow in time" if self._parting_error else ""
        self._dataplane.faults.report("stopped", f"the daemon is stopping{cause}, so nothing is protected")

    async def _stop_dataplane(self) -> None:
        if self._is_replaced:
            await self._dataplane.leave()
        else:
            await self._dataplane.stop()

    async def _stop_attacks(self) -> None:
        await self._dataplane.attacks.stop(for_good=not self._is_replaced)

    async def _restart(self) -> dict[str, Any]:
        await self._ready.wait()
        if self._new or self._stopping.is_set():
            raise InlineError("Inline is stopping, or restarting already")
        self._require_confirmed()
        waiter = self._old.waiter if self._old else None
        try:
            self._new = NewDaemon(restart.command_line(), self._state_dir, waiter)
            log.info("restarting: process %d is to take over", self._new.pid)
            await self._give_way_to(self._new)
        except InlineError as error:
            cause = " ".join(str(error).splitlines())
            detail = f"the installed version did not start, so this one goes on: {cause}"
            self._dataplane.faults.clear("restart_failed")  # so that each try's cause is told
            self._dataplane.faults.report("restart_failed", detail, seconds=LINGER_SECONDS)
            raise InlineError(
                f"the installed version cannot start, so the running one goes on:\n{error}"
            ) from None
        finally:
            self._new = self._new if self._is_replaced else None
        return {"pid": os.getpid(), "version": __version__}

    async def _give_way_to(self, new: NewDaemon) -> None:
        async with contextlib.AsyncExitStack() as on_failure:
            on_failure.push_async_callback(new.kill)
            await new.prepared()
            # Held to the end, so that no repair takes the new version's chains for damage.
            await on_failure.enter_async_context(self._reloader.changing)
            self._require_confirmed()
            on_failure.push_async_callback(self._resume)
            on_failure.push_async_callback(new.kill)  # first, so that its ports and queues are free
            await new.take_over(await self._pause(), self._dataplane.pool.release)
            if self._stopping.is_set():
                raise InlineError("Inline is stopping")
            on_failure.pop_all()
        self._is_replaced = True
        self._running_mark.remove()
        self._notifier.give_way_to(new.pid)
        new.let_go()
        self._stopping.set()

    def _require_confirmed(self) -> None:
        if self._reloader.is_on_trial:
            raise InlineError("the rules are on trial; run `inline confirm`, or wait until they are undone")

    async def _pause(self) -> restart.Inheritance:
        """Stop all that two daemons cannot do at once. The decisions and the web layer go on."""
        await self._stop_tasks()
        await self._dataplane.attacks.pause()
        inheritance = await self._dataplane.pause()
        await self._ports.aclose()
        return inheritance

    async def _resume(self) -> None:
        """Each step is tried whatever became of the others, and the periodic tasks try again."""
        self._dataplane.attacks.resume()
        for step in (self._dataplane.resume, self._decisions.resync, self._open_ports):
            try:
                await step()
            except InlineError as error:
                log.error("%s", error)
        self._start_tasks()

    async def _restarted(self) -> dict[str, Any]:
        """Only a daemon that is at work answers this. 0.2.0 answers `restart` before it has done so."""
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

    def _start_tasks(self) -> None:
        self._tasks = [
            *self._dataplane.leases.start_tasks(),
            repeat(self._dataplane.fast_path.keep_attached, 1, self._dataplane.fast_path.is_wanted),
            repeat(self._dataplane.readings.relay_samples, 1),
            repeat(self._reload_on_hangup, 0),
            repeat(self._end_overdue_trial, 1),
            repeat(self._status.poll_metrics, 1),
            repeat(self._dataplane.drops.save, SAVING_SECONDS),
            repeat(self._dataplane.leases.count, COUNTING_SECONDS),
            repeat(self._dashboard.tick, 1),
            repeat(self._health.check, 1),
            repeat(partial(self._health.check_disk, self._state_dir), 4),
            repeat(self._dataplane.pool.keep_a_spare, 1),
            repeat(self._dataplane.pool.saved.write, 1),
            repeat(self._control.keep_open, 4),
            repeat(self._check_chains, 1),
            repeat(self._share_filters, 1),
            repeat(self._dataplane.readings.check_tables, 1),
            repeat(self._dataplane.check_for_bypass, 1),
            repeat(self._dataplane.readings.count_if_busy, 2),
        ]

    async def _stop_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    async def _feed_watchdog(self) -> None:
        if self._old or self._ready.is_set():  # in a restart, it is running already
            await self._notifier.alive()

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
        self._sharing.is_due = True
        return await self._list_filters()

    async def _share_filters(self) -> None:
        if await self._sharing.exchange():
            async with self._reloader.changing:
                await self._dataplane.take_shared_filters()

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
