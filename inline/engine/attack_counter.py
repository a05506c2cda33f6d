"""How a guard counts one vector of an attack on one target.

A guard makes a counter at its first suspicion, so that the packets from before it was sure are counted too.
`Journal.start_attack` makes it an attack; a counter that never gets that far is simply dropped. From then on
the shell collects an `AttackReport` twice a second, and `inline.attacks.merger` joins them into one record.

A guard holds its defences for a while after a flood, and honest packets go on coming. So packets are counted
in quarters of a second, and only a quarter that reaches the `floor` moves the first or the last packet.
"""

from typing import Any, Final, NamedTuple, final

from mypy_extensions import i64

from inline.engine.leases import Count
from inline.engine.outcome import ACCEPT, OUTCOMES, Outcome
from inline.engine.table import column
from inline.units import SECOND
from inline.wire.address import Address, address_text

QUARTER: Final = SECOND // 4
MAX_SOURCES: Final = 1024  # between two reports
MAX_SENDERS: Final = 64
LEAST_SIGHTINGS: Final = 4  # between two reports; a source that is forged at random has one
MAX_QUARTERS: Final = 128  # kept until the first report


class AttackReport(NamedTuple):
    """What one counter has counted since its last report. It can cross a process boundary as JSON."""

    kind: str
    target: str
    protocol: str
    sees_all: bool
    vector: str
    public_address: str
    detail: str
    filters: list[dict[str, Any]]
    first: int  # the times of this report's first and last packets of the attack; -1 if it has none
    last: int
    rows: list[list[int]]  # a time, and the packets, bytes, drops and report-only drops near it
    reasons: dict[str, int]  # for the drops of both sorts
    is_over: bool
    senders: dict[str, int]  # the packets of each that sent a fair share
    server: str


@final
class _Quarter:
    def __init__(self, now: i64) -> None:
        self.first = now
        self.last = now
        self.packets: i64 = 0
        self.size: i64 = 0
        self.dropped: i64 = 0
        self.reported: i64 = 0


