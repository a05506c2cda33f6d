"""What outlives a worker, and what outlives the daemon."""

import asyncio
import shutil
import time
from pathlib import Path

import pytest

from inline.daemon import saved_state
from inline.daemon.saved_state import FILE_NAME, Boot, SavedState
from inline.engine.events import Saved
from inline.errors import InlineError

FIXTURE = Path(__file__).with_name("saved") / "version-1.jsonl"
SEED = 4611686018427387905
FIRST, SECOND = (0, 281473902969345), (0, 281473902969346)


def loaded(folder, now=None, boot=None):
    state = SavedState(folder)
    state.load(now or time.monotonic(), boot or Boot.current())
    return state


def write(state, *entries):
    state.save("tcp", entries, time.monotonic())
    asyncio.run(state.write())


def keys(state):
    return [key for _, key, *_ in state.entries("tcp", time.monotonic())]


@pytest.fixture
def folder(tmp_path):
    shutil.copy(FIXTURE, tmp_path / FILE_NAME)
    return tmp_path


@pytest.mark.parametrize(
    ("now", "boot"),
    [(200, Boot("first", 1_000_000)), (200, Boot("first", 9_000_000)), (20, Boot("second", 1_000_180))],
    ids=["a restart", "a step of the wall clock", "a reboot"],
)
def test_version_1_opens_whole_with_the_time_that_is_left(folder, now, boot):
    state = loaded(folder, now, boot)
    assert state.seed == SEED
    assert state.entries("tcp", now) == [("known", SECOND, 3510, (), ""), ("known", FIRST, 3595, (9,), "")]
    assert state.entries("dns", now) == [("flood", (7,), 5, (1, 2), "example.test")]
    assert state.entries("dns", now + 5) == []


def test_a_reboot_with_the_clock_set_back_stretches_nothing(folder):
    assert loaded(folder, 20, Boot("second", 0)).entries("dns", 20)[0][2] == 15


def test_the_seed_changes_once_nothing_depends_on_it(folder):
    assert loaded(folder, 4000, Boot("first", 1_000_000)).seed != SEED


@pytest.mark.parametrize(
    ("damage", "kept"),
    [
        (lambda text: text[:-20], 2),
        (lambda text: text.replace('"version":1', '"version":2'), 0),
        (str.upper, 0),
    ],
    ids=["cut short", "newer", "junk"],
)
def test_a_damaged_file_gives_what_can_be_read_and_is_named(folder, caplog, damage, kept):
    (folder / FILE_NAME).write_text(damage(FIXTURE.read_text()))
    assert len(loaded(folder, 200, Boot("first", 0)).entries("tcp", 200)) == kept
    assert FILE_NAME in caplog.text


def test_the_next_daemon_reads_what_was_written_and_nobody_else_can(tmp_path):
    state = loaded(tmp_path)
    write(state, Saved("known", (1,), 60), Saved("known", (2,), 60))
    write(state, Saved("known", (1,), 0), Saved("known", (3,), 60))
    assert (keys(loaded(tmp_path)), loaded(tmp_path).seed) == ([(2,), (3,)], state.seed)
    assert (tmp_path / FILE_NAME).stat().st_mode & 0o777 == 0o600


def test_the_entries_and_the_file_are_capped(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_state, "MAX_ENTRIES", 3)
    monkeypatch.setattr(saved_state, "SPARE_ROWS", 2)
    state = loaded(tmp_path)
    for number in range(40):
        write(state, Saved("known", (number,), 60))
        assert (tmp_path / FILE_NAME).read_text().count("known") <= 8
    assert keys(state) == keys(loaded(tmp_path)) == [(37,), (38,), (39,)]


def test_a_failed_write_loses_nothing(tmp_path):
    state = loaded(tmp_path)
    write(state, Saved("known", (1,), 60))
    (tmp_path / FILE_NAME).unlink()
    with pytest.raises(InlineError, match="a restart would forget"):
        write(state, Saved("known", (2,), 60))
    write(state, Saved("known", (3,), 60))
    assert keys(loaded(tmp_path)) == [(1,), (2,), (3,)]
