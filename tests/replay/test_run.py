"""What a replay reports and writes."""

import gzip

import pytest
from scapy.layers.dns import DNS
from scapy.utils import rdpcap

from inline.capture.writer import CaptureWriter
from inline.replay.compare import RulesComparison
from inline.replay.render import render
from tests.packets import CLIENT, CLIENT6, SERVER, query, response, segment
from tests.replay.files import (
    ANSWER,
    BURST,
    EPOCH,
    ETHERNET,
    LIMIT,
    RAW,
    TRACK,
    Replayed,
    ethernet,
    pcap,
    read_frames,
    spaced,
)
from tests.script import ms, rules_of, sec

DROP_EVERY_SYN = TRACK + "drop_packet = 3\nam_droprate = 1"


def handshake(port, acknowledged=501):
    return [
        segment("S", sport=port, seq=100),
        segment("SA", SERVER, CLIENT, sport=80, dport=port, seq=500, ack=101),
        segment("A", sport=port, seq=101, ack=acknowledged),
    ]


def compare(folder, packets, rules, other, capacity=64):
    comparison = RulesComparison(rules_of(rules), rules_of(other), capacity=capacity)
    Replayed(folder, pcap(spaced(packets, 0.1)), rules=rules, observers=[comparison])
    return comparison


def test_the_summary_and_the_verdict_lines(tmp_path):
    arp = ethernet(ANSWER)[:12] + b"\x08\x06" + bytes(28)
    frames = [arp, *map(ethernet, [query(), segment("S", dport=22), *[ANSWER] * 6])]
    result = Replayed(tmp_path, pcap(spaced(frames), ETHERNET))
    assert result.summary.to_json().items() >= {
        "frames": 9,
        "seen": {"ip": 8, "dns_queries": 1, "dns_responses": 6, "tcp": 1, "tcp_syns": 1},
        "categories": {"response": 6, "nodata": 0, "nxdomain": 0, "referral": 0, "error": 0},
        "verdicts": {"accept": 5, "slip": 2, "drop": 2},
        "reasons": {"dns_response_rate": 4},
        "warnings": [],
    }.items()  # fmt: skip
    assert result.lines[0] == {"frame": 1, "verdict": "accept", "reason": None}
    assert result.lines[5] == {"frame": 6, "verdict": "slip", "reason": "dns_response_rate"}


def test_accepted_holds_what_would_leave_and_dropped_holds_the_rest(tmp_path):
    frames = [ethernet(response(id=number)) for number in range(6)]
    result = Replayed(tmp_path, pcap(spaced(frames), ETHERNET))
    passed = [(frame[DNS].id, frame[DNS].tc, frame[DNS].ancount) for frame in rdpcap(str(result.accepted))]
    assert passed == [(0, 0, 1), (1, 0, 1), (2, 1, 0), (4, 1, 0)]
    assert result.dropped.read_bytes() == pcap([(ms(3), frames[3]), (ms(5), frames[5])], ETHERNET)


def test_captures_of_different_link_types_are_written_as_pcapng(tmp_path):
    result = Replayed(tmp_path, pcap([(0, ANSWER)]), pcap([(7, ethernet(ANSWER))], ETHERNET, tick=1))
    written = [(frame.time - EPOCH, frame.link, frame.ip()) for frame in read_frames([result.accepted])]
    assert written == [(0, RAW, ANSWER), (7, ETHERNET, ANSWER)]
    assert [frame.name for frame in rdpcap(str(result.accepted))] == ["IP", "Ethernet"]


def test_a_gz_name_is_compressed_and_the_same_every_time(tmp_path):
    for name in ("a.pcap.gz", "b.pcap.gz"):
        with CaptureWriter(tmp_path / name, RAW) as writer:
            writer.write(EPOCH + 1, ANSWER)
    assert (tmp_path / "a.pcap.gz").read_bytes() == (tmp_path / "b.pcap.gz").read_bytes()
    assert gzip.decompress((tmp_path / "a.pcap.gz").read_bytes()) == pcap([(1, ANSWER)], tick=1)


def test_report_only_passes_everything_and_counts_the_reasons(tmp_path):
    summary = Replayed(tmp_path, pcap(spaced([ANSWER] * 6)), rules="report_only = true\n" + LIMIT).summary
    assert (summary.verdicts["accept"], summary.reported) == (6, 4)
    assert summary.reasons == {"dns_response_rate": 4}
    assert "Report-only let 4 frames pass" in render(summary)


@pytest.mark.parametrize(
    ("packets", "rules", "warning"),
    [
        ([query()], LIMIT, "DNS queries but no responses"),
        ([segment("S")], TRACK, "SYNs but no SYN+ACKs"),
        (
            [ANSWER],
            f"gateway.servers = ['10.0.0.0/8']\n{LIMIT}",
            "no packet matched gateway.servers (10.0.0.0/8)",
        ),
        ([segment("A", dport=22)], f"gateway = {{}}\n{LIMIT}", "no packet matched a port"),
        ([ANSWER], "", "no [dns] or [tcp] table"),
    ],
)
def test_a_replay_that_could_not_limit_anything_says_why(tmp_path, packets, rules, warning):
    assert warning in Replayed(tmp_path, pcap(spaced(packets)), rules=rules).warnings


