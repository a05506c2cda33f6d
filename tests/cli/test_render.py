import pytest

from inline.cli._render import duration, why_lines


@pytest.mark.parametrize(
    ("seconds", "words"), [(-1, "0s"), (59.6, "1m"), (125, "2m5s"), (3601, "1h"), (90_061, "1d1h")]
)
def test_duration_gives_the_two_largest_units(seconds, words):
    assert duration(seconds) == words


def test_why_keeps_outside_text_inert_and_admits_a_silent_worker():
    decision = {
        "type": "block",
        "address": "192.0.2.7",
        "expires": None,
        "origin": "log",
        "reason": "\x1b[2J",
    }
    why = {
        "address": "192.0.2.7",
        "protected": False,
        "decisions": [decision],
        "limited": [],
        "silent_workers": ["dns-1"],
    }
    assert list(why_lines(why, now=0)) == [
        "192.0.2.7 has these decisions:",
        r"  block 192.0.2.7, from log: \x1b[2J",
        "It has no record of being limited.",
        "This may be incomplete: dns-1 did not answer.",
    ]
