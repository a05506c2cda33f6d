from random import Random

import pytest

from inline.html.figures import percent, size
from inline.replay.report.recorder import MAX_ROWS, Ranking
from inline.replay.report.series import BUCKETS, Series
from tests.script import ms, sec


@pytest.mark.parametrize(("keeps_peaks", "merge"), [(False, sum), (True, max)])
def test_a_series_widens_without_moving_or_losing_a_value(keeps_peaks, merge):
    random, series = Random(1), Series(2, ms(10), keeps_peaks)
    points = sorted(
        (sec(1_700_000_123) + random.randrange(sec(86400)), random.randrange(99)) for _ in range(999)
    )
    for time, value in points:
        series.add(time, 1, value)
    assert (series.width, any(series.line(0))) == (sec(300), False) and series.used <= BUCKETS
    for bucket, merged in enumerate(series.line(1), start=series.first):
        assert merged == merge([0, *(value for time, value in points if time // series.width == bucket)])


def test_a_ranking_keeps_its_leader_through_a_flood_of_names():
    ranking = Ranking()
    for number in range(3 * MAX_ROWS):
        ranking.count((0, 0), b"%d" % number if number % 100 else b"heavy", 1, 0, 1, 60)
    rows = ranking.top(10 * MAX_ROWS)
    assert (rows[0].name, rows[0].packets, ranking.is_exact) == (b"heavy", 246, False)
    assert len(rows) <= MAX_ROWS


def test_figures_are_short_and_never_round_to_all_or_nothing():
    assert [percent(part, 10_000) for part in (0, 1, 9_999, 10_000)] == ["0%", "<0.1%", "99.9%", "100%"]
    assert [size(each) for each in (0, 999, 999_600, 12_345_678)] == ["0 B", "999 B", "1 MB", "12.3 MB"]
