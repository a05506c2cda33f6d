"""The XDP program, with real packets."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address, ip_network
from random import Random

import pytest

from inline.kernel.xdp import loader
from inline.kernel.xdp.libbpf import BPF_XDP, GENERIC_MODE
from inline.kernel.xdp.links import find_interface
from inline.lab import plan
from inline.lab.gateway import INLINE, Inline
from inline.lab.host import wait_for
from inline.lab.link import Flood, Link, addresses, parts, send
from inline.lab.network import Lab
from inline.lab.stamp import address_in, echo_request, fragments, port_unreachable, tcp, udp
from inline.rules import Rules
from netns import forged
from netns.probes import running
from netns.syn_flood import Arrivals, behind_a_firewall, start_server, strangers, visit
from netns.victim import NTP_SERVER, Echoes
from netns.xdp import (
    ONE_TAG,
    TWO_TAGS,
    XDP,
    InlineWithoutBpf,
    InlineWithXdp,
    dropped,
    expect_challenges,
    passes,
    program_on,
    tap,
)

TCP = "[tcp]\nmax_half_open = 128\n"
BLOCKED = "203.0.113.99"


def xdp_findings(inline):
    checks = inline.cli("doctor", "--json", check=False).stdout
    return [
        (each["status"], each["detail"]) for each in json.loads(checks)["checks"] if each["check"] == "xdp"
    ]


def test_it_comes_and_goes_with_the_rules_stays_through_a_restart_and_goes_in_a_crash(lab, run_inline):
    inline = run_inline(TCP)
    inline.cli("decisions", "add", BLOCKED, "--duration", "1h")
    inline.write_rules(TCP + XDP)
    inline.cli("reload")
    first = program_on(lab.gateway)
    assert first and not passes(lab, BLOCKED)
    assert (dropped(inline, "blocked"), inline.metric("inline_blocked_packets_total")) == (1, 1)
    assert "on wan, in generic mode: it is a veth" in inline.cli("status").stdout

    restart, seen = lab.gateway.start(*INLINE, "restart", "--rules", inline.rules_path), set()
    wait_for(lambda: seen.add(program_on(lab.gateway)) or restart.poll() is not None, "the restart", 90)
    assert restart.returncode == 0 and None not in seen and program_on(lab.gateway) != first
    inline.cli("decisions", "delete", BLOCKED)
    assert passes(lab, BLOCKED)

    inline.write_rules(TCP)
    inline.cli("reload")
    assert not program_on(lab.gateway)
    inline.write_rules(TCP + XDP)
    inline.cli("reload")
    assert program_on(lab.gateway)
    inline.process.kill()
    wait_for(lambda: not program_on(lab.gateway), "the program to go")


def test_it_displaces_no_other_program_and_the_doctor_says_why_it_is_not_on(lab, run_inline):
    theirs = loader.load(Rules()).file
    with lab.gateway.entered():
        link = theirs.program("inline_xdp").attach(find_interface("wan").number, BPF_XDP, GENERIC_MODE)
    before = program_on(lab.gateway)
    inline = run_inline(f'decisions.block = ["{BLOCKED}"]\nxdp.interfaces = ["wan", "lo", "late"]')
    assert program_on(lab.gateway) == before and not passes(lab, BLOCKED)
    (_, wan), (_, lo), (status, late) = xdp_findings(inline)
    assert "another XDP program" in wan and "not an Ethernet" in lo and "no such interface" in late
    assert status == "warning"
    os.close(link)
    theirs.close()

    with tap(lab.gateway, "late"):
        wait_for(lambda: "XDP is on late, in driver mode" in inline.process.log, "the new interface")
    wait_for(lambda: inline.metric("inline_xdp_attached", interface="late") == 0, "the interface to go")


def test_behind_dnat_and_a_firewall_it_challenges_a_syn_flood_and_lets_clients_in(lab):
    start_server(lab.server)
    public, arrivals = behind_a_firewall(lab), Arrivals(lab.server)
    with tap(lab.gateway, "trunk") as trunk:
        inline = Inline(lab.gateway, f'gateway.workers = 2\nxdp.interfaces = ["wan", "trunk"]\n{TCP}').start()
        for version, tags in ((4, ONE_TAG), (6, TWO_TAGS)):
            server, regulars = public.of(version), strangers(20, version)
            assert visit(lab.client, regulars, server=server).at_once() == 1
            before = dropped(inline)
            with Flood(lab.client, forged.segments(24_000, server), rate=3000, seconds=60):
                wait_for(lambda: dropped(inline) > before + 1000, "XDP to take the flood")  # noqa: B023
                assert visit(lab.client, regulars, server=server).at_once() == 1
                first_time = visit(lab.client, strangers(40, version), over=0.2, server=server)
                expect_challenges(trunk, forged.segments(100, server, seed=1), tags)
            # A plain repeat would take a second.
            assert first_time.within(0.9) >= 0.9 and first_time.within(3) == 1
    assert arrivals.count() < 2 * (128 + 32)
    assert sum(each["dropped"] for each in inline.json("attacks")) > 2000


def test_behind_dnat_it_drops_a_reflection_but_not_the_answers_to_the_hosts_own_lookups(lab):
    public = lab.dnat(9000).v4
    lab.gateway.run("iptables -t nat -A POSTROUTING -o wan -j MASQUERADE")
    inline = InlineWithXdp(lab.gateway, "floods.packets_per_second = 500").start()
    random, to = Random(1), (public, 9000)
    flood = [udp((address_in(plan.SILENT.v4, random), 123), to, bytes(440)) for _ in range(20_000)]
    with Flood(lab.client, flood, rate=2000, seconds=60):
        wait_for(lambda: dropped(inline, "flood_filter") > 500, "XDP to take the flood")
        with Echoes(lab.server, lab.client, NTP_SERVER.v4, 123, every=4) as lookups:
            with running(lookups):
                before = dropped(inline)
                wait_for(lambda: dropped(inline) > before + 3000, "more of it")
            assert lookups.served() == lookups.tried > 0
        counted = dropped(inline, "flood_filter")
        # The record and the filter's count are each a reading behind the program's own.
        wait_for(
            lambda: inline.json("status")["attacks"][0]["dropped"] >= counted, "the record to catch up", 5
        )
        [attack], [only] = (inline.json("status")[each] for each in ("attacks", "filters"))
    assert (attack["target"], attack["vector"]) == (plan.SERVER.v4, "NTP reflection")
    assert attack["dropped"] > 2000 and "NOT STOPPED" not in attack["detail"]
    assert only["packets"] > 3500


def test_it_drops_forged_icmp_errors_but_not_one_about_the_hosts_own_packet(lab, version):
    inline, random = Inline(lab.gateway, "floods.packets_per_second = 500").start(), Random(1)
    never_sent = (
        udp((plan.SERVER.of(version), 4000), (address_in(plan.SILENT.of(version), random), 161), b"")
        for _ in range(10_000)
    )
    with Flood(lab.client, list(map(port_unreachable, never_sent)), rate=2000, seconds=60):
        wait_for(lambda: dropped(inline, "flood_filter") > 100, "XDP to take the flood")
        with lab.server.connect(plan.CLIENT.of(version), 161, udp=True) as asking:
            asking.send(b"is anybody there?")
            with pytest.raises(ConnectionRefusedError):
                asking.recv(9)


CALLERS = plan.Pair("198.19.255.0/24", "2001:db8:ffff::/48")
FLOODERS = plan.Pair("240.0.0.0/8", "2001:db8:7000::/36")
MIXED = f"""
filter = [
    {{ to = "{plan.SERVER.v4}", protocol = "udp", source_ports = [123], ports = [5000], limit = 100000 }},
    {{ protocol = "udp", source_ports = [123, "1900-1910"], length = ["100-200", "300-400"] }},
    {{ from = "2001:db8:9000::/36", ports = ["5001-5002"] }},
    {{ from = "198.19.64.0/19", limit = 100000 }},
    {{ protocol = "icmp", icmp_types = [8] }},
    {{ to = "{plan.SERVERS.v4}", tcp_flags = ["fin", "!ack"] }},
]
[decisions]
block = ["198.19.0.0/18", "2001:db8:8000::/36", "{plan.SERVERS.v4}"]
allow = ["198.19.16.0/20", "2001:db8:8800::/37"]
[tcp]
ports = [80]
syn_challenge = "always"
max_half_open = 512
challenges_per_second = 100000
"""


def mixed_packets(random):
    """Each has an address and a port of its own, by which its fate is known."""
    for version in (4, 6) * 400:
        source = address_in(plan.SILENT.of(version), random), random.choice([67, 123, 546, 1905, 1911, 4000])
        to = plan.SERVER.of(version), random.choice([68, 547, 5000, 5001, 5003])
        payload = bytes(random.choice([0, 51, 52, 71, 72, 172, 173, 300, 2000]))
        packets = (udp(source, to, payload), tcp(source, to, random.choice(["F", "FA", "S"])))
        packet = random.choice([*2 * packets, echo_request(source[0], to[0], random.randbytes(8))])
        yield from fragments(packet, random.getrandbits(16)) if len(packet) > 1500 else [packet]


def challenges_at(link):
    """Each one's number, by the address and the port that it went to."""
    return {addresses(each)[1] + parts(each)[2][2:4]: parts(each)[2][8:12] for each in link.take()}


