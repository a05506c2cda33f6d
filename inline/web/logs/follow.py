"""Following a log through both kinds of rotation, and cutting its bytes into whole lines.

After a rename, the old file is still read until it has been quiet for a while, and the new one is read from
its start. After a truncation, which shows as a change in the last bytes read, the same file is read from its
start.
"""

import os
import stat
from pathlib import Path

CHUNK_BYTES = 256 << 10
# More than nginx can log with its default buffers, even with every byte escaped.
MAX_LINE_BYTES = 128 << 10
TAIL_BYTES = 256
# A server goes on writing to a renamed log until it is told to reopen.
RENAMED_QUIET_SECONDS = 60
MAX_RENAMED = 4


class LineCutter:
    """Holds back an unfinished line. An overlong one is cut short, not dropped, so padding hides nobody."""

    def __init__(self) -> None:
        self.unfinished = b""

    def whole_lines(self, chunk: bytes) -> bytes:
        head, newline, rest = chunk.replace(b"\r", b"\n").partition(b"\n")
        first = (self.unfinished + head)[:MAX_LINE_BYTES]
        if not newline:
            self.unfinished = first
            return b""
        end = rest.rfind(b"\n") + 1
        self.unfinished = rest[end:]
        return first + newline + rest[:end]


class _OpenLog:
    def __init__(self, path: Path, from_end: bool) -> None:
        # Opening a pipe would otherwise wait for its writer.
        self.fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        self.identity = os.fstat(self.fd)
        if not stat.S_ISREG(self.identity.st_mode):
            os.close(self.fd)
            raise OSError(0, "not a regular file")
        self.quiet_since = 0.0
        self._cutter = LineCutter()
        self._offset = self.identity.st_size if from_end else 0
        self._tail = os.pread(self.fd, min(TAIL_BYTES, self._offset), max(0, self._offset - TAIL_BYTES))

    def unread(self) -> int:
        return max(0, os.fstat(self.fd).st_size - self._offset)

    def read(self, now: float) -> bytes:
        # Reading the last bytes again shows a truncation even if the file has since regained its size.
        data = os.pread(self.fd, len(self._tail) + CHUNK_BYTES, self._offset - len(self._tail))
        if not data.startswith(self._tail):
            self._offset, self._tail, self._cutter = 0, b"", LineCutter()
            data = os.pread(self.fd, CHUNK_BYTES, 0)
        chunk, self._tail = data[len(self._tail) :], data[-TAIL_BYTES:]
        if chunk:
            self._offset += len(chunk)
            self.quiet_since = now
        # A writer that does not append leaves a hole of zeros after a truncation.
        return self._cutter.whole_lines(chunk.replace(b"\0", b""))


class LogFollower:
    """Yields what is written to a path from now on, whichever file has that name."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.problem: str | None = None
        self.backlog = 0  # bytes written and not yet read
        self._current: _OpenLog | None = None
        self._renamed: list[_OpenLog] = []
        self._holds_history = True
        self._reopen(0.0)

    def read(self, now: float) -> bytes:
        """The next whole lines, oldest file first. Never raises: see `problem`."""
        self._reopen(now)
        logs = [*self._renamed, self._current] if self._current else list(self._renamed)
        try:
            lines = next((lines for log in logs if (lines := log.read(now))), b"")
            self.backlog = sum(log.unread() for log in logs)
        except OSError as error:
            self.problem, self.backlog = error.strerror, 0
            return b""
        while self._renamed and (
            len(self._renamed) > MAX_RENAMED or now - self._renamed[0].quiet_since > RENAMED_QUIET_SECONDS
        ):
            os.close(self._renamed.pop(0).fd)
        return lines

    def close(self) -> None:
        for log in filter(None, [*self._renamed, self._current]):
            os.close(log.fd)
        self._renamed, self._current = [], None

    def _reopen(self, now: float) -> None:
        try:
            if not self._current or not os.path.samestat(self._path.stat(), self._current.identity):
                self._switch(now)
        except OSError as error:
            self.problem = error.strerror
            self._holds_history &= not isinstance(error, FileNotFoundError)
        else:
            self.problem, self._holds_history = None, False

    def _switch(self, now: float) -> None:
        named = self._path.stat()
        known = [log for log in self._renamed if os.path.samestat(named, log.identity)]
        opened = known[0] if known else _OpenLog(self._path, from_end=self._holds_history)
        self._renamed = [log for log in self._renamed if log is not opened]
        if self._current:
            self._current.quiet_since = now
            self._renamed.append(self._current)
        self._current = opened
