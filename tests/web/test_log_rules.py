import gzip
import io
import json
import random
from collections import Counter

import pytest
import re2

from inline.decisions.index import DecisionIndex
from inline.errors import BadInputError
from inline.rules.http_values import Patterns
from inline.rules.load import parse_rules
from inline.web.logs.replay import replay_log
from inline.web.logs.rules import LogRules
from inline.web.windows import Windows
from tests.replay.files import inline
from tests.web.offline import AWAY, HOME


def rule(regex="/search", hits=0, interval=10, decision="deny", more="", table="http.rule"):
    return f"""
        [[{table}]]
        regex = '{regex}'
        hits_per_interval = {hits}
        interval = {interval}
        decision = "{decision}"
        {more}
    """


def line(at=0, ip=HOME, host="example.test", path="/search"):
    return f"{1000 + at:.3f} {ip} GET {host} GET {path} HTTP/1.1 curl | 200\n".encode()


def fired(toml, *lines, hits=None):
    """For each line, the rules that it fires."""
    rules = parse_rules(toml)
    tailer = LogRules(
        rules, rules.http, DecisionIndex(rules), Windows(1000) if hits is None else hits, Counter()
    )

    def matches(raw):
        for read, client in tailer.read(raw):
            yield from tailer.count(tailer.patterns.found_in(read.text), read, client, read.time)

    return ["+".join(match.rule.identity for match in matches(each) if match.fired) for each in lines]


def test_the_hit_after_the_allowance_fires_and_the_count_starts_again():
    assert fired(rule("s", hits=2), *[line()] * 7) == ["", "", "s", "", "", "s", ""]


def test_no_allowance_fires_on_every_match():
    assert fired(rule("se"), line(), line(path="/"), line()) == ["se", "", "se"]


def test_the_window_is_fixed_and_runs_on_the_logs_clock():
    times = [0, 0.4, 0.6, 1.0, 1.1]
    assert fired(rule("s", hits=2, interval=0.5), *map(line, times)) == ["", "", "", "", "s"]


def test_a_line_from_the_future_does_not_hold_a_window_open():
    assert not any(fired(rule(hits=2), line(10**9), *(line(20 * step) for step in range(10))))


def test_an_offender_cannot_hide_inside_an_ipv6_prefix():
    addresses = ["2001:db8::1", "2001:db8:0:1::1", "2001:db8::2", "2001:db8:0:1::2", "2001:db8::ffff:0:3"]
    assert fired(rule("s", hits=2), *(line(ip=ip) for ip in addresses)) == ["", "", "", "", "s"]


def test_a_mapped_address_is_its_ipv4_client_and_no_prefix():
    addresses = [HOME, f"::ffff:{AWAY}", f"::ffff:{HOME}"]
    assert fired(rule("s", hits=1), *(line(ip=ip) for ip in addresses)) == ["", "", "s"]


def test_a_sites_rules_run_first_and_none_stops_the_rest():
    site = '[[http.site]]\nnames = ["example.test"]' + rule(r"GET \/search.*", table="http.site.rule")
    assert fired(rule("curl") + site, line(), line(host="other.test")) == [
        r"example.test: GET \/search.*+curl",
        "curl",
    ]


def test_namesakes_do_not_share_a_counter():
    twins = rule("/a", hits=1, more='name = "x"') + rule("/b", hits=1, more='name = "x"')
    assert fired(twins, line(path="/a"), line(path="/b"), line(path="/b")) == ["", "", "x #2"]


def test_skipped_hosts_and_allowed_addresses_are_not_counted():
    toml = f"""
        decisions.allow = ["{AWAY}"]
        decisions.site = [{{ names = ["own.test"], allow = ["{HOME}"] }}]
        {rule("s", more='hosts_to_skip = ["*.skip.test"]')}
    """
    lines = line(ip=AWAY), line(host="own.test"), line(host="a.skip.test"), line()
    assert fired(toml, *lines) == ["", "", "", "s"]


def test_counters_are_bounded_and_a_busy_offender_keeps_its_own():
    hits = Windows(16)
    crowd = [line(ip=f"198.18.{n >> 8}.{n & 255}") + (line() if n % 10 == 0 else b"") for n in range(1001)]
    assert fired(rule("s", hits=100), *crowd, hits=hits) == [""] * 1000 + ["s"]
    assert (len(hits), hits.evictions) == (16, 986)


def test_nested_repeats_on_a_long_near_miss_end():
    # A backtracking engine would need 2**100000 steps for the first line.
    lines = line(path="/" + "a" * 100_000 + "!"), line(path="/" + "a" * 100_000)
    assert fired(rule("/(a+)+ HTTP", more='name = "x"'), *lines) == ["", "x"]


def replayed(toml, log):
    return replay_log(io.BytesIO(log), parse_rules(toml))