def test_without_servers_whoever_is_on_the_port_is_the_server(tmp_path):
    assert Replayed(tmp_path, pcap(spaced([ANSWER] * 6)), rules=f"gateway = {{}}\n{LIMIT}").verdicts == BURST


def test_a_dropped_syn_is_delayed_only_if_its_handshake_completes(tmp_path):
    real, unanswered, blind = handshake(1001), handshake(1002)[:2], handshake(1003, acknowledged=77)
    packets = [*real, real[2], *unanswered, *blind]
    result = Replayed(tmp_path, pcap(spaced(packets)), rules=DROP_EVERY_SYN)
    assert [result.verdicts[frame] for frame in (0, 4, 6)] == ["drop"] * 3
    assert result.summary.delayed == 1
    assert "1 dropped SYN would be delayed, not lost" in render(result.summary)


def test_a_blocked_clients_syn_is_lost(tmp_path):
    result = Replayed(
        tmp_path, pcap(spaced(handshake(1001))), rules=f"decisions.block = ['{CLIENT}']\n{TRACK}"
    )
    assert (result.verdicts[0], result.summary.delayed) == ("drop", 0)


@pytest.mark.parametrize(
    ("top", "own", "verdicts"), [("false", "true", "accept drop"), ("true", "false", "drop accept")]
)
def test_a_block_follows_the_report_only_of_the_host_that_is_called(tmp_path, top, own, verdicts):
    rules = f"""report_only = {top}
        decisions.block = ['{CLIENT}']
        gateway.servers = ['198.51.100.0/24']
        host = [{{ name = 'acme', addresses = ['198.51.100.20'], report_only = {own} }}]"""
    queries = [query(server=f"198.51.100.{number}") for number in (20, 21)]
    assert list(Replayed(tmp_path, pcap(spaced(queries)), rules=rules).verdicts) == verdicts.split()


def test_an_attack_ends_in_the_silence_after_it_and_not_at_the_next_frame(tmp_path):
    summary = Replayed(tmp_path, pcap([*spaced([ANSWER] * 500), (sec(86_400), ANSWER)])).summary
    assert [event.what for event in summary.events] == ["attack_started", "attack_ended"]
    assert summary.events[1].at < EPOCH + sec(120)


def test_names_from_packets_cannot_drive_the_terminal(tmp_path):
    text = render(Replayed(tmp_path, pcap(spaced([response(r"\027[2J\010.test")] * 6))).summary)
    assert r"\027" in text
    assert "\x1b" not in text


def test_against_lists_only_the_clients_that_fare_differently(tmp_path):
    packets = [ANSWER] * 6 + [response(client=CLIENT6)] * 3 + [response(client="203.0.113.9")] * 2
    result = compare(tmp_path, packets, "[dns]\nresponses_per_second = 5", LIMIT).to_json()
    assert [(client["address"], client["packets"]) for client in result["clients"]] == [
        (CLIENT, 4),
        (CLIENT6, 1),
    ]
    assert result["clients"][0]["changes"] == [
        {"verdict": "accept", "against": "slip", "packets": 2},
        {"verdict": "accept", "against": "drop", "packets": 1},
        {"verdict": "slip", "against": "drop", "packets": 1},
    ]
    assert result["verdicts"] == {"accept": 6, "slip": 3, "drop": 2}


@pytest.mark.parametrize("servers", ["", "gateway = {}\n"], ids=["servers", "no servers"])
@pytest.mark.parametrize(
    ("packet", "rules"),
    [
        (query(port=53), "[dns]\nrequests_per_second = 1"),
        (response(port=53), LIMIT),
        (segment("S"), DROP_EVERY_SYN),
        (query(), f"decisions.block = ['{CLIENT}']"),
    ],
    ids=["query", "response", "syn", "block"],
)
def test_against_names_the_client_and_never_the_server(tmp_path, servers, packet, rules):
    differences = compare(tmp_path, [packet] * 4, servers + rules, servers).differences()
    assert [difference.address for difference in differences] == [CLIENT]


def test_a_flood_of_forged_sources_does_not_push_a_real_client_off_the_list(tmp_path):
    packets = [segment("S")] * 2 + [segment("S", f"203.0.113.{host}") for host in range(40)]
    comparison = compare(tmp_path, packets, "", DROP_EVERY_SYN, capacity=8)
    assert (comparison.packets, comparison.complete, len(comparison.differences())) == (42, False, 8)
    assert comparison.differences()[0][:2] == (CLIENT, 2)
