import os
import random

import pytest

from inline.web.logs.follow import MAX_LINE_BYTES, LogFollower


class Log:
    def __init__(self, path, history=b"old\n"):
        self.path = path
        if history is not None:
            path.write_bytes(history)
        self.follower = LogFollower(path)

    def write(self, data, path=None):
        with (path or self.path).open("ab") as file:
            file.write(data)

    def read(self, now=0):
        lines = self.follower.read(now)
        for _ in range(100):
            if self.follower.backlog:
                lines += self.follower.read(now)
        return lines


@pytest.fixture
def log(tmp_path):
    log = Log(tmp_path / "access.log")
    yield log
    log.follower.close()


def test_it_starts_at_the_end_and_waits_for_whole_lines(log):
    log.write(b"one\ntw")
    assert log.read() == b"one\n"
    log.write(b"o\n")
    assert (log.read(), log.read()) == (b"two\n", b"")


def test_a_log_that_appears_later_is_read_from_its_start(tmp_path):
    log = Log(tmp_path / "access.log", history=None)
    assert (log.read(), log.follower.problem) == (b"", "No such file or directory")
    log.write(b"first\n")
    assert (log.read(), log.follower.problem) == (b"first\n", None)


def test_a_renamed_log_is_read_while_its_server_still_writes_to_it(log):
    renamed = log.path.rename(f"{log.path}.1")
    log.write(b"before\n", renamed)
    log.write(b"new\n")
    assert log.read() == b"before\nnew\n"
    log.write(b"late\n", renamed)
    assert log.read(30) == b"late\n"
    log.read(100)
    log.write(b"closed by now\n", renamed)
    assert log.read(100) == b""


def test_a_log_that_is_renamed_back_is_not_read_again(log):
    renamed = log.path.rename(f"{log.path}.1")
    log.write(b"new\n")
    assert log.read() == b"new\n"
    renamed.replace(log.path)
    log.write(b"more\n")
    assert log.read() == b"more\n"


@pytest.mark.parametrize("written", [b"a\n", b"new\n", b"longer than before\n"])
def test_a_truncation_is_seen_whatever_the_new_size(log, written):
    log.path.write_bytes(written)
    assert log.read() == written


def test_a_writer_that_does_not_append_loses_nothing_to_a_truncation(log):
    with log.path.open("r+b", buffering=0) as writer:
        writer.seek(0, os.SEEK_END)
        os.truncate(log.path, 0)
        writer.write(b"new\n")
    assert log.read() == b"new\n"


def test_numbered_lines_are_each_read_once_through_many_rotations(log):
    chance, seen, open_files = random.Random(4), b"", len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    for number in range(2000):
        log.write(b"%d\n" % number)
        action = chance.random()
        if action < 0.02:
            log.path.rename(f"{log.path}.1")
            log.path.touch()
        if action < 0.3:
            seen += log.read(number)
        if 0.28 < action < 0.3:
            os.truncate(log.path, 0)
    assert (seen + log.read(2000)).split() == [b"%d" % number for number in range(2000)]
    assert len(os.listdir("/proc/self/fd")) <= open_files + 4  # noqa: PTH208


def test_an_endless_line_takes_bounded_memory_and_keeps_its_start(log):
    log.write(b"start" + b"x" * 3_000_000 + b"\nnext\n")
    first, second = log.read().splitlines()
    assert (first[:6], len(first), second) == (b"startx", MAX_LINE_BYTES, b"next")


def test_a_pipe_or_a_folder_is_a_problem_and_not_a_hang(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path):
        follower = LogFollower(path)
        assert (follower.read(0), follower.problem) == (b"", "not a regular file")
