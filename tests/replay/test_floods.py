"""Floods at a protected host, and honest traffic that resembles them, under the shipped rules."""

import json
from pathlib import Path

import pytest

from inline.capture.merge import Captures
from inline.lab import plan
from inline.lab.traffic.generate import CARPET, generate
from inline.lab.traffic.kinds import CARPET_KINDS, FLOOD_KINDS, PUBLISHED_KINDS, Kind
from inline.replay.compare import RulesComparison
from inline.replay.explain import explain
from inline.replay.render import render
from inline.replay.run import replay
from inline.replay.warnings import EXCERPT
from tests.replay.files import TOP, inline
from tests.replay.floods import ANYWHERE, Scored, shipped_rules, write
from tests.replay.test_references import capture_names
from tests.shared import shared_path

CAPTURES = Path(__file__).parent / "captures"
VICTIM = "198.51.100.10"
# A twentieth of the shipped thresholds, for floods at a twentieth of the full rate.
SCALED = {"packets_per_second": 500, "network_packets_per_second": 1000, "megabits_per_second": 5}
VECTORS = {
    Kind.SYN_ACK_REFLECTION: "SYN-ACK reflection",
    Kind.DNS_REFLECTION: "DNS reflection",
    Kind.DNS_FRAGMENTS: "DNS reflection",
    Kind.SNMP_REFLECTION: "SNMP reflection",
    Kind.ISAKMP_REFLECTION: "ISAKMP reflection",
    Kind.BACNET_REFLECTION: "BACnet reflection",
    Kind.NTP_REFLECTION: "NTP reflection",
    Kind.UDP_REFLECTION: " reflection",
    Kind.UDP_CARPET: " reflection",
    Kind.UDP: "UDP flood",
    Kind.UDP_RANDOM_PORTS: "UDP flood",
    Kind.ACK: "ACK flood",
    Kind.RST: "RST flood",
    Kind.FRAGMENTS: "fragment flood",
    Kind.ICMP: "ICMP echo flood",
    Kind.IP_PROTOCOL: " flood",
}

with_and_without_servers = pytest.mark.parametrize("servers", [[], [VICTIM]], ids=["found", "listed"])


def check(run, kind, version):
    [attack] = run.summary.to_json()["attacks"]
    assert VECTORS.get(kind, "SYN flood") in attack["vector"].split(", ")[0]
    if kind in CARPET_KINDS:
        assert CARPET.of(version).split("/")[0] == attack["address"].split("/")[0]
    else:
        assert attack["address"] == plan.SERVER.of(version)
    assert run.filtered_after() <= 1
    assert run.stopped(since=1) >= 0.95
    assert run.honest_lost == 0 < run.honest
    assert run.summary.advice == []


@pytest.mark.parametrize(("seed", "kind"), [(index, PUBLISHED_KINDS[index]) for index in (1, 2, 4, 6, 9)])
def test_a_published_shape_is_named_and_stopped(tmp_path, kind, seed):
    version = (4, 6)[seed % 2]
    rules = shipped_rules(floods=SCALED, dns={"max_table_size": 4096})
    check(Scored(tmp_path, kind, rules, seed=seed, version=version, rate=1500, seconds=2), kind, version)


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("seed", "version"), [(0, 4), (1, 6), (2, 4)])
@pytest.mark.parametrize("kind", [kind for kind in FLOOD_KINDS if kind is not Kind.CHANGING])
def test_each_shape_at_full_size(tmp_path, kind, seed, version):
    run = Scored(tmp_path, kind, shipped_rules(), seed=seed, version=version, rate=30_000, seconds=10)
    check(run, kind, version)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_a_flood_that_changes_its_vector_is_followed(tmp_path, seed):
    run = Scored(tmp_path, "changing", shipped_rules(), seed=seed, version=4, rate=30_000, seconds=9)
    [attack] = run.summary.attacks
    assert len(attack.vectors) >= 3 and run.honest_lost == 0
    assert min(run.stopped(change + 2, change + 3) for change in (0, 3, 6)) >= 0.95


