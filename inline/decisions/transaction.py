"""What can be asked of `decisions.db`, and done to it. Times come and go by the caller's clock."""

import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from inline.decisions import schema
from inline.decisions.clock import Anchor, Clock
from inline.decisions.log import FILTER, MAX_ENTRIES, LogEntry, LogSection
from inline.decisions.model import BY_OPERATORS, LAST_TIME
from inline.decisions.prefix import Prefix
from inline.decisions.record import Record

MOST_ARGUMENTS = 500
BY_AN_OPERATOR = "({})".format(" OR ".join(f"origin || ':' GLOB '{origin}:*'" for origin in BY_OPERATORS))


class DamagedError(Exception):
    """The file's content is at fault, and not the host."""


class Position(NamedTuple):
    identity: str  # differs once the file has been replaced
    serial: int

    def follows(self, earlier: "Position") -> bool:
        return self.identity == earlier.identity and self.serial >= earlier.serial


class Transaction:
    def __init__(self, database: sqlite3.Connection, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._anchors = [Anchor(*row) for row in self._rows("clock")]  # this boot's, and the last one's
        if not self._anchors:
            raise DamagedError("it has lost its clock")
        self._lead = self._anchors[0].lead_of(clock)

    def position(self) -> Position:
        row = self._database.execute("SELECT identity, serial FROM position").fetchone()
        if row is None or type(row[1]) is not int:
            raise DamagedError("it has lost its serial number")
        return Position(*row)

    def check(self) -> None:
        if (finding := self._database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise DamagedError(finding)

    def records(self, after: int = 0) -> list[Record]:
        return self._select("WHERE serial > ?", [after]) if after else self._select("", [])

    def allows(self) -> list[Record]:
        return self._select("WHERE type = 'allow'", [])

    def own_blocks(self) -> list[tuple[Prefix, float]]:
        """The networks that this gateway's operator has blocked, each with its seconds left, and no more."""
        query = f"""SELECT address, expires - ? FROM decisions WHERE {BY_AN_OPERATOR}
            AND type = 'block' AND address != '' AND site = '' AND local AND NOT removed"""
        try:
            return [(Prefix.parse(text), left) for text, left in self._database.execute(query, [self._now()])]
        except (ValueError, TypeError) as error:
            raise DamagedError(error) from None

    def of_origin(self, origin: str) -> list[Record]:
        return self._select("WHERE origin = ?", [origin])

    def exactly(self, addresses: Iterable[Prefix | None]) -> list[Record]:
        """The records for just these networks. None stands for every session."""
        texts = [str(address) if address else "" for address in set(addresses)]
        parts = (texts[at : at + MOST_ARGUMENTS] for at in range(0, len(texts), MOST_ARGUMENTS))
        return [
            record
            for part in parts
            for record in self._select(f"WHERE address IN ({', '.join('?' * len(part))})", part)
        ]

    def inside(self, networks: Iterable[Prefix]) -> list[Record]:
        """The records for whatever lies inside these networks, and perhaps for some neighbours."""
        return [
            record
            for start in {start for network in networks for start in schema.starts_of(network)}
            for record in self._select("WHERE address BETWEEN ? AND ?", [start, f"{start}~"])
        ]

    def count(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM decisions").fetchone()[0])

    def count_by_operators(self) -> int:
        query = f"SELECT count(*) FROM decisions WHERE {BY_AN_OPERATOR} AND keep_until > ?"
        return int(self._database.execute(query, [self._now()]).fetchone()[0])

    def write(self, records: Iterable[Record], forgotten: Iterable[Record] = ()) -> None:
        """A record replaces only an older version of itself."""
        self._database.execute("UPDATE position SET serial = serial + 1")
        serial = self.position().serial
        gone = (schema.row_of(record)[: schema.DELETE_ARGUMENTS] for record in forgotten)
        self._database.executemany(f"{schema.DELETE} AND {self._is_not_in_doubt()}", gone)
        rows = ((*schema.row_of(record.shifted(-self._lead)), serial) for record in records)
        self._database.executemany(schema.UPSERT, rows)

    def prune(self) -> None:
        query = f"DELETE FROM decisions WHERE keep_until <= ? AND {self._is_not_in_doubt()}"
        self._database.execute(query, [self._now()])

    def log(self, entries: Iterable[LogEntry], section: LogSection = LogSection.OPERATORS) -> None:
        execute = self._database.execute
        (number,) = execute("SELECT ifnull(max(number), 0) FROM log WHERE section = ?", [section]).fetchone()
        if type(number) is not int:
            raise DamagedError("its log has lost count")
        for entry in entries:
            number += 1
            self._insert("log", (section, number, *entry.shifted(-self._lead)))
        execute("DELETE FROM log WHERE section = ? AND number <= ?", [section, number - MAX_ENTRIES])

    def read_log(self, *, only_filters: bool = False) -> Iterator[LogEntry]:
        """The latest entry comes first."""
        condition = f"WHERE type = '{FILTER}'" if only_filters else ""
        rows = self._rows("log", f"{condition} ORDER BY time DESC, rowid DESC")
        return (LogEntry(*row[2:]).shifted(self._lead) for row in rows)

    def filters(self) -> list[tuple[int, float, str]]:
        """The id, the seconds left and the body of each manual filter in force."""
        now = self._now()
        return [(id_, expires - now, body) for id_, expires, body in self._rows("filters") if expires > now]

    def add_filter(self, body: str, seconds: float) -> int:
        query = f"DELETE FROM filters WHERE expires <= ? AND {self._is_not_in_doubt('expires')}"
        self._database.execute(query, [self._now()])
        return self._insert("filters", (None, math.ceil(self._now() + seconds), body))

    def delete_filter(self, id_: int) -> None:
        self._database.execute("DELETE FROM filters WHERE id = ?", [id_])

    def renew_anchor(self) -> None:
        stored, current = self._anchors[0], self._anchors[0].renewed(self._clock)
        earlier = [stored] if stored.boot not in ("", current.boot) else self._anchors[1:]
        if earlier and (seconds := earlier[0].overcounted(current, self._clock)):
            earlier = [self._give_back(seconds, earlier[0])]
        self._anchors = [current, *earlier]
        self.put_back("clock", self._anchors)

    def put_back(self, table: str, rows: Iterable[tuple[Any, ...]]) -> None:
        """Store rows as they are, but for any that Inline cannot have written."""
        sound = [row for row in rows if _is_sound(table, row)]
        if sound and table == "clock":
            self._database.execute("DELETE FROM clock")
        for row in sound:
            with suppress(sqlite3.IntegrityError):
                self._insert(table, row)

    def _now(self) -> float:
        return self._clock.now() - self._lead

    def _is_not_in_doubt(self, end: str = "keep_until") -> str:
        """The condition for a row that did not run out while the host was off, as far as the clock says."""
        current, earlier = self._anchors[0], self._anchors[-1]
        return f"{end} NOT BETWEEN {earlier.written + 1} AND {math.ceil(current.boot_time)}"

    def _give_back(self, seconds: int, earlier: Anchor) -> Anchor:
        """Move all that is from before this boot forward, and its anchor with it."""
        self.write([])
        values = {"by": seconds, "until": earlier.written, "serial": self.position().serial}
        for statement in schema.GIVE_BACK:
            self._database.execute(statement, values)
        return earlier._replace(wall_lead=earlier.wall_lead - seconds, written=earlier.written + seconds)

    def _insert(self, table: str, row: tuple[Any, ...]) -> int:
        places = ", ".join("?" * len(row))
        return self._database.execute(f"INSERT INTO {table} VALUES ({places})", row).lastrowid or 0

    def _rows(self, table: str, order: str = "") -> Iterator[tuple[Any, ...]]:
        for row in self._database.execute(f"SELECT * FROM {table} {order}"):
            if not _is_sound(table, row):
                raise DamagedError(f"a row of its {table} holds a value of the wrong kind")
            yield row

    def _select(self, condition: str, arguments: Sequence[int | str]) -> list[Record]:
        rows = self._database.execute(f"{schema.SELECT} {condition}", arguments)
        try:
            records = list(map(schema.record_of, rows))
        except ValueError as error:
            raise DamagedError(error) from None
        return [record.shifted(self._lead) for record in records] if self._lead else records


def _is_sound(table: str, row: tuple[Any, ...]) -> bool:
    numbers = (value for value in row if isinstance(value, int | float))
    return tuple(map(type, row)) == schema.OTHER_TABLES[table] and all(abs(n) <= LAST_TIME for n in numbers)
