"""The reader on the packet path: IP, UDP and TCP headers, read in place."""

from typing import Final, final

from librt.strings import read_u16_be, read_u32_be, read_u64_be
from mypy_extensions import i64, u64

from inline.wire.address import MAPPED
from inline.wire.fast_dns import MessageReader
from inline.wire.packet import TCP, UDP, UNREAD, Packet, Reader

IPV4_HEADER: Final = 20
IPV6_HEADER: Final = 40
UDP_HEADER: Final = 8
TCP_HEADER: Final = 20

HOP_BY_HOP: Final = 0
ROUTING: Final = 43
FRAGMENT: Final = 44
AUTHENTICATION: Final = 51
DESTINATION_OPTIONS: Final = 60


@final
class FastReader(Reader):
    def __init__(self) -> None:
        self._messages = MessageReader()

    def read(self, packet: Packet, data: bytes, start: i64, end: i64) -> None:
        packet.reset(data, start, end)
        if end - start < IPV4_HEADER:
            return
        first: i64 = data[start]
        protocol: i64 = UNREAD
        if first >> 4 == 4 and first & 15 >= 5:
            protocol = _read_ipv4(packet, data, start)
        elif first >> 4 == 6 and end - start >= IPV6_HEADER:
            protocol = _read_ipv6(packet, data, start)
        if protocol != UNREAD:
            packet.ip_protocol, packet.header_at = protocol, packet.transport_at
        if protocol == UDP and packet.transport_at + UDP_HEADER <= packet.end:
            _read_udp(packet, data, packet.transport_at)
        elif protocol == TCP and packet.transport_at + TCP_HEADER <= packet.end:
            _read_tcp(packet, data, packet.transport_at)
        else:
            packet.transport_at = 0

    def read_dns(self, packet: Packet) -> None:
        if not packet.dns_is_read:
            packet.dns_is_read = True
            packet.dns.clear()
            if packet.protocol == UDP:
                self._messages.read(packet, packet.transport_at + UDP_HEADER)


def _set_size(packet: Packet, size: i64) -> None:
    packet.size = size
    if packet.start + size < packet.end:
        packet.end = packet.start + size


def _read_ipv4(packet: Packet, data: bytes, at: i64) -> i64:
    packet.version = 4
    packet.source = (0, MAPPED | u64(read_u32_be(data, at + 12)))
    packet.destination = (0, MAPPED | u64(read_u32_be(data, at + 16)))
    size = i64(read_u16_be(data, at + 2))
    if size:  # segmentation offload can leave it zero
        _set_size(packet, size)
    fragment = i64(read_u16_be(data, at + 6))
    packet.is_fragment = fragment & 0x3FFF != 0
    packet.transport_at = at + 4 * (i64(data[at]) & 15)
    packet.ip_protocol = data[at + 9]
    return i64(UNREAD) if fragment & 0x1FFF else packet.ip_protocol


def _read_ipv6(packet: Packet, data: bytes, at: i64) -> i64:
    packet.version = 6
    packet.source = (read_u64_be(data, at + 8), read_u64_be(data, at + 16))
    packet.destination = (read_u64_be(data, at + 24), read_u64_be(data, at + 32))
    length = i64(read_u16_be(data, at + 4))
    if length:
        _set_size(packet, IPV6_HEADER + length)
    header: i64 = data[at + 6]
    at += IPV6_HEADER
    # No cap on the number of extension headers: a cap would be a way past the filter.
    while at + 8 <= packet.end:
        if header == HOP_BY_HOP or header == ROUTING or header == DESTINATION_OPTIONS:
            length = 8 * i64(data[at + 1]) + 8
        elif header == AUTHENTICATION:
            length = 4 * i64(data[at + 1]) + 8
        elif header == FRAGMENT:
            fragment = i64(read_u16_be(data, at + 2))
            packet.is_fragment = packet.is_fragment or fragment & 0xFFF9 != 0
            if fragment & 0xFFF8:
                packet.ip_protocol = data[at]
                return UNREAD
            length = 8
        else:
            break
        header = data[at]
        at += length
    packet.transport_at = at
    return header


def _read_udp(packet: Packet, data: bytes, at: i64) -> None:
    packet.protocol = UDP
    packet.source_port = i64(read_u16_be(data, at))
    packet.destination_port = i64(read_u16_be(data, at + 2))
    length = i64(read_u16_be(data, at + 4))
    room = packet.start + packet.size - at
    if length < UDP_HEADER or (length > room and not packet.is_fragment):
        length = room
    packet.payload_size = length - UDP_HEADER
    if at + length < packet.end:
        packet.end = at + length


def _read_tcp(packet: Packet, data: bytes, at: i64) -> None:
    packet.protocol = TCP
    packet.source_port = i64(read_u16_be(data, at))
    packet.destination_port = i64(read_u16_be(data, at + 2))
    packet.sequence = i64(read_u32_be(data, at + 4))
    packet.acknowledgement = i64(read_u32_be(data, at + 8))
    packet.flags = data[at + 13]
    payload = packet.start + packet.size - at - 4 * (i64(data[at + 12]) >> 4)
    packet.payload_size = payload if payload > 0 else i64(0)
