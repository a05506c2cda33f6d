"""Conntrack's part, as far as `kernel.firewall.flood_chains` asks it: the role of each packet in its flow."""

from typing import Final, final

from librt.strings import read_u16_be
from mypy_extensions import i64, u64

from inline.engine.floods.filter import RETRY_SECONDS
from inline.engine.floods.sampling import (
    ABSENT,
    AGAIN,
    ANSWER,
    BACK,
    EXEMPT,
    FIRST,
    FIRST_ICMPV6_MESSAGE,
    FORTH,
    HANDSHAKE_SECONDS,
    ICMP_HEADER,
    REFUSAL,
    icmp_type_of,
)
from inline.engine.floods.vectors import ECHO_REQUESTS
from inline.engine.guard import Context
from inline.engine.ports import ports_of
from inline.engine.table import Table, column
from inline.engine.ttl_set import TtlSet
from inline.replay.kernel.leases import Limit
from inline.rules import Rules
from inline.rules.dns import DnsRules
from inline.units import SECOND
from inline.wire.address import Address
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import ACK, RST, SYN, TCP, UDP, Packet

NO_ROLE: Final = -1
MAX_FLOWS: Final = 262_144  # conntrack's usual size
UNANSWERED_TIMEOUT: Final = 30 * SECOND
FLOW_TIMEOUT: Final = 180 * SECOND
ECHO_REPLY: Final = {4: 0, 6: 129}
ICMP_ERRORS: Final = (3, 4, 5, 11, 12)

# A flow's flags. The first is also its lane, so that a flood evicts unanswered flows.
HOST_HAS_SENT: Final = 1
HOST_BEGAN: Final = 2
TOLD: Final = 4
PEER_HAS_SENT: Final = 8
HAD_AN_ERROR: Final = 16


