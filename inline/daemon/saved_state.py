"""What the workers have learnt and must not forget: attacks under way, and sources that proved themselves.

A guard saves each entry as it learns it, so no table is ever swept, and a worker that is killed loses only
its last beat. The supervisor keeps the entries for the next worker, and appends them to a file for the next
daemon. The file is JSON lines: a header, and then batches of rows, in which a later row replaces an earlier
one with the same key. It is written afresh when most of it is out of date.

Entries lapse by the monotonic clock, which a step of the wall clock does not move. Only after a reboot, when
the monotonic clock has started again, does the wall clock say how long the host was away.
"""

import asyncio
import contextlib
import json
import logging
import math
import os
import secrets
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from inline.decisions.clock import boot_id
from inline.engine.events import Saved
from inline.errors import InlineError
from inline.files import write_atomically

FILE_NAME = "workers.jsonl"
VERSION = 1
MAX_TOPICS = 64
MAX_ENTRIES = 1 << 17  # of each topic
ROWS_IN_A_LINE = 1000
SPARE_ROWS = 10_000  # out of date, that the file may hold beyond as many as are current

Numbers = tuple[int, ...]
# The kind of worker, the fields of a `Saved`, and when it was saved, in monotonic seconds.
Row = tuple[str, str, Numbers, int, Numbers, str, float]
# A `Saved` as a plain tuple, which is much quicker to pickle.
Entry = tuple[str, Numbers, int, Numbers, str]

log = logging.getLogger(__name__)


class Boot(NamedTuple):
    id: str
    at: float  # the wall time at which the monotonic clock read zero

    @classmethod
    def current(cls) -> "Boot":
        return cls(boot_id(), time.time() - time.monotonic())


class SavedState:
    def __init__(self, state_dir: Path) -> None:
        # One for all workers, and for as long as any entry lasts, so that a hashed key keeps its meaning.
        self.seed = secrets.randbits(63)
        self.fault: str | None = None
        self._path = state_dir / FILE_NAME
        self._topics: dict[tuple[str, str], OrderedDict[Numbers, Row]] = {}
        self._unwritten: list[Row] = []
        self._rows_in_file: float = math.inf  # until this process has written the whole file
        self._writing = asyncio.Lock()

    def load(self, now: float, boot: Boot) -> None:
        """Take in the file, as far as it can be read: a crash may have cut its last line short."""
        seed = self.seed
        try:
            with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
                header = json.loads(file.readline())
                if header["version"] != VERSION:
                    raise ValueError(f"it has version {header['version']!r}, and not {VERSION}")
                seed = int(header["seed"])
                shift = 0 if header["boot_id"] == boot.id else header["booted"] - boot.at
                for line in file:
                    for kind, topic, key, seconds, values, text, at in json.loads(line):
                        at = min(at + shift, now)
                        self._keep((kind, topic, tuple(key), int(seconds), tuple(values), text, at))
        except (OSError, ValueError, TypeError, KeyError) as error:
            log.warning("%s cannot all be read; the rest is learnt afresh: %s", self._path, error)
        if _current(self._rows(), now):
            self.seed = seed

    def save(self, kind: str, entries: Iterable[Saved], now: float) -> None:
        for entry in entries:
            self._unwritten.append((kind, *entry, now))
            self._keep(self._unwritten[-1])
        if len(self._unwritten) > MAX_ENTRIES:  # the disk has stalled
            self._unwritten, self._rows_in_file = self._unwritten[-1:], math.inf

    def entries(self, kind: str, now: float) -> list[Entry]:
        """What workers of this kind have saved, oldest first in each topic, with the seconds now left."""
        return [
            (topic, key, left, values, text)
            for (saver, _), rows in self._topics.items()
            if saver == kind
            for _, topic, key, seconds, values, text, at in rows.values()
            if (left := math.ceil(seconds - (now - at))) > 0
        ]

    async def write(self) -> None:
        """Bring the file up to date. If that fails, the next write replaces all of it."""
        async with self._writing:
            rows, self._unwritten = self._unwritten, []
            if not (rows or self.fault):
                return
            in_file, self._rows_in_file = self._rows_in_file + len(rows), math.inf
            try:
                if in_file > 2 * sum(map(len, self._topics.values())) + SPARE_ROWS:
                    rows = self._rows()
                    await asyncio.to_thread(self._replace_file, rows)
                    in_file = len(rows)
                else:
                    await asyncio.to_thread(self._append, rows)
            except OSError as error:
                self.fault = (
                    f"{self._path}: cannot be written: {error.strerror};"
                    " a restart would forget the attacks under way and the known-good sources"
                )
                raise InlineError(self.fault) from None
            self._rows_in_file, self.fault = in_file, None

    def _keep(self, row: Row) -> None:
        topic, key, seconds = row[:2], row[2], row[3]
        if topic not in self._topics and len(self._topics) < MAX_TOPICS:
            self._topics[topic] = OrderedDict()
        if (rows := self._topics.get(topic)) is not None:
            rows.pop(key, None)
            if seconds > 0:
                rows[key] = row
            if len(rows) > MAX_ENTRIES:
                rows.popitem(last=False)

    def _rows(self) -> list[Row]:
        return [row for rows in self._topics.values() for row in rows.values()]

    def _replace_file(self, rows: list[Row]) -> None:
        boot, now = Boot.current(), time.monotonic()
        header = {"version": VERSION, "seed": self.seed, "boot_id": boot.id, "booted": boot.at}
        write_atomically(self._path, _line(header) + b"".join(_lines(_current(rows, now))))

    def _append(self, rows: list[Row]) -> None:
        # Never created here, where it would get no header.
        with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_APPEND), "ab") as file:
            file.writelines(_lines(rows))


def _current(rows: list[Row], now: float) -> list[Row]:
    """Those whose seconds, from when they were saved, have not run out."""
    return [row for row in rows if row[6] + row[3] > now]


def _lines(rows: list[Row]) -> Iterator[bytes]:
    """In batches, because encoding one holds up the supervisor's other threads."""
    return (_line(rows[at : at + ROWS_IN_A_LINE]) for at in range(0, len(rows), ROWS_IN_A_LINE))


def _line(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"
