"""Bridges, and the other ways in which packets can cross the gateway without meeting Inline."""

import pytest

from inline.errors import InlineError
from inline.kernel import bypass
from inline.kernel.doctor import network
from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood
from inline.lab.stamp import udp
from netns.chains import answered, install, lost, rules_of

SERVER_MAC = plan.GATEWAY_MAC  # which the client already sends to
RULES = "dns.requests_per_second = 1"


def show_bridged_packets(lab, value):
    for tool in ("iptables", "ip6tables"):
        lab.gateway.sysctl(f"net.bridge.bridge-nf-call-{tool}", value)


def make_a_bridge(lab):
    """Turn the gateway into a bridge with no address and no route."""
    commands = ["link add br0 up type bridge mcast_snooping 0"]
    for number, port in enumerate(("wan", "lan")):
        commands += [f"address flush {port}", f"link set {port} down"]
        commands.append(f"link set {port} address 02:00:00:00:01:0{number} master br0 up")
    lab.gateway.run("ip -batch -", input="\n".join([*commands, "link show", ""]))
    for name in network.FORWARDING.values():
        lab.gateway.sysctl(name, 0)
    lab.server.run(f"ip link set eth0 address {SERVER_MAC}")
    for address in plan.GATEWAY_LAN:
        lab.server.run(f"ip neighbour replace {address} lladdr {plan.HOST_MAC} dev eth0 nud permanent")
    show_bridged_packets(lab, 0)
    wait_for(lambda: answered(lab.client, lab.server, plan.SERVER.v4, port=9, patience=0.1), "the bridge")


def traffic(lab, version=4):
    source = plan.Pair("198.19.0.1", "2001:db8:8000::1").of(version)
    packet = udp((source, 9), (plan.SERVER.of(version), 9), bytes(200))
    return Flood(lab.client, [packet], rate=500, seconds=60)


def found(lab):
    with lab.gateway.entered():
        return bypass.find(rules_of(RULES))


def advice(lab, check):
    with lab.gateway.entered():
        return [finding for finding in check(rules_of(RULES)) if finding.status != "ok"]


def test_a_bridge_is_a_fault_until_it_shows_its_packets_and_then_is_protected(lab, run_inline):
    make_a_bridge(lab)
    with traffic(lab):
        inline = run_inline(RULES)
        words = f"fault: bypassed: packets for {plan.SERVER.v4} leave by lan without having met Inline"
        inline.process.wait_until(lambda: words in inline.process.log, "the fault")
        assert inline.metric("inline_faults", kind="bypassed") == 1
        assert wait_for(lambda: advice(lab, network.arrival), "the doctor")[0].status == "fail"
        assert [each.fix.split(",")[0] for each in advice(lab, network.forwarding)] == [
            f"modprobe br_netfilter && sysctl -w net.bridge.bridge-nf-call-{tool}=1"
            for tool in ("iptables", "ip6tables")
        ]
        show_bridged_packets(lab, 1)
        assert advice(lab, network.forwarding) == advice(lab, network.arrival) == []
    query = b"\0\1\0\0\0\1\0\0\0\0\0\0\4test\0\0\1\0\1"
    for server in plan.SERVER:
        assert answered(lab.client, lab.server, server, query=query)
        assert any(lost(lab.client, lab.server, server, query=query) for _ in range(20))


def test_routed_traffic_is_found_only_while_a_rule_takes_it_past(lab):
    install(lab, RULES)
    with traffic(lab, 6):
        lab.gateway.run("ip6tables -t security -I FORWARD -j ACCEPT")
        assert plan.SERVER.v6 in wait_for(lambda: found(lab), "a sighting")
        lab.gateway.run("ip6tables -t security -D FORWARD -j ACCEPT")
        assert not found(lab)


@pytest.mark.parametrize("rules", ["", pytest.param("[tcp]\n[floods]", marks=pytest.mark.long)])
def test_heavier_traffic_that_meets_inline_does_not_hide_a_bypass(lab, rules):
    install(lab, rules)
    lab.gateway.run(f"iptables -t security -I FORWARD -d {plan.SERVER.v4} -j ACCEPT")
    download = udp((plan.SERVER.v4, 9), ("198.19.0.1", 9), bytes(1400))
    with traffic(lab), Flood(lab.server, [download], rate=500, seconds=60):
        assert wait_for(lambda: found(lab), "a sighting")


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        "true",
        "iptables -t raw -I PREROUTING -m statistic --mode nth --every 2 --packet 0 -j DROP",
        "ip link set lan mtu 576",
        f"iptables -t nat -A PREROUTING -d {plan.SERVER.v4} -j DNAT --to-destination 198.51.100.54",
    ],
    ids=["routed", "dropped-early", "fragmented", "translated"],
)
def test_traffic_that_meets_inline_is_never_sighted(lab, command):
    install(lab, "[tcp]\n[floods]\n[dns]")
    lab.gateway.run(command)
    packets = [udp(("198.19.0.1", 9), (plan.SERVER.v4, 9), bytes(size)) for size in (0, 0, 1400)]
    for rate in (30, 1000, 50_000):
        with Flood(lab.client, packets, rate=rate, seconds=60):
            assert not any(found(lab) for _ in range(10))


@pytest.mark.long
@pytest.mark.parametrize("rules", ["", "syn_retry = 3", "syn_challenge = 3"])
def test_clients_connect_across_a_bridge(lab, run_inline, rules):
    make_a_bridge(lab)
    show_bridged_packets(lab, 1)
    inline = run_inline(f"[floods]\n[tcp]\n{rules}")
    for server in plan.SERVER:
        with lab.server.listen(server, 80) as listener, lab.client.connect(server, 80) as client:
            client.send(b"hello")
            with listener.accept()[0] as accepted:
                assert accepted.recv(5) == b"hello"
    wait_for(lambda: inline.metric("inline_tcp_handshakes_total", stage="proven") == 2, "both handshakes")


def test_the_syn_proxy_is_refused_on_a_bridge(lab):
    make_a_bridge(lab)
    with pytest.raises(InlineError, match="cannot answer across a bridge"):
        install(lab, "tcp.syn_proxy = 1")