@final
class Flows:
    def __init__(self, context: Context, rules: Rules) -> None:
        self.is_outgoing = False  # the last packet to leave is in a flow that nobody has answered
        self._context = context
        self._errors = Limit(EXEMPT.per_second, EXEMPT.burst)
        self._dns_ports = ports_of(())
        self._table = Table(0, 2)  # its room is taken at first use
        self._flags = column(0)
        self._expires = column(0)
        self._peers = TtlSet("flood_peers", MAX_FLOWS, FLOW_TIMEOUT)
        self._came = TtlSet("flood_retries", MAX_FLOWS, RETRY_SECONDS * SECOND)
        self._opened = TtlSet("flood_handshakes", MAX_FLOWS // 4, HANDSHAKE_SECONDS * SECOND)
        self._quoted = Packet()
        self.apply(rules)

    def apply(self, rules: Rules) -> None:
        self._dns_ports = ports_of((rules.dns or DnsRules()).ports)

    def is_query(self, packet: Packet) -> bool:
        return (
            packet.protocol == UDP
            and self._dns_ports.holds(packet.destination_port)
            and not packet.is_fragment
        )

    def leave(self, packet: Packet, now: i64) -> i64:
        """Take in a packet from a protected host. An ANSWER is a BACK too."""
        self.is_outgoing = False
        if packet.flags & RST or packet.is_fragment:
            return NO_ROLE
        if _is_icmp_error(packet):
            return REFUSAL
        if packet.protocol == UDP and self._dns_ports.holds(packet.source_port):
            return BACK  # it is not tracked
        if packet.protocol != TCP:
            self._peers.add(self._peer_key(packet.source, packet.destination), now)
        key = self._key(packet, packet.source, packet.destination, 0)
        flags = self._flags_of(key, now)
        if packet.protocol == TCP and packet.flags & SYN:
            # An inbound SYN is not kept, so the host's SYN-ACK stands for both.
            flags = PEER_HAS_SENT if packet.flags & ACK else HOST_BEGAN
        elif packet.protocol == TCP and not flags & HOST_HAS_SENT:
            flags |= TOLD
        self.is_outgoing = not flags & PEER_HAS_SENT
        if packet.protocol == TCP:
            self._keep(key, flags | HOST_HAS_SENT, now)
            return NO_ROLE
        self._keep(key, (flags or HOST_BEGAN) | HOST_HAS_SENT | TOLD, now)
        if icmp_type_of(packet) != ABSENT:
            return NO_ROLE
        return FORTH if flags == 0 or flags & HOST_BEGAN else BACK if flags & TOLD else ANSWER

    def arrive(self, packet: Packet, now: i64) -> i64:
        """Take in a packet to a protected host. If it is a FIRST or an AGAIN, `admit` or `drop` it next."""
        if packet.flags & (SYN | ACK | RST) == SYN or self.is_query(packet):
            return FIRST
        if packet.is_fragment:
            is_peer = self._peers.holds(self._peer_key(packet.destination, packet.source), now)
            return NO_ROLE if is_peer else FIRST
        is_icmp = icmp_type_of(packet) != ABSENT
        if is_icmp and _is_icmp_error(packet):
            return self._role_of_error(packet, now)
        key = self._key(packet, packet.destination, packet.source, 2)
        flags = self._flags_of(key, now)
        if not flags & HOST_HAS_SENT or (is_icmp and icmp_type_of(packet) != ECHO_REPLY[packet.version]):
            if flags:
                self._keep(key, flags, now)
            return AGAIN if flags or self._has_come(packet, now) else FIRST
        flags |= PEER_HAS_SENT
        if packet.protocol == TCP:
            is_finished = not flags & TOLD and packet.flags & (SYN | ACK | RST) == ACK
            self._keep(key, flags | TOLD if is_finished else flags, now)
            return NO_ROLE if not is_finished else BACK if flags & HOST_BEGAN else ANSWER
        self._keep(key, flags, now)
        return NO_ROLE if is_icmp else BACK if flags & HOST_BEGAN else FORTH

    def admit(self, packet: Packet, role: i64, now: i64) -> None:
        if packet.flags & (SYN | ACK | RST) == SYN:
            self._opened.add(self._source_key(packet), now)
        is_invalid = packet.protocol == TCP and packet.flags & (SYN | ACK | RST) != ACK
        kind = icmp_type_of(packet)
        is_invalid |= kind != ABSENT and (packet.ip_protocol, kind) not in ECHO_REQUESTS
        if is_invalid or packet.is_fragment or self.is_query(packet):
            return
        key = self._key(packet, packet.destination, packet.source, 2)
        if role == FIRST or not self._flags_of(key, now):
            self._keep(key, PEER_HAS_SENT if role == FIRST else PEER_HAS_SENT | TOLD, now)

    def drop(self, packet: Packet, now: i64) -> None:
        """Under a filter that lets retries through."""
        self._came.add(self._source_key(packet), now)

    def _role_of_error(self, packet: Packet, now: i64) -> i64:
        quoted = self._quoted
        self._context.reader.read(quoted, packet.data, packet.header_at + ICMP_HEADER, packet.end)
        key = self._key(quoted, quoted.source, quoted.destination, 0)
        flags = self._flags_of(key, now)
        if flags == 0:
            return FIRST
        if self._errors.takes(now):
            return NO_ROLE
        self._flags[self._table.find(key)] = flags | HAD_AN_ERROR
        return AGAIN if flags & HAD_AN_ERROR else NO_ROLE

    def is_kept(self, packet: Packet, now: i64) -> bool:
        """Whether conntrack has the flow of this packet to a host."""
        return self._flags_of(self._key(packet, packet.destination, packet.source, 2), now) != 0

    def drop_by_address(self, packet: Packet, now: i64) -> None:
        """Under a ration that lets a retry come from any port."""
        self._came.add(self._address_key(packet), now)

    def address_has_come(self, packet: Packet, now: i64) -> bool:
        return not self._came.is_empty() and self._came.holds(self._address_key(packet), now)

    def _address_key(self, packet: Packet) -> u64:
        return mix(
            mix_address(self._context.seed, packet.source), u64(packet.destination_port << 9 | UDP + 1)
        )

    def _has_come(self, packet: Packet, now: i64) -> bool:
        if packet.flags & (SYN | ACK | RST) == ACK and self._opened.holds(self._source_key(packet), now):
            return True
        return not self._came.is_empty() and self._came.holds(self._source_key(packet), now)

    def _flags_of(self, key: u64, now: i64) -> i64:
        slot = self._table.find(key)
        return self._flags[slot] if slot != ABSENT and now < self._expires[slot] else 0

    def _keep(self, key: u64, flags: i64, now: i64) -> None:
        if self._table.capacity == 0:
            self._table, self._flags, self._expires = (
                Table(MAX_FLOWS, 2),
                column(MAX_FLOWS),
                column(MAX_FLOWS),
            )
        table, lane = self._table, flags & HOST_HAS_SENT
        slot = table.find(key)
        if slot != ABSENT:
            table.touch(slot, lane)
        else:
            if table.is_full():
                table.remove(table.expendable(0, HOST_HAS_SENT))
            slot = table.insert(key, lane)
        self._flags[slot], self._expires[slot] = flags, now + (FLOW_TIMEOUT if lane else UNANSWERED_TIMEOUT)

    def _source_key(self, packet: Packet) -> u64:
        return mix(
            mix_address(self._context.seed, packet.source),
            u64(packet.source_port << 9 | packet.ip_protocol + 1),
        )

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
