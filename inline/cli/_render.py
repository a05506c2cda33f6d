"""The answer of `status`, as lines for a person."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from inline.attacks import words
from inline.filters.lines import filter_lines
from inline.text import printable
from inline.top.attention import attention
from inline.units import duration_text, time_text

Json = dict[str, Any]
HEADING_WIDTH = 11
MAX_LISTED = 10


def status_lines(status: Json, now: float) -> Iterator[str]:
    yield f"Inline {status['version']}, process {status['pid']}, up {duration_text(status['uptime_seconds'])}"
    blocks = {
        "FAULTS": [_fault(each, now) for each in status["faults"]],
        "ATTENTION": attention(status),
        "Attacks": first_few(list(map(_attack, status["attacks"]))) or ["none"],
        "Mode": _mode(status),
        "Rules": _rules(status["rules"], now),
        "Packets": _packets(status),
        "Unjudged": _unjudged(status),
        "Reasons": [f"{reason} {count:,}" for reason, count in status["reasons"].items()],
        "Defences": first_few([defence_text(each, now) for each in status["defences"]]),
        "Filters": first_few(filter_lines(status["filters"], now)),
        "Tables": _tables(status["tables"]),
        "Workers": map(_worker, status["workers"]),
        "Firewall": _firewall(status["firewall"]),
        "Fast path": _fast_path(status["fast_path"]) if status.get("fast_path") else [],
        "XDP": _xdp(status["xdp"]) if status.get("xdp") else [],
        "Decisions": _decisions(status["decisions"]),
        "Notify": map(_receiver, status["notify"]),
        "Web": _web(status["web"]) if status["web"] else [],
        "Page": [page["url"]] if (page := status.get("dashboard")) and not page["problem"] else [],
    }
    yield from headed(blocks)


def headed(blocks: Mapping[str, Iterable[str]]) -> Iterator[str]:
    for heading, lines in blocks.items():
        for index, line in enumerate(lines):
            yield f"{'' if index else heading:{HEADING_WIDTH}}{printable(line, 400)}"


def _mode(status: Json) -> Iterator[str]:
    modes = status["modes"] if status["mode"] == "mixed" else {"": status["mode"]}
    said = ", ".join(f"{name} {mode.replace('_', ' ')}".strip() for name, mode in modes.items())
    yield f"{said}; fails {'open' if status['fail_open'] else 'closed'}"
    for mode, names in status.get("host_modes", {}).items():
        if names and mode != status["mode"]:
            more = f" and {len(names) - MAX_LISTED:,} more" * (len(names) > MAX_LISTED)
            yield f"{mode.replace('_', ' ')} at {', '.join(names[:MAX_LISTED])}{more}"


def _rules(rules: Json, now: float) -> Iterator[str]:
    yield f"{rules['version']} from {rules['file']}, read {duration_text(now - rules['loaded'])} ago"


def _packets(status: Json) -> Iterator[str]:
    for verdict, count in status["verdicts"].items():
        yield f"{verdict:6} {status['rates'][verdict]:>9,.0f}/s {count:>15,} in all"
    if status["dropped_by_kernel"]:
        yield f"the kernel made {status['dropped_by_kernel']:,} of those drops, with no worker's help"
    if intercepted := status.get("intercepted"):
        yield f"{intercepted:,} of the drops and slips were DNS queries, so the server had no work with them"
    if status["would_drop"]:
        rate, count = status["rates"]["would_drop"], status["would_drop"]
        yield f"would drop {rate:,.0f}/s, {count:,} in all, which report-only accepted"


def _unjudged(status: Json) -> Iterator[str]:
    rate = f", now {rate:,.0f}/s" if (rate := status["rates"]["unjudged"]) else ""
    yield f"{status['unjudged']['passed']:,} passed, {status['unjudged']['dropped']:,} dropped{rate}"


def _fault(fault: Json, now: float) -> str:
    return f"{fault['kind']}, {duration_text(now - fault['since'])} ago: {fault['detail']}"


def _attack(attack: Json) -> str:
    detail = f"; {attack['detail']}" if attack["detail"] else ""
    return f"{words.title(attack)} for {words.figures(attack)}{detail}"


def defence_text(event: Json, now: float) -> str:
    detail = f": {event['detail']}" if event["detail"] else ""
    length = duration_text(now - event["since"])
    return f"{event['kind']} on {event['target'] or 'the gateway'} for {length}{detail}"


def first_few(lines: list[str]) -> list[str]:
    return lines[:MAX_LISTED] + [f"and {len(lines) - MAX_LISTED} more; see --json"] * (
        len(lines) > MAX_LISTED
    )


def _receiver(receiver: Json) -> str:
    others = ("waiting", "retried", "failed", "overflowed", "held_back")
    counts = [f"{receiver[name]:,} {name.replace('_', ' ')}" for name in others if receiver[name]]
    return ", ".join([f"{receiver['number']} by {receiver['method']}: {receiver['sent']:,} sent", *counts])


def _tables(tables: Json) -> Iterator[str]:
    used = {name: table for name, table in sorted(tables.items()) if table["entries"] or table["evictions"]}
    for name, table in used.items():
        evicted = f", {table['evictions']:,} evicted" if table["evictions"] else ""
        yield f"{name} {table['entries']:,} of {table['capacity']:,}{evicted}"
    if len(used) < len(tables):
        yield "the others are empty" if used else "all empty"


def _worker(worker: Json) -> str:
    state = f"process {worker['pid']}" if worker["pid"] else "DOWN"
    restarts = f", restarts {worker['restarts']}" if worker["restarts"] else ""
    return f"{worker['name']} {state}, queue {worker['queue']}, {worker['waiting']:,} waiting{restarts}"


def _firewall(firewall: Json) -> Iterator[str]:
    state = "in place" if firewall["intact"] else "DAMAGED"
    yield state + (f", repairs {firewall['repairs']}" if firewall["repairs"] else "")
    yield from firewall.get("gaps", ())  # a daemon from before an upgrade has none


def _xdp(xdp: Json) -> Iterator[str]:
    for each in xdp["interfaces"]:
        if each["mode"]:
            why = f": {why}" if (why := each.get("why_generic")) else ""
            yield f"on {each['name']}, in {each['mode']} mode{why}"


def _fast_path(fast_path: Json) -> Iterator[str]:
    yield from fast_path["problems"]
    if names := fast_path["interfaces"]:
        yield f"on {', '.join(names)}, at tc"
    if dropped := [f"{reason} {count:,}" for reason, count in fast_path["dropped"].items() if count]:
        yield f"dropped: {', '.join(dropped)}"


def _decisions(decisions: Json) -> Iterator[str]:
    yield ", ".join(f"{count:,} {kind}" for kind, count in decisions["in_force"].items() if count) or "none"
    if decisions["loading"]:
        yield "the stored ones are still being loaded"
    for feed in decisions["feeds"]:
        yield from _feed(feed)
    if decisions["kafka"]:
        yield _kafka(decisions["kafka"])


def _feed(feed: Json) -> Iterator[str]:
    if feed["refreshed"]:
        yield f"feed {feed['name']}: {feed['entries']:,} listed, as of {time_text(feed['refreshed'])}"
    elif not feed["fault"]:
        yield f"feed {feed['name']}: being fetched"
    yield from (f"feed {feed['name']} skips {entry}" for entry in feed["skipped"])


def _kafka(kafka: Json) -> str:
    state = (
        "NOT CONNECTED" if not kafka["connected"] else "connected" if kafka["caught_up"] else "catching up"
    )
    fault = (
        f"; last fault: {kafka['last_fault']}" if kafka["last_fault"] and not kafka["topic_faults"] else ""
    )
    return f"Kafka, as {kafka['name']}: {state}, {kafka['unsent']:,} unsent{fault}"


def _web(web: Json) -> Iterator[str]:
    restarts = f", restarts {web['restarts']}" if web["restarts"] else ""
    state = f"process {web['pid']}" if web["up"] else "DOWN"
    yield f"gate on {web['listen']}, {state}{restarts}"
    if web["requests"]:
        yield ", ".join(f"{reason} {count:,}" for reason, count in web["requests"].items())
    for each in web.get("challenged", ()):
        why = f"by hand, until {each['until']}" if each["until"] else "for a flood"
        yield f"challenging {each['site']} {why}"
    if log := web["access_log"]:
        names = ("lines", "junk", "matches", *(name for name in ("refused", "lost") if log.get(name)))
        counts = ", ".join(f"{log[name]:,} {name}" for name in names)
        yield f"{log['path']}: {counts}"
