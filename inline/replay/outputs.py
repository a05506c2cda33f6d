"""The files that a replay writes, each in the order of the capture."""

import json
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, final

from mypy_extensions import i64

from inline.capture.decap import with_datagram
from inline.capture.frame import DUPLICATE, Frame
from inline.capture.merge import Captures
from inline.capture.writer import CaptureWriter, OutputFile
from inline.engine.outcome import ACCEPT, OUTCOMES, VERDICTS, Outcome


class Outputs(NamedTuple):
    verdicts: Path | None = None
    accepted: Path | None = None  # what would leave the gateway, with each slip in its truncated form
    dropped: Path | None = None


@final
class Outbox:
    """Frames are judged in time order, so each waits here until those before it have their verdicts."""

    def __init__(self, outputs: Outputs, captures: Captures, stack: ExitStack) -> None:
        self._verdicts = stack.enter_context(OutputFile(outputs.verdicts)) if outputs.verdicts else None
        self._accepted = _writer(outputs.accepted, captures, stack)
        self._dropped = _writer(outputs.dropped, captures, stack)
        self._line: deque[Frame] = deque()
        self._endings = [_line_ending(outcome) for outcome in OUTCOMES]

    def push(self, arrived: list[Frame]) -> None:
        self._line.extend(arrived)
        lines: list[str] = []
        while self._line:
            frame = self._line[0]
            outcome = frame.outcome
            if outcome is None:
                break
            self._line.popleft()
            if self._verdicts is not None:
                ending = self._endings[outcome.index]
                mark = ', "duplicate": true' if frame.kind == DUPLICATE else ""
                lines.append(f'{{"frame": {frame.number}, {ending}{mark}}}\n')
            if frame.kind != DUPLICATE:
                self._write(frame, outcome.verdict)
        if self._verdicts is not None:
            self._verdicts.append("".join(lines).encode())

    def _write(self, frame: Frame, verdict: i64) -> None:
        writer = self._accepted if verdict == ACCEPT or frame.slip else self._dropped
        if writer is None:
            return
        if frame.slip:
            writer.write(frame.time, with_datagram(frame, frame.slip), 0, frame.link)
        else:
            writer.write(frame.time, frame.raw(), frame.size, frame.link)


def _line_ending(outcome: Outcome) -> str:
    return json.dumps({"verdict": VERDICTS[outcome.verdict], "reason": outcome.reason})[1:-1]


def _writer(path: Path | None, captures: Captures, stack: ExitStack) -> CaptureWriter | None:
    if path is None:
        return None
    link = min(captures.link_types)
    shared = link if len(captures.link_types) == 1 and link >= 0 else None
    return stack.enter_context(CaptureWriter(path, shared, nanoseconds=captures.nanoseconds))
