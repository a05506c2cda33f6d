"""A server with a small backlog, a SYN flood at it, and real clients trying to connect meanwhile."""

import errno
import itertools
import selectors
import socket
import struct
import time
from contextlib import ExitStack
from functools import cache
from ipaddress import ip_address
from typing import NamedTuple

from inline.lab import plan
from inline.lab.link import Flood
from inline.lab.plan import Pair
from netns import forged
from netns.servers import start_nginx

BACKLOG = 256
RATE = 30_000
CYCLE_SECONDS = 7  # the flood starts again no sooner than `syn_retry` has forgotten it
REQUEST = b"GET / HTTP/1.0\r\n\r\n"
REAL_CLIENTS = Pair("198.18.0.0", "2001:db8:2::1")
TOTAL_RETRANSMISSIONS = struct.Struct("100xI")  # in struct tcp_info

_serials = itertools.count(1)


class Visit(NamedTuple):
    seconds: float  # until the server's answer was read
    retransmissions: int


class Visits(NamedTuple):
    tried: int
    served: list[Visit]

    def at_once(self):
        """The share that was served with no packet sent twice."""
        return sum(visit.retransmissions == 0 for visit in self.served) / self.tried

    def within(self, seconds):
        return sum(visit.seconds <= seconds for visit in self.served) / self.tried


def start_server(host, *, cookies=False, backlog=BACKLOG, listen=""):
    """nginx on port 80. The first limit is set high, so that the backlog alone decides."""
    host.sysctl("net.ipv4.tcp_max_syn_backlog", 16 * backlog)
    host.sysctl("net.ipv4.tcp_syncookies", int(cookies))
    listens = "".join(f"listen {where} backlog={backlog} {listen}; " for where in ("80", "[::]:80"))
    return start_nginx(host, f'server {{ {listens} return 200 "hello\\n"; }}')


def strangers(count, version):
    """Addresses, and in IPv6 their /64s, that no earlier client has used."""
    step = 1 if version == 4 else 1 << 64
    return [str(ip_address(REAL_CLIENTS.of(version)) + step * next(_serials)) for _ in range(count)]


@cache
def _forged_syns(count, server):
    return forged.segments(count, server)


def syn_flood(lab, version, *, rate=RATE, repeats=False, seconds=60):
    """With `repeats`, each SYN is sent again one second later, as a real client would send it."""
    syns = _forged_syns(rate * CYCLE_SECONDS, plan.SERVER.of(version))
    if repeats:
        syns = [syn for at in range(0, 4 * rate, rate) for syn in syns[at : at + rate] * 2]
    return Flood(lab.client, syns, rate=rate, seconds=seconds)


class Arrivals:
    """Counts, in the host's own firewall, the forged packets that reach it."""

    def __init__(self, host):
        self._host = host
        for tool, network in zip(("iptables", "ip6tables"), plan.SILENT, strict=True):
            host.run(f"{tool} -w -A INPUT -s {network} -p tcp")

    def count(self):
        listings = (self._host.run(f"{tool} -w -nvxL INPUT 1") for tool in ("iptables", "ip6tables"))
        return sum(int(listing.stdout.split()[0]) for listing in listings)


def visit(host, sources, *, over=0.0, patience=4.0, server=None):
    """Fetch a page once from each source, starting them evenly over a time, without waiting for any."""
    server = server or plan.SERVER.of(ip_address(sources[0]).version)
    start = time.monotonic()
    due = [(start + over * number / len(sources), source) for number, source in enumerate(sources)][::-1]
    served = []
    with ExitStack() as sockets, selectors.DefaultSelector() as selector, host.entered():
        while (due or selector.get_map()) and time.monotonic() < start + over + patience:
            while due and due[-1][0] <= time.monotonic():
                sock = sockets.enter_context(_dial(due.pop()[1], server))
                selector.register(sock, selectors.EVENT_WRITE, time.monotonic())
            for key, _ in selector.select(0.005):
                served += _advance(selector, key)
    return Visits(len(sources), served)


def _dial(source, server):
    sock = socket.socket(socket.AF_INET6 if ":" in server else socket.AF_INET)
    sock.setblocking(False)
    sock.bind((source, 0))
    assert sock.connect_ex((server, 80)) in (0, errno.EINPROGRESS)
    return sock


def _advance(selector, key):
    sock = key.fileobj
    selector.unregister(sock)
    try:
        if key.events == selectors.EVENT_WRITE:
            sock.send(REQUEST)
            selector.register(sock, selectors.EVENT_READ, key.data)
            return []
        is_served = sock.recv(4096).endswith(b"hello\n")
    except OSError:
        return []
    return [Visit(time.monotonic() - key.data, retransmissions(sock))] * is_served


def retransmissions(sock):
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TOTAL_RETRANSMISSIONS.size)
    return TOTAL_RETRANSMISSIONS.unpack(info)[0]
