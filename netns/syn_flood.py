"""A server with a small backlog, a SYN flood at it, and real clients trying to connect meanwhile."""

import errno
import itertools
import os
import pwd
import selectors
import socket
import struct
import time
from contextlib import ExitStack, suppress
from functools import cache
from ipaddress import ip_address
from random import Random
from typing import NamedTuple

from inline.lab import plan
from inline.lab.link import Flood
from inline.lab.plan import Pair
from inline.lab.stamp import tcp
from netns import forged
from netns.servers import start_nginx

BACKLOG = 256
RATE = 30_000
SSH_PORT = 2222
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


def start_server(host, *, cookies=False, backlog=BACKLOG, listen="", port=80, main=""):
    """nginx. The first limit is set high, so that the backlog alone decides."""
    host.sysctl("net.ipv4.tcp_max_syn_backlog", 16 * backlog)
    host.sysctl("net.ipv4.tcp_syncookies", int(cookies))
    listens = "".join(f"listen {where} backlog={backlog} {listen}; " for where in (port, f"[::]:{port}"))
    return start_nginx(host, f'server {{ {listens} return 200 "hello\\n"; }}', port=port, main=main)


def start_sshd(host):
    """A server that speaks first. Without root it needs nothing outside the lab's folder."""
    folder, nobody = host.folder / "sshd", pwd.getpwnam("nobody")
    folder.mkdir()
    os.chown(folder, nobody.pw_uid, -1)
    host.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key", user=nobody.pw_uid)
    options = f"-D -e -f /dev/null -p {SSH_PORT} -h {folder}/key -o PidFile=none"
    process = host.start("/usr/sbin/sshd", *options.split(), user=nobody.pw_uid)
    process.wait_until(lambda: process.log.count("listening") == 2, "sshd to start")


def greeting_seconds(host, server):
    started = time.monotonic()
    with host.connect(server, SSH_PORT) as sock:
        assert sock.recv(64).startswith(b"SSH-2.0")
    return time.monotonic() - started


def behind_a_firewall(lab):
    """DNAT, and a stateful firewall that drops all else, even in OUTPUT. Returns the public address."""
    for rule in (
        *(f"-P {chain} DROP" for chain in ("INPUT", "FORWARD", "OUTPUT")),
        *("-A INPUT -i lo -j ACCEPT", "-A OUTPUT -o lo -j ACCEPT"),
        "-t mangle -A PREROUTING -m conntrack --ctstate INVALID -j DROP",
        "-A FORWARD -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT",
        "-A FORWARD -p tcp --dport 80 --syn -j ACCEPT",
    ):
        lab.gateway.iptables(rule)
    return lab.dnat(80)


def strangers(count, version):
    """Addresses, and in IPv6 their /64s, that no earlier client has used."""
    step = 1 if version == 4 else 1 << 64
    return [str(ip_address(REAL_CLIENTS.of(version)) + step * next(_serials)) for _ in range(count)]


@cache
def _forged_syns(count, server):
    return forged.segments(count, server)


def forging(addresses, count, server=plan.SERVER.v4, port=80):
    """SYNs that claim to come from these addresses."""
    random = Random(1)
    ends = ((random.choice(addresses), random.randrange(1024, 30000)) for _ in range(count))
    return [tcp(end, (server, port), "S", random.getrandbits(32)) for end in ends]


def repeated(syns, each_second, times):
    """The SYNs in an order in which, at `each_second * times` a second, each comes again after a second."""
    rounds = [syns[at : at + each_second] for at in range(0, len(syns), each_second)]
    return [
        syn
        for second in range(len(rounds))
        for tries in zip(*(rounds[second - age] for age in range(times)), strict=True)
        for syn in tries
    ]


def syn_flood(lab, version, *, rate=RATE, times=1, server=plan.SERVER, seconds=60, cycle=CYCLE_SECONDS):
    """`rate` counts the repeats too."""
    each_second = rate // times
    syns = _forged_syns(each_second * (cycle + times), server.of(version))
    return Flood(lab.client, repeated(syns, each_second, times), rate=rate, seconds=seconds)


class Arrivals:
    """Counts, in the host's own firewall, the forged packets with these flags that reach it."""

    def __init__(self, host, flags="! --tcp-flags RST RST"):
        """Inline itself sends resets in the name of the SYNs that it has let in."""
        self._host = host
        for tool, network in zip(("iptables", "ip6tables"), plan.SILENT, strict=True):
            host.run(f"{tool} -w -A INPUT -s {network} -p tcp {flags}")

    def count(self):
        listings = (self._host.run(f"{tool} -w -nvxL INPUT 1") for tool in ("iptables", "ip6tables"))
        return sum(int(listing.stdout.split()[0]) for listing in listings)


def visit(host, sources, *, over=0.0, patience=4.0, server=None, port=80):
    """Fetch a page once from each source, starting them evenly over a time, without waiting for any."""
    server = server or plan.SERVER.of(ip_address(sources[0]).version)
    start = time.monotonic()
    due = [(start + over * number / len(sources), source) for number, source in enumerate(sources)][::-1]
    served = []
    with ExitStack() as sockets, selectors.DefaultSelector() as selector, host.entered():
        while (due or selector.get_map()) and time.monotonic() < start + over + patience:
            while due and due[-1][0] <= time.monotonic():
                sock = sockets.enter_context(dial(due.pop()[1], (server, port)))
                selector.register(sock, selectors.EVENT_WRITE, time.monotonic())
            for key, _ in selector.select(0.005):
                served += _advance(selector, key)
    return Visits(len(sources), served)


def fetch(sock, patience=5):
    """Whether the page comes over a connection that is already open."""
    sock.settimeout(patience)
    with suppress(OSError):
        sock.sendall(REQUEST)
        return sock.recv(4096).endswith(b"hello\n")
    return False


def dial(source, server):
    sock = socket.socket(socket.AF_INET6 if ":" in source else socket.AF_INET)
    sock.setblocking(False)
    sock.bind((source, 0))
    assert sock.connect_ex(server) in (0, errno.EINPROGRESS)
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
