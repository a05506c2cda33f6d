"""The third boot: Inline on an IPVS director, and its IPVS defences against the kernel's own."""

import itertools
import json
import re
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

from inline.engine.engine import Engine
from inline.engine.tcp import ipvs_states
from inline.engine.tcp.ipvs_states import IN, ONLY, OUT, next_state, state_name
from inline.errors import InlineError
from inline.kernel.enforcer import offered
from inline.lab import plan
from inline.lab.stamp import tcp
from inline.rules import parse_rules
from vm import director
from vm.director import DIRECT, NAT
from vm.machine import QUERIES, answered, ask, log, run, wait_for, wait_until_active

FLAGS = ("S", "A", "FA", "R")  # in the order of a table's columns
SILENT_CLIENT = "198.19.0.1"
PORTS = itertools.count(10_000)


@pytest.fixture(scope="module")
def lab(gateway):
    wait_until_active()
    director.set_up(gateway)
    gateway.server.run(f"iptables -t raw -A PREROUTING -s {SILENT_CLIENT} -j DROP")
    return gateway


def test_in_nat_mode_responses_are_limited(lab):
    director.assert_responses_are_limited(lab)


def test_in_direct_routing_it_says_that_only_queries_can_be_limited(lab):
    assert DIRECT[0].answered(lab, 0, count=20) == 20
    faults = {each["kind"]: each["detail"] for each in ask("status")["faults"]}
    assert "set dns.requests_per_second" in faults["ipvs_unprotected"]
    checks = json.loads(run("inline doctor --json || true"))["checks"]
    assert [each["check"] for each in checks if each["status"] == "fail"] == ["load_balancer"]


def test_in_both_modes_queries_are_limited(lab):
    director.assert_queries_are_limited(lab)
    assert "fault over: ipvs_unprotected" in log()


