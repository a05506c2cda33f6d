"""The supervisor's handle on the web layer: it starts, feeds, watches and restarts the web process."""

import asyncio
import itertools
import logging
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from inline.child import START_SECONDS, Child, keep_running
from inline.decisions.model import FAILED_CHALLENGE, LOG, Decision, DecisionType
from inline.decisions.service import DecisionService
from inline.engine.attack_counter import AttackReport
from inline.errors import BadInputError, InlineError
from inline.metrics import TABLE_CAPACITY, TABLE_ENTRIES, TABLE_EVICTIONS, MetricSample, counter, gauge
from inline.rules import Rules
from inline.rules.http import SiteChallenge
from inline.tasks import cancel_all, until_next
from inline.text import printable
from inline.throttle import Throttle
from inline.units import time_text
from inline.web import nginx_list
from inline.web.clients import ClientCache
from inline.web.denial_references import Reference, cause_of
from inline.web.floods import EVERYONE, SITE_CHALLENGE
from inline.web.gate.answers import GateReason
from inline.web.gate.state import TABLES
from inline.web.logs.sources import LogSources
from inline.web.messages import WEB, Configure, FloodReport, Listen, MirrorDecisions, WebBeat
from inline.web.penalties import Penalties, permitted_penalties
from inline.web.setup import Setup, prepare

COUNTED = (*GateReason, *TABLES, "read_lines", "junk_lines", "rule_matches", "lost_offences", "lost_reports")
DECISIONS_IN_A_COMMAND = 1000
LOG_POLL_SECONDS = 0.05
# A log that has been quiet for so long is read less often.
QUIET_AFTER_SECONDS = 10
QUIET_POLL_SECONDS = 1
MAX_ENDED_DENIALS = 10_000

UP = gauge("inline_web_up", "Whether the web process is serving.")
RESTARTS = counter("inline_web_restarts_total", "Times that the web process died or hung.")
REQUESTS = counter("inline_web_requests_total", "The gate's answers, by `X-Banjax-Decision`.", "reason")
CHALLENGED_SITES = gauge(
    "inline_web_challenged_sites", "Sites challenged for a flood or by `inline challenge`."
)
LOG_LINES = counter(
    "inline_web_log_lines_total",
    "Lines of the access log: read, junk, or refused as forged syslog.",
    "result",
)
LOG_BACKLOG = gauge("inline_web_log_backlog_bytes", "Bytes of the access log that are not yet read.")
LOG_UP = gauge("inline_web_log_up", "Whether every access log can be read.")
RULE_MATCHES = counter("inline_web_rule_matches_total", "Matches of log rules, whether or not they fired.")
OFFENCES = counter(
    "inline_web_offences_total", "Decisions earned; under report-only, they are not made.", "origin", "type"
)
LOST = counter(
    "inline_web_lost_total", "Offences, reports, ban log lines and syslog lines that were let go.", "what"
)

log = logging.getLogger(__name__)


