"""Text that comes from outside: reading a user's file, and showing what cannot be trusted."""

import io
import json
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

from inline.errors import BadInputError
from inline.units import MEBIBYTE


def read_text(path: Path, *, limit_mib: int) -> str:
    """Read a file as people bring it: any Unicode encoding, any line ending."""
    return decode(read_bytes(path, str(path), limit_mib), str(path))


def read_bytes(file: Path | BinaryIO, source: str, limit_mib: int) -> bytes:
    try:
        with file.open("rb") if isinstance(file, Path) else nullcontext(file) as stream:
            raw = stream.read(limit_mib * MEBIBYTE + 1)
    except OSError as error:
        raise BadInputError(f"{source}: cannot be read: {error.strerror}") from None
    if len(raw) > limit_mib * MEBIBYTE:
        raise BadInputError(f"{source}: larger than the limit of {limit_mib} MiB")
    if raw.startswith(b"\x1f\x8b"):
        raise BadInputError(f"{source}: is compressed with gzip; unpack it first")
    return raw


def decode(raw: bytes, source: str, errors: str = "strict") -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors).read()
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise BadInputError(
            f"{source}: line {line}: byte 0x{byte:02x} is not valid {error.encoding.upper()};"
            " save the file as UTF-8"
        ) from None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def printable(text: str, limit: int = 200) -> str:
    """Escape control characters and cut to length, so that outside text cannot drive a terminal."""
    shown = text[:limit]
    if not shown.isprintable():
        shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)
    return shown if len(text) <= limit else f"{shown}..."
