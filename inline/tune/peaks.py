"""What is remembered of one rate over a whole capture, in bounded memory."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.tune.limits import Place
from inline.units import SECOND
from inline.wire.address import Address
from inline.wire.hashing import mix_address, mix_bytes

LEADERS: Final = 1024
MAX_RUNS: Final = 4096
PAUSE_SECONDS: Final = 30  # an attack that comes in pulses is still one attack


@final
class Peak:
    """The highest rate that one prefix reached."""

    def __init__(self, who: Address, subject: bytes, rate: i64, second: i64) -> None:
        self.who = who
        self.subject = subject
        self.rate = rate
        self.second = second


@final
class Run:
    """A stretch of time in which one prefix was above the threshold."""

    def __init__(self, who: Address, subject: bytes, second: i64) -> None:
        self.peak = Peak(who, subject, 0, second)
        self.first = second
        self.last = second
        self.volume: i64 = 0  # the sum of its seconds' rates
        self._in_last: i64 = 0

    def extend(self, subject: bytes, rate: i64, second: i64) -> None:
        if second != self.last:
            self.last, self._in_last = second, 0
        if rate > self._in_last:
            self.volume += rate - self._in_last
            self._in_last = rate
        if rate > self.peak.rate:
            self.peak.subject, self.peak.rate, self.peak.second = subject, rate, second


@final
class Peaks:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.readings = 0
        self.threshold: i64 = 0  # set it, and runs above it are kept
        self.least_volume: i64 = 0  # of a run worth keeping
        self._by_subject = place.limit.scope == "everyone"
        self._peaks: dict[int, Peak] = {}
        self._least: i64 = 0  # a rate no higher cannot be among the leaders
        self._open: dict[int, Run] = {}
        self._closed: list[Run] = []
        self._second: i64 = 0
        self._highest: i64 = 0  # in this second
        self._seconds_at: dict[int, int] = {}  # how many seconds had each highest rate

    def note(self, who: Address, subject: bytes, rate: i64, now: i64) -> None:
        """`rate` is the count so far in this whole second."""
        second = now // SECOND
        self.readings += 1
        if second != self._second:
            self._end_second()
            self._second = second
        if rate > self._highest:
            self._highest = rate
        if rate > self._least:
            self._rank(who, subject, rate, second)
        if 0 < self.threshold <= rate:
            self._follow(who, subject, rate, second)

    def leaders(self) -> list[Peak]:
        return sorted(self._peaks.values(), key=lambda peak: (-peak.rate, peak.second))[:LEADERS]

    def peak(self) -> int:
        return max([int(peak.rate) for peak in self._peaks.values()], default=0)

    def usual(self, seconds: int, share: float) -> int:
        """The highest rate that `share` of the capture's busy `seconds` stayed within."""
        self._end_second()
        above = 0
        for rate in sorted(self._seconds_at, reverse=True):
            above += self._seconds_at[rate]
            if above > seconds * (1 - share):
                return rate
        return 0

    def runs(self) -> list[Run]:
        return self._closed + [run for run in self._open.values() if run.volume >= self.least_volume]

    def _key(self, who: Address, subject: bytes) -> int:
        key: u64 = mix_address(0, who)
        return int((mix_bytes(key, subject) if self._by_subject else key) >> 2)

    def _end_second(self) -> None:
        if self._highest:
            # Seven leading bits are plenty, and leave only a few thousand values.
            spare = max(0, int(self._highest).bit_length() - 7)
            rate = int(self._highest) >> spare << spare
            self._seconds_at[rate] = self._seconds_at.get(rate, 0) + 1
        self._highest = 0

    def _rank(self, who: Address, subject: bytes, rate: i64, second: i64) -> None:
        key = self._key(who, subject)
        peak = self._peaks.get(key)
        if peak is None:
            self._peaks[key] = Peak(who, subject, rate, second)
            if len(self._peaks) == 2 * LEADERS:
                kept = self.leaders()
                self._peaks = {self._key(each.who, each.subject): each for each in kept}
                self._least = kept[-1].rate
        elif rate > peak.rate:
            peak.subject, peak.rate, peak.second = subject, rate, second

    def _follow(self, who: Address, subject: bytes, rate: i64, second: i64) -> None:
        key = self._key(who, subject)
        run = self._open.get(key)
        if run is None or second - run.last > PAUSE_SECONDS:
            if run is not None:
                self._close(key)
            elif len(self._open) == MAX_RUNS:
                self._close(next(iter(self._open)))
            run = self._open[key] = Run(who, subject, second)
        run.extend(subject, rate, second)

    def _close(self, key: int) -> None:
        run = self._open.pop(key)
        if run.volume >= self.least_volume and len(self._closed) < MAX_RUNS:
            self._closed.append(run)
