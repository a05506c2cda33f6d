from inline.daemon.overload import Overload
from inline.kernel.nfqueue.binding import Limit
from inline.rules import parse_rules
from tests.script import ms

LENGTH = 8192


class SlowWorker:
    """It judges two packets in a millisecond of processor time."""

    def __init__(self, rules="[tcp]", has_strangers=True):
        self.overload = Overload(parse_rules(rules, "test"), has_strangers)
        self._now = self._spent = self._overflowed = 0

    def run(self, milliseconds, *, has_more=True, overflow_per_second=0, share_of_the_core=1):
        """Returns the limit of the strangers' queue."""
        for _ in range(milliseconds // 100):
            self._now += ms(100)
            self._spent += int(ms(100) * share_of_the_core)
            self._overflowed += 0 if self.limits()[-1].fail_open else overflow_per_second // 10
            self.overload.end_turn(int(has_more), 2 * self._spent // ms(1), self._spent, self._now)
            self.overload.note_overflow(ms(100), self._overflowed)
        return self.limits()[-1]

    def serve_local_packets(self, busy_percent):
        self._now += ms(100)
        self.overload.note_local_packets(ms(100), ms(100 - busy_percent), self._now)
        return self.limits()[0].length

    def limits(self):
        return self.overload.limits(self._now)


def test_the_strangers_queue_is_short_only_while_packets_wait():
    worker = SlowWorker()
    worker.run(100)
    assert worker.limits() == [Limit(LENGTH, fail_open=True), Limit(200, fail_open=False)]
    assert worker.run(900, has_more=False).length == 200
    assert worker.run(100, has_more=False).length == LENGTH


def test_a_busy_hosts_pauses_do_not_put_it_behind():
    worker = SlowWorker()
    worker.run(400, share_of_the_core=0.1)
    assert not worker.overload.is_behind
    worker.run(100, share_of_the_core=0.1)
    assert worker.overload.is_behind


def test_a_heavy_overflow_is_dropped_at_first_and_then_passes_for_as_long_as_it_lasts():
    worker = SlowWorker()
    assert not worker.run(1400, overflow_per_second=30_000).fail_open
    assert all(worker.run(100, overflow_per_second=30_000).fail_open for _ in range(300))
    assert worker.limits() == [Limit(200, fail_open=True)] * 2
    assert not worker.run(4100, has_more=False).fail_open


def test_report_only_drops_no_overflow_and_failing_closed_passes_none():
    assert SlowWorker("report_only = true\n[tcp]").run(100, overflow_per_second=30_000).fail_open
    assert not SlowWorker("gateway.fail_open = false\n[tcp]").run(5000, overflow_per_second=30_000).fail_open


def test_what_the_kernel_sends_on_never_opens_it():
    assert not SlowWorker().run(30_000, overflow_per_second=1000).fail_open


def test_pulses_cannot_keep_it_closed():
    worker, is_open = SlowWorker(), []
    for _ in range(3):
        is_open.append(worker.run(1000, overflow_per_second=30_000).fail_open)
        worker.run(1000, has_more=False)
    assert is_open == [False, True, True]


def test_local_packets_shorten_the_queue_from_saturation_until_two_easy_seconds_have_passed():
    worker = SlowWorker("[dns]", has_strangers=False)
    lengths = [worker.serve_local_packets(busy) for busy in (10, 85, 95, 60, *[40] * 20, 85)]
    assert lengths == [LENGTH] * 2 + [64] * 21 + [LENGTH] * 2


def test_forwarded_packets_hold_up_no_sender_so_they_keep_the_whole_queue():
    assert SlowWorker("[dns]", has_strangers=False).run(5000) == Limit(LENGTH, fail_open=True)


def test_most_replies_are_left_unsent_only_while_the_worker_stays_behind():
    overload, most = SlowWorker().overload, []
    for full_batches in (1, 32, 33, 0):
        overload.end_turn(full_batches, 0, 0, 0)
        most.append(overload.most_replies)
    assert most == [64, 64, 8, 64]
