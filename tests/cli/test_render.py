from inline.cli._render import why_lines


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
        **{name: [] for name in ("attacks", "other_attacks", "defences", "filters")},
        "remembered_since": 0,
        "evicted_until": 97,
        "silent_workers": ["dns-1"],
    }
    assert list(why_lines(why, now=100)) == [
        "192.0.2.7 has these decisions:",
        r"  block 192.0.2.7, from log: \x1b[2J",
        "It has no record of being limited. The records go back to 1970-01-01T00:00:00Z.",
        "Its own may be missing: records as recent as 3s ago were evicted to make room.",
        "This may be incomplete: dns-1 did not answer.",
    ]
