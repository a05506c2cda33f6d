"""Floods that a service answers, under the shipped rules, and the honest traffic that looks like them."""

import pytest

from inline.engine.floods.shares import Division
from tests.network import floods, lookups, udp
from tests.network.network import Load, Network, steady
from tests.network.search import shipped_rules

GAME = 27020
BEGINS, THIRD_SECOND = 3, 5


def network_with(version=4, **service):
    network = Network(shipped_rules(), 1, version)
    return network, udp.Service(network, (network.server(2), GAME), **service)


def from_then(start, rate):
    return Load(0, rate, start)


def assert_untouched(network, seconds=6):
    network.run(seconds)
    assert network.tried.total() > 0
    assert (network.attacks(), network.limited) == ([], {})


@pytest.mark.parametrize(
    ("flood", "capacity", "rate"),
    [
        *((each, 300, 1500) for each in floods.REQUESTS),
        *(pytest.param(each, 2000, 8000, marks=pytest.mark.long) for each in floods.REQUESTS),
    ],
)
def test_a_service_that_falls_behind_serves_known_clients_and_those_who_retry(flood, capacity, rate):
    network, game = network_with(capacity=steady(capacity))
    udp.senders(network, "before", game, Load(60, 60, end=THIRD_SECOND), flows=20)
    udp.senders(network, "before", game, from_then(THIRD_SECOND, 60), flows=20, counted_as="known")
    udp.callers(network, "new", game, from_then(THIRD_SECOND, 20), hosts=10**7, retries="as QUIC does")
    floods.start(network, flood, game, from_then(BEGINS, rate))
    network.run(8)
    # At 6 packets a second each, so many sockets are hard to tell from the players.
    assert network.share("known") >= (0.98 if (flood, rate) == (floods.many_sockets, 1500) else 0.99)
    assert network.share("new") >= 0.95
    assert network.attacks() == [f"udp_request_flood at 198.51.100.2:{GAME}"]


def test_a_ration_ends_with_the_load_that_is_offered():
    network, game = network_with(6, capacity=steady(300))
    udp.callers(network, "later", game, from_then(4.5, 200), hosts=10**7)
    floods.start(network, floods.forged_requests, game, Load(0, 1500, 1, end=3))
    network.run(15)
    assert network.share("later") == 1
    assert [each.what for each in network.events] == ["attack_started", "attack_ended"]


def test_players_of_a_service_that_was_busy_from_the_start_are_known():
    network, game = network_with(capacity=steady(450))
    udp.senders(network, "before", game, Load(300, 300, end=THIRD_SECOND), flows=20)
    udp.senders(network, "before", game, from_then(THIRD_SECOND, 300), flows=20, counted_as="known")
    floods.start(network, floods.forged_requests, game, from_then(BEGINS, 1500))
    network.run(7)
    assert network.share("known") >= 0.99


def test_queries_that_the_dns_guard_stops_are_not_taken_for_unanswered():
    network = Network(shipped_rules(), 1)
    server = lookups.NameServer(network, network.server(53))
    addresses = [network.client(512 + n) for n in range(50)]
    lookups.resolvers(
        network, "site", server, Load(6, 60, 2.4), addresses=addresses, names=10**5, missing=0.5
    )
    floods.start(network, floods.one_name, server, from_then(2.7, 1500))
    network.run(6)
    assert "dns_response_rate" in network.limited and "flood_filter" not in network.limited
    assert network.share("site") == 1


def test_heavy_real_clients_do_not_lose_their_share_to_forged_ones():
    network, game = network_with(capacity=steady(300))
    udp.senders(network, "trunks", game, steady(600), flows=50, hosts=2)
    floods.start(network, floods.forged_requests, game, from_then(2, 700))
    network.run(5)
    assert network.limited
    assert network.share("trunks") >= (2 * 300 / 600 + 3 * 300 / 1300) / 5 - 0.02  # on a bare gateway


def test_under_report_only_the_flood_is_named_and_passes():
    network = Network(shipped_rules().model_copy(update={"report_only": True}), 1)
    game = udp.Service(network, (network.server(2), GAME), capacity=steady(300))
    floods.start(network, floods.forged_requests, game, from_then(1, 1500))
    network.run(4)
    assert (network.attacks(), network.limited) == ([f"udp_request_flood at 198.51.100.2:{GAME}"], {})
    assert [each.what for each in network.events] == ["attack_started"]


