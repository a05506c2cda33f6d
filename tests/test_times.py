import time
from datetime import datetime

import pytest

from inline.times import parse_duration, parse_time

DAY = 86400


def at(text):
    return datetime.fromisoformat(text).timestamp()


NOW = at("2026-12-31T08:00+01:00")


@pytest.fixture(autouse=True)
def _an_hour_east_of_greenwich():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("1h30m", 5400),
        ("1H30M", 5400),
        (" 1 hour, 30 Minutes ", 5400),
        ("1.5h", 5400),
        ("30 min", 1800),
        ("2 days", 2 * DAY),
        ("6mo", 180 * DAY),
        ("1y", 365 * DAY),
        ("3h59m58.125s", 14398.125),
    ],
)
def test_a_duration(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "1h30", "1,5h", "1 000s", "500ms", "-1h", "1:30"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ValueError, match="the units are"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("12h", "2026-12-30T19:00Z"),
        ("3600", "2026-12-31T06:00Z"),
        ("2 days ago", "2026-12-29T07:00Z"),
        ("-30 min", "2026-12-31T06:30Z"),
        ("an hour ago", "2026-12-31T06:00Z"),
        ("last week", "2026-12-24T07:00Z"),
        ("last 2 days", "2026-12-29T07:00Z"),
        ("1 hour and 30 minutes", "2026-12-31T05:30Z"),
        ("2026-1-5 9:05", "2026-01-05T08:05Z"),
        ("1767268800500", "2026-01-01T12:00:00.5Z"),
        ("today", "2026-12-30T23:00Z"),
        ("Yesterday", "2026-12-29T23:00Z"),
        ("yesterday 22:00", "2026-12-30T21:00Z"),
        ("22:00", "2026-12-30T21:00Z"),
        ("7:30", "2026-12-31T06:30Z"),
        ("06:30 UTC", "2026-12-31T06:30Z"),
        ("20261230", "2026-12-29T23:00Z"),
        ("2026/12/30", "2026-12-29T23:00Z"),
        ("2026-12-30 22:00", "2026-12-30T21:00Z"),
        ("2026-12-30 22:00:00 UTC", "2026-12-30T22:00Z"),
        ("2026-12-30t22:00-05:00", "2026-12-31T03:00Z"),
        ("1767268800", "2026-01-01T12:00Z"),
        ("@1767268800.0", "2026-01-01T12:00Z"),
    ],
)
def test_a_time(text, meant):
    assert parse_time(text, NOW) == at(meant)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("6M", "minutes or months"),
        ("1Y6M", "minutes or months"),
        ("2026", "a date or a number of seconds"),
        ("20261232", "a date or a number of seconds"),
        ("202612302200", "a date or a number of seconds"),
        ("01/02/2026", "such as 2026-01-31 22:00"),
        ("2026-02-30", "such as 2026-01-31 22:00"),
        ("25:00", "such as 2026-01-31 22:00"),
        ("10:00 pm", "such as 2026-01-31 22:00"),
        ("", "such as 2026-01-31 22:00"),
    ],
)
def test_a_time_with_two_readings_or_none_is_refused(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_time(text, NOW)
