"""TCP clients under floods that are made to turn the defences on them, and under no flood at all."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from random import Random

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood, send
from inline.lab.stamp import address_in, tcp
from inline.lab.traffic.generate import flood_packets
from netns import forged, middleboxes
from netns.harm.scenario import Kind, scenario
from netns.syn_flood import (
    REQUEST,
    SSH_PORT,
    fetch,
    forging,
    greeting_seconds,
    repeated,
    start_server,
    start_sshd,
    strangers,
    visit,
)

RULES = "[tcp]\nmax_half_open = 128\n"  # as written for release 0.1.0
SERVER = plan.SERVER.v4
TCP_REPAIR, TCP_REPAIR_QUEUE, TCP_QUEUE_SEQ, TCP_SEND_QUEUE = 19, 20, 21, 2  # to choose a sequence number


def wait_for_log(inline, what="defence on"):
    if inline:
        wait_for(lambda: what in inline.process.log, what)


def counted(visits, seconds):
    return round(visits.within(seconds) * visits.tried), visits.tried


def crowding(lab, returning, *, port=80):
    """600 new SYNs a second, each sent again after a second, and 400 that forge the returning clients."""
    floods = ExitStack()
    syns = repeated(forged.segments(600 * 12, port=port), 600, 3)
    floods.enter_context(Flood(lab.client, syns, rate=1800, seconds=20))
    floods.enter_context(Flood(lab.client, forging(returning, 4000, port=port), rate=400, seconds=20))
    return floods


def wait_for_full_quotas(inline):
    """Until the flood's third tries are coming."""
    wait_for_log(inline)
    time.sleep(2.2 if inline else 0)


@scenario(Kind.TURNED)
def repeating_flood(lab, protect):
    """600 SYNs a second, each sent three times, and 400 that forge returning clients"""
    start_server(lab.server, cookies=True)
    inline, returning = protect(RULES), strangers(40, 4)
    visit(lab.client, returning)
    with crowding(lab, returning):
        wait_for_full_quotas(inline)
        return counted(visit(lab.client, returning + strangers(40, 4), over=1), 3)


@scenario(Kind.TURNED)
def repeating_flood_and_deaf_clients(lab, protect):
    """The same flood, and clients whose firewall eats the challenge; they wait up to 4 s"""
    start_server(lab.server, cookies=True)
    middleboxes.no_resets(lab.client)
    inline, returning = protect(RULES), strangers(40, 4)
    visit(lab.client, returning)
    with crowding(lab, returning):
        wait_for_full_quotas(inline)
        return counted(visit(lab.client, returning + strangers(40, 4), over=1), 4)


@scenario(Kind.TURNED)
def repeating_flood_at_a_resolver(lab, protect):
    """The same flood at port 53, forging the one resolver that has been pushed to TCP"""
    start_server(lab.server, cookies=True, port=53)
    inline, resolver = protect(RULES), strangers(1, 4)
    visit(lab.client, resolver, port=53)
    with crowding(lab, resolver, port=53):
        wait_for_full_quotas(inline)
        return counted(visit(lab.client, resolver * 40, over=1, port=53), 3)


@scenario(Kind.TURNED, quick=True)
def one_pulse(lab, protect):
    """One pulse of 300 SYNs; newcomers must connect within 0.9 s"""
    start_server(lab.server, cookies=True)
    inline = protect(RULES)
    send(lab.client, forged.segments(300))
    visits = visit(lab.client, strangers(50, 4), over=0.5)
    wait_for_log(inline)
    return counted(visits, 0.9)


@scenario(Kind.TURNED, rescues=True)
def one_64_that_earns_trust(lab, protect):
    """200 addresses of one /64 each finish a handshake and then flood; no cookies"""
    start_server(lab.server)
    inline, returning, server = protect(RULES), strangers(40, 6), plan.SERVER.v6
    hostile = [f"2001:db8:3::{number:x}" for number in range(1, 201)]
    visit(lab.client, returning + hostile, over=0.5)
    lab.client.run("ip6tables -w -t raw -A PREROUTING -d 2001:db8:3::/64 -j DROP")
    with Flood(lab.client, forging(hostile, 10_000, server), rate=2000, seconds=20):
        wait_for_log(inline)
        time.sleep(1)
        return counted(visit(lab.client, returning, over=1), 3)


