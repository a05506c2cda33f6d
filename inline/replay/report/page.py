"""The sections of the page."""

import base64
import hashlib
from collections.abc import Callable, Sequence
from importlib.resources import files

from inline import __version__
from inline.engine.outcome import REASONS
from inline.replay.report import charts
from inline.replay.report.charts import FATE_NAMES, STACK, Span, clock
from inline.replay.report.figures import duration, percent, size
from inline.replay.report.markup import Content, Markup, join, tag
from inline.replay.report.recorder import NO_SUCH_NAME, ONE_ANSWER, Ranking, Rate, Recorder, Row
from inline.replay.summary import Summary
from inline.replay.warnings import counted
from inline.rules.dns import DnsRules
from inline.rules.tcp import TcpRules
from inline.text import printable
from inline.units import SECOND
from inline.wire.address import address_text, is_ipv4, prefix_text
from inline.wire.names import name_text

LISTED_FILES = 3
LISTED_ROWS = 10
LISTED_SPANS = 50
MARKED_SPANS = 500
WHOLE_SECONDS_FROM = 20  # in a longer capture, finer buckets show only noise
QUERY_TYPES = {
    1: "A", 2: "NS", 5: "CNAME", 6: "SOA", 12: "PTR", 15: "MX", 16: "TXT", 28: "AAAA", 33: "SRV", 43: "DS",
    46: "RRSIG", 48: "DNSKEY", 64: "SVCB", 65: "HTTPS", 255: "ANY", 257: "CAA",
}  # fmt: skip
CATEGORY_RULES = {
    "response": "dns.responses_per_second",
    "nodata": "dns.nodata_per_second",
    "nxdomain": "dns.nxdomains_per_second",
    "referral": "dns.referrals_per_second",
    "error": "dns.errors_per_second",
}
MEANINGS = {
    f"{table}.{key}": (field.description or "").replace("`", "").split(". ")[0].split(";")[0].rstrip(".")
    for table, section in (("dns", DnsRules), ("tcp", TcpRules))
    for key, field in section.model_fields.items()
}


def render_page(recorder: Recorder, summary: Summary, names: Sequence[str]) -> str:
    spans = charts.spans_of(summary.events)
    while summary.end - summary.start >= WHOLE_SECONDS_FROM * SECOND and recorder.fates.width < SECOND:
        recorder.fates.widen()
    title = ", ".join(printable(name, 80) for name in names[:LISTED_FILES])
    if len(names) > LISTED_FILES:
        title += f" and {len(names) - LISTED_FILES:,} more"
    body = tag(
        "main",
        _heading(title, summary),
        _cautions(summary),
        _tiles(recorder, summary, spans),
        _over_time(recorder, spans) if recorder.fates.used else None,
        _rates(recorder, summary),
        _rankings(recorder),
        _reasons(summary),
        _events(summary, spans),
        tag(
            "footer", f"Made by Inline {__version__}. Times are UTC. This file loads nothing from elsewhere."
        ),
    )
    return _document(title, body)


def _document(title: str, body: Markup) -> str:
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Should any text ever be taken for markup, the browser would still run and fetch nothing.
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"{tag('title', f'Inline replay of {title}')}<style>{style}</style></head>\n"
        f"<body>{body}\n<script>{script}</script></body></html>\n"
    )


def _heading(title: str, summary: Summary) -> Markup:
    span = duration((summary.end - summary.start) / SECOND)
    facts = [
        f"{span} from {clock(summary.start)} UTC",
        counted(summary.frames, "frame"),
        counted(summary.seen["dns_responses"], "DNS response"),
        counted(summary.seen["tcp_syns"], "TCP SYN"),
    ]
    about = tag("p.facts", (tag("span", fact) for fact in facts) if summary.frames else "No frames")
    return tag("header", tag("p.brand", "Inline replay"), tag("h1", title), about)


def _cautions(summary: Summary) -> Content:
    items = [tag("li", f"{text[:1].upper()}{text[1:]}.") for text in summary.warnings]
    return tag("ul.cautions", items) if items else None


