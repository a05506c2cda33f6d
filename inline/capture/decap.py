"""From a frame to its innermost IP datagram, through link headers, tags and tunnels."""

from typing import Final

from librt.strings import read_u16_be, read_u16_le, read_u32_be
from mypy_extensions import i64

from inline.capture.frame import DATAGRAM, NOT_IP, TOO_DEEP, TOO_SHORT, UNKNOWN_LINK, UNKNOWN_TYPE, Frame
from inline.wire.packet import UDP

MAX_DEPTH: Final = 16

# LINKTYPE numbers.
NULL: Final = 0
ETHERNET: Final = 1
PPP: Final = 9
PPP_HDLC: Final = 50
PPP_ETHER: Final = 51
RAW: Final = 101
CISCO_HDLC: Final = 104
LOOP: Final = 108
LINUX_SLL: Final = 113
NFLOG: Final = 239
LINUX_SLL2: Final = 276
RAW_LINKS: Final = frozenset({RAW, 12, 14, 228, 229})
# Where the EtherType is, and the header's length.
TYPED_LINKS: Final = {ETHERNET: (12, 14), LINUX_SLL: (14, 16), LINUX_SLL2: (0, 20), CISCO_HDLC: (2, 4)}

# A header is known by its EtherType. Those that have none take numbers that no EtherType can.
IPV4: Final = 0x0800
IPV6: Final = 0x86DD
BRIDGED: Final = 0x6558
MPLS: Final = 0x8847
PPPOE: Final = 0x8864
ERSPAN_2: Final = 0x88BE
ERSPAN_3: Final = 0x22EB
EITHER_IP: Final = 0x10000
PPP_PROTOCOL: Final = 0x10001
OTHER: Final = 0x10002
CUT: Final = 0x10003
NO_LINK: Final = 0x10004
NO_TYPE: Final = 0x20000  # added to an EtherType that is not known

# A link's own housekeeping, which is no loss: ARP and RARP, wake-on-LAN, Cisco's CDP and DTP, DEC's MOP, flow
# control, LACP, PPPoE discovery, 802.1X, Realtek's loop detection, LLDP, HomePlug, PTP, CFM and loopback.
HOLD_NO_IP: Final = frozenset(
    {0x0806, 0x8035, 0x0842, 0x2000, 0x2004, 0x6002, 0x8808, 0x8809, 0x8863, 0x888E, 0x8899, 0x88CC, 0x88E1}
    | {0x88F7, 0x8902, 0x9000}
)

IP_IN_IP: Final = 4
IPV6_IN_IP: Final = 41
GRE: Final = 47
VXLAN_PORT: Final = 4789
LINUX_VXLAN_PORT: Final = 8472
GENEVE_PORT: Final = 6081
NFLOG_PAYLOAD: Final = 9

# A header's type, and where it begins.
Layer = tuple[i64, i64]


def unwrap(frame: Frame) -> None:
    """Set the frame's `kind`, and its `ip_start` and `ip_end` if it holds IP."""
    _descend(frame, frame.data, _link(frame.link, frame.data, frame.start, frame.end), frame.end)


def unwrap_datagram(frame: Frame, datagram: bytes) -> None:
    """The same, for a datagram that was put together from fragments."""
    _descend(frame, datagram, (EITHER_IP, 0), len(datagram))


def _descend(frame: Frame, data: bytes, layer: Layer, end: i64) -> None:
    """A tunnel with no IP inside counts as its outer datagram."""
    found: i64 = -1
    depth: i64 = 0
    kind, at = layer
    while kind < OTHER and depth < MAX_DEPTH:
        depth += 1
        if kind in (IPV4, IPV6, EITHER_IP):
            if _is_ip(data, at, end):
                frame.wrapped = frame.wrapped or found >= 0
                frame.tunnel_start = frame.tunnel_start if found >= 0 else at
                found = at
                kind, at = _tunnel(data, at, end)
            else:
                kind = OTHER if kind == EITHER_IP else CUT
        else:
            frame.wrapped = frame.wrapped or kind in (PPPOE, MPLS) or kind < 0x600
            kind, at = _step(kind, data, at, end)
    if kind < OTHER:
        frame.kind = TOO_DEEP
    elif found >= 0:
        frame.kind = DATAGRAM
        frame.ip_data = data
        frame.ip_start = found
        frame.ip_end = end
    elif kind >= NO_TYPE:
        frame.kind = UNKNOWN_TYPE
        frame.ether_type = kind - NO_TYPE
    else:
        frame.kind = TOO_SHORT if kind == CUT else UNKNOWN_LINK if kind == NO_LINK else NOT_IP


def _is_ip(data: bytes, at: i64, end: i64) -> bool:
    return at + 20 <= end and (data[at] >> 4 == 4 or (data[at] >> 4 == 6 and at + 40 <= end))


def _typed(data: bytes, type_at: i64, next_at: i64, end: i64) -> Layer:
    if next_at > end:
        return CUT, end
    return i64(read_u16_be(data, type_at)), next_at


