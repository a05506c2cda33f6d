"""How all of netlink frames its messages and attributes: a length and a type, then a padded body."""

import struct
from collections.abc import Iterator

MESSAGE = struct.Struct("=IHHII")
ATTRIBUTE = struct.Struct("=HH")


def message(kind: int, flags: int, body: bytes) -> bytes:
    return MESSAGE.pack(MESSAGE.size + len(body), kind, flags, 0, 0) + body


def attribute(kind: int, value: bytes) -> bytes:
    return ATTRIBUTE.pack(ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def parts(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """The type and the body of each MESSAGE, or of each ATTRIBUTE."""
    at = 0
    while at + header.size <= len(data):
        length, kind = header.unpack_from(data, at)[:2]
        yield kind & 0x3FFF, data[at + header.size : at + length]  # an attribute's top bits are flags
        at += (max(length, header.size) + 3) & ~3
