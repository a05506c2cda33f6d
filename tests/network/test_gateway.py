"""What takes a gateway many seconds, in virtual time: defences and leases that come, and go again."""

from functools import partial

import pytest

from inline.engine.leases import Action
from tests.network import floods, lookups, tcp, udp
from tests.network.network import Load, Network, steady
from tests.network.search import shipped_rules
from tests.script import rules_of

TCP = """
[tcp]
max_half_open = 256
max_table_size = 4096
syn_retry_table_size = 65536
known_good_size = 4096
"""


def watch(network, look, *times):
    """What `look` gives at each of these times, once the network has run."""
    seen = []
    for seconds in times:
        network.after(seconds, lambda: seen.append(look()))
    return seen


def leased(network, action):
    return lambda: network.gateway.engine.leases.count(action)


def log_of(network):
    return [f"{event.what} {event.kind}" for event in network.events]


def test_mode_1_follows_table_pressure():
    network = Network(
        rules_of("[tcp]\nsyn_retry = 0\nmax_table_size = 256\ntimeouts = { synrecv = 2, synack = 2 }")
    )
    floods.start(network, floods.syns, tcp.Server(network, (network.server(2), 80)), Load(0, 1000, 1, end=4))

    def modes():
        samples = (
            each for each in network.gateway.engine.metrics() if each.metric == "inline_tcp_defence_mode"
        )
        return {
            each.value for each in samples if each.labels[0] in ("drop_entry", "drop_packet", "secure_tcp")
        }

    seen = watch(network, modes, 0.5, 3.5, 15)
    network.run(16)
    assert seen == [{1}, {2}, {1}]
    assert network.limited["tcp_drop_packet"] > 0


def test_a_syn_flood_costs_no_client_and_leaves_nothing_on():
    network = Network(rules_of(TCP))
    server = tcp.Server(network, (network.server(2), 80), backlog=511)
    tcp.clients(network, "clients", server, steady(10), hosts=10**6)
    floods.start(network, floods.syns, server, Load(0, 500, 2, end=10))
    seen = watch(network, leased(network, Action.DROP_STRAYS), 1, 9, 49)
    network.run(50)
    assert (network.share("clients"), seen) == (1, [0, 1, 0])
    assert log_of(network) == [
        "defence_on syn_retry",
        "attack_started syn_flood",
        "attack_ended syn_flood",
        "defence_off syn_retry",
    ]


def test_a_filter_outlasts_its_lease_while_the_flood_does_and_then_goes():
    network = Network(rules_of("floods.packets_per_second = 300"))
    service = udp.Service(network, (network.server(2), 27015))
    udp.callers(network, "players", service, steady(10), hosts=1000)
    floods.start(network, floods.reflection, service, Load(0, 800, 1, end=15))
    seen = watch(network, lambda: len(network.gateway.leases.automatic) > 0, 0.5, 14, 39)
    network.run(40)
    assert (network.share("players"), seen) == (1, [False, True, False])
    assert network.limited["flood_filter"] > 0.9 * 800 * 14


@pytest.mark.parametrize("retries", ["as QUIC does", "never"])
def test_a_crowd_that_looks_forged_gets_in_by_retrying_or_is_told_of(retries):
    """The search found this: no answer crosses the gateway, so only a second try shows a real client."""
    network = Network(rules_of("floods.packets_per_second = 300"))
    service = udp.Service(network, (network.server(2), 3478), is_one_way=True)
    udp.callers(network, "crowd", service, Load(0, 500, 2), hosts=10**7, retries=retries)
    network.run(6)
    (attack,) = [each for each in network.events if each.what == "attack_started"]
    assert "looks like newcomers" in attack.detail
    assert (network.share("crowd") > 0.98) == (retries != "never")


def test_a_silent_service_that_restarts_in_a_flood_has_its_feeds_back_at_once():
    """The search found this. No answer can show that it is back, so its refusals must not cut its feeds."""
    network = Network(rules_of("floods.packets_per_second = 1000"))
    service = udp.Service(network, (network.server(2), 514), "silent", down=(3, 5))
    udp.senders(network, "feeds", service, steady(1200), flows=200)
    floods.start(network, floods.forged_requests, service, Load(0, 2500, 2.9))
    network.run(7)
    assert network.share("feeds") > 5 / 7 - 0.005
    assert network.limited["flood_filter"] > 0.7 * 2500 * 4


def test_syns_that_the_tcp_guard_stops_are_not_said_to_pass():
    """They began before Inline did, at hosts that have sent nothing, so they may be what is usual there."""
    network = Network(rules_of(f"floods.network_packets_per_second = 300\n{TCP}ports = 'all'"))
    for host in range(1, 101):
        server = tcp.Server(network, (network.server(host), 80), backlog=511, is_one_way=True)
        network.keep_calling(steady(8), partial(floods.syns, network, server, network.random(host)), False)
    network.run(5)
    assert network.limited.total() > 0.8 * 800 * 5
    assert "notice unfiltered_traffic" not in log_of(network)


def test_a_prefix_in_debt_is_left_to_the_kernel_until_its_flood_ends_and_is_then_served():
    network = Network(rules_of("[dns]\nrequests_per_second = 20\nwindow = 5"))
    server = lookups.NameServer(network, network.server(53))
    floods.start(network, floods.one_name, server, Load(0, 1000, 0, end=10))
    victim = network.client(2**26 + 7), 4000
    seen = watch(network, lambda: server.answers(victim, b"www"), 9, 20)
    network.run(21)
    assert seen == [False, True]
    assert network.limited["dns_offloaded"] > 0.9 * 10_000


@pytest.mark.long
@pytest.mark.parametrize("middlebox", ["pf", "a firewall that lets no reset out"])
def test_a_sudden_crowd_over_the_threshold_is_no_syn_flood(middlebox):
    network = Network(shipped_rules(), 1)
    server = tcp.Server(network, (network.server(2), 80), backlog=None)
    tcp.clients(network, "crowd", server, steady(12_000), hosts=10**7, middlebox=middlebox)
    assert (network.run(2).share("crowd"), network.attacks()) == (1, [])
