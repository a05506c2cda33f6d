"""The alarm and the sliding counter that every detector uses."""

import random

import pytest

from inline.engine.alarm import Alarm, SlidingCounter
from inline.engine.attack_counter import AttackCounter
from inline.engine.journal import Journal
from tests.script import ms, sec


def test_an_alarm_needs_its_level_to_go_on_half_to_stay_on_and_a_quiet_hold_to_end():
    alarm, journal = Alarm(), Journal()
    assert not alarm.measure(99, 100, sec(1))
    assert not alarm.is_held(sec(10), sec(1))
    assert alarm.measure(100, 100, sec(2))
    alarm.start(AttackCounter("flood", "192.0.2.1", "udp"), "it began", journal, sec(2))
    assert alarm.measure(50, 100, sec(3))
    assert not alarm.measure(49, 100, sec(4))
    assert alarm.is_held(sec(10), sec(13) - 1)
    assert not alarm.is_held(sec(10), sec(13))
    alarm.end("it ended", journal, sec(13))
    alarm.end("it ended again", journal, sec(14))
    assert not alarm.measure(50, 100, sec(14))
    assert [event.detail for event in journal.take_events()] == ["it began", "it ended"]


def test_a_clock_that_is_set_back_does_not_hold_an_alarm():
    alarm = Alarm()
    alarm.measure(1, 1, sec(3600))
    assert not alarm.is_held(sec(10), sec(60))


@pytest.mark.parametrize(("width", "buckets"), [(sec(1), 1), (ms(10), 2), (1 << 28, 64)])
def test_a_counter_holds_exactly_the_events_of_its_newest_buckets(width, buckets):
    chance, counter, events, now = random.Random(1), SlidingCounter(width, buckets), [], 0
    for _ in range(500):
        now += int(chance.choice([0.01, 0.3, 2, buckets]) * chance.random() * width)
        events = [at for at in events if now // width - at // width < buckets] + [now]
        assert counter.count(1, now) == len(events)
        if chance.random() < 0.2:
            counter.take(events.pop(chance.randrange(len(events))))
        assert counter.at(1) == len([at for at in events if at // width == now // width - 1])


def test_two_buckets_give_a_steady_rate_at_any_moment():
    counter = SlidingCounter(sec(1), 2)
    for number in range(3000):
        counter.count(1, ms(number))
        if number >= 1000:
            assert counter.at(0) + counter.at(1) * counter.overlap(ms(number)) == pytest.approx(1000, abs=2)
