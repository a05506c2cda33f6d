"""The manual filters, in one JSON file. Commands write it, with or without a daemon; the daemon reads it."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError

from inline.engine.floods.filter import filter_of
from inline.errors import BadInputError, InlineError
from inline.files import write_atomically
from inline.kernel.firewall.filter_chains import KernelFilter, static_filters
from inline.rules import Rules
from inline.rules.faults import describe
from inline.rules.filters import FilterRules
from inline.rules.section import REQUIRED, Section, key
from inline.rules.values import whole
from inline.text import printable, read_text

FILE_NAME = "filters.json"
VERSION = 1
MAX_MIB = 1


class ManualFilter(FilterRules):
    expires: Annotated[int, whole(0, 2**40)] = key(REQUIRED, "In seconds since 1970.")

    def in_kernel(self, only_reports: bool = False) -> KernelFilter:
        return KernelFilter(filter_of(self, "manual"), self.expires, only_reports)


class _File(Section):
    version: int
    filters: tuple[ManualFilter, ...]


class FilterStore:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / FILE_NAME

    def read(self) -> list[ManualFilter]:
        """Those that have expired stay until the next write, so a wrong clock erases nothing by itself."""
        try:
            if not self.path.exists():
                return []
            stored: Any = json.loads(read_text(self.path, limit_mib=MAX_MIB))
            if isinstance(stored, dict) and stored.get("version", VERSION) != VERSION:
                version = printable(str(stored["version"]), 20)
                raise InlineError(f"{self.path}: has version {version}, and this Inline reads only {VERSION}")
            return list(_File.model_validate(stored).filters)
        except PermissionError:
            raise InlineError(f"only root may open {self.path}; try sudo") from None
        except ValidationError as error:
            fault = describe(error, _File, str(self.path)).splitlines()[0]
        except (ValueError, RecursionError) as error:
            fault = f"{self.path}: not valid JSON ({error})"
        except BadInputError as error:
            fault = str(error)
        raise InlineError(f"{fault}; mend the file, or delete it to start again with no manual filter")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold this from a read to its write, so that two commands at once lose nothing."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(self.path.with_suffix(".lock"), os.O_RDONLY | os.O_CREAT, 0o600)
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(lock)

    def write(self, filters: Iterable[ManualFilter]) -> None:
        tables = [each.model_dump(mode="json", exclude_defaults=True) for each in filters]
        try:
            write_atomically(self.path, json.dumps({"version": VERSION, "filters": tables}).encode())
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> InlineError:
        hint = "; try sudo" if isinstance(error, PermissionError) else ""
        return InlineError(f"{self.path}: cannot be written: {error.strerror}{hint}; nothing was changed")


def operators_filters(rules: Rules, manual: Iterable[ManualFilter], now: float) -> list[KernelFilter]:
    return static_filters(rules) + [
        each.in_kernel(rules.report_only) for each in manual if each.expires > now
    ]
