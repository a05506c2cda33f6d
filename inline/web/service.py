"""The supervisor's handle on the web layer: it starts, feeds, watches and restarts the web process."""

import asyncio
import logging
import time
from collections import Counter
from typing import Any

from inline.child import START_SECONDS, Child, keep_running
from inline.decisions.model import FAILED_CHALLENGE, LOG, Decision, DecisionType
from inline.decisions.service import DecisionService
from inline.errors import InlineError
from inline.metrics import TABLE_CAPACITY, TABLE_ENTRIES, TABLE_EVICTIONS, MetricSample
from inline.rules import Rules
from inline.throttle import Throttle
from inline.web import metrics
from inline.web.commands import Apply, Listen, MirrorDecisions
from inline.web.gate.answers import Reason
from inline.web.gate.state import TABLES
from inline.web.logs.follow import LogFollower
from inline.web.messages import WEB, Message
from inline.web.penalties import Penalties
from inline.web.setup import Setup, prepare

COUNTED = (*Reason, *TABLES, "read_lines", "junk_lines", "rule_matches", "lost_offences", "lost_reports")
DECISIONS_IN_A_COMMAND = 1000
LOG_POLL_SECONDS = 0.05

log = logging.getLogger(__name__)


class WebService:
    """Does nothing while the rules have no `[http]`."""

    def __init__(self, rules: Rules, decisions: DecisionService) -> None:
        self._first_rules = rules
        self._decisions = decisions
        self._layer: _Layer | None = None
        decisions.subscribe(self._mirror)

    async def start(self) -> None:
        """Returns once the gate answers. Raises InlineError."""
        await self.apply(self._first_rules)

    async def apply(self, rules: Rules) -> None:
        """Raises InlineError, and then what ran before is still running."""
        if not rules.http:
            await self.stop()
            return
        setup = await asyncio.to_thread(prepare, rules, rules.http)
        if self._layer:
            await self._layer.apply(setup)
            return
        self._layer = _Layer(setup, self._decisions)
        try:
            await self._layer.start()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        layer, self._layer = self._layer, None
        if layer:
            await layer.stop()

    def metrics(self) -> list[MetricSample]:
        return self._layer.metrics() if self._layer else []

    def status(self) -> dict[str, Any]:
        return self._layer.status() if self._layer else {}

    def _mirror(self, added: list[Decision], removed: list[Decision]) -> None:
        if self._layer and self._layer.child:
            self._layer.child.send(MirrorDecisions(added, removed))


