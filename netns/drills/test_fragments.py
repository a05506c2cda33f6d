"""Floods of fragments, and honest fragments beside them."""

import time
from ipaddress import ip_network

import pytest

from inline.engine.floods.filter import Filter, Match
from inline.kernel.enforcer import Held
from inline.kernel.firewall import address_sets, fragments
from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood, send
from inline.lab.traffic.generate import flood_packets
from netns.chains import answered, exchange, install
from netns.fragments import LARGE, behind_nat, large_answers, unfinished

RULES = "[dns]\n[floods]\npackets_per_second = 500\nnetwork_packets_per_second = 1000"
FRIEND = plan.Pair("198.18.9.9", "2001:db8:9::9")


def automatic_filters(inline):
    return [each for each in inline.json("filters", "list") if each["origin"] == "automatic"]


def transfer(lab, version, public, count):
    """How many 3 kB datagrams, each answered by another, get through."""
    with (
        lab.server.listen(plan.SERVER.of(version), 7000, udp=True) as server,
        lab.client.connect(public.of(version), 7000, source=FRIEND.of(version), udp=True) as client,
    ):
        return sum(exchange(client, server, answer=LARGE, query=LARGE) for _ in range(count))


@pytest.mark.parametrize(
    "has_nat", [True, pytest.param(False, marks=pytest.mark.long)], ids=["nat", "router"]
)
@pytest.mark.parametrize("kind", ["fragments", pytest.param("dns-fragments", marks=pytest.mark.long)])
def test_a_flood_of_fragments_is_named_and_filtered_and_honest_ones_lose_nothing(
    lab, run_inline, kind, has_nat
):
    public = behind_nat(lab, 53, 7000) if has_nat else plan.SERVER
    inline = run_inline(RULES)
    assert [transfer(lab, version, public, 1000) for version in (4, 6)] == [1000, 1000]
    assert "attack" not in inline.process.log

    packets = list(flood_packets(kind, 12_000, versions=(4, 6), target=public))
    with Flood(lab.client, packets, rate=4000, seconds=120):

        def filtered():
            dropping = [each for each in automatic_filters(inline) if each["packets"] > 2000]
            return {each["to"] for each in dropping if each.get("fragments")} == set(public)

        wait_for(filtered, "a filter for the fragments of each family", 60)
        for version in (4, 6):
            assert large_answers(lab, 20, version, public) == transfer(lab, version, public, 20) == 20
            assert answered(lab.server, lab.client, plan.CLIENT.of(version), port=5353, answer=LARGE)
    assert "attack started" in inline.process.log


def test_a_filter_for_fragments_counts_spares_the_allowed_and_lapses_in_the_kernel(lab, version):
    def passes(source):
        return answered(
            lab.client, lab.server, plan.SERVER.of(version), source=source, query=LARGE, patience=0.3
        )

    install(lab, "[floods]")
    match = Match(to=ip_network(plan.SERVER.of(version)), protocol=17, length=((40, 1500),), fragments=True)
    with lab.gateway.entered():
        writer = fragments.FragmentFilters()
        address_sets.add("allow", [(ip_network(FRIEND.of(version)), None)])
        leased = Held.of(Filter(match, 0, "automatic", "fragments"), time.time() + 600)
        writer.sync([leased], time.time())
        assert (passes(plan.CLIENT.of(version)), passes(FRIEND.of(version))) == (False, True)
        [dropped] = writer.sync([leased._replace(expires=time.time() - 2)], time.time())
        assert (dropped.id, dropped.packets) == (leased.id, 3)
        assert passes(plan.CLIENT.of(version))
        writer.sync([], time.time())
        assert leased.id not in fragments.listing()


@pytest.mark.long
def test_a_flood_that_is_not_stopped_raises_the_alarm(lab, run_inline):
    public = behind_nat(lab, 53)
    inline = run_inline("report_only = true\n" + RULES)
    send(lab.client, unfinished(6000, public))
    wait_for(lambda: "fault: fragment_memory_full" in inline.process.log, "the alarm")
    assert inline.metric("inline_fragment_memory_bytes") > 3 << 20
