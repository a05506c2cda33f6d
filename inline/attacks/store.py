"""The history of attacks: one JSON file for each, so that a crash or a damaged file costs no other.

Format 1 is `{"version": 1, "attack": {...}}`, with the fields of `record.Attack`. A new field needs only a
default. Any other change needs a new version, and a reader for the old one. Every method blocks on the disk.

A file's time says when its attack last changed, so that a look at the last hour opens few of them. Records
age by the store's own clock. It follows the wall clock, but runs at twice the true speed at most.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from pydantic import TypeAdapter

from inline.attacks.record import Attack, Json
from inline.errors import InlineError
from inline.files import write_atomically

VERSION = 1
OUR_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}\.json", re.ASCII)
BLOCK_BYTES = 4096  # the least that a file takes on most disks
ENDED = re.compile(rb'"ended": (\d+)')
HEAD_BYTES = 512  # `ended` is among the first fields

_ATTACK = TypeAdapter(Attack)


def stored_form(attack: Attack) -> Json:
    return {"version": VERSION, "attack": _ATTACK.dump_python(attack, mode="json")}


def from_stored_form(stored: Json) -> Attack:
    """Raises ValueError."""
    version = stored.get("version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(f"has format {version}, which needs a newer Inline")
    with contextlib.suppress(ValueError):
        if version == VERSION and (attack := _ATTACK.validate_python(stored.get("attack"))).vectors:
            return attack
    raise ValueError("is damaged")


class StateFolder:
    """Files that are kept to an age and a quota. One with another name is never read, counted or deleted."""

    def __init__(self, folder: Path, names: re.Pattern[str]) -> None:
        self.folder = folder
        self._names = names
        self._clock = folder / ".clock"  # an empty file, whose time is the store's
        self._clock_set_at = time.monotonic()

    def prune(self, keep_seconds: float, quota_bytes: int) -> None:
        files, used = self._files(), 0
        changed_before = self._advance_clock() - keep_seconds
        for changed, path, size in files:
            used += -(-size // BLOCK_BYTES) * BLOCK_BYTES
            if used > quota_bytes or changed < changed_before:
                with contextlib.suppress(OSError):
                    Path(path).unlink()

    def _write(self, path: Path, content: bytes) -> None:
        write_atomically(path, content, draft_name=".unfinished")
        # Or it would seem ancient once a clock that has fallen back is set right.
        os.utime(path, (max(time.time(), self._own_time()),) * 2)

    def _own_time(self) -> float:
        """Until the store has a clock, the folder's last change stands in for it."""
        return (self._clock if self._clock.exists() else self.folder).stat().st_mtime

    def _advance_clock(self) -> float:
        """Returns the earlier of the store's time and the wall's, or 0 if the disk fails."""
        elapsed = time.monotonic() - self._clock_set_at
        self._clock_set_at += elapsed
        with contextlib.suppress(OSError):
            before = self._own_time()
            now = min(time.time(), before + 2 * elapsed)
            self._clock.touch(0o600)
            os.utime(self._clock, (max(before, now),) * 2)
            return now
        return 0

    def _files(self, prefix: str = "", since: float = 0) -> list[tuple[float, str, int]]:
        """The time, path and size of each. The one that changed last comes first."""
        files = []
        try:
            with os.scandir(self.folder) as entries:
                for entry in entries:
                    try:
                        status = entry.stat(follow_symlinks=False) if entry.name.startswith(prefix) else None
                    except FileNotFoundError:
                        continue
                    if status and status.st_mtime >= since and self._names.fullmatch(entry.name):
                        files.append((status.st_mtime, entry.path, status.st_size))
        except FileNotFoundError:
            return []
        except PermissionError:
            raise InlineError(f"only root may read {self.folder}; try sudo") from None
        except OSError as error:
            raise InlineError(f"{self.folder}: cannot be read: {error.strerror}") from None
        return sorted(files, reverse=True)


class AttackStore(StateFolder):
    def __init__(self, state_dir: Path) -> None:
        super().__init__(state_dir / "attacks", OUR_NAME)

    def read(
        self, warn: Callable[[str], None], *, prefix: str = "", since: float = 0, newest: int | None = None
    ) -> list[Attack]:
        """In the order in which they last changed, without those that were over before `since`."""
        attacks = []
        for _, path, _ in reversed(self._files(prefix, since)[:newest]):
            try:
                if not (since and _was_over(path, since)):
                    attacks.append(from_stored_form(json.loads(Path(path).read_bytes())))
            except FileNotFoundError:
                pass  # the daemon has just pruned it
            except OSError as error:
                warn(f"{path}: skipped: {error.strerror}")
            except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
                warn(f"{path}: skipped: is damaged")
            except ValueError as error:
                warn(f"{path}: skipped: {error}")
        return attacks

    def history(
        self,
        warn: Callable[[str], None],
        newer: Iterable[Attack] | None,
        *,
        prefix: str = "",
        since: float = 0,
    ) -> list[Attack]:
        """The oldest first. `newer` are those that the daemon holds, or None if it is not running."""
        attacks = {each.id: each for each in self.read(warn, prefix=prefix, since=since)}
        for each in attacks.values():
            if each.ended is None and newer is None:  # the daemon died under it
                each.end(cut_short=True)
        attacks |= {each.id: each for each in newer or () if each.id.startswith(prefix)}
        wanted = (each for each in attacks.values() if each.ended is None or each.ended >= since)
        return sorted((each for each in wanted if not each.merged_into), key=lambda each: each.started)

    def write(self, records: list[Json]) -> None:
        """Takes stored forms, which unlike attacks do not change under a thread."""
        try:
            for record in records:
                self.folder.mkdir(mode=0o700, exist_ok=True)
                path = self.folder / f"{record['attack']['id']}.json"
                if record["attack"]["merged_into"]:
                    path.unlink(missing_ok=True)
                else:
                    self._write(path, json.dumps(record).encode())
        except OSError as error:
            raise InlineError(f"{self.folder}: attacks are not being saved: {error.strerror}") from None


def _was_over(path: str, moment: float) -> bool:
    """A history that was copied has lost its files' times. This look costs a tenth of reading a record."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        ended = ENDED.search(os.read(descriptor, HEAD_BYTES))
    finally:
        os.close(descriptor)
    return ended is not None and int(ended[1]) + 1 <= moment
