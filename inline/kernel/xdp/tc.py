"""Attaches a program to one of tc's hooks, beside whatever else is there.

At ingress ours comes last, so that it sees only what is on its way to the chains. At egress it comes first,
so that it sees all that leaves. A tcx link ends with its process, and is used where it keeps that order.
Otherwise, and before Linux 6.6, ours is a filter of a `clsact` qdisc. That outlives a crash, so its handle
records whether the qdisc is ours to remove as well.
"""

import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from inline.kernel.netlink import (
    ACKNOWLEDGE,
    DUMP,
    NESTED,
    REQUEST,
    answers,
    attribute,
    attributes_of,
    message,
    text_attribute,
    text_of,
)
from inline.kernel.xdp.libbpf import Program

GET_LINK, NEW_QDISC, DELETE_QDISC, GET_QDISC = 18, 36, 37, 38
NEW_FILTER, DELETE_FILTER, GET_FILTER = 44, 45, 46
CREATE, EXCLUSIVELY = 0x400, 0x200
LINK_HEADER, TC_HEADER = struct.Struct("=xxHiII"), struct.Struct("=4xiIII")
NAME, LOWER, MASTER, STATISTICS, OTHER_NAMESPACE = 3, 5, 10, 23, 37  # a link's attributes
KIND, OPTIONS = 1, 2
PROGRAM, PROGRAM_NAME, FLAGS, DIRECT_ACTION = 6, 7, 8, 1
ETHERNET, IS_UP, IS_LOOPBACK = 1, 0x1, 0x8
CLSACT, CLSACT_HANDLE = 0xFFFF_FFF1, 0xFFFF_0000
EVERY_PROTOCOL = socket.htons(3)
IN_THEIR_QDISC, IN_OUR_QDISC = 0x494E_4C00, 0x494E_4C01  # a filter's handles
GOES_FIRST = 0x8  # of the tcx links


class Hook(IntEnum):
    INGRESS = 0xFFFF_FFF2
    EGRESS = 0xFFFF_FFF3


TCX = {Hook.INGRESS: (46, 0), Hook.EGRESS: (47, GOES_FIRST)}
PRIORITY = {Hook.INGRESS: 0xFFFF, Hook.EGRESS: 9}


class Link(NamedTuple):
    number: int
    name: str
    is_ethernet: bool
    is_routed: bool  # as against loopback, and a port of a bridge or a bond
    master: int
    lower: int  # such as a VLAN's trunk
    received: int  # packets


class Attachment(NamedTuple):
    number: int  # its link's
    hook: Hook
    tcx_link: int | None

    def is_intact(self) -> bool:
        """Another tool may have removed a filter's qdisc, or put a filter out of our order."""
        if self.tcx_link is not None:
            return self.hook is Hook.EGRESS or not _filters(self.number, self.hook)
        handles = _filters(self.number, self.hook)
        return bool(handles) and _is_ours(handles[-1 if self.hook is Hook.INGRESS else 0])

    def detach(self) -> None:
        if self.tcx_link is not None:
            os.close(self.tcx_link)
        else:
            _remove_filter(self.number, self.hook)


def links() -> Iterator[Link]:
    for body in answers(message(GET_LINK, REQUEST | DUMP, bytes(LINK_HEADER.size)), socket.NETLINK_ROUTE):
        kind, number, flags, _ = LINK_HEADER.unpack_from(body)
        fields = attributes_of(body[LINK_HEADER.size :])
        master, lower, received = (_number(fields.get(each, b"")[:8]) for each in (MASTER, LOWER, STATISTICS))
        is_routed = flags & (IS_UP | IS_LOOPBACK) == IS_UP and not (master and kind == ETHERNET)
        lower = 0 if OTHER_NAMESPACE in fields else lower
        yield Link(number, text_of(fields[NAME]), kind == ETHERNET, is_routed, master, lower, received)


