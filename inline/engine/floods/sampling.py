"""The sample that the kernel copies to the flood guard: what the hosts are sent, and what they send back.

Each role is sampled by itself, so that a flood in one does not thin out the others, and in levels. The first
level copies every packet, up to a rate. Of the packets that a level has no room for, a few go on to the next,
where each stands for as many more. So a quiet host is seen whole, any flood costs a few thousand copies a
second, and the sum of the weights estimates the traffic without a counter being read.
"""

from typing import Final, NamedTuple, final

from librt.strings import read_u16_be
from mypy_extensions import i64, u64

from inline.engine.control_traffic import is_control_traffic
from inline.units import SECOND
from inline.wire.address import Address
from inline.wire.packet import ACK, ICMP, ICMPV6, RST, SYN, TCP, UDP, Packet

# A copy's role is what conntrack knew of its packet. The first two are the unsolicited packets.
FIRST: Final = 0  # to a host, and the first of its flow
AGAIN: Final = 1  # to a host, in a flow that has come before and is still unanswered
ANSWER: Final = 2  # the host's first reply in a flow, or the ACK that finishes a handshake
FORTH: Final = 3  # any other packet but TCP's, from the end that began its flow
BACK: Final = 4  # the same, from the other end
REFUSAL: Final = 5  # an ICMP error by which a host or the gateway turns a packet away
ADMITTED: Final = 6  # an unsolicited packet that the gateway's firewall has let through
DROPPED: Final = 7  # one that a lease dropped before it could be sampled as a FIRST or an AGAIN
UNTRACKED: Final = 8  # to a host, and kept out of conntrack by the operator
OUTGOING: Final = 9  # from a host and past the firewall, in a flow that nobody has answered
# To a service that is watched, and past the filters.
PASSED_FIRST: Final = 10  # its answer would be an ANSWER
PASSED_LATER: Final = 11
ROLES: Final = 12


class Level(NamedTuple):
    weight: int
    per_second: int
    burst: int


SAMPLING: Final = (Level(1, 200, 40), Level(16, 1000, 200), Level(256, 1000, 200), Level(4096, 1000, 200))
# For what the hosts answer. It runs all day, so it is thinner. Its fine steps show a service's health.
THIN_SAMPLING: Final = (
    Level(1, 400, 80),
    Level(8, 200, 40),
    Level(64, 100, 20),
    Level(512, 100, 20),
    Level(4096, 100, 20),
)
# A service that is watched has levels of its own, since a ration needs its rates to within a few percent.
CLOSE_FIRST: Final = Level(1, 2500, 250)
# What is untracked may be a host's heaviest flow, and is only ever named.
ROUGH_SAMPLING: Final = (Level(64, 200, 40), Level(4096, 100, 20))
# Of refusals and admissions it matters only that there are some.
GLIMPSE: Final = Level(1, 100, 20)
ADMITTED_ONE_IN: Final = 4  # at random, so that no regular stream can take every turn from another
HANDSHAKE_SECONDS: Final = 3  # an ACK that follows a SYN so soon is an AGAIN, though no reply was seen
SAMPLED_BYTES: Final = 128

# Anybody can forge a DHCP answer, or an error about a flow of his own, so only this many are exempt.
EXEMPT: Final = Level(1, 50, 20)
DHCP_ANSWER_PORTS: Final = {4: (67, 68), 6: (547, 546)}  # from and to, by IP version

ABSENT: Final = -1
UNKNOWN_CONTENT: Final = 0
LEAST_RISE: Final = 0.1
LINK_MTU: Final = 1500
ICMP_HEADER: Final = 8
UDP_HEADER: Final = 8
DNS_RESPONSE: Final = 0x8000
FIRST_ICMPV6_MESSAGE: Final = 128  # the types before it are errors
# By IP version: "destination unreachable", and IPv6's "parameter problem", which refuses a protocol.
REFUSALS: Final = {4: (3,), 6: (1, 4)}
FRAGMENTATION_NEEDED: Final = 4  # a code of IPv4's, which only asks for smaller packets


