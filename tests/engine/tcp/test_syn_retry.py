"""`syn_retry`, known-good sources and the cap for each prefix."""

import pytest

from inline.engine.events import PROVEN_CLIENT
from inline.wire.address import address_of
from tests.engine.tcp.talk import RETRY, Call, Gateway
from tests.packets import CLIENT, CLIENT6
from tests.script import ACCEPT, drop, ms, play, sec

OVER_QUOTA = drop("tcp_half_open")
TOO_FAST = drop("tcp_connection_rate")
ALWAYS = 'tcp = { syn_retry = "always", syn_challenge = 0, max_table_size = 16, syn_retry_table_size = 16 }'


def calls_from(client, number, start=2000):
    return [Call(client, port) for port in range(start, start + number)]


@pytest.mark.parametrize("client", [CLIENT, CLIENT6])
def test_a_stranger_repeats_one_syn_and_is_then_known(client):
    call = Call(client)
    play(
        ALWAYS,
        (ms(0), call.syn(), RETRY),
        (ms(1000), call.syn(), ACCEPT),
        # A repeat proves nothing about the address.
        (ms(1001), Call(client, 40001).syn(), RETRY),
        (ms(1010), call.syn_ack(), ACCEPT),
        (ms(1020), call.ack(), ACCEPT),
        (ms(1030), Call(client, 40002, server_port=443).syn(), ACCEPT),
    )


@pytest.mark.parametrize(
    ("gap", "verdict"), [(0.5, RETRY), (1, ACCEPT), (3, ACCEPT), (6, ACCEPT), (8, RETRY)]
)
def test_the_repeat_must_come_on_a_plausible_schedule(gap, verdict):
    play(ALWAYS, (0, Call().syn(), RETRY), (sec(gap), Call().syn(), verdict))


def test_early_repeats_do_not_restart_the_wait():
    """Apple's stack repeats five times, at an interval that follows the round trip."""
    play(ALWAYS, *((ms(200 * step), Call().syn(), RETRY if step < 4 else ACCEPT) for step in range(5)))


def test_a_repeat_has_the_same_number_but_may_lose_ecn_and_its_data():
    play(
        ALWAYS,
        (sec(0), Call().syn("SEC", b"GET"), RETRY),
        (sec(1), Call(first=2000).syn(), RETRY),
        (sec(1), Call().syn(), ACCEPT),
    )


def test_a_dropped_syn_makes_no_entry_and_the_memory_forgets_the_oldest():
    gateway = Gateway(syn_retry=3, syn_retry_table_size=1024, max_half_open=1024)
    early, late = gateway.strangers(50), gateway.strangers(50)
    for calls in (early, gateway.strangers(5000), late):
        assert gateway.offer(calls) == {RETRY: len(calls)}
        gateway.wait(0.1)
    assert gateway.states() == {}
    gateway.wait(1)
    assert gateway.offer(late) == {ACCEPT: 50}
    assert gateway.offer(early) == {RETRY: 50}


@pytest.mark.parametrize("mode", [1, 3])
def test_a_flood_that_repeats_itself_is_capped_and_a_third_try_outlasts_it(mode):
    gateway, client = Gateway(syn_retry=mode), Call()
    flood = gateway.strangers(500)
    gateway.offer(flood)
    assert gateway.send(client.syn()) == RETRY
    gateway.wait(1)
    assert gateway.offer(flood[16:]) == {ACCEPT: 4, OVER_QUOTA: 480}
    assert gateway.send(client.syn()) == OVER_QUOTA
    gateway.wait(1)
    gateway.connect(client)


def test_room_that_real_clients_earn_does_not_go_to_a_repeating_flood():
    gateway, forged, waiting, admitted, served = Gateway(), [], [], 0, []
    gateway.flood(1)
    for _ in range(25):
        admitted += gateway.offer(forged)[ACCEPT]
        gateway.offer(forged := gateway.strangers(100))
        waiting += gateway.strangers(20)
        verdicts = [gateway.offer([call], finish=True) for call in waiting]
        waiting = [call for call, verdict in zip(waiting, verdicts, strict=True) if ACCEPT not in verdict]
        served.append(len(verdicts) - len(waiting))
        gateway.wait(1)
    assert admitted == 3 * 4 + 4  # a quota every 10 s, and the probes
    assert served == [0, 0] + [20] * 23


def test_a_flood_cannot_live_in_the_table_by_repeating_for_ever():
    gateway = Gateway()
    flood = gateway.strangers(200)
    passed = []
    for _ in range(40):
        passed.append(gateway.offer(flood)[ACCEPT])
        gateway.wait(1)
    assert max(passed) == 16 + 8  # the limit, and the quotas for repeats


def test_many_real_strangers_earn_room_during_an_attack():
    """600 come each second, and a handshake takes 100 ms: 60 are under way where 4 had room at first."""
    gateway, waves, under_way, admitted = Gateway(), [], [], []
    gateway.flood(3)
    for step in range(25):
        gateway.passes(*(call.ack() for call in under_way))
        waves.append(gateway.strangers(60))
        gateway.offer(waves[-1])
        if step >= 10:
            under_way = [call for call in waves[step - 10] if ACCEPT in gateway.offer([call])]
            admitted.append(len(under_way))
        gateway.flood(0.1)
    assert admitted[0] == 4
    assert admitted[6:] == [60] * 9


