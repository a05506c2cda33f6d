"""How far the traffic exceeds what the links behind the gateway can carry.

All hosts share those links, which go by `NO_HOST` here. A host with a capacity of its own has a second bound.
"""

from typing import final

from mypy_extensions import i64

from inline.engine.floods.flood import Flood
from inline.engine.floods.matcher import Prefix
from inline.engine.floods.policy import Policy
from inline.engine.floods.rates import Rate, load_of
from inline.engine.floods.sampling import ANSWER, Sample
from inline.engine.hosts import NO_HOST, ByHost
from inline.wire.address import Address


@final
class Links:
    def __init__(self, policies: ByHost[Policy]) -> None:
        self.policies = policies
        self._solicited: dict[int, Rate] = {}  # apart from TCP, which makes room by itself
        self._excess: dict[int, float] = {}  # in bytes a second

    def note_solicited(self, sample: Sample) -> None:
        for host in self._bounds_of(sample.destination, 128):
            self._solicited_to(host).add(sample)

    def measure(self, floods: list[Flood], recent: list[Sample], now: i64) -> None:
        """`recent` has the unsolicited samples of the last second."""
        by_host: dict[int, list[Flood]] = {}
        for flood in floods:
            for host in self._bounds_of(flood.target.address, flood.target.length):
                by_host.setdefault(host, []).append(flood)
        self._excess = {host: self._excess_of(host, own, recent, now) for host, own in by_host.items()}

    def excess_at(self, target: Prefix) -> float:
        return max(
            [self._excess[host] for host in self._bounds_of(target.address, target.length)], default=0.0
        )

    def relieve(self, target: Prefix, size: float) -> None:
        """A limit at the target has taken so many bytes a second off its links."""
        for host in self._bounds_of(target.address, target.length):
            self._excess[host] -= size

    def _bounds_of(self, address: Address, length: i64) -> list[int]:
        """Those on the way to a target whose capacity is known."""
        shared = self.policies.default.room
        host = self.policies.hosts.index_holding(address, length) if self.policies.differs else NO_HOST
        bounds: list[int] = [NO_HOST] if shared else []
        own = self.policies.at(host).room
        if own > 0 and own != shared:
            bounds.append(host)
        return bounds

    def _solicited_to(self, host: int) -> Rate:
        if host not in self._solicited:
            self._solicited[host] = Rate()
        return self._solicited[host]

    def _excess_of(self, host: int, floods: list[Flood], recent: list[Sample], now: i64) -> float:
        others = [each for each in recent if not each.is_watched and each.role != ANSWER]
        if host != NO_HOST:
            others = [each for each in others if self.policies.hosts.index_of(each.destination) == host]
        total, room = load_of(others), self.policies.at(host).room
        total.include(self._solicited_to(host).load(now))
        for flood in floods:
            total.include(flood.passing)
        # Chance must not set a limit, nor lift one.
        is_limited = any(each.is_limited_for_links() for each in floods)
        return total.size - room if is_limited or total.size * total.certainty() > room else 0.0