@pytest.mark.parametrize(
    ("kind", "rate", "seconds", "floods"),
    [
        *((kind, 1500, 2, SCALED) for kind in ("download", "game", "upstream")),
        ("upstream", 30_000, 0.3, {}),
        pytest.param("download", 100_000, 5, {}, marks=pytest.mark.long),
        pytest.param("game", 100_000, 10, {}, marks=pytest.mark.long),
        pytest.param("upstream", 30_000, 10, {}, marks=pytest.mark.long),
    ],
)
def test_honest_traffic_is_no_flood_even_if_the_capture_begins_in_its_middle(
    tmp_path, kind, rate, seconds, floods
):
    packets = generate(kind, rate=rate, seconds=seconds)
    path = write(tmp_path / "honest.pcap", (each for number, each in enumerate(packets) if number >= 100))
    for servers in (plan.SERVERS, []):
        summary = replay([path], shipped_rules(servers, floods=floods))
        assert (summary.attacks, summary.reasons, summary.advice) == ([], {}, [])


@pytest.mark.parametrize(
    ("kind", "vector", "target", "least", "most"),
    [
        ("udp-request", "UDP request flood", f"{plan.SERVER.v4}:27020", 0.55, 0.75),
        ("udp-amplification", "UDP amplification", "198.19.0.0/24", 0.85, 0.99),
    ],
)
def test_a_flood_that_the_service_answers_is_rationed(tmp_path, kind, vector, target, least, most):
    """The first service answers a quarter, and about a second passes before it is seen to be behind."""
    packets = generate(kind, rate=1000, seconds=5, versions=(4,), beside=["game"], calm=0.5)
    summary = replay([write(tmp_path / "flood.pcap", packets)], shipped_rules())
    [attack] = summary.to_json()["attacks"]
    assert (attack["vector"], attack["target"]) == (vector, target)
    assert least < summary.verdicts["drop"] / 5000 < most
    assert attack["dropped"] == pytest.approx(summary.verdicts["drop"], rel=0.05)


@pytest.mark.long
def test_the_generated_day_is_no_attack_and_loses_nothing(tmp_path):
    """Its bursts of up to 60 lookups pass the shipped `responses_per_second`, and get some slips."""
    summary = replay([write(tmp_path / "day.pcap", generate("day"))], shipped_rules(plan.SERVERS))
    assert (summary.attacks, summary.advice, summary.verdicts["drop"]) == ([], [], 0)
    assert summary.verdicts["slip"] < 100


def test_an_excerpt_of_a_busy_resolver_is_no_reflection(tmp_path):
    """It is shorter than a round trip, so it lacks the queries of most of its answers."""
    packets = list(generate("upstream", rate=20_000, seconds=0.2, versions=(4,)))[4000:4800]
    summary = replay([write(tmp_path / "in.pcap", packets)], shipped_rules())
    assert summary.seen["dns_responses"] > 300
    assert (summary.attacks, summary.reasons, summary.advice) == ([], {}, [])


@pytest.mark.parametrize("name", capture_names())
def test_other_projects_captures_hold_no_flood(name):
    """In two of them, one client repeats itself faster than the shipped DNS limits allow, and gets slips."""
    summary = replay([shared_path("captures") / name], shipped_rules([], dns={"max_table_size": 4096}))
    repeats = {"compactor-dns.pcap.gz": ["dns_referral_rate"], "dnscap-frags.pcap": ["dns_response_rate"]}
    assert (list(summary.reasons), summary.advice) == (repeats.get(name, []), [])
    assert (summary.attacks, summary.verdicts["drop"]) == ([], 0)


@with_and_without_servers
@pytest.mark.parametrize(
    ("name", "vector", "least_dropped"),
    [
        ("udp-reflection", "SSDP reflection", 600),
        ("synack-reflection", "SYN-ACK reflection", 1000),
        ("syn-flood-other-port", "SYN flood", 300),
        ("syn-flood-short", "SYN flood", 900),
        ("syn-flood-one-source", "SYN flood", 900),
    ],
)
def test_a_short_capture_at_the_victim(name, vector, least_dropped, servers):
    summary = replay([CAPTURES / f"{name}.pcap.gz"], shipped_rules(servers))
    [attack] = summary.to_json()["attacks"]
    assert attack["address"] == VICTIM and attack["vector"].startswith(vector)
    assert attack["dropped"] == summary.verdicts["drop"] >= least_dropped
    assert summary.start / 1e9 <= attack["started"] < attack["ended"] <= summary.end / 1e9 + 0.001
    assert [each.network for each in summary.heaviest] == ["203.0.113.9/32"] * name.endswith("one-source")
    assert f"Attack: {vector}" in render(summary)
    assert not (name.endswith("one-source") and "many sources" in attack["detail"])


