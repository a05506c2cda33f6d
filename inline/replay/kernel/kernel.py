"""Takes a packet through the simulated chains in a gateway's order, and carries the leases to and fro."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.address_set import AddressSet
from inline.engine.control_traffic import is_control_traffic
from inline.engine.dns.policy import differing_hosts
from inline.engine.dns.reasons import OFFLOADED
from inline.engine.engine import Engine
from inline.engine.floods.sampling import Sample
from inline.engine.hosts import blocks_only_report
from inline.engine.leases import COUNTED_EVERY, Action, Count
from inline.engine.outcome import ACCEPT, ACCEPTED, BLOCKED, Outcome
from inline.engine.ports import ports_of
from inline.kernel.enforcer import Held, offered, static_filters
from inline.replay.kernel.floods import FloodChains
from inline.replay.kernel.leases import UNSIMULATED, SimulatedLeases
from inline.replay.kernel.tcp import TcpChains
from inline.rules import Rules
from inline.units import SECOND
from inline.wire.address import full_length
from inline.wire.hashing import mix_address
from inline.wire.packet import TCP, UDP, Packet

# The others keep a query or a SYN from a worker, to save work. A recorded host has answered it all the same.
FOR_A_RECORDING: Final = frozenset(
    [Action.FILTER, Action.WATCH_SERVICE, Action.DROP_STRAYS, Action.PROXY_SYNS]
)


def _offered_to_a_recording(rules: Rules) -> frozenset[Action]:
    """Under report-only too, so that each packet can be given the verdict that it would have had."""
    return offered(rules.reporting_only(False)) & FOR_A_RECORDING


def _offered_to_hosts(rules: Rules) -> frozenset[Action]:
    return offered(rules).difference(UNSIMULATED)


@final
class SimulatedKernel:
    def __init__(self, rules: Rules, seed: int = 0, parser: str = "fast", hosts_react: bool = False) -> None:
        """Unless the `hosts_react`, the packets are a recording, which goes on as if none were dropped."""
        self.engine = Engine(
            rules, _offered_to_hosts if hosts_react else _offered_to_a_recording, seed, parser
        )
        self.engine.context.drops_arrive = not hosts_react
        self.engine.context.counts_every_packet = True
        self.leases = SimulatedLeases(rules)
        self._floods = FloodChains(self.engine, self.leases, rules)
        self._tcp = TcpChains(self.engine, self.leases, rules)
        self._blocked = AddressSet([])
        self._only_reports = blocks_only_report(self.engine.context.hosts)
        self._dns_ports = ports_of(())
        self._dns_hosts = differing_hosts(self.engine.context.hosts)
        self._static: list[Held] = []
        self._asked: dict[str, Held] = {}
        self._owed: dict[str, Count] = {}
        self._counted_at: i64 = 0
        self.apply(rules)

    def apply(self, rules: Rules) -> None:
        self.engine.apply(rules)
        self.leases.fit(rules)
        self._floods.apply(rules)
        self._tcp.apply(rules)
        self._blocked = AddressSet(self.engine.context.nat64.with_translations(rules.decisions.block))
        self._only_reports = blocks_only_report(self.engine.context.hosts)
        self._dns_ports = ports_of(rules.dns.ports if rules.dns else ())
        self._dns_hosts = differing_hosts(self.engine.context.hosts)
        self._static = static_filters(rules)
        self._sync(self._counted_at)

    def judge(self, data: bytes, start: i64, end: i64, now: i64) -> Outcome:
        """The fate of the IP datagram at `data[start:end]`. Never raises."""
        engine = self.engine
        try:
            engine.reader.read(engine.packet, data, start, end)
            outcome = self._judge(engine.packet, now)
        except Exception as error:
            outcome = engine.fault(error, data, start, end, now)
        if len(engine.leases.unsent) > 0:
            self._sync(now)
        return outcome

    def tick(self, now: i64, is_last: bool = False) -> None:
        """Call ten times a second. At the last tick, the guards are told of every drop."""
        if is_last or now // COUNTED_EVERY != self._counted_at // COUNTED_EVERY:
            self._counted_at = now
            self._charge_back(now)
        self.engine.tick(now)
        if len(self.engine.leases.unsent) > 0:
            self._sync(now)

    def matched(self) -> int:
        """How many packets were to or from a protected service, or met a filter."""
        return self.engine.matched() + self._floods.matched + self._tcp.matched

    def _judge(self, packet: Packet, now: i64) -> Outcome:
        """Under report-only a packet goes on, and the last part that would have dropped it is named."""
        if packet.version == 0:
            return ACCEPTED
        outcome = self._judge_source(packet, now) if self._blocked.ranges > 0 else ACCEPTED
        if outcome.verdict == ACCEPT:
            outcome = _later(outcome, self._floods.judge(packet, now))
        if outcome.verdict == ACCEPT and packet.protocol == TCP:
            return _later(outcome, self._tcp.judge(packet, now))
        if outcome.verdict == ACCEPT and packet.protocol == UDP:
            return _later(outcome, self._judge_udp(packet, now))
        return outcome

    def _judge_source(self, packet: Packet, now: i64) -> Outcome:
        context, source, version = self.engine.context, packet.source, packet.version
        if not self._blocked.holds(source, version):
            return ACCEPTED
        # A block of everything, with an allow list, must not silence the servers.
        servers = context.servers
        is_outbound = servers.holds(source, version) and not servers.holds(packet.destination, version)
        if is_outbound or context.allowed.holds(source, version) or is_control_traffic(packet):
            return ACCEPTED
        outcome = BLOCKED.reported if self._only_reports.of(packet.destination) else BLOCKED.dropped
        client = context.nat64.client(source)
        key = mix_address(context.seed ^ 1, client)
        context.journal.history.note(key, client, full_length(client), outcome, "", 0, 0, now)
        context.journal.trace("the source is on the block list, and not on the allow list")
        return outcome

    def _judge_udp(self, packet: Packet, now: i64) -> Outcome:
        """Every DNS packet goes to the engine, which has no use for those that a gateway would not queue."""
        is_query = self._dns_ports.holds(packet.destination_port)
        offloads = self.leases.queries if is_query else self.leases.responses
        if len(offloads) > 0 and is_query != (self._dns_ports.holds(packet.source_port)):
            whole, client = Sample(packet, 1, now), packet.source if is_query else packet.destination
            differs = self._dns_hosts.of(packet.destination if is_query else packet.source)
            for each in offloads:
                if each.fits(whole) and not (
                    differs or self.engine.context.allowed.holds(client, packet.version)
                ):
                    each.count(packet.size)
                    return OFFLOADED.dropped
        return self.engine.judge_packet(now)

    def _sync(self, now: i64) -> None:
        seconds, known = now / SECOND, dict(self._asked)
        for lease in self.engine.leases.take_unsent():
            held = Held(lease, seconds + lease.seconds)
            self._asked[held.id] = held
        self._asked = {name: each for name, each in self._asked.items() if (each.expires or 0) > seconds}
        for name, packets, size, _ in self.leases.sync([*self._static, *self._asked.values()], seconds):
            if name in known:
                owed = self._owed.get(name, Count(known[name].lease, 0, 0))
                self._owed[name] = Count(owed.lease, owed.packets + packets, owed.size + size)

    def _charge_back(self, now: i64) -> None:
        if self._asked:
            self._sync(now)
        while self._owed:
            self.engine.charge(self._owed.popitem()[1], now)


def _later(first: Outcome, second: Outcome) -> Outcome:
    return first if second is ACCEPTED else second