def attach(program: Program, number: int, hook: Hook) -> Attachment:
    """Raises OSError."""
    if hook is Hook.EGRESS or not _filters(number, hook):
        with suppress(OSError):
            return Attachment(number, hook, program.attach(number, *TCX[hook]))
    return attach_filter(program, number, hook)


def attach_filter(program: Program, number: int, hook: Hook) -> Attachment:
    _remove_filter(number, hook)
    kind = _qdiscs().get(number)
    if kind is None:
        _change(NEW_QDISC, CREATE | EXCLUSIVELY, (number, CLSACT_HANDLE, CLSACT, 0), "clsact")
    elif kind != "clsact" and hook is Hook.EGRESS:
        raise OSError(errno.EBUSY, f"its {kind} qdisc has no egress hook, and Inline never displaces one")
    is_ours = kind is None or any(IN_OUR_QDISC in _filters(number, each) for each in Hook)
    options = (
        attribute(PROGRAM, struct.pack("=I", program.descriptor))
        + text_attribute(PROGRAM_NAME, "inline")
        + attribute(FLAGS, struct.pack("=I", DIRECT_ACTION))
    )
    place = _place(number, hook, IN_OUR_QDISC if is_ours else IN_THEIR_QDISC)
    try:
        _change(NEW_FILTER, CREATE | EXCLUSIVELY, place, "bpf", attribute(OPTIONS | NESTED, options))
    except OSError:
        if kind is None:
            _remove_qdisc_if_empty(number)
        raise
    attachment = Attachment(number, hook, None)
    if not attachment.is_intact():
        attachment.detach()
        raise OSError(errno.EBUSY, "another tc filter has the place that Inline's needs")
    return attachment


def remove_filters() -> bool:
    """Those that any Inline has left. False if there were none."""
    return sum(_remove_filter(number, hook) for number in _qdiscs() for hook in Hook) > 0


def _remove_filter(number: int, hook: Hook) -> bool:
    ours = [each for each in _filters(number, hook) if _is_ours(each)]
    with suppress(OSError):  # the link, or the qdisc, has just gone
        for handle in ours:
            _change(DELETE_FILTER, 0, _place(number, hook, handle), "bpf")
        if IN_OUR_QDISC in ours:
            _remove_qdisc_if_empty(number)
    return bool(ours)


def _remove_qdisc_if_empty(number: int) -> None:
    if not any(_filters(number, each) for each in Hook):
        _change(DELETE_QDISC, 0, (number, CLSACT_HANDLE, CLSACT, 0), "clsact")


def _is_ours(handle: int) -> bool:
    return handle in (IN_THEIR_QDISC, IN_OUR_QDISC)


def _place(number: int, hook: Hook, handle: int) -> tuple[int, int, int, int]:
    return number, handle, hook, PRIORITY[hook] << 16 | EVERY_PROTOCOL


def _qdiscs() -> dict[int, str]:
    """The kind of each link's `ingress` or `clsact` qdisc."""
    found = ((TC_HEADER.unpack_from(body), body[TC_HEADER.size :]) for body in _dump(GET_QDISC, 0, 0))
    return {place[0]: text_of(attributes_of(rest)[KIND]) for place, rest in found if place[2] == CLSACT}


def _filters(number: int, hook: Hook) -> list[int]:
    """Their handles, in the order in which they run."""
    return [handle for body in _dump(GET_FILTER, number, hook) if (handle := TC_HEADER.unpack_from(body)[1])]


def _dump(kind: int, number: int, parent: int) -> Iterator[bytes]:
    return answers(message(kind, REQUEST | DUMP, TC_HEADER.pack(number, 0, parent, 0)), socket.NETLINK_ROUTE)


def _change(kind: int, flags: int, place: tuple[int, int, int, int], name: str, rest: bytes = b"") -> None:
    body = TC_HEADER.pack(*place) + text_attribute(KIND, name) + rest
    list(answers(message(kind, REQUEST | ACKNOWLEDGE | flags, body), socket.NETLINK_ROUTE))


def _number(value: bytes) -> int:
    return int.from_bytes(value, sys.byteorder)
