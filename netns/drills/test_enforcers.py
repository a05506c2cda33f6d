"""Every enforcer is given the same leases and the same packets, and must pass and count the same ones."""

import asyncio
import time
from collections import Counter
from ipaddress import ip_network
from random import Random

import pytest

from inline.daemon.saved_state import SavedState
from inline.daemon.xdp import FastPath
from inline.engine.floods.filter import Filter, Match, Spared
from inline.engine.leases import Action, Lease, filter_lease, service_match
from inline.engine.outcome import ACCEPT
from inline.kernel.enforcer import Held, static_filters
from inline.kernel.firewall.filter_writer import FilterWriter
from inline.kernel.firewall.fragments import FragmentFilters
from inline.kernel.firewall.set_writer import SetWriter
from inline.kernel.xdp import tc
from inline.lab import plan
from inline.lab.link import Link, parts, send
from inline.lab.stamp import address_in, datagram, echo_request, fragments, packed, port_unreachable, tcp, udp
from inline.lab.traffic.messages import Question
from inline.replay.kernel.kernel import SimulatedKernel
from inline.rules.filters import OTHER_PROTOCOLS
from inline.units import SECOND
from inline.wire.address import address_of
from inline.wire.packet import ICMP, ICMPV6, TCP, UDP
from netns.chains import install, rules_of
from netns.xdp import XDP, program_on

RULES = """
filter = [
    { protocol = "udp", source_ports = [1900], ports = [5000], limit = 100000 },
    { protocol = "udp", source_ports = ["1900-1910"], length = ["100-200", "300-400"] },
    { tcp_flags = ["fin", "!ack"] },
    { protocol = "udp", fragments = true, length = ["1000-1500"] },
]
[floods]
[dns]
requests_per_second = 100000
[tcp]
ports = [80, 443]
"""
IN_DEBT = plan.Pair("198.19.7.0/24", "2001:db8:8700::/56")
# No source of the script is in a conversation with the server, unless the script begins one.
QUIET_SERVER = plan.Pair("198.51.100.80", "2001:db8:53::80")


def leases_for(version):
    server = QUIET_SERVER.of(version)
    to, icmp = ip_network(server), ICMP if version == 4 else ICMPV6
    matches = [
        Match(to, protocol=UDP, source_ports=((123, 123),)),
        Match(to, protocol=UDP, ports=((5001, 5002),), length=((60, 99),)),
        Match(to, protocol=TCP, source_ports=((443, 443),), flags_set=0x12),
        Match(to, protocol=icmp, icmp_types=(3 if version == 4 else 1,)),
    ]
    spared = {
        Match(to, protocol=UDP, ports=((53, 54),), length=((1, 39), (41, 59), (61, 900))): Spared(
            queries=(53,)
        ),
        Match(to, protocol=OTHER_PROTOCOLS): Spared(ports=((server, 47),)),
    }
    filters = [
        Filter(each, 0, "automatic", "a flood", 0, spared.get(each, Spared())) for each in (*matches, *spared)
    ]
    return [
        *(filter_lease(each, 600) for each in filters),
        Lease(Action.DROP_QUERIES, Match(source=ip_network(IN_DEBT.of(version))), 600),
        Lease(Action.DROP_STRAYS, service_match(address_of(server), TCP, 80), 600),
        Lease(Action.DROP_FIRST_SYNS, service_match(address_of(server), TCP, 443), 600),
    ]


def script(version):
    """What the server sends, and then what it is sent. No two packets are alike."""
    random, server = Random(version), QUIET_SERVER.of(version)

    def stranger(port=None, network=plan.SILENT):
        return address_in(network.of(version), random), port or random.randrange(2000, 60000)

    own = [((server, 5001), stranger(123)) for _ in range(10)]
    sent = [udp(*ends, b"what time is it?") for ends in own]
    packets = [udp(peer, end, random.randbytes(40)) for end, peer in own] + [*map(port_unreachable, sent)]
    for _ in range(40):
        source = stranger(random.choice([123, 1900, 1905, 1911, None]))
        size = random.choice([8, 40, 72, 100, 172, 200, 300])
        packets.append(udp(source, (server, random.choice([5000, 5001, 5003])), random.randbytes(size)))
        flags, port = random.choice(["S", "SA", "A", "F", "FA", "R"]), random.choice([80, 443, 8080])
        packets.append(
            tcp(stranger(random.choice([443, None])), (server, port), flags, random.getrandbits(31))
        )
    for _ in range(5):
        caller = stranger()
        packets += [tcp(caller, (server, 443), "S", number) for number in (1, 2)]
        packets += [udp(stranger(network=each), (server, 53), bytes(12)) for each in (IN_DEBT, plan.SILENT)]
        packets.append(port_unreachable(udp((server, 4000), stranger(161), b"never sent")))
        packets.append(echo_request(stranger()[0], server, random.randbytes(8)))
    query = Question(1, "www.example.test").query()
    for payload in (query, query[:6], query[:5], b"", query[:2] + b"\x80" + query[3:], bytes(40)):
        packets += [udp(stranger(), (server, port), payload) for port in (53, 54)]
    for protocol in (4, 47, 50, 253):
        packets.append(datagram(stranger()[0], packed(server), protocol, bytearray(2) + random.randbytes(30)))
    lone = [fragments(udp(stranger(), (server, 5003), bytes(2000)), number)[0] for number in range(5)]
    return sent, packets, lone


