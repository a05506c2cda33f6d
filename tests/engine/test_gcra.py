"""The rate limiter that is one number."""

from inline.engine.gcra import book, conforms


def test_a_burst_passes_then_the_steady_rate_and_idleness_saves_up_one_burst_only():
    booked_until, passed = 0, []
    for now in [0, 0, 0, 0, 99, 100, 100, 5000, 5000, 5000, 5000]:
        if conforms(booked_until, 100, 3, now):
            booked_until = book(booked_until, 100, now)
            passed.append(now)
    assert passed == [0, 0, 0, 100, 5000, 5000, 5000]
