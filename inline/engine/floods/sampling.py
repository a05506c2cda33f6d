"""The sample of unsolicited packets that the kernel copies to the flood guard.

Sampling is in levels. The first copies every packet, up to a rate. Of the packets that a level has no room
for, one in sixteen goes on to the next, where it stands for sixteen times as many. So a quiet host is seen
whole, any flood costs a few thousand copies a second, and the sum of the weights estimates the traffic
without a counter being read.
"""

from typing import Final, NamedTuple, final

from librt.strings import read_u16_be
from mypy_extensions import i64

from inline.wire.address import Address
from inline.wire.packet import ACK, ICMP, ICMPV6, RST, SYN, TCP, UDP, Packet


class Level(NamedTuple):
    weight: int
    per_second: int
    burst: int


THINNING: Final = 16
SAMPLING: Final = (Level(1, 200, 40), Level(16, 1000, 200), Level(256, 1000, 200), Level(4096, 1000, 200))
SAMPLED_BYTES: Final = 128

# What makes a link work is never sampled or filtered: MLD and neighbour discovery, and DHCP's answers.
LINK_ICMPV6_TYPES: Final = (130, 131, 132, 133, 134, 135, 136, 137, 143)
DHCP_ANSWER_PORTS: Final = {4: (67, 68), 6: (547, 546)}  # from and to, by IP version

ABSENT: Final = -1
LINK_MTU: Final = 1500


@final
class Sample:
    """What the guard keeps of one sampled packet."""

    def __init__(self, packet: Packet, weight: i64, now: i64) -> None:
        self.at = now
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
        self.is_dropped = False  # by a lease, before the usual sample; such copies weigh far more
        # The kernel has reassembled a long datagram, which took several packets on the wire.
        self.packets: i64 = weight if packet.protocol == TCP else weight * (1 + (packet.size - 1) // LINK_MTU)
        self.size: i64 = weight * packet.size

    def is_syn(self) -> bool:
        return self.flags & (SYN | ACK | RST) == SYN


def is_link_control(packet: Packet) -> bool:
    if packet.protocol == UDP:
        ports = DHCP_ANSWER_PORTS[packet.version]
        return packet.source_port == ports[0] and packet.destination_port == ports[1]
    return packet.ip_protocol == ICMPV6 and icmp_type_of(packet) in LINK_ICMPV6_TYPES


def icmp_type_of(packet: Packet) -> i64:
    is_icmp = packet.ip_protocol == (ICMP if packet.version == 4 else ICMPV6)
    if not is_icmp or packet.header_at == 0 or packet.header_at + 2 > packet.end:
        return ABSENT
    return i64(read_u16_be(packet.data, packet.header_at)) >> 8


def packets_in(samples: list[Sample]) -> int:
    """How many packets the samples stand for."""
    return sum([int(each.packets) for each in samples])