def simulated(leases, sent, packets, lone):
    kernel = SimulatedKernel(rules_of(RULES), hosts_react=True)
    for lease in leases:
        kernel.engine.leases.ask(lease, 0)
    kernel.tick(0)
    verdicts = [kernel.judge(each, 0, len(each), SECOND).verdict for each in sent + packets + lone]
    arrived = [
        each for each, verdict in zip(packets, verdicts[len(sent) :], strict=False) if verdict == ACCEPT
    ]
    return arrived, kernel.leases.sync([], 1)


def real(lab, hook, leases, sent, packets, lone):
    """Half of the server's requests are older than the program, which must find them in conntrack."""
    lab.server.iptables("-t raw -A PREROUTING -j DROP")  # so that it says only what the script has it say
    rules = install(lab, RULES + XDP * (hook == "xdp")).rules
    held = static_filters(rules)
    for lease in leases:
        endpoints = (
            [(lease.match.to, lease.match.ports[0][0])] if lease.action is Action.DROP_FIRST_SYNS else []
        )
        held.append(Held(lease, time.time() + lease.seconds, endpoints=tuple(endpoints)))
    fast_path, enforcers = FastPath(), [SetWriter(), FilterWriter(), FragmentFilters()]

    def sync():
        return [
            dropped
            for enforcer in enforcers
            for dropped in enforcer.sync([each for each in held if enforcer.takes(each.lease)], time.time())
        ]

    with lab.gateway.entered():
        if hook:
            asyncio.run(fast_path.apply(rules, SavedState(lab.gateway.folder)))
            fast_path.set_lists({}, time.time(), True)
            enforcers.append(fast_path)
        for enforcer in enforcers:
            enforcer.fit(rules)
        send(lab.server, sent[::2])
        sync()
        for _ in range(2):  # it goes where it has seen packets come in
            send(lab.client, 20 * [udp((plan.CLIENT.v4, 4000), (plan.GATEWAY_WAN.v4, 9), b"")])
            asyncio.run(fast_path.keep_attached())
        with Link(lab.server) as link:
            send(lab.server, sent[1::2])
            send(lab.client, packets + lone)  # a veth link delivers a packet before its send returns
            segments = {parts(each)[2] for each in link.take()}
        dropped = sync()
        assert (fast_path.dropped["filter"] > 0) == (fast_path.dropped["flood_filter"] > 15) == bool(hook)
        assert fast_path.status()["interfaces"] == ["wan"] * (hook in ("tcx", "clsact"))
        assert bool(program_on(lab.gateway)) == (hook == "xdp")
        assert ("clsact" in lab.gateway.run("tc qdisc show").stdout) == (hook == "clsact")
        asyncio.run(fast_path.stop())
        assert "clsact" not in lab.gateway.run("tc qdisc show").stdout
    return [each for each in packets if parts(each)[2] in segments], dropped


def totals(dropped):
    packets, sizes = Counter(), Counter()
    for each in dropped:
        packets[each.id] += each.packets
        sizes[each.id] += each.size
    return packets, sizes


@pytest.mark.parametrize("hook", ["", "tcx", "clsact", "xdp"], ids=lambda hook: hook or "chains")
def test_the_kernel_and_the_simulated_kernel_agree(lab, version, hook, monkeypatch):
    if hook == "clsact":  # as before Linux 6.6
        monkeypatch.setattr(tc, "attach", tc.attach_filter)
    leases, packets = leases_for(version), script(version)
    expected, expected_drops = simulated(leases, *packets)
    arrived, drops = real(lab, hook, leases, *packets)
    assert [each.hex() for each in arrived] == [each.hex() for each in expected]
    assert totals(drops) == totals(expected_drops)
    # Each lease has something to drop, but for the static filter whose limit passes everything.
    assert len(totals(drops)[0]) == len(leases) + 3
