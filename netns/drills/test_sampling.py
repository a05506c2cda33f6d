"""The chains and their simulation must give each packet the same role in the sample, and the same fate."""

import re
import time
from ipaddress import ip_network

from inline.engine.floods.filter import UNLIMITED, Filter, Match, Spared
from inline.engine.floods.sampling import (
    ADMITTED,
    AGAIN,
    ANSWER,
    BACK,
    FIRST,
    FORTH,
    OUTGOING,
    REFUSAL,
    SAMPLED_BYTES,
)
from inline.engine.leases import filter_lease
from inline.engine.outcome import ACCEPT
from inline.kernel import nflog
from inline.kernel.enforcer import Held
from inline.kernel.firewall.filter_writer import write_filters
from inline.kernel.netlink import MESSAGE, attributes_of, text_of
from inline.kernel.netlink import parts as messages_in
from inline.lab import plan
from inline.lab.link import Link, parts
from inline.lab.stamp import port_unreachable, tcp, udp
from inline.replay.kernel.flows import NO_ROLE, Flows
from inline.replay.kernel.kernel import SimulatedKernel
from inline.units import SECOND
from inline.wire.packet import UDP
from netns.chains import exchange, install
from netns.syn_flood import strangers

IN, OUT = "in", "out"
PASSES, DROPPED = True, False


def script(server, known, others):
    player, feed, peer, forged, caller = ((each, 40000) for each in others)
    game, logs, web, filtered, served = ((server, port) for port in (7777, 514, 80, 5001, 5002))
    own, dhcp = (server, 50000), (547, 546) if ":" in server else (67, 68)
    return [
        (IN, udp(player, game, b"join"), [FIRST], PASSES),
        (OUT, udp(game, player, b"welcome"), [ANSWER, BACK], PASSES),
        (IN, udp(player, game, b"move"), [FORTH], PASSES),
        (OUT, udp(game, player, b"state"), [BACK], PASSES),
        (IN, udp(feed, logs, b"one"), [FIRST], PASSES),
        (IN, udp(feed, logs, b"two"), [AGAIN], PASSES),
        (OUT, port_unreachable(udp(feed, logs, b"two")), [REFUSAL], PASSES),
        (OUT, udp((server, 50000), peer, b"own request"), [FORTH, OUTGOING], PASSES),
        (IN, udp(peer, (server, 50000), b"its reply"), [BACK], PASSES),
        (OUT, udp((server, 50000), peer, b"it was answered"), [FORTH], PASSES),
        (IN, port_unreachable(udp((server, 50000), peer, b"it was answered")), [], PASSES),
        (IN, port_unreachable(udp((server, 50001), peer, b"never sent")), [FIRST], PASSES),
        (IN, udp((peer[0], dhcp[0]), (server, dhcp[1]), b"an offer"), [FIRST], PASSES),
        (OUT, tcp(own, peer, "S", 1), [OUTGOING], PASSES),
        (IN, tcp(peer, own, "SA", 7, 2), [], PASSES),
        (OUT, tcp(own, peer, "A", 2, 8), [], PASSES),
        (IN, tcp(peer, own, "A", 8, 2, b"hello"), [BACK], PASSES),
        (IN, udp(feed, (server, 53), b"no name server"), [FIRST], PASSES),
        (OUT, port_unreachable(udp(feed, (server, 53), b"no name server")), [REFUSAL], PASSES),
        (IN, udp(player, (server, 53), b"query"), [FIRST], PASSES),
        (OUT, udp((server, 53), player, b"response"), [BACK], PASSES),
        (IN, tcp(player, web, "S", 1), [FIRST], PASSES),
        (OUT, tcp(web, player, "SA", 7, 2), [], PASSES),
        (IN, tcp(player, web, "A", 2, 8), [ANSWER], PASSES),
        (IN, tcp(player, web, "A", 2, 8, b"GET"), [], PASSES),
        # The replies to these go around the gateway.
        (IN, tcp(caller, web, "S", 1), [FIRST], PASSES),
        (IN, tcp(caller, web, "A", 2, 8), [AGAIN], PASSES),
        (IN, tcp(feed, web, "A", 2, 8), [FIRST], PASSES),
        (IN, tcp(feed, web, "A", 2, 8, b"older than Inline"), [AGAIN], PASSES),
        # The filter passes one first packet a second.
        (IN, udp(peer, filtered, b"the trickle"), [FIRST], PASSES),
        (IN, udp(forged, filtered, b"first try"), [FIRST], DROPPED),
        (IN, udp(forged, filtered, b"second try"), [AGAIN], PASSES),
        (OUT, udp(filtered, forged, b"no first packet's answer"), [BACK], PASSES),
        (IN, udp(peer, filtered, b"its flow goes on"), [AGAIN], PASSES),
        (IN, udp((known, 40000), filtered, b"a known sender"), [FIRST], PASSES),
        (IN, udp(player, served, b"another service"), [FIRST], PASSES),
        (IN, udp(feed, filtered, b"a stranger"), [FIRST], DROPPED),
    ]