def test_forging_a_known_source_gains_its_budget_and_then_a_trickle():
    gateway = Gateway(syn_retry=3, known_good_budget=30, max_half_open=128)
    gateway.befriend(Call())
    assert gateway.offer(calls_from(CLIENT, 100)) == {ACCEPT: 30, RETRY: 70}
    gateway.wait(4)
    assert gateway.offer(calls_from(CLIENT, 100, 3000)) == {ACCEPT: 2, RETRY: 98}
    # Its owner is not shut out, but treated as a stranger.
    assert gateway.send(Call(port=5000).syn()) == RETRY
    gateway.wait(1)
    gateway.connect(Call(port=5000))


def test_one_64_has_one_budget():
    gateway = Gateway(syn_retry=3, known_good_budget=30, max_half_open=128)
    hosts = [f"2001:db8:7::{number:x}" for number in range(1, 101)]
    gateway.befriend(*(Call(host) for host in hosts[:3]))
    assert gateway.offer([Call(host, 2000) for host in hosts]) == {ACCEPT: 30, RETRY: 70}


def test_all_known_sources_together_have_a_quota():
    gateway = Gateway(max_half_open=64)
    gateway.offer(known := gateway.strangers(100), finish=True)
    gateway.offer(gateway.strangers(64))
    assert gateway.offer([Call(call.client[0], 2000) for call in known]) == {ACCEPT: 24, RETRY: 76}


def test_translated_ipv4_clients_are_trusted_one_by_one_and_in_either_form():
    gateway = Gateway(syn_retry=3)
    gateway.befriend(Call("64:ff9b::192.0.2.7"))
    assert gateway.send(Call("64:ff9b::192.0.2.8").syn()) == RETRY
    gateway.connect(Call("192.0.2.7"))


def test_a_busy_nat_never_spends_its_budget():
    gateway = Gateway()
    gateway.connect(Call())
    gateway.flood(1)
    assert gateway.offer(calls_from(CLIENT, 500), finish=True) == {ACCEPT: 500}


def test_known_sources_expire_and_are_bounded():
    gateway = Gateway(known_good_size=16, known_good_timeout=30)
    oldest, *_, newest = calls = gateway.strangers(17)
    gateway.offer(calls, finish=True)
    gateway.flood(1)
    assert gateway.send(Call(oldest.client[0], 2000).syn()) == RETRY
    assert gateway.send(Call(newest.client[0], 2000).syn()) == ACCEPT
    gateway.flood(30)
    assert gateway.send(Call(newest.client[0], 2001).syn()) == RETRY
    assert gateway.metric("inline_table_entries", "tcp_known_good") == 0


def test_newly_proven_sources_are_announced_once_and_at_a_capped_rate():
    gateway = Gateway()
    gateway.offer(calls_from(CLIENT6, 3), finish=True)
    assert gateway.engine.take_peer_updates() == [(PROVEN_CLIENT, address_of(CLIENT6))]
    gateway.offer(gateway.strangers(300), finish=True)
    assert len(gateway.engine.take_peer_updates()) == 199


@pytest.mark.parametrize(
    ("client", "neighbour", "outsider"),
    [(CLIENT, "192.0.2.200", "192.0.3.7"), (CLIENT6, "2001:db8:1:ff::1", "2001:db8:1:100::7")],
)
def test_a_prefix_is_held_to_its_rate_of_connections(client, neighbour, outsider):
    gateway = Gateway(connections_per_second=10)
    assert gateway.offer(calls_from(client, 50), finish=True) == {ACCEPT: 32, TOO_FAST: 18}
    assert gateway.send(Call(neighbour).syn()) == TOO_FAST
    gateway.connect(Call(outsider))
    gateway.wait(1)
    assert gateway.offer(calls_from(client, 50, 3000), finish=True) == {ACCEPT: 10, TOO_FAST: 40}
    (episode,) = gateway.engine.journal.history.about(address_of(neighbour))
    assert (episode.rule, episode.packets, episode.limit) == ("tcp.connections_per_second", 59, 10)


def test_handshakes_made_all_at_once_are_paid_for_afterwards():
    gateway = Gateway(connections_per_second=10, max_half_open=1000)
    gateway.offer(calls := calls_from(CLIENT, 82))
    gateway.passes(*(call.ack() for call in calls))
    gateway.wait(5)
    assert gateway.send(Call().syn()) == TOO_FAST
    gateway.wait(0.1)
    gateway.connect(Call())


def test_forged_packets_cannot_use_up_a_prefix():
    gateway = Gateway(connections_per_second=1, connection_burst=1, syn_retry=0)
    gateway.offer(forged := calls_from(CLIENT, 200))
    gateway.passes(*(call.blind_ack() for call in forged))
    gateway.connect(Call())
