"""A packet seen twice is judged once, and two identical packets are judged twice."""

import pytest
from scapy.layers.l2 import CookedLinux, CookedLinuxV2

from tests.packets import CLIENT6, response
from tests.replay.files import (
    ANSWER,
    BURST,
    ETHERNET,
    SLL,
    SLL2,
    Replayed,
    ether_type,
    ethernet,
    interface,
    packet_block,
    pcap,
    section,
    spaced,
)

IN, OUT = 0, 4
ANSWERS = {4: ANSWER, 6: response(client=CLIENT6)}


def seen(packet, direction, index=1, link=SLL2):
    fields = {"pkttype": direction, "proto": int.from_bytes(ether_type(packet))}
    return bytes(CookedLinuxV2(ifindex=index, **fields) if link == SLL2 else CookedLinux(**fields)) + packet


def forwarded(packet):
    """One hop later, and with the UDP checksum finished."""
    changed = bytearray(packet)
    for at in (8, 10, 26) if packet[0] >> 4 == 4 else (7, 46):
        changed[at] ^= 1
    return bytes(changed)


def judged(result):
    return [line["verdict"] for line in result.lines if not line.get("duplicate")]


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize("link", [SLL, SLL2])
@pytest.mark.parametrize("backlog", [1, 3, 6])
def test_a_forwarded_flood_of_identical_packets_is_judged_once_each(tmp_path, link, version, backlog):
    packet = ANSWERS[version]
    batch = [seen(packet, IN, 1, link)] * backlog + [seen(forwarded(packet), OUT, 2, link)] * backlog
    result = Replayed(tmp_path, pcap(spaced(batch * (6 // backlog)), link))
    assert judged(result) == BURST
    assert (result.summary.duplicates, result.summary.seen["dns_responses"]) == (6, 12)
    assert "6 duplicate frames" in result.warnings


@pytest.mark.parametrize("direction", [IN, OUT])
@pytest.mark.parametrize("link", [SLL, SLL2])
def test_identical_packets_in_one_place_are_a_flood_even_at_one_instant(tmp_path, link, direction):
    result = Replayed(tmp_path, pcap(spaced([seen(ANSWER, direction, link=link)] * 6, 0), link))
    assert (result.verdicts, result.warnings) == (BURST, "")


def test_identical_packets_on_one_wire_are_a_flood(tmp_path):
    assert Replayed(tmp_path, pcap(spaced([ethernet(ANSWER)] * 6, 0), ETHERNET)).verdicts == BURST


def test_identical_packets_that_arrive_by_two_uplinks_are_a_flood(tmp_path):
    frames = [seen(ANSWER, IN, 1), seen(ANSWER, IN, 2)] * 3
    assert Replayed(tmp_path, pcap(spaced(frames), SLL2)).verdicts == BURST


def test_a_packet_seen_on_a_port_its_bond_and_again_leaving(tmp_path):
    path = [seen(ANSWER, IN, 1), seen(ANSWER, IN, 2), seen(ANSWER, OUT, 3), seen(ANSWER, OUT, 4)]
    assert judged(Replayed(tmp_path, pcap(spaced(path * 6, 0.01), SLL2))) == BURST


def test_a_retry_is_not_a_duplicate_of_a_packet_that_was_lost(tmp_path):
    frames = [seen(ANSWER, IN, 1), seen(ANSWER, OUT, 2)]
    assert Replayed(tmp_path, pcap(spaced(frames, 1000), SLL2)).summary.duplicates == 0


def test_two_interfaces_of_a_pcapng(tmp_path):
    both = packet_block(ANSWER, index=0) + packet_block(forwarded(ANSWER), index=1)
    assert judged(Replayed(tmp_path, section() + interface() * 2 + both * 6)) == BURST


def test_pairs_that_the_old_link_type_cannot_tell_apart_get_a_warning(tmp_path):
    frames = [seen(response(id=number), IN, link=SLL) for number in range(3) for _ in range(2)]
    result = Replayed(tmp_path, pcap(spaced(frames), SLL))
    assert result.verdicts == BURST
    assert "-y LINUX_SLL2" in result.warnings
