import random
import struct

import pytest
from scapy.contrib.erspan import ERSPAN_II, ERSPAN_III, ERSPAN_PlatformSpecific
from scapy.contrib.geneve import GENEVE
from scapy.contrib.mpls import MPLS
from scapy.layers.dns import DNS
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import GRE, LLC, SNAP, CookedLinux, CookedLinuxV2, Dot1AD, Dot1Q, Dot3, Ether
from scapy.layers.ppp import PPP, PPPoE
from scapy.layers.vxlan import VXLAN
from scapy.utils import rdpcap

from inline.capture.decap import unwrap
from inline.capture.frame import DATAGRAM, Frame
from tests.packets import CLIENT6, SOA, nxdomain, response, segment
from tests.replay.files import ANSWER, BURST, ETHERNET, Replayed, ethernet, pcap, spaced

MAC = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
OUTER = MAC / IP(src="203.0.113.1", dst="203.0.113.2")
OUTER6 = MAC / IPv6(src="2001:db8:9::1", dst="2001:db8:9::2")
INNER = {4: IP(ANSWER), 6: IPv6(response(client=CLIENT6))}
ON_ETHERNET = {
    "plain": MAC,
    "vlan": MAC / Dot1Q(),
    "qinq": MAC / Dot1AD() / Dot1Q(),
    "snap": Dot3(src=MAC.src, dst=MAC.dst) / LLC() / SNAP(),
    "pppoe": MAC / Dot1Q() / PPPoE(sessionid=1) / PPP(),
    "mpls": MAC / MPLS(s=0) / MPLS(s=1),
    "ip in ip": OUTER,
    "ip in ipv6": OUTER6,
    "gre": OUTER / GRE(),
    "gre with options": OUTER6 / GRE(chksum_present=1, key_present=1, seqnum_present=1),
    "gretap": OUTER / GRE(proto=0x6558) / MAC,
    "vxlan": OUTER / UDP(sport=50000, dport=4789) / VXLAN(flags=8, vni=5) / MAC / Dot1Q(),
    "linux vxlan": OUTER6 / UDP(sport=50000, dport=8472) / VXLAN(flags=8, vni=5) / MAC,
    "geneve": OUTER / UDP(sport=50000, dport=6081) / GENEVE(proto=0x6558) / MAC,
    "erspan 1": OUTER / GRE(proto=0x88BE) / MAC,
    "erspan 2": OUTER / GRE(proto=0x88BE, seqnum_present=1) / ERSPAN_II() / MAC,
    "erspan 3": OUTER / GRE(proto=0x22EB, seqnum_present=1) / ERSPAN_III() / MAC,
    "erspan 3 with more": OUTER / GRE(proto=0x22EB) / ERSPAN_III(o=1) / ERSPAN_PlatformSpecific() / MAC,
}
LINK_HEADERS = {
    0: b"\2\0\0\0",
    9: b"\xff\x03\x00\x21",
    12: b"",
    51: bytes(PPPoE()) + b"\x21",
    101: b"",
    104: b"\x0f\x00\x08\x00",
    108: b"\0\0\0\2",
    113: bytes(CookedLinux(proto=0x800)),
    228: b"",
    239: b"\2\0\0\0" + struct.pack("<HH4s", 5, 10, b"") + struct.pack("<HH", 4 + len(ANSWER), 9),
    276: bytes(CookedLinuxV2(proto=0x800)),
}


def unwrapped(raw, link=ETHERNET):
    frame = Frame(b"junk" + raw + b"junk", 4, 4 + len(raw), len(raw), 0, link)
    unwrap(frame)
    return frame


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize("name", ON_ETHERNET)
def test_the_innermost_datagram_is_found(name, version):
    assert unwrapped(bytes(ON_ETHERNET[name] / INNER[version])).ip() == bytes(INNER[version])


@pytest.mark.parametrize("link", LINK_HEADERS)
def test_each_link_type(link):
    assert unwrapped(LINK_HEADERS[link] + ANSWER, link).ip() == ANSWER


@pytest.mark.parametrize("name", ["qinq", "pppoe", "gre", "vxlan", "erspan 2"])
def test_wrapped_traffic_is_judged_and_its_slips_can_be_read(tmp_path, name):
    result = Replayed(tmp_path, pcap(spaced([bytes(ON_ETHERNET[name] / INNER[6])] * 6), ETHERNET))
    assert result.verdicts == BURST
    assert [frame[DNS].tc for frame in rdpcap(str(result.accepted))] == [0, 0, 1, 1]


def test_a_client_cannot_hide_behind_a_tunnels_port():
    disguised = bytes(OUTER / UDP(sport=53, dport=4789) / VXLAN(flags=8) / MAC / INNER[4])
    assert unwrapped(disguised).ip() == disguised[14:]


def test_deep_nesting_is_refused_with_its_limit(tmp_path):
    deep = ethernet(ANSWER)[:12] + b"\x81\0\0\1" * 5000 + ethernet(ANSWER)[12:]
    result = Replayed(tmp_path, pcap(spaced([deep]), ETHERNET))
    assert result.summary.unreadable == 1
    assert "could not read 1 frame, accepted unjudged: nested deeper than the limit of 16" in result.warnings


def test_an_unknown_link_type_is_named(tmp_path):
    result = Replayed(tmp_path, pcap(spaced([ANSWER] * 6), 127))
    assert result.verdicts == ["accept"] * 6
    assert "could not read 6 frames, accepted unjudged: link type 127 is not supported" in result.warnings


def test_responses_cut_by_the_snap_length_are_still_limited(tmp_path):
    answers = [nxdomain(f"n{number}.example.test", authority=[SOA]) for number in range(6)]
    result = Replayed(tmp_path, pcap(spaced(answers), snap=68))
    assert result.verdicts == BURST
    assert result.summary.categories["nxdomain"] == 6
    assert "the snap length cut 6 DNS messages short" in result.warnings


@pytest.mark.parametrize("snap", [10, 20, 40])
def test_headers_cut_by_the_snap_length_are_reported(tmp_path, snap):
    result = Replayed(tmp_path, pcap(spaced([ethernet(segment("S"))]), ETHERNET, snap=snap))
    assert result.summary.unreadable == 1
    assert "snap length" in result.warnings


def test_no_cut_or_change_makes_unwrapping_read_outside_the_frame():
    chance = random.Random(3)
    samples = [(bytes(outer / INNER[4]), ETHERNET) for outer in ON_ETHERNET.values()]
    for raw, link in samples + [(header + ANSWER, link) for link, header in LINK_HEADERS.items()]:
        for length in range(len(raw)):
            changed = bytearray(raw)
            changed[chance.randrange(len(raw))] = chance.randrange(256)
            for data in (raw[:length], bytes(changed), bytes(changed[:length])):
                frame = Frame(data, 0, len(data), len(raw), 0, link)
                unwrap(frame)
                assert frame.kind != DATAGRAM or len(frame.ip()) >= 20
