import gzip
import io
import json
from collections import Counter

import pytest

from inline.decisions.index import DecisionIndex
from inline.errors import BadInputError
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
    return ["+".join(hit.rule.identity for hit in tailer.run(each) if hit.fired) for each in lines]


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
