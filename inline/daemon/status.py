"""The daemon's account of itself: the answers to `status`, `why` and `sample`, and the metrics."""

import asyncio
import contextlib
import os
import resource
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from inline import __version__
from inline.daemon.dataplane import Dataplane
from inline.daemon.drops import episode_json
from inline.daemon.kernel_verdicts import KERNEL_VERDICTS, KernelVerdicts
from inline.daemon.log import LINES_LEFT_OUT, BoundedLog
from inline.daemon.pool import ANSWER_SECONDS
from inline.daemon.reload import Reloader
from inline.daemon.stats import Rates, totals
from inline.daemon.why import event_json, why
from inline.daemon.worker_messages import GetHealth, GetHeaviest, GetPackets, GetServices
from inline.daemon.worker_slot import UNJUDGED, WorkerSlot
from inline.decisions.service import DecisionService
from inline.engine.dns.guard import INTERCEPTED
from inline.engine.engine import FAULT, VERDICT_COUNTS
from inline.engine.events import Episode
from inline.engine.guards import GUARDS
from inline.engine.outcome import VERDICTS
from inline.errors import InlineError
from inline.kernel.firewall.steering import SAMPLING_GUARD
from inline.metrics import TABLE_CAPACITY, TABLE_ENTRIES, TABLE_EVICTIONS, MetricSample, gauge
from inline.rules.root import Rules, remembered
from inline.units import SECOND
from inline.web.service import WebService

# A slow iptables makes the figures older, not the answer later.
COUNTING_SECONDS = 3
HEAVIEST_WITHIN_NS = 10 * SECOND
MAX_HEAVIEST = 10
SAMPLE_PACKETS = 400
SAMPLE_NS = SECOND // 3

BUILD_INFO = gauge("inline_build_info", "Always 1; the label is Inline's version.", "version")
START_TIME = gauge("inline_start_time_seconds", "When the daemon started.")
REPORT_ONLY = gauge("inline_report_only", "1 if this table of the rules counts without dropping.", "section")
MEMORY = gauge("inline_resident_memory_bytes", "Memory of each of Inline's processes.", "process")


