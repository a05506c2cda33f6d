from inline.daemon.backlog import Backlog, Limit
from tests.script import ms

LENGTH = 8192


class SlowWorker:
    """It judges two packets in a millisecond of processor time."""

    def __init__(self):
        self.backlog, self._now, self._spent, self._overflowed = Backlog(), 0, 0, 0

    def run(self, milliseconds, *, has_more=True, overflow_per_second=0, share_of_the_core=1):
        for _ in range(milliseconds // 100):
            self._now += ms(100)
            self._spent += int(ms(100) * share_of_the_core)
            self._overflowed += overflow_per_second // 10 * self.backlog.limit(LENGTH, self._now).is_closed
            self.backlog.end_turn(has_more, 2 * self._spent // ms(1), self._spent, self._now)
            self.backlog.tick(ms(100), self._overflowed)
        return self.backlog.limit(LENGTH, self._now)


def test_the_queue_is_short_only_while_packets_wait():
    worker = SlowWorker()
    assert worker.run(100) == Limit(200, is_closed=True)
    assert worker.run(900, has_more=False).length == 200
    assert worker.run(100, has_more=False).length == LENGTH


def test_a_busy_hosts_pauses_do_not_put_it_behind():
    worker = SlowWorker()
    worker.run(400, share_of_the_core=0.1)
    assert not worker.backlog.is_behind
    worker.run(100, share_of_the_core=0.1)
    assert worker.backlog.is_behind


def test_a_heavy_overflow_is_dropped_at_first_and_then_passes_for_as_long_as_it_lasts():
    worker = SlowWorker()
    assert worker.run(1400, overflow_per_second=30_000).is_closed
    assert not any(worker.run(100, overflow_per_second=30_000).is_closed for _ in range(300))
    assert worker.run(4100, has_more=False).is_closed


def test_what_the_kernel_sends_on_never_opens_it():
    assert SlowWorker().run(30_000, overflow_per_second=1000).is_closed


def test_pulses_cannot_keep_it_closed():
    worker, closed = SlowWorker(), []
    for _ in range(3):
        closed.append(worker.run(1000, overflow_per_second=30_000).is_closed)
        worker.run(1000, has_more=False)
    assert closed == [True, False, False]
