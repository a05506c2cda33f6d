"""What `replay.html` shows, worked out from a replay."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from inline import html
from inline.attacks import words
from inline.attacks.record import Attack
from inline.engine.events import Event
from inline.engine.floods.policy import MEGABITS_KEY, NETWORK_KEY, PACKETS_KEY
from inline.engine.outcome import ACCEPT, DROP, REASONS, SLIP
from inline.html.charts import Buckets, Chart, Span, limit_chart, stacked_chart
from inline.replay.report.recorder import (
    NO_SUCH_NAME,
    ONE_ANSWER,
    REPORTED,
    BusiestAccount,
    Ranking,
    Recorder,
    Talker,
)
from inline.replay.report.series import Series
from inline.replay.summary import NOTABLE_SHARE, Summary
from inline.replay.warnings import listed
from inline.rules.dns import DnsRules
from inline.rules.floods import FloodRules
from inline.rules.tcp import TcpRules
from inline.text import counted, printable
from inline.units import SECOND, duration_text, time_text
from inline.wire.address import address_text, is_ipv4, prefix_text
from inline.wire.names import name_text

FATES = {"accepted": ACCEPT, "reported": REPORTED, "slipped": SLIP, "dropped": DROP}  # from a chart's bottom
LIMITING_VERDICTS = {"slip": "Slipped", "drop": "Dropped", "accept": "Reported"}
LISTED_FILES = 3
LISTED_ROWS = 10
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
REFLECTION_RULES = {*CATEGORY_RULES.values(), "dns.bytes_per_second", "dns.same_answer_per_second"}
MEANINGS = {
    f"{table}.{key}": (field.description or "").replace("`", "").split(". ")[0].split(";")[0].rstrip(".")
    for table, section in (("floods", FloodRules), ("dns", DnsRules), ("tcp", TcpRules))
    for key, field in section.model_fields.items()
}


Label = tuple[str, str]  # a name, and a note beside it


class RateCard(NamedTuple):
    rule: str
    meaning: str
    peak: int
    limit: int
    who: str
    chart: Chart


class TopList(NamedTuple):
    id: str
    title: str
    noun: str
    is_exact: bool
    is_spread: bool  # so thinly that no row stands out
    rows: list[tuple[Label, Talker]]


def render_page(recorder: Recorder, summary: Summary, names: Sequence[str]) -> str:
    series, events = recorder.fates, _spans(summary.events)
    while summary.end - summary.start >= WHOLE_SECONDS_FROM * SECOND and series.width < SECOND:
        series.widen()
    layers = {
        name: [count * SECOND / series.width for count in series.line(fate)] for name, fate in FATES.items()
    }
    attacks = [attack.to_json() for attack in summary.attacks]
    spans = [*_attack_spans(summary.attacks), *(span for span, _ in events if span.role == "defence")]
    given = {verdict for _, verdict in summary.outcomes}
    order = list(MEANINGS)
    rates = sorted(
        (rate for rate in recorder.rates if rate.peak), key=lambda rate: (order.index(rate.rule), rate.limit)
    )
    return html.render(
        "replay.html",
        summary=summary,
        recorder=recorder,
        second=SECOND,
        fates=FATES,
        title=_title(names),
        facts=_facts(summary),
        attacks=attacks,
        words=words,
        total_size=sum(summary.sizes.values()),
        bucket_seconds=series.width / SECOND,
        verdicts=stacked_chart(_buckets(series), layers, spans[:MARKED_SPANS]),
        rates=[_rate_card(recorder, rate) for rate in rates],
        unlimited=_unlimited(recorder, summary),
        rankings=_top_lists(recorder, summary),
        reasons=[REASONS[name] for name in summary.reasons],
        limiting_verdicts={verdict: word for verdict, word in LIMITING_VERDICTS.items() if verdict in given},
        events=events,
    )


def _title(names: Sequence[str]) -> str:
    more = f" and {len(names) - LISTED_FILES:,} more" if len(names) > LISTED_FILES else ""
    return ", ".join(printable(name, 80) for name in names[:LISTED_FILES]) + more


def _facts(summary: Summary) -> list[str]:
    if not summary.frames:
        return ["No frames"]
    return [
        f"{duration_text((summary.end - summary.start) / SECOND)} from {time_text(summary.start // SECOND)}",
        counted(summary.frames, "frame"),
        counted(summary.seen["dns_responses"], "DNS response"),
        counted(summary.seen["tcp_syns"], "TCP SYN"),
        *([f"Taken for the servers: {listed(summary.servers)}"] if summary.servers else []),
    ]


def _attack_spans(attacks: list[Attack]) -> list[Span]:
    return [
        Span("attack", each.name, each.target, round(each.started * SECOND), round(each.last_seen * SECOND))
        for attack in attacks
        for each in attack.named_vectors()
    ]


def _spans(events: Sequence[Event]) -> list[tuple[Span, str]]:
    """Each defence and notice from its start to its end, with its detail."""
    spans: list[tuple[Span, str]] = []
    under_way: dict[tuple[str, str, str], int] = {}
    for event in events:
        key = (event.what.partition("_")[0], event.kind, event.target)
        if event.what in ("notice", "fault"):
            spans.append((Span(*key, event.at, event.at), event.detail))
        elif event.what == "defence_on" and key not in under_way:
            under_way[key] = len(spans)
            spans.append((Span(*key, event.at, None), event.detail))
        elif event.what == "defence_off" and key in under_way:
            index = under_way.pop(key)
            spans[index] = spans[index][0]._replace(end=event.at), spans[index][1]
    return spans


def _buckets(series: Series) -> Buckets:
    return Buckets(series.first, series.width, series.used)


def _unlimited(recorder: Recorder, summary: Summary) -> list[str]:
    measured = {rate.rule for rate in recorder.rates}
    return [
        f"{name} ({summary.categories[name]:,})"
        for name, rule in CATEGORY_RULES.items()
        if summary.categories[name] and rule not in measured
    ]


def _rate_card(recorder: Recorder, rate: BusiestAccount) -> RateCard:
    who = []
    if rate.rule in (NETWORK_KEY, MEGABITS_KEY):
        who.append(prefix_text(rate.client, recorder.network_length(rate.client)))
    elif rate.rule in ("tcp.max_half_open", PACKETS_KEY):
        who.append(address_text(rate.client))
    elif rate.client != (0, 0):
        who.append(prefix_text(rate.client, recorder.prefix_length(rate.client)))
    if rate.subject:
        who.append(name_text(rate.subject))
    chart = limit_chart(_buckets(rate.series), rate.series.line(0), rate.limit, _buckets(recorder.fates).axis)
    return RateCard(rate.rule, MEANINGS[rate.rule], rate.peak, rate.limit, " ".join(who), chart)


def _top_lists(recorder: Recorder, summary: Summary) -> list[TopList]:
    names, noun = (
        (recorder.answered, "Responses") if recorder.answered.top(1) else (recorder.asked, "Queries")
    )
    lists = [
        _top_list("prefixes", "Top prefixes", "Packets", recorder.prefixes, partial(_prefix_label, summary)),
        _top_list("names", "Top names", noun, names, _name_label),
        _top_list("services", "Top services", "Packets", recorder.services, _service_label),
    ]
    return [each for each in lists if each.rows or each.is_spread]


def _top_list(
    name: str, title: str, noun: str, ranking: Ranking, label: Callable[[Talker], Label]
) -> TopList:
    top = ranking.top(LISTED_ROWS)
    if top and int(top[0].packets) < NOTABLE_SHARE * int(ranking.packets):
        return TopList(name, title, noun, ranking.is_exact, True, [])
    return TopList(name, title, noun, ranking.is_exact, False, [(label(row), row) for row in top])


def _prefix_label(summary: Summary, row: Talker) -> Label:
    """A prefix that our own responses flood has done nothing but have its addresses forged."""
    prefix = prefix_text(row.address, row.number)
    is_flooded = any(each.network == prefix and each.rule in REFLECTION_RULES for each in summary.heaviest)
    return prefix, "victim" if is_flooded and summary.attacks else ""


def _name_label(row: Talker) -> Label:
    if row.number == ONE_ANSWER:
        return "", "many names with one answer"
    if row.number == NO_SUCH_NAME:
        return f"*.{name_text(row.name).lstrip('.')}", "NXDOMAIN"
    return name_text(row.name), QUERY_TYPES.get(row.number, f"TYPE{row.number}")


def _service_label(row: Talker) -> Label:
    host = address_text(row.address)
    if not row.name:
        return host, ""
    return f"{host if is_ipv4(row.address) else f'[{host}]'}:{row.number}", row.name.decode()
