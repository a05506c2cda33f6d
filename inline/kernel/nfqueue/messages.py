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
    write_u16_be,
    write_u16_le,
    write_u32_be,
    write_u32_le,
)
from mypy_extensions import i64, u16, u32

from inline.kernel.netlink import attribute, message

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
PAYLOAD: Final = 10

LOCAL_OUT: Final = 3  # the hook of a packet that this host sent

NF_DROP: Final = 0
NF_ACCEPT: Final = 1

# Queue flags.
FAIL_OPEN: Final = 1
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


def configure(queue: int, flags: int, copy_range: int) -> bytes:
    copy_packet = 2
    mode = attribute(2, struct.pack("!IB", copy_range, copy_packet))
    mask = attribute(4, struct.pack("!I", FAIL_OPEN | GSO))
    return _config(queue, mode + mask + attribute(5, struct.pack("!I", flags)))


def set_length(queue: int, length: int) -> bytes:
    return _config(queue, attribute(3, struct.pack("!I", length)))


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
