"""Floods at a protected host, through the real kernel, beside its honest traffic."""

import signal
import time
from ipaddress import ip_address, ip_network

import pytest

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood, Link, send
from inline.lab.stamp import udp
from inline.lab.traffic.exchanges import game_port
from inline.lab.traffic.generate import flood_packets
from inline.lab.traffic.kinds import CARPET_KINDS, PUBLISHED_KINDS
from netns.chains import tracked
from netns.streams import Sink, honest, sockets
from netns.victim import SHIPPED, Honest, flooding, start_servers, transfer

RATE, SECONDS = 30_000, 10
LOW = "floods = { packets_per_second = 500, network_packets_per_second = 1000 }"
# The words that must be in the attack's vector.
VECTORS = {
    **dict.fromkeys((kind for kind in PUBLISHED_KINDS if kind.count("syn")), "SYN flood"),
    "syn-ack-reflection": "SYN-ACK reflection",
    "dns-reflection": "DNS reflection",
    "dns-fragments": "DNS reflection",
    "snmp-reflection": "SNMP reflection",
    "isakmp-reflection": "ISAKMP reflection",
    "bacnet-reflection": "BACnet reflection",
    "ntp-reflection": "NTP reflection",
    "udp": "UDP flood",
    "udp-random-ports": "UDP flood",
    "udp-carpet": "reflection",
    "syn-random-ports": "SYN flood",
    "ack": "ACK flood",
    "rst": "RST flood",
    "fragments": "fragment flood",
    "icmp": "ICMP echo flood",
    "ip-protocol": "flood",
}


def attacks_of(inline):
    return inline.process.wait_until(lambda: inline.json("attacks"), "an attack")


def filtered(inline):
    return inline.metric("inline_filtered_packets_total", origin="automatic")


def test_behind_dnat_and_a_closed_firewall_floods_are_named_and_filtered(lab, run_inline):
    public = lab.dnat(9000)
    lab.gateway.iptables("-A INPUT -i lo -j ACCEPT")
    for hook in ("INPUT", "FORWARD"):
        lab.gateway.iptables(f"-A {hook} -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT")
        lab.gateway.iptables(f"-P {hook} DROP")
    lab.gateway.iptables("-A FORWARD -p udp --dport 9000 -j ACCEPT")
    inline = run_inline(LOW)
    sources = (str(ip_address("198.19.0.0") + number) for number in range(20_000))
    forwarded = [udp((source, 123), (public.v4, 9000), bytes(440)) for source in sources]
    # Conntrack finds these invalid, so no DNAT rule sends them on, whatever their port.
    unforwarded = list(flood_packets("syn-ack-reflection", 2000, versions=(6,), target=public))

    with (
        Flood(lab.client, forwarded, rate=2000, seconds=60),
        Flood(lab.client, unforwarded, rate=2000, seconds=60),
    ):
        inline.process.wait_until(lambda: inline.process.log.count("attack started") >= 2, "both attacks")
        inline.process.wait_until(lambda: inline.metric("inline_filters") >= 2, "their filters")
        dropped = filtered(inline)
        with Link(lab.server) as tap:
            flows = tracked(lab.gateway)
            inline.process.wait_until(lambda: filtered(inline) > dropped + 1000, "the kernel's drops")
            assert tap.take() == []
            assert tracked(lab.gateway) < flows + 200
        with (
            lab.server.listen(plan.SERVER.v4, 9000, udp=True) as game,
            lab.client.connect(public.v4, 9000, udp=True) as newcomer,
        ):
            newcomer.send(b"join")
            assert game.recv(9) == b"join"
        status = inline.json("status")
    found = {each["target"]: each for each in status["attacks"]}
    assert found.keys() == {plan.SERVER.v4, public.v6}
    assert (found[plan.SERVER.v4]["vector"], found[plan.SERVER.v4]["public_address"]) == (
        "NTP reflection",
        public.v4,
    )
    assert "SYN-ACK reflection" in found[public.v6]["vector"]
    assert {each["to"] for each in status["filters"]} == found.keys()


def test_what_a_host_has_asked_for_or_answered_is_not_unsolicited(lab, run_inline):
    inline = run_inline(LOW)
    for version in (4, 6):
        use_heavily(lab, version, flows=20, rate=5000, lookups=1000, seconds=0.2)
    assert inline.metric("inline_unsolicited_packets_total") < 500
    assert (inline.metric("inline_flooded_targets"), filtered(inline)) == (0, 0)