def test_a_ration_outlives_its_worker():
    network, game = network_with(capacity=steady(300))
    udp.senders(network, "before", game, Load(60, 60, end=5), flows=20)
    udp.senders(network, "before", game, from_then(5, 60), flows=20, counted_as="known")
    floods.start(network, floods.forged_requests, game, from_then(2, 1500))
    network.after(4.7, network.restart)
    network.run(7)
    assert network.share("known") == 1


def test_a_name_server_is_rationed_under_names_that_exist():
    network = Network(shipped_rules(), 1)
    server = lookups.NameServer(network, network.server(53), capacity=steady(300))
    addresses = [network.client(263 * n) for n in range(1000)]
    habits = {"names": 200, "retries": "as a resolver does"}
    lookups.resolvers(network, "new", server, from_then(3, 30), addresses=addresses, **habits)
    floods.start(network, floods.real_names, server, from_then(1, 1500))
    network.run(5)
    assert network.share("new") >= 0.95
    assert network.attacks() == ["udp_request_flood at 198.51.100.53:53"]


@pytest.mark.parametrize("flood", floods.OFF_A_SERVICE)
def test_a_service_gives_a_victim_no_more_than_was_sent(flood):
    network, game = network_with(gain=48)
    neighbour = network.client(floods.VICTIMS + 9)
    udp.callers(
        network, "neighbour", game, from_then(2, 5), hosts=1, address=neighbour, retries="as SIP does"
    )
    udp.callers(network, "others", game, steady(40), hosts=10**7)
    floods.start(network, flood, game, from_then(1, 1500))
    network.after(3, game.answered.clear)
    network.run(4)
    seconds = network.seconds - 3
    reflected = sum(count for host, count in game.answered.items() if host[:3] == neighbour[:3])
    assert 0 < reflected * (28 + 48 * 48) <= 1500 * seconds * (28 + 48)
    assert (network.share("neighbour"), network.share("others")) == (1, 1)
    assert network.attacks() == ["udp_amplification at 246.0.0.0/24"]


@pytest.mark.parametrize(
    ("service", "load", "clients"),
    [
        pytest.param({"gain": 60, "packets": 2}, 400, {"flows": 1, "size": 40}, id="a download"),
        pytest.param({}, 1500, {"flows": 2, "size": 1300}, id="a VPN"),
        pytest.param({}, 1500, {"flows": 30, "hosts": 1, "size": 172, "repeats": True}, id="calls on hold"),
        pytest.param(
            {"gain": 300, "packets": 8},
            150,
            {"flows": 150, "hosts": 1, "size": 32, "repeats": True},
            id="streams with keep-alives, behind one address",
        ),
    ],
)
def test_a_flow_that_goes_on_is_untouched(service, load, clients):
    network, server = network_with(**service)
    udp.senders(network, "clients", server, Load(load / 10, load, 1, 2), **clients)
    assert_untouched(network, 5)


@pytest.mark.parametrize(
    "service",
    [{"capacity": steady(1100)}, {"down": (3, 9)}, {"down": (3, 9), "is_mute": True}],
    ids=["within its capacity", "that dies", "that hangs"],
)
def test_a_tenfold_crowd_is_untouched_at_a_server(service):
    network, game = network_with(**service)
    udp.callers(network, "crowd", game, Load(100, 1000, 3), hosts=10**7)
    assert_untouched(network, 5)


def test_a_poller_that_was_there_first_is_no_victim():
    network, agent = network_with(gain=20)
    udp.callers(network, "poller", agent, steady(300), hosts=1)
    assert_untouched(network, 4)


@pytest.mark.parametrize("rate", [150, 800])
@pytest.mark.parametrize("retries", ["as a game does", "as SIP does", "as QUIC does"])
def test_a_new_poller_that_retries_is_served(retries, rate):
    network, agent = network_with(gain=30)
    udp.callers(network, "poller", agent, from_then(1, rate), hosts=1, retries=retries)
    network.after(5, network.limited.clear)
    assert network.run(6).share("poller") == 1
    assert not network.limited and "it was no attack" in network.events[-1].detail


@pytest.mark.parametrize("threads", [4, 16])
def test_a_new_poller_that_waits_for_its_answers_is_soon_let_be(threads):
    network, agent = network_with(gain=30)
    udp.waiters(network, "poller", agent, threads=threads, start=1, end=7)
    network.run(7)
    assert network.tried["poller"] - network.served["poller"] <= 2 * threads
    assert "it was no attack" in network.events[-1].detail


