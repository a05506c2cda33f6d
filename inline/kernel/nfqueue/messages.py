"""The messages of nfnetlink_queue. Headers are in host order, and values in network order."""

import struct
import sys
from typing import Final

from librt.strings import (
    BytesWriter,
    read_u16_be,
    read_u16_le,
    read_u32_be,
    read_u32_le,
    read_u64_be,
    write_u16_be,
    write_u16_le,
    write_u32_be,
    write_u32_le,
)
from mypy_extensions import i64, u16, u32, u64

from inline.kernel.netlink import attribute, message
from inline.wire.address import MAPPED, Address

LITTLE_ENDIAN: Final[bool] = sys.byteorder == "little"
HEADER_SIZE: Final = 20  # nlmsghdr and nfgenmsg
REQUEST: Final = 1
ABSENT: Final = -1

# Message types.
PACKET: Final = 0x300
VERDICT: Final = 0x301
CONFIG: Final = 0x302
BATCH_VERDICT: Final = 0x303

# Attributes of packets and verdicts.
PACKET_HEADER: Final = 1
VERDICT_HEADER: Final = 2
IN_INTERFACE: Final = 5
HARDWARE_ADDRESS: Final = 9
PAYLOAD: Final = 10
CONNTRACK: Final = 11

# The attributes nested in CONNTRACK that lead to the destination as it was before NAT.
ORIGINAL_TUPLE: Final = 1
TUPLE_ADDRESSES: Final = 1
TUPLE_PORTS: Final = 2
IPV4_DESTINATION: Final = 2
IPV6_DESTINATION: Final = 4
DESTINATION_PORT: Final = 3


NF_DROP: Final = 0
NF_ACCEPT: Final = 1

# Queue flags.
FAIL_OPEN: Final = 1
WITH_CONNTRACK: Final = 2
GSO: Final = 4


def host16(data: bytes, at: i64) -> i64:
    return i64(read_u16_le(data, at) if LITTLE_ENDIAN else read_u16_be(data, at))


def host32(data: bytes, at: i64) -> i64:
    return i64(read_u32_le(data, at) if LITTLE_ENDIAN else read_u32_be(data, at))


def find_attribute(data: bytes, at: i64, end: i64, kind: i64) -> i64:
    """The offset of an attribute's header among those at `data[at:end]`, or ABSENT."""
    while at + 4 <= end:
        if host16(data, at + 2) & 0x3FFF == kind:
            return at
        length = host16(data, at)
        if length < 4:
            break
        at += (length + 3) & ~3
    return ABSENT


def find_inside(data: bytes, outer: i64, kind: i64) -> i64:
    """The same, among the attributes nested in the one at `outer`."""
    return find_attribute(data, outer + 4, outer + host16(data, outer), kind)


def original_destination(data: bytes, conntrack: i64) -> tuple[Address, int]:
    """The address and the port that a TCP packet bore before DNAT, from its CONNTRACK attribute."""
    original = find_inside(data, conntrack, ORIGINAL_TUPLE)
    port = int(
        read_u16_be(data, find_inside(data, find_inside(data, original, TUPLE_PORTS), DESTINATION_PORT) + 4)
    )
    addresses = find_inside(data, original, TUPLE_ADDRESSES)
    at = find_inside(data, addresses, IPV4_DESTINATION)
    if at != ABSENT:
        return (0, MAPPED | u64(read_u32_be(data, at + 4))), port
    at = find_inside(data, addresses, IPV6_DESTINATION)
    return (read_u64_be(data, at + 4), read_u64_be(data, at + 12)), port


def last_hop(data: bytes, at: i64, end: i64) -> tuple[i64, bytes]:
    """The index of the interface that the packet came in by, or 0, and its sender's hardware address."""
    interface, sender = (
        find_attribute(data, at, end, IN_INTERFACE),
        find_attribute(data, at, end, HARDWARE_ADDRESS),
    )
    hardware = b"" if sender == ABSENT else data[sender + 8 : sender + 8 + i64(read_u16_be(data, sender + 4))]
    return 0 if interface == ABSENT else i64(read_u32_be(data, interface + 4)), hardware


def write_verdict(out: BytesWriter, queue: i64, verdict: i64, packet_id: i64, replacement: bytes) -> None:
    """Without a replacement, the verdict covers every waiting packet up to this one."""
    size: i64 = len(replacement)
    padded = (size + 3) & ~3
    _write_host32(out, HEADER_SIZE + 12 + (4 + padded if size else 0))
    _write_pair(out, VERDICT if size else BATCH_VERDICT, REQUEST)
    write_u32_be(out, 0)  # sequence number
    write_u32_be(out, 0)  # port
    write_u32_be(out, u32(queue))  # after a zero family and version
    _write_pair(out, 12, VERDICT_HEADER)
    write_u32_be(out, u32(verdict))
    write_u32_be(out, u32(packet_id))
    if size:
        _write_pair(out, 4 + size, PAYLOAD)  # the length leaves out the padding, or the packet vanishes
        out.write(replacement)
        for _ in range(padded - size):
            out.append(0)


def copy_packets(queue: int, copy_range: int) -> bytes:
    whole_packet = 2
    return _config(queue, attribute(2, struct.pack("!IB", copy_range, whole_packet)))


def set_flag(queue: int, flag: int, is_on: bool) -> bytes:
    """A message for each, because a kernel that lacks one refuses all of the message."""
    return _config(
        queue, attribute(4, struct.pack("!I", flag)) + attribute(5, struct.pack("!I", flag * is_on))
    )


def set_length(queue: int, length: int) -> bytes:
    return _config(queue, attribute(3, struct.pack("!I", length)))


def bind(queue: int) -> bytes:
    return _config(queue, attribute(1, struct.pack("!BxH", 1, 0)))


def unbind(queue: int) -> bytes:
    return _config(queue, attribute(1, struct.pack("!BxH", 2, 0)))


def _config(queue: int, attributes: bytes) -> bytes:
    return message(CONFIG, REQUEST, struct.pack("!I", queue) + attributes)


def _write_host32(out: BytesWriter, value: i64) -> None:
    if LITTLE_ENDIAN:
        write_u32_le(out, u32(value))
    else:
        write_u32_be(out, u32(value))


def _write_pair(out: BytesWriter, first: i64, second: i64) -> None:
    if LITTLE_ENDIAN:
        write_u16_le(out, u16(first))
        write_u16_le(out, u16(second))
    else:
        write_u16_be(out, u16(first))
        write_u16_be(out, u16(second))
