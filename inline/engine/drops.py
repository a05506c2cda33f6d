"""How many packets were limited for each server, and why, since the shell last asked."""

from typing import Final, NamedTuple, final

from mypy_extensions import i64

from inline.engine.address_set import AddressSet
from inline.engine.outcome import OUTCOMES, VERDICTS, Outcome
from inline.engine.table import column
from inline.wire.address import Address, same
from inline.wire.packet import UDP, Packet

MAX_SERVERS: Final = 512  # between two collections
ANY_SERVER: Address = (0, 0)  # stands for those that found no room; mypyc cannot make it Final


class Drops(NamedTuple):
    """It can cross a process boundary as JSON."""

    high: int  # the halves of the server's address
    low: int
    verdict: str  # "accept" if only report-only let them pass
    reason: str
    packets: int


@final
class _Counts:
    def __init__(self) -> None:
        self.packets = column(len(OUTCOMES))  # by outcome


@final
class DropCounter:
    def __init__(self) -> None:
        self._by_server: dict[Address, _Counts] = {}
        # A flood is mostly at one server, whose counts are then found with no look-up.
        self._server: Address = ANY_SERVER
        self._counts: _Counts | None = None

    def count(self, packet: Packet, outcome: Outcome, servers: AddressSet) -> None:
        """Between two servers, a packet belongs to the one that is called."""
        is_response = packet.protocol == UDP and packet.dns.is_response
        first: Address = packet.source if is_response else packet.destination
        second: Address = packet.destination if is_response else packet.source
        if servers.holds(first, packet.version):
            self.add(first, outcome, 1)
        elif servers.holds(second, packet.version):
            self.add(second, outcome, 1)

    def add(self, server: Address, outcome: Outcome, packets: i64) -> None:
        counts = self._counts
        if counts is None or not same(server, self._server):
            counts = self._counts = self._counts_of(server)
            self._server = server
        counts.packets[outcome.index] += packets

    def take(self) -> list[Drops]:
        taken, self._by_server, self._counts = self._by_server, {}, None
        return [
            Drops(int(high), int(low), VERDICTS[each.verdict], each.reason or "", counts.packets[each.index])
            for (high, low), counts in taken.items()
            for each in OUTCOMES
            if counts.packets[each.index]
        ]

    def _counts_of(self, server: Address) -> _Counts:
        counts = self._by_server.get(server)
        if counts is None and len(self._by_server) >= MAX_SERVERS:
            server = ANY_SERVER
            counts = self._by_server.get(server)
        if counts is None:
            counts = self._by_server[server] = _Counts()
        return counts