@scenario(Kind.TURNED)
def challenges_used_up(lab, protect):
    """A repeating flood takes all of `challenges_per_second`, behind DNAT"""
    start_server(lab.server, cookies=True)
    public, inline = lab.dnat(80).v4, protect(RULES + "challenges_per_second = 10")
    with Flood(lab.client, repeated(forged.segments(6000, public), 500, 3), rate=1500, seconds=20):
        wait_for_full_quotas(inline)
        return counted(visit(lab.client, strangers(80, 4), over=1, server=public), 3)


@scenario(Kind.TURNED)
def strict_firewall_at_the_client(lab, protect):
    """A repeating flood, and clients whose firewall drops what conntrack calls invalid"""
    start_server(lab.server, cookies=True)
    middleboxes.strict_conntrack(lab.client)
    inline = protect(RULES)
    with Flood(lab.client, repeated(forged.segments(6000), 500, 3), rate=1500, seconds=20):
        wait_for_full_quotas(inline)
        return counted(visit(lab.client, strangers(80, 4), over=1), 0.9)


@scenario(Kind.TURNED)
def forged_resets(lab, protect):
    """A SYN flood, and 2,000 resets a second that forge the newcomers, to drown their answers"""
    start_server(lab.server, cookies=True)
    inline, resets = protect(RULES), forged.segments(4000, flags="R", sources="198.18.0.0/20")
    with (
        Flood(lab.client, forged.segments(8000), rate=1000, seconds=20),
        Flood(lab.client, resets, rate=2000, seconds=20),
    ):
        wait_for_log(inline, "attack started")
        return counted(visit(lab.client, strangers(80, 4), over=1), 0.9)


@scenario(Kind.TURNED)
def forged_syns_against_the_cap(lab, protect):
    """400 SYNs a second forge four clients, to use up their `max_open_per_client` of 20"""
    start_server(lab.server, cookies=True)
    inline, clients = protect(RULES + "max_open_per_client = 20"), strangers(4, 4)
    with Flood(lab.client, forging(clients, 4000), rate=400, seconds=20):
        wait_for(lambda: not inline or inline.verdicts(verdict="drop"), "a drop")
        return counted(visit(lab.client, clients * 10, over=1), 3)


@scenario(Kind.TURNED)
def decoys_around_a_server(lab, protect):
    """2,000 SYNs a second at random ports of a host; its open port must still serve newcomers at once"""
    start_server(lab.server, cookies=True)
    inline, random = protect(RULES + 'ports = "all"'), Random(1)
    visit(lab.client, strangers(1, 4))
    ends = [
        ((address_in(plan.SILENT.v4, random), 1024), (SERVER, random.randrange(100, 65536)))
        for _ in range(9000)
    ]
    with Flood(lab.client, [tcp(*each, "S", random.getrandbits(32)) for each in ends], rate=2000, seconds=20):
        wait_for_log(inline, "attack started")
        visits = visit(lab.client, strangers(80, 4), over=1)
    return round(visits.at_once() * 80), 80


@scenario(Kind.MISTAKEN)
def abandoned_syns(lab, protect):
    """After a blip of 0.4 s, clients that hear no challenge give a SYN up in 0.2 s, as Happy Eyeballs does"""
    start_server(lab.server, cookies=True)
    inline = protect(RULES + "syn_challenge = 0")
    send(lab.client, forged.segments(300, plan.SERVER.v6), rate=750)
    served = [len(visit(lab.client, strangers(1, 6), patience=0.2).served) for _ in range(160)]
    wait_for_log(inline)
    assert not inline or "attack started" not in inline.process.log
    return sum(served), len(served)


@scenario(Kind.MISTAKEN, quick=True)
def health_checks(lab, protect):
    """60 health checks a second that end in a bare reset; newcomers must connect at once"""
    start_server(lab.server, cookies=True)
    inline = protect("[tcp]\nmax_half_open = 32")
    # The checker's kernel knows nothing of these SYNs, and so resets each SYN-ACK.
    send(lab.client, forging(strangers(1, 4), 60), rate=60)
    visits = visit(lab.client, strangers(20, 4), over=0.2)
    assert not inline or "defence on" not in inline.process.log
    return round(visits.at_once() * 20), 20


