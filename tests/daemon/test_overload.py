from inline.daemon.overload import Overload
from inline.units import SECOND

TICK = SECOND // 10


def shortened(*busy_percents, local=True):
    """Whether the queue is short after each of these ticks."""
    overload = Overload()
    return [
        overload.holds(TICK, TICK * (100 - busy) // 100, local, number * TICK)
        for number, busy in enumerate(busy_percents, 1)
    ]


def test_the_queue_is_short_from_saturation_until_two_easy_seconds_have_passed():
    assert shortened(10, 85, 95, 60, *[40] * 20, 85) == [False] * 2 + [True] * 21 + [False] * 2


def test_forwarded_packets_hold_up_no_sender_so_they_keep_the_whole_queue():
    assert shortened(100, 100, local=False) == [False, False]
