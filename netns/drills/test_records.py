"""An attack's record beside what the lab's sender sent, and what its server or victim received."""

import math
import re
import time
from itertools import pairwise
from typing import NamedTuple

import pytest

from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.stamp import udp
from inline.lab.traffic.generate import flood_packets
from inline.lab.traffic.kinds import FLOOD_KINDS
from netns import answering, forged
from netns.faults import status
from netns.probes import running
from netns.servers import start_bind
from netns.syn_flood import start_server
from netns.victim import Echoes, flooding
from netns.xdp import InlineWithoutBpf, InlineWithXdp

RATE, SECONDS = 3000, 6
TOLERANCE = 0.1
RULES = """
[floods]
packets_per_second = 800
network_packets_per_second = 1600
[tcp]
ports = "all"
max_half_open = 64
strays_per_second = 200
[dns]
responses_per_second = 20
"""
ACME = f'[[host]]\nname = "acme"\naddresses = ["{plan.SERVER.v4}"]\n'
VICTIM = "198.19.5.0/24"
FORGED = f"-s {plan.SILENT.v4}"


class Case(NamedTuple):
    name: str  # with each `?` a random letter
    kind: str = "A"
    keys: str = ""
    is_reflection: bool = False  # then the victim is spared, and not the server


DNS_CASES = {
    "reflection": Case("large.example.test", "TXT", is_reflection=True),
    "wildcard": Case("??????.wild.example.test", "TXT", is_reflection=True),
    "error": Case("??????.elsewhere.test", is_reflection=True),
    "request": Case("www.example.test", keys="requests_per_second = 15"),
    "missing-names": Case("????????.example.test"),
    "random-subdomain": Case("????????.example.test", keys="nxdomain_surge_per_second = 500"),
}


def counting(host, match):
    """Counts the packets that come to the host and fit. It is read with a call."""
    host.run(f"iptables -t raw -I PREROUTING {match}")
    return lambda: int(re.search(r"\[(\d+):\d+\] -A", host.run("iptables-save -c -t raw").stdout)[1])


def busiest_second(readings):
    """By the clock's seconds, as the record counts them. A sender that is held up sends in bursts."""
    by_second = {math.floor(each.at): each.offered for each in readings}
    totals = [readings[0].offered, *by_second.values()]
    return max(later - earlier for earlier, later in pairwise(totals))


def compare(lab, inline, packets, arrived, seconds=SECONDS, **direction):
    with flooding(lab, packets, RATE, seconds, **direction) as course:
        pass
    sent = course.readings[-1].offered - course.readings[0].offered
    ended = time.time()

    def settled():
        """The last count of the kernel's comes late, and what no count speaks for comes later still."""
        attacks = status(inline)["attacks"]
        is_whole = attacks and max(each["packets"] for each in attacks) > 0.99 * sent
        return attacks if time.time() > ended + (1.5 if is_whole else 5) else None

    attack = max(wait_for(settled, "the record"), key=lambda each: each["packets"])
    found = {
        "packets": attack["packets"] / sent,
        "peak": attack["peak_packets_per_second"] / busiest_second(course.readings),
        "stopped": attack["dropped"] / attack["packets"],
    }
    true = {"packets": 1, "peak": 1, "stopped": 1 - arrived() / sent}
    figures = ", ".join(f"{name} {value:.3f}" for name, value in found.items())
    print(f"\nFIGURES {attack['vector']}: {figures}; truly stopped {true['stopped']:.3f}")
    return attack, found, true, sent


@pytest.fixture(params=[InlineWithoutBpf, Inline, InlineWithXdp], ids=["chains", "tc", "xdp"])
def start(request, lab):
    return lambda rules: request.param(lab.gateway, rules).start()


@pytest.mark.long
@pytest.mark.parametrize("kind", FLOOD_KINDS)
def test_record_of_a_flood_is_true(lab, start, kind):
    start_server(lab.server, cookies=True)
    packets, arrived = list(flood_packets(kind, RATE * SECONDS)), counting(lab.server, FORGED)
    _, found, true, _ = compare(lab, start(RULES), packets, arrived)
    assert found == pytest.approx(true, abs=TOLERANCE)


