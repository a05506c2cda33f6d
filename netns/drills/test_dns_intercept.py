"""A flood of one question stops at the gateway, and the real clients in its prefix lose nothing by that."""

import dns.flags
import dns.message
import pytest

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood, Link, addresses, parts
from inline.lab.stamp import udp
from netns import forged
from netns.lookups import FLOODED, NEIGHBOUR, ask
from netns.servers import dig, start_bind
from netns.victim import read_links
from netns.xdp import InlineWithoutBpf, InlineWithXdp, dropped

INTERCEPTED = "inline_dns_intercepted_queries_total"
# Slips alone would run up a debt of bytes, if they were charged for.
RULES = """
gateway.workers = 2
dns = { responses_per_second = 5, bytes_per_second = 8000, slip_by = "client", window = 600 }
tcp = {}
"""
QUERIES = 500


def routed(lab):
    return plan.SERVER


def behind_dnat_and_a_firewall(lab):
    for chain in ("FORWARD", "OUTPUT"):
        lab.gateway.iptables(f"-P {chain} DROP")
        lab.gateway.iptables(f"-A {chain} -m conntrack --ctstate DNAT -j ACCEPT")
    lab.gateway.iptables("-A OUTPUT -o lo -j ACCEPT")
    return lab.dnat(53)


def flood_of(lab, public):
    families = [
        forged.queries(2000, "large.example.test", "TXT", server, sources=prefix)
        for server, prefix in zip(public, FLOODED, strict=True)
    ]
    for tool, prefix, neighbour in zip(("iptables", "ip6tables"), FLOODED, NEIGHBOUR, strict=True):
        lab.client.run(f"{tool} -w -t raw -A PREROUTING -d {neighbour} -j ACCEPT")
        lab.client.run(f"{tool} -w -t raw -A PREROUTING -d {prefix} -j DROP")
    queries = [query for pair in zip(*families, strict=True) for query in pair]
    return Flood(lab.client, queries, rate=1000, seconds=200)


def shares(lab):
    """Of the flood's next queries, the shares that reach the server, and that bring the victim a slip."""
    with Link(lab.server) as server, Link(lab.client) as victim:
        before = read_links(lab).offered
        wait_for(lambda: read_links(lab).offered > before + QUERIES, "more of the flood")
        sent, reached, reflected = read_links(lab).offered - before, server.take(), victim.take()
    return sum(b"large" in each for each in reached) / sent, sum(map(is_slip, reflected)) / sent


def is_slip(packet):
    return bool(dns.message.from_wire(packet[28 if packet[0] >> 4 == 4 else 48 :]).flags & dns.flags.TC)


def assert_neighbours_are_served(lab, public):
    for source, server in zip(NEIGHBOUR, public, strict=True):

        def slip(source=source, server=server):
            return ask(lab.client, "LaRgE.example.test", "TXT", source, server, timeout=0.2, flags=0)

        # A connected socket takes a reply only from the address that it asked.
        reply = wait_for(slip, "a slip")
        assert reply.flags & dns.flags.TC
        assert reply.question[0].name.labels[0] == b"LaRgE"
        assert "ANSWER: 4" in dig(
            lab.client, "-b", source, "+tcp", "large.example.test", "TXT", server=server
        )
        assert ask(lab.client, "www.example.test", "A", source, server).answer


@pytest.mark.parametrize("network", [routed, behind_dnat_and_a_firewall])
def test_the_server_is_spared_and_the_victim_gets_the_same_slips(lab, run_inline, network):
    start_bind(lab.server)
    public = network(lab)
    inline = run_inline(RULES)
    with flood_of(lab, public):
        wait_for(lambda: (seen := shares(lab))[0] < 0.1 and 0.4 < seen[1] < 0.6, "the server to be spared")
        assert_neighbours_are_served(lab, public)
    assert inline.json("status")["intercepted"] > 0.8 * QUERIES
    episodes = inline.json("why", NEIGHBOUR.v4)["limited"]
    [episode] = [each for each in episodes if each["subject"] == "large.example.test"]
    assert episode["rule"] == "dns.responses_per_second"
    assert episode["packets"] > 0.4 * QUERIES


def test_xdp_gives_the_slips_that_the_worker_does(lab):
    start_bind(lab.server)
    public, inline = behind_dnat_and_a_firewall(lab), InlineWithXdp(lab.gateway, RULES).start()
    with Link(lab.client) as victim, flood_of(lab, public):
        wait_for(lambda: dropped(inline, "dns_slip") > QUERIES, "XDP to take the flood")
        wait_for(lambda: (seen := shares(lab))[0] < 0.1 and 0.4 < seen[1] < 0.6, "the server to be spared")
        slips = list(filter(is_slip, victim.take()))
        assert_neighbours_are_served(lab, public)
    assert len({parts(each)[2][10:] for each in slips}) == 1
    for slip in slips[-QUERIES:]:
        (server, client), segment = addresses(slip), parts(slip)[2]
        assert parts(udp((server, 53), (client, int.from_bytes(segment[2:4])), segment[8:]))[2] == segment
    wait_for(lambda: inline.metric(INTERCEPTED) > dropped(inline) / 2, "the drops to be charged")


def test_where_the_gateway_may_send_nothing_the_server_makes_the_slips(lab):
    """The fast path's slips do not meet OUTPUT."""
    start_bind(lab.server)
    lab.gateway.iptables("-A OUTPUT ! -o lo -j DROP")
    InlineWithoutBpf(lab.gateway, RULES).start()
    with flood_of(lab, plan.SERVER):
        wait_for(lambda: all(0.4 < share < 0.6 for share in shares(lab)), "half of the flood to be stopped")
        assert_neighbours_are_served(lab, plan.SERVER)


@pytest.mark.long
def test_a_server_on_the_gateway_is_spared_too(lab, run_inline):
    start_bind(lab.gateway)
    inline = run_inline(RULES + f"gateway.servers = {list(plan.GATEWAY_WAN)}")
    with flood_of(lab, plan.GATEWAY_WAN):
        wait_for(lambda: inline.metric(INTERCEPTED) > QUERIES, "queries to be intercepted")
        assert_neighbours_are_served(lab, plan.GATEWAY_WAN)
