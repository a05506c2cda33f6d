"""A flood's record from its sample and its filters' counters, as on a gateway, beside what truly happened."""

from random import Random

import pytest

from inline.attacks.merger import Merger
from inline.engine.floods.filter import Filter, Match
from inline.engine.leases import Count, filter_lease
from inline.engine.outcome import ACCEPT
from inline.replay.kernel.kernel import SimulatedKernel
from inline.units import SECOND
from tests.network.network import START, udp
from tests.script import rules_of

SERVER, RATE, SECONDS = bytes([198, 51, 100, 53]), 3000, 5
RULES = "floods.packets_per_second = 600"
HEAVY = bytes([192, 0, 2, 9])


def play(rules=RULES, *, is_filtered=True, heavy_share=0.0, each_tick=lambda *_: None):
    """NTP reflection. Returns its record, the share that was truly dropped, and the engine."""
    kernel = SimulatedKernel(rules_of(rules), hosts_react=True)
    merger, random, passed = Merger(), Random(1), 0
    kernel.engine.context.counts_every_packet = False
    for tick in range(-40, 10 * (SECONDS + 4)):
        now = START + tick * SECOND // 10
        kernel.tick(now)
        each_tick(kernel.engine, tick, now)
        merger.receive("", kernel.engine.journal.take_attack_reports(now), now)
        for number in range(RATE // 10 * (0 <= tick < 10 * SECONDS)):
            kernel.leases.automatic *= is_filtered
            source = HEAVY if random.random() < heavy_share else b"\xf0" + random.randbytes(3)
            packet = udp((source, 123), (SERVER, random.randrange(1024, 65536)), 440)
            at = now + number * SECOND // RATE
            passed += kernel.judge(packet, 0, len(packet), at).verdict == ACCEPT
    [attack] = merger.under_way()
    return attack.to_json(), 1 - passed / RATE / SECONDS, kernel.engine


def test_a_filtered_flood_is_counted_by_its_filter_and_forged_senders_are_not_listed():
    record, stopped, _ = play()
    assert record["dropped"] == pytest.approx(stopped * RATE * SECONDS, abs=10) and stopped > 0.9
    assert record["packets"] == pytest.approx(RATE * SECONDS, rel=0.02)
    assert record["peak_packets_per_second"] == pytest.approx(RATE, rel=0.05)
    assert record["senders"] == []


def test_a_filter_that_the_kernel_does_not_hold_has_stopped_nothing():
    record, stopped, _ = play(is_filtered=False)
    assert record["filters"] and record["dropped"] == stopped == 0
    assert record["packets"] == pytest.approx(RATE * SECONDS, rel=0.1)


def test_what_an_operators_filter_takes_first_is_stopped_too():
    def charge(engine, tick, now):
        if tick % 5 == 0 and 0 < tick <= 10 * SECONDS:
            for port in (123, 1900):
                lease = filter_lease(
                    Filter(Match(protocol=17, source_ports=((port, port),)), 0, "manual", "")
                )
                engine.charge(Count(lease, RATE // 2, 468 * RATE // 2), now)

    record, _, _ = play(is_filtered=False, each_tick=charge)
    assert list(record["stopped_by"]) == ["filter"]
    assert 0.85 * RATE * SECONDS < record["dropped"] <= record["packets"] < 1.1 * RATE * SECONDS


def test_report_only_is_estimated_and_a_heavy_sender_is_listed():
    record, _, engine = play("report_only = true\n" + RULES, heavy_share=0.3)
    [drops] = engine.journal.drops.take()
    assert (drops.verdict, drops.packets, record["dropped"]) == ("accept", record["would_drop"], 0)
    assert record["would_drop"] == pytest.approx(RATE * SECONDS, rel=0.15)
    [sender] = record["senders"]
    assert sender == {"address": "192.0.2.9", "packets": pytest.approx(0.3 * RATE * SECONDS, rel=0.2)}
