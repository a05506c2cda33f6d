"""Sample captures of attacks, kept within a disk quota."""

import contextlib
import re
import shutil
import threading
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from inline.capture.decap import RAW
from inline.capture.writer import pcap_header, pcap_record
from inline.errors import InlineError
from inline.files import write_atomically
from inline.rules import Rules
from inline.units import MEBIBYTE

# For each packet: the wall time in nanoseconds, the IP datagram as far as it was copied, and its size.
Sample = Sequence[tuple[int, bytes, int]]

MAX_FILES = 1000
# The decisions' database is on the same disk, and matters more.
SPARE_DISK_BYTES = 64 * MEBIBYTE
# An operator keeps a capture by renaming it: no other name is counted or deleted.
OUR_NAME = re.compile(r"\d{8}T\d{6}\.\d{6}Z-[\w.-]+\.pcap", re.ASCII)
UNFINISHED = ".unfinished"

_one_writer = threading.Lock()


class Evidence:
    def __init__(self, rules: Rules) -> None:
        self.folder = rules.gateway.state_dir / "evidence"
        self._packets = rules.evidence.packets
        self._quota = rules.evidence.quota_mib * MEBIBYTE

    def save(self, subject: str, sample: Sample) -> Path | None:
        """Write the sample as a capture, unless it is empty. Blocks on the disk; safe in any thread."""
        sample = sample[: self._packets]
        if not sample:
            return None
        capture = _capture(sample, self._quota // 4)
        path = self.folder / _file_name(subject, sample[0][0])
        try:
            with _one_writer:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._check_disk(len(capture))
                self._make_room(len(capture))
                write_atomically(path, capture, draft_name=UNFINISHED)
        except OSError as error:
            raise InlineError(f"{self.folder}: evidence not saved: {error.strerror}") from None
        return path

    def _check_disk(self, size: int) -> None:
        if shutil.disk_usage(self.folder).free < size + SPARE_DISK_BYTES:
            raise InlineError(
                f"{self.folder}: evidence not saved: under {SPARE_DISK_BYTES // MEBIBYTE} MiB would be free"
            )

    def _make_room(self, size: int) -> None:
        ours = [path for path in self.folder.iterdir() if OUR_NAME.fullmatch(path.name)]
        for newer, path in enumerate(sorted(ours, reverse=True), start=1):
            with contextlib.suppress(FileNotFoundError):
                size += path.stat().st_size
                if size > self._quota or newer >= MAX_FILES:
                    path.unlink()


def _file_name(subject: str, wall_ns: int) -> str:
    # A target can be a zone's name, which an attacker chose.
    about = re.sub(r"[^\w.]+", "-", subject, flags=re.ASCII)[:100].strip("-.")
    return f"{datetime.fromtimestamp(wall_ns / 1e9, UTC):%Y%m%dT%H%M%S.%fZ}-{about or 'attack'}.pcap"


def _capture(sample: Sample, limit: int) -> bytes:
    capture = bytearray(pcap_header(RAW))
    for wall_ns, datagram, size in sample:
        record = pcap_record(wall_ns, datagram, size)
        if len(capture) + len(record) > limit:
            break
        capture += record
    return bytes(capture)