class Status:
    def __init__(
        self,
        reloader: Reloader,
        dataplane: Dataplane,
        decisions: DecisionService,
        web: WebService,
        log: BoundedLog,
    ) -> None:
        self._reloader = reloader
        self._dataplane = dataplane
        self._decisions = decisions
        self._web = web
        self._log = log
        self._started = time.time()
        self._rates = Rates()
        self._activity: object = None
        self._latest: list[MetricSample] = []
        self.dashboard: Callable[[], dict[str, Any] | None] = lambda: None
        self._kernel_verdicts = KernelVerdicts(dataplane.leases.verdicts)

    def mode(self) -> str:
        modes = set(self._modes().values())
        return modes.pop() if len(modes) == 1 else "mixed"

    async def poll_metrics(self) -> None:
        """Often, because what a worker has counted since the last time dies with it."""
        dataplane, before = self._dataplane, self._activity
        counted = dataplane.readings.counted_at, dataplane.leases.verdicts.total()
        self._activity = dataplane.pool.activity(), counted
        if before == self._activity and not dataplane.attacks.under_way():
            self._rates.mark_unchanged(time.monotonic())
            return
        await self._dataplane.pool.poll(with_metrics=True)
        self._samples()

    async def scrape(self) -> list[MetricSample]:
        return [
            *await self._fresh_metrics(),
            *self._dataplane.drops.metrics(),
            *self._reloader.metrics(),
            *self._decisions.metrics(),
            *self._web.metrics(),
            *(REPORT_ONLY.sample(mode == "report_only", name) for name, mode in self._modes().items()),
            *self._memory(),
            *self._dataplane.faults.metrics(),
            LINES_LEFT_OUT.sample(self._log.left_out),
            BUILD_INFO.sample(1, __version__),
            START_TIME.sample(self._started),
        ]

    async def status(self) -> dict[str, Any]:
        await self._fresh_metrics()
        answers = await self._ask_all(GetHeaviest(time.monotonic_ns() - HEAVIEST_WITHIN_NS))
        heaviest = [episode_json(Episode(*row)) for rows in answers.values() for row in rows]
        heaviest.sort(key=lambda episode: -episode["packets"])
        return self.snapshot() | {"heaviest": heaviest[:MAX_HEAVIEST]}

    def rates(self) -> dict[str, float]:
        return self._rates.per_second()

    def snapshot(self) -> dict[str, Any]:
        """As of the last poll. It asks no worker, and runs no program."""
        samples = self._latest or self._samples()
        reasons = _all_verdicts(samples, "reason")
        dataplane = self._dataplane
        return {
            "version": __version__,
            "pid": os.getpid(),
            "uptime_seconds": round(time.time() - self._started, 1),
            "mode": self.mode(),
            "modes": self._modes(),
            "host_modes": _host_modes(self._reloader.loaded.rules),
            "fail_open": self._reloader.loaded.rules.gateway.fail_open,
            "rules": self._reloader.status(),
            "rates": self.rates(),
            "verdicts": _verdicts(samples),
            "reasons": {reason: count for reason, count in reasons.items() if reason and count},
            "unjudged": {"passed": 0, "dropped": 0} | totals(samples, UNJUDGED.name, "fate"),
            "would_drop": _would_drop(samples),
            "dropped_by_kernel": totals(samples, KERNEL_VERDICTS.name, "verdict").get("drop", 0),
            "intercepted": int(sum(each.value for each in samples if each.metric == INTERCEPTED.name)),
            "faults": dataplane.faults.status(),
            "attacks": [each.to_json() for each in dataplane.attacks.under_way()],
            "defences": [event_json(event) for event in dataplane.events.defences.on()],
            "filters": dataplane.leases.filters(),
            "notify": [each.status() for each in dataplane.attacks.receivers.all],
            "tables": _tables(samples),
            "workers": [slot.status() for slot in self._dataplane.pool.slots],
            "firewall": {
                "intact": dataplane.is_intact,
                "repairs": dataplane.repairs,
                "gaps": list(map(str, dataplane.gaps)),
            },
            "fast_path": dataplane.fast_path.status(),
            "xdp": dataplane.fast_path.xdp_status(),
            "decisions": self._decisions.status(),
            "web": self._web.status(),
            "dashboard": self.dashboard(),
        }

    async def services(self) -> dict[str, Any]:
        if not self._reloader.loaded.rules.floods:
            raise InlineError("services are learned only under a [floods] table, and the rules have none")
        listed = [each for each in (await self._ask_all(GetServices())).values() if each is not None]
        if not listed:
            raise InlineError("the floods worker does not answer; see `inline status`")
        return {"services": listed[0]}

    async def health(self, most: int, within: float) -> dict[str, Any] | None:
        """Of the services, if the flood guard says in time. No worker that gives verdicts is asked."""
        for slot in self._dataplane.pool.slots:
            if slot.kind == SAMPLING_GUARD and slot.process:
                with contextlib.suppress(InlineError):
                    return dict(await slot.process.ask(GetHealth(most), within))
        return None

    async def why(self, address: str, since: float | None = None) -> dict[str, Any]:
        """As of the last count of the kernel's drops. It runs no program."""
        return await why(address, since, self._reloader.loaded.rules, self._dataplane, self._decisions)

    async def fresh_why(self, address: str, since: float | None = None) -> dict[str, Any]:
        await self._fresh_metrics()
        return await self.why(address, since)

    async def sample(self) -> dict[str, Any]:
        """A few hundred of the next packets, each as its wall time in ns, its base64 and its size."""
        answers = await self._dataplane.pool.ask_all(
            GetPackets(SAMPLE_PACKETS, time.monotonic_ns() + SAMPLE_NS), 2 * ANSWER_SECONDS
        )
        # The flood guard's sample holds packets that the queues hold too, and is drawn at another rate.
        queued = [rows for slot, rows in answers.items() if slot.kind != SAMPLING_GUARD]
        return {
            "packets": sorted(row for rows in queued for row in rows),
            "nat64_prefixes": self._reloader.loaded.rules.gateway.nat64_prefixes,
        }

    async def _fresh_metrics(self) -> list[MetricSample]:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._dataplane.readings.count()), COUNTING_SECONDS)
        return self._samples()

    def _samples(self) -> list[MetricSample]:
        counted = self._dataplane.metrics() + self._dataplane.attacks.metrics()
        self._dataplane.drops.count_unleased(counted)
        samples = counted + self._kernel_verdicts.read(counted, self._modes().get("floods") == "enforcing")
        unjudged = sum(totals(samples, UNJUDGED.name, "fate").values())
        self._rates.mark(
            time.monotonic(), {**_verdicts(samples), "unjudged": unjudged, "would_drop": _would_drop(samples)}
        )
        self._latest = samples
        return samples

    async def _ask_all(self, question: GetHeaviest | GetServices) -> dict[WorkerSlot, Any]:
        return await self._dataplane.pool.ask_all(question, 2 * ANSWER_SECONDS)

    def _modes(self) -> dict[str, str]:
        rules = self._reloader.loaded.rules
        sections = {name: getattr(rules, name) for name in (*GUARDS, "http", "decisions")}
        return {
            name: "report_only" if rules.only_reports(section) else "enforcing"
            for name, section in sections.items()
            if section is not None
        }

    def _memory(self) -> Iterable[MetricSample]:
        pids = {slot.name: slot.process.pid for slot in self._dataplane.pool.slots if slot.process}
        if web := self._web.status().get("pid"):
            pids["web"] = web
        for name, pid in {"supervisor": os.getpid(), **pids}.items():
            with contextlib.suppress(OSError):
                pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
                yield MEMORY.sample(pages * resource.getpagesize(), name)


@remembered
def _host_modes(rules: Rules) -> dict[str, list[str]]:
    return {
        "report_only": rules.hosts_with(report_only=True),
        "enforcing": rules.hosts_with(report_only=False),
    }


def _verdicts(samples: list[MetricSample]) -> dict[str, int]:
    return dict.fromkeys(VERDICTS, 0) | _all_verdicts(samples, "verdict")


def _all_verdicts(samples: list[MetricSample], label: str) -> Counter[str]:
    """The workers' and the kernel's."""
    return Counter(totals(samples, VERDICT_COUNTS.name, label)) + Counter(
        totals(samples, KERNEL_VERDICTS.name, label)
    )


def _would_drop(samples: list[MetricSample]) -> int:
    """The packets that passed only because of report-only."""
    counts = (each for each in samples if each.metric in (VERDICT_COUNTS.name, KERNEL_VERDICTS.name))
    return sum(
        int(n) for _, (verdict, reason), n in counts if verdict == "accept" and reason not in ("", FAULT.name)
    )


def _tables(samples: list[MetricSample]) -> dict[str, dict[str, int]]:
    columns = {"entries": TABLE_ENTRIES, "capacity": TABLE_CAPACITY, "evictions": TABLE_EVICTIONS}
    values = {column: totals(samples, metric.name, "table") for column, metric in columns.items()}
    return {
        table: {column: values[column].get(table, 0) for column in columns} for table in values["entries"]
    }
