"""The kernel's part, for replay: which packets are unsolicited, which are sampled, and which a filter drops.

`kernel.firewall.flood_chains` does the same on a gateway, so the two change together.
"""

from typing import Final, final

from librt.strings import read_u16_be
from mypy_extensions import i64, u64

from inline.engine.floods.filter import RETRY_PACKETS, RETRY_SECONDS, Filter
from inline.engine.floods.matcher import Matcher
from inline.engine.floods.sampling import ABSENT, SAMPLING, THINNING, Sample, icmp_type_of
from inline.engine.floods.vectors import ECHO_REQUESTS
from inline.engine.gcra import book, conforms
from inline.engine.guard import Context
from inline.engine.table import Table, column
from inline.engine.ttl_set import TtlSet
from inline.units import SECOND
from inline.wire.address import Address
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import ACK, RST, SYN, TCP, UDP, Packet

MAX_FLOWS: Final = 262_144  # conntrack's usual size
FLOW_TIMEOUT: Final = 180 * SECOND
MAX_RETRYING_SOURCES: Final = 262_144
INSTALLING: Final = SECOND // 10  # from asking for a filter until the kernel has it
ICMP_HEADER: Final = 8
ICMP_ERRORS: Final = (3, 4, 5, 11, 12)
FIRST_ICMPV6_MESSAGE: Final = 128  # the types before it are errors


@final
class Flows:
    """The flows on which a protected host has sent something other than an error."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._flows = TtlSet("flood_flows", MAX_FLOWS, FLOW_TIMEOUT)
        self._quoted = Packet()

    def note_sent(self, packet: Packet, is_dns_answer: bool, now: i64) -> None:
        if packet.flags & RST or _is_icmp_error(packet):
            return
        self._flows.add(self._key(packet, packet.source, packet.destination, 0), now)
        if packet.protocol != TCP and not is_dns_answer:
            self._flows.add(self._peer_key(packet.source, packet.destination), now)

    def is_solicited(self, packet: Packet, now: i64) -> bool:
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
class Limit:
    """iptables' `limit` match."""

    def __init__(self, per_second: i64, burst: i64) -> None:
        self._gap = SECOND // per_second if per_second > 0 else 0
        self._burst = burst
        self._booked_until: i64 = 0

    def takes(self, now: i64) -> bool:
        if self._gap == 0 or not conforms(self._booked_until, self._gap, self._burst, now):
            return False
        self._booked_until = book(self._booked_until, self._gap, now)
        return True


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
class Installed:
    def __init__(self, filter: Filter, since: i64) -> None:
        self.filter = filter
        self.matcher = Matcher(filter.match)
        self.since = since
        self.spares_retries = filter.retry_limit > 0
        self.passing = Limit(filter.limit, filter.limit)
        self.retrying = Limit(filter.retry_limit, filter.retry_limit)


@final
class Filters:
    def __init__(self, seed: u64) -> None:
        self.installed: list[Installed] = []
        self._seed = seed
        self._sources = Table(0)  # its room is taken at first use
        self._packets = column(0)
        self._seen_at = column(0)

    def add(self, filter: Filter, since: i64) -> None:
        self.installed.append(Installed(filter, since))

    def remove(self, filter: Filter) -> None:
        self.installed = [each for each in self.installed if each.filter != filter]

    def dropping(self, packet: Sample) -> Filter | None:
        """The filter that drops the packet. The first that it fits decides."""
        for each in self.installed:
            if packet.at >= each.since and each.matcher.fits(packet):
                if each.spares_retries and self._is_retry(packet) and each.retrying.takes(packet.at):
                    return None
                return None if each.passing.takes(packet.at) else each.filter
        return None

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