@scenario(Kind.MISTAKEN)
def early_repeats(lab, protect):
    """In a flood, clients that hear no challenge repeat every 0.2 s, and must connect within 1.3 s"""
    start_server(lab.server, cookies=True)
    inline = protect(RULES + "syn_challenge = 0")

    def connects(source):
        with lab.client.entered(), socket.socket() as sock:
            sock.settimeout(1.3)
            sock.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)
            sock.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR_QUEUE, TCP_SEND_QUEUE)
            sock.setsockopt(socket.IPPROTO_TCP, TCP_QUEUE_SEQ, 1000)
            sock.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 0)
            sock.bind((source, 2000))
            sock.setblocking(False)
            sock.connect_ex((SERVER, 80))
            for _ in range(6):
                time.sleep(0.2)
                with suppress(OSError):
                    return bool(sock.getpeername())
                send(lab.client, [tcp((source, 2000), (SERVER, 80), "S", 1000)])
        return False

    with Flood(lab.client, forged.segments(8000), rate=1000, seconds=20), ThreadPoolExecutor(20) as pool:
        wait_for_log(inline)
        return sum(pool.map(connects, strangers(20, 4))), 20


@scenario(Kind.REORDERED, quick=True)
def sshd_behind_the_proxy(lab, protect):
    """Under `syn_proxy`, sshd's greeting must come within 0.9 s"""
    start_sshd(lab.server)
    protect(f"[tcp]\nports = [{SSH_PORT}]\nsyn_proxy = 3")
    return sum(greeting_seconds(lab.client, address) < 0.9 for address in plan.SERVER * 4), 8


@scenario(Kind.REORDERED)
def fast_open(lab, protect):
    """Fast Open, with no attack; each answer must come within 0.2 s"""
    for host in (lab.client, lab.server):
        host.sysctl("net.ipv4.tcp_fastopen", 3)
    start_server(lab.server, listen="fastopen=16")
    protect(RULES)
    served = 0
    for _ in range(200):
        with lab.client.entered(), socket.socket() as sock:
            started = time.monotonic()
            sock.sendto(REQUEST, socket.MSG_FASTOPEN, (SERVER, 80))
            sock.settimeout(3)
            served += sock.recv(4096).endswith(b"hello\n") and time.monotonic() - started < 0.2
    return served, 200


@scenario(Kind.STATE_LOST)
def conntrack_flushed_in_a_flood(lab, protect):
    """Conntrack is flushed under SYN and ACK floods, as in a failover; open connections have 1 s"""
    start_server(lab.server, cookies=True, backlog=512)
    lab.gateway.iptables("-A FORWARD -m conntrack --ctstate INVALID -j DROP")
    inline = protect(RULES)
    with ExitStack() as stack, ThreadPoolExecutor(50) as pool:
        socks = [
            stack.enter_context(lab.client.connect(SERVER, 80, source=each)) for each in strangers(400, 4)
        ]
        stack.enter_context(Flood(lab.client, forged.segments(8000), rate=1000, seconds=20))
        stack.enter_context(Flood(lab.client, forged.segments(8000, flags="PA"), rate=2000, seconds=20))
        wait_for(
            lambda: not inline or "add" in lab.gateway.run("ipset save inline-strays4").stdout, "the attack"
        )
        lab.gateway.run("conntrack -F")
        return sum(pool.map(lambda sock: fetch(sock, 1), socks)), len(socks)


def strangers_past_a_slow_worker(lab, protect, flood):
    start_server(lab.server, cookies=True)
    inline = protect(RULES + 'ports = "all"', "--parser", "scapy")
    with Flood(lab.client, flood, rate=20_000, seconds=20):
        wait_for_log(inline)
        return counted(visit(lab.client, strangers(80, 4), over=4, patience=5), 5)


@scenario(Kind.OVERLOAD)
def overflow(lab, protect):
    """20,000 SYNs a second, with `--parser scapy`; newcomers have 5 s"""
    return strangers_past_a_slow_worker(lab, protect, forged.segments(160_000))


@scenario(Kind.OVERLOAD)
def overflow_that_repeats(lab, protect):
    """The same, with each SYN sent four times"""
    return strangers_past_a_slow_worker(lab, protect, repeated(forged.segments(55_000), 5000, 4))


@scenario(Kind.OVERLOAD)
def overflow_at_other_ports(lab, protect):
    """The same, at random ports of the host"""
    return strangers_past_a_slow_worker(lab, protect, list(flood_packets("syn-random-ports", 160_000)))
