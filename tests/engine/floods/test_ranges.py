from random import Random

import pytest

from inline.engine.floods.ranges import MAX_RANGES, ranges_of, without


def share_within(ranges, values):
    return sum(any(first <= value <= last for first, last in ranges) for value in values) / len(values)


def test_a_few_values_are_listed_and_a_stranger_among_them_is_left_out():
    assert ranges_of([468] * 200 + [76]) == ((468, 468),)
    assert ranges_of([80, 443, 81] * 20) == ((80, 81), (443, 443))


def test_two_clusters_leave_the_gap_between_them():
    random = Random(1)
    ranges = ranges_of([random.choice((60, 1300)) + random.randrange(100) for _ in range(300)])
    assert share_within(ranges, [60, 159, 1300, 1399]) == 1
    assert share_within(ranges, range(200, 1250)) == 0


@pytest.mark.parametrize("seed", range(20))
def test_random_ports_are_covered_but_no_service_port_is(seed):
    random = Random(seed)
    ranges = ranges_of([random.randint(1024, 65535) for _ in range(200)])
    assert share_within(ranges, range(1024, 65536, 50)) > 0.97
    assert share_within(ranges, range(1024)) == 0


def test_a_value_is_cut_out_unless_nothing_or_too_much_would_be_left():
    assert without(((1, 9),), 5) == ((1, 4), (6, 9))
    assert without(((5, 5),), 5) == ((5, 5),)
    full = tuple((10 * n, 10 * n + 5) for n in range(MAX_RANGES))
    assert without(full, 2) == full