def test_a_replay_tells_who_would_have_got_what_and_when():
    log = b"".join([*(line(at) for at in range(6)), b"junk\n\n", line(400), line(401).rstrip()])
    summary = replayed(
        rule(hits=1, decision="block", more='name = "scraper"') + rule("unused"), log
    ).to_json()
    assert (summary["lines"], summary["junk"], summary["decision_count"]) == (9, 1, 2)
    assert summary["rules"] == [
        {"name": "scraper", "decision": "block", "matches": 8, "fired": 4, "decisions": 2},
        {"name": "unused", "decision": "deny", "matches": 0, "fired": 0, "decisions": 0},
    ]
    assert [(each["address"], each["created"], each["expires"]) for each in summary["decisions"]] == [
        (HOME, "1970-01-01T00:16:41Z", "1970-01-01T00:21:41Z"),
        (HOME, "1970-01-01T00:23:21Z", "1970-01-01T00:28:21Z"),
    ]


def test_a_replay_survives_an_overlong_line_and_lists_only_so_many():
    crowd = b"".join(line(ip=f"198.18.{n >> 8}.{n & 255}") for n in range(1100))
    summary = replayed(rule(more='name = "\\u001b[2J"'), line(path="/search" + "a" * 3_000_000) + crowd)
    assert (summary.lines, summary.decision_count, len(summary.decisions)) == (1101, 1101, 1000)
    assert "and 1,081 more" in summary.render()
    assert "\x1b" not in summary.render()


def test_a_replay_of_some_other_text_says_so():
    with pytest.raises(BadInputError, match="no line is in Banjax's format"):
        replayed(rule(), b"Dear diary,\n")


def test_the_replay_command_takes_a_compressed_log(tmp_path):
    (tmp_path / "rules.toml").write_text(rule())
    (tmp_path / "access.log.gz").write_bytes(gzip.compress(line()))
    words = ["replay", tmp_path / "access.log.gz", "--rules", tmp_path / "rules.toml", "--json"]
    result = inline(*words, check=True)
    assert [each["address"] for each in json.loads(result.stdout)["decisions"]] == [HOME]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("written", "client"),
    [
        ("203.0.113.7:4000", "203.0.113.7"),
        ("[2001:db8::1]:4000", "2001:db8::/64"),
        ("203.0.113.7,192.0.2.2", "203.0.113.7"),
        ("203.0.113.7, 192.0.2.2, 192.0.2.3", "203.0.113.7"),
        ("198.18.0.1, 203.0.113.7", "203.0.113.7"),  # the first is whatever the client chose to say
    ],
)
def test_the_client_is_the_nearest_address_that_is_not_a_trusted_proxy(written, client, ending):
    combined = f'a.test {written} - - [05/Mar/2026:10:00:01 +0000] "GET /search HTTP/1.1" 200 5'
    traefik = json.dumps(
        {"ClientHost": written, "RequestPath": "/search", "StartUTC": "2026-03-05T10:00:01Z"}
    )
    toml = 'http.trusted_proxies = ["192.0.2.0/24"]' + rule(hits=1)
    summary = replayed(toml, f"{combined}{ending}{traefik}{ending}".encode())
    assert (summary.lines, summary.junk, [each["address"] for each in summary.decisions]) == (2, 0, [client])


def test_patterns_find_what_each_would_alone_however_many_there_are():
    chance = random.Random(1)
    pieces = ["a", "B", "(?i:ab)", "é", ".*", "^", "$", "[a-c]", "(b|ca)", "c?", r"\b", r"\S+", "a{2}", " "]
    regexes = list({"".join(chance.choices(pieces, k=chance.randint(1, 5))) for _ in range(900)})
    patterns, each_alone = Patterns(regexes), [re2.compile(regex) for regex in regexes]
    for _ in range(30):
        text = "".join(chance.choices("aAbBcéÉ ", k=chance.randint(0, 8)))
        assert set(patterns.found_in(text)) == {each.pattern for each in each_alone if each.search(text)}


def traffic(start, seconds, rate, host="example.test"):
    return b"".join(line(start + n / rate, f"198.18.0.{n % 200}", host) for n in range(seconds * rate))


AUTO = '[[http.site]]\nnames = ["example.test", "www.example.test"]\nchallenge = "auto"\n'


def test_a_replay_suggests_twice_the_busiest_ordinary_rate_and_finds_the_flood():
    ordinary = traffic(0, 20, 10) + traffic(20, 4, 34, "www.example.test") + traffic(24, 6, 10)
    log = ordinary + traffic(30, 8, 300) + traffic(38, 40, 1) + traffic(78, 10, 1, "other.test")
    summary = replayed(AUTO, log)
    assert [tuple(each.values()) for each in summary.sites] == [
        ("example.test", 2836, 300, 34, 70),
        ("other.test", 10, 1, 1, 20),
    ]
    (attack,) = summary.attacks
    assert (attack["kind"], attack["target"], attack["peak_packets_per_second"]) == (
        "http_flood",
        "example.test",
        300,
    )
    assert (attack["started"], attack["ended"]) == pytest.approx((1030, 1038), abs=0.3)
    assert "example.test would have been challenged" in summary.render()
    assert replayed(AUTO + "auto_requests_per_second = 70", ordinary).attacks == []
