"""The history of attacks: one JSON file for each, so that a crash or a damaged file costs no other.

Format 1 is `{"version": 1, "attack": {...}}`, with the fields of `record.Attack`. A new field needs only a
default. Any other change needs a new version, and a reader for the old one. Every method blocks on the disk.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter

from inline.attacks.record import Attack, Json
from inline.errors import InlineError
from inline.files import write_atomically

VERSION = 1
# An operator keeps a record by renaming it: no other name is read, counted or deleted.
OUR_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}\.json", re.ASCII)
BLOCK_BYTES = 4096  # the least that a file takes on most disks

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


class AttackStore:
    def __init__(self, state_dir: Path) -> None:
        self.folder = state_dir / "attacks"

    def read(
        self, warn: Callable[[str], None], *, prefix: str = "", newest: int | None = None
    ) -> list[Attack]:
        """The attacks whose ids have this prefix, in the order in which they last changed."""
        attacks = []
        for path, _ in reversed([each for each in self._files() if each[0].name.startswith(prefix)][:newest]):
            try:
                attacks.append(from_stored_form(json.loads(path.read_bytes())))
            except FileNotFoundError:
                pass  # the daemon has just pruned it
            except OSError as error:
                warn(f"{path}: skipped: {error.strerror}")
            except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
                warn(f"{path}: skipped: is damaged")
            except ValueError as error:
                warn(f"{path}: skipped: {error}")
        return attacks

    def write(self, records: list[Json]) -> None:
        """Takes stored forms, which unlike attacks do not change under a thread."""
        try:
            for record in records:
                self.folder.mkdir(mode=0o700, exist_ok=True)
                path = self.folder / f"{record['attack']['id']}.json"
                if record["attack"]["merged_into"]:
                    path.unlink(missing_ok=True)
                else:
                    write_atomically(path, json.dumps(record).encode(), draft_name=".unfinished")
        except OSError as error:
            raise InlineError(f"{self.folder}: attacks are not being saved: {error.strerror}") from None

    def prune(self, changed_before: float, quota_bytes: int) -> None:
        used = 0
        for path, stat in self._files():
            used += -(-stat.st_size // BLOCK_BYTES) * BLOCK_BYTES
            if used > quota_bytes or stat.st_mtime < changed_before:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        """The one that changed last comes first."""
        try:
            paths = [path for path in self.folder.iterdir() if OUR_NAME.fullmatch(path.name)]
        except FileNotFoundError:
            return []
        except PermissionError:
            raise InlineError(f"only root may read {self.folder}; try sudo") from None
        except OSError as error:
            raise InlineError(f"{self.folder}: cannot be read: {error.strerror}") from None
        files = []
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                files.append((path, path.stat()))
        return sorted(files, key=lambda each: (each[1].st_mtime, each[0].name), reverse=True)
