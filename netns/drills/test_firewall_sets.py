"""The allow and block lists, as the kernel enforces them with no daemon running."""

from ipaddress import IPv4Network, IPv6Network, ip_network

import pytest

from inline.errors import InlineError
from inline.kernel.firewall import address_sets, ipset
from inline.kernel.firewall.install import remove_firewall
from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import send
from netns.blocks import timeouts
from netns.chains import DNS_QUEUE, answered, install, lost, ruleset
from tests.control_traffic import BLOCKED, SENT, SENT6, SPARED

STRANGER = plan.Pair("198.18.7.7", "2001:db8:700::7")
EVERYTHING = [(ip_network("0.0.0.0/0"), None), (ip_network("::/0"), None)]
DAY = 86_400


@pytest.fixture(autouse=True)
def in_the_gateway(lab):
    with lab.gateway.entered():
        yield


def entry(address, seconds=None):
    return [(ip_network(address), seconds)]


def test_a_block_covers_forwarded_and_local_traffic_until_it_is_removed(lab, version):
    firewall = install(lab, "")
    stranger, server, local = (each.of(version) for each in (STRANGER, plan.SERVER, plan.GATEWAY_WAN))
    assert address_sets.add("block", entry(stranger))
    assert lost(lab.client, lab.server, server, source=stranger)
    assert lost(lab.client, lab.gateway, local, source=stranger, port=7)
    assert answered(lab.client, lab.server, server)
    assert [sample[1:] for sample in firewall.metrics()] == [(("drop",), 2)]
    assert address_sets.remove("block", [ip_network(stranger)])
    assert answered(lab.client, lab.server, server, source=stranger)


def test_the_kernel_lifts_a_block_when_its_time_is_up(lab):
    install(lab, "")
    address_sets.add("block", entry(STRANGER.v4, 1.5))
    assert lost(lab.client, lab.server, plan.SERVER.v4, source=STRANGER.v4)
    wait_for(lambda: not lost(lab.client, lab.server, plan.SERVER.v4, source=STRANGER.v4), "the block to end")


def test_blocking_everything_spares_the_allowed_the_servers_and_the_gateway(lab, version):
    client, server, local = (each.of(version) for each in (plan.CLIENT, plan.SERVER, plan.GATEWAY_WAN))
    install(lab, "")
    address_sets.replace("block", EVERYTHING)
    address_sets.replace("allow", entry(client))
    assert lost(lab.client, lab.server, server, source=STRANGER.of(version))
    assert answered(lab.client, lab.server, server, source=client)
    assert answered(lab.gateway, lab.gateway, local)
    address_sets.remove("block", [network for network, _ in EVERYTHING])
    assert answered(lab.client, lab.server, server, source=STRANGER.of(version))


def test_blocking_everything_leaves_neighbour_discovery_working(lab):
    install(lab, "")
    address_sets.replace("block", EVERYTHING)
    address_sets.replace("allow", entry(STRANGER.v6))
    lab.gateway.run(f"ip neighbour delete {plan.CLIENT.v6} dev wan")
    assert answered(lab.client, lab.server, plan.SERVER.v6, source=STRANGER.v6, patience=10)


def test_blocking_everything_spares_what_replay_spares(lab):
    """The real errors are about flows that the server has begun."""
    firewall = install(lab, "[tcp]")
    address_sets.replace("block", EVERYTHING)
    send(lab.server, [bytes(SENT), bytes(SENT6)])
    for name, packet in (SPARED | BLOCKED).items():
        before = firewall.metrics()[0].value
        send(lab.client, [bytes(packet)])
        assert firewall.metrics()[0].value - before == (name in BLOCKED), name


def test_a_start_keeps_the_members_of_the_sets_that_it_uses_and_removes_the_others(lab):
    install(lab, "[tcp]")
    lab.gateway.run("ipset create inline-older4 hash:ip")
    assert address_sets.add("block", entry(STRANGER.v4))
    install(lab, "")
    assert ipset.existing() == {f"inline-{stem}{n}" for stem in ("allow", "block", "servers") for n in (4, 6)}
    assert timeouts(lab, "block") == {STRANGER.v4: 0}


def test_under_report_only_a_block_is_counted_and_not_enforced(lab):
    firewall = install(lab, "decisions.report_only = true")
    address_sets.add("block", entry(plan.CLIENT.v4))
    assert answered(lab.client, lab.server, plan.SERVER.v4)
    assert [sample[1:] for sample in firewall.metrics()] == [(("report",), 1)]
    install(lab, "report_only = true\ndecisions.report_only = false")
    assert lost(lab.client, lab.server, plan.SERVER.v4)


def test_an_allowed_client_is_not_queued_but_a_server_in_an_allowed_network_stays_protected(lab, version):
    firewall = install(lab, "dns.requests_per_second = 5")
    address_sets.replace("allow", entry(plan.SERVERS.of(version)) + entry(STRANGER.of(version)))
    assert answered(lab.client, lab.server, plan.SERVER.of(version), source=STRANGER.of(version))
    assert firewall.queued()[DNS_QUEUE] == 0
    assert answered(lab.client, lab.server, plan.SERVER.of(version))
    assert firewall.queued()[DNS_QUEUE] == 2


def test_timeouts_are_never_lost_to_the_kernels_limits(lab):
    address_sets.replace(
        "block",
        entry("198.18.0.1", 365 * DAY)
        + entry("198.18.0.2", 0)
        + entry("198.18.0.3", None)
        + entry("198.18.0.3", 60)
        + entry("198.18.0.4", 600)
        + entry("198.18.0.4", 60),
    )
    assert timeouts(lab, "block") == {
        "198.18.0.1": pytest.approx(address_sets.MAX_TIMEOUT, abs=30),
        "198.18.0.3": 0,
        "198.18.0.4": pytest.approx(600, abs=30),
    }


def test_a_hundred_thousand_entries_load_outlive_a_reload_and_are_replaced_whole(lab):
    first4, first6 = (
        int(ip_network(each).network_address) for each in ("198.18.0.0/15", "2001:db8:700::/48")
    )
    install(lab, "")
    address_sets.replace(
        "block",
        [(IPv4Network(first4 + n), 600) for n in range(100_000)]
        + [(IPv6Network(first6 + n), None) for n in range(1000)],
    )
    install(lab)
    assert (ipset.sizes()["inline-block4"], ipset.sizes()["inline-block6"]) == (100_000, 1000)
    assert lost(lab.client, lab.server, plan.SERVER.v4, source=STRANGER.v4)
    address_sets.replace("block", entry(plan.CLIENT.v4))
    assert (ipset.sizes()["inline-block4"], ipset.sizes()["inline-block6"]) == (1, 0)
    assert answered(lab.client, lab.server, plan.SERVER.v4, source=STRANGER.v4)


def test_with_inline_stopped_a_change_to_a_list_leaves_the_kernel_alone(lab):
    assert not address_sets.add("block", entry(STRANGER.v4))
    assert not address_sets.remove("block", [ip_network(STRANGER.v4)])
    assert ruleset(lab.gateway) == [""]


def test_a_set_that_the_operators_own_rule_uses_is_named_and_all_else_removed(lab, monkeypatch):
    monkeypatch.setattr(ipset, "RELEASE_TRIES", 10)
    install(lab)
    lab.gateway.run("iptables -A INPUT -m set --match-set inline-block4 src -j LOG")
    with pytest.raises(InlineError, match="still uses the ipset inline-block4; delete that rule first"):
        remove_firewall()
    assert "INLINE" not in "".join(ruleset(lab.gateway))
