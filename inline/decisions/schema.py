"""The tables of `decisions.db`, and the way from a record to a row and back."""

import sqlite3
from functools import lru_cache
from typing import Any

from inline.decisions.model import LAST_TIME, Decision, DecisionType
from inline.decisions.prefix import Prefix
from inline.decisions.record import Record

APPLICATION_ID = int.from_bytes(b"INLN")

# Step N takes a file from version N - 1 to version N. Never edit a step that has been released: add one.
STEPS: tuple[tuple[str, ...], ...] = (
    (
        f"PRAGMA application_id = {APPLICATION_ID}",
        """CREATE TABLE decisions (
            address TEXT NOT NULL, session TEXT NOT NULL, site TEXT NOT NULL,
            type TEXT NOT NULL, origin TEXT NOT NULL,
            changed INTEGER NOT NULL, keep_until INTEGER NOT NULL,
            removed INTEGER NOT NULL, local INTEGER NOT NULL,
            expires INTEGER NOT NULL, created INTEGER NOT NULL,
            reason TEXT NOT NULL, seen_on TEXT NOT NULL, gateway TEXT NOT NULL,
            serial INTEGER NOT NULL,
            PRIMARY KEY (address, session, site, type, origin)
        ) WITHOUT ROWID""",
        "CREATE INDEX decisions_by_serial ON decisions (serial)",
        # One row. Each write takes the next serial, so that a reader can ask for just what is new.
        "CREATE TABLE position (identity TEXT NOT NULL, serial INTEGER NOT NULL)",
        "INSERT INTO position VALUES (hex(randomblob(16)), 0)",
    ),
    (
        # Each row is a `clock.Anchor`. Every other time in the file, but for `changed`, is the store's own.
        """CREATE TABLE clock (
            boot TEXT NOT NULL, boot_time REAL NOT NULL, wall_lead INTEGER NOT NULL, written INTEGER NOT NULL
        )""",
        "INSERT INTO clock VALUES ('', 0, 0, 0)",
        # The rows are in the order of time, and `number` counts those of one section.
        """CREATE TABLE log (
            section TEXT NOT NULL, number INTEGER NOT NULL,
            time REAL NOT NULL, who TEXT NOT NULL, action TEXT NOT NULL, type TEXT NOT NULL,
            subject TEXT NOT NULL, site TEXT NOT NULL, origin TEXT NOT NULL, reason TEXT NOT NULL,
            expires REAL NOT NULL, total INTEGER NOT NULL,
            UNIQUE (section, number)
        )""",
        """CREATE TABLE filters (
            id INTEGER PRIMARY KEY AUTOINCREMENT, expires INTEGER NOT NULL, body TEXT NOT NULL
        )""",
    ),
)
VERSION = len(STEPS)

KEY_COLUMNS = ("address", "session", "site", "type", "origin")
OTHER_COLUMNS = (
    *("changed", "keep_until", "removed", "local"),
    *("expires", "created", "reason", "seen_on", "gateway"),
)
ROW_TYPES = (*[str] * 5, *[int] * 6, *[str] * 3)
# The kinds of value in each of the other tables, which a damaged file may not have.
OTHER_TABLES: dict[str, tuple[type, ...]] = {
    "clock": (str, float, int, int),
    "log": (str, int, float, *[str] * 7, float, int),
    "filters": (int, int, str),
}
_KEY, _OTHERS = ", ".join(KEY_COLUMNS), ", ".join(OTHER_COLUMNS)

SELECT = f"SELECT {_KEY}, {_OTHERS} FROM decisions"
UPSERT = f"""INSERT INTO decisions ({_KEY}, {_OTHERS}, serial) VALUES ({"?, " * len(ROW_TYPES)} ?)
    ON CONFLICT ({_KEY}) DO UPDATE SET ({_OTHERS}, serial) =
    ({", ".join(f"excluded.{column}" for column in OTHER_COLUMNS)}, excluded.serial)
    WHERE excluded.changed > decisions.changed"""
DELETE = f"DELETE FROM decisions WHERE ({_KEY}) = (?, ?, ?, ?, ?) AND changed <= ?"
DELETE_ARGUMENTS = len(KEY_COLUMNS) + 1  # a row begins with them
GIVE_BACK = (
    """UPDATE decisions SET expires = expires + :by, keep_until = keep_until + :by, created = created + :by,
        changed = changed + 1, serial = :serial WHERE created <= :until + 1""",
    # Only the log knows when a filter was added.
    """UPDATE filters SET expires = expires + :by WHERE EXISTS (SELECT * FROM log WHERE type = 'filter'
        AND time <= :until + 1 AND abs(log.expires - filters.expires) <= 2)""",
    "UPDATE log SET time = time + :by, expires = expires + :by * (expires > 0) WHERE time <= :until + 1",
)


def upgrade(database: sqlite3.Connection, version: int) -> None:
    for step in STEPS[version:]:
        for statement in step:
            database.execute(statement)
    database.execute(f"PRAGMA user_version = {VERSION}")


def row_of(record: Record) -> tuple[Any, ...]:
    address, kind, expires, origin, reason, site, session, created, seen_on, gateway = record.decision
    key = (str(address) if address else "", session, site, kind.value, origin)
    return (*key, *record[1:], expires, created, reason, seen_on, gateway)


def record_of(row: tuple[Any, ...]) -> Record:
    """Raises ValueError for a row that Inline cannot have written."""
    if tuple(map(type, row)) != ROW_TYPES:
        raise ValueError("a row holds a value of the wrong kind")
    address, changed, keep_until, removed, local = row[0], *row[5:9]
    details = _details(bool(address), row[1:5], row[9:])
    decision = Decision(Prefix.parse(address) if address else None, *details)
    return Record(decision, changed, keep_until, removed != 0, local != 0)


def starts_of(network: Prefix) -> set[str]:
    """The address column of whatever lies inside the network begins with one of these.

    That lets the table's own key find it. Some that lie outside may begin so too.
    """
    if network.version == 4:
        octets = min(-(-network.length // 8), 3)
        spare = 32 - 8 * octets
        numbers = range(network.first >> spare, (network.last >> spare) + 1)
        return {"".join(f"{octet}." for octet in number.to_bytes(octets)) for number in numbers}
    groups = [f"{network.first >> 112 - 16 * at & 0xFFFF:x}:" for at in range(min(network.length // 16, 7))]
    # Any group of zero may be where `::` stands.
    shortened = {("".join(groups[:at]) or ":") + ":" for at, group in enumerate(groups) if group == "0:"}
    return {"".join(groups), *shortened}


@lru_cache(maxsize=256)
def _details(has_address: bool, key: tuple[Any, ...], others: tuple[Any, ...]) -> tuple[Any, ...]:
    """All of a decision but its address. The rows of a list are checked once, and share their strings."""
    (session, site, kind, origin), (expires, created, reason, seen_on, gateway) = key, others
    if not (0 <= expires <= LAST_TIME and 0 <= created <= LAST_TIME):
        raise ValueError("a row holds a time that is out of range")
    any_address = Prefix(4, 0, 0) if has_address else None
    parts = (DecisionType(kind), expires, origin, reason, site, session, created, seen_on, gateway)
    return Decision(any_address, *parts).checked()[1:]
