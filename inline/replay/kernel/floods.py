"""The part of `kernel.firewall.flood_chains`: which packets are unsolicited, sampled and filtered."""

from typing import Final, final

from librt.strings import read_u16_be
from mypy_extensions import i64, u64

from inline.engine.engine import Engine
from inline.engine.floods.filter import RETRY_PACKETS, RETRY_SECONDS
from inline.engine.floods.guard import FloodGuard
from inline.engine.floods.policy import Policy
from inline.engine.floods.sampling import ABSENT, SAMPLING, THINNING, Sample, icmp_type_of, is_link_control
from inline.engine.floods.vectors import ECHO_REQUESTS
from inline.engine.guard import Context, port_map
from inline.engine.outcome import ACCEPT, ACCEPTED, OPERATORS_FILTER, Outcome
from inline.engine.table import Table, column
from inline.engine.ttl_set import TtlSet
from inline.replay.kernel.leases import Installed, Limit, SimulatedLeases
from inline.rules import Rules
from inline.units import SECOND
from inline.wire.address import Address
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import ACK, RST, SYN, TCP, UDP, Packet

MAX_FLOWS: Final = 262_144  # conntrack's usual size
FLOW_TIMEOUT: Final = 180 * SECOND
MAX_RETRYING_SOURCES: Final = 262_144
ICMP_HEADER: Final = 8
ICMP_ERRORS: Final = (3, 4, 5, 11, 12)
FIRST_ICMPV6_MESSAGE: Final = 128  # the types before it are errors


@final
class Flows:
    """The flows on which a protected host has sent something other than an error."""

    def __init__(self, context: Context, rules: Rules) -> None:
        self.dns_ports = port_map(rules.dns.ports if rules.dns else ())
        self._context = context
        self._flows = TtlSet("flood_flows", MAX_FLOWS, FLOW_TIMEOUT)
        self._quoted = Packet()

    def is_unsolicited(self, packet: Packet, now: i64) -> bool:
        """Show it every packet, in order."""
        if self._context.protects(packet.source, packet.version):
            self._note_sent(packet, self.dns_ports[packet.source_port] != 0, now)
        if not self._context.protects(packet.destination, packet.version):
            return False
        if packet.protocol == UDP and self.dns_ports[packet.destination_port] != 0 and not packet.is_fragment:
            return False
        return not self._is_solicited(packet, now) and not is_link_control(packet)

    def _note_sent(self, packet: Packet, is_dns_answer: bool, now: i64) -> None:
        if packet.flags & RST or _is_icmp_error(packet):
            return
        self._flows.add(self._key(packet, packet.source, packet.destination, 0), now)
        if packet.protocol != TCP and not is_dns_answer:
            self._flows.add(self._peer_key(packet.source, packet.destination), now)

    def _is_solicited(self, packet: Packet, now: i64) -> bool:
        if packet.flags & (SYN | ACK | RST) == SYN:
            return False
        if packet.is_fragment:
            return self._flows.holds(self._peer_key(packet.destination, packet.source), now)
        if packet.protocol != TCP and packet.protocol != UDP:
            if (packet.ip_protocol, icmp_type_of(packet)) in ECHO_REQUESTS:
                return False
            if _is_icmp_error(packet):
                quoted = self._quoted
                self._context.reader.read(quoted, packet.data, packet.header_at + ICMP_HEADER, packet.end)
                return self._flows.holds(self._key(quoted, quoted.source, quoted.destination, 0), now)
        key = self._key(packet, packet.destination, packet.source, 2)
        is_known = self._flows.holds(key, now)
        if is_known:
            self._flows.add(key, now)
        return is_known

    def _peer_key(self, host: Address, peer: Address) -> u64:
        return mix_address(mix_address(self._context.seed, host), peer)

    def _key(self, packet: Packet, host: Address, peer: Address, host_port_at: i64) -> u64:
        """The ports are read here, because an ICMP error may quote too little of a header for the reader."""
        ports: i64 = 0
        at = packet.header_at
        if (packet.ip_protocol == TCP or packet.ip_protocol == UDP) and at > 0 and at + 4 <= packet.end:
            own, other = at + host_port_at, at + 2 - host_port_at
            ports = i64(read_u16_be(packet.data, own)) << 16 | i64(read_u16_be(packet.data, other))
        return mix(self._peer_key(host, peer), u64(ports << 9 | packet.ip_protocol + 1))


def _is_icmp_error(packet: Packet) -> bool:
    kind = icmp_type_of(packet)
    return kind != ABSENT and (kind in ICMP_ERRORS if packet.version == 4 else kind < FIRST_ICMPV6_MESSAGE)


