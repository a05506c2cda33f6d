"""Charts. Shapes are SVG stretched over the plot and words are HTML on top, so both fit any screen."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from inline.engine.events import Event
from inline.replay.report.figures import compact
from inline.replay.report.markup import Content, Markup, tag
from inline.replay.report.recorder import Rate
from inline.replay.report.series import Series
from inline.units import SECOND

# Seconds between the labels of a time axis.
STEPS = (
    0.01,
    0.02,
    0.05,
    0.1,
    0.2,
    0.5,
    1,
    2,
    5,
    10,
    15,
    30,
    60,
    120,
    300,
    600,
    900,
    1800,
    3600,
    7200,
    10800,
)
DAY = 86400
LONG_STEPS = (21600, 43200, DAY, 2 * DAY, 7 * DAY, 30 * DAY)
FATE_NAMES = ("accepted", "slipped", "dropped", "reported")
STACK = (0, 3, 1, 2)  # from the bottom
MAX_LANES = 10


class Span(NamedTuple):
    """An attack, or a time when a defence was on."""

    began: Event
    end: int | None  # None if it outlasts the capture

    @property
    def is_attack(self) -> bool:
        return self.began.what == "attack_started"


def spans_of(events: Sequence[Event]) -> list[Span]:
    spans: list[Span] = []
    under_way: dict[tuple[bool, str, str], int] = {}
    for event in events:
        key = (event.what.startswith("attack"), event.kind, event.target)
        if event.what in ("attack_started", "defence_on") and key not in under_way:
            under_way[key] = len(spans)
            spans.append(Span(event, None))
        elif event.what in ("attack_ended", "defence_off") and key in under_way:
            index = under_way.pop(key)
            spans[index] = spans[index]._replace(end=event.at)
    return spans


def clock(at: int, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(at // 1000 / 1e6, UTC).strftime(pattern)


class Axis(NamedTuple):
    """Time, from the left of a plot to its right."""

    start: int
    end: int

    def x(self, at: int) -> float:
        return round(min(max(100 * (at - self.start) / (self.end - self.start), 0), 100), 3)

    def labels(self, most: int) -> Markup:
        least = (self.end - self.start) / SECOND / most
        seconds = next(
            (step for step in (*STEPS, *LONG_STEPS) if step >= least), math.ceil(least / DAY) * DAY
        )
        step = round(seconds * SECOND)
        ticks = range(-(-self.start // step) * step, self.end + 1, step)
        return tag(
            "div.times", (tag("span", _time_label(at, seconds), style=self._beside(at)) for at in ticks)
        )

    def _beside(self, at: int) -> str:
        x = self.x(at)
        return f"left:{x}%;translate:{-50 if x < 97 else -85}%"

    def place(self, span: Span) -> str:
        left, right = self.x(span.began.at), self.x(span.end or self.end)
        return f"left:{left}%;width:{right - left:.3f}%"


def axis_of(series: Series) -> Axis:
    return Axis(series.first * series.width, (series.first + max(1, series.used)) * series.width)


def _time_label(at: int, step: float) -> str:
    if step < 1:
        return clock(at, "%M:%S.%f")[:-4]
    if step >= DAY or (step >= 3600 and at % (DAY * SECOND) == 0):
        return clock(at, "%Y-%m-%d" if step > 30 * DAY else "%b %d")
    return clock(at, "%H:%M" if step >= 60 else "%H:%M:%S")


def verdict_chart(series: Series, spans: list[Span]) -> Markup:
    """Packets a second, stacked by fate, with a lane below for each kind of attack and defence."""
    axis = axis_of(series)
    rates = [[count * SECOND / series.width for count in series.line(fate)] for fate in range(len(STACK))]
    shown = [fate for fate in STACK if any(rates[fate])]
    totals = [sum(bucket) for bucket in zip(*rates, strict=True)]
    levels = _even_levels(max(totals, default=0))

    def height(value: float) -> float:
        return 100 * value / levels[-1]

    shapes = []
    for fate in reversed(shown):  # each layer is drawn from the floor, behind the ones below it
        heights = [height(total) if rate else 0 for total, rate in zip(totals, rates[fate], strict=True)]
        shapes.append(_area(FATE_NAMES[fate], series, axis, heights))
        totals = [total - rate for total, rate in zip(totals, rates[fate], strict=True)]
    bands = [tag("div.band", style=axis.place(span)) for span in spans if span.is_attack]
    values = {FATE_NAMES[fate]: rates[fate] for fate in reversed(shown)}
    plot = _plot(
        "Packets a second, by verdict", series, axis, values, bands, _grid(levels, height), _svg(shapes)
    )
    return tag("div.chart.main", plot, axis.labels(7), _lanes(spans, axis))


def rate_chart(rate: Rate, axis: Axis) -> Markup:
    """On a logarithmic scale, since an attack can be a thousand times the ordinary rate."""
    values, limit = rate.series.line(0), int(rate.limit)
    low = math.floor(math.log10(min(filter(None, [*values, limit]))))
    high = math.floor(math.log10(max(int(rate.peak), limit) * 1.5)) + 1
    bottom = low - 0.3

    def height(value: float) -> float:
        return 100 * (math.log10(value) - bottom) / (high - bottom) if value else 0

    within = [min(value, limit) for value in values]
    shapes = [
        _area("dropped", rate.series, axis, [height(value) if limit < value else 0 for value in values]),
        _area("accepted", rate.series, axis, [height(value) for value in within]),
    ]
    line = tag("div.limit", tag("span", f"limit {limit:,}"), style=f"bottom:{height(limit):.1f}%")
    levels = [10.0**power for power in range(high, low - 1, -1 if high - low < 5 else -2)]
    layers = [_grid(levels, height), _svg(shapes), line]
    plot = _plot(f"{rate.rule} against its limit", rate.series, axis, {"busiest": values}, layers)
    return tag("div.chart", plot, axis.labels(4))


def _even_levels(highest: float) -> list[float]:
    highest = highest or 1
    scale = 10.0 ** math.floor(math.log10(highest / 4))
    step = next(factor * scale for factor in (1, 2, 2.5, 5, 10) if 4 * factor * scale >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _grid(levels: list[float], height: Callable[[float], float]) -> list[Markup]:
    return [
        tag("div.level", tag("span", compact(each)), style=f"bottom:{height(each):.1f}%") for each in levels
    ]


def _area(kind: str, series: Series, axis: Axis, heights: list[float]) -> Markup:
    path, previous = [f"M{axis.x(series.first * series.width)} 100"], 0.0
    for bucket, height in enumerate(heights, start=series.first):
        if round(height, 1) != previous:
            previous = round(height, 1)
            path.append(f"H{axis.x(bucket * series.width):g}V{100 - previous:.1f}")
    path.append(f"H{axis.x((series.first + len(heights)) * series.width):g}V100Z")
    return tag(f"path.{kind}", d="".join(path))


def _svg(shapes: list[Markup]) -> Markup:
    return tag("svg", shapes, viewBox="0 0 100 100", preserveAspectRatio="none")


def _plot(
    label: str, series: Series, axis: Axis, values: Mapping[str, Sequence[float]], *layers: Content
) -> Markup:
    """`values` go along for the script that reads them out under the pointer."""
    data = {
        "axis": [axis.start // 10**6, axis.end // 10**6],
        "first": series.first,
        "width": series.width // 10**6,
        "values": {name: [float(f"{value:.4g}") for value in line] for name, line in values.items()},
    }
    return tag(
        "div.plot", *layers, role="img", aria_label=label, data_plot=json.dumps(data, separators=(",", ":"))
    )


def _lanes(spans: list[Span], axis: Axis) -> list[Markup]:
    lanes: dict[tuple[bool, str], list[Span]] = {}
    for span in spans:
        lanes.setdefault((not span.is_attack, span.began.kind), []).append(span)
    return [
        tag(
            "div.lane.defence" if is_defence else "div.lane.attack",
            tag("span", "Defence on: " if is_defence else "Attack: ", tag("b", kind)),
            tag("div", (tag("i", style=axis.place(each), title=each.began.target) for each in members)),
        )
        for (is_defence, kind), members in sorted(lanes.items())[:MAX_LANES]
    ]
