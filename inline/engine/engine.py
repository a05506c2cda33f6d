"""Bytes and a time go in; a verdict and its reason come out. Live traffic and replay both come here."""

import traceback
from typing import Final, final

from mypy_extensions import i64

from inline.engine.address_set import AddressSet
from inline.engine.control_traffic import is_control_traffic
from inline.engine.events import BETWEEN_GUARDS, DropCount, Event, PeerUpdate
from inline.engine.floods.static_filters import StaticFilters
from inline.engine.guard import ANY_PROTOCOL, Context, Guard
from inline.engine.guards import GUARDS, guards_in
from inline.engine.outcome import ACCEPT, ACCEPTED, OUTCOMES, VERDICTS, Outcome, Reason
from inline.engine.table import column
from inline.metrics import MetricSample, counter
from inline.rules import Rules
from inline.throttle import Throttle
from inline.units import SECOND
from inline.wire.address import Address, full_length
from inline.wire.fast import FastReader
from inline.wire.hashing import mix_address, table_seed
from inline.wire.packet import Packet, Reader

BLOCKED: Final = Reason("blocked", "decisions.block", "The source is on the block list.")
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
        seed: int = 0,
        parser: str = "fast",
        workers: int = 1,
        live: bool = False,
        only: str = "",
    ) -> None:
        """The `workers` divide the clients between them. A `live` engine leaves blocks to the kernel.

        A worker's engine has `only` the guard of that name, which may still read the others' tables.
        """
        self._only = only
        self.reader = make_reader(parser)
        self.packet = Packet()
        self.context = Context(rules, self.reader, table_seed(seed), workers, live)
        self.journal = self.context.journal
        self.guards: dict[str, Guard] = {}
        self._in_order: list[Guard] = []
        self._decider = Guard(self.context)  # the guard that last limited a packet
        self._blocked = AddressSet([])
        self._block = BLOCKED.dropped
        self._counts = column(MAX_OUTCOMES)
        self._peer_updates: list[PeerUpdate] = []
        self._fault_reports = Throttle()
        self.apply(rules)

    def apply(self, rules: Rules) -> None:
        """Take new rules, and keep every account and connection."""
        self.context.apply(rules)
        blocked = () if self.context.live else rules.decisions.block
        self._blocked = AddressSet(self.context.nat64.with_translations(blocked))
        self._block = BLOCKED.reported if rules.only_reports(rules.decisions) else BLOCKED.dropped
        for guard in self.guards.values():
            guard.apply(rules)
        for name in guards_in(rules):
            if name not in self.guards and self._only in ("", name):
                self.guards[name] = GUARDS[name].make(self.context, rules)
                self.guards[name].protocol = GUARDS[name].protocol
        # The kernel samples, then filters, and only then queues.
        self._in_order = [guard for guard in self.guards.values() if guard.protocol == ANY_PROTOCOL]
        if rules.filter and not self.context.live:
            self._in_order.append(StaticFilters(self.context, rules))
        self._in_order += [guard for guard in self.guards.values() if guard.protocol != ANY_PROTOCOL]

    def judge(self, data: bytes, start: i64, end: i64, now: i64) -> Outcome:
        """Judge the IP datagram at `data[start:end]`. Never raises: a bug must not become an outage."""
        try:
            outcome = self._judge(data, start, end, now)
        except Exception as error:
            outcome = self._fault(error, data[start : min(end, start + FAULT_PACKET_BYTES)], now)
        self._counts[outcome.index] += 1
        return outcome

    def sample(self, data: bytes, start: i64, end: i64, weight: i64, public: Address, now: i64) -> None:
        """Take in the kernel's copy of an unsolicited packet. Never raises."""
        try:
            self.reader.read(self.packet, data, start, end)
            for guard in self._in_order:
                guard.sample(self.packet, weight, public, now)
        except Exception as error:
            self._fault(error, data[start : min(end, start + FAULT_PACKET_BYTES)], now)

    def slip(self) -> bytes:
        """After a slip: what the client gets."""
        return self.replacement() or self.reply()

    def replacement(self) -> bytes:
        return self._decider.replacement(self.packet)

    def reply(self) -> bytes:
        return self._decider.reply(self.packet)

    def placeholder(self) -> bytes:
        return self._decider.placeholder(self.packet)

    def explain(self, data: bytes, start: i64, end: i64, now: i64) -> tuple[Outcome, list[str]]:
        """Judge as usual, and give each step in words."""
        self.journal.explaining, self.journal.steps = True, []
        outcome = self.judge(data, start, end, now)
        self.journal.explaining = False
        return outcome, self.journal.steps or ["no rule covers this packet"]

    def tick(self, now: i64) -> None:
        """Call ten times a second, with a `now` that never goes back."""
        for guard in self._in_order:
            guard.tick(now)
        for update in self.journal.take_peer_updates():
            if update.topic in BETWEEN_GUARDS:  # in replay one engine has them all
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

    def charge(self, dropped: DropCount, now: int) -> None:
        """Debit the packets that the kernel dropped under one of our set updates."""
        for guard in self._in_order:
            guard.charge(dropped, now)

    def matched(self) -> int:
        """How many packets were to or from a protected service."""
        return sum(guard.matched for guard in self._in_order)

    def metrics(self) -> list[MetricSample]:
        verdicts = [
            VERDICT_COUNTS.sample(self._counts[each.index], VERDICTS[each.verdict], each.reason or "")
            for each in OUTCOMES
        ]
        return verdicts + [sample for guard in self._in_order for sample in guard.metrics()]

    def _judge(self, data: bytes, start: i64, end: i64, now: i64) -> Outcome:
        packet = self.packet
        self.reader.read(packet, data, start, end)
        is_blocked = self._blocked.ranges > 0 and self._is_blocked(packet, now)
        if is_blocked and self._block is BLOCKED.dropped:
            return self._block
        outcome = self._block if is_blocked else ACCEPTED
        for guard in self._in_order:
            if guard.protocol == packet.protocol or guard.protocol == ANY_PROTOCOL:
                own = guard.judge(packet, now)
                if own.verdict != ACCEPT:
                    self._decider = guard
                    return own
                if own is not ACCEPTED:  # report-only, so the packet goes on to the next guard
                    outcome = own
        return outcome

    def _is_blocked(self, packet: Packet, now: i64) -> bool:
        source, version = packet.source, packet.version
        if version == 0 or not self._blocked.holds(source, version):
            return False
        # As in the chains: a block of everything, with an allow list, must not silence the servers.
        servers = self.context.servers
        is_outbound = servers.holds(source, version) and not servers.holds(packet.destination, version)
        if is_outbound or self.context.allowed.holds(source, version) or is_control_traffic(packet):
            return False
        client = self.context.nat64.client(source)
        key = mix_address(self.context.seed ^ 1, client)
        self.journal.history.note(key, client, full_length(client), self._block, "", 0, 0, now)
        if self.journal.explaining:
            self.journal.trace("the source is on the block list, and not on the allow list")
        return True

    def _fault(self, error: Exception, datagram: bytes, now: i64) -> Outcome:
        if self._fault_reports.allows(type(error).__name__, now / SECOND):
            trace = "".join(traceback.format_exception(error, limit=-FAULT_FRAMES))
            detail = f"a packet passed unjudged; please report this.\n{trace}The packet: {datagram.hex()}"
            self.journal.record(Event(now, "notice", FAULT.name, "", detail))
        return FAULT.reported
