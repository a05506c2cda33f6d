"""One frame of the view. Everything is `Text`, so nothing from a packet is read as markup."""

import math
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from inline.attacks import words
from inline.attacks.record import Json
from inline.text import printable
from inline.top.attention import attention
from inline.top.figures import FATES, Figures, totals
from inline.units import duration_text

STYLES = {"accept": "green", "slip": "yellow", "drop": "red", "unjudged": "magenta"}
BARS = " ▁▂▃▄▅▆▇█"
PLAIN_BARS = " .:-=+*#@"  # for a terminal without Unicode
TITLES = {"dns_clients": "DNS clients", "names": "Names", "tcp_clients": "SYNs from"}
FIGURES_WIDTH = 38
MAX_EVENTS = 4
MAX_REASONS = 4


def frame(figures: Figures, width: int, height: int, now: float, unicode: bool = True) -> RenderableType:
    """Fits `height` lines, if the fixed part does."""
    status = figures.status
    lines = [_heading(status), *_alarms(status), Text()]
    lines += [*_verdicts(figures, width, BARS if unicode else PLAIN_BARS), *_reasons(figures), Text()]
    lines += [*_events(status, now), Text()]
    for line in lines:
        line.no_wrap, line.overflow = True, "ellipsis" if unicode else "crop"
    spare = max(1, height - len(lines) - 1)
    episodes = status["heaviest"][: max(0, (spare - 2) // 2)]
    limited: list[RenderableType] = [_limited(episodes, unicode), Text()] if episodes else []
    rows = spare - (len(episodes) + 2 if episodes else 0)
    return Group(*lines, *limited, _talkers(figures, rows, unicode))


def _heading(status: Json) -> Text:
    mode = status["mode"].replace("_", " ")
    waiting = sum(worker["waiting"] for worker in status["workers"])
    return Text.assemble(
        (f"Inline {status['version']}", "bold"),
        "  ",
        (f" {mode} ", "reverse green" if mode == "enforcing" else "reverse yellow"),
        f"  up {duration_text(status['uptime_seconds'])}, {waiting:,} waiting in queues",
    )


def _alarms(status: Json) -> Iterator[Text]:
    alarms = [
        printable(each) for each in (*(each["detail"] for each in status["faults"]), *attention(status))
    ]
    if alarms:
        yield Text("; ".join(alarms), "bold red")


def _verdicts(figures: Figures, width: int, bars: str) -> Iterator[Text]:
    """The four graphs share a scale, so that they can be compared."""
    columns = max(1, width - FIGURES_WIDTH)
    recent = {fate: list(figures.history[fate])[-columns:] for fate in FATES}
    highest = max(max(rates) for rates in recent.values())
    yield Text(f"{'Packets':10}{'a second':>10}{'in all':>16}  peak {highest:,.0f}/s", "bold")
    for fate, count in totals(figures.status).items():
        graph = "".join(bars[math.ceil(rate / (highest or 1) * (len(bars) - 1))] for rate in recent[fate])
        yield Text.assemble(
            (f"{fate:10}", STYLES[fate]), f"{recent[fate][-1]:>10,.0f}{count:>16,}  ", (graph, STYLES[fate])
        )
    if count := figures.status["would_drop"]:
        yield Text(
            f"{'would drop':10}{figures.status['rates']['would_drop']:>10,.0f}{count:>16,}  report-only",
            "red",
        )


def _reasons(figures: Figures) -> Iterator[Text]:
    counts = figures.status["reasons"]
    busiest = sorted(counts, key=lambda reason: (-figures.reason_rates.get(reason, 0), -counts[reason]))
    for reason in busiest[:MAX_REASONS]:
        rate = f"{figures.reason_rates[reason]:,.0f}" if reason in figures.reason_rates else ""
        label = "by reason" if reason == busiest[0] else ""
        yield Text(f"{label:10}{rate:>10}{counts[reason]:>16,}  {reason}", "dim")


def _events(status: Json, now: float) -> Iterator[Text]:
    if not status["attacks"]:
        yield Text("No attack.", "dim")
    attacks = [(words.title(each), words.figures(each)) for each in status["attacks"]]
    defences = [
        (f"{each['kind']} on {each['target']} for {duration_text(now - each['since'])}", each["detail"])
        for each in status["defences"]
    ]
    filters = [
        (each["match"], f"{each['origin']}, {each['packets']:,} packets") for each in status["filters"]
    ]
    for label, style, rows in (
        ("ATTACK", "red", attacks),
        ("DEFENCE", "cyan", defences),
        ("FILTER", "cyan", filters),
    ):
        shown = rows if len(rows) <= MAX_EVENTS else rows[: MAX_EVENTS - 1]
        for what, detail in shown:
            yield Text.assemble(
                (f"{label:8}", f"bold {style}"), printable(what), (f"  {printable(detail)}", "dim")
            )
        if len(shown) < len(rows):
            yield Text(f"{'':8}and {len(rows) - len(shown)} more", "dim")


def _limited(episodes: list[Json], unicode: bool) -> Table:
    rows = [
        [
            each["network"],
            each["subject"],
            each["reason"],
            *(f"{each[key]:,}" if each[key] else "" for key in ("packets", "peak_rate", "limit")),
        ]
        for each in episodes
    ]
    return _table(
        [("Limited lately", 0), ("for", 1), ("by", 0), (">packets", 0), (">peak", 0), (">limit", 0)],
        rows,
        unicode,
    )


def _talkers(figures: Figures, count: int, unicode: bool) -> RenderableType:
    rankings = {title: cells[:count] for name, title in TITLES.items() if (cells := _ranking(figures, name))}
    if not rankings:
        return Text("No packet was queued lately.", "dim")
    rows: list[list[str]] = [[] for _ in range(max(map(len, rankings.values())))]
    for cells in rankings.values():
        for index, row in enumerate(rows):
            row.append(cells[index] if index < len(cells) else "")
    return _table([(title, 1) for title in rankings], rows, unicode)


def _ranking(figures: Figures, name: str) -> list[str]:
    shares = figures.shares(name)
    if crowd := figures.crowd(name):
        shares.append((f"spread over {crowd - len(shares):,}", 1 - sum(share for _, share in shares)))
    return [_share(*each) for each in shares]


def _share(name: str, share: float) -> str:
    return f"{share:4.0%} {name}" if share >= 0.01 else f" <1% {name}"


def _table(columns: Sequence[tuple[str, int]], rows: list[list[str]], unicode: bool) -> Table:
    """A column is its heading, with ">" in front if it holds numbers, and its share of the spare width."""
    headers = [
        Column(
            Text(heading.lstrip(">")),
            justify="right" if heading.startswith(">") else "left",
            ratio=share or None,
            no_wrap=True,
            overflow="ellipsis" if unicode else "crop",
        )
        for heading, share in columns
    ]
    table = Table(*headers, box=None, expand=True, padding=(0, 1, 0, 0), pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table
