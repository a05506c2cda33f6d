"""The traffic that makes a network work, which no block drops, however wide it is.

A list of bogons holds the address of many a router, and `0.0.0.0/0` holds them all. Without their errors, a
connection across a narrow link stalls; without the link's own protocols, the gateway loses its address and
its route. Every enforcer of blocks follows this table.
"""

from typing import Final, Literal, NamedTuple

from mypy_extensions import i64

from inline.wire.packet import ICMP, ICMPV6, UDP, Packet

IGMP: Final = 2
OSPF: Final = 89
PIM: Final = 103
VRRP: Final = 112
# No router has forwarded a packet that still has this hop limit.
ON_LINK_HOP_LIMIT: Final = 255


class Control(NamedTuple):
    protocol: int
    scope: Literal["anywhere", "multicast", "on_link", "error"]
    icmp_types: tuple[int, ...] = ()
    ports: tuple[int, int] | None = None  # the range that holds both the source and the destination port


ROUTERS: Final = (Control(OSPF, "multicast"), Control(PIM, "multicast"), Control(VRRP, "multicast"))
CONTROL_TRAFFIC: Final = {
    4: (
        Control(UDP, "anywhere", ports=(67, 68)),  # DHCP
        Control(ICMP, "error", (3, 11, 12)),
        Control(ICMP, "multicast", (9, 10)),  # router discovery
        Control(IGMP, "multicast"),
        *ROUTERS,
    ),
    6: (
        Control(UDP, "anywhere", ports=(546, 547)),  # DHCPv6
        Control(ICMPV6, "error", (1, 2, 3, 4)),
        # Router and neighbour discovery, with its inverse and its secure forms.
        Control(ICMPV6, "on_link", (133, 134, 135, 136, 137, 141, 142, 148, 149)),
        Control(ICMPV6, "multicast", (130, 131, 132, 143, 151, 152, 153)),  # multicast listeners and routers
        *ROUTERS,
    ),
}


def is_control_traffic(packet: Packet) -> bool:
    return any(_fits(control, packet) for control in CONTROL_TRAFFIC[packet.version])


def _fits(control: Control, packet: Packet) -> bool:
    if packet.ip_protocol != control.protocol:
        return False
    data, at = packet.data, packet.header_at
    if control.ports is not None:
        first, last = control.ports
        return first <= packet.source_port <= last and first <= packet.destination_port <= last
    if control.icmp_types:
        has_header = at > 0 and at + 8 <= packet.end
        if not has_header or data[at] not in control.icmp_types:
            return False
    size: i64 = 4 if packet.version == 4 else 16
    source_at: i64 = 12 if packet.version == 4 else 8
    destination = data[packet.start + source_at + size : packet.start + source_at + 2 * size]
    if control.scope == "multicast":
        return destination[0] >> 4 == 0xE if packet.version == 4 else destination[0] == 0xFF
    if control.scope == "on_link":
        return data[packet.start + 7] == ON_LINK_HOP_LIMIT
    # An error quotes a packet that its own destination sent.
    quoted_at = at + 8 + source_at
    return quoted_at + size <= packet.end and data[quoted_at : quoted_at + size] == destination