class _Layer:
    """The web layer while it is on."""

    def __init__(self, setup: Setup, decisions: DecisionService) -> None:
        self.child: Child[Message] | None = None
        self._is_listening = False
        self._setup = setup
        self._decisions = decisions
        self._penalties = Penalties(setup, decisions)
        self._follower: LogFollower | None = None
        self._reading = asyncio.Lock()
        self._changing = asyncio.Lock()
        self._counts: Counter[str] = Counter()
        self._entries: dict[str, int] = {}
        self._restarts = 0
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self._follow()
        keeping = keep_running(await self._launch(), self._reap, self._launch)
        self._tasks = [asyncio.create_task(job) for job in (keeping, self._feed_log())]

    async def apply(self, setup: Setup) -> None:
        async with self._changing:
            self._setup = setup
            self._penalties.apply(setup)
            await self._follow()
            try:
                if self.child:
                    await self.child.ask(Apply(setup), START_SECONDS)
            except InlineError as error:
                log.error("%s; its successor gets the new rules", error)

    async def stop(self) -> None:
        async with self._reading:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
        if self.child:
            await self.child.reap()
        if self._follower:
            self._follower.close()

    def status(self) -> dict[str, Any]:
        http, counts, follower = self._setup.http, self._counts, self._follower
        return {
            "listen": str(http.listen),
            "up": self._is_up,
            "pid": self.child and self.child.pid,
            "restarts": self._restarts,
            "report_only": self._setup.report_only,
            "ban_log_fault": self._penalties.ban_log_fault,
            "requests": {reason.value: counts[reason] for reason in Reason if counts[reason]},
            "access_log": follower
            and {
                "path": str(follower.path),
                "lines": counts["read_lines"],
                "junk": counts["junk_lines"],
                "matches": counts["rule_matches"],
                "backlog_bytes": follower.backlog,
                "fault": follower.problem,
            },
        }

    def metrics(self) -> list[MetricSample]:
        counts, earned = self._counts, self._penalties.earned
        causes = [(origin, kind) for origin in (LOG, FAILED_CHALLENGE) for kind in DecisionType]
        samples = [
            metrics.UP.sample(int(self._is_up)),
            metrics.RESTARTS.sample(self._restarts),
            *(metrics.REQUESTS.sample(counts[reason], reason.value) for reason in Reason),
            *(metrics.OFFENCES.sample(earned[origin, kind], origin, kind.value) for origin, kind in causes),
            *(metrics.LOST.sample(counts[f"lost_{what}"], what) for what in ("offences", "reports")),
            metrics.LOST.sample(self._penalties.unlogged, "ban_log_lines"),
            *(TABLE_ENTRIES.sample(self._entries.get(table, 0), table) for table in TABLES),
            *(TABLE_CAPACITY.sample(self._setup.http.max_table_size, table) for table in TABLES),
            *(TABLE_EVICTIONS.sample(counts[table], table) for table in TABLES),
        ]
        if self._follower:
            samples += [
                *(metrics.LOG_LINES.sample(counts[f"{result}_lines"], result) for result in ("read", "junk")),
                metrics.RULE_MATCHES.sample(counts["rule_matches"]),
                metrics.LOG_BACKLOG.sample(self._follower.backlog),
                metrics.LOG_UP.sample(int(not self._follower.problem)),
            ]
        return samples

    @property
    def _is_up(self) -> bool:
        return self._is_listening and self.child is not None and not self.child.is_gone

    async def _launch(self) -> Child[Message]:
        async with self._changing:
            child = await Child.spawn(WEB)
            child.on_beat = self._receive
            try:
                await child.ask(Apply(self._setup), START_SECONDS)
                # From here on it is sent each change, so the copy and the changes leave no gap.
                self.child, in_force = child, self._decisions.in_force()
                for start in range(0, len(in_force), DECISIONS_IN_A_COMMAND):
                    child.send(MirrorDecisions(in_force[start : start + DECISIONS_IN_A_COMMAND], []))
                await child.ask(Listen(), START_SECONDS)
            except BaseException:
                self.child = None
                await child.reap()
                raise
            self._is_listening = True
            return child

    async def _reap(self, child: Child[Message]) -> None:
        self._is_listening = False
        log.error("the web process is being replaced: it %s", await child.reap())
        self.child = None
        self._restarts += 1

    async def _receive(self, message: Message) -> None:
        for name in COUNTED:
            self._counts[name] += message.counts.get(name, 0)
        self._entries = message.tables
        await self._penalties.receive(message)

    async def _follow(self) -> None:
        path = self._setup.http.access_log
        async with self._reading:
            if self._follower and self._follower.path != path:
                self._follower.close()
                self._follower = None
            if path and not self._follower:
                self._follower = await asyncio.to_thread(LogFollower, path)

    async def _feed_log(self) -> None:
        """The supervisor reads the log, because the web process may not, and parses none of it."""
        throttle = Throttle()
        while True:
            lines, child = b"", self.child
            async with self._reading:
                if (follower := self._follower) and self._is_up:
                    lines = await asyncio.to_thread(follower.read, time.monotonic())
            if follower and (problem := follower.problem) and throttle.allows(problem):
                log.warning("cannot read the access log %s: %s; still trying", follower.path, problem)
            if child and lines:
                await child.feed(lines)
            if not (follower and follower.backlog and self._is_up):
                await asyncio.sleep(LOG_POLL_SECONDS)
