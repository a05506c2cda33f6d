"""Describing the ports or the lengths in a sample by a few ranges."""

from collections import Counter
from typing import Final

from inline.engine.floods.filter import Ranges
from inline.rules.values import merged

MAX_RANGES: Final = 7  # what one iptables rule can hold
LARGEST: Final = 65535
FIRST_EPHEMERAL_PORT: Final = 1024
NARROWEST_GAP: Final = 16
OUTLIERS: Final = 100  # a part with under one in so many of the values is somebody else's traffic


def ranges_of(values: list[int]) -> Ranges:
    """Ranges that will hold nearly all later values from the same source, and little else."""
    common = [each for each in Counter(values).most_common(MAX_RANGES - 3) if each[1] > 1]
    if OUTLIERS * (len(values) - sum([each[1] for each in common])) <= len(values):
        return tuple(merged([(value, value) for value, count in common if OUTLIERS * count >= len(values)]))
    parts = [part for half in _split(sorted(values)) for part in _split(half)]
    return tuple(merged([_padded(part) for part in parts if OUTLIERS * len(part) >= len(values)]))


def union(one: Ranges, other: Ranges, most: int = MAX_RANGES) -> Ranges:
    """The narrowest gaps are closed until at most so many ranges are left."""
    ranges = list(merged([*one, *other])) if one and other else []
    while len(ranges) > most:
        _, at = min([(ranges[at + 1][0] - ranges[at][1], at) for at in range(len(ranges) - 1)])
        ranges[at] = ranges[at][0], ranges.pop(at + 1)[1]
    return tuple(ranges)


def without(ranges: Ranges, value: int, most: int = MAX_RANGES) -> Ranges:
    """The ranges less one value. They stay as they are if that would leave none, or too many."""
    parts = [
        part
        for first, last in ranges
        for part in ((first, min(last, value - 1)), (max(first, value + 1), last))
        if part[0] <= part[1]
    ]
    return tuple(parts) if 0 < len(parts) <= most else ranges


def _split(values: list[int]) -> list[list[int]]:
    """Sorted values, cut in two at their widest gap if chance does not explain it."""
    gap, at = max([(values[at] - values[at - 1], at) for at in range(1, len(values))], default=(0, 0))
    span = values[-1] - values[0]
    is_real = gap > NARROWEST_GAP and 4 * gap > span and gap * len(values) > 8 * span
    return [values[:at], values[at:]] if is_real else [values]


def _padded(values: list[int]) -> tuple[int, int]:
    """A sample misses the ends of its range by about the mean gap between its values."""
    first, last = values[0], values[-1]
    margin = 4 * (last - first) // len(values)
    floor = FIRST_EPHEMERAL_PORT if first >= FIRST_EPHEMERAL_PORT else 0
    return max(first - margin, floor), min(last + margin, LARGEST)
