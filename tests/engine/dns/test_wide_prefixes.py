"""A reflection that is spread over a whole network, under the limit of each prefix in it."""

from collections import Counter

import pytest

from inline.engine.events import PROVEN_CLIENT, PeerUpdate
from inline.lab.stamp import udp
from inline.wire.address import address_of
from tests.packets import reply, response, server_for
from tests.script import ACCEPT, Script, drop, reported, sec, slip

RULES = "[dns]\nresponses_per_second = 2\nslip = 0\n"
LARGE = {"qtype": "TXT", "answer": [f"@ TXT {'x' * 250} {'y' * 250}"]}
SLIPPED = slip("dns_wide_rate")
IN_THE_NETWORK = "198.19.200.9"


def spread(script, count, pattern="198.19.{}.1", at=0, name="large.example.test"):
    """One large response to each of so many prefixes, and the count of each verdict."""
    clients = [pattern.format(number) for number in range(count)]
    wires = (reply(name.format(number), **LARGE).to_wire() for number in range(count))
    packets = (udp((server_for(each), 53), (each, 4000), next(wires)) for each in clients)
    return Counter(script.judge(at, packet) for packet in packets)


def large(client):
    return response("large.example.test", client=client, **LARGE)


@pytest.mark.parametrize(
    ("pattern", "victim"),
    [
        ("198.19.{}.1", "198.19.0.0/16"),
        ("2001:db8:a{}::1", "2001:db8::/32"),
        ("64:ff9b::198.19.{}.1", "198.19.0.0/16"),
    ],
)
def test_a_network_gets_sixteen_times_the_allowance_and_then_only_slips(pattern, victim):
    script = Script(RULES + "all_per_second = 1")
    assert spread(script, 100, pattern) == {ACCEPT: 32, SLIPPED: 68}
    [attack] = script.engine.journal.attacks.values()
    assert attack.detail == f"dns_wide_rate, aimed at the victim {victim}"


@pytest.mark.parametrize(
    ("setting", "whole"), [("", 160), ("wildcards = ['example.test']", 32), ("bytes_per_second = 1300", 36)]
)
def test_so_do_the_accounts_for_floods_of_many_names(setting, whole):
    """Names with one answer get five times the allowance. 16 times 1,300 bytes hold 36 of 577 each."""
    assert spread(Script(RULES + setting), 200, name="n{:03}.example.test")[ACCEPT] == whole


def test_its_real_clients_keep_all_but_the_flooded_answer_and_get_that_once_proven():
    script = Script(RULES)
    spread(script, 100)
    script.play(
        (0, response(client=IN_THE_NETWORK), ACCEPT),
        (0, response("other.example.test", client=IN_THE_NETWORK, **LARGE), ACCEPT),
        (0, large("198.18.0.1"), ACCEPT),
        (0, large(IN_THE_NETWORK), SLIPPED),
    )
    script.engine.receive(PeerUpdate(PROVEN_CLIENT, address_of(IN_THE_NETWORK)), 0)
    script.play((0, large(IN_THE_NETWORK), ACCEPT), (sec(2), large("198.19.201.1"), ACCEPT))
    [episode] = script.engine.journal.history.about(address_of("198.19.255.255"))
    assert (episode.network, episode.rule, episode.limit) == ("198.19.0.0/16", "dns.wide_factor", 32)


@pytest.mark.parametrize("workers", [1, 32])
def test_a_flood_on_one_prefix_does_not_touch_its_neighbours(workers):
    flood = [(0, large("198.19.0.1"), ACCEPT)] * 2 + [
        (0, large("198.19.0.1"), drop("dns_response_rate"))
    ] * 99
    Script(RULES, workers=workers).play(*flood, (0, large(IN_THE_NETWORK), ACCEPT))


def test_small_answers_are_never_charged():
    Script(RULES).play(*((0, response(client=f"198.19.{number}.1"), ACCEPT) for number in range(100)))


def test_workers_share_the_allowance():
    assert spread(Script(RULES, workers=4), 25)[ACCEPT] == 8


@pytest.mark.parametrize(
    ("setting", "verdicts"),
    [
        ("wide_factor = 0", {ACCEPT: 50}),
        ("zone = [{ names = ['example.test'], wide_factor = 20 }]", {ACCEPT: 40, SLIPPED: 10}),
        ("report_only = true", {ACCEPT: 32, reported("dns_wide_rate"): 18}),
    ],
)
def test_the_settings(setting, verdicts):
    assert spread(Script(RULES + setting), 50) == verdicts