def _link(link: i64, data: bytes, at: i64, end: i64) -> Layer:
    if link == ETHERNET:  # by far the commonest, so it skips the look-up
        return _typed(data, at + 12, at + 14, end)
    if link in TYPED_LINKS:
        type_at, length = TYPED_LINKS[link]
        return _typed(data, at + type_at, at + length, end)
    if link in RAW_LINKS:
        return EITHER_IP, at
    if link in (NULL, LOOP):
        return EITHER_IP, at + 4  # the family's number differs from system to system
    if link in (PPP, PPP_HDLC):
        return PPP_PROTOCOL, at + 2 if at < end and data[at] == 0xFF else at
    if link == PPP_ETHER:
        return PPPOE, at
    if link == NFLOG:
        return _nflog(data, at + 4, end)
    return NO_LINK, at


def _nflog(data: bytes, at: i64, end: i64) -> Layer:
    while at + 4 <= end:
        # Attributes are in the writer's byte order, and their types are all under 256.
        little_endian = data[at + 3] == 0
        length = i64(read_u16_le(data, at) if little_endian else read_u16_be(data, at))
        if data[at + 2 if little_endian else at + 3] == NFLOG_PAYLOAD:
            return EITHER_IP, at + 4
        at += max(i64(4), (length + 3) & ~3)
    return OTHER, at


def _step(kind: i64, data: bytes, at: i64, end: i64) -> Layer:
    """Pass one header that is not IP."""
    if kind in (0x8100, 0x88A8, 0x9100, 0x9200):  # VLAN tags, old and new
        return _typed(data, at + 2, at + 4, end)
    if kind == BRIDGED:
        return _typed(data, at + 12, at + 14, end)
    if kind == PPPOE:
        return PPP_PROTOCOL, at + 6
    if kind == ERSPAN_2:
        return BRIDGED, at + 8
    if at + 12 > end:
        return OTHER, at
    if kind == PPP_PROTOCOL:
        at += 1 if data[at] == 0 else 0  # the leading zero may be left out
        return (EITHER_IP if data[at] in (0x21, 0x57) else OTHER), at + 1
    if kind == MPLS:
        return (EITHER_IP if data[at + 2] & 1 else MPLS), at + 4
    if kind == ERSPAN_3:
        holds_ip = (data[at + 10] >> 2) & 0x1F == 2
        return (EITHER_IP if holds_ip else BRIDGED), at + (20 if data[at + 11] & 1 else 12)
    if kind < 0x600 and read_u32_be(data, at) == 0xAAAA0300:  # 802.3 with SNAP
        return _typed(data, at + 6, at + 8, end)
    return (OTHER if kind < 0x600 or kind in HOLD_NO_IP else NO_TYPE + kind), at


def _tunnel(data: bytes, at: i64, end: i64) -> Layer:
    """What an IP datagram carries, if it is a tunnel. A fragment carries nothing until it is whole."""
    protocol: i64
    if data[at] >> 4 == 6:
        protocol, at = data[at + 6], at + 40
    elif read_u16_be(data, at + 6) & 0x3FFF or data[at] & 0x0F < 5:
        return OTHER, at
    else:
        protocol, at = data[at + 9], at + (data[at] & 0x0F) * 4
    if at + 16 > end:
        return OTHER, at
    if protocol == UDP:
        return _udp_tunnel(data, at)
    if protocol == GRE:
        return _gre(data, at)
    return (EITHER_IP if protocol in (IP_IN_IP, IPV6_IN_IP) else OTHER), at


def _udp_tunnel(data: bytes, at: i64) -> Layer:
    port = i64(read_u16_be(data, at + 2))
    # A DNS client may pick a tunnel's port for its own, but no tunnel sends from a server's.
    if read_u16_be(data, at) < 1024:
        return OTHER, at
    if port in (VXLAN_PORT, LINUX_VXLAN_PORT) and data[at + 8] & 0x08 and data[at + 15] == 0:
        return BRIDGED, at + 16
    if port == GENEVE_PORT and data[at + 8] >> 6 == 0:
        return i64(read_u16_be(data, at + 10)), at + 16 + data[at + 8] * 4
    return OTHER, at


def _gre(data: bytes, at: i64) -> Layer:
    flags, kind = data[at], i64(read_u16_be(data, at + 2))
    if data[at + 1] & 0x07:  # version 1 is PPTP
        return OTHER, at
    checksum, key, sequence = flags >> 7, (flags >> 5) & 1, (flags >> 4) & 1
    if kind == ERSPAN_2 and not sequence:  # the first ERSPAN has no header of its own
        kind = BRIDGED
    return kind, at + 4 * (1 + checksum + key + sequence)


def with_datagram(frame: Frame, datagram: bytes) -> bytes:
    """The frame with another datagram in it. Wrappers would hold wrong lengths, so they are left off."""
    header = frame.data[frame.start : _outermost_ip(frame)]
    if frame.wrapped and frame.link in TYPED_LINKS:
        type_at, length = TYPED_LINKS[frame.link]
        ether_type = int(IPV4 if datagram[0] >> 4 == 4 else IPV6).to_bytes(2, "big")
        header = header[:type_at] + ether_type + header[type_at + 2 : length]
    return header + datagram


def _outermost_ip(frame: Frame) -> i64:
    """Where the first IP header begins, in a frame that is known to have one."""
    kind, at = _link(frame.link, frame.data, frame.start, frame.end)
    while kind not in (IPV4, IPV6, EITHER_IP):
        kind, at = _step(kind, frame.data, at, frame.end)
    return at
