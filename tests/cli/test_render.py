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
        "silent_workers": ["dns-1"],
    }
    assert list(why_lines(why, now=0)) == [
        "192.0.2.7 has these decisions:",
        r"  block 192.0.2.7, from log: \x1b[2J",
        "It has no record of being limited.",
        "This may be incomplete: dns-1 did not answer.",
    ]
