"""Under the shipped rules, a client that is somewhat over a limit gets a slip at worst, and is no attack."""

from collections import Counter
from pathlib import Path

import dns.tsig
import pytest

from inline.engine.events import PROVEN_CLIENT, PeerUpdate
from inline.lab.stamp import udp
from inline.wire.address import address_of
from tests.packets import CLIENT, SERVER, SOA, datagram, nodata, nxdomain, query, reply, response
from tests.script import ACCEPT, Script, drop, reported, sec, slip

SHIPPED = (Path(__file__).parents[3] / "rules.toml").read_text()
SHIPPED = SHIPPED.replace("servers = []", 'servers = ["198.51.100.0/24"]').partition("[tcp]")[0]
LARGE = {"qtype": "TXT", "answer": [f"@ TXT {'x' * 250} {'y' * 250} {'z' * 57}####"]}


def steady(script, packet, rate, seconds=range(3)):
    """Returns the verdicts of the last second. Each packet has its own number in place of any `####`."""
    for second in seconds:
        packets = (packet.replace(b"####", b"%04d" % number) for number in range(rate))
        verdicts = Counter(script.judge(sec(second + n / rate), each) for n, each in enumerate(packets))
    return verdicts


def attacks(script):
    return [each.detail for each in script.engine.journal.take_events() if each.what == "attack_started"]


@pytest.mark.parametrize(
    ("packet", "limit", "reason"),
    [
        (response(), 20, "dns_response_rate"),
        (nodata("www.example.test"), 20, "dns_nodata_rate"),
        (nxdomain("####.example.test"), 20, "dns_nxdomain_rate"),
        (response("####.sub.test", authority=["sub.test. NS ns.test."]), 20, "dns_referral_rate"),
        (response(rcode="SERVFAIL"), 20, "dns_error_rate"),
        (response("####.example.test"), 100, "dns_same_answer_rate"),
        (nodata("####.example.test", authority=[SOA]), 200, "dns_zone_nodata_rate"),
        (response("####.example.test", **LARGE), 156, "dns_byte_rate"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.parametrize("factor", [1.3, 3])
def test_it_keeps_its_allowance_and_the_rest_slips(packet, limit, reason, factor):
    script, rate = Script(SHIPPED), int(limit * factor)
    assert steady(script, packet, rate) == {ACCEPT: limit, slip(reason): rate - limit}
    assert attacks(script) == []


def test_beyond_ten_times_the_limit_it_is_a_flood_that_gets_nothing_whole():
    script = Script(SHIPPED)
    assert steady(script, response(), 200) == {ACCEPT: 20, slip("dns_response_rate"): 180}
    assert attacks(script) == []
    flooded = steady(script, response(), 400, range(3, 5))
    assert flooded == {slip("dns_response_rate"): 200, drop("dns_response_rate"): 200}
    assert len(attacks(script)) == 1


def test_a_forged_pulse_leaves_no_lasting_debt_to_a_prefix_that_is_over_its_limit():
    script = Script(SHIPPED)
    steady(script, response(), 1000, range(1))
    assert steady(script, response(), 30, range(1, 7)) == {ACCEPT: 20, slip("dns_response_rate"): 10}


@pytest.mark.parametrize(
    ("rate", "cookie", "dropped", "named"), [(400, None, 0, 0), (800, None, 0, 1), (400, bytes(24), 200, 1)]
)
def test_a_proven_resolver_loses_nothing_in_debt_unless_its_slips_would_amplify(rate, cookie, dropped, named):
    script = Script(SHIPPED)
    script.engine.receive(PeerUpdate(PROVEN_CLIENT, address_of(CLIENT)), 0)
    assert steady(script, response(cookie=cookie), rate)[drop("dns_response_rate")] == dropped
    assert len(attacks(script)) == named


@pytest.mark.parametrize(("are_proven", "named"), [(False, 1), (True, 0)])
def test_many_prefixes_that_are_each_somewhat_over_are_an_attack_unless_they_have_used_tcp(are_proven, named):
    script, wire = Script(SHIPPED), reply().to_wire()
    clients = [f"198.18.{number}.1" for number in range(20)]
    for client in clients * are_proven:
        script.engine.receive(PeerUpdate(PROVEN_CLIENT, address_of(client)), 0)
    verdicts = Counter(script.judge(0, udp((SERVER, 53), (each, 4000), wire)) for each in clients * 60)
    assert verdicts == {ACCEPT: 400, slip("dns_response_rate"): 800}
    assert len(attacks(script)) == named


def test_what_cannot_slip_passes_if_it_is_signed_or_small():
    signed = reply(**LARGE)
    signed.use_tsig(dns.tsig.Key("key.", b"secret"))
    for packet in (datagram(SERVER, CLIENT, signed.to_wire()), response(None, rcode="FORMERR")):
        assert steady(Script(SHIPPED), packet, 60) == {ACCEPT: 60}
    unreadable = datagram(SERVER, CLIENT, reply(**LARGE).to_wire()[:-1])
    assert steady(Script(SHIPPED), unreadable, 60) == {ACCEPT: 20, drop("dns_error_rate"): 40}


def test_report_only_counts_the_same_and_names_no_attack():
    script = Script(SHIPPED.replace("report_only = false", "report_only = true"))
    assert steady(script, response(), 100) == {ACCEPT: 20, reported("dns_response_rate"): 80}
    assert attacks(script) == []


MAIL_SERVER = "198.51.100.25"


@pytest.mark.parametrize("rules", [SHIPPED, "dns.all_per_second = 50"], ids=["shipped", "a total"])
def test_a_protected_host_is_no_victim_of_our_own_name_server(rules):
    script = Script(rules)
    assert steady(script, nxdomain("####.example.test", client=MAIL_SERVER), 600, range(2)) == {ACCEPT: 600}
    assert steady(script, response(client=MAIL_SERVER, **LARGE), 200, [2]) == {ACCEPT: 200}
    assert attacks(script) == []


def test_a_reflection_in_a_protected_hosts_name_only_slips():
    script = Script(SHIPPED)
    assert steady(script, response(client=MAIL_SERVER, **LARGE), 500) == {slip("dns_own_host_rate"): 500}
    assert attacks(script) == ["dns_own_host_rate, aimed at the victim 198.51.100.0/24"]


def test_a_protected_hosts_query_is_not_intercepted_with_its_neighbours():
    script = Script(SHIPPED.replace('"198.51.100.0/24"', f'"{SERVER}", "{MAIL_SERVER}"'), live=True)
    steady(script, response(client="198.51.100.9"), 400, range(1))
    assert script.judge(sec(0.999), query(client="198.51.100.9")) != ACCEPT
    assert script.judge(sec(0.999), query(client=MAIL_SERVER)) == ACCEPT


def test_a_catch_all_among_the_servers_spares_nobody():
    script = Script(SHIPPED.replace("198.51.100.0/24", "0.0.0.0/0"))
    assert steady(script, response(), 30) == {ACCEPT: 20, slip("dns_response_rate"): 10}
