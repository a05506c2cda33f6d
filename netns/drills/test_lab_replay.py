"""`inline lab replay` and `inline lab demo`, run as a user would."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from inline.lab.gateway import INLINE
from netns.amplification import SHIPPED_RULES
from pcaps import CASES

AT_ONCE = 4


def inline_lab(*words):
    done = subprocess.run([*INLINE, "lab", *map(str, words)], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def replay_in_time(case, folder):
    """A machine that stalls moves packets into the next second. The lab says so, and then we go again."""
    verdicts = folder / case.name
    for _ in range(4):
        options = ("--rules", case.rules, "--verdicts", verdicts, "--json")
        summary = json.loads(inline_lab("replay", case.capture, *options))
        if not summary["late"]:
            break
    return summary, [json.loads(line) for line in verdicts.read_text().splitlines()]


@pytest.fixture(scope="module")
def replays(tmp_path_factory):
    """Most of a replay is waiting, so several labs run side by side."""
    folder = tmp_path_factory.mktemp("verdicts")
    with ThreadPoolExecutor(AT_ONCE) as labs:
        yield {case: labs.submit(replay_in_time, case, folder) for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_real_queue_gives_the_verdicts_of_the_offline_replay(replays, case):
    summary, lines = replays[case].result()
    expected = case.expected()
    assert lines == [{"frame": frame, "verdict": each[0]} for frame, each in enumerate(expected, 1)]
    # The kernel drops for blocks without asking the engine, and its count may not have been read yet.
    assert set(summary["reasons"]) - {"blocked"} == {reason for _, reason in expected} - {None, "blocked"}


def test_with_inline_off_everything_arrives():
    [case] = [case for case in CASES if case.name == "errors"]
    printed = inline_lab("replay", case.capture, "--rules", case.rules, "--off")
    assert ["to", "clients", "16", "16", "0", "0"] in [line.split()[:6] for line in printed.splitlines()]


def test_the_demo_shows_the_shipped_rules_at_work():
    options = ("--rules", SHIPPED_RULES, "--seconds", 2, "--json")
    with ThreadPoolExecutor() as labs:
        [reflection], [syn] = labs.map(
            lambda kind: json.loads(inline_lab("demo", kind, *options)), ("reflection", "syn")
        )
    off, on = reflection["off"], reflection["on"]
    assert off["victim_bytes"] > 10 * off["attack_bytes"] > 10 * on["victim_bytes"]
    # Each family's service takes `max_half_open` SYNs before its defence starts.
    assert syn["off"]["server_packets"] == 4000 > 1.5 * syn["on"]["server_packets"]
    for take in (on, syn["on"]):
        assert take["honest_served"] == take["honest"] > 0


def test_a_flood_with_icmp_in_it_is_replayed_and_demonstrated(tmp_path):
    rules, capture = tmp_path / "rules.toml", tmp_path / "flood.pcap"
    rules.write_text("floods.packets_per_second = 300")
    inline_lab("generate", "snmp-reflection", capture, "--rate", 1000, "--seconds", 4, "--family", 6)
    with ThreadPoolExecutor() as labs:
        replayed, [shown] = labs.map(
            lambda words: json.loads(inline_lab(*words, "--rules", rules, "--json")),
            (("replay", capture), ("demo", "icmp", "--seconds", 2)),
        )
    assert replayed["sent"] == 4000 and replayed["mapped"]["servers"] == 1
    assert replayed["verdicts"]["drop"] > 1000
    assert shown["off"]["server_packets"] - shown["on"]["server_packets"] > 1000
    assert shown["on"]["honest_served"] == shown["on"]["honest"] > 0


@pytest.mark.long
def test_the_demo_shows_floods_that_a_service_answers():
    kinds = ("udp-request", "udp-amplification")
    requests, reflection = json.loads(inline_lab("demo", *kinds, "--rules", SHIPPED_RULES, "--json"))
    print(requests, reflection)
    assert requests["on"]["server_packets"] < 0.8 * requests["off"]["server_packets"]
    assert reflection["on"]["victim_bytes"] < 0.5 * reflection["off"]["victim_bytes"]
    assert requests["on"]["honest_served"] > 1.5 * requests["off"]["honest_served"] > 0
    assert reflection["on"]["honest_served"] == reflection["on"]["honest"] > 0
