"""IPVS's three defences."""

from collections import Counter

import pytest

from tests.engine.tcp.talk import Call, Gateway
from tests.script import ACCEPT, drop, ms, reported

DROPPED = drop("tcp_drop_packet")
DEFENCES = ("drop_entry", "drop_packet", "secure_tcp")


def ipvs(more="", **keys):
    return Gateway(more, **{"syn_retry": 0, "max_table_size": 1024, "amemthresh": 512, **keys})


def test_mode_3_drops_one_new_connection_in_am_droprate_whoever_it_is_from():
    gateway = ipvs(drop_packet=3, am_droprate=4)
    verdicts = []
    for call in (Call(port=port) for port in range(2000, 2012)):
        verdicts += gateway.offer([call], finish=True)
        gateway.wait(0.4)
    assert verdicts == [DROPPED, ACCEPT, ACCEPT, ACCEPT] * 3


def test_packets_of_tracked_connections_are_never_candidates():
    gateway, call = ipvs(drop_packet=3, am_droprate=2), Call()
    assert gateway.send(call.syn()) == DROPPED
    gateway.passes(call.syn(), call.syn(), call.syn(), call.syn_ack(), call.ack(), call.to_server("FA"))


def test_report_only_counts_what_it_would_drop():
    gateway = ipvs(drop_packet=3, report_only="true")
    assert gateway.offer(gateway.strangers(20)) == {reported("tcp_drop_packet"): 2, ACCEPT: 18}


def test_mode_1_switches_on_and_off_with_pressure():
    gateway = ipvs(amemthresh=1000)
    gateway.offer(gateway.strangers(24))
    gateway.wait(2)
    assert [gateway.mode(each) for each in DEFENCES] == [1, 1, 1]
    gateway.offer(gateway.strangers(100))
    gateway.wait(1)
    assert [gateway.mode(each) for each in DEFENCES] == [2, 2, 2]
    gateway.wait(11)
    assert [gateway.mode(each) for each in DEFENCES] == [1, 1, 1]
    assert [line for line in gateway.log() if "defence" in line] == [
        f"defence_{way} {each}" for way in ("on", "off") for each in DEFENCES
    ]


def test_modes_0_and_3_ignore_pressure_and_mode_2_starts_on():
    gateway = ipvs(drop_entry=0, drop_packet=3, secure_tcp=2)
    assert [gateway.mode(each) for each in DEFENCES] == [0, 3, 2]
    gateway.wait(2)
    assert [gateway.mode(each) for each in DEFENCES] == [0, 3, 1]
    gateway.offer(gateway.strangers(900))
    gateway.wait(1)
    assert [gateway.mode(each) for each in DEFENCES] == [0, 3, 2]


@pytest.mark.parametrize(("available", "rate"), [(1024, 0), (1000, 42), (768, 4), (512, 2), (511, 1)])
def test_the_automatic_rate_is_the_threshold_over_the_shortfall(available, rate):
    gateway = ipvs(max_table_size=1100, amemthresh=1024, drop_entry=0)
    gateway.offer(gateway.strangers(1100 - available))
    gateway.wait(1.1)
    assert gateway.metric("inline_tcp_drop_rate") == rate
    assert gateway.offer(gateway.strangers(84))[DROPPED] == (84 // rate if rate else 0)


def test_known_sources_and_repeats_skip_the_automatic_drop_packet():
    gateway = ipvs(syn_retry=1, max_half_open=1000, drop_entry=0)
    gateway.connect(Call())
    gateway.offer(gateway.strangers(1000))
    stranger = Call("203.0.113.1")
    gateway.send(stranger.syn())
    gateway.wait(1.1)
    assert gateway.metric("inline_tcp_drop_rate") == 1
    gateway.connect(Call(port=40001))
    gateway.connect(stranger)
    assert gateway.send(Call("203.0.113.2", server_port=443).syn()) == DROPPED


def test_drop_entry_takes_a_thirty_second_of_the_half_open_each_second():
    gateway = ipvs(max_table_size=3200, drop_entry=3, drop_packet=0)
    gateway.offer(gateway.strangers(3200))
    gateway.wait(2)
    assert 185 <= 3200 - sum(gateway.states().values()) <= 200


def test_drop_entry_takes_established_entries_only_when_idle_for_a_minute():
    gateway = ipvs(drop_entry=3)
    closing = gateway.strangers(200)
    gateway.offer(gateway.strangers(200) + closing, finish=True)
    gateway.passes(*(call.to_client("FA") for call in closing))
    gateway.wait(59.9)
    assert gateway.states() == {"established": 200, "fin_wait": 200}
    gateway.wait(45)
    # Each saw two packets, so it goes at one visit in two: 200 * exp(-45 / 64) = 99 should be left.
    assert 75 < gateway.states()["established"] < 125
    assert gateway.states()["fin_wait"] == 200


def test_a_full_table_evicts_closed_then_established_entries_and_drops_nothing():
    gateway = ipvs(max_table_size=16, amemthresh=0)
    working, closed = gateway.strangers(8), gateway.strangers(8)
    gateway.offer(working + closed, finish=True)
    gateway.passes(*(call.to_server("R") for call in closed))
    for expected in ({"established": 8, "syn_recv": 8}, {"syn_recv": 16}, {"syn_recv": 16}):
        assert gateway.offer(gateway.strangers(8)) == {ACCEPT: 8}
        assert gateway.states() == expected
    gateway.passes(*(call.to_server(flags) for call in working for flags in ("PA", "FA")))
    assert gateway.metric("inline_table_evictions_total", "tcp_connections") == 24


def test_5000_honest_connections_a_second_start_no_defence():
    """The table fills, and each handshake takes 100 ms, so 500 are always half-open."""
    gateway, verdicts, under_way = Gateway(live=False, max_half_open=1024), Counter(), []
    for _ in range(32):
        gateway.passes(*(call.ack() for call in under_way))
        verdicts += gateway.offer(under_way := gateway.strangers(500))
        gateway.now += ms(100)
    assert verdicts == {ACCEPT: 16_000}
    assert gateway.metric("inline_table_entries", "tcp_connections") == 4096
    assert gateway.log() == []


def test_expiry_is_spread_over_ticks():
    gateway = ipvs(max_table_size=20_000, drop_packet=0, drop_entry=0)
    for call in gateway.strangers(20_000):
        gateway.send(call.syn())
    gateway.wait(10)
    assert 0 < gateway.states()["syn_recv"] < 20_000
    gateway.wait(0.1)
    assert gateway.states() == {}
