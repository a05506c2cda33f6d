"""What was dropped, by hour, server and reason: one JSON file for each hour in which anything was.

Format 1 is `{"version": 1, "counts": [[server, verdict, reason, packets], ...], "episodes": [...]}`. A server
is an address, or a network where one counter served all of it, or `ANY_SERVER`. An hour that has too many
counts joins those of its most crowded networks, so a carpet over one network costs the others no detail.
"""

import calendar
import fcntl
import json
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from inline.attacks.record import Json, network_of
from inline.attacks.store import StateFolder
from inline.engine.events import Episode
from inline.errors import InlineError

HOUR = 3600
ANY_SERVER = ""
MAX_COUNTS = 4096  # in one hour
MAX_EPISODES = 256
WIDER = ({4: 24, 6: 64}, {4: 16, 6: 48}, {4: 0, 6: 0})  # the networks that counts are joined by, in turn
FILE_NAME = "%Y%m%d-%H.json"


class Key(NamedTuple):
    server: str
    verdict: str  # "drop" or "slip", or "accept" for what only report-only let pass
    reason: str


@dataclass
class Hour:
    counts: Counter[Key] = field(default_factory=Counter)
    episodes: list[Json] = field(default_factory=list)  # the heaviest, as `why` gives them

    def add(self, key: Key, packets: int) -> None:
        self.counts[key] += packets
        if len(self.counts) > MAX_COUNTS:
            self._make_room()

    def include(self, other: "Hour") -> None:
        for key, packets in other.counts.items():
            self.add(key, packets)
        episodes = latest_of_each(self.episodes + other.episodes)
        self.episodes = sorted(episodes, key=lambda each: -each["packets"])[:MAX_EPISODES]

    def _make_room(self) -> None:
        for lengths in WIDER:
            groups: defaultdict[Key, list[Key]] = defaultdict(list)
            for key in self.counts:
                if (network := network_of(key.server)) and network.prefixlen > lengths[network.version]:
                    wider = network.supernet(new_prefix=lengths[network.version])
                    groups[key._replace(server=str(wider))].append(key)
            for joined, keys in sorted(groups.items(), key=lambda group: -len(group[1])):
                if len(self.counts) <= MAX_COUNTS * 3 // 4:
                    return
                if len(keys) > 1:
                    self.counts[joined] += sum(map(self.counts.pop, keys))


def latest_of_each(episodes: Iterable[Json]) -> list[Json]:
    """An episode is read again and again while it lasts. Its start may move a little with the wall clock."""
    kept: defaultdict[tuple[str, str], list[Json]] = defaultdict(list)
    for each in sorted(episodes, key=lambda each: (-each["packets"], -each["last"])):
        alike = kept[each["network"], each["subject"]]
        if all(abs(each["first"] - other["first"]) > 1 for other in alike):
            alike.append(each)
    return [each for alike in kept.values() for each in alike]


class _StoredHour(BaseModel):
    version: Literal[1]
    counts: list[tuple[str, str, str, int]]
    episodes: list[tuple[str, str, str, str, float, float, int, int, int, bool]]  # as an `Episode`


class DropStore(StateFolder):
    def __init__(self, state_dir: Path) -> None:
        super().__init__(state_dir / "drops", re.compile(r"\d{8}-\d\d\.json", re.ASCII))

    def read(self, warn: Callable[[str], None], since: float = 0) -> tuple[dict[int, Hour], int | None]:
        """The hours that end after `since`, by their starts, and the start of the oldest that is kept."""
        paths = {start: Path(path) for _, path, _ in self._files() if (start := _start_of(path)) is not None}
        hours = {}
        for start in (each for each in paths if each + HOUR > since):
            try:
                hours[start] = _load(paths[start])
            except OSError as error:
                warn(f"{paths[start]}: skipped: {error.strerror}")
            except ValueError:
                warn(f"{paths[start]}: skipped: is damaged, or needs a newer Inline")
        return hours, min(paths, default=None)

    def add(self, start: int, more: Hour) -> None:
        try:
            self.folder.mkdir(mode=0o700, exist_ok=True)
            lock = os.open(self.folder, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)  # in a restart, two daemons add to one hour
                self._add(self.folder / time.strftime(FILE_NAME, time.gmtime(start)), more)
            finally:
                os.close(lock)
        except OSError as error:
            raise InlineError(f"{self.folder}: drops are not being saved: {error.strerror}") from None

    def _add(self, path: Path, more: Hour) -> None:
        try:
            hour = _load(path)
        except ValueError:
            path.rename(path.with_suffix(".damaged"))
            hour = Hour()
        hour.include(more)
        counts = [[*key, packets] for key, packets in hour.counts.items()]
        episodes = [[each[name] for name in Episode._fields] for each in hour.episodes]
        self._write(path, json.dumps({"version": 1, "counts": counts, "episodes": episodes}).encode())


def _load(path: Path) -> Hour:
    try:
        stored = _StoredHour.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return Hour()
    counts = Counter(
        {Key(server, verdict, reason): count for server, verdict, reason, count in stored.counts}
    )
    return Hour(counts, [dict(zip(Episode._fields, each, strict=True)) for each in stored.episodes])


def _start_of(path: str) -> int | None:
    try:
        return calendar.timegm(time.strptime(Path(path).name, FILE_NAME))
    except ValueError:
        return None