def test_a_new_service_is_protected_without_a_reload(lab):
    service = NAT[1]._replace(number=7)
    run(f"ip address add {service.virtual} dev wan")
    run(f"ipvsadm -A -u {service.virtual}:53; ipvsadm -a -u {service.virtual}:53 -r {NAT[1].real}:53 -m")
    wait_for(lambda: not run(f"ipset -q test inline-servers4 {service.virtual} || echo no"), "the set")
    wait_for(lambda: answered(lab, service.virtual, listen=NAT[1].real) <= QUERIES // 2, "a limit")


def test_a_later_rule_in_mangle_still_decides(lab):
    run(f"iptables -t mangle -A INPUT -s {NAT[0].client(6)} -j DROP")
    wait_for(lambda: run("iptables -t mangle -S INPUT").endswith("INLINE-LAST-INPUT\n"), "the repair")
    assert (NAT[0].answered(lab, 6, count=1), NAT[0].answered(lab, 7, count=1)) == (0, 1)


@pytest.mark.parametrize("conntrack", [1, 0])
def test_real_clients_are_no_attack(lab, conntrack):
    lab.gateway.sysctl("net.ipv4.vs.conntrack", conntrack)
    director.assert_clients_are_no_attack(lab)
    assert any("no handshake is proven" in gap for gap in ask("status")["firewall"]["gaps"])


@pytest.mark.parametrize("service", [NAT[0], NAT[3], DIRECT[0]], ids=["nat", "mark", "direct"])
def test_a_syn_flood_is_stopped_before_ipvs(lab, service):
    director.assert_a_syn_flood_is_stopped(lab, service, 8 + service.number)


def test_filters_work_and_other_ports_are_watched(lab):
    director.assert_filters_charge_once_and_other_ports_are_watched(lab)


def test_the_syn_proxy_is_refused_and_nothing_seemed_to_go_around(lab):
    with pytest.raises(InlineError, match="cannot hand a connection to IPVS"):
        director.protect("[tcp]\nsyn_proxy = 1\n")
    director.protect("[dns]\n")  # from here on IPVS alone meets the TCP packets
    assert "bypassed" not in log()


class Flow:
    """Packets of one connection, given to the real IPVS and to Inline's engine alike."""

    def __init__(self, wires, service, engine=None):
        self.wires, self.service, self.engine = wires, service, engine
        self.client = (SILENT_CLIENT, next(PORTS))

    def send(self, side, flags, sequence=0, acknowledged=0):
        """Returns whether the engine accepts the packet."""
        real = (self.service.real, 80)
        ends = (real, self.client) if side == OUT else (self.client, (self.service.virtual, 80))
        self.wires[side == OUT].sendto(tcp(*ends, flags, sequence, acknowledged), (ends[1][0], 0))
        if self.engine:
            packet = tcp(*(ends if side == OUT else (self.client, real)), flags, sequence, acknowledged)
            return repr(self.engine.judge(packet, 0, len(packet), 0)) == "accept"
        return None

    def in_ipvs(self):
        table = Path("/proc/net/ip_vs_conn").read_text()
        found = re.search(rf"TCP C6130001 {self.client[1]:04X}(?: \w+){{4}} (\w+)", table)
        return found and found[1].lower()

    def in_inline(self):
        entries = (each for each in self.engine.metrics() if each.metric == "inline_tcp_entries")
        return next((each.labels[0] for each in entries if each.value), None)


@pytest.fixture
def wires(lab):
    with ExitStack() as sockets:
        both = []
        for host in (lab.client, lab.server):
            with host.entered():
                both.append(
                    sockets.enter_context(socket.socket(type=socket.SOCK_RAW, proto=socket.IPPROTO_RAW))
                )
        yield both
    for name in ("secure_tcp", "drop_packet", "sloppy_tcp"):
        lab.gateway.sysctl(f"net.ipv4.vs.{name}", 0)


def engine_with(key, mode):
    return Engine(parse_rules(f'gateway.servers = ["{plan.SERVERS.v4}"]\ntcp.{key} = {mode}'), offered)


def paths(table, sides):
    """For each cell that packets can reach, the shortest run of columns that ends in it."""
    ways = [(ipvs_states.NONE, [])]
    for state, way in ways:
        # A server's packet opens no entry, and nor does a reset.
        for side, event in itertools.product(sides if way else sides[:1], range(4 if way else 3)):
            after = next_state(table, state, side + event)
            yield [*way, (side, event)], state_name(after)
            if after not in dict(ways):
                ways.append((after, [*way, (side, event)]))


@pytest.mark.parametrize("mode", [0, 3], ids=["normal", "secure"])
def test_the_state_tables_are_the_kernels(lab, wires, mode):
    for name, value in (("secure_tcp", mode), ("sloppy_tcp", 1), ("conn_reuse_mode", 0)):
        lab.gateway.sysctl(f"net.ipv4.vs.{name}", value)
    table, ours, theirs = ipvs_states.SECURE if mode else ipvs_states.NORMAL, {}, {}
    for service, sides in ((NAT[0], (IN, OUT)), (DIRECT[0], (ONLY,))):
        for path, state in paths(table, sides):
            flow = Flow(wires, service)
            for side, event in path:
                flow.send(side, FLAGS[event])
            ours[tuple(path)], theirs[tuple(path)] = state, flow.in_ipvs()
    assert len(ours) > 80
    assert ours == theirs


SYN, SYN_ACK, ACK, DATA = (IN, "S", 100), (OUT, "SA", 500, 101), (IN, "A", 101, 501), (OUT, "PA", 501, 101)
CLOSE = [(IN, "FA", 101, 501), (OUT, "FA", 501, 102), (IN, "A", 102, 502)]


@pytest.mark.parametrize(
    ("mode", "packets", "differences"),
    [
        pytest.param(0, [SYN, SYN_ACK, ACK, DATA, *CLOSE], [], id="whole"),
        pytest.param(3, [SYN, SYN_ACK, ACK, DATA, *CLOSE], [(ACK, "synack", "established")], id="secure"),
        pytest.param(0, [SYN, (IN, "A", 101, 7)], [], id="forged"),
        pytest.param(3, [SYN, (IN, "A", 101, 7)], [], id="secure-forged"),
        pytest.param(
            0,
            [SYN, SYN_ACK, ACK, (IN, "R", 10**8)],
            [((IN, "R", 10**8), "close", "established")],
            id="blind-reset",
        ),
    ],
)
def test_a_connection_goes_through_the_same_states_but_for_sequence_checks(
    lab, wires, mode, packets, differences
):
    lab.gateway.sysctl("net.ipv4.vs.secure_tcp", mode)
    flow, states = Flow(wires, NAT[0], engine_with("secure_tcp", mode)), []
    for packet in packets:
        flow.send(*packet)
        states.append((packet, flow.in_ipvs(), flow.in_inline()))
    assert all(theirs for _, theirs, _ in states)
    assert [each for each in states if each[1] != each[2]] == differences


def test_drop_packet_drops_the_same_syns(lab, wires):
    lab.gateway.sysctl("net.ipv4.vs.drop_packet", 3)
    engine = engine_with("drop_packet", 3)
    flows = [Flow(wires, NAT[0], engine) for _ in range(50)]
    # The second round is of repeats, which count only where the first try was dropped.
    passed = [(flow.send(*SYN), bool(flow.in_ipvs())) for flow in flows * 2]
    assert [ours for ours, _ in passed] == [theirs for _, theirs in passed]
    assert [number for number, (ours, _) in enumerate(passed) if not ours] == [0, 10, 20, 30, 40, 50]
