"""`--against`: a second engine judges the same packets, and each disagreement is put down to a client."""

from typing import Any, Final, NamedTuple, final

from mypy_extensions import i64

from inline.capture.frame import Frame
from inline.engine.engine import Engine
from inline.engine.floods.policy import FLOOD_FILTER
from inline.engine.outcome import ACCEPT, BLOCKED, OUTCOMES, VERDICTS, Outcome
from inline.engine.ports import ports_of
from inline.engine.table import ABSENT, Table, column, wide_column
from inline.replay.excerpt import lead_in
from inline.replay.judge import Observer
from inline.replay.kernel.kernel import SimulatedKernel
from inline.rules import Rules
from inline.rules.values import IPNetwork
from inline.wire.address import Address, address_text
from inline.wire.hashing import mix_address
from inline.wire.packet import UDP, Packet

MAX_CLIENTS: Final = 1 << 16
CHANGES: Final = 9  # one count for each pair of verdicts
# Forged sources appear once each. Their own lane keeps them from flushing the clients that matter.
ONCE: Final = 0
REPEATED: Final = 1


class Difference(NamedTuple):
    address: str
    packets: int
    changes: list[tuple[str, str, int]]  # the verdict, the other rules' verdict, and how often
    reasons: list[str]  # the latest that each side gave

    def to_json(self) -> dict[str, Any]:
        changes = [{"verdict": ours, "against": theirs, "packets": n} for ours, theirs, n in self.changes]
        return {"address": self.address, "packets": self.packets, "changes": changes, "reasons": self.reasons}


@final
class Side:
    def __init__(self, rules: Rules, engine: Engine, capacity: i64) -> None:
        self.engine = engine
        self.verdicts = column(len(VERDICTS))
        self.latest = column(capacity)  # for each client, the index of the last outcome that limited it
        self._udp_ports = ports_of(rules.dns.ports if rules.dns else ())
        self._tcp_ports = ports_of(rules.tcp.ports if rules.tcp else ())

    def client_of(self, outcome: Outcome) -> Address:
        """Of the packet that this side has just limited."""
        packet = self.engine.packet
        if outcome is BLOCKED.dropped or outcome is FLOOD_FILTER.dropped:
            return packet.source
        if not self.engine.context.protects(packet.source, packet.version):
            return packet.source
        if packet.protocol == UDP:
            answers = packet.dns.is_response and self._udp_ports.holds(packet.source_port)
        else:
            answers = not self._tcp_ports.holds(packet.destination_port)
        return packet.destination if answers else packet.source


@final
class RulesComparison(Observer):
    def __init__(self, rules: Rules, other: Rules, parser: str = "fast", capacity: i64 = MAX_CLIENTS) -> None:
        self.packets: i64 = 0  # that were treated differently
        self.complete = True  # false once a client has been forgotten to make room
        self._kernel = SimulatedKernel(other, parser=parser)
        self.theirs = Side(other, self._kernel.engine, capacity)
        self.ours = self.theirs  # until the replay starts
        self._rules = rules
        self._other = other
        self._lists_no_servers = not other.gateway.servers
        self._table = Table(capacity, 2)
        self._high = wide_column(capacity)
        self._low = wide_column(capacity)
        self._changes = column(capacity * CHANGES)

    def start(self, engine: Engine) -> None:
        self.ours = Side(self._rules, engine, self._table.capacity)

    def found_servers(self, servers: list[IPNetwork]) -> None:
        if self._lists_no_servers:
            self._other = self._other.with_servers(servers)
            self._kernel.apply(self._other)

    def found_excerpt(self, frames: list[Frame]) -> None:
        lead_in(self._kernel, self._other, frames)

    def ticked(self, now: i64) -> None:
        self._kernel.tick(now)

    def judged(self, frame: Frame, packet: Packet, outcome: Outcome) -> None:
        other = self._kernel.judge(frame.ip_data, frame.ip_start, frame.ip_end, frame.now)
        self.ours.verdicts[outcome.verdict] += 1
        self.theirs.verdicts[other.verdict] += 1
        if other.verdict == outcome.verdict:
            return
        self.packets += 1
        slot = self._slot(
            self.ours.client_of(outcome) if outcome.verdict != ACCEPT else self.theirs.client_of(other)
        )
        self._changes[slot * CHANGES + outcome.verdict * 3 + other.verdict] += 1
        if outcome.verdict != ACCEPT:
            self.ours.latest[slot] = outcome.index
        if other.verdict != ACCEPT:
            self.theirs.latest[slot] = other.index

    def differences(self) -> list[Difference]:
        """The most affected client first."""
        found = [self._difference(slot) for slot in range(self._table.size)]
        return sorted(found, key=lambda difference: (-difference.packets, difference.address))

    def to_json(self) -> dict[str, Any]:
        return {
            "verdicts": dict(zip(VERDICTS, self.theirs.verdicts, strict=True)),
            "different": self.packets,
            "complete": self.complete,
            "clients": [difference.to_json() for difference in self.differences()],
        }

    def _slot(self, client: Address) -> i64:
        table, key = self._table, mix_address(0, client)
        slot = table.find(key)
        if slot != ABSENT:
            table.touch(slot, REPEATED)
            return slot
        if table.is_full():
            self.complete = False
            table.remove(table.expendable(ONCE, REPEATED))
        slot = table.insert(key, ONCE)
        self._high[slot], self._low[slot] = client
        self.ours.latest[slot] = self.theirs.latest[slot] = 0
        for change in range(CHANGES):
            self._changes[slot * CHANGES + change] = 0
        return slot

    def _difference(self, slot: i64) -> Difference:
        counts = [int(self._changes[slot * CHANGES + change]) for change in range(CHANGES)]
        changes = [(VERDICTS[pair // 3], VERDICTS[pair % 3], n) for pair, n in enumerate(counts) if n]
        reasons = {OUTCOMES[side.latest[slot]].reason or "" for side in (self.ours, self.theirs)}
        address = address_text((self._high[slot], self._low[slot]))
        return Difference(address, sum(counts), changes, sorted(reasons - {""}))
