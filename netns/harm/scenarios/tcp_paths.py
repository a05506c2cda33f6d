"""TCP clients behind middleboxes and on unusual routes, under the shipped rules."""

import resource
import socket
import struct
import time
from contextlib import ExitStack, suppress
from random import Random

from inline.lab import plan
from inline.lab.link import Flood
from inline.lab.stamp import address_in, tcp
from netns import forged, middleboxes
from netns.harm.scenario import Kind, scenario
from netns.syn_flood import REQUEST, dial, fetch, repeated, retransmissions, start_server, strangers, visit
from netns.victim import SHIPPED

SERVER = plan.SERVER.v4
BACKLOG = 511  # nginx's own, which the shipped rules suit
CLIENTS = 40
LONG_REQUEST = REQUEST[:-2] + b"Cookie: " + b"x" * 3000 + b"\r\n\r\n"


def serve(lab, protect, *, cookies=True):
    start_server(lab.server, cookies=cookies, backlog=BACKLOG)
    return protect(SHIPPED)


def newcomers(lab, flood, rate, *, after=1.5, within, over=1):
    """How many connect in time, starting so many seconds into the flood."""
    with Flood(lab.client, flood, rate=rate, seconds=30):
        time.sleep(after)
        visits = visit(lab.client, strangers(CLIENTS, 4), over=over, patience=within)
    return round(visits.within(within) * CLIENTS), CLIENTS


def six_times(syns):
    """At 1,500 a second, each comes again after a second."""
    return repeated(syns, 250, 6)


def at_random_ports(hosts):
    random = Random(1)
    return [
        tcp(
            (address_in(plan.SILENT.v4, random), 1024),
            (random.choice(hosts), random.randrange(1000, 65536)),
            "S",
            random.getrandbits(32),
        )
        for _ in range(5000)
    ]


@scenario(Kind.TURNED)
def behind_pf(lab, protect):
    """2,000 forged SYNs a second, and newcomers behind a model of pf; they have 1.5 s"""
    serve(lab, protect)
    with middleboxes.pf(lab.client):
        return newcomers(lab, forged.segments(20_000), 2000, within=1.5)


@scenario(Kind.TURNED)
def behind_pf_in_a_small_flood(lab, protect):
    """The same, with 100 a second"""
    serve(lab, protect)
    with middleboxes.pf(lab.client):
        return newcomers(lab, forged.segments(1000), 100, after=3.5, within=1.5)


@scenario(Kind.TURNED)
def behind_a_nat_pool(lab, protect):
    """A repeating flood, and a NAT that gives each connection one of 16 addresses; they have 0.9 s"""
    serve(lab, protect)
    middleboxes.nat_pool(lab.client, strangers(16, 4))
    return newcomers(lab, repeated(forged.segments(4800), 400, 3), 1200, within=0.9, over=0)


@scenario(Kind.TURNED)
def behind_a_nat_pool_that_lets_no_reset_out(lab, protect):
    """1,200 SYNs a second, and that NAT, whose clients' answers are lost; they have 1.5 s"""
    serve(lab, protect)
    middleboxes.nat_pool(lab.client, strangers(16, 4))
    middleboxes.no_resets(lab.client)
    return newcomers(lab, forged.segments(12_000), 1200, within=1.5, over=0)


def around_the_gateway(lab, protect, flags):
    middleboxes.route_replies_around(lab)
    serve(lab, protect)
    with (
        lab.client.connect(SERVER, 80, source=strangers(1, 4)[0]) as session,
        Flood(lab.client, forged.segments(8000, flags=flags), rate=700, seconds=30),
    ):
        time.sleep(2.5)
        was_served = fetch(session, 1)
        visits = visit(lab.client, strangers(CLIENTS, 4), over=1)
    return was_served + round(visits.within(1.5) * CLIENTS), 1 + CLIENTS


@scenario(Kind.TURNED)
def one_way_route_under_syns(lab, protect):
    """700 SYNs a second at a quiet service whose replies go around the gateway; one session is open"""
    return around_the_gateway(lab, protect, "S")


@scenario(Kind.TURNED)
def one_way_route_under_resets(lab, protect):
    """The same, with 700 resets a second"""
    return around_the_gateway(lab, protect, "R")


