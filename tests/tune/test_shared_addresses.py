"""Prefixes that hold many real clients: a resolver's, a translator's, and a whole busy network."""

import pytest

from inline.lab.stamp import udp
from tests.packets import SERVER, SERVER6, query, reply, response
from tests.tune.traffic import SMALL_DNS, Tuned, capture, steady

LARGE = {"qtype": "TXT", "answer": [f"@ TXT {'x' * 250} {'y' * 250} {'z' * 250}"]}


def office(folder, client, **answer):
    """A quiet neighbour for a minute, and an office that asks for one name 150 times a second for 10 s."""
    neighbour = [query(client="203.0.113.9"), response(client="203.0.113.9")]
    quiet = (steady(packet, 1, 60) for packet in neighbour)
    return capture(folder, *quiet, steady(response(client=client, **answer), 150, 10, start=20))


def test_a_resolvers_clients_at_private_addresses_are_exempted(tmp_path):
    tuned = Tuned(office(tmp_path, "10.1.2.3", flags="RA"), SMALL_DNS + "exempt = ['192.0.2.1']\n")
    assert [str(each) for each in tuned.rules.dns.exempt] == ["192.0.2.1/32", "10.1.2.0/24"]
    assert (tuned.json["recursive_resolvers"], tuned.json["left_out"]) == ([SERVER], [])
    assert tuned.values["dns.responses_per_second"] == 20
    assert "dns.exempt: 10.1.2.0/24" in tuned.json["warnings"][-1]
    assert Tuned(tmp_path / "in.pcap", tuned.text).rules == tuned.rules


def test_those_at_public_addresses_are_fitted(tmp_path):
    tuned = Tuned(office(tmp_path, "198.18.1.1", flags="RA"))
    assert (tuned.rules.dns.exempt, tuned.json["left_out"]) == ((), [])
    assert tuned.values["dns.responses_per_second"] == 500
    assert "recursive resolver" in tuned.json["warnings"][-1]


@pytest.mark.parametrize("answer", [{}, {"flags": "RA", **LARGE}], ids=["authoritative", "large answers"])
def test_a_reflection_is_still_an_attack(tmp_path, answer):
    tuned = Tuned(office(tmp_path, "10.1.2.3", **answer))
    assert [each["networks"] for each in tuned.json["left_out"]] == [["10.1.2.0/24"]]
    assert (tuned.rules.dns.exempt, tuned.json["recursive_resolvers"]) == ((), [])


def test_translated_clients_are_measured_one_network_at_a_time(tmp_path):
    wire = reply().to_wire()
    answers = [udp((SERVER6, 53), (f"64:ff9b::198.18.{n}.1", 4000), wire) for n in range(50)]
    tuned = Tuned(capture(tmp_path, *(steady(each, 2) for each in answers)))
    nearest = tuned.limits["dns.responses_per_second"]["nearest"][0]
    assert (nearest["peak"], nearest["network"].endswith(".0/24")) == (2, True)


def test_the_wide_factor_grows_for_a_network_that_needs_it(tmp_path):
    wire = reply(**LARGE).to_wire()
    answers = [udp((SERVER, 53), (f"198.18.{n}.1", 4000), wire) for n in range(100)]
    tuned = Tuned(capture(tmp_path, *(steady(each, 5) for each in answers)))
    assert (tuned.rules.dns.wide_factor, tuned.json["check"]["lost"]) == (64, 0)
