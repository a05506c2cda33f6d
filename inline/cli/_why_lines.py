"""The answer of `why`, as lines for a person."""

from collections import Counter
from collections.abc import Iterable, Iterator

from inline.attacks import words
from inline.attacks.drops import HOUR
from inline.attacks.record import Json
from inline.cli._render import defence_text, first_few
from inline.columns import columns
from inline.filters.lines import filter_lines
from inline.text import counted, printable
from inline.units import duration_text, time_text

FATES = {"drop": "dropped", "slip": "slipped", "accept": "only reported"}
MAX_ROWS = 24
# What the kernel drops for this reason is counted by the flood guard only where it is sampled.
SAMPLED = "flood_filter"


def why_lines(why: Json, now: float) -> Iterator[str]:
    is_server = why["protected"] or why["attacks"] or why["drops"]
    yield from _decisions(why)
    if is_server:
        yield from _drops(why)
        yield (
            "Attacks on it, latest first:"
            if why["attacks"]
            else "No attack on it is on record for that time."
        )
        yield from _indented(line for each in why["attacks"] for line in _attack(each))
    it = "Its first address" if "/" in why["address"] else "It"
    if why["limited"]:
        yield f"{it} was limited{' as a client' if is_server else ''}, latest first:"
        yield from _indented(line for episode in why["limited"] for line in _episode(episode, now))
    elif not is_server:
        yield f"{it} has no record of being limited since {time_text(why['since'])}."
    if why["defences"]:
        yield "Its clients meet these defences now:"
        yield from _indented(first_few([defence_text(each, now) for each in why["defences"]]))
    if why["filters"]:
        yield "These filters can drop its packets now:"
        yield from _indented(first_few(filter_lines(why["filters"], now)))
    if not is_server:
        yield from _doubts(why, now)
    if why["silent_workers"]:
        yield f"This may be incomplete: {', '.join(why['silent_workers'])} did not answer."


def _decisions(why: Json) -> Iterator[str]:
    if not why["is_running"]:
        yield f"Inline is not running, so this is only what it had saved about {why['address']}."
        return
    role = " is a protected host, and" if why["host"] else " is a protected server, and" * why["protected"]
    yield f"{why['address']}{role} has {'these decisions:' if why['decisions'] else 'no decision.'}"
    for each in why["decisions"]:
        site = f" on {each['site']}" if each.get("site") else ""
        until = f" until {each['expires']}" if each["expires"] else ""
        reason = f": {each['reason']}" if each["reason"] else ""
        yield from _indented(
            [f"{each['type']} {each['address']}{site}{until}, from {each['origin']}{reason}"]
        )


def _drops(why: Json) -> Iterator[str]:
    drops, start = why["drops"], why["since"] // HOUR * HOUR
    totals = Counter[str]()
    for each in drops:
        totals[each["verdict"]] += each["packets"]
    said = [f"{FATES[each]} {counted(totals[each], 'packet')}" for each in ("drop", "slip") if totals[each]]
    nothing = "counted no drop for it alone" if why["shared_drops"] else "dropped nothing"
    yield f"Since {time_text(start)}, Inline {' and '.join(said) + ' of its traffic' if said else nothing}."
    if totals["accept"]:
        yield f"Report-only let {counted(totals['accept'], 'packet')} pass that it would have limited."
    if drops:
        rows = [
            (time_text(each["hour"]), f"{each['packets']:,}", FATES[each["verdict"]], each["reason"])
            for each in drops
        ]
        yield from _indented(columns(("Hour", "Packets", "Fate", "Reason"), rows[-MAX_ROWS:]))
        if len(rows) > MAX_ROWS:
            yield f"  and {len(rows) - MAX_ROWS:,} earlier; see --json"
        yield from _indented(dict.fromkeys(f"{each['reason']}: {each['meaning']}" for each in drops))
    if why["shared_drops"]:
        yield "These were counted for many addresses together, so some of its packets may be among them:"
        yield from _indented(
            f"{hours}: {FATES[each['verdict']]}, {each['reason']}. {each['meaning']}"
            for each, hours in _by_reason(why)
        )
    if why["kept_since"] and why["kept_since"] > start:
        yield f"The oldest drops on record are from {time_text(why['kept_since'])}."


def _doubts(why: Json, now: float) -> Iterator[str]:
    """The ways in which a client can have been limited and have no episode."""
    if why["remembered_since"] > why["since"]:
        yield f"Of the time before {time_text(why['remembered_since'])}, only the heaviest records are kept."
    if why["evicted_until"]:
        ago = duration_text(now - why["evicted_until"])
        yield f"Its own may be missing: records as recent as {ago} ago were evicted to make room."
    if why["shared_drops"]:
        yield "The kernel keeps no record of whose packets it drops. If it sent any in these hours:"
        yield from _indented(
            f"{hours}: they may have been {each['effect']}, by {each['reason']}."
            for each, hours in _by_reason(why)
        )


def _by_reason(why: Json) -> Iterator[tuple[Json, str]]:
    """One of each kind of shared drops, with the hours that had any."""
    kinds: dict[tuple[bool, str], list[Json]] = {}
    for each in why["shared_drops"]:
        kinds.setdefault((each["verdict"] == "accept", each["reason"]), []).append(each)
    for rows in kinds.values():
        first, last, count = rows[0]["hour"], rows[-1]["hour"], len({each["hour"] for each in rows})
        span = f"{time_text(first)} to {time_text(last + HOUR)}"
        yield rows[0], span if last - first < count * HOUR else f"in {count:,} of the hours from {span}"


def _attack(attack: Json) -> Iterator[str]:
    when = f"{time_text(attack['started'])}, {'under way' if attack['ended'] is None else 'over'}"
    if attack["is_shared"]:
        yield f"{when}: {attack['vector']} for {words.length(attack)}, as part of a wider attack"
        return
    yield f"{when}: {words.title(attack)} for {words.figures(attack)} [{attack['id']}]"
    yield from (f"  {line}" for line in words.health(attack))


def _episode(episode: Json, now: float) -> Iterator[str]:
    start = time_text(episode["first"])
    length, ago = duration_text(episode["last"] - episode["first"]), duration_text(now - episode["last"])
    subject = f" for {episode['subject']}" if episode["subject"] else ""
    yield f"{start}, for {length}, last {ago} ago: {episode['network']}{subject}"
    packets = "At least " * (episode["reason"] == SAMPLED) + counted(episode["packets"], "packet")
    rule = episode["rule"] or episode["reason"]
    done = f"limited by {rule}, and {episode['effect']}"
    done = done if episode["enforced"] else f"would have been limited (report only) by {rule}"
    yield f"  {packets} {done}. {episode['meaning']}"
    if episode["limit"]:
        yield f"  Measured {episode['peak_rate']:,} at its peak, against a limit of {episode['limit']:,}."


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return ("  " + printable(line, 400) for line in lines)
