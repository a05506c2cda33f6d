"""The reference reader: Scapy dissects, and the fast reader is tested to find the same facts.

Each header is given to Scapy alone, cut to its fixed part. Scapy is forgiving, and left to chain the layers
it would guess at tunnels and repair lengths that the kernel does not.
"""

from typing import Any

from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrFragment

from inline.wire import fast
from inline.wire import packet as facts
from inline.wire.address import address_of
from inline.wire.packet import UNREAD, Packet, Reader
from inline.wire.reference_dns import read_message

# Bytes in each unit of an extension header's length field.
EXTENSION_UNITS = {fast.HOP_BY_HOP: 8, fast.ROUTING: 8, fast.DESTINATION_OPTIONS: 8, fast.AUTHENTICATION: 4}


class ScapyReader(Reader):
    def read(self, packet: Packet, data: bytes, start: int, end: int) -> None:
        packet.reset(data, start, end)
        version = data[start] >> 4 if end > start else 0
        protocol, at = UNREAD, 0
        if version == 4 and end - start >= fast.IPV4_HEADER:
            protocol, at = _read_ipv4(packet, IP(data[start : start + fast.IPV4_HEADER]))
        elif version == 6 and end - start >= fast.IPV6_HEADER:
            protocol, at = _read_ipv6(packet, IPv6(data[start : start + fast.IPV6_HEADER]))
        if protocol != UNREAD:
            packet.ip_protocol, packet.header_at = protocol, at
        if protocol == facts.UDP and at + fast.UDP_HEADER <= packet.end:
            _read_udp(packet, UDP(data[at : at + fast.UDP_HEADER]), at)
        elif protocol == facts.TCP and at + fast.TCP_HEADER <= packet.end:
            _read_tcp(packet, TCP(data[at : at + fast.TCP_HEADER]), at)

    def read_dns(self, packet: Packet) -> None:
        if not packet.dns_is_read:
            packet.dns_is_read = True
            packet.dns.clear()
            if packet.protocol == facts.UDP:
                payload = packet.data[packet.transport_at + fast.UDP_HEADER : packet.end]
                read_message(packet.dns, payload, is_cut=len(payload) < packet.payload_size)


def _read_addresses(packet: Packet, header: Any, size: int) -> None:
    packet.version = header.version
    packet.source, packet.destination = address_of(header.src), address_of(header.dst)
    packet.size = size or packet.size
    packet.end = min(packet.end, packet.start + packet.size)


def _read_ipv4(packet: Packet, header: Any) -> tuple[int, int]:
    if header.ihl < 5:
        return UNREAD, 0
    _read_addresses(packet, header, header.len)
    packet.is_fragment = bool(header.flags.MF or header.frag)
    packet.ip_protocol = header.proto
    return UNREAD if header.frag else header.proto, packet.start + 4 * header.ihl


def _read_ipv6(packet: Packet, header: Any) -> tuple[int, int]:
    _read_addresses(packet, header, header.plen and header.plen + fast.IPV6_HEADER)
    kind, at = header.nh, packet.start + fast.IPV6_HEADER
    while at + 8 <= packet.end and (kind in EXTENSION_UNITS or kind == fast.FRAGMENT):
        if kind == fast.FRAGMENT:
            fragment = IPv6ExtHdrFragment(packet.data[at : at + 8])
            packet.is_fragment |= bool(fragment.m or fragment.offset)
            packet.ip_protocol = fragment.nh
            kind, at = UNREAD if fragment.offset else fragment.nh, at + 8
        else:
            extension = IPv6ExtHdrDestOpt(packet.data[at : at + 2])  # they all begin alike
            kind, at = extension.nh, at + 8 + EXTENSION_UNITS[kind] * extension.len
    return kind, at


def _read_udp(packet: Packet, header: Any, at: int) -> None:
    packet.protocol, packet.transport_at = facts.UDP, at
    packet.source_port, packet.destination_port = header.sport, header.dport
    room = packet.start + packet.size - at
    believable = header.len >= fast.UDP_HEADER and (header.len <= room or packet.is_fragment)
    length = header.len if believable else room
    packet.payload_size = length - fast.UDP_HEADER
    packet.end = min(packet.end, at + length)


def _read_tcp(packet: Packet, header: Any, at: int) -> None:
    packet.protocol, packet.transport_at = facts.TCP, at
    packet.source_port, packet.destination_port = header.sport, header.dport
    packet.sequence, packet.acknowledgement = header.seq, header.ack
    packet.flags = int(header.flags) & 0xFF
    packet.payload_size = max(0, packet.start + packet.size - at - 4 * header.dataofs)
