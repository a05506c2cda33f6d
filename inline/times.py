"""Durations and times as people type them, for every command and key. What has two readings is refused."""

import math
import re
from contextlib import suppress
from datetime import date, datetime, timedelta

DAY = 86400
UNIT_SECONDS = {
    spelling: seconds
    for spellings, seconds in {
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": DAY,
        "w wk wks week weeks": 7 * DAY,
        "mo mos month months": 30 * DAY,
        "y yr yrs year years": 365 * DAY,
    }.items()
    for spelling in spellings.split()
}
DAYS_BACK = {"today": 0, "yesterday": 1}
DURATION_PART = re.compile(r"(\d{1,12}(?:\.\d{1,9})?)\s*([a-zA-Z]+)(?:,?\s+(?:and\s+)?)?", re.ASCII)
THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d\d0")  # programs print milliseconds too, but with no last 0
TIME_OF_DAY = re.compile(r"(today|yesterday)?\s*(\d\d?:\d\d.*)?", re.ASCII)
LIKE_A_DATE = re.compile(r"(19|20)\d\d+", re.ASCII)
SINCE_1970 = re.compile(r"@?(\d{10})\.?((?<=\.)\d+|\d{3}|)", re.ASCII)  # in seconds, or in milliseconds
TIME_FORMS = "must be a duration such as 12h, a time such as 2026-01-31 22:00, or yesterday"


def parse_duration(text: str, most: float = math.inf) -> float:
    """Seconds in "90", "1h30m" or "2 days". Raises ValueError. A reading over `most` is no second one."""
    text = text.strip()
    if text.isascii() and text.isdecimal():
        return float(text)
    parts = DURATION_PART.findall(text)
    lengths = [UNIT_SECONDS.get(unit.lower(), 0) for _, unit in parts]
    if not parts or DURATION_PART.sub("", text) or 0 in lengths:
        raise ValueError("the units are s, m, h, d, w, mo and y")
    for (number, unit), length in zip(parts, lengths, strict=True):
        if THOUSANDS.fullmatch(number) and 1000 * float(number) * length <= most:
            raise ValueError("that point could mark thousands or decimals; leave it out, or the last 0")
        # To some programs a capital M is a month. Beside hours or seconds, as in BIND's 1H30M, it is not.
        if unit == "M" and not {1, 3600} & set(lengths) and float(number) * UNIT_SECONDS["mo"] <= most:
            raise ValueError("M could be minutes or months; write min or mo")
    return sum(float(number) * length for (number, _), length in zip(parts, lengths, strict=True))


def parse_time(text: str, now: float) -> float:
    """Seconds since 1970 of a time that is past. Without a zone it is local. Raises ValueError."""
    text = " ".join(text.split())
    if found := SINCE_1970.fullmatch(text):
        return float(f"{found[1]}.{found[2]}")
    with suppress(ValueError, OverflowError):
        return _on_the_calendar(text.lower(), now)
    if LIKE_A_DATE.fullmatch(text):
        raise ValueError(f"could be a date or a number of seconds; write a date as 2026-01-31, or {text}s")
    length = re.sub(r"(?i)^(an?|last) (?=[a-z]+( ago)?$)", "1 ", text)
    length = re.sub(r"(?i)^(-|last )| ago$", "", length)
    if not (length.isdecimal() or DURATION_PART.match(length)):
        raise ValueError(TIME_FORMS)
    return now - parse_duration(length)


def _on_the_calendar(text: str, now: float) -> float:
    text = re.sub(r" ?(utc|gmt)$", "z", text).replace("/", "-")
    if LIKE_A_DATE.match(text):
        return datetime.fromisoformat(re.sub(r"(?<=[-t ])(\d)(?!\d)", r"0\1", text).upper()).timestamp()
    if not text or not (found := TIME_OF_DAY.fullmatch(text)):
        raise ValueError
    hour, rest = (found[2] or "0:00").split(":", 1)

    def days_back(days: int) -> float:
        day = date.fromtimestamp(now) - timedelta(days)
        return datetime.fromisoformat(f"{day}T{hour:0>2}:{rest.upper()}").timestamp()

    if found[1]:
        return days_back(DAYS_BACK[found[1]])
    # A time of day alone is the last such time. Its zone's date may be ahead of ours, or behind.
    return next(moment for moment in map(days_back, range(-1, 3)) if moment <= now)
