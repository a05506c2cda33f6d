"""Both readers against what a real BIND did, and against TShark's counts of other projects' captures."""

import json

import pytest
from scapy.layers.dns import DNS
from scapy.layers.inet import UDP
from scapy.layers.l2 import Ether

from inline.rules import parse_rules
from tests.replay.files import LIMIT, SMALL, TRACK, Replayed, read_frames
from tests.shared import SHARED, shared_path

PARSERS = ["fast", "scapy"]
# BIND answers a client cookie with BADCOOKIE where a gateway, which cannot make a cookie, truncates.
BIND_VERDICTS = {"W": "accept", "T": "slip", "B": "slip", "D": "drop"}
BIND_REASONS = {f"dns_{kind}_rate" for kind in ("response", "nodata", "nxdomain", "referral", "error")}
UDP_AT = {4: 20, 6: 40}


def expected(folder):
    return json.loads((shared_path(folder) / "expected.json").read_text())


def decidable_scenarios():
    if not (SHARED / "bind-oracle").exists():
        return ["absent"]  # so that there is a test to skip
    return [name for name, case in expected("bind-oracle")["scenarios"].items() if case["wire_decidable"]]


def capture_names():
    return list(expected("captures")) if (SHARED / "captures").exists() else ["absent"]


def replay_scenario(folder, name, parser):
    oracle = expected("bind-oracle")
    case = oracle["scenarios"][name]
    settings = "".join(f"{key} = {value}\n" for key, value in case["settings"].items())
    rules = parse_rules(f"gateway.servers = {oracle['servers']}\n[dns]\n{SMALL}{settings}")
    path = shared_path("bind-oracle") / case["pcap"]
    return case, path, Replayed(folder, path, rules=rules, parser=parser)


def test_no_reference_is_missing():
    assert len(expected("captures")) == 22
    assert len(decidable_scenarios()) == 17


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize("name", decidable_scenarios())
def test_every_response_gets_binds_verdict(tmp_path, name, parser):
    case, path, result = replay_scenario(tmp_path, name, parser)
    by_id = {}
    for frame, verdict in zip(read_frames([path]), result.verdicts, strict=True):
        message = frame.ip()[UDP_AT[frame.ip()[0] >> 4] + 8 :]
        if message[2] & 0x80:
            by_id[int.from_bytes(message[:2])] = verdict
        else:
            assert verdict == "accept"
    assert by_id == {number: BIND_VERDICTS[letter] for number, letter in enumerate(case["outcomes"], 1)}
    assert not result.warnings


@pytest.mark.parametrize("name", ["one_name", "nxdomain_random"])
def test_the_first_slip_written_is_binds(tmp_path, name):
    case, _, result = replay_scenario(tmp_path, name, "fast")
    passed = (Ether(frame.raw()) for frame in read_frames([result.accepted]))
    first = next(frame for frame in passed if frame[DNS].tc)
    assert bytes(first[UDP].payload).hex() == case["first_slip_hex"]


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize("name", capture_names())
def test_counts_are_tsharks(tmp_path, name, parser):
    wanted = expected("captures")[name]
    rules = parse_rules(LIMIT + TRACK)
    summary = Replayed(tmp_path, shared_path("captures") / name, rules=rules, parser=parser).summary
    assert summary.frames == wanted["frames"]
    assert summary.seen == {
        "ip": wanted["ip_packets"],
        "dns_queries": wanted["udp53_queries"],
        "dns_responses": wanted["udp53_responses"],
        "tcp": wanted["tcp_packets"],
        "tcp_syns": wanted["tcp_syns"],
    }
    assert summary.categories == wanted["responses_by_category"]
    # That capture has two broadcasts, each on both the loopback and the wire.
    assert summary.duplicates == (2 if "many_interfaces" in name else 0)
    assert summary.unreadable == 0


@pytest.mark.parametrize("name", capture_names())
def test_ordinary_traffic_loses_nothing_to_the_accounts_beyond_binds(tmp_path, name):
    rules = parse_rules(f"[dns]\n{SMALL}responses_per_second = 10\nbytes_per_second = 100000")
    summary = Replayed(tmp_path, shared_path("captures") / name, rules=rules).summary
    assert set(summary.reasons) <= BIND_REASONS