@with_and_without_servers
def test_reflectors_are_not_servers_and_each_advised_key_stops_their_flood(servers):
    path = CAPTURES / "dns-reflection-at-victim.pcap.gz"
    summary = replay([path], shipped_rules(servers))
    assert (summary.verdicts["accept"], summary.attacks) == (600, [])
    assert summary.to_json()["servers_found"] == ([] if servers else [f"{VICTIM}/32"])
    [advice] = summary.advice
    assert advice.keys == {"floods.packets_per_second": 200, "dns.drop_unsolicited": True}
    for key, value in advice.keys.items():
        table, name = key.split(".")
        assert replay([path], shipped_rules(servers, **{table: {name: value}})).verdicts["drop"] > 570


@pytest.mark.parametrize(
    ("name", "tables", "keys"),
    [
        ("synack-reflection", {"floods": None, "tcp": None}, {"floods.packets_per_second": 10_000}),
        ("syn-flood-other-port", {"tcp": {"ports": [80]}}, {"tcp.ports": "all"}),
        ("syn-flood-other-port", {"tcp": {"max_half_open": 5000}}, {"tcp.max_half_open": 200}),
    ],
)
def test_rules_that_let_a_flood_pass_are_told_the_key(name, tables, keys):
    summary = replay([CAPTURES / f"{name}.pcap.gz"], shipped_rules([VICTIM], **tables))
    assert [each.keys for each in summary.advice] == [keys]
    assert f"set {next(iter(keys))} = " in render(summary)


@pytest.mark.parametrize(("kind", "seed"), [("dns-reflection", 0), ("udp-carpet", 0), ("ip-protocol", 3)])
def test_a_victim_is_found_after_a_calm_and_the_other_server_stays_protected(tmp_path, kind, seed):
    options = {"rate": 3000, "seconds": 1, "seed": seed, "versions": (4,), "sources": ANYWHERE}
    reflection = generate("reflection", rate=100, seconds=3, versions=(6,))
    flood = ((at + 2 * 10**9, packet) for at, packet in generate(kind, **options))
    path = write(tmp_path / "in.pcap", sorted([*reflection, *flood]))
    found, listed = (replay([path], shipped_rules(each, floods=SCALED)) for each in ([], plan.SERVERS))
    victim = CARPET.v4 if kind == "udp-carpet" else f"{plan.SERVER.v4}/32"
    assert found.to_json()["servers_found"] == [victim, f"{plan.SERVER.v6}/128"]
    assert found.reasons == listed.reasons and {"flood_filter", "dns_response_rate"} <= set(found.reasons)


def test_a_capture_cut_short_on_a_pipe_gives_the_attack_and_every_protocol():
    cut = (CAPTURES / "udp-reflection.pcap.gz").read_bytes()[:-2000]
    result = json.loads(inline("replay", "-", "--rules", TOP / "rules.toml", "--json", input=cut).stdout)
    [attack] = result["attacks"]
    assert attack["packets"] == attack["dropped"] == result["frames"] == result["protocols"]["udp"]["frames"]
    assert attack["peak_packets_per_second"] == pytest.approx(50_000, rel=0.05)
    assert {each["source_ports"][0] for each in attack["filters"]} == {161, 1900, 4500}
    assert EXCERPT in result["warnings"]


def test_explain_and_a_comparison_see_an_excerpt_as_replay_does():
    path, rules = CAPTURES / "synack-reflection.pcap.gz", shipped_rules([])
    explanation = explain(Captures([path]), 5, rules).render()
    assert "filter for SYN-ACK reflection" in explanation and "Verdict: drop (flood_filter)" in explanation
    comparison = RulesComparison(rules, shipped_rules([], floods={"hold": 5}))
    replay([path], rules, observers=[comparison])
    assert (comparison.packets, list(comparison.theirs.verdicts)) == (0, [0, 0, 1000])


def test_fragments_that_never_complete_are_counted_and_judged(tmp_path):
    path = write(tmp_path / "in.pcap", generate("fragments", rate=3000, seconds=0.2))
    summary = replay([path], shipped_rules(floods=SCALED))
    assert summary.incomplete_fragments == summary.protocols["udp"]["frames"] == 600
    assert summary.verdicts["drop"] > 570 and "fragments that never complete" in render(summary)


def test_an_ethertype_that_cannot_be_read_is_named_and_no_port_is_blamed():
    summary = replay([CAPTURES / "vntag.pcap"], shipped_rules())
    [warning] = summary.warnings
    assert "EtherType 0x8926 (VN-Tag) is not supported" in warning and summary.unreadable == 1
    assert "0x8926" in explain(Captures([CAPTURES / "vntag.pcap"]), 1, shipped_rules()).steps[0]
