"""Many clients behind one prefix: IPv4 clients of a translator, and the clients of a resolver."""

from inline.engine.leases import Action, Count, Lease
from inline.wire.address import address_of
from tests.packets import query, response
from tests.script import ACCEPT, Script, drop, from_prefix, play

ONE = "[dns]\nresponses_per_second = 1\nslip = 0\n"
LIMITED = drop("dns_response_rate")


def test_a_translated_client_shares_the_accounts_of_its_ipv4_prefix_and_no_others():
    script = play(
        ONE,
        (0, response(client="64:ff9b::192.0.2.7"), ACCEPT),
        (0, response(client="64:ff9b::203.0.113.7"), ACCEPT),
        (0, response(client="64:ff9b::192.0.2.8"), LIMITED),
        (0, response(client="64:ff9b:1::192.0.2.9"), LIMITED),
        (0, response(client="192.0.2.10"), LIMITED),
    )
    [episode] = script.engine.journal.history.about(address_of("192.0.2.8"))
    assert (episode.network, episode.packets) == ("192.0.2.0/24", 3)


def test_the_lists_name_a_translated_client_by_either_address():
    play(
        ONE + "[decisions]\nallow = ['192.0.2.7', '64:ff9b::192.0.2.8']\nblock = ['203.0.113.0/24']",
        *[(0, response(client=f"64:ff9b::192.0.2.{host}"), ACCEPT) for host in (7, 7, 8, 8)],
        (0, query(client="64:ff9b::203.0.113.7"), drop("blocked")),
        (0, query(client="64:ff9b::198.18.0.7"), ACCEPT),
    )


def test_exempt_clients_meet_no_dns_limit_and_can_still_be_blocked():
    play(
        ONE + "requests_per_second = 1\nexempt = ['192.0.2.0/25']\n[decisions]\nblock = ['192.0.2.9']",
        *[(0, packet, ACCEPT) for packet in (query(), response(), response(client="64:ff9b::192.0.2.7")) * 3],
        (0, query(client="192.0.2.9"), drop("blocked")),
        # They have spent nothing of their prefix's accounts.
        (0, response(client="192.0.2.200"), ACCEPT),
        (0, response(client="192.0.2.200"), LIMITED),
    )


def test_the_kernel_is_handed_only_the_translated_clients_own_prefix():
    script, flood = Script("dns.requests_per_second = 10", live=True), query(client="64:ff9b::192.0.2.7")
    for _ in range(256):
        script.judge(0, flood)
    prefix = "64:ff9b::c000:200/120"
    assert script.engine.leases.take_unsent() == [Lease(Action.DROP_QUERIES, from_prefix(prefix), 3)]
    script.engine.charge(Count(Lease(Action.DROP_QUERIES, from_prefix(prefix), 3), 1000, 70_000), 0)
    assert script.metric("inline_dns_offloaded_packets_total") == 1000
