"""The table of targets, and which of them a SYN counts against.

A SYN counts against its service, its host and its network, in that order, but stops at the first that is
already busy. So a flood at one service alerts that service alone, and it takes four or more to alert their
host or network. The narrowest target on alert is the SYN's *defender*.

A network is the entry of `gateway.servers` that holds the address, and never less than a /24 or a /64.
It is one target for each way in which `[[host]]` tables change the rules within it.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.alarm import BUCKET_BITS
from inline.engine.hosts import ByHost
from inline.engine.table import ABSENT, Table
from inline.engine.tcp.names import subnet_length
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.segment import Segment
from inline.engine.tcp.target import CALM, HOST, NETWORK, SERVICE, Target
from inline.wire.address import Address, is_ipv4, prefix_of, same
from inline.wire.hashing import mix, mix_address

MAX_TARGETS: Final = 4096
MAX_DEFENDED: Final = MAX_TARGETS // 2
# Lanes, in the order in which they give up entries. Each keeps an eighth of the table, and the last all.
UNSERVED: Final = 0
ONE_WAY: Final = 1
SERVED: Final = 2
DEFENDED: Final = 3
REVIEWED_LANES: Final = (ONE_WAY, DEFENDED)  # even when no packet comes


@final
class Targets:
    def __init__(self, policies: ByHost[Policy], seed: u64) -> None:
        self._policies = policies
        self.table = Table(MAX_TARGETS, DEFENDED + 1)
        self.evictions: i64 = 0
        self._seed = seed
        self._targets: list[Target] = []

    def apply(self, policies: ByHost[Policy]) -> None:
        self._policies = policies
        for target in self._targets:
            target.policy = policies.of(target.address)

    def service_key(self, address: Address, port: i64) -> u64:
        return mix(mix_address(self._seed, address), u64(port))

    def key_of(self, scope: i64, address: Address, port: i64, is_served: bool) -> u64:
        if scope == SERVICE:
            return self.service_key(address, port)
        beyond_every_port = (2 * scope + (1 if is_served else 0)) << 16
        if scope == HOST:
            return self.service_key(address, beyond_every_port)
        policy = self._policies.of(address)
        start = policy.networks.start_of(address, 4 if is_ipv4(address) else 6)
        return self.service_key(prefix_of(start, subnet_length(start)), beyond_every_port) ^ policy.key

    def find(self, key: u64, now: i64) -> Target | None:
        slot = self.table.find(key)
        return None if slot == ABSENT else self.at(slot, now)

    def at(self, slot: i64, now: i64) -> Target:
        target = self._targets[slot]
        if now >> BUCKET_BITS > target.bucket:
            target.advance(now)
            self.file(target)
        return target

    def open(self, scope: i64, address: Address, port: i64, is_served: bool, now: i64) -> Target:
        """The target's entry, which is made if need be."""
        key = self.key_of(scope, address, port, is_served)
        slot = self.table.find(key)
        if slot == ABSENT:
            if self.table.is_full():
                self._evict()
            slot = self.table.insert(key, UNSERVED)
            target = Target(
                key,
                slot,
                scope,
                address,
                port if scope == SERVICE else 0,
                is_served,
                self._policies.of(address),
            )
            self._targets[slot : slot + 1] = [target]
        return self.at(slot, now)

    def service(self, segment: Segment, now: i64) -> Target:
        service = segment.service
        if service is None:
            service = segment.service = self.open(SERVICE, segment.server, segment.port, False, now)
        return service

    def around(self, segment: Segment, scope: i64, may_open: bool, now: i64) -> Target | None:
        """The segment's service, host or network."""
        service = segment.service
        if scope == SERVICE:
            return self.service(segment, now) if may_open else service
        is_served = service is not None and service.is_served
        if may_open:
            return self.open(scope, segment.server, 0, is_served, now)
        return self.find(self.key_of(scope, segment.server, 0, is_served), now)

    def defender(self, segment: Segment, now: i64) -> Target | None:
        service = segment.service
        if service is not None and service.phase != CALM:
            return service
        if self.table.count(DEFENDED) == 0:
            return None
        for scope in range(HOST, NETWORK + 1):
            target = self.around(segment, scope, False, now)
            if target is not None and target.phase != CALM:
                return target
        # A carpet also falls on services that have not yet had a chance to answer, and may share a backlog.
        network = self.find(self.key_of(NETWORK, segment.server, 0, True), now)
        return network if network is not None and network.phase != CALM else None

    def file(self, target: Target) -> None:
        """Make the target the newest of the lane that it now belongs in."""
        lane: i64 = SERVED if target.is_served else UNSERVED
        if target.phase != CALM:
            lane = DEFENDED
        elif target.route.is_one_way or target.route.unseen.total > 0:
            lane = ONE_WAY
        self.table.touch(target.slot, lane)

    def can_defend(self, target: Target) -> bool:
        return self.table.lane_of(target.slot) == DEFENDED or self.table.count(DEFENDED) < MAX_DEFENDED

    def reviewed(self) -> list[Target]:
        found = []
        for lane in REVIEWED_LANES:
            slot = self.table.oldest(lane)
            while slot != ABSENT:
                found.append(self._targets[slot])
                slot = self.table.newer(slot)
        return found

    def served_in(self, wide: Target, now: i64) -> list[Target]:
        """The served services of a host or a network."""
        first = prefix_of(wide.address, wide.length)
        return [
            self.at(each.slot, now)
            for each in self._targets
            if each.scope == SERVICE and each.is_served and each.policy is wide.policy
            if same(prefix_of(each.address, wide.length), first)
        ]

    def speaks_for(self, target: Target) -> bool:
        """Whether its rules are those of its network. A `[[host]]`'s target may bear a wider one's name."""
        network = target.match().to
        return network is not None and self._policies.of_network(network) is target.policy

    def _evict(self) -> None:
        lane: i64 = UNSERVED
        while self.table.count(lane) <= MAX_TARGETS // 8:
            lane += 1
        self.table.remove(self.table.oldest(lane))
        self.evictions += 1
