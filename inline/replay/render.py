"""A replay's result as plain text."""

from collections.abc import Iterator

from inline.attacks import words
from inline.attacks.record import Json
from inline.columns import columns
from inline.engine.outcome import REASONS, VERDICTS
from inline.replay.compare import RulesComparison
from inline.replay.summary import Summary
from inline.replay.warnings import listed
from inline.text import counted, printable
from inline.units import SECOND, duration_text, time_text

LISTED_EVENTS = 10
LISTED_CLIENTS = 50
LISTED_PROTOCOLS = 8
SEEN = {
    "ip": "IP packets",
    "dns_queries": "DNS queries",
    "dns_responses": "DNS responses",
    "tcp": "TCP segments",
    "tcp_syns": "TCP SYNs",
}


def render(summary: Summary) -> str:
    parts = [
        _heading,
        _seen,
        _protocols,
        _verdicts,
        _reasons,
        _remarks,
        _attacks,
        _most_limited,
        _events,
        _advice,
    ]
    return "\n\n".join(text for part in parts if (text := "\n".join(part(summary))))


def render_comparison(comparison: RulesComparison, ours: str, theirs: str) -> str:
    differences = comparison.differences()
    if not differences:
        return f"{ours} and {theirs} treat every client alike."
    clients = ("" if comparison.complete else "more than ") + counted(len(differences), "client")
    totals = [[ours, *comparison.ours.verdicts], [theirs, *comparison.theirs.verdicts]]
    rows = [
        [
            difference.address,
            difference.packets,
            ", ".join(f"{count:,} {one} -> {other}" for one, other, count in difference.changes),
            ", ".join(difference.reasons),
        ]
        for difference in differences[:LISTED_CLIENTS]
    ]
    lines = [
        f"{ours} and {theirs} treat {clients} differently, in {counted(comparison.packets, 'packet')}.",
        "",
        *columns(["Rules", *(verdict.capitalize() for verdict in VERDICTS)], totals),
        "",
        *columns(["Client", "Packets", f"{ours} -> {theirs}", "Reasons"], rows),
    ]
    if len(differences) > LISTED_CLIENTS:
        lines.append(f"and {len(differences) - LISTED_CLIENTS:,} more, which --json lists")
    return "\n".join(lines)


def _heading(summary: Summary) -> Iterator[str]:
    length = duration_text((summary.end - summary.start) / SECOND)
    span = f" over {length}, from {time_text(summary.start // SECOND)}"
    yield counted(summary.frames, "frame") + (span if summary.frames else "")
    if summary.servers:
        yield f"The rules list no servers. Taken for them, from the traffic: {listed(summary.servers)}"


def _seen(summary: Summary) -> list[str]:
    rows: list[list[object]] = []
    for name, count in summary.seen.items():
        rows.append([SEEN[name], count])
        if name == "ip" and summary.incomplete_fragments:
            rows.append(["  fragments that never complete", summary.incomplete_fragments])
        if name == "dns_responses":
            rows += [[f"  {category}", count] for category, count in summary.categories.items() if count]
    return columns(["Seen", "Count"], rows)


def _protocols(summary: Summary) -> list[str]:
    rows = [
        [name, each["frames"], each["frames"] / summary.frames, each["bytes"]]
        for name, each in list(summary.protocols.items())[:LISTED_PROTOCOLS]
    ]
    return columns(["Protocol", "Frames", "Share", "Bytes"], rows)


def _verdicts(summary: Summary) -> list[str]:
    rows = [
        [verdict, count, count / max(summary.frames, 1), summary.sizes[verdict]]
        for verdict, count in summary.verdicts.items()
    ]
    return columns(["Verdict", "Frames", "Share", "Bytes"], rows)


def _reasons(summary: Summary) -> list[str]:
    shown = {"slip": "Slipped", "drop": "Dropped"} | ({"accept": "Reported"} if summary.reported else {})
    rows = [
        [reason, *(summary.outcomes.get((reason, verdict), 0) for verdict in shown), REASONS[reason].rule]
        for reason in summary.reasons
    ]
    return columns(["Reason", *shown.values(), "Rule"], rows)


def _remarks(summary: Summary) -> Iterator[str]:
    if summary.reported:
        yield f"Report-only let {counted(summary.reported, 'frame')} pass that the rules would limit."
    if summary.intercepted:
        yield (
            f"The server would not have to build {counted(summary.intercepted, 'limited DNS response')}:"
            " on a gateway the query gets the verdict."
        )
    if summary.delayed:
        yield (
            f"{counted(summary.delayed, 'dropped SYN')} would be delayed, not lost:"
            " the handshake completes in the capture, so the client is real and would try again."
        )


def _attacks(summary: Summary) -> Iterator[str]:
    for attack in summary.attacks[:LISTED_EVENTS]:
        yield from (printable(line, 400) for line in _attack(attack.to_json()))
    if len(summary.attacks) > LISTED_EVENTS:
        yield f"and {counted(len(summary.attacks) - LISTED_EVENTS, 'more attack')}, which --json lists"


def _attack(attack: Json) -> Iterator[str]:
    yield f"Attack: {attack['vector']} on {attack['target']}, from {time_text(attack['started'])}"
    yield f"  {words.figures(attack)}"
    if attack["detail"]:
        yield f"  {attack['detail']}"
    yield from (f"  Filter: {words.filter_text(each)}" for each in attack["filters"])


def _most_limited(summary: Summary) -> list[str]:
    rows = [
        [each.network, each.packets, each.peak_rate or None, each.limit or None, each.reason, each.subject]
        for each in summary.heaviest
    ]
    return columns(["Most limited", "Packets", "Peak/s", "Limit", "Reason", "Subject"], rows)


def _events(summary: Summary) -> Iterator[str]:
    """Attacks have a part of their own, with the times of their packets and not of their detection."""
    events = [event for event in summary.events if not event.what.startswith("attack")]
    rows = [
        [time_text(event.at // SECOND), event.what.replace("_", " "), event.kind, event.target, event.detail]
        for event in events[:LISTED_EVENTS]
    ]
    yield from columns(["Time", "Event", "Kind", "Target", "Detail"], rows)
    if len(events) > LISTED_EVENTS:
        yield f"and {len(events) - LISTED_EVENTS:,} more, which --json lists"


def _advice(summary: Summary) -> Iterator[str]:
    return (each.text for each in summary.advice)
