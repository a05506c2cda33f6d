"""Tuned rules spare ordinary traffic and stop attacks."""

import pytest

from inline.replay.run import replay
from inline.tune.limits import LIMITS, Place, fitted
from inline.tune.peaks import LEADERS, MAX_RUNS, Peaks
from inline.wire.address import address_of
from tests.packets import CLIENT6, nxdomain, response
from tests.script import sec
from tests.shared import shared_path
from tests.tune.traffic import SMALL, SMALL_DNS, Tuned, capture, generated, steady

WWW = response()


@pytest.mark.parametrize("seconds", [2400, pytest.param(86_400, marks=pytest.mark.long)])
def test_rules_from_half_a_day_spare_the_other_half_and_stop_attacks(tmp_path, seconds):
    day = generated("day", seconds=seconds)
    morning = capture(tmp_path, [each for each in day if each[0] < sec(seconds // 2)], name="morning.pcap")
    evening = capture(tmp_path, [each for each in day if each[0] >= sec(seconds // 2)], name="evening.pcap")
    tuned = Tuned(morning, original="")
    assert (tuned.json["left_out"], tuned.json["too_little_traffic"], tuned.tuning.lost) == ([], [], 0)

    later = replay([evening], tuned.rules)
    limited = later.frames - later.verdicts["accept"]
    print(f"\nsecond half: {limited:,} of {later.frames:,} frames limited")
    assert limited < later.frames / 1000
    # A victim, one in each family, keeps its allowance unless the flood is many times over it.
    allowed = {
        "reflection": tuned.rules.dns.responses_per_second,
        "wildcard": tuned.rules.dns.same_answer_per_second,
    }
    length = 10 if seconds > 2400 else 4
    for kind in ("reflection", "random-subdomain", "wildcard", "error"):
        flood = replay([capture(tmp_path, generated(kind, seconds=length))], tuned.rules)
        responses = flood.seen["dns_responses"]
        whole = responses - (flood.frames - flood.verdicts["accept"])
        print(f"{kind}: {1 - whole / responses:.1%} of {responses:,} whole responses stopped")
        assert 0 <= whole <= max(0.05 * responses, 2 * length * allowed.get(kind, 0)), kind


def test_rules_tuned_on_other_projects_captures_limit_nothing_in_them():
    paths = sorted(shared_path("captures").glob("*.pcap*"))
    assert len(paths) == 22
    for path in paths:
        tuned = Tuned(path, SMALL, strict=True)
        summary = replay([path], tuned.rules)
        assert (summary.reasons, tuned.json["left_out"]) == ({}, []), path.name
        if summary.seen["dns_responses"]:
            assert tuned.tuning.ordinary.responses > 0, path.name


def test_a_limit_is_the_peak_with_headroom_and_names_those_nearest(tmp_path):
    other = response("mail.example.test", client=CLIENT6)
    tuned = Tuned(
        capture(tmp_path, steady(WWW, 10, 100), steady(WWW, 21, start=7), steady(other, 12, start=9))
    )
    limit = tuned.limits["dns.responses_per_second"]
    assert (limit["peak"], tuned.rules.dns.responses_per_second) == (31, 100)
    assert [(each["network"], each["subject"], each["peak"]) for each in limit["nearest"]] == [
        ("192.0.2.0/24", "www.example.test", 31),
        ("2001:db8:1::/56", "mail.example.test", 12),
    ]
    assert "#| Peak 31 a second, headroom 3.2x. Nearest:\n#|   31  192.0.2.0/24 " in tuned.text
    assert "Too little" not in tuned.text


def test_the_peak_is_exactly_what_the_engine_allows(tmp_path):
    path = capture(tmp_path, steady(WWW, 40, 5), steady(nxdomain("x.example.test"), 30, 5))
    dns = (rules := Tuned(path, headroom=1).rules).dns
    assert (dns.responses_per_second, dns.nxdomains_per_second) == (40, 30)
    assert replay([path], rules).reasons == {}
    assert replay([path], rules.but(dns=dns.but(responses_per_second=39))).reasons != {}


def test_too_little_traffic_keeps_the_floors_and_says_so(tmp_path):
    tuned = Tuned(capture(tmp_path, steady(WWW, 2, 3)))
    assert tuned.rules.dns.responses_per_second == 20
    assert "#| Too little DNS traffic to judge by, so safe floors are kept" in tuned.text


def test_an_empty_capture_still_gives_valid_rules(tmp_path):
    tuned = Tuned(capture(tmp_path), original="")
    assert (tuned.rules.dns.responses_per_second, tuned.rules.tcp) == (20, None)
    assert "Found no DNS or TCP server" in tuned.warnings


def test_limits_that_can_hurt_bystanders_are_only_suggested(tmp_path):
    path = capture(tmp_path, steady(WWW, 100, 2))
    usual, strict = Tuned(path), Tuned(path, strict=True)
    assert (usual.rules.dns.all_per_second, strict.rules.dns.all_per_second) == (0, 300)
    assert "#| all_per_second = 300\n" in usual.text
    assert strict.rules.dns.requests_per_second == 300  # though the capture has no query


def test_a_zone_with_its_own_limit_is_fitted_apart(tmp_path):
    original = SMALL_DNS + '[[dns.zone]]\nnames = ["busy.test"]\nresponses_per_second = 5\n'
    dns = Tuned(capture(tmp_path, steady(WWW, 10), steady(response("a.busy.test"), 50)), original).rules.dns
    assert (dns.responses_per_second, dns.zone[0].responses_per_second) == (30, 150)


def test_a_zone_that_was_exempt_stays_exempt(tmp_path):
    original = SMALL_DNS + '[[dns.zone]]\nnames = ["example.test"]\nresponses_per_second = 0\n'
    rules = Tuned(capture(tmp_path, steady(WWW, 10)), original).rules
    assert replay([capture(tmp_path, steady(nxdomain("x.example.test"), 500))], rules).reasons == {}


def test_a_table_too_small_for_the_accounts_is_enlarged(tmp_path):
    path = capture(tmp_path, generated("ordinary", seconds=3))
    assert Tuned(path, "[dns]\nmax_table_size = 100").rules.dns.max_table_size == 300


def test_the_check_fails_when_a_kept_setting_loses_traffic(tmp_path):
    original = f'report_only = true\n[gateway]\nservers = ["192.0.2.7"]\n{SMALL_DNS}drop_unsolicited = true\n'
    tuned = Tuned(capture(tmp_path, steady(WWW, 5)), original)
    assert tuned.json["check"] == {"lost": 5, "delayed": 0, "reasons": {"dns_unsolicited": 5}}
    assert "The check failed" in tuned.text and "loses nothing" not in tuned.text


@pytest.mark.parametrize(
    ("peak", "limit"), [(0, 20), (6, 20), (7, 25), (33, 100), (34, 120), (70_001, 250_000)]
)
def test_limits_are_rounded_up(peak, limit):
    assert fitted(peak, 3, 20) == limit


def test_peaks_keep_the_heaviest_of_any_number_of_prefixes():
    peaks = Peaks(Place(LIMITS[0]))
    peaks.threshold = 1
    for number in range(20_000):
        peaks.note(address_of(number.to_bytes(4)), b"", 900 if number == 77 else 1 + number % 50, sec(number))
    assert (peaks.peak(), peaks.leaders()[0].who) == (900, address_of("0.0.0.77"))
    assert len(peaks.leaders()) == LEADERS and len(peaks.runs()) <= 2 * MAX_RUNS
