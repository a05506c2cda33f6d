"""Packets in bulk. Scapy builds each kind of header once, and copies are stamped with what differs."""

import struct
from functools import cache
from random import Random
from socket import (
    AF_INET,
    AF_INET6,
    IPPROTO_FRAGMENT,
    IPPROTO_ICMP,
    IPPROTO_ICMPV6,
    IPPROTO_TCP,
    IPPROTO_UDP,
    inet_pton,
)
from typing import Any

from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.inet6 import IPv6

from inline.lab import plan
from inline.lab.link import addresses

# An address is text, or packed when speed matters.
Address = str | bytes
Endpoint = tuple[Address, int]

MTU = 1500
CHECKSUM_AT = {IPPROTO_UDP: 6, IPPROTO_TCP: 16, IPPROTO_ICMP: 2, IPPROTO_ICMPV6: 2}
SYN_OPTIONS = [("MSS", 1460), ("SAckOK", b""), ("NOP", None), ("WScale", 7)]


def packed(address: Address) -> bytes:
    if isinstance(address, bytes):
        return address
    return inet_pton(AF_INET6 if ":" in address else AF_INET, address)


def address_in(network: str, random: Random) -> bytes:
    first, host_bits, size = _span(network)
    return (first + random.getrandbits(host_bits)).to_bytes(size)


def udp(source: Endpoint, destination: Endpoint, payload: bytes) -> bytes:
    segment = bytearray(_udp_template() + payload)
    struct.pack_into("!HHH", segment, 0, source[1], destination[1], len(segment))
    return datagram(packed(source[0]), packed(destination[0]), IPPROTO_UDP, segment)


def tcp(
    source: Endpoint,
    destination: Endpoint,
    flags: str,
    seq: int = 0,
    ack: int = 0,
    payload: bytes = b"",
    *,
    options: bool = True,
) -> bytes:
    """A segment with flags as Scapy spells them, such as "S", "SA" or "FA". Only a SYN has options."""
    segment = bytearray(_tcp_template(flags, options and "S" in flags) + payload)
    struct.pack_into("!HHII", segment, 0, source[1], destination[1], seq % 2**32, ack % 2**32)
    return datagram(packed(source[0]), packed(destination[0]), IPPROTO_TCP, segment)


def echo_request(source: Address, destination: Address, payload: bytes) -> bytes:
    """The payload's first four bytes are the identifier and the sequence number."""
    return _icmp(packed(source), packed(destination), {4: b"\x08\0", 16: b"\x80\0"}, payload)


def port_unreachable(packet: bytes) -> bytes:
    """The error that the packet's destination would send back."""
    source, destination = addresses(packet)
    return _icmp(destination, source, {4: b"\x03\x03", 16: b"\x01\x04"}, bytes(4) + packet)


def _icmp(source: bytes, destination: bytes, type_and_code: dict[int, bytes], body: bytes) -> bytes:
    protocol = IPPROTO_ICMP if len(source) == 4 else IPPROTO_ICMPV6
    return datagram(source, destination, protocol, bytearray(type_and_code[len(source)] + bytes(2) + body))


def fragments(packet: bytes, identification: int) -> list[bytes]:
    """A packet with a plain IP header, cut to fit the MTU."""
    protocol, body, room = (
        (packet[9], packet[20:], MTU - 20) if packet[0] >> 4 == 4 else (packet[6], packet[40:], MTU - 52)
    )
    return [
        fragment(
            *addresses(packet), protocol, body[at : at + room], identification, at, at + room < len(body)
        )
        for at in range(0, len(body), room)
    ]


def fragment(
    source: bytes,
    destination: bytes,
    protocol: int,
    piece: bytes,
    identification: int,
    offset: int,
    more: bool,
) -> bytes:
    if len(source) == 4:
        return _with_header(
            source + destination, protocol, piece, identification % 2**16, more << 13 | offset >> 3
        )
    header = struct.pack("!BxHI", protocol, offset | more, identification)
    return _with_header(source + destination, IPPROTO_FRAGMENT, header + piece, 0)


def checksum(data: bytes | bytearray) -> int:
    """The Internet checksum: the sum of 16-bit words is the whole number's remainder modulo 0xFFFF."""
    return -(int.from_bytes(data) << 8 * (len(data) % 2)) % 0xFFFF


def datagram(source: bytes, destination: bytes, protocol: int, segment: bytearray, tag: int = 0) -> bytes:
    """Put a plain IP header on a segment, and checksum both. `tag` is IPv4's id, or IPv6's flow label."""
    ends = source + destination
    if (at := CHECKSUM_AT.get(protocol)) is not None:
        struct.pack_into("!H", segment, at, 0)
        pseudo_header = b"" if protocol == IPPROTO_ICMP else ends + struct.pack("!HH", protocol, len(segment))
        # To UDP, zero means that there is no checksum.
        struct.pack_into(
            "!H", segment, at, checksum(pseudo_header + segment) or 0xFFFF * (protocol == IPPROTO_UDP)
        )
    return _with_header(ends, protocol, segment, tag)


def _with_header(
    ends: bytes, protocol: int, body: bytes | bytearray, tag: int, fragment_field: int = 0
) -> bytes:
    header = bytearray(_ip_template(len(ends) // 2, protocol) + ends)
    if len(ends) == 8:
        struct.pack_into("!HHH", header, 2, len(header) + len(body), tag, fragment_field)
        struct.pack_into("!H", header, 10, checksum(header))
    else:
        struct.pack_into("!HH", header, 2, tag, len(body))
    return bytes(header + body)


@cache
def _span(network: str) -> tuple[int, int, int]:
    address, _, length = network.partition("/")
    first = packed(address)
    return int.from_bytes(first), 8 * len(first) - int(length or 8 * len(first)), len(first)


@cache
def _ip_template(address_size: int, protocol: int) -> bytes:
    """The header up to its addresses."""
    header: Any
    if address_size == 4:
        header = IP(src=plan.CLIENT.v4, dst=plan.SERVER.v4, proto=protocol, id=0, chksum=0)
    else:
        header = IPv6(src=plan.CLIENT.v6, dst=plan.SERVER.v6, nh=protocol)
    return bytes(header)[: -2 * address_size]


@cache
def _udp_template() -> bytes:
    return bytes(UDP(chksum=0))


@cache
def _tcp_template(flags: str, options: bool) -> bytes:
    return bytes(TCP(flags=flags, window=64240, chksum=0, options=SYN_OPTIONS if options else []))
