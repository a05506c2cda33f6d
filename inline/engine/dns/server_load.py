"""Finds a name server that is falling behind under random names, with no rate to be told.

Every response is seen anyway. When most of a server's are for missing names, the kernel is asked for the
queries too, and the two are compared. The server is *behind* if it leaves a tenth of them unanswered in
several windows in a row. A dead server denies no name, a crowd asks for names that exist, and a pause leaves
a window with no denials in it, so none of those is taken for random names.
"""

from ipaddress import ip_network
from typing import Final, NamedTuple, final

from mypy_extensions import i64

from inline.engine.alarm import SlidingCounter
from inline.engine.floods.filter import Match
from inline.engine.guard import Context
from inline.engine.leases import Action, Lease
from inline.units import SECOND
from inline.wire.address import Address, same

LEAST_MISSING: Final = 100  # a second; no server is troubled by fewer
WINDOW: Final = SECOND // 4
WINDOWS_BEHIND: Final = 3
IN_FLIGHT: Final = 32  # queries by which one window may fall short through chance
MAJOR_ZONE: Final = 16  # a zone with less than one in this many of the missing names is a bystander
MAX_SERVERS: Final = 16
MAX_ZONES: Final = 64
# A set in the kernel cannot hold a prefix of no length.
ALL_QUERIES: Final = [
    Lease(Action.QUEUE_QUERIES, Match(source=ip_network(half)), 3)
    for half in ("0.0.0.0/1", "128.0.0.0/1", "::/1", "8000::/1")
]


class Shortfall(NamedTuple):
    """A zone whose server is behind."""

    zone: bytes
    missing: int  # names a second that the server answered
    room: int  # how many it could answer besides all of its other queries
    is_to_blame: bool  # missing names are most of the server's work


@final
class ServerLoad:
    """One server, in the current window."""

    def __init__(self, server: Address, now: i64) -> None:
        self.server = server
        self.windows_behind: i64 = 0
        self.since = now
        self.asked: i64 = 0
        self.answered: i64 = 0
        self.missing: i64 = 0
        self.zones: dict[bytes, int] = {}  # of the missing names

    def is_behind(self) -> bool:
        return self.missing > 0 and self.asked - self.answered > IN_FLIGHT + self.asked // 10

    def shortfalls(self, is_to_blame: bool, now: i64) -> list[Shortfall]:
        # The server loses queries at random, so the others were answered in the same share as all.
        others_asked = (self.answered - self.missing) * self.asked // self.answered
        room = max(self.answered - others_asked, 0)
        rates = [
            (zone, count * SECOND // (now - self.since))
            for zone, count in self.zones.items()
            if count * MAJOR_ZONE >= self.missing
        ]
        return [Shortfall(zone, rate, rate * room // self.missing, is_to_blame) for zone, rate in rates]

    def restart(self, now: i64) -> None:
        self.since = now
        self.asked = self.answered = self.missing = 0
        self.zones.clear()


@final
class ServerLoads:
    def __init__(self, context: Context) -> None:
        self._leases = context.leases
        self._least_missing: i64 = max(LEAST_MISSING // context.workers, 1)
        self._missing = SlidingCounter(SECOND, 1)  # at any server
        self._loads: list[ServerLoad] = []  # empty on an ordinary day

    def count_query(self, server: Address) -> None:
        load = self._load_of(server)
        if load is not None:
            load.asked += 1

    def count_response(self, server: Address) -> None:
        load = self._load_of(server)
        if load is not None:
            load.answered += 1

    def count_missing(self, server: Address, zone: bytes, now: i64) -> None:
        """The response that was last counted is for a missing name."""
        load = self._load_of(server)
        if load is not None:
            load.missing += 1
            if len(load.zones) < MAX_ZONES or zone in load.zones:
                load.zones[zone] = load.zones.get(zone, 0) + 1
        elif self._missing.count(1, now) >= self._least_missing and len(self._loads) < MAX_SERVERS:
            self._loads.append(ServerLoad(server, now))

    def review(self, is_defending: bool, now: i64) -> list[Shortfall]:
        """A defence hides its own cause, so while there is one every server stays watched."""
        shortfalls: list[Shortfall] = []
        needs_queries = is_defending
        for load in [each for each in self._loads if now - each.since >= WINDOW]:
            is_many = load.missing * SECOND >= self._least_missing * (now - load.since)
            is_suspect = is_many and 2 * load.missing >= load.answered
            needs_queries = needs_queries or is_suspect
            load.windows_behind = load.windows_behind + 1 if load.is_behind() else 0
            if load.windows_behind >= WINDOWS_BEHIND:
                shortfalls += load.shortfalls(is_suspect, now)
                load.windows_behind = 0
            load.restart(now)
            if not is_suspect and not is_defending:
                self._loads.remove(load)
        if needs_queries:
            for lease in ALL_QUERIES:
                self._leases.ask(lease, now)
        return shortfalls

    def _load_of(self, server: Address) -> ServerLoad | None:
        for load in self._loads:
            if same(load.server, server):
                return load
        return None
