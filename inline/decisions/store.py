"""`decisions.db`, which the daemon and `inline decisions` both write.

Every use opens the file anew, so it can be replaced at any time. It keeps SQLite's rollback journal,
because a database in WAL mode cannot even be read on a full disk.
"""

import fcntl
import os
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from inline.decisions import schema
from inline.decisions.clock import Clock
from inline.decisions.record import Record
from inline.decisions.transaction import DamagedError, Transaction
from inline.errors import InlineError
from inline.text import printable

T = TypeVar("T")
FILE_NAME = "decisions.db"
RESERVE_BYTES = 1 << 20
CACHE_KIB = 32 << 10  # a long list then keeps readers out only while it commits
# Any other failure means that the file's content is at fault.
FAULTS_OF_THE_HOST = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_NOMEM,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
}


class StoreError(InlineError):
    """The store cannot be used just now. Nothing in it has been changed."""

    def __init__(self, message: str, *, disk_is_full: bool = False) -> None:
        super().__init__(message)
        self.disk_is_full = disk_is_full


class Store:
    def __init__(
        self, state_dir: Path, warn: Callable[[str], object], patience: float = 30, clock: Clock | None = None
    ) -> None:
        """`patience` is the seconds to wait for another writer. With no `clock`, the wall's is used."""
        self.path = state_dir / FILE_NAME
        self.repairs = 0
        self.last_repair: str | None = None
        self._reserve = state_dir / "decisions.reserve"
        self._warn = warn
        self._patience = patience
        self._clock = clock

    def transact(self, work: Callable[[Transaction], T], *, writing: bool, urgent: bool = False) -> T:
        """Run `work`, all or nothing. Once this returns, what it wrote is on the disk.

        A damaged file is set aside and replaced by what can be read of it, and `work` runs again.
        On a full disk, `urgent` work takes the reserve. So does reading, if the file must be upgraded first.
        """
        try:
            return self._transact(work, writing)
        except StoreError as error:
            if not (error.disk_is_full and (urgent or not writing) and self._release_reserve()):
                raise
        return self._transact(work, writing)

    def read(self, work: Callable[[Transaction], list[T]]) -> list[T]:
        """Reading makes no file, and finds nothing where there is none."""
        return self.transact(work, writing=False) if self.exists() else []

    def _transact(self, work: Callable[[Transaction], T], writing: bool) -> T:
        try:
            try:
                with self._open(self.path, writing) as transaction:
                    return work(transaction)
            except DamagedError:
                return self._repair_and_retry(work, writing)
        except OSError as error:
            raise StoreError(f"{self.path}: {_explained(error)}") from None

    def exists(self) -> bool:
        try:
            return self.path.exists()
        except OSError as error:
            raise StoreError(f"{self.path}: {_explained(error)}") from None

    def keep_reserve(self) -> None:
        """Hold some of the disk back, so that an operator can still lift a block when it is full."""
        with suppress(OSError):
            room = os.statvfs(self.path.parent)
            if not self._reserve.exists() and room.f_bavail * room.f_frsize > 2 * RESERVE_BYTES:
                with self._reserve.open("wb") as file:
                    os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)

    def _release_reserve(self) -> bool:
        try:
            self._reserve.unlink()
        except OSError:
            return False
        return True

    @contextmanager
    def _open(self, path: Path, writing: bool) -> Iterator[Transaction]:
        try:
            if not path.exists():
                _create(path)
            with closing(_connect(path, self._patience)) as database:
                database.execute("PRAGMA synchronous = EXTRA")
                database.execute(f"PRAGMA cache_size = -{CACHE_KIB}")
                must_write = writing or self._version(database) < schema.VERSION
                database.execute("BEGIN IMMEDIATE" if must_write else "BEGIN")
                if (version := self._version(database)) < schema.VERSION:
                    schema.upgrade(database, version)
                transaction = Transaction(database, self._clock or Clock())
                if writing:
                    transaction.renew_anchor()
                yield transaction
                database.execute("COMMIT")
        except (sqlite3.Error, UnicodeDecodeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code not in FAULTS_OF_THE_HOST:
                raise DamagedError(error) from None
            if code == sqlite3.SQLITE_CANTOPEN and path.exists() and not os.access(path, os.R_OK):
                raise PermissionError from None
            raise StoreError(f"{self.path}: {error}", disk_is_full=code == sqlite3.SQLITE_FULL) from None

    def _version(self, database: sqlite3.Connection) -> int:
        owner, version, tables = database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if owner != schema.APPLICATION_ID or version < 1:
            raise DamagedError("it is not a store of decisions" if tables else "it is empty")
        if version > schema.VERSION:
            raise StoreError(
                f"{self.path}: has schema version {version}, and this release reads up to {schema.VERSION};"
                " upgrade Inline, or move the file away"
            )
        return int(version)

    def _repair_and_retry(self, work: Callable[[Transaction], T], writing: bool) -> T:
        with _locked(self.path.parent):
            try:
                # Another process may have repaired it while this one waited for the lock.
                with self._open(self.path, writing) as transaction:
                    return work(transaction)
            except DamagedError as damage:
                fault = printable(str(damage))
            try:
                self._replace(fault)
                with self._open(self.path, writing) as transaction:
                    return work(transaction)
            except DamagedError:
                raise StoreError(f"{self.path}: is damaged ({fault}), and so is its replacement") from None

    def _replace(self, fault: str) -> None:
        """The damaged file stays in place until the new one is whole, so a crash loses neither."""
        saved = _salvage(self.path)
        fresh = self.path.with_name(f"{FILE_NAME}.new")
        fresh.unlink(missing_ok=True)
        with self._open(fresh, writing=True) as transaction:
            transaction.write(saved)
            for table in schema.OTHER_TABLES:
                transaction.put_back(table, _readable_rows(self.path, f"SELECT * FROM {table}"))
        kept = self.path.with_name(f"{FILE_NAME}.damaged-{time.time_ns()}")
        kept.hardlink_to(self.path)
        with suppress(FileNotFoundError):
            Path(f"{self.path}-journal").rename(f"{kept}-journal")
        fresh.replace(self.path)
        self.repairs += 1
        outcome = f"kept it as {kept.name} and saved {len(saved)} records"
        self.last_repair = f"{self.path} is damaged ({fault}); {outcome}"
        self._warn(self.last_repair)


def _connect(path: Path, patience: float = 5) -> sqlite3.Connection:
    """SQLite may not make the file, which would then look as if it had been emptied."""
    uri = f"{path.absolute().as_uri()}?mode=rw"
    return sqlite3.connect(uri, timeout=patience, isolation_level=None, uri=True)


def _create(path: Path) -> None:
    """The file gets its name only once it has its tables, so an empty one is known to have lost them."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{FILE_NAME}.") as draft:
        with closing(_connect(Path(draft.name))) as database:
            database.execute("BEGIN")
            schema.upgrade(database, 0)
            database.execute("COMMIT")
        with suppress(FileExistsError):  # another process was quicker
            path.hardlink_to(draft.name)


def _salvage(path: Path) -> list[Record]:
    """The rows that can be read from each end of the table, up to the damage."""
    saved = {}
    for direction in ("ASC", "DESC"):
        order = ", ".join(f"{column} {direction}" for column in schema.KEY_COLUMNS)
        for row in _readable_rows(path, f"{schema.SELECT} ORDER BY {order}"):
            with suppress(ValueError):
                record = schema.record_of(row)
                saved[record.decision.key] = record
    return list(saved.values())


def _readable_rows(path: Path, query: str) -> Iterator[tuple[Any, ...]]:
    with suppress(sqlite3.Error, UnicodeDecodeError), closing(_connect(path)) as database:
        database.text_factory = lambda raw: raw.decode(errors="replace")
        database.execute("PRAGMA writable_schema = ON")  # also lets SQLite read a file that was cut short
        yield from database.execute(query)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _explained(error: OSError) -> str:
    return (
        "permission denied; run this as root" if isinstance(error, PermissionError) else str(error.strerror)
    )
