"""The supervisor's arithmetic: merged samples, unjudged packets, rates and events."""

from collections import Counter
from random import Random

from inline.daemon.events import Defences
from inline.daemon.kernel_verdicts import KernelVerdicts
from inline.daemon.stats import Rates, Turns, UnjudgedCounter, WorkerMetrics, WrappingCounter, totals
from inline.engine.events import Event
from inline.kernel.firewall.install import BLOCKED_PACKETS
from inline.metrics import METRICS, TABLE_ENTRIES, TABLE_EVICTIONS, Metric


def test_workers_samples_are_summed_or_the_highest_is_taken(monkeypatch):
    mode = Metric("mode", "gauge", "", (), "max")
    monkeypatch.setitem(METRICS, mode.name, mode)
    metrics = WorkerMetrics()
    metrics.update("dns-0", [TABLE_ENTRIES.sample(5, "a"), mode.sample(2)])
    metrics.update("dns-1", [TABLE_ENTRIES.sample(7, "a"), TABLE_ENTRIES.sample(1, "b"), mode.sample(1)])
    assert set(metrics.metrics()) == {
        TABLE_ENTRIES.sample(12, "a"),
        TABLE_ENTRIES.sample(1, "b"),
        mode.sample(2),
    }


def test_counters_outlive_their_worker_and_gauges_do_not():
    metrics = WorkerMetrics()
    for _ in range(3):
        metrics.update("dns-0", [TABLE_ENTRIES.sample(5, "a"), TABLE_EVICTIONS.sample(10, "a")])
        metrics.retire("dns-0")
    metrics.retire("dns-0")
    assert metrics.metrics() == [TABLE_EVICTIONS.sample(30, "a")]
    metrics.update("dns-0", [TABLE_EVICTIONS.sample(1, "a")])
    assert metrics.metrics() == [TABLE_EVICTIONS.sample(31, "a")]


def test_counters_left_by_an_earlier_daemon_and_flushed_counters_are_no_loss():
    counter = UnjudgedCounter()
    assert counter.growth(0, 5000, 0) == 0
    assert counter.growth(100, 5130, 100) == 30
    assert counter.growth(200, 0, 200) == 0
    assert counter.growth(250, 57, 250) == 7


def test_unjudged_count_never_overshoots_under_traffic_and_is_exact_once_it_stops():
    random = Random(4)
    counter = UnjudgedCounter()
    taken = missed = 0
    counted = counter.growth(0, 0, 0)
    for _ in range(2000):
        before = taken
        taken += random.randrange(500)
        missed += random.choice([0, 0, 0, 3, 900])
        sent = taken + missed
        taken += random.randrange(500)
        counted += counter.growth(before, sent, taken)
        assert missed - 500 <= counted <= missed
    assert counted + counter.growth(taken, taken + missed, taken) == missed


def test_kernel_counter_is_followed_through_a_wrap():
    counter = WrappingCounter()
    counter.read(2**32 - 1)
    counter.read(4)
    counter.read(6)
    assert counter.total == 2**32 + 6


def test_rates_forget_a_flood_within_seconds_however_often_they_are_marked():
    rates = Rates()
    for step in range(1000):
        rates.mark(step / 100, {"drop": step * 50})
    assert rates.per_second() == {"drop": 5000}
    for second in range(10, 15):
        rates.mark(second, {"drop": 50_000})
    assert rates.per_second() == {"drop": 0}


ON = Event(1, "defence_on", "syn_retry", "198.51.100.53:80", "")
OFF = ON._replace(what="defence_off")


def test_defence_starts_with_the_first_worker_and_ends_with_the_last():
    defences = Defences()
    assert [defences.receive(worker, ON) for worker in ("tcp-0", "tcp-1")] == [True, False]
    assert not defences.receive("tcp-0", OFF)
    assert defences.on() == [ON]
    assert defences.receive("tcp-1", OFF)
    assert defences.on() == []


def test_what_only_a_dead_worker_knew_ends_with_it():
    defences = Defences()
    defences.receive("tcp-0", ON)
    defences.receive("tcp-1", ON)
    defences.receive("tcp-0", Event(2, "defence_on", "drop_entry", "", ""))
    assert [(each.what, each.kind) for each in defences.forget("tcp-0", 9)] == [("defence_off", "drop_entry")]
    assert defences.on() == [ON]


def test_kernel_drops_are_verdicts_that_outlast_a_reload():
    kernel = KernelVerdicts(Counter({("slip", "dns_offloaded"): 0}))
    for counted in (40, 100, 7):
        samples = kernel.read([BLOCKED_PACKETS.sample(counted, "drop")])
    assert totals(samples, "inline_kernel_verdicts_total", "verdict") == {"drop": 107, "accept": 0, "slip": 0}


def test_longest_turn_is_remembered_for_half_a_minute_at_least():
    turns = Turns(cpu_time=1000)
    turns.end(1000 + 7_000_000, now=0)
    turns.end(1000 + 8_000_000, now=59 * 10**9)
    assert turns.sample().value == 0.007
    turns.end(1000 + 8_500_000, now=90 * 10**9)
    assert turns.sample().value == 0.001
