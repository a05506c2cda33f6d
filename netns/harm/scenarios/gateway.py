"""What Inline does to the gateway itself: its kernel's tables, its own server, its links, its restarts."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from scapy.layers.inet import ICMP
from scapy.layers.inet6 import ICMPv6PacketTooBig

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood, Link, send
from inline.lab.stamp import udp
from netns import faults, forged
from netns.chains import answered, tracked
from netns.fragments import behind_nat, large_answers, unfinished
from netns.harm.scenario import Kind, scenario
from netns.lookups import look_up
from netns.servers import start_nsd
from netns.syn_flood import BACKLOG, start_server, strangers, syn_flood, visit
from tests.packets import ip

RULES = "[dns]\nresponses_per_second = 1000\n[tcp]\n[floods]\n"
BOTH = (4, 6)


def answers_in_both_families(lab, public=plan.SERVER):
    return sum(large_answers(lab, 20, version, public) for version in BOTH), 40


@scenario(Kind.KERNEL_TABLE, quick=True)
def unfinished_fragments(lab, protect):
    """3 kB answers after 6,000 fragments of each family that never complete, under report-only"""
    protect(RULES, "--report-only")
    send(lab.client, unfinished(12_000, versions=BOTH))
    return answers_in_both_families(lab)


@scenario(Kind.KERNEL_TABLE)
def unfinished_fragments_at_the_gateway(lab, protect):
    """The same, with the fragments sent to the gateway's own address"""
    protect(RULES, "--report-only")
    send(lab.client, unfinished(12_000, plan.GATEWAY_WAN, BOTH))
    return answers_in_both_families(lab)


@scenario(Kind.KERNEL_TABLE, rescues=True)
def unfinished_fragments_behind_nat(lab, protect):
    """The same behind DNAT and a stateful firewall, which need reassembly themselves, and enforcing"""
    public = behind_nat(lab, 53)
    protect(RULES)
    send(lab.client, unfinished(12_000, public, BOTH))
    return answers_in_both_families(lab, public)


@scenario(Kind.KERNEL_TABLE)
def strangers_fragments_beside_a_trickle(lab, protect):
    """Strangers' 3 kB datagrams behind DNAT, beside 50 fragments a second that never complete"""
    public = behind_nat(lab, 7000)
    protect(RULES)
    with Flood(lab.client, unfinished(500, public), rate=50, seconds=30):
        time.sleep(3)
        with lab.server.listen(plan.SERVER.v4, 7000, udp=True, timeout=0.5) as server:
            arrived = 0
            for source in strangers(40, 4):
                with (
                    lab.client.connect(public.v4, 7000, source=source, udp=True) as client,
                    suppress(OSError),
                ):
                    client.send(bytes(3000))
                    arrived += len(server.recv(4096)) == 3000
    return arrived, 40


@scenario(Kind.KERNEL_TABLE)
def conntrack_full_of_answered_flows(lab, protect):
    """270,000 forged UDP flows, each sent twice and answered, on a gateway with no firewall"""
    inline = protect("[tcp]")
    flows = [
        ((f"198.19.{n >> 8 & 255}.{n & 255}", 2000 + (n >> 16)), (plan.SERVER.v4, 7)) for n in range(270_000)
    ]
    requests, replies = ([udp(*ends[::step], b"x") for ends in flows] for step in (1, -1))
    with lab.server.listen(plan.SERVER.v4, 7, udp=True):
        send(lab.client, requests)
        send(lab.server, replies)
        time.sleep(2)  # after which another packet makes a flow assured
        send(lab.client, requests, rate=60_000)
    assert not inline or tracked(lab.gateway) > 50_000
    ends = (lab.client, lab.server, plan.SERVER.v4)
    served = sum(answered(*ends, source=source, port=7001, patience=0.3) for source in strangers(40, 4))
    if inline:  # only now, since real clients do not wait for the first eviction to end
        wait_for(lambda: inline.metric("inline_conntrack_evictions_total"), "an eviction")
    return served, 40