def _tiles(recorder: Recorder, summary: Summary, spans: list[Span]) -> Markup:
    def tile(kind: str, label: str, value: str, note: str) -> Markup:
        return tag(f"div.tile.{kind}", tag("dt", label), tag("dd", tag("b", value), tag("span", note)))

    def frames(kind: str, label: str, count: int, note: str = "") -> Markup:
        return tile(kind, label, f"{count:,}", note or f"{percent(count, summary.frames)} of frames")

    verdicts, total = summary.verdicts, int(recorder.size)
    saved, reported = int(recorder.saved), int(recorder.reported_size)
    attacks = [span.began.kind for span in spans if span.is_attack]
    delayed = f"{counted(summary.delayed, 'real SYN')} only delayed" if summary.delayed else ""
    tiles = [frames("accepted", "Accepted", verdicts["accept"])]
    if summary.reported:
        note = f"{percent(summary.reported, summary.frames)}, passed by report_only"
        tiles.append(frames("reported", "Over a limit", summary.reported, note))
    if saved or not summary.reported:
        tiles += [
            frames("slipped", "Slipped", verdicts["slip"]),
            frames("dropped", "Dropped", verdicts["drop"], delayed),
        ]
        tiles.append(tile("saved", "Bytes saved", size(saved), f"{percent(saved, total)} of {size(total)}"))
    else:
        note = f"{percent(reported, total)} of {size(total)}"
        tiles.append(tile("saved", "Bytes over a limit", size(reported), note))
    tiles.append(
        tile("attacks", "Attacks", f"{len(attacks):,}", ", ".join(dict.fromkeys(attacks)) or "none seen")
    )
    return tag("dl.tiles", tiles)


def _section(name: str, title: str, about: str, *contents: Content) -> Markup:
    return tag("section", tag("h2", title), tag("p.about", about) if about else None, *contents, id=name)


def _over_time(recorder: Recorder, spans: list[Span]) -> Markup:
    series = recorder.fates
    legend = [tag(f"li.{FATE_NAMES[fate]}", FATE_NAMES[fate]) for fate in STACK if any(series.line(fate))]
    about = "Packets a second"
    if series.width != SECOND:
        about += f", averaged over {duration(series.width / SECOND)}"
    if any(series.line(1)):
        about += ". A slip is a short truncated reply, which sends a real client to TCP"
    chart = charts.verdict_chart(series, spans[:MARKED_SPANS])
    return _section("verdicts", "Verdicts over time", f"{about}.", tag("ul.legend", legend), chart)


def _rates(recorder: Recorder, summary: Summary) -> Content:
    order = list(MEANINGS)
    rates = sorted(recorder.rates, key=lambda rate: (order.index(rate.rule), rate.limit))
    measured = {rate.rule for rate in rates}
    unlimited = [
        f"{name} ({summary.categories[name]:,})"
        for name, rule in CATEGORY_RULES.items()
        if summary.categories[name] and rule not in measured
    ]
    if not rates and not unlimited:
        return None
    return _section(
        "rates",
        "Rates against limits",
        "The busiest account under each limit, second by second, on a logarithmic scale.",
        tag("div.cards", (_rate_card(recorder, rate) for rate in rates)),
        tag("p.about", f"No limit applied to these categories: {', '.join(unlimited)}.")
        if unlimited
        else None,
    )


def _rate_card(recorder: Recorder, rate: Rate) -> Markup:
    peak, limit = int(rate.peak), int(rate.limit)
    if peak > limit:
        times = f"{peak / limit:,.1f}\N{MULTIPLICATION SIGN}" if peak >= 1.1 * limit else "just over"
        badge = tag("span.badge.over", f"{times} the limit")
    else:
        badge = tag("span.badge", f"{percent(peak, limit)} of the limit")
    who = []
    if rate.rule == "tcp.max_half_open":
        who.append(address_text(rate.client))
    elif rate.client != (0, 0):
        who.append(prefix_text(rate.client, recorder.prefix_length(rate.client)))
    if rate.subject:
        who.append(name_text(rate.subject))
    return tag(
        "figure",
        tag("figcaption", tag("h3", rate.rule.removeprefix("dns.")), badge),
        tag("p.about", MEANINGS[rate.rule]),
        charts.rate_chart(rate, charts.axis_of(recorder.fates)),
        tag(
            "p.peak", "Peak ", tag("b", f"{peak:,}"), " at ", tag("code", " ".join(who)), title=" ".join(who)
        ),
    )


