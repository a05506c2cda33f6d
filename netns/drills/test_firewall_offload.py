"""The kernel drops for a prefix that the engine has handed over, and for nothing else."""

import time
from ipaddress import ip_network

import pytest

from inline.engine.floods.filter import Match
from inline.engine.leases import MAX_HELD, Action, Lease
from inline.kernel.enforcer import Held
from inline.kernel.firewall import address_sets, ipset
from inline.kernel.firewall.set_writer import SetWriter
from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood, Link, send
from inline.lab.stamp import udp
from netns import forged
from netns.chains import DNS_QUEUE, WITH_COOKIE, answered, install, lost

HITTER = plan.Pair("198.18.9.9", "2001:db8:900::9")
PREFIX = plan.Pair("198.18.9.0/24", "2001:db8:900::/56")
RULES = "dns.requests_per_second = 5"


class Writer:
    """Holds leases for prefixes, and sums what they drop."""

    def __init__(self):
        self._writer, self._held, self._dropped = SetWriter(), [], []

    def hold(self, action, prefixes, seconds=60):
        side = "source" if action is Action.DROP_QUERIES else "to"
        leases = [Lease(action, Match(**{side: ip_network(each)}), seconds) for each in prefixes]
        self._held = [Held(each, time.time() + seconds) for each in leases if seconds]
        self._dropped += self._writer.sync(self._held, time.time())

    def take_counts(self):
        dropped, self._dropped = self._dropped + self._writer.sync(self._held, time.time()), []
        assert {each.id for each in dropped} <= {each.id for each in self._held}
        return sum(each.packets for each in dropped), sum(each.size for each in dropped)


@pytest.fixture
def writer(lab):
    with lab.gateway.entered():
        yield Writer()


@pytest.mark.parametrize("way", ["from", "to"])
def test_an_entry_drops_only_what_its_account_covers_and_counts_exactly_that(lab, writer, version, way):
    firewall = install(lab, RULES)
    hitter, prefix, server = (each.of(version) for each in (HITTER, PREFIX, plan.SERVER))
    action = Action.DROP_QUERIES if way == "from" else Action.DROP_RESPONSES
    writer.hold(action, [prefix], 60)
    assert lost(lab.client, lab.server, server, source=hitter, query=bytes(12), answer=bytes(12))
    assert firewall.queued()[DNS_QUEUE] == (way == "to")

    assert answered(lab.client, lab.server, server)
    assert answered(lab.client, lab.server, server, source=hitter, port=123)
    assert answered(lab.client, lab.server, server, source=hitter, query=WITH_COOKIE, answer=WITH_COOKIE)
    assert answered(lab.server, lab.client, hitter)
    with lab.client.listen(hitter, 53, udp=True) as remote, lab.server.listen(server, 53, udp=True) as own:
        own.sendto(b"lookup", (hitter, 53))
        remote.sendto(*remote.recvfrom(99))
        assert own.recv(99) == b"lookup"
    address_sets.add("allow", [(ip_network(hitter), None)])
    assert answered(lab.client, lab.server, server, source=hitter)

    assert writer.take_counts() == (1, 20 + (20 if version == 4 else 40))
    assert writer.take_counts() == (0, 0)


def test_no_count_is_lost_or_repeated_as_an_entry_is_renewed_withdrawn_and_made_again(lab, writer):
    install(lab, RULES)
    member = f"{HITTER.v4}/32"

    def drop(count):
        send(lab.client, [udp((HITTER.v4, 4000), (plan.SERVER.v4, 53), b"")] * count)
        assert answered(lab.client, lab.server, plan.SERVER.v4)

    for seconds, count in [(60, 1), (60, 10), (0, 0), (60, 100)]:
        writer.hold(Action.DROP_QUERIES, [member], seconds)
        drop(count)
    assert writer.take_counts() == (111, 111 * 28)

    install(lab, "dns.requests_per_second = 6")
    drop(5)
    assert writer.take_counts() == (5, 5 * 28)

    writer.hold(Action.DROP_QUERIES, [member], 1)
    wait_for(lambda: not lost(lab.client, lab.server, plan.SERVER.v4, source=HITTER.v4), "the entry to lapse")
    writer.hold(Action.DROP_QUERIES, [member], 60)
    drop(7)
    assert writer.take_counts() == (7, 7 * 28)


def test_updates_for_an_absent_or_a_full_set_are_let_go(lab, writer):
    writer.hold(Action.DROP_RESPONSES, [PREFIX.v4], 60)
    assert not ipset.existing()
    install(lab, RULES)
    hosts = ip_network(plan.SILENT.v4)
    writer.hold(Action.DROP_RESPONSES, [hosts[n] for n in range(MAX_HELD + 10)])
    assert ipset.sizes()["inline-dns-to4"] == MAX_HELD


def test_a_running_inline_hands_a_flood_over_charges_it_back_and_takes_it_back(lab, run_inline):
    inline = run_inline("[dns]\nrequests_per_second = 20\nwindow = 3")
    queries = forged.queries(256, "www.example.test", sources=PREFIX.v4)
    with lab.server.listen("::", 53, udp=True), Flood(lab.client, queries, rate=5000, seconds=60):
        wait_for(lambda: inline.metric("inline_dns_offloaded_packets_total") > 0, "the first charge")
        with Link(lab.server) as tap:
            judged, charged = map(
                inline.metric, ("inline_verdicts_total", "inline_dns_offloaded_packets_total")
            )
            # Three seconds of flood is longer than an entry lives, so it must have been renewed.
            wait_for(
                lambda: inline.metric("inline_dns_offloaded_packets_total") > charged + 15_000, "renewals"
            )
            assert inline.metric("inline_verdicts_total") - judged < 7500
            assert tap.take() == []
    assert answered(lab.client, lab.server, plan.SERVER.v4)
    wait_for(lambda: not lost(lab.client, lab.server, plan.SERVER.v4, source=HITTER.v4), "the debt to clear")


def test_under_report_only_nothing_is_handed_over(lab, run_inline):
    inline = run_inline("report_only = true\n[dns]\nrequests_per_second = 20")
    with lab.server.listen("::", 53, udp=True), Link(lab.server) as tap:
        send(lab.client, forged.queries(3000, "www.example.test", sources=PREFIX.v4), rate=5000)
        wait_for(lambda: inline.metric("inline_verdicts_total") == 3000, "every verdict")
        assert len(tap.take()) == 3000
    assert inline.json("firewall", "show")["sets"]["inline-dns-from4"] == 0
