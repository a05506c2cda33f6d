"""What the record of attacks says about DNS floods."""

import pytest

from inline.attacks.merger import Merger
from inline.lab.stamp import udp
from tests.packets import SERVER, SERVER6, datagram, nxdomain, query, reply, response
from tests.script import ACCEPT, Script, ms, sec

TEN = "[dns]\nresponses_per_second = 10\n"


def attacks_in(rules, packets, rate=200):
    """The packets start at 5 s, and are followed by enough quiet for every attack to end."""
    script, merger = Script(rules), Merger()
    for number, packet in enumerate(packets):
        script.judge(sec(5) + ms(1000 * number / rate), packet)
    script.wait_until(sec(30))
    assert not script.engine.journal.attacks
    merger.receive("", script.engine.journal.take_attack_reports(sec(30)), sec(30))
    return [change.attack for change in merger.tick(sec(30))]


def test_a_reflection_has_its_true_times_and_names_its_victim_in_each_family():
    pair = [response(client="198.19.0.1"), response(client="2001:db8:8000::1")]
    attacks = attacks_in(TEN, pair * 300)
    assert [(each.target, each.vectors[0].detail) for each in attacks] == [
        (SERVER, "dns_response_rate, aimed at the victim 198.19.0.0/24"),
        (SERVER6, "dns_response_rate, aimed at the victim 2001:db8:8000::/56"),
    ]
    record = attacks[0].to_json()
    assert (record["started"], record["ended"], record["dropped"]) == (5.1, 7.99, 290)


@pytest.mark.parametrize(
    ("rules", "packet", "name", "role"),
    [
        ("dns.requests_per_second = 10", query(), "DNS query flood", "in the name of"),
        (
            "dns.drop_unsolicited = true",
            datagram("192.0.2.7", SERVER, reply().to_wire()),
            "DNS reflection",
            "reflected by",
        ),
    ],
    ids=["queries", "unsolicited"],
)
def test_other_floods_do_not_call_their_sources_victims(rules, packet, name, role):
    [attack] = attacks_in(rules, [packet] * 100)
    assert (attack.target, attack.vectors[0].name) == (SERVER, name)
    assert attack.vectors[0].detail.endswith(f"{role} 192.0.2.0/24")


def test_a_flood_spread_over_many_servers_is_one_attack():
    wire = reply().to_wire()
    carpet = [udp((f"198.51.100.{host}", 53), ("198.19.0.1", 4000), wire) for host in range(256)]
    [attack] = attacks_in(TEN, carpet * 2)
    assert attack.target.startswith("198.51.100.0/")


def test_a_noisy_client_is_no_attack_and_no_part_of_one():
    noise = response(server="198.51.100.54", client="203.0.113.1")
    assert attacks_in(TEN, [noise] * 120, rate=40) == []
    [attack] = attacks_in(TEN, ([response()] * 9 + [noise]) * 60)
    assert attack.target == SERVER


def test_a_surge_is_an_attack_on_its_zone():
    packets = [nxdomain("a.example.test")] * 10 + [query("b.example.test")] * 90
    [attack] = attacks_in("dns.nxdomain_surge_per_second = 10", packets)
    record = attack.to_json()
    assert (record["target"], record["packets"], record["dropped"]) == ("example.test", 100, 90)


def test_the_figures_count_the_missing_names_that_passed_too():
    wire = nxdomain("a.example.test")[28:]
    heavy = [udp((SERVER, 53), ("198.19.0.1", 4000), wire)] * 2
    light = [udp((SERVER, 53), (f"198.18.{network}.1", 4000), wire) for network in range(250)]
    honest = [udp((SERVER, 53), (f"203.0.{network}.1", 4000), response()[28:]) for network in range(250)]
    mixed = [packet for each in zip(light, honest, strict=True) for packet in (*heavy, *each)]
    [attack] = attacks_in(TEN, mixed * 3, rate=1000)
    record = attack.to_json()
    # The first ten of the heavy prefix, and the five light ones among them, came before any suspicion.
    assert record["packets"] == 2250 - 15
    # The server had to answer every one, and so was spared nothing.
    assert record["dropped"] == 0 and "NOT STOPPED" in record["detail"]
    assert attack.vectors[0].name == "DNS queries for missing names"


@pytest.mark.parametrize(
    ("client", "size", "rate", "is_named"),
    [
        ("203.0.113.1", 250, 400, True),
        ("203.0.113.1", 250, 100, False),
        ("203.0.113.1", 100, 400, False),
        ("203.0.113.200", 250, 400, False),
    ],
    ids=["a reflection", "ten times the limit", "smaller answers", "allowed"],
)
def test_a_reflection_at_an_exempt_prefix_passes_and_is_named(client, size, rate, is_named):
    rules = TEN + "exempt = ['203.0.113.0/24']\n[decisions]\nallow = ['203.0.113.200']"
    packet = response(qtype="TXT", answer=[f"@ TXT {'x' * size} {'y' * size}"], client=client)
    Script(rules).play(*[(0, packet, ACCEPT)] * rate)
    attacks = attacks_in(rules, [packet] * 2 * rate, rate)
    detail = "dns_exempt_rate, aimed at the victim 203.0.113.0/24; NOT STOPPED: it is in dns.exempt"
    assert [each.vectors[0].detail for each in attacks] == [detail] * is_named
    records = [each.to_json() for each in attacks]
    assert [(each["packets"], each["dropped"]) for each in records] == [(700, 0)] * is_named