@final
class AttackCounter:
    def __init__(self, kind: str, target: str, protocol: str, floor: i64 = 0, sees_all: bool = False) -> None:
        self.kind = kind  # such as "syn_flood"; guards that see the same thing use the same word
        self.target = target  # an address, ADDRESS:PORT, a network, a zone or a site; safe to show
        self.protocol = protocol  # "tcp", "udp", "icmp", "http" and so on
        self.floor = floor  # fewer packets a second are not the attack; 0 means a tenth of the peak
        self.sees_all = sees_all  # it also counts the packets that other guards count
        self.vector = ""  # in an operator's words, such as "NTP reflection", if `kind` will not do
        self.public_address = ""  # the target's, before DNAT
        self.server = ""  # the protected address that it concerns, if the target is no such address
        self.detail = ""  # one sentence; say here what cannot be stopped
        self.filters: list[dict[str, Any]] = []  # those in force, as JSON without counts or expiry
        self._quarters: dict[int, _Quarter] = {}
        self._quarter = _Quarter(0)
        self._quarter_ends: i64 = -1
        self._peak: i64 = 0
        self._outcomes = column(len(OUTCOMES))
        self._reasons: dict[str, int] = {}
        self._sources: dict[Address, tuple[int, int]] = {}  # the packets and the sightings of each

    def count(self, size: i64, outcome: Outcome, now: i64) -> None:
        """Count one judged packet. A slip counts as a drop."""
        if now >= self._quarter_ends:
            self._quarter, self._quarter_ends = self._quarter_at(now), (now // QUARTER + 1) * QUARTER
        quarter = self._quarter
        quarter.last = now
        quarter.packets += 1
        quarter.size += size
        if outcome.index:
            self._outcomes[outcome.index] += 1
            if outcome.verdict == ACCEPT:
                quarter.reported += 1
            else:
                quarter.dropped += 1

    def add(self, packets: i64, size: i64, since: i64, now: i64) -> None:
        """Count packets that came between two times: a weighted sample, or what the kernel counted."""
        self._spread(packets, size, 0, 0, since, now)

    def add_drops(self, packets: i64, reason: str, enforced: bool, since: i64, now: i64) -> None:
        """Say that some of the packets given to `add` were dropped, or under report-only would have been."""
        self._reasons[reason] = self._reasons.get(reason, 0) + packets
        self._spread(0, 0, packets if enforced else 0, 0 if enforced else packets, since, now)

    def add_count(self, count: Count, reason: str, enforced: bool = True) -> None:
        self.add(count.packets, count.size, count.since, count.read_at)
        self.add_drops(count.packets, reason, enforced, count.since, count.read_at)

    def note_sender(self, source: Address, packets: int) -> None:
        """Leave out a source that is likely to be a victim's, forged."""
        earlier, sightings = self._sources.get(source, (0, 0))
        if sightings or len(self._sources) < MAX_SOURCES:
            self._sources[source] = earlier + packets, sightings + 1

    def report(self, now: i64, is_over: bool = False) -> AttackReport:
        """Take what has been counted, apart from a quarter that is still filling."""
        indexes = [index for index in sorted(self._quarters) if is_over or index < now // QUARTER]
        quarters = [self._quarters.pop(index) for index in indexes]
        self._quarter_ends = -1
        for each in quarters:
            self._peak = max(self._peak, each.packets)
        least = max(1, self.floor // 4 if self.floor else self._peak // 10)
        flooded = [each for each in quarters if each.packets >= least]
        rows: list[list[int]] = [
            [each.first, each.packets, each.size, each.dropped, each.reported]
            for each in quarters
            if each.packets >= least or each.dropped or each.reported
        ]
        return AttackReport(
            kind=self.kind,
            target=self.target,
            protocol=self.protocol,
            sees_all=self.sees_all,
            vector=self.vector,
            public_address=self.public_address,
            detail=self.detail,
            filters=self.filters,
            first=flooded[0].first if flooded else -1,
            last=flooded[-1].last if flooded else -1,
            rows=rows,
            reasons=self._take_reasons(),
            is_over=is_over,
            senders=self._take_senders(),
            server=self.server,
        )

    def _spread(self, packets: i64, size: i64, dropped: i64, reported: i64, since: i64, now: i64) -> None:
        """In equal shares, or the counts of a slow poll would look like peaks."""
        span = max(0, min(now - since, MAX_QUARTERS * QUARTER))
        shares = max(1, 4 * span // QUARTER)
        for share in range(shares):
            at = now - span + span * (share + 1) // shares
            quarter = self._quarter_at(at)
            quarter.first, quarter.last = min(quarter.first, at), max(quarter.last, at)
            quarter.packets += packets * (share + 1) // shares - packets * share // shares
            quarter.size += size * (share + 1) // shares - size * share // shares
            quarter.dropped += dropped * (share + 1) // shares - dropped * share // shares
            quarter.reported += reported * (share + 1) // shares - reported * share // shares

    def _quarter_at(self, now: i64) -> _Quarter:
        quarter = self._quarters.get(now // QUARTER)
        if quarter is None:
            if len(self._quarters) >= MAX_QUARTERS:
                del self._quarters[min(self._quarters)]
                self._quarter_ends = -1
            quarter = self._quarters[now // QUARTER] = _Quarter(now)
        return quarter

    def _take_senders(self) -> dict[str, int]:
        sources, self._sources = self._sources, {}
        steady = [(seen[0], source) for source, seen in sources.items() if seen[1] >= LEAST_SIGHTINGS]
        return {address_text(source): packets for packets, source in sorted(steady)[-MAX_SENDERS:]}

    def _take_reasons(self) -> dict[str, int]:
        reasons, self._reasons = self._reasons, {}
        for outcome in OUTCOMES[: len(self._outcomes)]:
            packets = self._outcomes[outcome.index]
            if packets and outcome.reason:
                reasons[outcome.reason] = reasons.get(outcome.reason, 0) + packets
                self._outcomes[outcome.index] = 0
        return reasons
