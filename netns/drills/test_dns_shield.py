"""Keeping floods away from the protected hosts themselves."""

import dns.flags
import dns.message
import dns.rcode
import pytest

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood, Link, send
from inline.lab.stamp import udp
from inline.lab.traffic import messages
from netns import forged
from netns.lookups import BYSTANDER, NEIGHBOUR, ask, look_up
from netns.servers import SLOW_CAPACITY, dig, start_bind, start_knot, start_slow_bind, start_unbound
from netns.victim import SHIPPED


@pytest.mark.parametrize("behind_dnat", [False, True], ids=["routed", "dnat"])
def test_random_names_from_everywhere_stop_at_the_gateway(lab, run_inline, behind_dnat):
    start_bind(lab.server)
    public = lab.dnat(53) if behind_dnat else plan.SERVER
    inline = run_inline("dns = { nxdomain_surge_per_second = 50 }\ntcp = {}")
    assert ask(lab.client, "www.example.test", "A", BYSTANDER.v4, public.v4).answer
    families = [forged.queries(2000, "????????.example.test", "A", server) for server in public]
    queries = [query for pair in zip(*families, strict=True) for query in pair]

    def stopped():
        return inline.metric("inline_verdicts_total", reason="dns_nxdomain_surge")

    with Flood(lab.client, queries, rate=500, seconds=100):
        wait_for(stopped, "the surge to be noticed")
        with Link(lab.server) as tap:
            enough = stopped() + 1000
            wait_for(lambda: stopped() > enough, "more of the flood")
            arrived = tap.take()
            assert not [packet for packet in arrived if b"example" in packet]
            assert bool(arrived) == behind_dnat  # the emptied queries, which only NAT needs

        for version in (4, 6):
            stranger, server = NEIGHBOUR.of(version), public.of(version)
            assert ask(lab.client, "www.example.test", "A", stranger, server).answer
            # A connected socket takes the reply only if it comes from the address that was asked.
            reply = ask(lab.client, "HoSt7.example.test", "A", stranger, server)
            assert reply.flags & dns.flags.TC
            assert (reply.question[0].name.labels[0], reply.edns) == (b"HoSt7", 0)

            printed = dig(lab.client, "-b", stranger, f"host{version}.example.test", server=server)
            assert "Truncated, retrying in TCP mode" in printed
            assert "ANSWER: 1" in printed

            def is_trusted(stranger=stranger, server=server):
                return (
                    ask(lab.client, "typo.example.test", "A", stranger, server).rcode() == dns.rcode.NXDOMAIN
                )

            wait_for(is_trusted, "the handshake to vouch for the client")


def test_random_names_that_a_server_cannot_keep_up_with_are_stopped_unasked(lab, run_inline):
    start_slow_bind(lab.server)
    for chain in ("FORWARD", "OUTPUT"):
        lab.gateway.iptables(f"-P {chain} DROP")
        lab.gateway.iptables(f"-A {chain} -m conntrack --ctstate DNAT -j ACCEPT")
    lab.gateway.iptables("-A OUTPUT -o lo -j ACCEPT")
    public, inline = lab.dnat(53).v4, run_inline(SHIPPED)
    assert ask(lab.client, "www.example.test", "A", BYSTANDER.v4, public).answer
    strangers = [f"198.18.{network}.7" for network in range(40)]
    queries = forged.queries(4000, "????????.example.test", "A", public)
    with Flood(lab.client, queries, rate=4 * SLOW_CAPACITY, seconds=100):
        wait_for(lambda: inline.metric("inline_verdicts_total", reason="dns_nxdomain_surge"), "the surge")
        habits = {"rate": 50, "tries": 2, "timeout": 1}
        assert look_up(lab.client, strangers, "www.example.test", "A", public, **habits) == 40
        assert look_up(lab.client, strangers, "host{}.example.test", "A", public, follow=True, **habits) == 40
        [attack] = wait_for(lambda: inline.json("status")["attacks"], "the attack to be named")
    assert (attack["kind"], attack["target"]) == ("nxdomain_surge", "example.test")


def test_a_reflection_at_an_exempt_prefix_is_named(lab, run_inline):
    start_bind(lab.server)
    inline = run_inline("dns = { responses_per_second = 5, exempt = ['198.19.0.0/24'] }")
    queries = forged.queries(100, "large.example.test", "TXT", sources="198.19.0.0/24")
    with Flood(lab.client, queries, rate=400, seconds=100):
        [attack] = wait_for(lambda: inline.json("status")["attacks"], "the attack to be named")
        assert "NOT STOPPED: it is in dns.exempt" in str(attack)
    assert inline.metric("inline_verdicts_total", verdict="accept") == inline.metric("inline_verdicts_total")


@pytest.mark.long
@pytest.mark.parametrize("dnssec", [False, True])
def test_a_surge_starts_at_a_server_that_signs_on_the_fly(lab, run_inline, dnssec):
    start_knot(lab.server, signs_online=True)
    inline = run_inline("dns.nxdomain_surge_per_second = 10")
    assert (
        ask(lab.client, "typo.example.test", "A", BYSTANDER.v4, want_dnssec=True).rcode() == dns.rcode.NOERROR
    )
    send(lab.client, forged.queries(200, "????????.example.test", dnssec=dnssec), rate=100)
    wait_for(lambda: inline.metric("inline_verdicts_total", reason="dns_nxdomain_surge") >= 170, "the surge")


def test_a_protected_resolver_gets_its_answers_and_none_that_it_did_not_ask_for(lab, run_inline):
    start_bind(lab.client)
    start_unbound(lab.server, plan.SERVER.v4, upstream=plan.CLIENT.v4)
    inline = run_inline("dns = { drop_unsolicited = true, responses_per_second = 1 }")
    response = messages.Question(1, "large.example.test", messages.TXT).response(messages.LARGE)
    sources = ("198.19.0.1", "2001:db8:8000::1")
    reflected = [
        udp((source, 53), (host, 4444), response) for source, host in zip(sources, plan.SERVER, strict=True)
    ]

    with Link(lab.server) as tap:
        send(lab.client, reflected * 100, rate=2000)
        wait_for(lambda: inline.metric("inline_verdicts_total", reason="dns_unsolicited") == 200, "the drops")
        assert not tap.take()

    for number in range(20):
        reply = ask(lab.server, f"host{number}.example.test", "A", "127.0.0.1", "127.0.0.1")
        assert reply.answer[0][0].address == f"198.18.0.{number + 1}"
    for upstream, host in zip(plan.CLIENT, plan.SERVER, strict=True):
        assert len(ask(lab.server, "huge.example.test", "TXT", host, upstream).answer[0]) == 15


def test_a_reflection_that_the_dns_guard_stops_brings_no_ration(lab, run_inline):
    start_bind(lab.server)
    inline, site = run_inline(SHIPPED), [f"198.18.1.{1 + n % 50}" for n in range(180)]
    queries = forged.queries(4000, "large.example.test", "TXT", sources="198.19.0.0/24")
    assert ask(lab.client, "www.example.test", "A", site[0]).answer
    with Flood(lab.client, queries, rate=1500, seconds=30):
        assert look_up(lab.client, site, "host{}.example.test", "A", rate=60, follow=True) == len(site)
    assert [each["kind"] for each in inline.json("attacks")] == ["dns_flood"]
