"""Charts. Shapes are SVG stretched over the plot and words are HTML on top, so both fit any screen.

Positions are percentages of the plot, and times are nanoseconds since 1970.
"""

import json
import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from inline.units import MILLISECOND, SECOND

MINUTE, HOUR, DAY = 60, 3600, 86400
# Seconds between the labels of a time axis.
STEPS = (
    *(0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30),
    *(count * MINUTE for count in (1, 2, 5, 10, 15, 30)),
    *(count * HOUR for count in (1, 2, 3, 6, 12)),
    *(count * DAY for count in (1, 2, 7, 30)),
)
MAX_LANES = 10


class Span(NamedTuple):
    """A stretch of time that is marked under a chart."""

    role: str  # "attack" or "defence"
    kind: str
    target: str
    start: int
    end: int | None  # None if it has not ended


class Axis(NamedTuple):
    """Time, from the left of a plot to its right."""

    start: int
    end: int

    def x(self, at: int) -> float:
        return round(min(max(100 * (at - self.start) / (self.end - self.start), 0), 100), 3)

    def labels(self, most: int) -> list[tuple[float, str]]:
        least = (self.end - self.start) / SECOND / most
        seconds = next((step for step in STEPS if step >= least), math.ceil(least / DAY) * DAY)
        step = round(seconds * SECOND)
        ticks = range(-(-self.start // step) * step, self.end + 1, step)
        return [(self.x(at), _time_label(at, seconds)) for at in ticks]

    def place(self, span: Span) -> str:
        left, right = self.x(span.start), self.x(span.end or self.end)
        return f"left:{left}%;width:{right - left:.3f}%"


class Buckets(NamedTuple):
    """The equal stretches of time that a chart's values belong to."""

    first: int  # counted from 1970
    width: int
    used: int

    @property
    def axis(self) -> Axis:
        return Axis(self.first * self.width, (self.first + max(1, self.used)) * self.width)


class Chart(NamedTuple):
    """What the `chart` macro draws."""

    axis: Axis
    levels: list[tuple[float, float]]  # each grid line's value and height
    areas: dict[str, str]  # the SVG path of each class, from back to front
    readout: str  # JSON for the script that shows the values under the pointer
    limit: tuple[int, float] | None = None
    spans: Sequence[Span] = ()

    @property
    def lanes(self) -> list[tuple[tuple[str, str], list[Span]]]:
        lanes: dict[tuple[str, str], list[Span]] = {}
        for span in self.spans:
            lanes.setdefault((span.role, span.kind), []).append(span)
        return sorted(lanes.items())[:MAX_LANES]


def stacked_chart(buckets: Buckets, layers: Mapping[str, Sequence[float]], spans: Sequence[Span]) -> Chart:
    """`layers` go from the bottom up, each named by its class in the style sheet."""
    shown = {name: values for name, values in reversed(list(layers.items())) if any(values)}
    totals = [sum(bucket) for bucket in zip(*layers.values(), strict=True)]
    levels = _even_levels(max(totals, default=0))
    scale = 100 / levels[-1]
    areas = {}
    for name, values in shown.items():  # each layer is drawn from the floor, behind the ones below it
        heights = [scale * total if value else 0 for total, value in zip(totals, values, strict=True)]
        areas[name] = _area(buckets, buckets.axis, heights)
        totals = [total - value for total, value in zip(totals, values, strict=True)]
    grid = [(level, scale * level) for level in levels]
    return Chart(buckets.axis, grid, areas, _readout(buckets, buckets.axis, shown), spans=spans)


def limit_chart(buckets: Buckets, values: Sequence[int], limit: int, axis: Axis) -> Chart:
    """On a logarithmic scale, since an attack can be a thousand times the ordinary rate."""
    low = math.floor(math.log10(min(filter(None, [*values, limit]))))
    high = math.floor(math.log10(max(*values, limit) * 1.5)) + 1
    bottom = low - 0.3

    def height(value: float) -> float:
        return 100 * (math.log10(value) - bottom) / (high - bottom) if value else 0

    areas = {
        "dropped": _area(buckets, axis, [height(value) if limit < value else 0 for value in values]),
        "accepted": _area(buckets, axis, [height(min(value, limit)) for value in values]),
    }
    levels = [10.0**power for power in range(high, low - 1, -1 if high - low < 5 else -2)]
    grid = [(level, height(level)) for level in levels]
    return Chart(axis, grid, areas, _readout(buckets, axis, {"busiest": values}), (limit, height(limit)))


def _time_label(at: int, step: float) -> str:
    """Only the digits that tell one tick from the next."""
    moment = datetime.fromtimestamp(at // 1000 / 1e6, UTC)
    if step < 1:
        return f"{moment:%M:%S.%f}"[:-4]
    if step >= DAY or (step >= HOUR and at % (DAY * SECOND) == 0):
        return moment.strftime("%Y-%m-%d" if step > 30 * DAY else "%b %d")
    return moment.strftime("%H:%M" if step >= MINUTE else "%H:%M:%S")


def _even_levels(highest: float) -> list[float]:
    highest = highest or 1
    scale = 10.0 ** math.floor(math.log10(highest / 4))
    step = next(factor * scale for factor in (1, 2, 2.5, 5, 10) if 4 * factor * scale >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _area(buckets: Buckets, axis: Axis, heights: list[float]) -> str:
    path, previous = [f"M{axis.x(buckets.axis.start)} 100"], 0.0
    for bucket, height in enumerate(heights, start=buckets.first):
        if round(height, 1) != previous:
            previous = round(height, 1)
            path.append(f"H{axis.x(bucket * buckets.width):g}V{100 - previous:.1f}")
    path.append(f"H{axis.x(buckets.axis.end):g}V100Z")
    return "".join(path)


def _readout(buckets: Buckets, axis: Axis, values: Mapping[str, Sequence[float]]) -> str:
    data = {
        "axis": [axis.start // MILLISECOND, axis.end // MILLISECOND],
        "first": buckets.first,
        "width": buckets.width // MILLISECOND,
        "values": {name: [float(f"{value:.4g}") for value in line] for name, line in values.items()},
    }
    return json.dumps(data, separators=(",", ":"))