def play_syns(lab, version, random):
    """Strangers who call once, repeat too soon, repeat in time, answer the challenge, and guess at it."""
    to, network = (plan.SERVER.of(version), 80), CALLERS.of(version)
    sources = [(address_in(network, random), 2000 + number) for number in range(50)]
    syns = [tcp(source, to, "S", random.getrandbits(32)) for source in sources]
    ends, numbers = {address + port.to_bytes(2) for address, port in sources}, {}
    with Link(lab.client) as link:
        send(lab.client, syns + syns[10:20])
        wait_for(lambda: numbers.update(challenges_at(link)) or ends <= numbers.keys(), "the challenges")
    time.sleep(1)
    send(lab.client, syns[20:30])
    for index in range(30, 50):
        address, port = sources[index]
        number = int.from_bytes(numbers[address + port.to_bytes(2)]) + (index >= 40)
        # Some firewalls give each SYN a sequence number of its own.
        again = syns[index] if index < 35 else tcp(sources[index], to, "S", random.getrandbits(32))
        send(lab.client, [tcp(sources[index], to, "R", number), again])


def arrivals_of_a_seeded_script(kind):
    with Lab() as lab, Link(lab.server) as link:
        start_server(lab.server, cookies=True)
        for tool, network in zip(("iptables", "ip6tables"), FLOODERS, strict=True):
            lab.client.run(f"{tool} -w -t raw -A PREROUTING -d {network} -j DROP")
        inline, random = kind(lab.gateway, MIXED).start(), Random(1)
        for version in (4, 6):
            flood = forged.segments(30_000, plan.SERVER.of(version), sources=FLOODERS.of(version))
            before = dropped(inline)
            with Flood(lab.client, flood, rate=2000, seconds=60):
                wait_for(lambda: inline.metric("inline_attacks") == (version == 6) + 1, "the attack")  # noqa: B023
                wait_for(lambda: kind is InlineWithoutBpf or dropped(inline) > before, "XDP to take it")  # noqa: B023
                play_syns(lab, version, random)
        send(lab.client, mixed_packets(random))
        visit(lab.client, [plan.CLIENT.v4])
        by_reason = inline.json("status")["fast_path"]
        arrived = [(addresses(each)[0], parts(each)[2][:4]) for each in link.take()]
    scripted = (each for each in arrived if any(ip_address(each[0]) in ip_network(n) for n in plan.SILENT))
    return sorted(scripted), by_reason


@pytest.mark.parametrize("kind", [Inline, pytest.param(InlineWithXdp, marks=pytest.mark.long)])
def test_the_same_packets_get_the_same_verdicts_with_and_without_it(kind):
    with ThreadPoolExecutor() as threads:
        kinds = (InlineWithoutBpf, kind)
        (without, _), (with_it, status) = threads.map(arrivals_of_a_seeded_script, kinds)
    assert with_it == without
    to_port_80 = [int.from_bytes(ports[:2]) for _, ports in without if ports[2:] == b"\0P"]
    assert sorted(to_port_80) == sorted(2 * [*range(2020, 2040)])
    assert all(status["dropped"][each] > 20 for each in ("blocked", "filter", "tcp_syn_challenge"))