class WebService:
    """Does nothing while the rules have no `[http]`."""

    def __init__(self, rules: Rules, decisions: DecisionService) -> None:
        self.on_attack_reports: Callable[[list[AttackReport]], None] | None = None
        self._rules = rules
        self._ended_denials: deque[Decision] = deque(maxlen=MAX_ENDED_DENIALS)
        self._decisions = decisions
        self._layer: _Layer | None = None
        self._list_fault: str | None = None
        decisions.subscribe(self._mirror)

    async def start(self) -> None:
        """Returns once the gate answers. Raises InlineError."""
        await self.apply(self._rules)

    async def apply(self, rules: Rules) -> None:
        """Raises InlineError, and then what ran before is still running."""
        if not rules.http:
            await self.stop()
            return
        setup = await asyncio.to_thread(prepare, rules, rules.http)
        self._list_fault = await asyncio.to_thread(
            nginx_list.publish, nginx_list.folder_of(rules), rules.http
        )
        if self._list_fault:
            log.error("%s", self._list_fault)
        self._rules = rules
        if self._layer:
            await self._layer.apply(setup)
            return
        self._layer = _Layer(setup, self._decisions, self._report_attacks)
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
        return self._layer.status() | {"nginx_list_fault": self._list_fault} if self._layer else {}

    async def explain(self, reference: str) -> dict[str, Any]:
        """Why the visitor who was given this reference was denied."""
        try:
            denial = Reference.parse(str(reference))
        except ValueError:
            raise BadInputError(f"{printable(str(reference))} is not a denied visitor's reference") from None
        return {
            "reference": str(denial),
            "time": time_text(denial.time),
            "decision": denial.reason.value,
            "explanation": denial.explanation(self._causes(denial)),
        }

    def _causes(self, reference: Reference) -> Iterator[str]:
        """Whatever is known that could have denied this address, the likeliest first."""
        http = self._rules.http
        yield from map(cause_of, self._decisions.about(reference.address))
        for each in itertools.chain(self._ended_denials, self._decisions.in_force()):
            if each.address is None or each.address.covers(reference.address):
                yield cause_of(each)
        if http:
            yield from http.user_agents.deny
            yield from (regex for site in http.site for regex in site.user_agents.deny)
            client = ClientCache(self._rules, http).at(str(reference.address))
            yield from (cause_of(each.decision_on(client, "", 0)) for each in permitted_penalties(http))

    def _report_attacks(self, reports: list[AttackReport]) -> None:
        if self.on_attack_reports:
            self.on_attack_reports(reports)

    def _mirror(self, added: list[Decision], removed: list[Decision]) -> None:
        self._ended_denials += (each for each in removed if each.type.refuses)
        if self._layer and self._layer.child:
            self._layer.child.send(MirrorDecisions(added, removed))


