import random
import tracemalloc

import pytest

from inline.decisions import table as table_module
from inline.decisions.index import DecisionIndex
from inline.decisions.prefix import Prefix
from inline.decisions.record import Record
from inline.decisions.safeguards import Safeguards
from inline.decisions.table import DecisionTable
from inline.rules.load import parse_rules
from tests.decisions.builders import NOW, automatic, manual, summary

ME = "203.0.113.7"
RULES = """
gateway.servers = ["198.51.100.0/24", "2001:db8:53::53"]
decisions.allow = ["203.0.113.128/25"]
"""
GATEWAY = [Prefix.parse(address) for address in ("192.0.2.1", "2001:db8:1::1", "127.0.0.1")]


def table_with(rules=RULES):
    parsed = parse_rules(rules)
    table = DecisionTable(parsed)
    table.apply(parsed, Safeguards(parsed, GATEWAY))
    return table


def from_afar(decision, now=NOW):
    return Record.after(None, decision, now)._replace(local=False)


@pytest.mark.parametrize("kind", ["challenge", "deny", "block"])
@pytest.mark.parametrize(
    ("address", "why"),
    [
        ("203.0.113.200", "allowed"),
        ("198.51.100.53", "protected_server"),
        ("198.0.0.0/8", "protected_server"),
        ("2001:db8:53::/64", "protected_server"),
        ("192.0.2.1", "gateway"),
        ("::ffff:192.0.2.1", "gateway"),
        ("2001:db8:1::/64", "gateway"),
    ],
)
def test_nothing_automatic_acts_against_our_own(kind, address, why):
    table = table_with()
    table.propose([automatic(kind, address)], NOW)
    table.merge([from_afar(automatic(kind, address))], NOW)
    assert (list(table.index), table.refusals) == ([], {why: 2})


def test_an_operators_allow_stops_automatic_decisions_while_it_lasts():
    table = table_with()
    table.propose([manual("allow", "203.0.113.0/25", 10)], NOW)
    assert not table.propose([automatic("block", ME)], NOW + 9).added
    assert table.propose([automatic("block", ME)], NOW + 10).added


def test_a_client_on_loopback_is_denied_but_never_blocked():
    table = table_with()
    table.propose([automatic("block", "127.0.0.1"), automatic("block", "::/64")], NOW)
    table.merge([from_afar(manual("block", "127.0.0.2"))], NOW)
    assert summary(table.index) == ["deny 127.0.0.1", "deny ::/64"]


def test_only_this_gateways_operator_can_act_against_its_servers():
    table = table_with()
    table.merge([from_afar(manual("block", "198.51.100.1"))], NOW)
    table.propose([manual("block", "198.51.100.2")], NOW)
    assert summary(table.index) == ["block 198.51.100.2"]


def test_new_rules_drop_the_automatic_decisions_that_they_would_have_refused():
    table = table_with("")
    table.propose([automatic("block", each) for each in (ME, "203.0.113.200", "198.51.100.9")], NOW)
    table.apply(parse_rules(RULES))
    changes = table.review(list(table.records), NOW)
    assert summary(changes.removed.values()) == ["block 198.51.100.9", "block 203.0.113.200"]
    assert summary(table.index) == [f"block {ME}"]


def test_a_repeat_renews_only_when_it_doubles_the_time_left():
    table = table_with()
    renewed = [
        at for at in range(120) if table.propose([automatic("block", ME, 100, NOW + at)], NOW + at).added
    ]
    assert renewed == [0, 50, 100]


def test_an_operator_can_shorten_a_decision_and_the_longer_never_returns():
    here, newcomer = table_with(), table_with()
    (long,) = here.propose([manual("block", ME, 1000)], NOW).written.values()
    (short,) = here.propose([manual("block", ME, 10)], NOW).written.values()
    for table in (here, newcomer):
        table.expire(NOW + 20)
        table.merge([short, long], NOW + 20)
        assert not list(table.index)


def test_a_removal_beats_a_decision_from_a_clock_that_is_ahead():
    here, there = table_with(), table_with()
    early = from_afar(automatic("block", ME), NOW + 60)
    for table in (here, there):
        table.merge([early], NOW)
    there.merge(here.withdraw([early.decision], NOW).written.values(), NOW)
    assert not list(there.index)


def test_addresses_sessions_and_removals_are_all_swept():
    table = table_with()
    table.propose(
        [automatic("deny", None, 5, session="abc"), manual("block", ME, 9), manual("deny", ME, 7)], NOW
    )
    table.withdraw([manual("deny", ME)], NOW)
    assert summary(table.expire(NOW + 5).removed.values()) == ["deny session abc"]
    assert summary(table.expire(NOW + 9).removed.values()) == [f"block {ME}"]
    assert not table.records


def test_a_flood_evicts_the_oldest_automatic_decisions_and_none_of_the_operators():
    table = table_with("decisions.max_automatic = 2")
    table.propose([manual("block", ME), *(automatic("deny", f"198.18.0.{host}") for host in range(5))], NOW)
    assert summary(table.index) == [f"block {ME}", "deny 198.18.0.3", "deny 198.18.0.4"]
    assert table.evictions == 3


def test_other_gateways_cannot_add_without_end(monkeypatch):
    monkeypatch.setattr(table_module, "MAX_BY_OPERATORS", 2)
    table = table_with()
    table.merge([from_afar(manual("block", f"198.18.0.{host}")) for host in range(5)], NOW)
    assert (len(table.records), table.refusals) == (2, {"full": 3})


def test_memory_stays_flat_under_a_flood():
    table = table_with("decisions.max_automatic = 50")
    tracemalloc.start()
    try:
        for number in range(3000):
            table.propose([automatic("block", Prefix(6, (1 << 125) + (number << 64), 64), 10**6)], NOW)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 300_000  # keeping them all takes over 2 MB


@pytest.mark.parametrize("seed", range(20))
def test_gateways_and_mirrors_agree_whatever_the_order(seed):
    chance = random.Random(seed)
    gateways, mirror, sent = [table_with() for _ in range(3)], DecisionIndex(parse_rules(RULES)), []

    def mirrored(gateway, changes):
        if gateway is gateways[0]:
            for decision in changes.removed.values():
                mirror.remove(decision)
            for decision in changes.added.values():
                mirror.add(decision)
        return [record._replace(local=False) for record in changes.written.values()]

    for step in range(60):
        now, gateway = NOW + step, chance.choice(gateways)
        make = chance.choice([manual, automatic])
        decision = make("block", f"198.18.0.{chance.randrange(3)}", chance.randrange(100, 200), now)
        mirrored(gateway, gateway.merge(chance.choices(sent, k=2) if sent else [], now))
        sent += mirrored(gateway, chance.choice([gateway.propose, gateway.withdraw])([decision], now))
    for gateway in gateways:
        mirrored(gateway, gateway.merge(chance.sample(sent * 2, 2 * len(sent)), NOW + 60))
    assert set(gateways[0].index) == set(gateways[1].index) == set(gateways[2].index) == set(mirror)
