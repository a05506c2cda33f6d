"""Text that comes from outside: reading a user's file, and showing what cannot be trusted."""

import codecs
from pathlib import Path

from inline.errors import BadInputError
from inline.units import MEBIBYTE

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, *, limit_mib: int) -> str:
    """Read a file as people bring it: any Unicode encoding, any line ending."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit_mib * MEBIBYTE + 1)
    except OSError as error:
        raise BadInputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(raw) > limit_mib * MEBIBYTE:
        raise BadInputError(f"{path}: larger than the limit of {limit_mib} MiB")
    return decode(raw, str(path))


def decode(raw: bytes, source: str) -> str:
    if raw.startswith(b"\x1f\x8b"):
        raise BadInputError(f"{source}: is compressed with gzip; unpack it first")
    encoding = _encoding_of(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInputError(
            f"{source}: line {line}: byte 0x{raw[error.start]:02x} is not valid {error.encoding.upper()};"
            " save the file as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(raw: bytes) -> str:
    for mark, encoding in MARKS:
        if raw.startswith(mark):
            return encoding
    # Unmarked UTF-16 gives itself away: our formats start in ASCII, so every other byte is zero.
    if len(raw) >= 4 and raw[1] == raw[3] == 0 and raw[0]:
        return "utf-16-le"
    if len(raw) >= 4 and raw[0] == raw[2] == 0 and raw[1]:
        return "utf-16-be"
    return "utf-8-sig"


def printable(text: str, limit: int = 200) -> str:
    """Escape control characters and cut to length, so that outside text cannot drive a terminal."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])
    return shown if len(text) <= limit else f"{shown}..."
