"""Who was limited, when and by what: the bounded memory behind `inline why`."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.events import Episode
from inline.engine.outcome import ACCEPT, OUTCOMES, REASONS, Outcome
from inline.engine.table import ABSENT, Table, column, wide_column
from inline.wire.address import Address, is_ipv4, prefix_of, prefix_text, same
from inline.wire.names import name_text

CAPACITY: Final = 8192
QUIET_NS: Final = 60_000_000_000  # a pause this long ends an episode
# A flood of forged sources makes one-packet episodes. Their own lane keeps them from flushing the rest.
ONCE: Final = 0
REPEATED: Final = 1
PROVEN: Final = 2  # the client has since shown that it holds its address, which no forged flood can
# Among this many episodes, one with a few packets or a thousandth of them all is no top talker.
CROWD: Final = 50
FEW_PACKETS: Final = 9


@final
class History:
    def __init__(self) -> None:
        self._table = Table(CAPACITY, 3)
        self.evicted_until: i64 = -1  # the latest packet of any episode that has had to make room
        self._high = wide_column(CAPACITY)
        self._low = wide_column(CAPACITY)
        self._length = column(CAPACITY)
        self._outcome = column(CAPACITY)
        self._first = column(CAPACITY)
        self._last = column(CAPACITY)
        self._packets = column(CAPACITY)
        self._peak = column(CAPACITY)
        self._limit = column(CAPACITY)
        self._subject: list[bytes | str] = [""] * CAPACITY

    def note(
        self,
        key: u64,
        client: Address,
        length: i64,
        outcome: Outcome,
        subject: bytes | str,
        rate: i64,
        limit: i64,
        now: i64,
        packets: i64 = 1,
    ) -> None:
        """Count limited packets. `key` names the episode; a `subject` in bytes is a domain name."""
        table = self._table
        slot = table.find(key)
        if slot == ABSENT:
            if table.is_full():
                self._evict()
            slot = table.insert(key, ONCE)
            self._packets[slot] = 0
        else:
            table.touch(slot, PROVEN if table.lane_of(slot) == PROVEN else REPEATED)
        if self._packets[slot] == 0 or now - self._last[slot] > QUIET_NS:
            self._high[slot], self._low[slot] = client
            self._length[slot] = length
            self._subject[slot] = subject
            self._first[slot] = now
            self._packets[slot] = self._peak[slot] = 0
        self._outcome[slot] = outcome.index
        self._last[slot] = now
        self._packets[slot] += packets
        self._limit[slot] = limit
        if rate > self._peak[slot]:
            self._peak[slot] = rate

    def note_proven(
        self, key: u64, client: Address, length: i64, outcome: Outcome, subject: str, now: i64
    ) -> None:
        """Keep the episode of a real client that was delayed. If it has been evicted, it is made again."""
        slot = self._table.find(key)
        if slot == ABSENT or now - self._last[slot] > QUIET_NS:
            self.note(key, client, length, outcome, subject, 0, 0, now)
        self._table.touch(self._table.find(key), PROVEN)

    def about(self, address: Address, count: i64 = 50) -> list[Episode]:
        """The latest episodes of any prefix that holds the address."""
        slots = [slot for slot in range(self._table.size) if self._covers(slot, address)]
        slots.sort(key=lambda slot: -self._last[slot])
        return [self._episode(slot) for slot in slots[:count]]

    def heaviest(self, since: i64, count: i64 = 10) -> list[Episode]:
        """The episodes with the most packets, of those still going on at `since`."""
        crowd: i64 = 0
        packets: i64 = 0
        for slot in range(self._table.size):
            if self._last[slot] >= since:
                crowd += 1
                packets += self._packets[slot]
        least: i64 = max(FEW_PACKETS, packets // 1000) if crowd > CROWD else 0
        slots = [
            at for at in range(self._table.size) if self._last[at] >= since and self._packets[at] > least
        ]
        slots.sort(key=lambda at: -self._packets[at])
        return [self._episode(at) for at in slots[:count]]

    def _evict(self) -> None:
        table = self._table
        if table.count(ONCE) > CAPACITY // 4:
            slot = table.oldest(ONCE)
        else:
            slot = table.oldest(PROVEN if table.count(PROVEN) > CAPACITY // 2 else REPEATED)
        self.evicted_until = max(self.evicted_until, self._last[slot])
        table.remove(slot)

    def _covers(self, slot: i64, address: Address) -> bool:
        client, length = (self._high[slot], self._low[slot]), self._length[slot]
        return is_ipv4(client) == is_ipv4(address) and same(
            prefix_of(client, length), prefix_of(address, length)
        )

    def _episode(self, slot: i64) -> Episode:
        outcome, subject = OUTCOMES[self._outcome[slot]], self._subject[slot]
        reason = REASONS[outcome.reason or ""]
        return Episode(
            network=prefix_text((self._high[slot], self._low[slot]), self._length[slot]),
            reason=reason.name,
            rule=reason.rule,
            subject=subject if isinstance(subject, str) else name_text(subject) if subject else "",
            first=self._first[slot],
            last=self._last[slot],
            packets=self._packets[slot],
            peak_rate=self._peak[slot],
            limit=self._limit[slot],
            enforced=outcome.verdict != ACCEPT,
        )
