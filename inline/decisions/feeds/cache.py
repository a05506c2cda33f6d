"""What a feed's server last said, kept on disk so that a restart asks no more of it than a running daemon.

A cache that is missing, damaged or cannot be written only costs a download.
"""

import hashlib
import json
import time
from collections.abc import Iterable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import NamedTuple

from inline.files import write_atomically
from inline.rules.decisions import FeedRules

FOLDER = "feeds"
LONGEST_WAIT_SECONDS = 86400


class LastReply(NamedTuple):
    etag: str = ""
    modified: str = ""
    digest: str = ""  # of the list that those two are about
    retry_at: float = 0

    def seconds_to_wait(self) -> float:
        """A time that is too far ahead was noted under a wrong clock."""
        left = self.retry_at - time.time()
        return left if 0 < left <= LONGEST_WAIT_SECONDS else 0

    def retrying_after(self, header: str) -> "LastReply":
        """The header has seconds or a date."""
        with suppress(ValueError, OverflowError):
            now = time.time()
            left = int(header) if header.isdecimal() else parsedate_to_datetime(header).timestamp() - now
            return self._replace(retry_at=now + min(left, LONGEST_WAIT_SECONDS))
        return self


class Cache:
    def __init__(self, state_dir: Path, feed: FeedRules) -> None:
        stem = state_dir / FOLDER / digest_of(feed.url.encode())
        self.paths = self._answer, self._list = stem.with_suffix(".json"), stem.with_suffix(".list")

    def read(self) -> tuple[LastReply, bytes]:
        """The answer names no version unless the list is whole."""
        answer, raw = LastReply(), b""
        with suppress(OSError, ValueError, TypeError):
            etag, modified, digest, retry_at = json.loads(self._answer.read_bytes())
            answer = LastReply(str(etag), str(modified), str(digest), float(retry_at))
            raw = self._list.read_bytes()
        return answer if digest_of(raw) == answer.digest else LastReply(retry_at=answer.retry_at), raw

    def write(self, answer: LastReply, raw: bytes | None = None) -> None:
        with suppress(OSError):
            self._answer.parent.mkdir(mode=0o700, exist_ok=True)
            if raw is not None:
                write_atomically(self._list, raw)
            write_atomically(self._answer, json.dumps(answer).encode())


def keep_only(state_dir: Path, feeds: Iterable[FeedRules]) -> None:
    wanted = {path for feed in feeds for path in Cache(state_dir, feed).paths}
    with suppress(OSError):
        for path in set((state_dir / FOLDER).glob("[!.]*")) - wanted:
            path.unlink()


def digest_of(raw: bytes) -> str:
    return hashlib.sha256(raw).hexdigest()
