"""Floods that are shaped to get past Inline, behind DNAT and a firewall that drops by default."""

import socket
import time
from random import Random

import pytest

from inline.engine.floods.filters import LEASE_SECONDS
from inline.engine.floods.vectors import REFLECTORS
from inline.lab import plan, stamp
from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.link import Flood, Link, addresses, send
from inline.lab.traffic.messages import WWW, Question
from netns import forged
from netns.receiver import Receiver
from netns.servers import start_bind
from netns.streams import Sink
from netns.victim import SHIPPED, flooding, transfer
from netns.xdp import InlineWithXdp, dropped

RATE, SECONDS = 30_000, 3
LOW = "floods = { packets_per_second = 500, network_packets_per_second = 1000 }"
PUBLIC = plan.GATEWAY_WAN
THIRD_PARTY = plan.Pair("203.0.113.9", "2001:db8:9::9")
QUESTION = Question(7, "www.example.test")


@pytest.fixture(autouse=True)
def firewall(lab):
    """All that is sent to the public address is forwarded and let in, so only Inline can stop it."""
    for tool, public, server in zip(("iptables", "ip6tables"), PUBLIC, plan.SERVER, strict=True):
        lab.gateway.run(
            f"{tool} -w -t nat -A PREROUTING -i wan -d {public} -j DNAT --to-destination {server}"
        )
    lab.gateway.iptables("-A INPUT -i lo -j ACCEPT")
    for match in ("-m conntrack --ctstate ESTABLISHED,RELATED,DNAT", "-i lan", "-p 58"):
        lab.gateway.iptables(f"-A FORWARD {match} -j ACCEPT")
    for hook in ("INPUT", "FORWARD"):
        lab.gateway.iptables(f"-P {hook} DROP")


class Forger:
    def __init__(self, version):
        self.random = Random(version)
        self.version = version
        self.public = stamp.packed(PUBLIC.of(version))

    def source(self):
        return stamp.address_in(plan.SPARE_CLIENTS if self.version == 4 else plan.SILENT.v6, self.random)

    def port(self):
        return self.random.randint(1024, 65535)

    def udp(self, payload, source_port=None, port=None, to=None):
        ends = (self.source(), source_port or self.port()), (to or self.public, port or self.port())
        return stamp.udp(*ends, payload)

    def datagram(self, protocol, body, to=None):
        return stamp.datagram(self.source(), stamp.packed(to or self.public), protocol, bytearray(body))

    def reflection(self, port=123, to=None):
        return self.udp(bytes(200 + port % 900), port, to=to)


def atomic(packet):
    return stamp.fragment(*addresses(packet), packet[6], packet[40:], int.from_bytes(packet[20:24]), 0, False)


def after_options(packet):
    """With IPv4's options, or IPv6's destination options, before its UDP header."""
    if packet[0] >> 4 == 6:
        options = bytes([packet[6], 0, 1, 4, 0, 0, 0, 0])
        return stamp.datagram(*addresses(packet), socket.IPPROTO_DSTOPTS, bytearray(options + packet[40:]))
    header = bytearray(b"\x46\0" + (len(packet) + 4).to_bytes(2) + packet[4:10] + bytes(2) + packet[12:20])
    header += b"\1\1\1\0"
    header[10:12] = stamp.checksum(header).to_bytes(2)
    return bytes(header) + packet[20:]


def neighbours(kind):
    """Conntrack leaves these alone, so they are not translated, and are sent to the inner address."""
    return lambda forger: forger.datagram(58, bytes([kind]) + bytes(23), plan.SERVER.v6)


def dhcp(forger):
    return forger.udp(bytes(300), *((67, 68) if forger.version == 4 else (547, 546)))


def any_protocol(forger):
    return forger.datagram(forger.random.randint(2, 255), forger.random.randbytes(40))


BOTH = (4, 6)
# Each has its packets, a word of its vector, and its families.
SHAPES = {
    "noise at port 53": (lambda f: f.udp(f.random.randbytes(f.port() % 600), port=53), "UDP flood", BOTH),
    "reflection at port 53": (lambda f: f.udp(bytes(440), 123, 53), "NTP reflection", BOTH),
    "answers at port 53": (lambda f: f.udp(QUESTION.response(WWW), 53, 53), "DNS reflection", BOTH),
    "queries and no name server": (lambda f: f.udp(QUESTION.query(), port=53), "DNS query flood", BOTH),
    "dhcp": (dhcp, "UDP flood", BOTH),
    "solicitations": (neighbours(135), "ICMP flood", (6,)),
    "listener reports": (neighbours(143), "ICMP flood", (6,)),
    "atomic fragments": (lambda f: atomic(f.reflection()), "NTP reflection", (6,)),
    "options": (lambda f: after_options(f.reflection()), "NTP reflection", BOTH),
    "random protocols": (any_protocol, "IP protocol flood", BOTH),
    "every reflector": (lambda f: f.reflection(f.random.choice(list(REFLECTORS))), "multi-vector", BOTH),
}