@scenario(Kind.OVERLOAD, quick=True)
def overload_with_the_server_on_the_gateway(lab, protect):
    """NSD on the gateway, with `--parser scapy`, under 6,000 queries a second"""
    start_nsd(lab.gateway)
    inline = protect("[dns]\nresponses_per_second = 100000", "--parser", "scapy")
    queries = forged.queries(1000, "www.example.test", server=plan.GATEWAY_LAN.v4)
    with Flood(lab.client, queries, rate=6000, seconds=60):
        if inline:
            wait_for(lambda: inline.metric("inline_unjudged_packets_total"), "packets to pass unjudged", 10)
        return look_up(
            lab.client, strangers(100, 4), "www.example.test", "A", plan.GATEWAY_LAN.v4, rate=100
        ), 100


def returning_clients_through(lab, protect, mishap):
    """Those that a server with no cookies answers within half a second, after a mishap in a SYN flood."""
    start_server(lab.server)
    inline, clients = protect(f"[tcp]\nmax_half_open = {BACKLOG // 2}"), strangers(40, 4)
    assert len(visit(lab.client, clients).served) == len(clients)
    with syn_flood(lab, 4, rate=2000):
        if inline:
            wait_for(lambda: "attack started" in inline.process.log, "the attack")
            mishap(inline)
        visits = visit(lab.client, clients, over=1, patience=1)
    return round(visits.within(0.5) * visits.tried), visits.tried


@scenario(Kind.STATE_LOST, rescues=True)
def tcp_worker_killed_in_a_flood(lab, protect):
    """Returning clients, as the TCP worker is killed in a SYN flood; no cookies"""

    def kill_worker(inline):
        faults.wait_for_spare(inline)
        os.kill(faults.worker_pids(inline)["tcp-0"], signal.SIGKILL)

    return returning_clients_through(lab, protect, kill_worker)


@scenario(Kind.STATE_LOST, rescues=True)
def restart_in_a_flood(lab, protect):
    """Returning clients, after `inline restart` in a SYN flood; no cookies"""
    return returning_clients_through(lab, protect, lambda inline: inline.cli("restart"))


@scenario(Kind.STATE_LOST, quick=True)
def dns_worker_killed_under_load(lab, protect):
    """200 lookups, in the middle of which the DNS worker is killed with some of them in its queue"""
    start_nsd(lab.server)
    inline = protect("[dns]\nresponses_per_second = 1000")
    if inline:
        worker = faults.worker_pids(inline)["dns-0"]
        os.kill(worker, signal.SIGSTOP)
        threading.Timer(0.2, os.kill, (worker, signal.SIGKILL)).start()
    return look_up(lab.client, strangers(200, 4), "www.example.test", "A", rate=200), 200


@scenario(Kind.CONTROL_TRAFFIC, quick=True)
def narrow_hop_under_a_block_of_everything(lab, protect):
    """An allowed client behind a 1,300-byte hop fetches 9,000 bytes, with every other address blocked"""
    clients = plan.Pair("198.18.4.4", "2001:db8:4::4")
    protect(f"[tcp]\n[decisions]\nblock = ['0.0.0.0/0', '::/0']\nallow = {list(clients)}")
    received = 0
    for version in BOTH:
        with lab.server.listen(plan.SERVER.of(version), 80) as listener:
            client = lab.client.connect(plan.SERVER.of(version), 80, source=clients.of(version), timeout=2)
            server = listener.accept()[0]
        with client, server, narrow_hop(lab, version), suppress(TimeoutError):
            server.sendall(bytes(9000))
            server.shutdown(socket.SHUT_WR)
            while block := client.recv(9000):
                received += len(block)
    return received, 2 * 9000


@contextmanager
def narrow_hop(lab, version):
    """Plays a router in front of the client: it drops what is too large, and says so from its own address."""
    tool, router = ("iptables", "203.0.113.1") if version == 4 else ("ip6tables", "2001:db8:7::1")
    lab.client.run(f"{tool} -w -t raw -A PREROUTING -m length --length 1301:65535 -j DROP")
    lab.server.run("ethtool -K eth0 tso off gso off")
    done = threading.Event()

    def complain(tap):
        for _ in range(500):
            for packet in (each for each in tap.take() if len(each) > 1300):
                error = (
                    ICMP(type=3, code=4, nexthopmtu=1300) if version == 4 else ICMPv6PacketTooBig(mtu=1300)
                )
                send(lab.client, [bytes(ip(router, plan.SERVER.of(version)) / error / packet[:500])])
            if done.wait(0.01):
                return

    with Link(lab.client) as tap, ThreadPoolExecutor(1) as thread:
        complaining = thread.submit(complain, tap)
        yield
        done.set()
        complaining.result()
