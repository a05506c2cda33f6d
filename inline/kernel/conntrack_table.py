"""How full conntrack's table is, and making room in it.

When the table is full, the kernel evicts a flow that is not assured to make room for a new one. So a flood of
single packets does little harm. But it never evicts an assured flow, and two packets that the server answers
make a forged UDP flow assured for two minutes. Once the table holds little else, new connections are dropped.
"""

import socket
from collections.abc import Collection, Generator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from inline.kernel.netlink import (
    DUMP,
    NESTED,
    NETLINK_NETFILTER,
    ask_netfilter,
    attribute,
    attributes_of,
    netfilter_message,
)

SETTINGS = Path("/proc/sys/net/netfilter")
GET, DELETE = 0x101, 0x102
ORIGINAL_TUPLE, STATUS, ZONE = 1, 3, 18
TUPLE_PROTOCOL, PROTOCOL_NUMBER = 2, 1
ASSURED = 0x4
# NAT, or SYNPROXY's change to the sequence numbers. Such a flow cannot be picked up again by its next packet.
REWRITTEN = 0x70
VERSIONS = {socket.AF_INET.value: 4, socket.AF_INET6.value: 6}
SAMPLE_SIZE = 1000
DELETIONS_IN_A_SEND = 500


class Usage(NamedTuple):
    used: int
    capacity: int


class Flow(NamedTuple):
    family: int
    status: int
    ends: bytes  # as the kernel wrote them
    zone: bytes  # the same; empty for the default zone, and for one that `ends` holds

    @property
    def is_tcp(self) -> bool:
        protocol = attributes_of(attributes_of(self.ends)[TUPLE_PROTOCOL])[PROTOCOL_NUMBER]
        return protocol[0] == socket.IPPROTO_TCP


def usage() -> Usage:
    """Zeros if conntrack is not loaded."""
    try:
        return Usage(*(int((SETTINGS / f"nf_conntrack_{each}").read_bytes()) for each in ("count", "max")))
    except OSError:
        return Usage(0, 0)


def count_assured(capacity: int) -> int:
    """To within a thousandth of the capacity, since parsing every flow takes seconds.

    The first flows listed are no fair sample: evictions start there, the kernel's as well as ours.
    """
    step = max(capacity // SAMPLE_SIZE, 1)
    return step * sum(1 for _ in _assured_flows(step))


def evict(wanted: int, versions: Collection[int]) -> int:
    """Delete up to so many assured flows, TCP's only if the others are too few. Returns how many.

    A flow that is still in use is picked up again by its next packet. Listing a full table takes seconds,
    during which new connections would be dropped, so flows are deleted as they are found.
    """
    deleted = 0
    with (
        closing(_evictable(versions)) as flows,
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as netfilter,
    ):
        while batch := list(islice(flows, min(DELETIONS_IN_A_SEND, wanted - deleted))):
            # The only answers are about flows that have ended meanwhile, and they may overflow unread.
            with suppress(OSError):
                netfilter.send(b"".join(map(_deletion, batch)))
            deleted += len(batch)
    return deleted


def _evictable(versions: Collection[int]) -> Generator[Flow, None, None]:
    tcp: list[Flow] = []
    with closing(_assured_flows()) as flows:
        for flow in flows:
            if not flow.status & REWRITTEN and VERSIONS.get(flow.family) in versions:
                if flow.is_tcp:
                    tcp.append(flow)
                else:
                    yield flow
    yield from tcp


def _assured_flows(step: int = 1) -> Generator[Flow, None, None]:
    request = netfilter_message(GET, DUMP, socket.AF_UNSPEC, attribute(STATUS, ASSURED.to_bytes(4)))
    for family, flow in ask_netfilter(request, step):
        if (status := int.from_bytes(flow[STATUS])) & ASSURED:  # an old kernel lists the others too
            yield Flow(family, status, flow[ORIGINAL_TUPLE], flow.get(ZONE, b""))


def _deletion(flow: Flow) -> bytes:
    zone = attribute(ZONE, flow.zone) if flow.zone else b""
    return netfilter_message(DELETE, 0, flow.family, attribute(ORIGINAL_TUPLE | NESTED, flow.ends) + zone)
