"""Writing captures: pcap, or pcapng where one link type is not enough. A name ending in .gz is gzipped."""

import gzip
import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from inline.capture import formats
from inline.capture.decap import ETHERNET
from inline.capture.source import STANDARD_INPUT
from inline.errors import BadInputError, InlineError
from inline.units import SECOND

STANDARD_OUTPUT = Path("-")
SNAP_LENGTH = 1 << 18
FLUSH_AT = 1 << 16
RECORD = struct.Struct("<IIII")


def pcap_header(link: int, nanoseconds: bool = True) -> bytes:
    return struct.pack("<IHHiIII", 0xA1B23C4D if nanoseconds else 0xA1B2C3D4, 2, 4, 0, 0, SNAP_LENGTH, link)


def pcap_record(time: int, data: bytes, size: int, nanoseconds: bool = True) -> bytes:
    return RECORD.pack(time // SECOND, time % SECOND // (1 if nanoseconds else 1000), len(data), size) + data


def check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """Refuse, before any file is touched, an output that cannot be written or that would destroy another."""
    taken = {_identity(path): "an input" for path in inputs if path != STANDARD_INPUT} if outputs else {}
    for path in outputs:
        if _identity(path) in taken and str(path) != os.devnull:
            raise BadInputError(f"{path}: is also {taken[_identity(path)]}; choose another name")
        taken[_identity(path)] = "another output"
        if path != STANDARD_OUTPUT and (obstacle := _obstacle(path)):
            raise BadInputError(f"{path}: cannot be written: {obstacle}")


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def _obstacle(path: Path) -> str:
    try:
        if path.is_dir():
            return "it is a folder"
        if not path.parent.is_dir():
            return f"there is no folder {path.parent}"
        return "" if os.access(path if path.exists() else path.parent, os.W_OK) else "Permission denied"
    except OSError as error:
        return str(error.strerror)


class OutputFile:
    """A buffered file whose failures are messages for the user."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._pending = bytearray()
        try:
            self._file = os.fdopen(os.dup(1), "wb") if path == STANDARD_OUTPUT else path.open("wb")
        except OSError as error:
            raise BadInputError(f"{path}: cannot be written: {error.strerror}") from None
        self._stream: io.BufferedIOBase = self._file
        if path.suffix == ".gz":
            # With no name or time in the header, the same frames always make the same file.
            self._stream = gzip.GzipFile("", "wb", compresslevel=6, fileobj=self._file, mtime=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def append(self, data: bytes) -> None:
        self._pending += data
        if len(self._pending) >= FLUSH_AT:
            with self._explained():
                self._flush()

    def close(self) -> None:
        with self._explained(), self._file, self._stream:
            self._flush()

    def _flush(self) -> None:
        pending, self._pending = self._pending, bytearray()
        self._stream.write(pending)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise InlineError(f"{self.path}: cannot be written: {error.strerror}") from None


class CaptureWriter(OutputFile):
    """`link` is a LINKTYPE number. With None, or a .pcapng name, each frame can have its own."""

    def __init__(self, path: Path, link: int | None = ETHERNET, *, nanoseconds: bool = True) -> None:
        super().__init__(path)
        self._link = ETHERNET if link is None else link
        self._nanoseconds = nanoseconds
        self._is_pcapng = link is None or ".pcapng" in path.suffixes
        self._interfaces: dict[int, int] = {}
        if self._is_pcapng:
            self._block(formats.SECTION_BLOCK, struct.pack("<IHHq", formats.BYTE_ORDER_MARK, 1, 0, -1))
        else:
            self.append(pcap_header(self._link, nanoseconds))

    def write(self, time: int, data: bytes, size: int = 0, link: int | None = None) -> None:
        """`time` is in nanoseconds since 1970, and `size` is the length on the wire if `data` is cut."""
        size = max(size, len(data))
        if self._is_pcapng:
            interface = self._interface(self._link if link is None else link)
            header = struct.pack("<IIIII", interface, time >> 32, time & 0xFFFF_FFFF, len(data), size)
            self._block(formats.PACKET_BLOCK, header + data)
        else:
            self.append(pcap_record(time, data, size, self._nanoseconds))

    def close(self) -> None:
        if self._is_pcapng and not self._interfaces:
            self._interface(self._link)  # libpcap refuses a file without one
        super().close()

    def _interface(self, link: int) -> int:
        if link not in self._interfaces:
            self._interfaces[link] = len(self._interfaces)
            in_nanoseconds = struct.pack("<HHB3xI", formats.RESOLUTION_OPTION, 1, 9, 0)
            self._block(formats.INTERFACE_BLOCK, struct.pack("<HHI", link, 0, SNAP_LENGTH) + in_nanoseconds)
        return self._interfaces[link]

    def _block(self, kind: int, body: bytes) -> None:
        body += bytes(-len(body) % 4)
        length = struct.pack("<I", len(body) + 12)
        self.append(struct.pack("<I", kind) + length + body + length)
