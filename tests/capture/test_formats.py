import bz2
import gzip
import lzma
import random
import struct

import pytest

from inline.capture.merge import Captures
from inline.errors import BadInputError
from inline.replay.run import replay
from tests.packets import segment
from tests.replay.files import (
    ANSWER,
    BURST,
    EPOCH,
    ETHERNET,
    LIMIT,
    Replayed,
    block,
    ethernet,
    interface,
    packet_block,
    pcap,
    read_frames,
    save,
    section,
    spaced,
)
from tests.script import rules_of, sec

SIX = pcap(spaced([ANSWER] * 6))
SIX_NG = section() + interface() + packet_block(ANSWER) * 6


def read(folder, content):
    captures = Captures([save(folder, content)])
    return [(frame.time, frame.raw()) for frame in read_frames(captures)], " ".join(captures.warnings)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("tick", [1, 1000])
def test_pcap_in_each_byte_order_and_resolution(tmp_path, order, tick):
    assert read(tmp_path, pcap([(7 * tick, b"one")], order=order, tick=tick)) == (
        [(EPOCH + 7 * tick, b"one")],
        "",
    )


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("content", [SIX, SIX_NG], ids=["pcap", "pcapng"])
def test_compression_is_known_by_content(tmp_path, compress, content):
    assert Replayed(tmp_path, compress(content)).verdicts == BURST


def test_frames_that_straddle_reads_are_whole(tmp_path):
    chance = random.Random(1)
    records = spaced([chance.randbytes(chance.choice([1, 60, 1500, 200_000])) for _ in range(60)])
    assert read(tmp_path, pcap(records))[0] == [(EPOCH + time, frame) for time, frame in records]


@pytest.mark.parametrize(
    ("options", "ticks", "time"),
    [
        (b"", 1_500_000, sec(1.5)),
        (struct.pack("<HHB3x", 9, 1, 9), 123, 123),
        (struct.pack("<HHB3x", 9, 1, 3), 1500, sec(1.5)),
        (struct.pack("<HHB3x", 9, 1, 0x80 | 10), 1536, sec(1.5)),
        (struct.pack("<HH4s", 2, 3, b"lo0") + struct.pack("<HHq", 14, 8, 100), 1_000_000, sec(101)),
        (b"", 2**64 - 1, 2**32 * 10**9 - 1),
    ],
)
def test_pcapng_clocks(tmp_path, options, ticks, time):
    content = section() + interface(options=options) + packet_block(b"x", ticks)
    assert read(tmp_path, content) == ([(time, b"x")], "")


def test_a_simple_packet_takes_the_last_time_and_other_blocks_are_passed_over(tmp_path):
    content = section() + interface() + packet_block(b"a") + block(0xBAD, bytes(300_000))
    assert read(tmp_path, content + block(3, b"\1\0\0\0b")) == ([(EPOCH, b"a"), (EPOCH, b"b")], "")


@pytest.mark.parametrize("content", [SIX, SIX_NG], ids=["pcap", "pcapng"])
@pytest.mark.parametrize("lost", [1, len(ANSWER) + 8])
def test_a_cut_off_file_gives_the_results_so_far(tmp_path, content, lost):
    result = Replayed(tmp_path, content[:-lost])
    assert result.verdicts == BURST[:5]
    assert "0.pcap could not be read past its frame 5: it is cut off" in result.warnings


def test_a_cut_off_gzip_gives_all_that_it_holds(tmp_path):
    frames, warning = read(tmp_path, gzip.compress(SIX, compresslevel=0)[:-20])
    assert len(frames) == 5
    assert "the compressed data is cut off" in warning


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SIX + struct.pack("<IIII", 0, 0, 2**31, 2**31), "claims 2,147,483,648 bytes, and the limit is"),
        (SIX + bytes(4096), "zeros"),
        (SIX + SIX, "another capture was appended"),
        (SIX_NG + struct.pack("<III", 6, 2**30, 0), "a block claims"),
        (SIX_NG + struct.pack("<III", 6, 12, 16), "two lengths"),
        (SIX_NG + packet_block(ANSWER, index=3), "interface 3"),
        (SIX_NG + block(6, struct.pack("<IIIII", 0, 0, 0, 99, 99)), "longer than its block"),
        (gzip.compress(SIX)[:-8] + bytes(8), "compressed data is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named_and_what_came_before_is_kept(tmp_path, content, cause):
    frames, warning = read(tmp_path, content)
    assert len(frames) == 6
    assert cause in warning


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (SIX[:10], "cut off inside its file header"),
        (b"12:00:00.1 IP 192.0.2.7.4000 > 198.51.100.53.53: 1+ A? example.test.\n", "is text"),
        (b"\x28\xb5\x2f\xfd\0\0", "zstd"),
        (gzip.compress(gzip.compress(SIX)), "compressed twice"),
        (SIX.decode("latin-1").encode("utf-16"), "PowerShell"),
        (b"\0\1\2\3\4", r"not a pcap or pcapng capture \(it begins with 00 01 02 03\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_by_name(tmp_path, content, cause):
    with pytest.raises(BadInputError, match=f"in.pcap: .*{cause}"):
        read(tmp_path, content)


def test_a_capture_without_frames_says_so(tmp_path):
    assert Replayed(tmp_path, pcap([])).warnings == "the capture holds no frames"


def test_mangled_files_never_raise_and_every_frame_has_a_verdict(tmp_path):
    chance, rules = random.Random(2), rules_of(LIMIT)
    frames = [ethernet(ANSWER), ethernet(segment("S"))] * 3
    whole = [
        pcap(spaced(frames), ETHERNET),
        section() + interface(ETHERNET) + b"".join(map(packet_block, frames)),
    ]
    for _ in range(150):
        content = bytearray(chance.choice(whole))
        for _ in range(chance.choice([1, 4, 30])):
            content[chance.randrange(4, len(content))] = chance.choice([0, 255, chance.randrange(256)])
        summary = replay([save(tmp_path, bytes(content))], rules)
        assert sum(summary.verdicts.values()) == summary.frames
        assert "internal_error" not in summary.reasons
