"""The daemon's account of itself: the answers to `status`, `why` and `sample`, and the metrics."""

import asyncio
import contextlib
import os
import resource
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from inline import __version__
from inline.daemon.dataplane import Dataplane
from inline.daemon.log import LINES_LEFT_OUT, BoundedLog
from inline.daemon.pool import ANSWER_SECONDS
from inline.daemon.reload import Reloader
from inline.daemon.stats import Rates, totals
from inline.daemon.worker_messages import GetEpisodes, GetHeaviest, GetPackets
from inline.daemon.worker_slot import UNJUDGED
from inline.decisions.service import DecisionService
from inline.engine.engine import VERDICT_COUNTS
from inline.engine.events import Episode, Event
from inline.engine.guards import GUARDS
from inline.engine.outcome import REASONS, VERDICTS
from inline.errors import BadInputError
from inline.metrics import TABLE_CAPACITY, TABLE_ENTRIES, TABLE_EVICTIONS, MetricSample, gauge
from inline.rules.values import parse_network
from inline.text import printable
from inline.units import SECOND
from inline.web.service import WebService

# A slow iptables makes the figures older, not the answer later.
COUNTING_SECONDS = 3
HEAVIEST_WITHIN_NS = 10 * SECOND
MAX_HEAVIEST = 10
MAX_EPISODES = 50
SAMPLE_PACKETS = 400
SAMPLE_NS = SECOND // 3

BUILD_INFO = gauge("inline_build_info", "Always 1; the label is Inline's version.", "version")
START_TIME = gauge("inline_start_time_seconds", "When the daemon started.")
REPORT_ONLY = gauge("inline_report_only", "1 if this table of the rules counts without dropping.", "section")
ATTACKS = gauge("inline_attacks", "Attacks under way.")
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

    def mode(self) -> str:
        modes = set(self._modes().values())
        return modes.pop() if len(modes) == 1 else "mixed"

    async def poll_metrics(self) -> None:
        """Often, because what a worker has counted since the last time dies with it."""
        await self._dataplane.pool.poll(with_metrics=True)
        self._mark(self._dataplane.metrics())

    async def scrape(self) -> list[MetricSample]:
        return [
            *await self._fresh_metrics(),
            *self._reloader.metrics(),
            *self._decisions.metrics(),
            *self._web.metrics(),
            *(REPORT_ONLY.sample(mode == "report_only", name) for name, mode in self._modes().items()),
            *self._memory(),
            ATTACKS.sample(len(self._dataplane.events.open.attacks())),
            LINES_LEFT_OUT.sample(self._log.left_out),
            BUILD_INFO.sample(1, __version__),
            START_TIME.sample(self._started),
        ]

    async def status(self) -> dict[str, Any]:
        samples = await self._fresh_metrics()
        heaviest, _ = await self._episodes(GetHeaviest(time.monotonic_ns() - HEAVIEST_WITHIN_NS))
        reasons = totals(samples, VERDICT_COUNTS.name, "reason")
        events = self._dataplane.events.open
        return {
            "version": __version__,
            "pid": os.getpid(),
            "uptime_seconds": round(time.time() - self._started, 1),
            "mode": self.mode(),
            "modes": self._modes(),
            "fail_open": self._reloader.loaded.rules.gateway.fail_open,
            "rules": self._reloader.status(),
            "rates": self._rates.per_second(),
            "verdicts": _verdicts(samples),
            "reasons": {reason: count for reason, count in reasons.items() if reason and count},
            "unjudged": {"passed": 0, "dropped": 0} | totals(samples, UNJUDGED.name, "fate"),
            "attacks": [_event_json(event) for event in events.attacks()],
            "defences": [_event_json(event) for event in events.defences()],
            "heaviest": sorted(heaviest, key=lambda episode: -episode["packets"])[:MAX_HEAVIEST],
            "tables": _tables(samples),
            "workers": [slot.status() for slot in self._dataplane.pool.slots],
            "firewall": {"intact": self._dataplane.is_intact, "repairs": self._dataplane.repairs},
            "decisions": self._decisions.status(),
            "web": self._web.status(),
        }

    async def why(self, address: str) -> dict[str, Any]:
        try:
            network = parse_network(address)
        except ValueError:
            raise BadInputError(f"{printable(str(address))} is not an IP address") from None
        episodes, silent = await self._episodes(GetEpisodes(network.network_address))
        decisions = [decision.to_json() for decision in self._decisions.about(str(network))]
        servers = self._reloader.loaded.rules.gateway.servers
        return {
            "address": address,
            "protected": any(network.network_address in each for each in servers),
            "decisions": self._decisions.static_about(str(network)) + decisions,
            "limited": sorted(episodes, key=lambda episode: -episode["last"])[:MAX_EPISODES],
            "silent_workers": silent,
        }

    async def sample(self) -> dict[str, Any]:
        """A few hundred of the next packets, each as its wall time in ns, its base64 and its size."""
        answers = await self._dataplane.pool.ask_all(
            GetPackets(SAMPLE_PACKETS, time.monotonic_ns() + SAMPLE_NS), 2 * ANSWER_SECONDS
        )
        return {"packets": sorted(row for rows in answers.values() for row in rows)}

    async def _fresh_metrics(self) -> list[MetricSample]:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._dataplane.count()), COUNTING_SECONDS)
        samples = self._dataplane.metrics()
        self._mark(samples)
        return samples

    def _mark(self, samples: list[MetricSample]) -> None:
        unjudged = sum(totals(samples, UNJUDGED.name, "fate").values())
        self._rates.mark(time.monotonic(), {**_verdicts(samples), "unjudged": unjudged})

    async def _episodes(self, question: GetHeaviest | GetEpisodes) -> tuple[list[dict[str, Any]], list[str]]:
        """What the workers remember, and the names of those that did not say."""
        answers = await self._dataplane.pool.ask_all(question, 2 * ANSWER_SECONDS)
        silent = [slot.name for slot in self._dataplane.pool.slots if slot not in answers]
        return [_episode_json(Episode(*row)) for rows in answers.values() for row in rows], silent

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


def _verdicts(samples: list[MetricSample]) -> dict[str, int]:
    return dict.fromkeys(VERDICTS, 0) | totals(samples, VERDICT_COUNTS.name, "verdict")


def _tables(samples: list[MetricSample]) -> dict[str, dict[str, int]]:
    columns = {"entries": TABLE_ENTRIES, "capacity": TABLE_CAPACITY, "evictions": TABLE_EVICTIONS}
    values = {column: totals(samples, metric.name, "table") for column, metric in columns.items()}
    return {
        table: {column: values[column].get(table, 0) for column in columns} for table in values["entries"]
    }


def _wall_time(monotonic_ns: int) -> float:
    return round(time.time() - (time.monotonic_ns() - monotonic_ns) / SECOND, 3)


def _event_json(event: Event) -> dict[str, Any]:
    return {"kind": event.kind, "target": event.target, "detail": event.detail, "since": _wall_time(event.at)}


def _episode_json(episode: Episode) -> dict[str, Any]:
    times = {"first": _wall_time(episode.first), "last": _wall_time(episode.last)}
    return {**episode._asdict(), **times, "meaning": REASONS[episode.reason].meaning}