@scenario(Kind.TURNED)
def unused_port_beside_a_flood(lab, protect):
    """1,500 SYNs a second, each sent six times, at other hosts' closed ports; newcomers have 0.9 s"""
    serve(lab, protect)
    others = [f"198.51.100.{number}" for number in range(100, 200)]
    return newcomers(lab, six_times(at_random_ports(others)), 1500, after=2.5, within=0.9)


@scenario(Kind.TURNED)
def unused_port_in_a_flood(lab, protect):
    """That flood at the host's own closed ports; newcomers have 1.5 s"""
    serve(lab, protect)
    return newcomers(lab, six_times(at_random_ports([SERVER])), 1500, after=2.5, within=1.5)


@scenario(Kind.TURNED)
def server_that_copes(lab, protect):
    """That flood at a server with cookies, and clients that let no reset out; they have 3.5 s"""
    serve(lab, protect)
    middleboxes.no_resets(lab.client)
    return newcomers(lab, six_times(forged.segments(5000)), 1500, after=2.5, within=3.5)


@scenario(Kind.TURNED)
def server_that_copes_with_more(lab, protect):
    """The same, with 2,400 SYNs a second, each sent three times"""
    serve(lab, protect)
    middleboxes.no_resets(lab.client)
    return newcomers(lab, repeated(forged.segments(9600), 800, 3), 2400, after=2.5, within=3.5)


@scenario(Kind.TURNED)
def server_that_does_not_cope(lab, protect):
    """1,500 SYNs a second, each sent six times, at a server without cookies; returning clients have 1.5 s"""
    serve(lab, protect, cookies=False)
    visit(lab.client, returning := strangers(CLIENTS, 4))
    with Flood(lab.client, six_times(forged.segments(5000)), rate=1500, seconds=30):
        visits = visit(lab.client, returning * 5, over=7)
    return round(visits.within(1.5) * visits.tried), visits.tried


@scenario(Kind.MISTAKEN)
def untracked_service(lab, protect):
    """A proxy opens 600 lasting connections to a port under a NOTRACK rule; each must connect at once"""
    for end in ("--dport", "--sport"):
        lab.gateway.iptables(f"-t raw -A PREROUTING -p tcp {end} 80 -j CT --notrack")
    serve(lab, protect)
    with ExitStack() as stack, lab.client.entered():
        proxy, socks = strangers(1, 4)[0], []
        for _ in range(600):
            socks.append(stack.enter_context(dial(proxy, (SERVER, 80))))
            time.sleep(0.005)
        time.sleep(1.2)
        return sum(retransmissions(sock) == 0 for sock in socks), len(socks)


def older_than_inline(lab, stack, count):
    """Until Inline starts, the gateway has no rule that makes conntrack follow these."""
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    start_server(lab.server, cookies=True, backlog=BACKLOG)
    return [stack.enter_context(lab.client.connect(SERVER, 80, source=each)) for each in strangers(count, 4)]


def served_within_a_second(socks):
    deadline, served = time.monotonic() + 1, 0
    for sock in socks:
        sock.sendall(LONG_REQUEST)
    for sock in socks:
        sock.settimeout(max(deadline - time.monotonic(), 0))
        with suppress(OSError):
            served += sock.recv(4096).endswith(b"hello\n")
    return served, len(socks)


@scenario(Kind.MISTAKEN)
def idle_connections_that_wake(lab, protect):
    """Of 2,000 idle connections older than Inline, half are reset, and the rest send 3 kB; they have 1 s"""
    with ExitStack() as stack:
        socks = older_than_inline(lab, stack, 2000)
        inline = protect(SHIPPED)
        for sock in socks[::2]:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            sock.close()
        time.sleep(0.7)
        served = served_within_a_second(socks[1::2])
        assert not inline or "attack started" not in inline.process.log
        return served


@scenario(Kind.STATE_LOST)
def idle_connections_in_a_flood_of_strays(lab, protect):
    """1,000 such connections send 3 kB, while 2,000 forged segments a second carry data too"""
    with ExitStack() as stack:
        socks = older_than_inline(lab, stack, 1000)
        protect(SHIPPED)
        with Flood(lab.client, forged.segments(6000, flags="PA"), rate=2000, seconds=30):
            time.sleep(2.5)
            return served_within_a_second(socks)
