import pytest

from inline.engine.leases import Action, Count, Lease
from tests.packets import CLIENT6, query, response
from tests.script import ACCEPT, Script, drop, from_prefix, rules_of, sec, to_prefix

ALL = "[dns]\nall_per_second = 10\n"


def updates_after_a_flood(toml, packet, live=True):
    script = Script(toml, live=live)
    for _ in range(1000):
        script.judge(0, packet)
    return script, [
        each for each in script.engine.leases.take_unsent() if each.action is not Action.QUEUE_QUERIES
    ]


@pytest.mark.parametrize(
    ("toml", "packet", "update"),
    [
        (ALL, response(), Lease(Action.DROP_RESPONSES, to_prefix("192.0.2.0/24"), 3)),
        (ALL + "window = 2", response(), Lease(Action.DROP_RESPONSES, to_prefix("192.0.2.0/24"), 1)),
        (
            "[dns]\nrequests_per_second = 10",
            query(client=CLIENT6),
            Lease(Action.DROP_QUERIES, from_prefix("2001:db8:1::/56"), 3),
        ),
    ],
    ids=["responses", "no longer than the debt", "queries"],
)
def test_a_prefix_deep_in_debt_goes_to_the_kernel_once(toml, packet, update):
    assert updates_after_a_flood(toml, packet)[1] == [update]


@pytest.mark.parametrize(
    "toml",
    [
        ALL + "report_only = true",
        ALL + "offload = false",
        ALL + "window = 1",
        ALL + "[[dns.zone]]\nnames = ['other.test']\nall_per_second = 0",
        ALL + "[decisions]\nallow = ['192.0.2.7']",
        "[dns]\nall_per_second = 600",
        "[dns]\nresponses_per_second = 10",
    ],
)
def test_nothing_goes_to_the_kernel_unless_every_packet_would_be_dropped(toml):
    assert updates_after_a_flood(toml, response())[1] == []


def test_what_the_kernel_dropped_is_charged_back_and_renews_the_entry():
    script, [update] = updates_after_a_flood(ALL, response())
    for second in range(1, 30):
        script.wait_until(sec(second))
        script.engine.charge(Count(update, 1000, 64_000), sec(second))
        assert script.engine.leases.take_unsent() == [update]
    assert script.metric("inline_dns_offloaded_packets_total") == 29_000
    script.play((sec(35), response(), drop("dns_all_rate")), (sec(51), response(), ACCEPT))


def test_new_rules_take_the_entries_back():
    script, [update] = updates_after_a_flood(ALL, response())
    script.engine.apply(rules_of(ALL + "report_only = true"))
    assert script.engine.leases.take_unsent() == [update._replace(seconds=0)]
