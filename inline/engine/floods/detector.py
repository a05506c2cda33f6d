"""Finds the targets of floods, and gives each a `Flood` and its share of the filters.

Each unsolicited sample is added to the rate of its address and of the networks around it. When a rate passes
its threshold, a `Flood` begins to watch the narrowest target that takes most of it. From then on the target's
samples go to that flood alone, so it cannot make its neighbours look attacked, nor hide another flood beside
it. A network that is only busy still lets each of its hosts be found.
"""

from collections import deque
from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.alarm import FOREVER
from inline.engine.events import Event, Saved
from inline.engine.floods.flood import WINDOW, Flood, Learned
from inline.engine.floods.links import Links
from inline.engine.floods.matcher import Prefix
from inline.engine.floods.policy import Policy
from inline.engine.floods.rates import Load, Rate, Trend
from inline.engine.floods.records import Records
from inline.engine.floods.sampling import ANSWER, FIRST, Sample
from inline.engine.floods.targets import Targets
from inline.engine.guard import Context
from inline.engine.hosts import ByHost
from inline.metrics import MetricSample
from inline.rules.values import network_text
from inline.throttle import Throttle
from inline.units import SECOND
from inline.wire.address import Address, address_text, full_length

MAX_FLOODS: Final = 64
MAX_FILTERS: Final = 128
MAX_FILTERS_EACH: Final = 16
MUCH_LARGER: Final = 2  # a flood must be, to take another's place
# The sample is capped, so this holds seconds of it, and no flood to other addresses can evict a victim.
MAX_TARGETS: Final = 16_384
CARPET: Final = 4  # so many attacks in one network are one attack on the network
MOST: Final = 0.75
RECENT_SAMPLES: Final = 8192
NOTICE_SECONDS: Final = 600


@final
class Tally:
    """Of one address or network."""

    def __init__(self, now: i64) -> None:
        self.rate = Rate()
        self.usual = Trend(now)  # new flows to ports that are no service


