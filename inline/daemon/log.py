"""The daemon's log: bounded under any flood, and unable to hold up whoever writes to it."""

import contextlib
import logging
import os
import queue
import threading
from collections import Counter
from collections.abc import Iterator

from inline.metrics import counter
from inline.throttle import Throttle
from inline.units import time_text

BURST_LINES = 200
LINES_PER_SECOND = 1
BACKLOG_LINES = 1000
MAX_LINE_CHARACTERS = 4000
# The journal reads a line's priority from this prefix, and adds the time itself.
PRIORITIES = {logging.INFO: "<6>", logging.WARNING: "<4>"}

LINES_LEFT_OUT = counter("inline_log_lines_dropped_total", "Log lines left out to keep the log bounded.")


class BoundedLog(logging.Handler):
    """Each logger is throttled by itself, so that a flood of attacks cannot crowd out a worker's crash."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.left_out = 0
        self._descriptor = descriptor
        self._to_journal = _is_journal(descriptor)
        self._throttle = Throttle(1 / LINES_PER_SECOND, BURST_LINES)
        self._skipped: Counter[str] = Counter()
        self._lines: queue.Queue[str | None] = queue.Queue(BACKLOG_LINES)
        self._writer = threading.Thread(target=self._write_lines, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._throttle.allows(record.name, record.created) and not self._lines.full():
            self._lines.put_nowait(self._line(record, self._skipped.pop(record.name, 0)))
        else:
            self._skipped[record.name] += 1
            self.left_out += 1

    def finish(self, patience: float = 1) -> None:
        """Write what is waiting, unless nobody reads it."""
        with contextlib.suppress(queue.Full):
            self._lines.put(None, timeout=patience)
            self._writer.join(patience)

    def _line(self, record: logging.LogRecord, skipped: int) -> str:
        text = self.format(record)[:MAX_LINE_CHARACTERS]
        if skipped:
            text += f" ({skipped} lines before this one were left out)"
        if self._to_journal:
            return f"{PRIORITIES.get(record.levelno, '<3>')}{text}\n"
        return f"{time_text(record.created)} {record.levelname.lower()}: {text}\n"

    def _write_lines(self) -> None:
        while (line := self._lines.get()) is not None:
            try:
                os.write(self._descriptor, line.encode(errors="backslashreplace"))
            except OSError:
                self.left_out += 1


def _is_journal(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        stream = os.fstat(descriptor)
        return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"
    return False


@contextlib.contextmanager
def logging_to(descriptor: int) -> Iterator[BoundedLog]:
    handler = BoundedLog(descriptor)
    logging.getLogger().addHandler(handler)
    logging.getLogger("inline").setLevel(logging.INFO)
    try:
        yield handler
    finally:
        logging.getLogger().removeHandler(handler)
        handler.finish()
