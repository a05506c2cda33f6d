"""Bytes and a time go in; a verdict and its reason come out. Live traffic and replay both come here."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.address_set import AddressSet
from inline.engine.dns.guard import DnsGuard
from inline.engine.events import PROVEN_CLIENT, DropCount, Event, PeerUpdate
from inline.engine.guard import Context, Guard
from inline.engine.outcome import ACCEPTED, OUTCOMES, VERDICTS, Outcome, Reason
from inline.engine.table import column
from inline.engine.tcp.guard import TcpGuard
from inline.metrics import MetricSample, counter
from inline.rules import Rules
from inline.wire.address import ALL, full_length
from inline.wire.fast import FastReader
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import TCP, UDP, Packet, Reader
from inline.wire.slip import truncated_reply, truncated_response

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


def make_reader(parser: str) -> Reader:
    if parser == "fast":
        return FastReader()
    from inline.wire.reference import ScapyReader  # a second to import, so only on request

    return ScapyReader()


@final
class Engine:
    def __init__(
        self, rules: Rules, seed: int = 0, parser: str = "fast", share: int = 1, live: bool = False
    ) -> None:
        """`share` workers divide the clients between them. A `live` engine leaves blocks to the kernel."""
        self.reader = make_reader(parser)
        self.packet = Packet()
        self.context = Context(rules, self.reader, mix(u64(seed % (int(ALL) + 1)), 1), share, live)
        self.journal = self.context.journal
        self._dns = Guard(self.context)
        self._tcp = Guard(self.context)
        self._blocked = AddressSet([])
        self._block = BLOCKED.dropped
        self._counts = column(MAX_OUTCOMES)
        self._peer_updates: list[PeerUpdate] = []
        self._has_failed = False
        self.apply(rules)

    def apply(self, rules: Rules) -> None:
        """Take new rules, and keep every account and connection."""
        self.context.apply(rules)
        self._blocked = AddressSet(() if self.context.live else rules.decisions.block)
        self._block = BLOCKED.reported if rules.only_reports(rules.decisions) else BLOCKED.dropped
        if rules.dns and not isinstance(self._dns, DnsGuard):
            self._dns = DnsGuard(self.context, rules)
        else:
            self._dns.apply(rules)
        if rules.tcp and not isinstance(self._tcp, TcpGuard):
            self._tcp = TcpGuard(self.context, rules)
        else:
            self._tcp.apply(rules)

    def judge(self, data: bytes, start: i64, end: i64, now: i64) -> Outcome:
        """Judge the IP datagram at `data[start:end]`. Never raises: a bug must not become an outage."""
        try:
            outcome = self._judge(data, start, end, now)
        except Exception as error:
            outcome = self._fault(error, now)
        self._counts[outcome.index] += 1
        return outcome

    def slip(self) -> bytes:
        """After a slip: what replaces the response, or goes back in place of the query."""
        packet = self.packet
        return truncated_response(packet) if packet.dns.is_response else truncated_reply(packet)

    def explain(self, data: bytes, start: i64, end: i64, now: i64) -> tuple[Outcome, list[str]]:
        """Judge as usual, and give each step in words."""
        self.journal.explaining, self.journal.steps = True, []
        outcome = self.judge(data, start, end, now)
        self.journal.explaining = False
        return outcome, self.journal.steps or ["no rule covers this packet"]

    def tick(self, now: i64) -> None:
        """Call ten times a second, with a `now` that never goes back."""
        self._dns.tick(now)
        self._tcp.tick(now)
        for news in self.journal.take_peer_updates():
            if news.topic == PROVEN_CLIENT:  # in replay one engine has both guards
                self._dns.receive(news, now)
            if len(self._peer_updates) < MAX_PEER_UPDATES:
                self._peer_updates.append(news)

    def take_peer_updates(self) -> list[PeerUpdate]:
        news, self._peer_updates = self._peer_updates + self.journal.take_peer_updates(), []
        return news

    def receive(self, news: PeerUpdate, now: i64) -> None:
        """Take in what another worker announced."""
        self._dns.receive(news, now)
        self._tcp.receive(news, now)

    def charge(self, dropped: DropCount, now: int) -> None:
        """Debit the packets that the kernel dropped under one of our set updates."""
        if isinstance(self._dns, DnsGuard):
            self._dns.charge(dropped, now)

    def matched(self) -> int:
        """How many packets were to or from a protected service."""
        return self._dns.matched + self._tcp.matched

    def metrics(self) -> list[MetricSample]:
        verdicts = [
            VERDICT_COUNTS.sample(self._counts[each.index], VERDICTS[each.verdict], each.reason or "")
            for each in OUTCOMES
        ]
        return verdicts + self._dns.metrics() + self._tcp.metrics()

    def _judge(self, data: bytes, start: i64, end: i64, now: i64) -> Outcome:
        packet = self.packet
        self.reader.read(packet, data, start, end)
        is_blocked = self._blocked.ranges > 0 and self._is_blocked(packet, now)
        if is_blocked and self._block is BLOCKED.dropped:
            return self._block
        outcome = ACCEPTED
        if packet.protocol == UDP:
            outcome = self._dns.judge(packet, now)
        elif packet.protocol == TCP:
            outcome = self._tcp.judge(packet, now)
        return self._block if is_blocked and outcome is ACCEPTED else outcome

    def _is_blocked(self, packet: Packet, now: i64) -> bool:
        source, version = packet.source, packet.version
        if version == 0 or not self._blocked.holds(source, version):
            return False
        # As in the chains: a block of everything, with an allow list, must not silence the servers.
        servers = self.context.servers
        is_outbound = servers.holds(source, version) and not servers.holds(packet.destination, version)
        if is_outbound or self.context.allowed.holds(source, version):
            return False
        key = mix_address(self.context.seed ^ 1, source)
        self.journal.history.note(key, source, full_length(source), self._block, "", 0, 0, now)
        if self.journal.explaining:
            self.journal.trace("the source is on the block list, and not on the allow list")
        return True

    def _fault(self, error: Exception, now: i64) -> Outcome:
        if not self._has_failed:
            self._has_failed = True
            detail = f"a packet passed unjudged; please report this: {error!r}"
            self.journal.record(Event(now, "notice", FAULT.name, "", detail))
        return FAULT.reported
