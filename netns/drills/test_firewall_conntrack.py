"""Inline's TCP rules switch conntrack on. DNS is kept out of it wherever that breaks nothing."""

import asyncio
import re
from contextlib import closing

import dns.message
import pytest

from inline.daemon.faults import Faults
from inline.daemon.kernel_tables import KernelTables
from inline.engine.engine import Engine
from inline.errors import InlineError
from inline.kernel import conntrack_table
from inline.kernel.enforcer import offered
from inline.kernel.firewall.install import Condition
from inline.kernel.nfqueue.binding import Limit
from inline.kernel.nfqueue.counters import queue_counters
from inline.kernel.nfqueue.queue import Queue
from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Link, send
from netns import forged
from netns.chains import DNS_QUEUE, answered, exchange, install, ruleset, tracked

RULES = "dns.requests_per_second = 100000\n[tcp]"
STATEFUL = (
    "-P FORWARD DROP",
    "-A FORWARD -m conntrack --ctstate ESTABLISHED -j ACCEPT",
    "-A FORWARD -i wan -p udp --dport 53 -m conntrack --ctstate NEW -j ACCEPT",
)
NATIVE_STATEFUL = """table inet own { chain forward {
    type filter hook forward priority 0; policy drop;
    ct state established accept; iif wan ct state new udp dport 53 accept;
}; }"""


def flood(lab, server, port=53):
    with Link(lab.server) as tap:
        send(lab.client, forged.queries(500, "www.example.test", server=server, port=port))
        arrived = []
        wait_for(lambda: arrived.extend(tap.take()) or len(arrived) >= 500, "the flood to arrive")


def is_untracking(lab):
    return "--notrack" in "".join(ruleset(lab.gateway))


@pytest.mark.parametrize("toml", [RULES, "[tcp]"], ids=["dns and tcp", "tcp alone"])
def test_on_a_host_without_nat_or_state_a_dns_flood_makes_no_entry(lab, version, toml):
    lab.gateway.iptables("-A FORWARD -p udp --dport 7 -m comment --comment 'no -m state here' -j DROP")
    lab.gateway.iptables("-t raw -A PREROUTING -p udp --dport 7 -j CT --notrack")
    firewall = install(lab, toml)
    assert "kept out of conntrack" in firewall.notes[0]
    server = plan.SERVER.of(version)
    with lab.server.listen(server, 53, udp=True):
        flood(lab, server)
    assert answered(lab.client, lab.server, server, answer=bytes(4000))
    assert answered(lab.client, lab.gateway, plan.GATEWAY_LAN.of(version))
    assert "dport=53 " not in lab.gateway.read("/proc/net/nf_conntrack")

    # The same flood to another port shows that conntrack is on.
    flood(lab, server, port=54)
    assert tracked(lab.gateway) >= 490


@pytest.mark.parametrize("tool", ["iptables", "iptables-legacy", "nft"])
def test_behind_a_stateful_firewall_dns_stays_tracked_and_works(lab, tool):
    if tool == "nft":
        lab.gateway.run("nft -f -", input=NATIVE_STATEFUL)
    else:
        for rule in STATEFUL:
            lab.gateway.run(f"{tool} {rule}")
    firewall = install(lab, RULES)
    assert "DNS stays in conntrack, because this host has a stateful rule in" in firewall.notes[0]
    assert answered(lab.client, lab.server, plan.SERVER.v4)


def test_nat_that_arrives_later_ends_the_untracking_and_its_leaving_brings_it_back(lab, version):
    firewall = install(lab, RULES)
    assert is_untracking(lab)
    public = lab.dnat(53).of(version)
    with lab.gateway.entered():
        assert firewall.check() == Condition.OUTDATED
        firewall.install()
    assert not is_untracking(lab)
    with (
        lab.server.listen(plan.SERVER.of(version), 53, udp=True) as server,
        lab.client.connect(public, 53, udp=True) as client,
    ):
        assert exchange(client, server)

    lab.gateway.iptables("-t nat -F")
    with lab.gateway.entered():
        assert firewall.check() == Condition.OUTDATED
        firewall.install()
    assert is_untracking(lab)


def test_nat_that_arrives_later_switches_the_syn_proxy_off_and_refuses_a_new_start(lab):
    firewall = install(lab, "tcp.syn_proxy = 3")
    assert "-j SYNPROXY" in "".join(ruleset(lab.gateway))
    lab.dnat(80)
    with lab.gateway.entered():
        assert firewall.check() == Condition.OUTDATED
        firewall.install()
        assert firewall.check() == Condition.INTACT
    assert "-j SYNPROXY" not in "".join(ruleset(lab.gateway))
    assert "syn_proxy is off for now" in firewall.notes[0]
    with pytest.raises(InlineError, match="syn_proxy cannot work here"):
        install(lab, "tcp.syn_proxy = 3")


