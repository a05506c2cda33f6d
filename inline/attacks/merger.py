"""Joins the guards' reports into one record for each attack. It reads no clock, so replay uses it too.

A report belongs to an attack under way if it has the same address, zone or site, whatever its vector; or if
one's network holds the other's and they share a protocol. `CARPET` neighbouring attacks of one kind become
one. So do two attacks that a wider report shows to be parts of it: the oldest absorbs the others.
Fragments are seen before DNAT, so a public address counts as the inner one that a report has paired it with.

The flood guard estimates packets that other guards count too. So for each second and protocol an attack has
the others' count, unless the estimate is clearly more. Drops are added, since a packet is dropped only once.

An attack ends when its last guard says so, or falls silent. If the same kind comes back to the same target
within `PULSE_SECONDS`, that is another pulse of the same attack, which from then on ends only after a pause
twice as long as any so far. A night of regular pulses therefore starts twice and ends twice.
"""

import time
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from inline.attacks.record import (
    Attack,
    Json,
    Network,
    Vector,
    covering,
    is_within,
    name_of,
    network_of,
    split_target,
)
from inline.engine.attack_counter import AttackReport
from inline.engine.floods.record_health import MAX_SERVICES
from inline.rules.values import network_text
from inline.units import SECOND

CARPET = 4
NEIGHBOURHOODS = {4: (24, 16), 6: (64, 48)}  # of an address, and of a network
SILENCE_SECONDS = 10  # time for a dead worker's successor to find the attack again
PULSE_SECONDS = 1800
SHORTEST_PAUSE = 5  # seconds without packets that part two pulses
OPEN_SECONDS = 64  # for so long, another guard's count of a second may still arrive
SAMPLING_ERROR = 1.25  # a second's estimate may be so many times the truth
MAX_UNDER_WAY = 256
MAX_RESUMABLE = 1024
MAX_VECTORS = 32
MAX_PORTS = 16
MAX_FILTERS = 32
NOTHING = (0, 0, 0, 0)

Source = tuple[str, str, str]  # a worker, a kind and a target


class Change(NamedTuple):
    what: Literal["attack_started", "attack_ended"]
    attack: Attack


@dataclass
class _Second:
    """Counts as in a timeline's row, by their protocol and by whether their guard sees all packets."""

    seen: dict[tuple[str, bool], list[int]] = field(default_factory=dict)
    whole: Sequence[int] = NOTHING

    def add(self, key: tuple[str, bool], counts: Sequence[int]) -> list[int]:
        """Returns what that adds to the second as a whole."""
        self.seen[key] = [a + b for a, b in zip(self.seen.get(key, NOTHING), counts, strict=True)]
        parts = map(self._of, {protocol for protocol, _ in self.seen})
        before, self.whole = self.whole, [sum(column) for column in zip(*parts, strict=True)]
        return [new - old for new, old in zip(self.whole, before, strict=True)]

    def _of(self, protocol: str) -> list[int]:
        counted, estimated = (self.seen.get((protocol, sees_all), NOTHING) for sees_all in (False, True))
        packets, size, *_ = estimated if estimated[0] > SAMPLING_ERROR * counted[0] else counted
        # Under report-only nothing is dropped, so two guards may each say that they would have.
        dropped, reported = counted[2] + estimated[2], max(counted[3], estimated[3])
        return [max(packets, dropped, reported), size, dropped, reported]


