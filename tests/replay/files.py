"""Captures for tests, written here byte by byte so that the product's writer does not check its reader."""

import json
import struct
import subprocess
import sys
from pathlib import Path

from inline.capture.decap import unwrap
from inline.capture.merge import Captures
from inline.replay.outputs import Outputs
from inline.replay.run import replay
from tests.packets import response
from tests.script import ms, rules_of, sec

EPOCH = sec(1_700_000_000)
ETHERNET, RAW, SLL, SLL2 = 1, 101, 113, 276
SMALL = "max_table_size = 1024\n"  # full-sized tables take longer to make than a test takes to run
LIMIT = f"[dns]\n{SMALL}responses_per_second = 2\n"
TRACK = f"[tcp]\n{SMALL}"
# What LIMIT does to six answers in one second: two pass, and the rest slip and drop in turn.
BURST = ["accept", "accept", "slip", "drop", "slip", "drop"]
ANSWER = response()
TOP = Path(__file__).parents[2]


def spaced(frames, gap_ms=1, start=0):
    return [(start + ms(gap_ms * index), frame) for index, frame in enumerate(frames)]


def ethernet(packet):
    return b"\2\0\0\0\0\1\2\0\0\0\0\2" + ether_type(packet) + packet


def ether_type(packet):
    return b"\x08\x00" if packet[0] >> 4 == 4 else b"\x86\xdd"


def pcap(records, link=RAW, *, order="<", tick=1000, snap=262144):
    """Records are (nanoseconds since EPOCH, frame)."""
    parts = [struct.pack(order + "IHHiIII", 0xA1B23C4D if tick == 1 else 0xA1B2C3D4, 2, 4, 0, 0, snap, link)]
    for time, frame in records:
        seconds, fraction = divmod(EPOCH + time, sec(1))
        kept = frame[:snap]
        parts += [struct.pack(order + "IIII", seconds, fraction // tick, len(kept), len(frame)), kept]
    return b"".join(parts)


def block(kind, body):
    body += bytes(-len(body) % 4)
    return struct.pack("<II", kind, len(body) + 12) + body + struct.pack("<I", len(body) + 12)


def section():
    return block(0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))


def interface(link=RAW, options=b""):
    return block(1, struct.pack("<HHI", link, 0, 0) + options)


def packet_block(frame, ticks=EPOCH // 1000, index=0):
    return block(6, struct.pack("<IIIII", index, *divmod(ticks, 1 << 32), len(frame), len(frame)) + frame)


def save(folder, content, name="in.pcap"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


class Replayed:
    """A replay of captures given as bytes or paths, with its verdict lines read back."""

    def __init__(self, folder, *captures, rules=LIMIT, **options):
        paths = [c if isinstance(c, Path) else save(folder, c, f"{n}.pcap") for n, c in enumerate(captures)]
        self.accepted, self.dropped = folder / "accepted.out", folder / "dropped.out"
        outputs = Outputs(folder / "verdicts.jsonl", self.accepted, self.dropped)
        loaded = rules_of(rules) if isinstance(rules, str) else rules
        self.summary = replay(paths, loaded, outputs=outputs, **options)
        self.lines = [json.loads(line) for line in outputs.verdicts.read_text().splitlines()]
        self.verdicts = [line["verdict"] for line in self.lines]
        self.warnings = "\n".join(self.summary.warnings)
        assert [line["frame"] for line in self.lines] == list(range(1, self.summary.frames + 1))
        assert self.summary.verdicts == {name: self.verdicts.count(name) for name in self.summary.verdicts}


def command(*arguments):
    return [sys.executable, "-m", "inline", *map(str, arguments)]


def inline(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, cwd=TOP, timeout=60, **options)


def read_frames(captures):
    """Every frame in the order of the files, with `ip()` ready. Fragments are left as they are."""
    opened = captures if isinstance(captures, Captures) else Captures(captures)
    try:
        while frames := opened.batch():
            for frame in frames:
                unwrap(frame)
                yield frame
    finally:
        opened.close()