def _rankings(recorder: Recorder) -> Content:
    names, noun = (
        (recorder.answered, "Responses") if recorder.answered.top(1) else (recorder.asked, "Queries")
    )
    rankings = [
        _ranking("prefixes", "Top prefixes", "Packets", recorder.prefixes, _prefix_label),
        _ranking("names", "Top names", noun, names, _name_label),
        _ranking("services", "Top services", "Packets", recorder.services, _service_label),
    ]
    return tag("div.rankings", rankings) if any(rankings) else None


def _ranking(name: str, title: str, noun: str, ranking: Ranking, label: Callable[[Row], Content]) -> Content:
    rows = ranking.top(LISTED_ROWS)
    if not rows:
        return None
    cells = [
        [
            tag("td", tag("code", label(row)), _bar(row, rows[0].packets)),
            tag("td.number", f"{row.packets:,}", tag("small", size(int(row.size)))),
            tag("td.number", percent(int(row.packets - row.fates[0]), int(row.packets))),
        ]
        for row in rows
    ]
    about = "" if ranking.is_exact else "There were too many to count them all, so these are lower bounds."
    return _section(name, title, about, _table(["", f">{noun}", ">Limited"], cells))


def _bar(row: Row, longest: int) -> Markup:
    widths = [(FATE_NAMES[fate], 100 * int(row.fates[fate]) / longest) for fate in STACK]
    return tag("div.bar", (tag(f"i.{kind}", style=f"width:{width:.2f}%") for kind, width in widths if width))


def _prefix_label(row: Row) -> Content:
    return prefix_text(row.address, row.number)


def _name_label(row: Row) -> Content:
    if row.number == ONE_ANSWER:
        return tag("em", "many names with one answer")
    if row.number == NO_SUCH_NAME:
        return join(f"*.{name_text(row.name).lstrip('.')} ", tag("em", "NXDOMAIN"))
    return join(f"{name_text(row.name)} ", tag("em", QUERY_TYPES.get(row.number, f"TYPE{row.number}")))


def _service_label(row: Row) -> Content:
    host = address_text(row.address)
    if not row.name:
        return host
    return join(
        host if is_ipv4(row.address) else f"[{host}]", f":{row.number} ", tag("em", row.name.decode())
    )


def _reasons(summary: Summary) -> Content:
    headings = {"slip": ">Slipped", "drop": ">Dropped", "accept": ">Reported"}
    given = [verdict for verdict in headings if any(each == verdict for _, each in summary.outcomes)]
    rows = [
        [
            tag(
                "td",
                tag("code", name),
                tag("small", f"{REASONS[name].meaning} ", tag("code", REASONS[name].rule)),
            ),
            *(tag("td.number", f"{summary.outcomes.get((name, verdict), 0):,}") for verdict in given),
        ]
        for name in summary.reasons
    ]
    table = _table(["", *(headings[verdict] for verdict in given)], rows)
    return _section("reasons", "Why frames were limited", "", table) if rows else None


def _events(summary: Summary, spans: list[Span]) -> Content:
    notices = [Span(event, event.at) for event in summary.events if event.what == "notice"]
    listed = sorted(spans + notices, key=lambda span: span.began.at)
    rows = [_event_row(span) for span in listed[:LISTED_SPANS]]
    about = f"The first {LISTED_SPANS} of {len(listed):,}." if len(listed) > LISTED_SPANS else ""
    return (
        _section("events", "Attacks and defences", about, _table(["", ">Began", ">Lasted"], rows))
        if rows
        else None
    )


def _event_row(span: Span) -> list[Markup]:
    event = span.began
    what = {"attack_started": "attack", "defence_on": "defence"}.get(event.what, "notice")
    lasted = "to the end" if span.end is None else duration((span.end - event.at) / SECOND)
    return [
        tag(
            "td",
            tag(f"span.badge.{what}", what),
            tag("code", f" {event.kind} ", tag("em", event.target)),
            tag("small", event.detail),
        ),
        tag("td.number", clock(event.at, "%H:%M:%S"), tag("small", clock(event.at, "%Y-%m-%d"))),
        tag("td.number", "" if what == "notice" else lasted),
    ]


def _table(headings: list[str], rows: list[list[Markup]]) -> Markup:
    """A heading that starts with ">" is over numbers."""
    heads = (tag("th.number", text[1:]) if text.startswith(">") else tag("th", text) for text in headings)
    return tag("table", tag("thead", tag("tr", heads)), tag("tbody", (tag("tr", row) for row in rows)))
