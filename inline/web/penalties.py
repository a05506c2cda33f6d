"""Turning the web process's accusations into decisions.

It is not trusted: it can ask only for a penalty that the rules hold, and only for one client at a time.
"""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress

from inline.decisions.model import FAILED_CHALLENGE, LOG, Decision, DecisionType, host_or_nothing
from inline.decisions.service import DecisionService
from inline.text import printable
from inline.web import messages
from inline.web.clients import Client, client_at
from inline.web.gate.admin import liftable
from inline.web.logs.ban_log import BanLog
from inline.web.messages import Penalty
from inline.web.setup import Setup
from inline.web.web_socket import BanRequest, Message

log = logging.getLogger(__name__)


class Penalties:
    def __init__(self, setup: Setup, decisions: DecisionService) -> None:
        self._decisions = decisions
        self.earned: Counter[tuple[str, DecisionType]] = Counter()
        self.unlogged = 0
        self.ban_log_fault: str | None = None
        self.apply(setup)

    def apply(self, setup: Setup) -> None:
        self._http = http = setup.http
        self._report_only = setup.report_only
        self._ban_log = BanLog(http, setup.report_only)
        self._permitted = {Penalty.of_rule(http, rule) for _, rule in http.every_rule()}
        if http.challenge.max_failures:
            triggers = (messages.FAILED_CHALLENGE, messages.FAILED_PASSWORD)
            self._permitted |= {Penalty.of_failure(http, trigger) for trigger in triggers}

    async def receive(self, message: Message) -> None:
        if message.offences:
            await self._impose(message.offences, time.time())
        for name, address, host in message.reports:
            self._report(name, address, host)
        for address in message.unbans if self._http.admin_listen else ():
            if client := self._client(address):
                await self._decisions.remove(liftable(self._decisions.about(client.address), client))

    async def _impose(self, offences: list[BanRequest], now: float) -> None:
        asked = {decision: offence for offence in offences if (decision := self._decision(offence, now))}
        # What is taken may be milder than what was asked, so it is found again by address and reason.
        causes = {(decision.address, decision.reason): offence for decision, offence in asked.items()}
        taken = list(asked) if self._report_only else await self._decisions.add(asked)
        bans = [(causes[decision.address, decision.reason], decision.type) for decision in taken]
        for decision, (offence, _) in zip(taken, bans, strict=True):
            self.earned[decision.origin, decision.type] += 1
            manner = " (report only)" if self._report_only else ""
            log.info(
                "%s %s for %d s%s: %s",
                decision.type,
                decision.subject,
                offence.seconds,
                manner,
                decision.reason,
            )
            if not offence.from_log:
                self._report("ip_banned", offence.address, offence.host)
        if bans and self._http.ban_log:
            await self._write(bans, now)

    def _decision(self, offence: BanRequest, now: float) -> Decision | None:
        penalty = Penalty(offence.trigger, offence.from_log, offence.decision, offence.seconds)
        if penalty not in self._permitted or not (client := self._client(offence.address)):
            return None
        return Decision.make(
            client.network,
            offence.decision.value,
            now=now,
            seconds=offence.seconds,
            origin=LOG if offence.from_log else FAILED_CHALLENGE,
            reason=offence.trigger,
            seen_on=_site_name(offence.host),
        )

    async def _write(self, bans: list[tuple[BanRequest, DecisionType]], now: float) -> None:
        try:
            await asyncio.to_thread(self._ban_log.write, bans, now)
            self.ban_log_fault = None
        except OSError as error:
            fault = printable(f"{error.filename or self._http.ban_log}: {error.strerror}")
            if fault != self.ban_log_fault:
                log.warning("cannot write the ban log: %s", fault)
            self.ban_log_fault = fault
            self.unlogged += len(bans)

    def _report(self, name: str, address: str, host: str) -> None:
        """Some consumers paste these values into SQL, so only a parsed address and host name are sent."""
        if client := self._client(address):
            self._decisions.report(
                {"name": name, "value_ip": str(client.address), "value_site": _site_name(host)}
            )

    def _client(self, address: str) -> Client | None:
        with suppress(ValueError):
            return client_at(address, self._http.ipv6_prefix_length)
        return None


def _site_name(host: str) -> str:
    return "" if host == "-" else host_or_nothing(host)