@final
class Sampler:
    def __init__(self, seed: u64) -> None:
        self._limits = [Limit(level.per_second, level.burst) for level in SAMPLING]
        self._random = seed

    def weight(self, now: i64) -> i64:
        """How many packets the next one stands for; 0 if it is not sampled."""
        weight: i64 = 1
        for limit in self._limits:
            if limit.takes(now):
                return weight
            self._random = mix(self._random, 1)
            if self._random % THINNING != 0:
                return 0
            weight *= THINNING
        return 0


@final
class FloodChains:
    def __init__(self, engine: Engine, leases: SimulatedLeases, rules: Rules) -> None:
        self.matched: i64 = 0
        self._engine = engine
        self._context = context = engine.context
        self._leases = leases
        self._guard: FloodGuard | None = None
        self._outcome = self._operators_outcome = ACCEPTED
        self._flows = Flows(context, rules)
        self._sampler = Sampler(context.seed)
        self._seed = context.seed
        self._sources = Table(0)  # its room is taken at first use
        self._packets = column(0)
        self._seen_at = column(0)

    def apply(self, rules: Rules) -> None:
        guard = self._engine.guards.get("floods")
        self._guard = guard if rules.floods and isinstance(guard, FloodGuard) else None
        self._outcome = Policy(rules).outcome
        self._operators_outcome = OPERATORS_FILTER.reported if rules.report_only else OPERATORS_FILTER.dropped
        self._flows.dns_ports = port_map(rules.dns.ports if rules.dns else ())

    def judge(self, packet: Packet, now: i64) -> Outcome:
        guard, context = self._guard, self._context
        outcome = self._meet_operators(packet, now) if len(self._leases.operators) > 0 else ACCEPTED
        if guard is None or not self._flows.is_unsolicited(packet, now):
            return outcome
        self.matched += 1
        context.journal.trace("it belongs to no flow that the protected host started or answered")
        if guard.has_floods() or len(self._leases.automatic) > 0:
            whole = Sample(packet, 1, now)
            may_filter = outcome.verdict == ACCEPT and not context.allowed.holds(
                packet.source, packet.version
            )
            if may_filter and self._drops(self._leases.automatic, whole, True):
                outcome = self._outcome
            # Before the sample, so that a packet which starts a flood is not counted twice.
            guard.count(whole, outcome)
        weight = self._sampler.weight(now)
        if weight > 0:
            guard.sample(packet, weight, (0, 0), now, False)
        return outcome

    def _meet_operators(self, packet: Packet, now: i64) -> Outcome:
        if packet.protocol != UDP and is_link_control(packet):
            return ACCEPTED
        is_inbound = self._context.protects(packet.destination, packet.version)
        if not self._drops(self._leases.operators, Sample(packet, 1, now), is_inbound):
            return ACCEPTED
        self.matched += 1
        return self._operators_outcome

    def _drops(self, filters: list[Installed], packet: Sample, is_inbound: bool) -> bool:
        """The first filter that the packet fits decides. One that names no address is for the servers."""
        for each in filters:
            if each.fits(packet) and (is_inbound or each.names_an_address):
                if each.spares_retries and self._is_retry(packet) and each.retrying.takes(packet.at):
                    return False
                if each.passing.takes(packet.at):
                    return False
                each.count(packet.length)
                if self._context.journal.explaining:
                    lease = each.held.lease
                    kind = (
                        f"automatic filter for {lease.reason}:" if each.held.is_automatic else "static filter"
                    )
                    self._context.journal.trace(f"it fits the {kind} {lease.match.text()}")
                return True
        return False

    def _is_retry(self, packet: Sample) -> bool:
        if self._sources.capacity == 0:
            self._sources = Table(MAX_RETRYING_SOURCES)
            self._packets, self._seen_at = column(MAX_RETRYING_SOURCES), column(MAX_RETRYING_SOURCES)
        key = mix(mix_address(self._seed, packet.source), u64(packet.source_port + 1))
        slot = self._sources.find(key)
        is_new = slot == ABSENT or packet.at - self._seen_at[slot] >= RETRY_SECONDS * SECOND
        if slot == ABSENT:
            slot = self._sources.insert(key)
        else:
            self._sources.touch(slot)
        self._packets[slot] = 0 if is_new else self._packets[slot] + 1
        self._seen_at[slot] = packet.at
        return 0 < self._packets[slot] <= RETRY_PACKETS
