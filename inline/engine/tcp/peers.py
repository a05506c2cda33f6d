"""Tells the other workers, and the one that will replace this one, what is known of the targets.

Each worker sees only its own clients, but what one finds about a target holds for them all. Only first-hand
findings travel, so workers cannot keep each other alert.
"""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.events import PeerUpdate, Saved
from inline.engine.guard import Context
from inline.engine.tcp.target import CALM, Target
from inline.engine.tcp.targets import MAX_TARGETS
from inline.engine.ttl_set import TtlSet
from inline.units import SECOND

# The scope, whether it is served, the address's halves, length, port, phase, and whether it is one-way.
TARGET_TOPIC: Final = "tcp_target"
TARGET_SECONDS: Final = 15
SERVED_TOPIC: Final = "tcp_served"  # the address's halves, and the port
SERVED_SECONDS: Final = 86_400


@final
class Peers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._journal = context.journal
        # Those that need not be told of again yet.
        self._findings = TtlSet("tcp_findings", MAX_TARGETS, SECOND // 2)
        self._served = TtlSet("tcp_served", MAX_TARGETS, 600 * SECOND)

    def share(self, target: Target, shows_load: bool, now: i64) -> None:
        high, low = target.address
        is_one_way = target.route.is_one_way and target.route.shows_one_way()
        if (shows_load or is_one_way) and _is_due(self._findings, target, now):
            where = (int(high), int(low), int(target.length), int(target.port))
            phase = target.phase if shows_load else CALM
            state = (int(target.scope), int(target.is_served), *where, int(phase), int(is_one_way))
            self._journal.save(Saved(TARGET_TOPIC, (int(target.key),), TARGET_SECONDS, state))
            if self._context.workers > 1:
                self._journal.announce(PeerUpdate(TARGET_TOPIC, state))

    def withdraw(self, target: Target) -> None:
        """It is calm again, so the next worker must not take up an attack that has ended."""
        self._journal.save(Saved(TARGET_TOPIC, (int(target.key),), 0))

    def save_served(self, service: Target, now: i64) -> None:
        if _is_due(self._served, service, now):
            high, low = service.address
            self._journal.save(Saved(SERVED_TOPIC, (int(high), int(low), int(service.port)), SERVED_SECONDS))


def _is_due(told: TtlSet, target: Target, now: i64) -> bool:
    if told.holds(target.key, now):
        return False
    told.add(target.key, now)
    return True
