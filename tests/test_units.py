import pytest

from inline.columns import columns
from inline.units import duration_text, time_text


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(-1, "0s"), (0.25, "0.25s"), (59.6, "1m"), (125, "2m5s"), (3605, "1h"), (90_061, "1d1h")],
)
def test_a_duration_has_the_two_largest_units(seconds, words):
    assert duration_text(seconds) == words


def test_a_time_is_in_utc_and_never_rounds_up():
    assert time_text(1_767_268_800.75) == "2026-01-01T12:00:00Z"
    assert time_text(1_767_268_800, 750) == "2026-01-01T12:00:00.000750Z"


def test_columns_align_numbers_and_keep_text_whole_and_inert():
    rows = [("[red]\x1b", 1200, 0.5, "x" * 300), ("b", None, 1.0, "")]
    assert columns(("Name", "Count", "Share", "Note"), rows) == [
        "Name       Count   Share  Note",
        r"[red]\x1b  1,200   50.0%  " + "x" * 300,
        "b              -  100.0%",
    ]
