"""IPVS's three defences, which guard the gateway's own table. They are reviewed once a second."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.events import Event
from inline.engine.journal import Journal
from inline.engine.tcp.connections import Connections
from inline.engine.tcp.policy import ALWAYS, AUTO, OFF, TRIGGERED, Policy
from inline.units import SECOND

SWEEP_PERIOD: Final = 32 * SECOND  # `drop_entry` visits a thirty-second of the table each second
NEVER: Final = -1


@final
class Switch:
    """One defence. In the automatic modes, `mode` moves between 1 and 2 as it does in IPVS."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.mode: i64 = OFF
        self._configured: i64 = OFF

    def configure(self, mode: i64) -> None:
        if mode != self._configured:
            self.mode = self._configured = mode

    def is_on(self) -> bool:
        return self.mode >= TRIGGERED

    def follow(self, is_short_of_room: bool) -> bool:
        """Whether the mode changed."""
        before = self.mode
        if before not in (OFF, ALWAYS):
            self.mode = TRIGGERED if is_short_of_room else AUTO
        return self.mode != before


@final
class IpvsDefences:
    def __init__(self, policy: Policy, connections: Connections, journal: Journal) -> None:
        self.drop_entry = Switch("drop_entry")
        self.drop_packet = Switch("drop_packet")
        self.secure_tcp = Switch("secure_tcp")
        self.switches = [self.drop_entry, self.drop_packet, self.secure_tcp]
        self.rate: i64 = 0  # one new connection in this many is dropped
        self._connections = connections
        self._journal = journal
        self._countdown: i64 = 0
        self._review_at: i64 = NEVER
        self._sweep_owed: i64 = 0
        self.apply(policy)

    def apply(self, policy: Policy) -> None:
        self.policy = policy
        self.drop_entry.configure(policy.drop_entry)
        self.drop_packet.configure(policy.drop_packet)
        self.secure_tcp.configure(policy.secure_tcp)
        self._set_rate()

    def available(self) -> i64:
        return self._connections.table.capacity - self._connections.half_open()

    def takes_next(self) -> bool:
        """`drop_packet` counts down; it does not roll dice."""
        self._countdown -= 1
        if self._countdown > 0:
            return False
        self._countdown = self.rate
        return True

    def tick(self, now: i64, elapsed: i64) -> None:
        if self._review_at == NEVER:
            self._review_at = now + SECOND
        elif now >= self._review_at:
            self._review_at = now + SECOND - (now - self._review_at) % SECOND
            self._review(now)
        if self.drop_entry.is_on():
            self._sweep_owed += self._connections.table.capacity * min(elapsed, SECOND)
            self._connections.sweep(self._sweep_owed // SWEEP_PERIOD, now)
            self._sweep_owed %= SWEEP_PERIOD

    def _review(self, now: i64) -> None:
        available, threshold = self.available(), self.policy.amemthresh
        for switch in self.switches:
            if switch.follow(available < threshold):
                detail = f"half-open entries leave {available} free; amemthresh is {threshold}"
                self._journal.record(
                    Event(now, "defence_on" if switch.is_on() else "defence_off", switch.name, "TCP", detail)
                )
        self._set_rate()

    def _set_rate(self) -> None:
        shortfall = self.policy.amemthresh - self.available()
        if self.drop_packet.mode == ALWAYS:
            self.rate = self.policy.am_droprate
            self._countdown = min(self._countdown, self.rate)
        elif self.drop_packet.is_on() and shortfall > 0:
            self.rate = self._countdown = self.policy.amemthresh // shortfall
        else:
            self.rate = self._countdown = 0
