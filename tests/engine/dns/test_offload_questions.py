"""When an intercepted question goes to the BPF program, and for how long."""

from ipaddress import ip_network

import pytest

from inline.engine.leases import Action, Count
from inline.wire.address import address_of
from tests.packets import CLIENT, SERVER, nxdomain, query, response
from tests.script import ACCEPT, Script, ms, rules_of, sec, service

RULES = 'xdp.interfaces = ["wan"]\n[dns]\nresponses_per_second = 5\n'


def flooded(toml=RULES, queries=200):
    script = Script(toml, live=True)
    for _ in range(queries):
        if script.judge(0, query()) == ACCEPT:
            script.judge(0, response())
    script.lease = next((each.lease for each in script.engine.leases.held(Action.ANSWER_QUERIES)), None)
    return script


def asked(script):
    return [each for each in script.engine.leases.take_unsent() if each.action is Action.ANSWER_QUERIES]


def count(script, now, packets):
    script.wait_until(now)
    script.engine.charge(Count(script.lease, packets, 60 * packets), now)


def test_it_gets_the_query_and_a_slip_of_the_same_size():
    [update] = asked(flooded())
    what = update.answer
    assert (update.match, update.seconds) == (
        service(SERVER, 53, 17)._replace(source=ip_network("192.0.2.0/24")),
        2,
    )
    assert (what.one_in, bytes.fromhex(what.query)) == (2, query()[28:])
    assert bytes.fromhex(what.slip)[2] & 0x82 == 0x82 and len(what.slip) == len(what.query)


@pytest.mark.parametrize(
    "more", ["window = 2", "all_per_second = 9999", "nxdomain_surge_per_second = 50", "offload = false"]
)
def test_the_worker_keeps_it_if_the_debt_may_end_or_another_limit_counts_it(more):
    assert asked(flooded(RULES + more)) == []


def test_the_worker_keeps_a_light_flood():
    assert asked(flooded(queries=100)) == []


def test_a_flood_must_be_far_beyond_what_is_tolerated():
    assert asked(flooded(RULES + "slip_by = 'client'", queries=190)) == []
    assert len(asked(flooded(RULES + "slip_by = 'client'", queries=210))) == 1


def test_its_counts_keep_the_account_in_debt_and_renew_the_lease_while_responses_are_limited():
    script = flooded()
    for second in range(1, 40):
        assert script.judge(sec(second), response()) != ACCEPT
        count(script, sec(second) + ms(1), 1000)
    assert len(asked(script)) == 40
    assert script.metric("inline_dns_intercepted_queries_total") > 39_000
    [episode] = script.engine.journal.history.about(address_of(CLIENT))
    assert episode.packets > 39_000


def test_the_lease_ends_as_soon_as_the_answer_has_changed():
    script = flooded()
    assert script.judge(ms(1), response("other.example.test")) == ACCEPT
    assert [each.seconds for each in asked(script)] == [2]
    assert script.judge(ms(2), nxdomain("www.example.test")) == ACCEPT
    count(script, ms(3), 1000)
    assert [each.seconds for each in asked(script)] == [0]


def test_the_lease_is_not_renewed_once_the_server_is_silent():
    script = flooded()
    count(script, sec(1), 1000)
    asked(script)
    count(script, sec(2), 1000)
    assert asked(script) == []


def test_a_reload_takes_it_back():
    script = flooded()
    script.engine.apply(rules_of(RULES))
    assert [each.seconds for each in asked(script)] == [2, 0]
