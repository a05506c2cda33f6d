"""Binds queues to a netlink socket, and sets them up. The kernel frees them with the socket's last copy."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from inline.errors import InlineError
from inline.kernel.netlink import NETLINK_NETFILTER, READ_BYTES
from inline.kernel.nfqueue import messages
from inline.kernel.nfqueue.counters import queue_counters
from inline.kernel.privileges import Capability, holds

WHOLE_DATAGRAM = 65536
HEADERS = 2048  # more than a link's MTU, so extension headers cannot push TCP's out of the copy
BUFFER_PER_PACKET = 2048  # the kernel doubles it
SO_RCVBUFFORCE = 33


class Limit(NamedTuple):
    """So many packets may wait in a queue. Those beyond pass if it fails open, and are dropped if not."""

    length: int
    fail_open: bool


def bind(numbers: Sequence[int], first_limit: Limit) -> socket.socket:
    """The queues share the socket, so their packets keep their order, but each overflows alone."""
    link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, NETLINK_NETFILTER)
    for number in numbers:
        link.send(messages.bind(number))
        # No packet comes before copies are asked for, so only a refusal can be waiting.
        with suppress(BlockingIOError):
            link.recv(READ_BYTES)
            link.close()
            raise refusal(number)
    for number in numbers:
        set_limit(link, number, first_limit)
        link.send(messages.copy_packets(number, HEADERS))  # until then the kernel drops them all
    return link


def configure(link: socket.socket, number: int, length: int, whole_datagrams: bool) -> None:
    """Ask for copies of whole datagrams, as DNS needs, or else of what TCP needs."""
    buffer = max(length, 256) * BUFFER_PER_PACKET
    try:
        link.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, buffer)
    except PermissionError:  # in a user namespace, where a smaller buffer shows as losses
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    if whole_datagrams:  # and so no GSO, with which several of them can arrive as one
        link.send(messages.copy_packets(number, WHOLE_DATAGRAM))
    else:
        link.send(messages.set_flag(number, messages.GSO, True) + messages.copy_packets(number, HEADERS))
        # Challenges leave from the address that the client used. Not every kernel can say which that was.
        link.send(messages.set_flag(number, messages.WITH_CONNTRACK, True))


def set_limit(link: socket.socket, number: int, limit: Limit) -> None:
    """Packets that are already waiting stay."""
    fail_open = messages.set_flag(number, messages.FAIL_OPEN, limit.fail_open)
    link.send(messages.set_length(number, limit.length) + fail_open)


def refusal(number: int) -> InlineError:
    """The kernel answers EPERM both for a queue in use and for missing privilege."""
    if not holds(Capability.NET_ADMIN):
        return InlineError(f"binding queue {number} needs root, or CAP_NET_ADMIN")
    if bound := queue_counters().get(number):
        return InlineError(f"queue {number} is in use by another program (netlink port {bound.owner})")
    return InlineError(f"the kernel refused queue {number}; is the nfnetlink_queue module available?")