@pytest.mark.parametrize(
    ("gap", "share", "begins"), [(0.01, 1, 0), (1, 1, 0), (1, 0.6, 0), (0.3, 1, 1.8), (2, 0.9, 2)]
)
def test_a_forger_who_repeats_its_requests_proves_nothing(gap, share, begins):
    network, game = network_with(gain=30)
    random = network.random("forger")

    def forge():
        request = (network.client(floods.VICTIMS + 1), random.randrange(1024, 65536)), 48, b"the same"
        game.serves(*request)
        if begins < network.seconds < 7 and random.random() < share:
            network.after(gap, game.serves, *request)

    network.keep_calling(from_then(1, 500), forge)
    network.after(3, game.answered.clear)
    network.run(7)
    assert game.answered.total() * (28 + 30 * 48) <= 500 * (4 + share * (4 + gap)) * (28 + 48)


def test_a_forger_who_pulses_is_not_taken_for_one_that_waits():
    network, game = network_with(gain=30)
    for start in (1, 3, 5):
        floods.start(network, floods.at_an_address, game, Load(0, 1500, start, end=start + 0.7))
    floods.start(network, floods.at_a_prefix, game, from_then(7, 1500))
    network.after(8, game.answered.clear)
    network.run(9)
    assert game.answered.total() * (28 + 30 * 48) <= 1500 * (28 + 48)


def test_a_forger_cannot_hide_behind_a_poller():
    network, game = network_with(gain=30)
    address = network.client(floods.VICTIMS + 9)
    udp.callers(network, "poller", game, from_then(1, 200), hosts=1, address=address, retries="as SIP does")
    floods.start(network, floods.at_an_address, game, from_then(5, 3000))
    network.after(7, game.answered.clear)
    network.run(8)
    assert game.answered[network.client(floods.VICTIMS + 1)] * (28 + 30 * 48) <= 3000 * (28 + 48) * (
        network.seconds - 7
    )


def test_junk_forged_from_the_prefix_of_real_players_is_no_reflection():
    network, game = network_with(gain=10, takes=lambda client: client[1] == 20_000)
    player, random = network.client(floods.VICTIMS), network.random("players")

    def play():
        network.tried["players"] += 1
        game.serves((network.client(floods.VICTIMS + random.randrange(10)), 20_000), 48, random.randbytes(8))

    network.keep_calling(steady(100), play)
    network.keep_calling(
        from_then(2, 150), lambda: game.serves((player, random.randrange(30_000, 60_000)), 0)
    )
    assert_untouched(network, 4)


def test_junk_does_not_turn_a_ration_on_a_service_that_keeps_up():
    network, game = network_with(takes=lambda client: client[1] != 4444)
    udp.callers(network, "once", game, steady(200), hosts=10**7)
    floods.start(network, floods.many_sockets, game, from_then(3, 1500))
    assert_untouched(network)


@pytest.mark.parametrize("junk", [2000, 15_000])
@pytest.mark.parametrize(
    "newcomers", [20, *(pytest.param(each, marks=pytest.mark.long) for each in (150, 1000))]
)
def test_junk_keeps_no_newcomer_from_a_service_that_has_had_no_clients(newcomers, junk):
    network, game = network_with(takes=lambda client: client[0] < network.client(2**26))
    floods.start(network, floods.forged_requests, game, from_then(0.5, junk))
    udp.callers(network, "new", game, from_then(2, newcomers), hosts=10**4, retries="as SIP does")
    assert network.run(6).share("new") >= 0.98


def test_pulses_of_junk_among_answered_requests_cost_ever_less():
    """With no sender that comes back, only a cut can tell this from a service that is behind."""
    network, game = network_with(takes=lambda client: client[1] != 4444)
    udp.callers(network, "once", game, Load(50, 50), hosts=10**7)
    for start in range(3, 27, 3):
        floods.start(network, floods.forged_requests, game, Load(0, 150, start, end=start + 2))
        floods.start(network, floods.forged_junk, game, Load(0, 400, start, end=start + 2))
    network.run(27)
    assert network.share("once") > 0.95


def test_a_filter_for_another_flood_does_not_shrink_a_ration():
    """The search for harm found this: the answers to retries went unseen, and the budget fell to two."""
    network, game = network_with(capacity=Load(2000, 420, 2))
    udp.callers(network, "players", game, steady(600), hosts=200, retries="as a game does")
    floods.start(network, floods.syn_ack_reflection, game, from_then(0.5, 12_000))
    assert network.run(6).share("players") >= 0.98


def test_a_budget_under_the_least_trickle_can_be_divided():
    """The search for harm found this: retries took more than there was, and nothing else was offered."""
    division = Division(is_one_prefix=False)
    division._set_limits([2.0, 0.0, 0.0], 1.0)
    assert division.limits == [3, 2, 2]