def assert_stopped(lab, inline, packets, vector, target):
    """The host is silent, which leaves Inline the least to go by."""
    lab.server.iptables("-t raw -A PREROUTING -j DROP")
    with flooding(lab, packets, RATE, SECONDS) as course:
        pass
    print(f"{(course.readings[-1].offered - course.readings[0].offered) // SECONDS:,} a second", end=", ")
    attacks = inline.process.wait_until(lambda: inline.json("attacks"), "an attack", 5)
    [attack] = (each for each in attacks if each["target"] == target)
    named_after = attack["detected"] - course.began()
    print(f"{attack['vector']}: named after {named_after:.2f} s, then {course.stopped(1):.1%} stopped")
    assert vector in attack["vector"]
    assert course.readings[-1].passed - course.readings[0].passed > RATE / 100, "the firewall stopped it"
    assert course.stopped(1) >= 0.95


def shaped(make, version):
    forger = Forger(version)
    return [make(forger) for _ in range(RATE * SECONDS)]


@pytest.mark.long
@pytest.mark.parametrize(("shape", "version"), [(name, each) for name in SHAPES for each in SHAPES[name][2]])
def test_each_shape_is_named_and_stopped(lab, run_inline, shape, version):
    make, vector, _ = SHAPES[shape]
    assert_stopped(lab, run_inline(SHIPPED), shaped(make, version), vector, plan.SERVER.of(version))


def test_three_of_them_at_once_are_stopped_whole(lab, run_inline):
    def arrivals():
        tap.take()
        time.sleep(0.3)
        return len(tap.take())

    forger, shapes = Forger(6), ("reflection at port 53", "solicitations", "atomic fragments")
    packets = [SHAPES[each][0](forger) for _ in range(3000) for each in shapes]
    with Link(lab.server) as tap, Flood(lab.client, packets, rate=2400, seconds=120):
        wait_for(arrivals, "the flood to pass the firewall")
        inline = run_inline(LOW)
        inline.process.wait_until(lambda: arrivals() == 0, "the filters")
    assert [each["target"] for each in inline.json("attacks")] == [plan.SERVER.v6]


@pytest.mark.long
def test_errors_that_quote_one_packet_are_stopped(lab, run_inline, version):
    ends = (THIRD_PARTY.of(version), 4000), (PUBLIC.of(version), 9000)
    lab.server.iptables("-t raw -A PREROUTING -j DROP")
    inline = run_inline(SHIPPED)
    send(lab.client, [stamp.udp(*ends, b"bait")])
    error = stamp.port_unreachable(stamp.udp(*ends[::-1], b"never sent"))
    assert_stopped(lab, inline, [error], "ICMP flood", plan.SERVER.of(version))


@pytest.mark.long
@pytest.mark.parametrize("source_port", [123, None], ids=["reflection", "forged"])
def test_forged_handshakes_switch_nothing_off(lab, run_inline, version, source_port):
    forger, packets = Forger(version), shaped(lambda f: f.udp(bytes(440), source_port, 9000), version)
    lab.server.iptables("-t raw -A PREROUTING -j DROP")
    inline = run_inline(SHIPPED)
    ends = [((forger.source(), 4000), (forger.public, 80)) for _ in range(20)]
    send(lab.client, [stamp.tcp(*each, flags, 1 + at, at) for each in ends for at, flags in enumerate("SA")])
    vector = "NTP reflection" if source_port else "UDP flood"
    assert_stopped(lab, inline, packets, vector, plan.SERVER.of(version))


@pytest.mark.long
def test_a_burst_at_each_of_76_hosts_leaves_room_for_a_flood(lab, run_inline):
    forger, hosts = Forger(4), [f"254.0.{number}.1" for number in range(76)]
    servers = f"servers = {[plan.SERVER.v4, *hosts]}"
    packets = shaped(Forger.reflection, 4)
    bursts = [each for host in hosts for each in [forger.udp(bytes(1400), 123, to=host)] * 1500]
    inline = run_inline(f"gateway.{servers}\nfloods = {{ megabits_per_second = 5, hold = 60 }}")
    send(lab.client, bursts, rate=RATE)
    inline.process.wait_until(lambda: inline.metric("inline_flooded_targets") == 64, "all places to be taken")
    assert_stopped(lab, inline, packets, "NTP reflection", plan.SERVER.v4)


