"""The bytes of one input: a file, a pipe or standard input, compressed or not."""

import bz2
import gzip
import io
import lzma
import os
import stat
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from inline.errors import BadInputError
from inline.text import printable

STANDARD_INPUT = Path("-")
CHUNK = 1 << 18
HEAD = 512  # enough to tell what a file is

UNPACKERS: dict[bytes, Callable[[Any], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\x00": lzma.open,
    b"BZh": bz2.open,
}


class Chunks(io.RawIOBase):
    """A stream made of whatever a function returns, until that is empty."""

    def __init__(self, next_chunk: Callable[[], bytes], first: bytes = b"") -> None:
        self._next_chunk = next_chunk
        self._rest = memoryview(first)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(self._next_chunk())
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        return count


class Source:
    """Reading never raises: what came before a fault is returned, and `fault` says what happened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = "standard input" if path == STANDARD_INPUT else printable(str(path))
        self.fault = ""
        self.taken = 0  # bytes of the file as it is stored
        self._file = self._open()
        status = os.fstat(self._file.fileno())
        self.reopens = stat.S_ISREG(status.st_mode) and path != STANDARD_INPUT
        self.length = status.st_size if stat.S_ISREG(status.st_mode) else None
        self._next_piece: Callable[[], bytes] = self._stored
        self.head = self._gather(HEAD)
        for magic, unpack in UNPACKERS.items():
            if self.head.startswith(magic):
                stream = unpack(Chunks(self._stored, self.head))
                self._next_piece = lambda: stream.read1(CHUNK)  # noqa: B023 (the loop ends here)
                self.head = self._gather(HEAD)
                break
        self._unread = self.head

    def read(self) -> bytes:
        """The next chunk; empty at the end."""
        chunk, self._unread = self._unread or self._gather(CHUNK), b""
        return chunk

    def is_text(self) -> bool:
        head = self.head[:HEAD]
        controls = sum(byte < 32 and byte not in b"\t\r\n" for byte in head)
        return bool(head) and b"\0" not in head and controls <= len(head) // 50

    def close(self) -> None:
        self._file.close()
        # Thousands of rotated files may be waiting, so let go of the buffers too.
        self._next_piece = bytes
        self.head = self._unread = b""

    def _open(self) -> io.FileIO:
        if self.path == STANDARD_INPUT and (sys.stdin is None or sys.stdin.isatty()):
            raise BadInputError("nothing is piped to standard input; pipe a capture in, or name a file")
        try:
            return io.FileIO(0, closefd=False) if self.path == STANDARD_INPUT else io.FileIO(self.path)
        except OSError as error:
            raise BadInputError(f"{self.name}: cannot be read: {error.strerror}") from None

    def _stored(self) -> bytes:
        piece = self._file.read(CHUNK) or b""
        self.taken += len(piece)
        return piece

    def _gather(self, least: int) -> bytes:
        pieces, size = [], 0
        try:
            while size < least and not self.fault and (piece := self._next_piece()):
                pieces.append(piece)
                size += len(piece)
        except EOFError:
            self.fault = "the compressed data is cut off"
        except (OSError, zlib.error, lzma.LZMAError) as error:
            self.fault = getattr(error, "strerror", None) or f"the compressed data is damaged ({error})"
        return b"".join(pieces)
