import random

import pytest
from scapy.layers.dns import DNS
from scapy.layers.inet import IP, fragment
from scapy.layers.inet6 import IPv6, IPv6ExtHdrFragment, IPv6ExtHdrHopByHop, fragment6
from scapy.layers.l2 import GRE
from scapy.utils import rdpcap

from inline.capture.fragments import MAX_WEIGHT
from inline.capture.frame import DATAGRAM
from inline.capture.merge import Captures
from inline.capture.pipeline import Pipeline
from tests.packets import CLIENT, CLIENT6, response
from tests.replay.files import ANSWER, BURST, Replayed, pcap, save, spaced
from tests.script import sec

TEXT = [f'@ TXT "{number}{"x" * 240}"' for number in range(12)]
LARGE = {4: response("big.test", "TXT", client=CLIENT, answer=TEXT)}
LARGE[6] = response("big.test", "TXT", client=CLIENT6, answer=TEXT)


def pieces(version, identity=1):
    """A large response in three fragments."""
    if version == 4:
        whole = IP(LARGE[4])
        whole.id = identity
        return [bytes(piece) for piece in fragment(whole, 1200)]
    whole = IPv6(LARGE[6][:40])
    header = IPv6(src=whole.src, dst=whole.dst) / IPv6ExtHdrFragment(id=identity, nh=17)
    return [bytes(piece) for piece in fragment6(header / LARGE[6][40:], 1280)]


def datagrams(folder, frames):
    traffic = Pipeline(Captures([save(folder, pcap(spaced(frames)))]))
    return [frame.ip() for _, ready in traffic.rounds() for frame in ready if frame.kind == DATAGRAM]


def each(verdicts, times):
    return [verdict for verdict in verdicts for _ in range(times)]


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize("step", [1, -1], ids=["forwards", "backwards"])
@pytest.mark.parametrize("identities", [range(6), [7] * 6], ids=["fresh ids", "one id"])
def test_every_fragment_gets_its_datagrams_verdict(tmp_path, version, step, identities):
    frames = [piece for identity in identities for piece in pieces(version, identity)[::step]]
    result = Replayed(tmp_path, pcap(spaced(frames)))
    assert result.verdicts == each(BURST, 3)
    assert (result.summary.seen["ip"], result.summary.seen["dns_responses"]) == (18, 6)
    assert not result.warnings


def test_interleaved_datagrams_keep_their_lines_in_order(tmp_path):
    frames = [
        piece for same_offset in zip(*(pieces(4, n) for n in range(6)), strict=True) for piece in same_offset
    ]
    assert Replayed(tmp_path, pcap(spaced(frames))).verdicts == BURST * 3


def test_the_datagram_is_the_original(tmp_path):
    four, six = datagrams(tmp_path, pieces(4) + pieces(6))
    assert four[:10] + four[12:] == LARGE[4][:10] + LARGE[4][12:]  # all but the header's checksum
    assert six == LARGE[6]


def test_headers_before_an_ipv6_fragment_header_are_kept(tmp_path):
    base = IPv6(src="2001:db8::1", dst="2001:db8::2")
    split = fragment6(base / IPv6ExtHdrHopByHop() / IPv6ExtHdrFragment(nh=17) / LARGE[6][40:], 1280)
    assert datagrams(tmp_path, list(map(bytes, split))) == [
        bytes(base / IPv6ExtHdrHopByHop(nh=17) / LARGE[6][40:])
    ]


def test_a_slip_replaces_all_the_fragments(tmp_path):
    result = Replayed(tmp_path, pcap(spaced([piece for n in range(3) for piece in pieces(4, n)])))
    *whole, slipped = rdpcap(str(result.accepted))
    assert len(whole) == 6
    assert (slipped[DNS].tc, slipped[IP].flags.MF, slipped[IP].len) == (1, False, len(slipped))


def test_fragments_inside_a_fragmented_tunnel(tmp_path):
    inner = [piece for identity in range(6) for piece in pieces(4, identity)]
    tunnel = [IP(src="203.0.113.1", dst="203.0.113.2", id=n) / GRE() / IP(p) for n, p in enumerate(inner)]
    frames = [bytes(piece) for packet in tunnel for piece in fragment(packet, 640)]
    assert Replayed(tmp_path, pcap(spaced(frames))).verdicts == each(BURST, 6)


@pytest.mark.parametrize("version", [4, 6])
def test_first_fragments_alone_are_judged_in_their_own_time(tmp_path, version):
    firsts = [pieces(version, identity)[0] for identity in range(12)]
    result = Replayed(tmp_path, pcap(spaced(firsts[:6]) + spaced(firsts[6:], 1000, start=sec(20))))
    assert result.verdicts == BURST + ["accept"] * 6
    assert "judged 12 fragmented datagrams by the beginning alone" in result.warnings
    assert "snap length" not in result.warnings


def test_fragments_cut_by_the_snap_length_still_belong_together(tmp_path):
    frames = [piece for identity in range(6) for piece in pieces(4, identity)]
    assert Replayed(tmp_path, pcap(spaced(frames), snap=96)).verdicts == each(BURST, 3)


def test_what_cannot_be_reassembled_is_accepted_and_reported(tmp_path):
    first, middle, last = pieces(4)
    overlapping = middle[:6] + (0x2000 | 100).to_bytes(2) + middle[8:]
    result = Replayed(tmp_path, pcap(spaced([first, overlapping, last, pieces(4, 2)[1]])))
    assert result.verdicts == ["accept"] * 4
    assert "could not reassemble 4 fragments" in result.warnings


def test_a_fragment_waits_thirty_seconds_at_most(tmp_path):
    first, *rest = pieces(4)
    result = Replayed(tmp_path, pcap([(0, first), *spaced(rest, start=sec(31))]))
    assert "could not reassemble 2 fragments" in result.warnings


def test_a_missing_fragment_holds_up_a_bounded_number_of_frames(tmp_path):
    bulk = ANSWER + bytes(200_000)
    frames = [pieces(4)[1]] + [bulk] * (MAX_WEIGHT // len(bulk) + 60)
    waiting = most = 0
    for arrived, ready in Pipeline(Captures([save(tmp_path, pcap(spaced(frames)))])).rounds():
        waiting += len(arrived) - len(ready)
        most = max(most, waiting)
    assert waiting == 0
    assert most < len(frames) - 30


def test_mangled_fragments_never_raise(tmp_path):
    chance, frames = random.Random(4), []
    samples = pieces(4) + pieces(6)
    for _ in range(3000):
        frame = bytearray(chance.choice(samples))
        for _ in range(chance.randrange(3)):
            frame[chance.randrange(56)] = chance.choice([0, 1, 44, 255, chance.randrange(256)])
        frames.append(bytes(frame[: chance.choice([None, None, chance.randrange(1, 80)])]))
    result = Replayed(tmp_path, pcap(spaced(frames, 20)))
    assert len(result.verdicts) == 3000
    assert "internal_error" not in result.summary.reasons
