"""Streaming readers for pcap and pcapng. Scapy's own are many times slower than the engine."""

from typing import Final, final

from librt.strings import read_u16_be, read_u16_le, read_u32_be, read_u32_le
from mypy_extensions import i64

from inline.capture.frame import Frame
from inline.capture.source import Source
from inline.errors import BadInputError
from inline.units import SECOND

MAX_FRAME: Final = 1 << 20  # tcpdump keeps a quarter of this
MAX_BLOCK: Final = 1 << 24
MAX_INTERFACES: Final = 1 << 16
LATEST: Final = (1 << 32) * SECOND - 1  # the end of pcap's own clock, in 2106

# Big-endian magic number: nanoseconds in a tick, and the length of a record's header.
PCAP_KINDS: Final = {
    b"\xa1\xb2\xc3\xd4": (1000, 16),
    b"\xa1\xb2\x3c\x4d": (1, 16),
    b"\xa1\xb2\xcd\x34": (1000, 24),
}
PCAP_HEADER: Final = 24

PCAPNG_MAGIC: Final = b"\n\r\r\n"
BYTE_ORDER_MARK: Final = 0x1A2B3C4D
SECTION_BLOCK: Final = 0x0A0D0D0A
INTERFACE_BLOCK: Final = 1
OLD_PACKET_BLOCK: Final = 2
SIMPLE_PACKET_BLOCK: Final = 3
PACKET_BLOCK: Final = 6
RESOLUTION_OPTION: Final = 9
OFFSET_OPTION: Final = 14

CONVERT: Final = "convert it with `editcap -F pcap`"
OTHER_FILES: Final = {
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; pipe it in with `zstdcat FILE | inline replay -`",
    b"\x04\x22\x4d\x18": "is compressed with lz4; pipe it in with `lz4cat FILE | inline replay -`",
    b"PK\x03\x04": "is a zip archive; unpack it first",
    b"7z\xbc\xaf": "is a 7-Zip archive; unpack it first",
    b"\x1f\x8b": "is compressed twice; unpack it once first",
    b"snoop\0": f"is a snoop capture; {CONVERT}",
    b"GMBU": f"is a Network Monitor capture; {CONVERT}",
    b"\xff\xfe": "is UTF-16 text; PowerShell's `>` spoils a capture, so write it with -w FILE",
}


class DamageError(Exception):
    """The rest of the file cannot be read."""