def test_an_outgoing_flood_is_notified_and_passes_until_its_filter_is_added(lab, run_inline):
    receiver, forger, victim = Receiver(lab), Forger(4), THIRD_PARTY.v4
    lab.gateway.run("iptables -w -t nat -A POSTROUTING -o wan -j MASQUERADE")
    inline, sink = (
        run_inline(f"floods.packets_per_second = 500\n{receiver.rules}"),
        Sink(lab.client, "-p udp"),
    )
    assert transfer(lab.server, lab.client, plan.CLIENT.v4, 0.6) > 0
    packets = [stamp.udp((plan.SERVER.v4, 4000), (victim, forger.port()), bytes(100)) for _ in range(2000)]
    with Flood(lab.server, packets, rate=2000, seconds=60):
        attack = receiver.wait_for("attack_started")["attack"]
        assert (attack["kind"], attack["address"], attack["dropped"]) == ("outgoing_flood", None, 0)
        assert attack["target"] == f"{victim} from {plan.SERVER.v4}"
        arrived = sink.count()
        inline.process.wait_until(lambda: sink.count() > arrived + 500, "the flood to go on")
        inline.cli(*attack["detail"].partition("To stop it: inline ")[2].split())
        inline.process.wait_until(lambda: inline.json("filters", "list")[0]["packets"], "the filter")
        with Link(lab.client) as tap:
            time.sleep(0.1)
            assert tap.take() == []
    assert len(inline.json("attacks")) == 1


@pytest.mark.long
def test_what_is_not_dropped_unasked_is_named_at_full_size(lab, run_inline):
    start_bind(lab.server)
    inline = run_inline(SHIPPED.replace("exempt = []", f"exempt = ['{plan.SILENT.v4}']"))
    outgoing = [stamp.udp((plan.SERVER.v4, 4000), (THIRD_PARTY.v4, 9), bytes(1400))]
    queries = forged.queries(1000, "large.example.test", "TXT", sources="198.19.0.0/24")
    lab.gateway.iptables("-A FORWARD -p udp --dport 53 -j ACCEPT")
    time.sleep(1)  # or they would have been there first
    for host, packets, rate in ((lab.server, outgoing, 14_400), (lab.client, queries, 1000)):
        flood, began = Flood(host, packets, rate=rate, seconds=SECONDS), time.time()
        flood.wait()
        [attack] = (each for each in inline.json("attacks") if each["detected"] > began)
        print(f"{attack['vector']}: named after {attack['detected'] - began:.2f} s")
        assert "NOT STOPPED" in attack["detail"] and attack["dropped"] == 0


def several_vectors(forger):
    to = f"198.51.100.{forger.random.randint(2, 254)}"
    return forger.random.choice(
        [
            forger.reflection(123, to),
            forger.reflection(1900, to),
            stamp.tcp((forger.source(), 443), (to, forger.port()), "SA", 1, 1),
            stamp.port_unreachable(stamp.udp((to, forger.port()), (forger.source(), 53), b"never sent")),
        ]
    )


@pytest.mark.long
@pytest.mark.parametrize("kind", [Inline, InlineWithXdp])
@pytest.mark.parametrize("make", [Forger.reflection, several_vectors])
def test_what_the_fast_path_drops_stays_stopped_when_its_worker_is_killed_and_in_a_restart(lab, kind, make):
    def kill_worker():
        [worker] = (each for each in inline.json("status")["workers"] if each["name"] == "floods-0")
        lab.gateway.run("kill", "-KILL", worker["pid"])

    forger, leaked = Forger(4), []
    if make is several_vectors:  # of which the fast path takes more where there is no NAT
        lab.gateway.iptables("-t nat -F")
        lab.gateway.iptables("-P FORWARD ACCEPT")
    inline = kind(lab.gateway, LOW).start()
    with Flood(lab.client, [make(forger) for _ in range(20_000)], rate=3000, seconds=120):
        inline.process.wait_until(lambda: dropped(inline) > 6000, "the fast path to take the flood")
        for upset in (kill_worker, lambda: inline.cli("restart")):
            with Link(lab.server) as tap:
                upset()
                time.sleep(LEASE_SECONDS + 2)
                leaked.append(len(tap.take()))
    assert leaked == [0, 0]
    assert len(inline.json("attacks")) == 1