class _Layer:
    """The web layer while it is on."""

    def __init__(
        self, setup: Setup, decisions: DecisionService, report_attacks: Callable[[list[AttackReport]], None]
    ) -> None:
        self.child: Child[WebBeat] | None = None
        self._is_listening = False
        self._setup = setup
        self._decisions = decisions
        self._penalties = Penalties(setup, decisions)
        self._report_attacks = report_attacks
        self._flooded: list[str] = []
        self._logs = LogSources()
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
                    await self._send_setup(self.child)
            except InlineError as error:
                log.error("%s; its successor gets the new rules", error)

    async def stop(self) -> None:
        async with self._reading:
            await cancel_all(self._tasks)
        if self.child:
            await self.child.reap()
        self._logs.close()

    def status(self) -> dict[str, Any]:
        http, counts, logs = self._setup.http, self._counts, self._logs
        faults = [
            f"{name}: {each}" if len(logs.by_name) > 1 else each for name, each in logs.problems.items()
        ]
        return {
            "listen": str(http.listen),
            "up": self._is_up,
            "pid": self.child and self.child.pid,
            "restarts": self._restarts,
            "report_only": self._setup.report_only,
            "ban_log_fault": self._penalties.ban_log_fault,
            "requests": {reason.value: counts[reason] for reason in GateReason if counts[reason]},
            "challenged": self._challenged(),
            "access_log": {
                "path": ", ".join(logs.by_name),
                "lines": counts["read_lines"],
                "junk": counts["junk_lines"],
                "matches": counts["rule_matches"],
                "backlog_bytes": logs.backlog,
                "refused": logs.counts["refused_lines"],
                "lost": logs.counts["lost_syslog_lines"],
                "fault": "; ".join(faults) or None,
            }
            if logs.by_name
            else None,
        }

    def metrics(self) -> list[MetricSample]:
        counts, earned = self._counts, self._penalties.earned
        causes = [(origin, kind) for origin in (LOG, FAILED_CHALLENGE) for kind in DecisionType]
        samples = [
            UP.sample(int(self._is_up)),
            RESTARTS.sample(self._restarts),
            *(REQUESTS.sample(counts[reason], reason.value) for reason in GateReason),
            *(OFFENCES.sample(earned[origin, kind], origin, kind.value) for origin, kind in causes),
            *(LOST.sample(counts[f"lost_{what}"], what) for what in ("offences", "reports")),
            LOST.sample(self._penalties.unlogged, "ban_log_lines"),
            *(TABLE_ENTRIES.sample(self._entries.get(table, 0), table) for table in TABLES),
            *(TABLE_CAPACITY.sample(self._setup.http.max_table_size, table) for table in TABLES),
            *(TABLE_EVICTIONS.sample(counts[table], table) for table in TABLES),
        ]
        samples.append(CHALLENGED_SITES.sample(len({each["site"] for each in self._challenged()})))
        if (logs := self._logs).by_name:
            samples += [
                LOG_LINES.sample(logs.counts["refused_lines"], "refused"),
                LOST.sample(logs.counts["lost_syslog_lines"], "syslog_lines"),
                *(LOG_LINES.sample(counts[f"{result}_lines"], result) for result in ("read", "junk")),
                RULE_MATCHES.sample(counts["rule_matches"]),
                LOG_BACKLOG.sample(logs.backlog),
                LOG_UP.sample(int(not logs.problems)),
            ]
        return samples

    @property
    def _is_up(self) -> bool:
        return self._is_listening and self.child is not None and not self.child.is_gone

    async def _launch(self) -> Child[WebBeat]:
        async with self._changing:
            child = await Child.spawn(WEB)
            child.on_beat = self._receive
            try:
                await self._send_setup(child)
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

    async def _send_setup(self, child: Child[WebBeat]) -> None:
        await child.ask(Configure(await asyncio.to_thread(pickle.dumps, self._setup)), START_SECONDS)

    async def _reap(self, child: Child[WebBeat]) -> None:
        self._is_listening = False
        log.error("the web process is being replaced: it %s", await child.reap())
        self.child = None
        self._restarts += 1

    async def _receive(self, message: WebBeat) -> None:
        for name in COUNTED:
            self._counts[name] += message.counts.get(name, 0)
        self._entries = message.tables
        if message.floods is not None:
            self._receive_floods(message.floods)
        await self._penalties.receive(message)

    def _receive_floods(self, floods: list[FloodReport]) -> None:
        """It may speak only of sites that are watched, or were until now."""
        if not (floods or self._flooded):
            return
        watched = {site.names[0] for site in self._setup.http.site if site.challenge is SiteChallenge.AUTO}
        watched |= {each["site"] for each in self._challenged()}
        floods = [each for each in floods if each.target in watched]
        self._flooded = [each.target for each in floods if not each.is_over]
        if floods:
            self._report_attacks(
                [each.attack_report(time.monotonic_ns() - time.time_ns()) for each in floods]
            )

    def _challenged(self) -> list[dict[str, Any]]:
        """The sites whose challenge is on for a time."""
        asked = [each for each in self._decisions.about(EVERYONE[4]) if each.origin == SITE_CHALLENGE]
        return [
            *({"site": site, "cause": "flood", "until": None} for site in self._flooded),
            *({"site": each.site, "cause": "operator", "until": time_text(each.expires)} for each in asked),
        ]

    async def _follow(self) -> None:
        async with self._reading:
            await asyncio.to_thread(self._logs.apply, self._setup.http)

    async def _feed_log(self) -> None:
        """The supervisor reads the logs, because the web process may not."""
        throttle, logs, quiet_at = Throttle(), self._logs, 0.0
        while True:
            lines, child, refused = b"", self.child, logs.counts["refused_lines"]
            async with self._reading:
                if logs.by_name and self._is_up:
                    lines = await asyncio.to_thread(logs.read, time.monotonic())
            for name, problem in logs.problems.items():
                if throttle.allows((name, problem)):
                    log.warning("cannot read the access log %s: %s; still trying", name, problem)
            if logs.counts["refused_lines"] > refused and throttle.allows("refused"):
                log.warning(
                    "syslog lines are being refused: they lack the tag, or are not from http.trusted_proxies"
                )
            if child and lines:
                await child.feed(lines)
                quiet_at = time.monotonic() + QUIET_AFTER_SECONDS
            if not (logs.backlog and self._is_up):
                is_quiet = time.monotonic() >= quiet_at
                await asyncio.sleep(until_next(QUIET_POLL_SECONDS) if is_quiet else LOG_POLL_SECONDS)
