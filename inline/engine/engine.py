"""Bytes and a time go in; a verdict and its reason come out."""

import traceback
from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from inline.engine.events import BETWEEN_GUARDS, Event, PeerUpdate
from inline.engine.floods.sampling import FIRST
from inline.engine.guard import Context, Guard
from inline.engine.guards import GUARDS, guards_in
from inline.engine.hosts import ByHost
from inline.engine.leases import Action, Count
from inline.engine.outcome import OUTCOMES, VERDICTS, Outcome, Reason
from inline.engine.table import column
from inline.metrics import MetricSample, counter
from inline.rules import Rules
from inline.rules.host import TABLES
from inline.throttle import Throttle
from inline.units import SECOND
from inline.wire.address import Address
from inline.wire.fast import FastReader
from inline.wire.hashing import table_seed
from inline.wire.packet import FORWARDED, Packet, Reader

FAULT: Final = Reason("internal_error", "", "Inline failed to judge the packet, so it passed.")
VERDICT_COUNTS: Final = counter(
    "inline_verdicts_total",
    "Packets judged. An accept has a reason only if report-only or a fault let it pass.",
    "verdict",
    "reason",
)
MAX_PEER_UPDATES: Final = 2048
MAX_OUTCOMES: Final = 256
FAULT_PACKET_BYTES: Final = 600
FAULT_FRAMES: Final = 6


def make_reader(parser: str) -> Reader:
    if parser == "fast":
        return FastReader()
    from inline.wire.reference import ScapyReader  # a second to import, so only on request

    return ScapyReader()


@final
class Engine:
    def __init__(
        self,
        rules: Rules,
        offered: Callable[[Rules], frozenset[Action]],
        seed: int = 0,
        parser: str = "fast",
        workers: int = 1,
        only: str = "",
    ) -> None:
        """`offered` says what the kernel can be asked for. The `workers` divide the clients between them.

        A worker's engine has `only` the guard of that name, which may still read the others' tables.
        """
        self._only = only
        self._offered = offered
        self.reader = make_reader(parser)
        self.packet = Packet()
        self.context = Context(rules, self.reader, table_seed(seed), workers)
        self.journal = self.context.journal
        self.leases = self.context.leases
        self.guards: dict[str, Guard] = {}
        self._in_order: list[Guard] = []
        self._by_protocol: dict[int, Guard] = {}
        self._idle = Guard(self.context)  # for a protocol that has no guard
        self._decider = self._idle  # the guard of the last packet
        self._counts = column(MAX_OUTCOMES)
        self._peer_updates: list[PeerUpdate] = []
        self._fault_reports = Throttle()
        self.apply(rules)

    def apply(self, rules: Rules) -> None:
        """Take new rules, and keep every account and connection."""
        self.context.apply(rules)
        self.leases.offer(self._offered(rules), ByHost(self.context.hosts, TABLES, self._offered))
        for guard in self.guards.values():
            guard.apply(rules)
        for name in guards_in(rules):
            if name not in self.guards and self._only in ("", name):
                self.guards[name] = GUARDS[name].make(self.context, rules)
                self.guards[name].protocol = GUARDS[name].protocol
        self._in_order = list(self.guards.values())
        self._by_protocol = {guard.protocol: guard for guard in self._in_order}

    def judge(self, data: bytes, start: i64, end: i64, now: i64, hook: i64 = FORWARDED) -> Outcome:
        """Judge the IP datagram at `data[start:end]`. Never raises: a bug must not become an outage."""
        try:
            self.reader.read(self.packet, data, start, end)
            return self.judge_packet(now, hook)
        except Exception as error:
            return self.fault(error, data, start, end, now)

    def judge_packet(self, now: i64, hook: i64 = FORWARDED) -> Outcome:
        """Judge `packet`, which has been read."""
        self.packet.hook = hook
        if self._decider.protocol != self.packet.protocol:
            self._decider = self._by_protocol.get(self.packet.protocol, self._idle)
        outcome = self._decider.judge(self.packet, now)
        self._counts[outcome.index] += 1
        if outcome.index:
            self.journal.drops.count(self.packet, outcome, self.context.servers)
        return outcome

    def sample(
        self,
        data: bytes,
        start: i64,
        end: i64,
        weight: i64,
        public: Address,
        now: i64,
        role: i64 = FIRST,
    ) -> None:
        """Take in the kernel's copy of a packet. Never raises."""
        try:
            self.reader.read(self.packet, data, start, end)
            for guard in self._in_order:
                guard.sample(self.packet, weight, public, now, role)
        except Exception as error:
            self.fault(error, data, start, end, now)

    def slip(self) -> bytes:
        """After a slip: what the client gets."""
        return self.replacement() or self.reply()

    def replacement(self) -> bytes:
        return self._decider.replacement(self.packet)

    def reply(self) -> bytes:
        return self._decider.reply(self.packet)

    def placeholder(self) -> bytes:
        return self._decider.placeholder(self.packet)

    def tick(self, now: i64) -> None:
        """Call ten times a second, with a `now` that never goes back."""
        for guard in self._in_order:
            guard.tick(now)
        self.leases.tick(now)
        for update in self.journal.take_peer_updates():
            if update.topic in BETWEEN_GUARDS:  # one engine may have them all
                self.receive(update, now)
            if len(self._peer_updates) < MAX_PEER_UPDATES:
                self._peer_updates.append(update)

    def take_peer_updates(self) -> list[PeerUpdate]:
        updates, self._peer_updates = self._peer_updates + self.journal.take_peer_updates(), []
        return updates

    def receive(self, update: PeerUpdate, now: i64) -> None:
        """Take in what another worker announced."""
        for guard in self._in_order:
            guard.receive(update, now)

    def charge(self, count: Count, now: i64) -> None:
        count, subject = self.leases.charge(count, now)
        for guard in self._in_order:
            guard.charge(count, subject, now)

    def is_urgent(self) -> bool:
        """Whether an event or a lease is waiting, which should not wait for the next tick."""
        return self.journal.has_events() or len(self.leases.unsent) > 0

    def matched(self) -> int:
        """How many packets were to or from a protected service."""
        return sum(guard.matched for guard in self._in_order)

    def metrics(self) -> list[MetricSample]:
        verdicts = [
            VERDICT_COUNTS.sample(self._counts[each.index], VERDICTS[each.verdict], each.reason or "")
            for each in OUTCOMES
        ]
        return verdicts + [sample for guard in self._in_order for sample in guard.metrics()]

    def fault(self, error: Exception, data: bytes, start: i64, end: i64, now: i64) -> Outcome:
        self._counts[FAULT.reported.index] += 1
        if self._fault_reports.allows(type(error).__name__, now / SECOND):
            datagram = data[start : min(end, start + FAULT_PACKET_BYTES)]
            trace = "".join(traceback.format_exception(error, limit=-FAULT_FRAMES))
            detail = f"a packet passed unjudged; please report this.\n{trace}The packet: {datagram.hex()}"
            self.journal.record(Event(now, "notice", FAULT.name, "", detail))
        return FAULT.reported
