import pytest

from inline.engine.events import SetUpdate
from tests.packets import CLIENT6, query, response
from tests.script import ACCEPT, Script, drop, rules_of, sec

ALL = "[dns]\nall_per_second = 10\n"


def orders_after_a_flood(toml, packet, live=True):
    script = Script(toml, live=live)
    for _ in range(1000):
        script.judge(0, packet)
    return script, script.engine.journal.take_set_updates()


@pytest.mark.parametrize(
    ("toml", "packet", "order"),
    [
        (ALL, response(), SetUpdate("inline-dns-to4", "192.0.2.0/24", 3)),
        (ALL + "window = 2", response(), SetUpdate("inline-dns-to4", "192.0.2.0/24", 1)),
        (
            "[dns]\nrequests_per_second = 10",
            query(client=CLIENT6),
            SetUpdate("inline-dns-from6", "2001:db8:1::/56", 3),
        ),
    ],
    ids=["responses", "no longer than the debt", "queries"],
)
def test_a_prefix_deep_in_debt_goes_to_the_kernel_once(toml, packet, order):
    assert orders_after_a_flood(toml, packet)[1] == [order]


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
    assert orders_after_a_flood(toml, response())[1] == []


def test_what_the_kernel_dropped_is_charged_back_and_renews_the_entry():
    script, [order] = orders_after_a_flood(ALL, response())
    for second in range(1, 30):
        script.wait_until(sec(second))
        script.engine.charge(order.ipset, order.member, 1000, sec(second))
        assert script.engine.journal.take_set_updates() == [order]
    assert script.metric("inline_dns_offloaded_packets_total") == 29_000
    script.play((sec(35), response(), drop("dns_all_rate")), (sec(51), response(), ACCEPT))


def test_new_rules_take_the_entries_back():
    script, [order] = orders_after_a_flood(ALL, response())
    script.engine.apply(rules_of(ALL + "report_only = true"))
    assert script.engine.journal.take_set_updates() == [order._replace(seconds=0)]