def use_heavily(lab, version, *, flows, rate, lookups, seconds):
    """Transfers both ways, answered UDP flows, and a resolver's lookups. Nothing may be lost."""
    client, server = plan.CLIENT.of(version), plan.SERVER.of(version)
    for sender, receiver, address in [(lab.client, lab.server, server), (lab.server, lab.client, client)]:
        assert transfer(sender, receiver, address, seconds) > 0
    for host in (lab.client, lab.server):
        host.iptables("-t raw -A PREROUTING -p udp -j DROP")

    players = [(client, 10_000 + number) for number in range(flows)]
    send(lab.client, [udp(player, (server, 9000), b"join") for player in players], rate=1000)
    send(lab.server, [udp((server, 9000), player, b"welcome") for player in players])
    moves = [udp(player, (server, 9000), bytes(60)) for player in players]
    with flooding(lab, moves, rate, seconds) as course:
        pass
    assert course.stopped(0) < 0.001

    with Link(lab.server) as resolver, Link(lab.client, listening=False) as upstream:
        for number in range(lookups):
            ends = (server, 1024 + number), (client, 53)
            resolver.send(udp(*ends, bytes(40)))
            upstream.send(udp(*ends[::-1], b"\0\0\x80" + bytes(200)))
        assert len(resolver.take()) >= lookups


@pytest.mark.long
def test_the_heaviest_honest_traffic_is_no_attack(lab, run_inline, version):
    inline = run_inline(SHIPPED)
    use_heavily(lab, version, flows=2000, rate=2000 * 50, lookups=60_000, seconds=3)
    assert (inline.json("attacks"), inline.json("status")["verdicts"]["drop"]) == ([], 0)


@pytest.mark.long
@pytest.mark.parametrize(("seed", "kind"), list(enumerate(VECTORS)), ids=str)
def test_each_shape_is_named_and_stopped_while_honest_traffic_loses_nothing(
    lab, run_inline, seed, kind, version
):
    seed += version
    start_servers(lab)
    inline = run_inline(SHIPPED)
    packets = list(flood_packets(kind, RATE * SECONDS, seed=seed, versions=(version,)))
    clients = Honest(lab, version, game_port(seed))
    with flooding(lab, packets, RATE, SECONDS) as course:
        served, tried = clients.run(SECONDS - 1)
    [attack] = attacks_of(inline)
    print(
        f"{kind} IPv{version}: {course.filtered_after():.2f} s passed, then {course.stopped(1):.1%} stopped"
    )
    assert VECTORS[kind] in attack["vector"]
    target = ip_network(attack["address"])
    assert ip_address(plan.SERVER.of(version)) in target
    assert (target.num_addresses > 1) == (kind in CARPET_KINDS)
    assert course.stopped(1) >= 0.95
    assert served == tried
    assert tracked(lab.gateway) < 2 * RATE


@pytest.mark.long
def test_a_flood_that_changes_its_vector_is_followed(lab, run_inline):
    inline = run_inline(SHIPPED)
    kinds = ("ntp-reflection", "syn-ack-reflection", "udp-random-ports")
    packets = [packet for kind in kinds for packet in flood_packets(kind, 4 * RATE, seed=1)]
    with flooding(lab, packets, RATE, 12) as course:
        pass
    stopped = [course.stopped(start + 1, start + 3.8) for start in (0, 4, 8)]
    print(f"stopped, from a second after each change: {stopped}")
    assert min(stopped) >= 0.95
    assert len(attacks_of(inline)) == 1


@pytest.mark.long
def test_automatic_filters_outlast_a_reload_a_flush_and_their_worker_but_not_inline(lab, run_inline):
    def is_filtered():
        with Link(lab.server) as tap:
            time.sleep(0.3)
            return not tap.take()

    inline = run_inline(LOW)
    flood = [udp((f"198.19.0.{host}", 123), (plan.SERVER.v4, 9000), bytes(440)) for host in range(200)]
    with Flood(lab.client, flood, rate=2000, seconds=120):
        inline.process.wait_until(is_filtered, "the filter")
        with Link(lab.server) as tap:
            inline.write_rules(f"{LOW}\n[dns]")
            inline.cli("reload")
            [worker] = (each for each in inline.json("status")["workers"] if each["name"] == "floods-0")
            lab.gateway.run("kill", "-KILL", worker["pid"])
            time.sleep(8)  # longer than a lease
            assert tap.take() == []
        lab.gateway.iptables("-t mangle -F")
        inline.process.wait_until(is_filtered, "the repair")

        inline.write_rules(f"report_only = true\n{LOW}")
        inline.cli("reload")
        assert not is_filtered()
        inline.write_rules(LOW)
        inline.cli("reload")
        inline.process.wait_until(is_filtered, "the filter again")

        inline.process.send_signal(signal.SIGKILL)
        wait_for(lambda: not is_filtered(), "the lease to lapse", 10)


def test_a_steady_stream_passes_and_is_listed_and_one_that_the_firewall_refuses_is_filtered(lab, run_inline):
    lab.gateway.iptables("-A FORWARD -p udp --dport 9999 -j DROP")
    inline, sink = run_inline(LOW), Sink(lab.server, "-p udp")
    packets = [each for port in (5004, 9999) for each in sockets(honest(1), port, 100)]
    with Flood(lab.client, packets, rate=3000, seconds=60) as sender:
        inline.process.wait_until(lambda: "unfiltered_traffic" in inline.process.log, "the notice")
        [feed] = (each for each in inline.json("services") if each["port"] == 5004)
        [filter] = inline.json("filters", "list")
    assert (feed["state"], feed["answered"], filter["ports"]) == ("passing", None, [9999])
    assert sink.count() >= sender.sent // 2