class _Open:
    """An attack under way, and what is needed to go on counting it."""

    def __init__(self, attack: Attack) -> None:
        self.attack = attack
        # After a restart the guards hold their defences, but have forgotten the peak. So until a quarter of a
        # second has a twentieth of it again, what they count is taken for honest traffic.
        self._least = attack.peak_packets_per_second // 80 if attack.cut_short else 0
        attack.ended, attack.cut_short = None, False
        self.heard: dict[Source, float] = {}
        self._filters: dict[Source, list[Json]] = {}
        self._seconds: dict[int, _Second] = {}
        self._peaks = attack.peak_packets_per_second, attack.peak_bits_per_second  # of the other seconds
        self._packets: Counter[tuple[str, str, bool]] = Counter()

    def receive(self, source: Source, report: AttackReport, epoch: int, now: float) -> None:
        attack = self.attack
        if any(row[1] >= self._least for row in report.rows):
            self._least = 0
        elif self._least:
            report = report._replace(first=-1, last=-1, rows=[], reasons={}, senders={})
        for at, *counts in report.rows:
            self._count((at + epoch) // SECOND, (report.protocol, report.sees_all), counts)
        self._find_peaks()
        attack.stopped_by = dict(Counter(attack.stopped_by) + Counter(report.reasons))
        attack.add_senders(report.senders)
        vector = self._vector(report, now)
        if report.first >= 0:
            self._saw_packets(vector, _seconds(report.first + epoch), _seconds(report.last + epoch))
        vector.name = report.vector or vector.name
        vector.public_address = report.public_address or vector.public_address
        vector.server = report.server or None
        vector.detail = report.detail or vector.detail
        if source not in self.heard:
            self._widen(report.target)
        self._weigh(vector, report)
        self.heard[source], self._filters[source] = now, report.filters
        if report.is_over:
            self.forget(source)
        else:
            self._list_filters()

    def forget(self, source: Source) -> None:
        del self.heard[source], self._filters[source]
        self._list_filters()

    def absorb(self, other: "_Open") -> None:
        attack, part = self.attack, other.attack
        attack.timeline.widen(part.timeline.step)
        for second, counts in part.timeline.rows.items():
            attack.timeline.add(second, counts)
        for second, theirs in other._seconds.items():
            attack.timeline.add(second, [-count for count in theirs.whole])
            for key, counts in theirs.seen.items():
                self._count(second, key, counts)
        self._peaks = max(self._peaks[0], other._peaks[0]), max(self._peaks[1], other._peaks[1])
        self._find_peaks()
        attack.started, attack.last_seen = (
            min(attack.started, part.started),
            max(attack.last_seen, part.last_seen),
        )
        attack.stopped_by = dict(Counter(attack.stopped_by) + Counter(part.stopped_by))
        attack.vectors = sorted(attack.vectors + part.vectors, key=lambda each: -each.packets)[:MAX_VECTORS]
        attack.evidence += part.evidence
        attack.add_senders(part.senders)
        attack.services = (attack.services + part.services)[: 2 * MAX_SERVICES]
        self.heard |= other.heard
        self._filters |= other._filters
        self._packets += other._packets
        self._widen(part.target)
        self._list_filters()
        part.merged_into = attack.id
        part.end()

    def is_over(self, now: float) -> bool:
        pause = min(2 * self.attack.longest_pause, PULSE_SECONDS)
        return not self.heard and now - self.attack.last_seen >= pause

    def _count(self, second: int, key: tuple[str, bool], counts: list[int]) -> None:
        self.attack.timeline.add(second, self._seconds.setdefault(second, _Second()).add(key, counts))
        if len(self._seconds) > OPEN_SECONDS:
            self._peaks = self._peaks_with([self._seconds.pop(min(self._seconds))])

    def _find_peaks(self) -> None:
        """They may fall, when a count takes the place of an estimate."""
        peaks = self._peaks_with(self._seconds.values())
        self.attack.peak_packets_per_second, self.attack.peak_bits_per_second = peaks

    def _peaks_with(self, seconds: Iterable[_Second]) -> tuple[int, int]:
        packets, bits = zip(
            self._peaks, *((each.whole[0], 8 * each.whole[1]) for each in seconds), strict=True
        )
        return max(packets), max(bits)

    def _saw_packets(self, vector: Vector, first: float, last: float) -> None:
        attack = self.attack
        # Until it has packets, an attack's times are that of its detection, which may be after its end.
        if attack.started == attack.last_seen == attack.detected:
            attack.started = attack.last_seen = first
        if not vector.packets:
            vector.started = vector.last_seen = first
        if (pause := round(first - attack.last_seen, 3)) >= SHORTEST_PAUSE:
            attack.pulses += 1
            attack.longest_pause = max(attack.longest_pause, pause)
        for each in (attack, vector):
            each.started, each.last_seen = min(each.started, first), max(each.last_seen, last)

    def _vector(self, report: AttackReport, now: float) -> Vector:
        network, port = split_target(report.target)
        key = report.kind, network_text(network) if network else report.target
        vector = next((each for each in self.attack.vectors if (each.kind, each.target) == key), None)
        if vector is None:
            vector = Vector(*key, report.protocol, name_of(report.kind), now, now)
            self.attack.vectors.append(vector)
        if port is not None and port not in vector.ports and len(vector.ports) < MAX_PORTS:
            vector.ports.append(port)
        return vector

    def _weigh(self, vector: Vector, report: AttackReport) -> None:
        """Add the report's packets to its vector, and let the lightest vector go if there are too many."""
        mine, other = ((vector.kind, vector.target, flag) for flag in (report.sees_all, not report.sees_all))
        before = max(self._packets[mine], self._packets[other])
        self._packets[mine] += sum(row[1] for row in report.rows)
        vector.packets += max(self._packets[mine], self._packets[other]) - before
        self.attack.vectors.sort(key=lambda each: -each.packets)
        while len(self.attack.vectors) > MAX_VECTORS:
            lightest = self.attack.vectors.pop()
            for flag in (False, True):
                del self._packets[lightest.kind, lightest.target, flag]

    def _widen(self, target: str) -> None:
        """The target keeps its port for as long as no report names another port, address or protocol."""
        attack = self.attack
        if not (network := covering([each for each in (attack.network, network_of(target)) if each])):
            return
        plain = network_text(network)
        services = {(each.target, each.protocol) for each in attack.vectors}
        ports = {port for each in attack.vectors for port in each.ports}
        # The flood guard names no port. Only for TCP does another guard name that of the same packets.
        is_for_ports = all(each.ports or each.protocol == "tcp" for each in attack.vectors)
        if is_for_ports and len(services) == len(ports) == 1 and attack.vectors[0].target == plain:
            attack.target = f"{plain}:{min(ports)}" if network.version == 4 else f"[{plain}]:{min(ports)}"
        else:
            attack.target = plain

    def _list_filters(self) -> None:
        in_force = [each | {"in_force": True} for filters in self._filters.values() for each in filters]
        earlier = [each | {"in_force": True} for each in self.attack.filters]
        listed: list[Json] = []
        for each in in_force + earlier:
            if len(listed) < MAX_FILTERS and each not in listed:
                listed.append(each)
        self.attack.filters = [each | {"in_force": each in in_force} for each in listed]


class Merger:
    def __init__(self, epoch: int = 0) -> None:
        self.epoch = epoch  # added to the reports' times, and to `now`, it gives nanoseconds since 1970
        self._open: list[_Open] = []  # the oldest first
        self._by_source: dict[Source, _Open] = {}
        self._resumable: list[Attack] = []
        self._inner: dict[str, str] = {}  # by the public address, for the attacks under way

    def under_way(self) -> list[Attack]:
        return [each.attack for each in self._open]

    def recent(self) -> list[Attack]:
        """Those under way, and the latest that have ended."""
        return [*self._resumable, *self.under_way()]

    def attack_of(self, worker: str, report: AttackReport) -> Attack | None:
        found = self._by_source.get((worker, report.kind, report.target))
        return found.attack if found else None

    def remember(self, attack: Attack) -> None:
        """Take in an attack that has ended, so that a further pulse can carry it on."""
        self._resumable = [*self._resumable[1 - MAX_RESUMABLE :], attack]

    def receive(self, worker: str, reports: Iterable[AttackReport], now: int) -> list[Change]:
        """An attack that is absorbed ends, with `merged_into` set, unless it began in this same call."""
        before, seconds = list(self._open), _seconds(now + self.epoch)
        for report in reports:
            source = worker, report.kind, report.target
            is_new = source not in self._by_source
            report = self._translated(report)
            if is_new:
                if not (placed := self._place(report, seconds)):
                    continue  # until another attack has ended
                self._by_source[source] = placed
            found = self._by_source[source]
            found.receive(source, report, self.epoch, seconds)
            if is_new:
                self._join_carpet(found, report.kind)
            self._learn_public_address(found, report)
        return [
            *(Change("attack_started", each.attack) for each in self._open if each not in before),
            *(Change("attack_ended", each.attack) for each in before if each not in self._open),
        ]

    def tick(self, now: int) -> list[Change]:
        seconds = _seconds(now + self.epoch)
        for each in self._open:
            for source in [source for source, at in each.heard.items() if seconds - at > SILENCE_SECONDS]:
                each.forget(source)
        self._by_source = {source: each for source, each in self._by_source.items() if source in each.heard}
        return [self._end(each) for each in list(self._open) if each.is_over(seconds)]

    def finish(self) -> list[Change]:
        """End every attack, because the daemon is stopping or the capture is over."""
        self._by_source = {}
        return [self._end(each) for each in list(self._open)]

    def _end(self, over: _Open) -> Change:
        self._open.remove(over)
        over.attack.end(cut_short=bool(over.heard))
        self.remember(over.attack)
        self._inner = {public: inner for public, inner in self._inner.items() if self._at(inner)}
        return Change("attack_ended", over.attack)

    def _translated(self, report: AttackReport) -> AttackReport:
        inner = self._inner.get(report.target)
        return report._replace(target=inner, public_address=report.target) if inner else report

    def _learn_public_address(self, found: _Open, report: AttackReport) -> None:
        public, network = report.public_address, network_of(report.target)
        if not (public and network) or public in self._inner or len(self._inner) >= MAX_UNDER_WAY:
            return
        inner = self._inner[public] = network_text(network)
        for other in self._at(public):
            other.attack.target = inner
            for vector in other.attack.vectors:
                vector.target, vector.public_address = inner, public
            self._join([each for each in self._open if each in (found, other)])

    def _at(self, target: str) -> list[_Open]:
        return [each for each in self._open if each.attack.network == network_of(target)]

    def _place(self, report: AttackReport, now: float) -> _Open | None:
        if related := [each for each in self._open if _belongs(report, each.attack)]:
            return self._join(related)
        if len(self._open) >= MAX_UNDER_WAY:
            return None
        self._open.append(_Open(self._resume(report, now) or _new_attack(report, now)))
        return self._open[-1]

    def _resume(self, report: AttackReport, now: float) -> Attack | None:
        for attack in reversed(self._resumable):
            if (
                now - attack.last_seen <= PULSE_SECONDS
                and _has_kind(attack, report.kind)
                and _belongs(report, attack)
            ):
                self._resumable.remove(attack)
                return attack
        return None

    def _join_carpet(self, new: _Open, kind: str) -> None:
        network = new.attack.network
        if not (network and (around := _neighbourhood(network))):
            return
        neighbours = [
            each
            for each in self._open
            if _has_kind(each.attack, kind) and is_within(each.attack.target, around)
        ]
        widest = min((each.attack.network or network).prefixlen for each in [new, *neighbours])
        if len(neighbours) >= CARPET or widest < network.prefixlen:
            self._join(neighbours)

    def _join(self, parts: list[_Open]) -> _Open:
        oldest, *others = parts
        for other in others:
            oldest.absorb(other)
            self._open.remove(other)
            self._by_source = {
                key: oldest if each is other else each for key, each in self._by_source.items()
            }
        return oldest


def _new_attack(report: AttackReport, now: float) -> Attack:
    check = zlib.crc32(f"{report.kind} {report.target}".encode()) >> 8
    return Attack(
        f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{check:06x}", report.target, now, now, now
    )


def _belongs(report: AttackReport, attack: Attack) -> bool:
    network = network_of(report.target)
    if network is None or network == attack.network:
        return network is not None or report.target == attack.target
    return is_within(attack.target, network) and any(
        each.protocol == report.protocol for each in attack.vectors
    )


def _has_kind(attack: Attack, kind: str) -> bool:
    return any(each.kind == kind for each in attack.vectors)


def _neighbourhood(network: Network) -> Network | None:
    lengths = [each for each in NEIGHBOURHOODS[network.version] if each < network.prefixlen]
    return network.supernet(new_prefix=lengths[0]) if lengths else None


def _seconds(nanoseconds: int) -> float:
    return round(nanoseconds / SECOND, 3)
