"""Servers that differ get a `[[host]]`, and the tables that the rules have are kept."""

from ipaddress import ip_network

import pytest

from inline.lab.stamp import echo_request
from tests.packets import CLIENT, SERVER, query, response
from tests.tune.traffic import SMALL_DNS, Tuned, capture, steady

RESOLVER = "198.51.100.54"
BASE = "gateway.servers = ['198.51.100.0/24']\n" + SMALL_DNS
ACME = f"[[host]]\nname = 'acme'  # since May\naddresses = ['{RESOLVER}']\n"


def pair(folder, client, rate=150, **answer):
    """A quiet authoritative server, and a busy one beside it."""
    quiet = [steady(packet, 2, 3) for packet in (query(), response(), query(server=RESOLVER, client=client))]
    return capture(folder, *quiet, steady(response(client=client, server=RESOLVER, **answer), rate, 2))


def test_a_resolver_beside_an_authoritative_server_has_its_own_exemptions(tmp_path):
    path = pair(tmp_path, "10.1.2.3", flags="RA")
    tuned = Tuned(path, SMALL_DNS)
    [host] = tuned.rules.host
    assert (host.name, host.addresses) == ("resolver", (ip_network(RESOLVER),))
    assert (host.changes("dns"), tuned.rules.dns.exempt) == ({"exempt": (ip_network("10.1.2.0/24"),)}, ())
    assert (tuned.values["dns.responses_per_second"], tuned.tuning.lost) == (20, 0)
    assert Tuned(path, tuned.text).text == tuned.text


def test_its_public_clients_raise_its_own_limits_alone(tmp_path):
    tuned = Tuned(pair(tmp_path, "198.18.1.1", flags="RA"), BASE)
    own = tuned.rules.host[0].dns.responses_per_second
    assert (own, tuned.rules.dns.responses_per_second, tuned.tuning.lost) == (500, 20, 0)
    assert {"key": "dns.responses_per_second", "host": "resolver", "value": 500} in [
        {key: each[key] for key in ("key", "host", "value")} for each in tuned.json["limits"]
    ]


def test_a_server_that_is_sent_far_more_raises_its_own_threshold_alone(tmp_path):
    pings = steady(echo_request(CLIENT, RESOLVER, bytes(10)), 900)
    tuned = Tuned(capture(tmp_path, steady(query(), 2), steady(response(), 2), pings), BASE)
    [host] = tuned.rules.host
    assert (host.name, host.floods.packets_per_second) == ("host-198-51-100-54", 3000)
    assert (tuned.rules.floods.packets_per_second, tuned.tuning.lost) == (2000, 0)
    assert "in a [[host]]: host-198-51-100-54." in tuned.text


def test_a_customers_network_is_not_split_for_one_server_in_it(tmp_path):
    table = ACME.replace(RESOLVER, "198.51.100.54/31")
    tuned = Tuned(pair(tmp_path, "10.1.2.3", 30, flags="RA"), BASE + table)
    [host] = tuned.rules.host
    assert (host.addresses, host.dns.exempt) == (
        (ip_network("198.51.100.54/31"),),
        (ip_network("10.1.2.0/24"),),
    )
    assert tuned.rules.gateway.servers == (ip_network("198.51.100.0/24"),)


def test_a_customers_table_is_kept_and_its_traffic_loosens_nobody_else(tmp_path):
    table = ACME + "report_only = true\ndns.responses_per_second = 50\n"
    tuned = Tuned(pair(tmp_path, "198.18.1.1", 40), SMALL_DNS + table)
    assert table in tuned.text
    assert tuned.rules.gateway.servers == (ip_network(RESOLVER), ip_network(SERVER))
    assert (tuned.rules.dns.responses_per_second, tuned.tuning.lost) == (20, 0)


@pytest.mark.parametrize(
    "keys",
    [
        "dns.responses-per-second = 5\n",
        "dns = { responses_per_second = 5 }\n",
        "[host.dns]\nresponses_per_second = 5\n",
    ],
)
def test_a_hosts_limit_is_raised_where_ordinary_traffic_would_meet_it(tmp_path, keys):
    tuned = Tuned(pair(tmp_path, "198.18.1.1", 10, flags="RA"), BASE + ACME + keys)
    [host] = tuned.rules.host
    assert (host.dns.responses_per_second, host.dns.nodata_per_second, tuned.tuning.lost) == (30, 20, 0)
    assert "# since May" in tuned.text


def test_a_host_without_limits_gets_none(tmp_path):
    tuned = Tuned(pair(tmp_path, "198.18.1.1", 30), BASE + ACME + "dns.responses_per_second = 0\n")
    assert set(tuned.rules.host[0].changes("dns").values()) == {0}
    assert tuned.rules.host[0].dns.bytes_per_second == 0 < tuned.rules.dns.bytes_per_second