def simulated(rules, lease, steps):
    kernel = SimulatedKernel(rules, hosts_react=True)
    flows, packet = Flows(kernel.engine.context, rules), kernel.engine.packet
    kernel.engine.leases.ask(lease, 0)
    kernel.tick(0)
    for way, data, *_ in steps:
        passes = kernel.judge(data, 0, len(data), SECOND).verdict == ACCEPT
        role = flows.leave(packet, SECOND) if way == OUT else flows.arrive(packet, SECOND)
        if role in (FIRST, AGAIN) and passes:
            flows.admit(packet, role, SECOND)
        elif not passes:
            flows.drop(packet, SECOND)
        more = [BACK] * (role == ANSWER) + [OUTGOING] * flows.is_outgoing if way == OUT else []
        yield [role] * (role != NO_ROLE) + more, passes


def real(lab, rules, lease, steps):
    for host in (lab.client, lab.server):
        host.iptables("-t raw -A PREROUTING -j DROP")
    with Link(lab.client) as client, Link(lab.server) as server, lab.gateway.entered():
        write_filters(rules, [Held(lease, time.time() + lease.seconds)])
        with nflog.bind(nflog.GROUP, SAMPLED_BYTES) as log:
            for way, packet, *_ in steps:
                (server if way == OUT else client).send(packet)
            log.settimeout(10)
            copies = []
            while parts(steps[-1][1]) not in [packet for _, packet in copies]:
                copies += copies_in(log.recv(1 << 16))
        arrived = [parts(each) for each in client.take() + server.take()]
    for _, packet, *_ in steps:
        yield (
            [role for role, copy in copies if copy == parts(packet) and role != ADMITTED],
            parts(packet) in arrived,
        )


def copies_in(batch):
    for kind, body in messages_in(batch, MESSAGE):
        if kind == nflog.PACKET:
            found = attributes_of(body[4:])
            yield int(text_of(found[nflog.PREFIX]).partition(":")[2] or FIRST), parts(found[nflog.PAYLOAD])


def test_each_packet_has_its_role_and_its_fate(lab, version):
    server, (known, *others) = plan.SERVER.of(version), strangers(6, version)
    match, spared = (
        Match(ip_network(server), protocol=UDP, ports=((5001, 5002),)),
        Spared((known,), ((server, 5002),)),
    )
    lease = filter_lease(Filter(match, 1, "automatic", "a flood", UNLIMITED, spared), 60)
    rules, steps = install(lab, "[floods]").rules, script(server, known, others)
    wanted = [(roles, fate) for *_, roles, fate in steps]
    assert list(simulated(rules, lease, steps)) == wanted
    assert list(real(lab, rules, lease, steps)) == wanted


def test_an_answered_flow_leaves_early_unless_it_is_dns(lab):
    lab.gateway.iptables("-A FORWARD -m conntrack --ctstate ESTABLISHED")  # so that DNS is tracked too
    install(lab, "[floods]\n[dns]\n[tcp]")

    def packets_to(table, chain):
        saved = lab.gateway.run(f"iptables-save -c -t {table}").stdout
        return int(re.search(rf"(?m)^\[(\d+):\d+\] -A INLINE-FORWARD .*-[jg] {chain}$", saved)[1])

    def talk(asker, answerer, address, port):
        with (
            answerer.listen(address, port, udp=True) as there,
            asker.connect(address, port, udp=True) as here,
        ):
            assert all(exchange(here, there) for _ in range(10))
        return packets_to("mangle", "INLINE-FLOODS"), packets_to("security", "INLINE-DNS")

    # One packet of each flow takes the whole path of each table.
    assert talk(lab.client, lab.server, plan.SERVER.v4, 7777) == (1, 1)
    assert talk(lab.server, lab.client, plan.CLIENT.v4, 7777) == (2, 2)
    assert talk(lab.client, lab.server, plan.SERVER.v4, 53) == (3, 22)
