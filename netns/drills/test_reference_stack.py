"""`--parser scapy`, which is netfilterqueue's loop and Scapy, against the fast path, on the same packets."""

import shutil
import socket
from collections import Counter

import pytest

from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.link import Link, parts, send
from inline.lab.stamp import fragments, tcp, udp
from netns.faults import status, worker_pids
from tests.packets import reply

# Limited responses are debited too, so only the first of each passes, however slow the machine.
RULES = """
[dns]
responses_per_second = 1
slip = 2
offload = false
[tcp]
syn_challenge = "always"
"""
VICTIMS = ("198.19.0.9", "2001:db8:8000::9")
QUEUES = "/proc/net/netfilter/nfnetlink_queue"
COPIES = 21
FLAGS = 13  # the byte of TCP's header


def responses():
    """Small ones, and ones that are larger than all that the library reads at once."""
    large = reply("large.example.test", "TXT", answer=[f"@ TXT {number}{'x' * 240}" for number in range(20)])
    large_wire = large.to_wire(max_size=65535)[2:]
    for server, victim in zip(plan.SERVER, VICTIMS, strict=True):
        for number in range(COPIES):
            yield udp((server, 53), (victim, 40000), b"\0\0" + reply().to_wire()[2:])
            yield from fragments(udp((server, 53), (victim, 40001), b"\0\0" + large_wire), number)


def arrivals(tap):
    """A challenge's sequence number is a secret, so of TCP only the ends and the flags count."""
    for protocol, ends, segment in map(parts, tap.take()):
        if protocol == socket.IPPROTO_TCP:
            yield ends, segment[FLAGS]
        elif protocol == socket.IPPROTO_UDP and len(segment) < 512:  # and so no fragment
            yield ends, segment


def play(lab, parser):
    inline = Inline(lab.gateway, RULES).start("--parser", parser)
    syns = [
        tcp((victim, 50000 + number), (address, 80), "S", number)
        for address, victim in zip(plan.SERVER, VICTIMS, strict=True)
        for number in range(COPIES)
    ]
    with Link(lab.client) as tap:
        send(lab.server, responses(), rate=1000)
        send(lab.client, syns, rate=1000)
        wait_for(lambda: sum(status(inline)["verdicts"].values()) >= 6 * COPIES, "every verdict")
        verdicts = {
            (each.labels["verdict"], each.labels["reason"]): each.value
            for each in inline.samples()
            if each.name == "inline_verdicts_total" and each.value
        }
        sockets = {line.split()[1] for line in lab.gateway.read(QUEUES).splitlines()}
        assert inline.stop() == 0
        shutil.rmtree(inline.state_dir)
        return verdicts, Counter(arrivals(tap)), len(sockets)


def test_the_callback_loop_with_scapy_gives_the_fast_paths_verdicts_and_packets(lab):
    lab.client.iptables("-A INPUT -p tcp -j DROP")
    lab.client.iptables("-A INPUT -p udp -j DROP")
    *fast, fast_sockets = play(lab, "fast")
    *reference, reference_sockets = play(lab, "scapy")
    assert reference == fast
    verdicts, arrived = fast
    assert verdicts == {
        ("accept", ""): 4,
        ("slip", "dns_response_rate"): 40,
        ("drop", "dns_response_rate"): 40,
        ("drop", "tcp_syn_challenge"): 2 * COPIES,
    }
    assert arrived.total() == 2 + 40 + 2 * COPIES  # small answers, slips and challenges
    assert (fast_sockets, reference_sockets) == (2, 3)  # the library needs a socket for each queue


@pytest.mark.long
def test_the_callback_loop_gives_up_its_queues_in_a_restart_and_takes_them_back(lab, run_inline):
    inline = run_inline(RULES, "--parser", "scapy")
    workers = worker_pids(inline)
    with lab.gateway.listen("127.0.0.1", 8081):  # which the new daemon finds only once it has the queues
        inline.write_rules(RULES + "[http]")
        assert "already in use" in inline.cli("restart", check=False).stderr
    assert worker_pids(inline) == workers
    for _ in ("the old workers", "the new ones"):
        send(lab.server, responses(), rate=1000)
        wait_for(lambda: sum(status(inline)["verdicts"].values()) == 4 * COPIES, "every verdict")
        inline.cli("restart")
