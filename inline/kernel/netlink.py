"""How all of netlink frames its messages and attributes: a length and a type, then a padded body."""

import os
import socket
import struct
from collections.abc import Iterator
from itertools import islice

MESSAGE = struct.Struct("=IHHII")
ATTRIBUTE = struct.Struct("=HH")

NETLINK_NETFILTER = 12
ERROR, DONE = 2, 3
REQUEST, ACKNOWLEDGE, DUMP = 0x1, 0x4, 0x300
NESTED = 0x8000
READ_BYTES = 1 << 16
TIMEOUT_SECONDS = 5

Attributes = dict[int, bytes]


def message(kind: int, flags: int, body: bytes) -> bytes:
    return MESSAGE.pack(MESSAGE.size + len(body), kind, flags, 0, 0) + body


def attribute(kind: int, value: bytes) -> bytes:
    return ATTRIBUTE.pack(ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def text_attribute(kind: int, text: str) -> bytes:
    return attribute(kind, text.encode() + b"\0")


def text_of(value: bytes) -> str:
    return value.rstrip(b"\0").decode(errors="replace")


def attributes_of(data: bytes) -> Attributes:
    return dict(parts(data, ATTRIBUTE))


def netfilter_message(
    kind: int, flags: int, family: int, attributes: bytes = b"", resource: int = 0
) -> bytes:
    return message(kind, REQUEST | flags, struct.pack("!BBH", family, 0, resource) + attributes)


def ask_netfilter(request: bytes, step: int = 1) -> Iterator[tuple[int, Attributes]]:
    """The family and the attributes of one answer in `step`, up to an acknowledgement. Raises OSError."""
    for body in islice(answers(request, NETLINK_NETFILTER), 0, None, step):
        yield body[0], attributes_of(body[4:])


def answers(request: bytes, subsystem: int) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, subsystem) as kernel:
        kernel.settimeout(TIMEOUT_SECONDS)
        kernel.send(request)
        while True:
            for kind, body in parts(kernel.recv(READ_BYTES), MESSAGE):
                if kind in (ERROR, DONE):
                    if code := -struct.unpack_from("=i", body)[0]:
                        raise OSError(code, os.strerror(code))
                    return
                yield body


def parts(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """The type and the body of each MESSAGE, or of each ATTRIBUTE."""
    at = 0
    while at + header.size <= len(data):
        length, kind = header.unpack_from(data, at)[:2]
        yield kind & 0x3FFF, data[at + header.size : at + length]  # an attribute's top bits are flags
        at += (max(length, header.size) + 3) & ~3