class Format:
    """A window on a source. `next` returns frames until the end or a fault, which `problem` then names."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.problem = ""
        self.frames: i64 = 0
        self.link: i64 = -1  # of every frame, if the format says so
        self.tick: i64 = 1  # the clock's resolution in nanoseconds
        self._data = b""
        self._at: i64 = 0
        self._big_endian = False

    def next(self) -> Frame | None:
        try:
            frame = self._record()
        except DamageError as damage:
            self.problem = self.source.fault or str(damage)
            return None
        if frame is None:
            self.problem = self.source.fault
        else:
            self.frames += 1
        return frame

    def release(self) -> None:
        self.source.close()
        self._data = b""
        self._at = 0

    def _record(self) -> Frame | None:
        raise NotImplementedError

    def _ended(self) -> bool:
        if self._at == len(self._data):
            self._data = self.source.read()
            self._at = 0
        return len(self._data) == 0

    def _need(self, count: i64) -> None:
        while self._at + count > len(self._data):
            more = self.source.read()
            if not more:
                raise DamageError("it is cut off")
            self._data = self._data[self._at :] + more
            self._at = 0

    def _u16(self, offset: i64) -> i64:
        at = self._at + offset
        return i64(read_u16_be(self._data, at) if self._big_endian else read_u16_le(self._data, at))

    def _u32(self, offset: i64) -> i64:
        at = self._at + offset
        return i64(read_u32_be(self._data, at) if self._big_endian else read_u32_le(self._data, at))

    def _frame(self, offset: i64, captured: i64, size: i64, time: i64, link: i64) -> Frame:
        start = self._at + offset
        return Frame(self._data, start, start + captured, size if size > captured else captured, time, link)


@final
class Pcap(Format):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._header: i64 = 0
        self._read_file_header(source.head[:4])

    def _read_file_header(self, magic: bytes) -> None:
        self._need(PCAP_HEADER)
        self._big_endian = magic in PCAP_KINDS
        self.tick, self._header = PCAP_KINDS[magic if self._big_endian else magic[::-1]]
        self.link = self._u32(20) & 0xFFFF  # the other bits describe the frame check sequence
        self._at += PCAP_HEADER

    def _record(self) -> Frame | None:
        if self._ended():
            return None
        self._need(self._header)
        seconds, captured, size = self._u32(0), self._u32(8), self._u32(12)
        if captured == 0 and _is_pcap(self._data[self._at : self._at + 4]):
            raise DamageError("another capture was appended to it; give the files separately")
        if captured > MAX_FRAME:
            raise DamageError(f"a frame claims {captured:,} bytes, and the limit is {MAX_FRAME:,}")
        if captured == 0 and size == 0:
            raise DamageError("it goes on with zeros, as a crash leaves a file")
        self._need(self._header + captured)
        time = seconds * SECOND + self._u32(4) * self.tick
        frame = self._frame(self._header, captured, size, min(time, i64(LATEST)), self.link)
        frame.weight += self._header + captured
        self._at += self._header + captured
        return frame


@final
class PcapngInterface:
    def __init__(self, link: i64, snap_length: i64) -> None:
        self.link = link
        self.snap_length = snap_length
        self.ticks_per_second = 1_000_000
        self.offset = 0  # in seconds

    def nanoseconds(self, high: i64, low: i64) -> i64:
        if self.offset == 0 and self.ticks_per_second == SECOND and high < SECOND:
            return high << 32 | low
        if self.offset == 0 and self.ticks_per_second == 1_000_000 and high < 1_000_000:
            return (high << 32 | low) * 1000
        ticks = int(high) << 32 | int(low)
        return max(0, min(ticks * SECOND // self.ticks_per_second + self.offset * SECOND, LATEST))


@final
class Pcapng(Format):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._interfaces: list[PcapngInterface] = []
        self._time: i64 = 0

    def _record(self) -> Frame | None:
        passed: i64 = 0
        while not self._ended():
            length = self._whole_block()
            frame = self._block(self._u32(0), length)
            self._at += length
            passed += length
            if frame is not None:
                frame.weight += passed
                return frame
        return None

    def _whole_block(self) -> i64:
        self._need(12)
        if self._u32(0) == SECTION_BLOCK:
            self._big_endian = read_u32_be(self._data, self._at + 8) == BYTE_ORDER_MARK
            if self._u32(8) != BYTE_ORDER_MARK:
                raise DamageError("a section has no byte-order mark")
        length = self._u32(4)
        if length < 12 or length > MAX_BLOCK:
            raise DamageError(f"a block claims {length:,} bytes, and the range is 12 to {MAX_BLOCK:,}")
        self._need(length)
        if self._u32(length - 4) != length:
            raise DamageError("the two lengths of a block differ")
        return length

    def _block(self, kind: i64, length: i64) -> Frame | None:
        if kind == PACKET_BLOCK and length >= 32:
            return self._packet(self._u32(8), length)
        if kind == OLD_PACKET_BLOCK and length >= 32:
            return self._packet(self._u16(8), length)
        if kind == SIMPLE_PACKET_BLOCK and length >= 16:
            return self._simple_packet(length)
        if kind == INTERFACE_BLOCK and length >= 20:
            self._add_interface(length)
        elif kind == SECTION_BLOCK:
            self._interfaces = []
        elif kind in (PACKET_BLOCK, OLD_PACKET_BLOCK, SIMPLE_PACKET_BLOCK, INTERFACE_BLOCK):
            raise DamageError("a block is too short for its type")
        return None

    def _packet(self, index: i64, length: i64) -> Frame:
        interface, captured = self._interface(index), self._u32(20)
        if captured > length - 32:
            raise DamageError("a frame is longer than its block")
        self._time = interface.nanoseconds(self._u32(12), self._u32(16))
        frame = self._frame(28, captured, self._u32(24), self._time, interface.link)
        frame.interface = index
        return frame

    def _simple_packet(self, length: i64) -> Frame:
        """These have no timestamp, so each takes the last one seen."""
        interface, size = self._interface(0), self._u32(8)
        captured = min(min(size, length - 16), interface.snap_length or size)
        return self._frame(12, captured, size, self._time, interface.link)

    def _interface(self, index: i64) -> PcapngInterface:
        if index >= len(self._interfaces):
            raise DamageError(f"a frame names interface {index}, which is not described")
        return self._interfaces[index]

    def _add_interface(self, length: i64) -> None:
        if len(self._interfaces) == MAX_INTERFACES:
            raise DamageError(f"it has more than the limit of {MAX_INTERFACES:,} interfaces")
        interface = PcapngInterface(self._u16(8), self._u32(12))
        offset: i64 = 16
        while offset + 8 <= length:
            code, size = self._u16(offset), self._u16(offset + 2)
            value = self._data[self._at + offset + 4 : self._at + offset + 4 + size]
            if code == RESOLUTION_OPTION and len(value) == 1:
                interface.ticks_per_second = (2 if value[0] & 0x80 else 10) ** (value[0] & 0x7F)
            elif code == OFFSET_OPTION and len(value) == 8:
                interface.offset = int.from_bytes(value, "big" if self._big_endian else "little", signed=True)
            offset += 4 + (size + 3) // 4 * 4
        self._interfaces.append(interface)


def _is_pcap(magic: bytes) -> bool:
    return magic in PCAP_KINDS or magic[::-1] in PCAP_KINDS


def open_format(source: Source) -> Format:
    try:
        if source.head.startswith(PCAPNG_MAGIC):
            return Pcapng(source)
        if _is_pcap(source.head[:4]):
            return Pcap(source)
    except DamageError:
        raise BadInputError(f"{source.name}: is cut off inside its file header") from None
    raise BadInputError(f"{source.name}: {_what_else(source)}")


def _what_else(source: Source) -> str:
    if not source.head:
        return source.fault or "is empty"
    for magic, advice in OTHER_FILES.items():
        if source.head.startswith(magic):
            return advice
    if source.head[257:262] == b"ustar":
        return "is a tar archive; unpack it first"
    if source.is_text():
        return "is text, not a pcap or pcapng capture; tcpdump writes a capture with -w FILE"
    return f"is not a pcap or pcapng capture (it begins with {source.head[:4].hex(' ')})"
