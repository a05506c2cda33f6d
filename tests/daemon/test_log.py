import logging
import os

from inline.daemon.log import BURST_LINES, BoundedLog


def record(text, at, name="inline.flood"):
    return logging.makeLogRecord(
        {"name": name, "msg": text, "created": at, "levelno": logging.WARNING, "levelname": "WARNING"}
    )


def written(path, records):
    with path.open("w") as file:
        log = BoundedLog(file.fileno())
        for each in records:
            log.emit(each)
        log.finish(patience=30)
    return path.read_text().splitlines()


def test_flood_of_lines_is_cut_counted_and_crowds_out_nobody_else(tmp_path):
    flood = [record("attack", 0)] * (BURST_LINES + 300)
    lines = written(tmp_path / "log", [*flood, record("crash", 0, "inline.pool"), record("later", 1)])
    assert lines[BURST_LINES - 1 :] == [
        "1970-01-01T00:00:00Z warning: attack",
        "1970-01-01T00:00:00Z warning: crash",
        "1970-01-01T00:00:01Z warning: later (300 lines before this one were left out)",
    ]


def test_journal_gets_priorities_in_place_of_times(tmp_path, monkeypatch):
    path = tmp_path / "journal"
    path.touch()
    monkeypatch.setenv("JOURNAL_STREAM", f"{path.stat().st_dev}:{path.stat().st_ino}")
    assert written(path, [record("attack", 0)]) == ["<4>attack"]


def test_pipe_that_nobody_reads_holds_nobody_up():
    reading, writing = os.pipe()
    log = BoundedLog(writing)
    for second in range(3000):
        log.emit(record("x" * 1000, second))
    assert log.left_out > 1000
    os.close(reading)
    log.finish(patience=30)
    os.close(writing)