@pytest.mark.parametrize("host", ["stateless", "stateful", "dnat"])
def test_two_queries_that_wait_in_the_queue_together_are_both_answered(lab, version, host):
    """A resolver asks for A and AAAA from one socket. While queued, each has a conntrack entry of its own."""
    address = lab.dnat(53).of(version) if host == "dnat" else plan.SERVER.of(version)
    for rule in STATEFUL if host == "stateful" else ():
        lab.gateway.iptables(rule)
    engine = Engine(install(lab, RULES).rules, offered=offered)
    pair = [dns.message.make_query("www.example.test", kind) for kind in ("A", "AAAA")]
    with lab.gateway.entered():
        queue = Queue([DNS_QUEUE], Limit(64, fail_open=True))

    def release_both():
        with lab.gateway.entered():
            wait_for(lambda: queue_counters()[DNS_QUEUE].waiting == 2, "both packets to be queued")
        if queue.drain(engine) == 1:
            queue.drain(engine)

    with closing(queue), lab.server.listen(plan.SERVER.of(version), 53, udp=True) as server:
        for _ in range(20):
            with lab.client.connect(address, 53, udp=True) as client:
                for query in pair:
                    client.send(query.to_wire())
                release_both()
                for wire, asker in [server.recvfrom(512) for _ in pair]:
                    server.sendto(dns.message.make_response(dns.message.from_wire(wire)).to_wire(), asker)
                release_both()
                assert {dns.message.from_wire(client.recv(512)).id for _ in pair} == {q.id for q in pair}


@pytest.mark.parametrize("is_ours", [True, False], ids=["ours", "the host's"])
def test_a_table_crowded_with_answered_flows_gets_room_or_an_alarm(lab, monkeypatch, is_ours):
    """The table's real size belongs to the whole machine, so Inline is told of a smaller one."""
    if not is_ours:
        lab.gateway.iptables(STATEFUL[1])
    firewall = install(lab, "[tcp]")
    kinds = ["udp"] * 90 + ["tcp --state ESTABLISHED"] * 10
    ends = "-s 198.19.0.1 -d 198.51.100.53 --dport 7 -t 120 -u SEEN_REPLY,ASSURED"
    flows = [f"-I -p {kind} --sport {port} {ends}\n" for port, kind in enumerate(kinds, 1)]
    lab.gateway.run("conntrack --load-file -", input="".join(flows))
    monkeypatch.setattr(conntrack_table, "usage", lambda: conntrack_table.Usage(tracked(lab.gateway), 100))
    alarms = []
    with lab.gateway.entered():
        asyncio.run(KernelTables(Faults(alarms.append)).check(firewall.own_tracking, drops_unfinished=False))
    left = lab.gateway.run("conntrack -L").stdout
    assert (left.count("udp "), left.count("tcp ")) == (25 if is_ours else 90, 10)
    assert [alarm.kind for alarm in alarms] == ([] if is_ours else ["conntrack_full"])


def test_under_report_only_a_crowded_table_loses_no_flow_and_takes_no_more(lab, monkeypatch):
    firewall = install(lab, "report_only = true\n[floods]")
    flow = (
        "-I -p udp -s 198.19.0.1 -d 198.51.100.53 --sport {} --dport 7 -t 120 -u SEEN_REPLY,ASSURED\n".format
    )
    lab.gateway.run("conntrack --load-file -", input="".join(map(flow, range(1, 91))))
    monkeypatch.setattr(conntrack_table, "usage", lambda: conntrack_table.Usage(90, 100))
    alarms = []
    with lab.gateway.entered():
        asyncio.run(
            KernelTables(Faults(alarms.append)).check(firewall.own_tracking, False, only_watches=True)
        )
    with (
        lab.server.listen(plan.SERVER.v4, 9, udp=True) as server,
        lab.client.connect(plan.SERVER.v4, 9, udp=True) as client,
    ):
        client.send(b"new")
        assert server.recv(9) == b"new"
    assert lab.gateway.run("conntrack -L").stdout.count("udp ") == 90
    assert [alarm.kind for alarm in alarms] == ["conntrack_full"]


def test_flows_in_every_zone_are_evicted(lab):
    flow = "-I -p udp -s 198.19.0.1 -d 198.51.100.53 --dport 7 -t 120 -u SEEN_REPLY,ASSURED"
    for zone in ("--sport 1", "--sport 1 --zone 1", "--sport 2 --orig-zone 2"):
        lab.gateway.run(f"conntrack {flow} {zone}")
    with lab.gateway.entered():
        assert conntrack_table.evict(10, {4}) == 3
    assert lab.gateway.run("conntrack -L").stdout == ""


@pytest.mark.parametrize(("unanswered", "left"), [(300, 350), (600, 400)])
def test_answered_flows_count_wherever_the_kernel_lists_them(lab, monkeypatch, unanswered, left):
    """Evictions start at the front of the list, so a flood's newest flows gather there."""
    firewall = install(lab, "[tcp]")
    flow = "-I -p udp -s 198.19.0.1 -d 198.51.100.53 --sport {} --dport 7 -t 120 -u {}\n".format
    lab.gateway.run("conntrack --load-file -", input="".join(flow(n, "SEEN_REPLY") for n in range(1, 1001)))
    listed = re.findall(r"sport=(\d+) dport=7 src", lab.gateway.run("conntrack -L").stdout)
    lab.gateway.run("conntrack -F")
    again = [flow(port, "SEEN_REPLY" + ",ASSURED" * (at >= unanswered)) for at, port in enumerate(listed)]
    lab.gateway.run("conntrack --load-file -", input="".join(again))
    monkeypatch.setattr(conntrack_table, "usage", lambda: conntrack_table.Usage(1000, 1000))
    with lab.gateway.entered():
        asyncio.run(KernelTables(Faults(print)).check(firewall.own_tracking, drops_unfinished=False))
    flows = lab.gateway.run("conntrack -L").stdout
    assert (flows.count("ASSURED"), flows.count("udp ")) == (left, left + unanswered)
