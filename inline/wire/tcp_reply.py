"""Builds a challenge or a reset. It has no options, so it is never larger than what it answers."""

from typing import Final

from librt.strings import BytesWriter, write_u32_be
from mypy_extensions import i64, u32, u64

from inline.wire.address import Address
from inline.wire.fast import IPV4_HEADER, TCP_HEADER
from inline.wire.packet import TCP, Packet

HOP_LIMIT: Final = 64
DONT_FRAGMENT: Final = 0x4000
WINDOW: Final = 0xFFFF
WORD: Final = 0xFFFF_FFFF


def tcp_reply(packet: Packet, flags: i64, sequence: i64, acknowledgement: i64) -> bytes:
    ends = _words(packet.destination, packet.version) + _words(packet.source, packet.version)
    if packet.version == 4:
        header = [0x4500 << 16 | IPV4_HEADER + TCP_HEADER, DONT_FRAGMENT, HOP_LIMIT << 24 | TCP << 16, *ends]
        header[2] |= _checksum(sum(header))
    else:
        header = [6 << 28, TCP_HEADER << 16 | TCP << 8 | HOP_LIMIT, *ends]
    ports = int(packet.destination_port << 16 | packet.source_port)
    segment = [ports, int(sequence), int(acknowledgement), int(TCP_HEADER // 4 << 28 | flags << 16 | WINDOW)]
    segment.append(_checksum(sum(ends) + TCP + TCP_HEADER + sum(segment)) << 16)
    out = BytesWriter()
    for word in header + segment:
        write_u32_be(out, u32(word))
    return out.getvalue()


def _words(address: Address, version: i64) -> list[int]:
    high, low = address
    halves: list[u64] = [low & WORD] if version == 4 else [high >> 32, high & WORD, low >> 32, low & WORD]
    return [int(each) for each in halves]


def _checksum(total: int) -> int:
    """The sum of 16-bit words with end-around carry is the remainder of any wider sum modulo 0xFFFF."""
    return -total % 0xFFFF
