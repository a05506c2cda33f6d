"""Counts the part of a flood that meets a filter.

The kernel's counter of a filter is exact, but says only what was dropped. The sample shows all that was
sent, but is off by some percent in any second, and is not in step with the counter. So samples that meet a
filter wait for the next count. If they agree with it, what passed is what the filter's limit lets through. If
they are far above it, or the filter is new, what passed is the difference. With no count, they all passed.
"""

from collections import Counter
from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO
from inline.engine.attack_counter import AttackCounter
from inline.engine.floods.matcher import Matcher
from inline.engine.floods.policy import FLOOD_FILTER, Policy
from inline.engine.floods.sampling import Sample, packets_in
from inline.engine.journal import Journal
from inline.engine.leases import Count
from inline.engine.outcome import OPERATORS_FILTER
from inline.units import SECOND

PATIENCE: Final = 3 * SECOND  # for a count
FAR_ABOVE_THE_COUNT: Final = 1.5


def note_reported(
    sample: Sample, share: float, counter: AttackCounter, policy: Policy, journal: Journal
) -> None:
    """Under report-only no filter is written, so what one would drop is estimated: this share."""
    # Rounded by the time's last digits, or a sample of one packet would count for all or for nothing.
    dropped = int(float(sample.packets) * share + float(sample.at % 997) / 997)
    counter.add(sample.packets, sample.size, sample.at, sample.at)
    counter.add_drops(dropped, FLOOD_FILTER.name, False, sample.at, sample.at)
    journal.drops.add(sample.destination, policy.outcome, dropped)


@final
class FilteredPart:
    def __init__(self) -> None:
        self._waiting: list[tuple[Sample, AttackCounter, float]] = []  # each with the share that should pass
        self._dropped: Counter[str] = Counter()  # datagrams, by reason
        self._dropped_size = 0
        self._read_at = 0  # summed over the datagrams, since each filter may be read at a time of its own
        self._settled_at: i64 = LONG_AGO
        self._latest: list[tuple[Sample, AttackCounter, float]] = []  # they give a count its vectors

    def add(self, sample: Sample, counter: AttackCounter, passing: float) -> None:
        self._waiting.append((sample, counter, passing))

    def charge(self, count: Count) -> None:
        """An operator's filter comes first, and may drop more than this flood."""
        packets, reason = count.packets, FLOOD_FILTER.name
        if count.lease.origin != "automatic":
            matcher, reason = Matcher(count.lease.match), OPERATORS_FILTER.name
            fitting = packets_in([each[0] for each in self._waiting if matcher.fits(each[0])])
            packets = min(packets, round(FAR_ABOVE_THE_COUNT * fitting))
        if packets:
            self._dropped[reason] += packets
            self._dropped_size += count.size * packets // count.packets
            self._read_at += packets * count.read_at

    def settle(self, now: i64, is_last: bool = False) -> None:
        if self._dropped and (self._waiting or self._latest):  # or nothing yet says whose drops they are
            self._settle_count()
        if self._waiting and (is_last or now - self._waiting[0][0].at > PATIENCE):
            for sample, counter, _ in self._waiting:
                counter.add(sample.packets, sample.size, sample.at, sample.at)
            self._waiting = []

    def _settle_count(self) -> None:
        until: i64 = max(self._read_at // self._dropped.total(), int(self._settled_at))
        due = [each for each in self._waiting if each[0].at <= until]
        self._waiting = [each for each in self._waiting if each[0].at > until]
        is_new = until - self._settled_at > PATIENCE
        since = min([each[0].at for each in due], default=until) if is_new else self._settled_at
        self._latest = due or self._latest or self._waiting
        weights: Counter[AttackCounter] = Counter()
        datagrams = 0
        for sample, counter, _ in self._latest:
            weights[counter] += sample.packets
            datagrams += sample.size // max(1, sample.length)
        # The kernel counts a reassembled datagram once, and the record counts its packets on the wire.
        scale = weights.total() / max(1, datagrams)
        dropped, sampled = scale * self._dropped.total(), packets_in([each[0] for each in due])
        passed = sum([float(sample.packets) * share for sample, _, share in due])
        if is_new or sampled > FAR_ABOVE_THE_COUNT * (dropped + passed):
            passed = max(passed, sampled - dropped)
        for counter, weight in weights.items():
            part = weight / weights.total()
            size = self._dropped_size * (1 + passed / dropped)
            counter.add(round(part * (dropped + passed)), round(part * size), since, until)
            for reason, count in self._dropped.items():
                counter.add_drops(round(part * scale * count), reason, True, since, until)
        self._dropped, self._dropped_size, self._read_at, self._settled_at = Counter(), 0, 0, until