@final
class Sample:
    """What the guard keeps of one sampled packet."""

    def __init__(self, packet: Packet, weight: i64, now: i64, role: i64 = FIRST) -> None:
        self.at = now
        self.role = role
        self.source: Address = packet.source
        self.destination: Address = packet.destination
        self.public: Address = packet.destination  # before DNAT
        self.protocol: i64 = packet.ip_protocol
        has_ports = packet.protocol == TCP or packet.protocol == UDP
        self.source_port: i64 = packet.source_port if has_ports else ABSENT
        self.port: i64 = packet.destination_port if has_ports else ABSENT
        self.length: i64 = packet.size
        self.flags: i64 = packet.flags
        self.icmp_type: i64 = icmp_type_of(packet)
        self.is_fragment = packet.is_fragment
        # By its first bytes alone. The guard clears both where the port is none of DNS's.
        dns_flags = _dns_flags(packet)
        self.is_query, self.is_response = 0 <= dns_flags < DNS_RESPONSE, dns_flags >= DNS_RESPONSE
        # The kernel has reassembled a long datagram, which took several packets on the wire.
        self.packets: i64 = weight if packet.protocol == TCP else weight * (1 + (packet.size - 1) // LINK_MTU)
        self.size: i64 = weight * packet.size
        self.vector = ""  # `vectors.name` gives these two
        self.is_reply = False
        self.exemption = ""  # why no automatic filter meets it
        self.is_watched = False  # by a flood
        self.is_counted = False  # in an attack's record
        self.content = UNKNOWN_CONTENT  # a hash of its payload; `Rations.note` gives these two
        self.is_denial = False  # a DNS response that denies a name, or is truncated
        # What had been learned when it came.
        self.service: u64 = 0  # the key of its service
        self.is_served = False  # that service was known to be one
        self.since: i64 = now  # when its sender was first seen, if that has been seen again since
        self.surged_at: i64 = now  # the same, or when the sender last rose far above its usual rate
        self.is_answered = False  # the host sends to that sender as a tunnel does

    def turn_round(self) -> None:
        """Make a reply stand for the packet that it answers."""
        self.source, self.destination, self.public = self.destination, self.source, self.source
        self.source_port, self.port = self.port, self.source_port
        self.is_query, self.is_response = self.is_response, self.is_query

    def is_syn(self) -> bool:
        return self.flags & (SYN | ACK | RST) == SYN


def closely(levels: tuple[Level, ...]) -> tuple[Level, ...]:
    return tuple([CLOSE_FIRST if each.weight == 1 else Level(each.weight, 1000, 200) for each in levels])


def is_link_control(packet: Packet) -> bool:
    """Whether it is MLD or neighbour discovery, and from this link."""
    is_message = packet.ip_protocol == ICMPV6 and icmp_type_of(packet) >= FIRST_ICMPV6_MESSAGE
    return is_message and is_control_traffic(packet)


def is_dhcp_answer(packet: Packet) -> bool:
    ports = DHCP_ANSWER_PORTS[packet.version]
    return packet.protocol == UDP and packet.source_port == ports[0] and packet.destination_port == ports[1]


def _dns_flags(packet: Packet) -> i64:
    """If it begins as a DNS message with one question does."""
    at = packet.header_at + UDP_HEADER
    if packet.protocol != UDP or at + 6 > packet.end:
        return ABSENT
    return i64(read_u16_be(packet.data, at + 2)) if read_u16_be(packet.data, at + 4) == 1 else ABSENT


def is_refusal(packet: Packet) -> bool:
    if icmp_type_of(packet) not in REFUSALS[packet.version]:
        return False
    return packet.version == 6 or read_u16_be(packet.data, packet.header_at) & 0xFF != FRAGMENTATION_NEEDED


def icmp_type_of(packet: Packet) -> i64:
    is_icmp = packet.ip_protocol == (ICMP if packet.version == 4 else ICMPV6)
    if not is_icmp or packet.header_at == 0 or packet.header_at + 2 > packet.end:
        return ABSENT
    return i64(read_u16_be(packet.data, packet.header_at)) >> 8


def packets_in(samples: list[Sample]) -> int:
    """How many packets the samples stand for."""
    return sum([int(each.packets) for each in samples])


def onset(samples: list[Sample], packets: float, now: i64) -> i64:
    """When a rate rose, from the samples of its last second, which stand for so many packets.

    It is the moment since which they most exceed their mean. If none stands out, the rate rose before.
    """
    began, later, most = now - SECOND, 0.0, LEAST_RISE * packets
    for sample in reversed(samples):
        later += float(sample.packets)
        excess = later - packets * float(now - sample.at) / SECOND
        if excess > most:
            began, most = sample.at, excess
    return began
