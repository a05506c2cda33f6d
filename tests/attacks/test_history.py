"""The store, and `inline attacks` with no daemon."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from inline.attacks import store as attack_store
from inline.attacks.store import AttackStore, stored_form
from inline.cli import build_app
from inline.errors import BadInputError
from tests.attacks.samples import NOON, attack

DAY, PLENTY = 86400, 10**6
VERSION_1 = Path(__file__).parent / "stores/version-1"


@pytest.fixture
def store(tmp_path):
    (tmp_path / "rules.toml").write_text(f'gateway.state_dir = "{tmp_path}"')
    return AttackStore(tmp_path)


def save(store, *attacks):
    store.write([stored_form(each) for each in attacks])


def run(store, *words):
    arguments = ["attacks", *words, "--rules", str(store.folder.parent / "rules.toml")]
    return CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False)


def test_format_1_opens_whole(store):
    shutil.copytree(VERSION_1, store.folder)
    [listed] = json.loads(run(store, "--json").stdout)
    assert (
        listed.items()
        >= {
            "id": "20260101-120001-3ad524",
            "kind": "ntp_reflection",
            "target": "10.0.0.50",
            "public_address": "198.51.100.50",
            "ended": NOON + 4,
            "peak_packets_per_second": 40_000,
            "packets": 140_000,
            "dropped": 100_000,
            "evidence": ["/var/lib/inline/evidence/sample.pcap"],
        }.items()
    )
    assert [each["source_ports"] for each in listed["filters"]] == [[161], [123]]


def test_attack_that_a_dead_daemon_left_open_ends_at_its_last_packet(store):
    save(store, attack(ended=False))
    [listed] = json.loads(run(store, "--json").stdout)
    assert (listed["ended"], listed["cut_short"]) == (NOON + 20, True)
    assert not any(each["in_force"] for each in listed["filters"])


def test_since_takes_a_duration_or_a_time(store):
    now = int(time.time())
    save(store, attack(at=now - 7200), attack("10.0.0.51", at=now - 60))
    assert len(json.loads(run(store, "--json", "--since", "1h").stdout)) == 1
    assert len(run(store, "--since", "2001-01-01T00:00Z").stdout.splitlines()) == 3
    assert "No attack is on record since" in run(store, "--since", "5s").stdout
    assert len(json.loads(run(store, "--json", "--since", "yesterday").stdout)) == 2
    with pytest.raises(BadInputError, match="--since lately: must be a duration"):
        run(store, "--since", "lately")


def test_story_is_found_by_the_start_of_its_id_and_keeps_text_inert(store):
    first = attack()
    save(store, first, attack("\x1b[2J.test", at=NOON + 60, public=""))
    story = run(store, "show", first.id[:15]).stdout
    for words in (
        "(public 198.51.100.50)",
        "40,000 packets a second",
        "94.3% dropped",
        "source ports 123: dropped",
    ):
        assert words in story
    assert "\x1b" not in run(store).stdout + run(store, "show", "20260101-1201").stdout
    for given, problem in (("2026", "2 attacks have"), ("../x", "no attack has")):
        with pytest.raises(BadInputError, match=problem):
            run(store, "show", given)


def test_page_goes_to_a_file_or_a_pipe(store, tmp_path):
    save(store, attack())
    run(store, "show", "2026", "--html", str(tmp_path / "page.html"))
    assert run(store, "show", "2026", "--html").stdout.strip() == (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is damaged"),
        (b"\xff\xfe{", "is damaged"),
        (b"[]", "is damaged"),
        (b'{"version": 2}', "newer Inline"),
    ],
)
def test_bad_record_is_named_and_costs_no_other(store, content, problem):
    save(store, attack())
    (store.folder / "20260101-000000-abcdef.json").write_bytes(content)
    warnings = []
    assert store.read(warnings.append) == [attack()]
    assert len(warnings) == 1 and "abcdef.json" in warnings[0] and problem in warnings[0]


class Clocks:
    """The wall clock, which can be stepped, and the monotonic one, which cannot."""

    def __init__(self):
        self.elapsed, self.error = 0, 0

    def time(self):
        return NOON + self.elapsed + self.error

    def monotonic(self):
        return self.elapsed


@pytest.fixture
def clocks(monkeypatch, tmp_path):
    monkeypatch.setattr(attack_store, "time", clocks := Clocks())
    (tmp_path / "attacks").mkdir()
    os.utime(tmp_path / "attacks", (NOON, NOON))
    AttackStore(tmp_path).prune(DAY, PLENTY)
    return clocks


def test_oldest_make_room_and_a_renamed_record_is_kept(clocks, store):
    attacks = [attack(at=NOON + minute * 60, seconds=2) for minute in range(6)]
    for each in attacks:
        clocks.elapsed = each.ended - NOON
        save(store, each)
    kept = (store.folder / f"{attacks[0].id}.json").rename(store.folder / "for-the-police.json")
    store.prune(keep_seconds=200, quota_bytes=PLENTY)
    assert store.read(pytest.fail) == attacks[2:]
    store.prune(keep_seconds=DAY, quota_bytes=2 * 4096)
    assert store.read(pytest.fail) == attacks[4:] and kept.exists()


@pytest.mark.parametrize("error", [100 * DAY, -NOON], ids=["ahead", "in 1970"])
@pytest.mark.parametrize("restarts", [False, True])
def test_wrong_clock_erases_nothing_and_delays_nothing(clocks, store, error, restarts):
    def an_hour_passes():
        pruner = AttackStore(store.folder.parent) if restarts else store
        clocks.elapsed += 3600
        pruner.prune(90 * DAY, PLENTY)
        return {each.id for each in store.read(pytest.fail)}

    before, during = attack(seconds=2), attack(at=NOON + 60, seconds=2)
    save(store, before)
    clocks.error = error
    save(store, during)
    assert an_hour_passes() == {before.id, during.id}
    clocks.error = 0
    assert an_hour_passes() == {before.id, during.id}
    for _ in range(90 * 24):
        left = an_hour_passes()
    assert before.id not in left


@pytest.mark.parametrize("was_copied", [False, True])
def test_since_reads_only_what_it_lists_and_misses_no_long_attack(store, monkeypatch, was_copied):
    old, long = attack(seconds=2), attack("10.0.0.51", at=NOON - 60, seconds=200)
    save(store, old, long)
    for each in () if was_copied else (old, long):
        os.utime(store.folder / f"{each.id}.json", (each.ended, each.ended))
    opened = []
    monkeypatch.setattr(attack_store, "from_stored_form", opened.append)
    store.read(pytest.fail, since=NOON + 100)
    assert opened == [stored_form(long)]
