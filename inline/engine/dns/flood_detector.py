"""Says once that a DNS flood has begun, and once that it is over."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.dns.rate_limiter import Client
from inline.engine.journal import Journal
from inline.engine.outcome import Outcome
from inline.units import SECOND
from inline.wire.address import Address, address_text

ATTACK: Final = "dns_flood"
LEVEL: Final = 50  # limited packets in a second; fewer is a noisy client
HOLD_SECONDS: Final = 10


@final
class FloodDetector:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._target = ""  # the server that was flooded first; empty while all is quiet
        self._second: i64 = 0
        self._in_second: i64 = 0
        self._in_attack: i64 = 0
        self._holds_until: i64 = 0

    def count(self, packets: i64, now: i64) -> bool:
        """Count limited packets. True if they begin a flood, which the caller then names with `start`."""
        if now // SECOND != self._second:
            self._second = now // SECOND
            self._in_second = 0
        self._in_second += packets
        self._in_attack += packets
        if 2 * self._in_second >= LEVEL:
            self._holds_until = self._second + HOLD_SECONDS
        return self._in_second >= LEVEL and len(self._target) == 0

    def start(self, server: Address, outcome: Outcome, client: Client) -> None:
        self._target = address_text(server)
        self._in_attack = self._in_second
        self._journal.attack_started(
            ATTACK, self._target, f"{outcome.reason}, first for {client.prefix()}", client.now
        )

    def tick(self, now: i64) -> None:
        if self._target and now // SECOND > self._holds_until:
            self._journal.attack_ended(ATTACK, self._target, f"{self._in_attack} packets limited", now)
            self._target = ""
