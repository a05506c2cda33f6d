"""Attacks inside a capture are named and left out; busy clients are not."""

import pytest

from inline.lab.stamp import echo_request
from inline.replay.run import replay
from tests.packets import CLIENT, SERVER, response
from tests.replay.files import EPOCH
from tests.script import sec
from tests.tune.traffic import SMALL, Tuned, capture, generated, steady

CALM = generated("ordinary", rate=40, seconds=20)
VICTIMS = ["198.19.0.0/24", "2001:db8:8000::/56"]
WWW = response()
FLOORS = {"packets_per_second": 2000, "network_packets_per_second": 4000, "megabits_per_second": 20}


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return Tuned(capture(tmp_path_factory.mktemp("calm"), CALM), SMALL)


@pytest.mark.parametrize(
    ("kind", "prefixes", "name", "networks", "subject"),
    [
        ("reflection", 1, "reflection", VICTIMS, "large.example.test"),
        ("random-subdomain", 1, "random-subdomain flood", VICTIMS, "example.test"),
        ("wildcard", 1, "wildcard flood", VICTIMS, ""),
        ("error", 1, "error flood", VICTIMS, ""),
        ("request", 1, "query flood", VICTIMS, ""),
        ("reflection", 256, "reflection", [], ""),
        ("random-subdomain", 256, "random-subdomain flood", [], "example.test"),
        ("error", 256, "error flood", [], ""),
        ("request", 256, "query flood", [], ""),
        ("syn", 256, "SYN flood", [], "port 80"),
    ],
)
def test_an_attack_is_named_and_raises_no_limit(tmp_path, calm, kind, prefixes, name, networks, subject):
    rate = 2000 if (kind, prefixes) == ("request", 1) else 1100
    flood = generated(kind, start=8, seconds=2, rate=rate, prefixes=prefixes)
    tuned = Tuned(capture(tmp_path, CALM, flood), SMALL)
    [attack] = tuned.json["left_out"]
    assert (attack["kind"], sorted(attack["networks"]), attack["subject"]) == (name, networks, subject)
    assert (sec(attack["first"]) - EPOCH, sec(attack["last"]) - EPOCH) == (sec(8), sec(9))
    assert all(tuned.values[key] <= value for key, value in calm.values.items())
    assert f"#| Left out of the fit as an attack: {name}" in tuned.text
    assert tuned.tuning.lost == 0


@pytest.mark.parametrize("prefixes", [1, 256])
def test_a_capture_that_is_all_attack_keeps_the_floors(tmp_path, prefixes):
    tuned = Tuned(capture(tmp_path, generated("reflection", seconds=2, rate=1100, prefixes=prefixes)))
    assert [attack["kind"] for attack in tuned.json["left_out"]] == ["reflection"]
    assert (tuned.rules.dns.responses_per_second, tuned.json["too_little_traffic"]) == (20, ["dns"])


def test_a_victims_own_traffic_at_other_times_still_counts(tmp_path):
    flood = steady(response("large.example.test"), 900, 2, start=30)
    tuned = Tuned(capture(tmp_path, steady(WWW, 40, 60), flood))
    assert (len(tuned.json["left_out"]), tuned.rules.dns.responses_per_second) == (1, 120)


def test_a_small_attack_is_found_behind_a_large_one(tmp_path):
    large, small = steady(response(client="203.0.113.1"), 1000, 6), steady(WWW, 400, 2, start=2)
    tuned = Tuned(capture(tmp_path, large, small))
    assert tuned.limits["dns.responses_per_second"]["peak"] == 0


@pytest.mark.parametrize(
    "busy", [steady(WWW, 150, 20), steady(WWW, 250, start=5)], ids=["all along", "for one second"]
)
def test_a_busy_client_is_no_attack(tmp_path, busy):
    path = capture(tmp_path, CALM, busy)
    tuned = Tuned(path, SMALL)
    assert tuned.json["left_out"] == [] and replay([path], tuned.rules).reasons == {}


def test_the_user_can_overrule_a_suspicion(tmp_path):
    path = capture(tmp_path, steady(WWW, 500, 2))
    assert Tuned(path).rules.dns.responses_per_second == 20
    assert Tuned(path, fit_all=True).rules.dns.responses_per_second == 1500


def against(folder, *streams):
    attack = capture(folder, *streams, name="attack.pcap")
    return Tuned(capture(folder, CALM), f"report_only = true\n{SMALL}", attacks=[attack])


def test_only_the_attack_in_an_attack_capture_is_scored(tmp_path):
    tuned = against(tmp_path, CALM, generated("reflection", start=8, seconds=2, rate=1100))
    [score] = tuned.json["attacks"]
    allowed = 2 * tuned.rules.dns.responses_per_second  # one second's credit for each victim
    assert score["responses"] == {"seen": 2200, "stopped": 2200 - allowed}
    assert score["others"] == {"seen": len(CALM), "stopped": 0}


def test_strict_rules_are_recommended_where_they_stop_more(tmp_path):
    tuned = against(tmp_path, generated("random-subdomain", seconds=2, rate=1100, prefixes=256))
    [score] = tuned.json["attacks"]
    assert score["responses"]["stopped"] == 0 and score["strict"]["responses"]["stopped"] > 1900
    assert "--strict: 90." in tuned.text


def test_an_attack_on_other_servers_is_not_scored_as_a_failure(tmp_path):
    tuned = against(tmp_path, steady(response(server="203.0.113.9"), 100))
    assert "none of its queries" in " ".join(tuned.text.replace("#|", "").split())


@pytest.mark.parametrize(
    ("kind", "target"),
    [
        ("ntp-reflection", SERVER),
        pytest.param("syn-random-ports", SERVER, marks=pytest.mark.long),
        pytest.param("udp-carpet", "198.51.100.0/24", marks=pytest.mark.long),
    ],
)
def test_a_flood_at_a_server_raises_no_threshold(tmp_path, kind, target):
    flood = [(at, packet[:100]) for at, packet in generated(kind, 8, seconds=2, rate=12_000, versions=(4,))]
    tuned = Tuned(capture(tmp_path, CALM, flood), f'gateway.servers = ["198.51.100.0/24"]\n{SMALL}')
    [attack] = tuned.json["left_out"]
    assert (attack["kind"], attack["networks"], tuned.tuning.lost) == ("flood", [target], 0)
    assert tuned.rules.floods.model_dump(include=set(FLOORS)) == FLOORS


def test_thresholds_fit_the_newcomers_and_not_the_flows_that_were_answered(tmp_path):
    pings = [(sec(1) * number // 1500, echo_request(CLIENT, SERVER, bytes(1000))) for number in range(1500)]
    tuned = Tuned(capture(tmp_path, CALM, pings, generated("game", 2, rate=2500, seconds=1)), SMALL)
    [pinged] = tuned.rules.host
    assert (pinged.floods.packets_per_second, pinged.floods.megabits_per_second) == (5000, 40)
    assert (tuned.rules.floods.model_dump(include=set(FLOORS)), tuned.json["left_out"]) == (FLOORS, [])


def test_a_flood_is_scored_against_the_fitted_thresholds(tmp_path):
    flood = generated("isakmp-reflection", seconds=0.2, rate=9700, versions=(4,))
    [score] = against(tmp_path, flood).json["attacks"]
    assert score["unsolicited"] == {"seen": 1940, "stopped": 1940}