@pytest.mark.long
@pytest.mark.parametrize("name", DNS_CASES)
def test_record_of_an_attack_through_dns_is_true(lab, start, name):
    start_bind(lab.server)
    case = DNS_CASES[name]
    # A slip is a response with its TC bit set, and what goes on to the server beside one has no question.
    whole_answers = f"-d {VICTIM} -p udp -m u32 --u32 28&0x200=0"
    questions = f"{FORGED} -p udp -m length --length 41:"
    arrived = counting(lab.client, whole_answers) if case.is_reflection else counting(lab.server, questions)
    packets = forged.queries(RATE * SECONDS, case.name, case.kind, sources=VICTIM)
    _, found, true, _ = compare(lab, start(RULES + case.keys), packets, arrived)
    assert found == pytest.approx(true, abs=TOLERANCE)


@pytest.mark.long
@pytest.mark.parametrize("senders", [{}, {"hosts": 10}], ids=["forged", "10 hosts"])
def test_record_of_a_rationed_service_is_true(lab, start, senders):
    answering.start_service(lab.server, capacity=600)
    packets = answering.requests(RATE * SECONDS, plan.SERVER.v4, **senders)
    arrived, inline = counting(lab.server, f"-s {plan.SPARE_CLIENTS}"), start(RULES + ACME)
    known = Echoes(
        lab.client, None, plan.SERVER.v4, answering.GAME, flows=20, every=2, sources=answering.clients(4)
    )
    with known, running(known):
        time.sleep(2)
        attack, found, true, _ = compare(lab, inline, packets, arrived, 2 * SECONDS)
    assert found == pytest.approx(true, abs=TOLERANCE)
    assert (attack["kind"], len(attack["senders"])) == ("udp_request_flood", senders.get("hosts", 0))
    assert_is_acmes(inline, attack)


@pytest.mark.long
def test_record_of_a_reflection_off_a_service_is_true(lab, start):
    answering.start_service(lab.server, gain=30)
    packets = answering.requests(RATE * SECONDS, plan.SERVER.v4, sources=VICTIM)
    arrived, inline = counting(lab.client, f"-d {VICTIM} -p udp"), start(RULES + ACME)
    attack, found, true, _ = compare(lab, inline, packets, arrived)
    assert found == pytest.approx(true, abs=TOLERANCE)
    assert (attack["kind"], attack["senders"]) == ("udp_amplification", [])
    assert_is_acmes(inline, attack)


@pytest.mark.long
def test_record_of_an_outgoing_flood_is_true(lab, start):
    packets = [udp((plan.SERVER.v4, 1024 + n), ("198.19.5.1", 80), bytes(100)) for n in range(RATE * SECONDS)]
    arrived, inline = counting(lab.client, f"-d {VICTIM} -p udp"), start(RULES + ACME)
    attack, found, true, _ = compare(lab, inline, packets, arrived, is_outgoing=True)
    assert found == pytest.approx(true, abs=TOLERANCE)
    assert_is_acmes(inline, attack)


def assert_is_acmes(inline, attack):
    assert attack["host"] == "acme"
    for listed in (inline.json("attacks", "--target", "ACME"), inline.json("why", "acme")["attacks"]):
        assert [each["id"] for each in listed] == [attack["id"]]


def test_record_and_why_agree_with_the_server_and_outlive_the_daemon(lab, run_inline):
    inline = run_inline("floods.packets_per_second = 800\n" + ACME)
    packets, arrived = list(flood_packets("ntp-reflection", 2000)), counting(lab.server, FORGED)
    attack, found, true, sent = compare(lab, inline, packets, arrived, seconds=3)
    # A busy machine moves packets from one second to the next, so the peak is left to the long drills.
    assert found | {"peak": 1} == pytest.approx(true, abs=TOLERANCE)
    assert_is_acmes(inline, attack)

    def kept(subject):
        return sum(each["packets"] for each in inline.json("why", subject, "--since", "12h")["drops"])

    dropped = kept("acme")
    assert dropped == inline.metric("inline_host_limited_packets_total", host="acme", reason="flood_filter")
    assert dropped == pytest.approx(sent - arrived(), abs=20)
    assert inline.stop() == 0
    assert kept(plan.SERVER.v4) == dropped
    neighbour = inline.cli("why", "198.51.100.54").stdout
    assert "dropped nothing" in neighbour and "NTP" not in neighbour