@final
class Detector:
    def __init__(self, learned: Learned, context: Context, policies: ByHost[Policy]) -> None:
        self.started_at: i64 = FOREVER  # when Inline did, if it knew nothing then
        self.policies = policies
        self._learned = learned
        self._context = context
        self._targets = Targets(context.hosts, context.seed)
        self._tallies = Records[Tally]("flood_targets", MAX_TARGETS)
        self._floods: dict[int, Flood] = {}  # by the key of the target
        self._recent: deque[Sample] = deque(maxlen=RECENT_SAMPLES)  # of the hosts that may yet get a flood
        self._notices = Throttle(NOTICE_SECONDS)

    def refit(self) -> None:
        """Call when the hosts have changed."""
        self._targets = Targets(self._context.hosts, self._context.seed)
        for flood in self._floods.values():
            self._targets.refit(flood.target)

    def has_floods(self) -> bool:
        return len(self._floods) > 0

    def flood_at(self, address: Address) -> Flood | None:
        """The narrowest."""
        found = None
        for flood in self._floods.values():
            if flood.target.holds(address) and (found is None or flood.target.length > found.target.length):
                found = flood
        return found

    def is_attacked(self, sample: Sample) -> bool:
        flood = self.flood_at(sample.destination)
        return flood is not None and flood.is_attacked(sample.at)

    def attacks(self) -> list[Flood]:
        return [each for each in self._floods.values() if each.record.is_open()]

    def note(self, sample: Sample) -> None:
        """Of an unsolicited packet, or of an answer that stands for one."""
        flood = self.flood_at(sample.destination)
        if flood is not None:
            is_attacked = flood.is_attacked(sample.at)
            flood.add(sample)
            if sample.role == FIRST and not sample.is_served:
                flood.usual.add(sample.packets, is_attacked, sample.at)
            if is_attacked or not flood.target.is_network:  # then no narrower flood can want it
                return
        self._recent.append(sample)
        if sample.role != ANSWER:
            self._detect(sample, 0 if flood is None else flood.target.length + 1)

    def note_untracked(self, sample: Sample) -> None:
        """Without conntrack nothing tells a flood from the host's own traffic, so this is only said."""
        key = self._targets.key(sample.destination, full_length(sample.destination)) ^ 1
        rate = self._tally(key, sample.at).rate
        rate.add(sample)
        if self.policies.of(sample.destination).is_over(rate.load(sample.at), False):
            host = address_text(sample.destination)
            if self._notices.allows(host, sample.at / SECOND):
                detail = (
                    f"{rate.load(sample.at).packets:,.0f} packets a second pass, because your own rules keep"
                    f" them out of conntrack. If nobody asked for them, their vector is {sample.vector}"
                )
                self._context.journal.record(Event(sample.at, "notice", "unfiltered_traffic", host, detail))

    def tick(self, links: Links, now: i64) -> None:
        floods = sorted(self._floods.values(), key=lambda each: each.began, reverse=True)
        if floods:
            links.measure(floods, self._latest(now), now)
        for flood in floods:
            if flood in self._floods.values():
                excess = links.excess_at(flood.target)
                links.relieve(flood.target, excess - self._review(flood, excess, now))

    def restore(self, saved: Saved, now: i64) -> None:
        high, low, length = saved.key
        if len(self._floods) < MAX_FLOODS:
            self._open(self._targets.at((u64(high), u64(low)), length), now).resume(saved, now)

    def metrics(self) -> list[MetricSample]:
        return self._tallies.metrics()

    def _tally(self, key: u64, now: i64) -> Tally:
        return self._tallies.find(key) or self._tallies.add(key, Tally(now))

    def _policy_at(self, address: Address, length: i64) -> Policy:
        return self.policies.at(self._context.hosts.index_holding(address, length))

    def _latest(self, now: i64) -> list[Sample]:
        while self._recent and now - self._recent[0].at >= WINDOW:
            self._recent.popleft()
        return list(self._recent)

    def _review(self, flood: Flood, excess: float, now: i64) -> float:
        was_attack = flood.record.is_open()
        # Each flood is sure of an equal share, and may use what the others leave.
        others = sum([len(each.filters.in_force()) for each in self._floods.values() if each is not flood])
        room = min(MAX_FILTERS_EACH, max(MAX_FILTERS // len(self._floods), MAX_FILTERS - others))
        policy = self._policy_at(flood.target.address, flood.target.length)
        if policy.is_on:
            excess = flood.review(policy, room, excess, now)
        if flood.is_over(policy, now) or not policy.is_on:
            self._close(flood)
            flood.end("unsolicited traffic is under the thresholds again", now)
        elif flood.record.is_open() and not was_attack:
            self._merge_around(flood, now)
        return excess

    def _detect(self, sample: Sample, shortest: i64) -> None:
        address, now = sample.destination, sample.at
        for length in self._targets.lengths(address):
            if length < shortest:
                return
            tally, is_network = (
                self._tally(self._targets.key(address, length), now),
                length < full_length(address),
            )
            tally.rate.add(sample)
            if sample.role == FIRST and not sample.is_served:
                tally.usual.add(sample.packets, False, now)
            load, policy = tally.rate.load(now), self._policy_at(address, length)
            if policy.is_over(load, is_network) and self._make_room(address, length, load, now):
                by_size = policy.is_too_heavy_only(load, is_network)
                self._start(self._narrowed(self._targets.at(address, length), by_size, now), now)
                return

    def _narrowed(self, target: Prefix, by_size: bool, now: i64) -> Prefix:
        """The narrowest target that has had most of this one's traffic in the last second."""
        weights: dict[tuple[int, int], int] = {}
        examples: dict[tuple[int, int], Sample] = {}
        total = 0
        for sample in self._latest(now):
            if sample.role != ANSWER and target.holds(sample.destination):
                weight = sample.size if by_size else sample.packets
                total += weight
                for length in self._targets.lengths(sample.destination):
                    part = (length, int(self._targets.key(sample.destination, length)))
                    weights[part], examples[part] = weights.get(part, 0) + weight, sample
        part = max([part for part, weight in weights.items() if weight >= MOST * total])
        return self._targets.at(examples[part].destination, part[0])

    def _start(self, target: Prefix, now: i64) -> None:
        # What it has added to the networks around it must not start a flood there too.
        for length in self._targets.around(target):
            if length <= target.length:
                self._tally(self._targets.key(target.address, length), now).rate = Rate()
        if int(self._targets.key(target.address, target.length)) in self._floods:
            return
        for wider in self._floods.values():
            if wider.target.contains(target):
                wider.release(target)
        flood = self._open(target, now)
        for sample in self._latest(now):
            if target.holds(sample.destination):
                flood.add(sample)
        if not target.is_network:
            others = [each for each in self._recent if not target.holds(each.destination)]
            self._recent = deque(others, maxlen=RECENT_SAMPLES)
        self._review(flood, 0.0, now)

    def _make_room(self, address: Address, length: i64, load: Load, now: i64) -> bool:
        """When the places are taken, the flood with the least to stop gives way to a much larger one."""
        if len(self._floods) < MAX_FLOODS:
            return True
        smallest = min(self._floods.values(), key=lambda each: (self._size_of(each), each.passing.packets))
        size = self._policy_at(address, length).level_at(load, length < full_length(address))
        if size >= MUCH_LARGER * self._size_of(smallest):
            self._close(smallest)
            smallest.end(f"a larger flood has taken its place, of {MAX_FLOODS}", now)
            return True
        if self._notices.allows("full", now / SECOND):
            detail = f"NOT STOPPED, because {MAX_FLOODS} other floods are under way"
            target = network_text(self._targets.at(address, length).network)
            self._context.journal.record(Event(now, "fault", "too_many_floods", target, detail))
        return False

    def _size_of(self, flood: Flood) -> float:
        policy = self._policy_at(flood.target.address, flood.target.length)
        return policy.level(flood.attack, flood.target) if flood.record.is_open() else 0.0

    def _open(self, target: Prefix, now: i64) -> Flood:
        key = self._targets.key(target.address, target.length)
        flood = self._floods[int(key)] = Flood(
            target, self._tally(key, now).usual, self._learned, self._context, now
        )
        flood.started_at = self.started_at
        return flood

    def _close(self, flood: Flood) -> None:
        del self._floods[int(self._targets.key(flood.target.address, flood.target.length))]

    def _merge_around(self, flood: Flood, now: i64) -> None:
        """A new attack may hold others, or make a carpet of the others in its network."""
        whole = flood
        for length in self._targets.around(flood.target):
            network, policy = (
                self._targets.at(flood.target.address, length),
                self._policy_at(flood.target.address, length),
            )
            parts = [each for each in self.attacks() if network.contains(each.target)]
            level = sum([policy.level(each.attack, network) for each in parts])
            if length < flood.target.length and len(parts) >= CARPET and level >= 1:
                whole = self._floods.get(int(self._targets.key(network.address, length))) or self._open(
                    network, now
                )
                break
        for part in self.attacks():
            if part is not whole and whole.target.contains(part.target):
                self._close(part)
                whole.absorb(part, now)
