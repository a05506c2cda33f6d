"""Turning the web process's ban requests into decisions.

It is not trusted: it can ask only for a penalty that the rules hold, and only for one client at a time.
"""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress

from inline.decisions.model import Decision, DecisionType
from inline.decisions.service import DecisionService
from inline.rules.http import HttpRules, RuleDecision
from inline.text import printable
from inline.throttle import Throttle
from inline.web import messages
from inline.web.clients import Client, ClientCache
from inline.web.gate.admin import liftable
from inline.web.logs.ban_log import BanLog
from inline.web.messages import BanRequest, Penalty, WebBeat, site_name
from inline.web.setup import Setup

log = logging.getLogger(__name__)


def permitted_penalties(http: HttpRules) -> set[Penalty]:
    triggers = (messages.FAILED_CHALLENGE, messages.FAILED_PASSWORD) if http.challenge.max_failures else ()
    kinds = (RuleDecision.DENY, RuleDecision.BLOCK)
    for_failures = {Penalty.of_failure(http, trigger, kind) for trigger in triggers for kind in kinds}
    return for_failures | {Penalty.of_rule(http, rule) for _, rule in http.every_rule()}


class Penalties:
    def __init__(self, setup: Setup, decisions: DecisionService) -> None:
        self._decisions = decisions
        self.earned: Counter[tuple[str, DecisionType]] = Counter()
        self.unlogged = 0
        self._throttle = Throttle()
        self.ban_log_fault: str | None = None
        self.apply(setup)

    def apply(self, setup: Setup) -> None:
        self._http = http = setup.http
        self._clients = ClientCache(setup.rules, http)
        self._report_only = setup.report_only
        self._ban_log = BanLog(http, setup.report_only)
        self._permitted = permitted_penalties(http)

    async def receive(self, message: WebBeat) -> None:
        if message.bans:
            await self._impose(message.bans, time.time())
        for name, address, host in message.reports:
            self._report(name, address, host)
        for address in message.unbans if self._http.admin_listen else ():
            if client := self._client(address):
                await self._decisions.remove(liftable(self._decisions.about(client.address), client))

    async def _impose(self, requests: list[BanRequest], now: float) -> None:
        asked = {decision: ban for ban in requests if (decision := self._decision(ban, now))}
        # What is taken may be milder than what was asked, so it is found again by address and reason.
        causes = {(decision.address, decision.reason): ban for decision, ban in asked.items()}
        taken = list(asked) if self._report_only else await self._decisions.add(asked)
        bans = [(causes[decision.address, decision.reason], decision.type) for decision in taken]
        for decision, (ban, _) in zip(taken, bans, strict=True):
            self.earned[decision.origin, decision.type] += 1
            manner = " (report only)" if self._report_only else ""
            log.info(
                "%s %s for %d s%s: %s",
                decision.type,
                decision.subject,
                ban.penalty.seconds,
                manner,
                decision.reason,
            )
            if not ban.penalty.from_log:
                self._report("ip_banned", ban.address, ban.host)
        if bans and self._http.ban_log:
            await self._write(bans, now)

    def _decision(self, ban: BanRequest, now: float) -> Decision | None:
        if ban.penalty not in self._permitted or not (client := self._client(ban.address)):
            return None
        return ban.penalty.decision_on(client, ban.host, now)

    async def _write(self, bans: list[tuple[BanRequest, DecisionType]], now: float) -> None:
        try:
            await asyncio.to_thread(self._ban_log.write, bans, now)
            self.ban_log_fault = None
        except OSError as error:
            fault = printable(f"{error.filename or self._http.ban_log}: {error.strerror}")
            if self._throttle.allows(fault):
                log.warning("cannot write the ban log: %s", fault)
            self.ban_log_fault = fault
            self.unlogged += len(bans)

    def _report(self, name: str, address: str, host: str) -> None:
        """Some consumers paste these values into SQL, so only a parsed address and host name are sent."""
        if client := self._client(address):
            self._decisions.report(
                {"name": name, "value_ip": str(client.address), "value_site": site_name(host)}
            )

    def _client(self, address: str) -> Client | None:
        with suppress(ValueError):
            return self._clients.at(address)
        return None
