"""Writes a tuning into a rules file, and keeps everything else in that file as it was."""

import textwrap
from enum import Enum
from typing import Any, NamedTuple, cast

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT, Item, Table

from inline.errors import InlineError
from inline.rules import Rules, parse_rules
from inline.rules.section import Section
from inline.rules.tcp import written_ports
from inline.rules.values import network_text
from inline.tune.render import about_fit, findings, warnings
from inline.tune.tuner import Fit, Tuning

MARK = "#|"  # our own comments, which the next tuning replaces
WIDTH = 106
GUARDS = ("dns", "tcp", "floods")
TABLES = ("gateway", *GUARDS)
OPENING = f"Fitted by `inline tune`, which rewrites the lines that start with {MARK} and keeps all others."
NEW_FILE = (
    "# Count, and let everything pass. `inline run --report-only` does the same.\nreport_only = false\n"
)
METRICS = '\n# Uncomment for Prometheus metrics.\n# [metrics]\n# listen = "127.0.0.1:9153"\n'


class Entry(NamedTuple):
    table: str
    zone: int | None
    key: str
    value: Any
    notes: list[str]
    is_on: bool = True
    host: int | None = None


def write_rules(tuning: Tuning, original: str) -> str:
    text = "\n".join(line for line in original.split("\n") if not line.lstrip().startswith(MARK)).strip("\n")
    header = [OPENING, "", *findings(tuning)]
    if doubts := list(warnings(tuning)):
        header += ["", *doubts]
    try:
        body, rules = _with_tables(f"{text}\n" if text else NEW_FILE, tuning.rules)
        document, before = tomlkit.parse(body), parse_rules(body)
        entries = _entries(tuning, before)
        homeless = [line for entry in entries for line in _place(document, entry, tuning.rules)]
        body = tomlkit.dumps(document) + ("" if text else METRICS)
    except TOMLKitError as error:
        raise InlineError(f"the rules file cannot be rewritten in its present layout: {error}") from None
    # Editors look for a schema's name on the first line.
    first, body = body.split("\n", 1) if body.startswith("#:schema") else ("", body)
    result = (first and f"{first}\n") + _comment(header) + _comment(homeless) + "\n" + body.lstrip("\n")
    if parse_rules(result, "the tuned rules").model_dump() != rules.model_dump():
        raise InlineError("the rules file cannot be rewritten in its present layout; use [table] headers")
    return result


def _with_tables(text: str, rules: Rules) -> tuple[str, Rules]:
    """Adds a header for each table that is needed and has none. Where nothing dropped, nothing will."""
    present, before = tomlkit.parse(text), parse_rules(text)
    guards = [table for name in GUARDS if (table := getattr(before, name))]
    must_report = guards and all(map(before.only_reports, guards)) and not before.report_only
    for name in TABLES:
        if (table := getattr(rules, name)) and name not in present:
            text += f"\n[{name}]\n"
            if must_report and name in GUARDS:
                text += "report_only = true\n"
                rules = rules.but(**{name: table.but(report_only=True)})
    for host in rules.host[len(before.host) :]:
        addresses = _plain([network_text(each) for each in host.addresses])
        text += "\n[[host]]\n" + tomlkit.dumps({"name": host.name, "addresses": addresses})
    return text, rules


def _entries(tuning: Tuning, before: Rules) -> list[Entry]:
    entries = [
        Entry(
            table, None, key, _plain(written_ports(value) if (table, key) == ("tcp", "ports") else value), []
        )
        for (table, key), value in tuning.settings.items()
    ]
    entries += [
        Entry("dns", None, "exempt", _plain(host.changes("dns")["exempt"]), [], host=place)
        for place, host in enumerate(tuning.rules.host)
        if host.changes("dns").get("exempt") != before.host[place].changes("dns").get("exempt")
    ]
    fits = [fit for fit in tuning.fits if fit.place.host is None or fit.place.written(before) != fit.value]
    entries += [_entry_of(fit, tuning.rules) for fit in fits]
    return entries + [Entry("dns", zone, limit.key, 0, [], host=host) for limit, zone, host in tuning.spared]


def _entry_of(fit: Fit, rules: Rules) -> Entry:
    limit, notes = fit.place.limit, about_fit(fit, rules)
    if not fit.is_on:
        notes.append(f"Off, as {limit.catch}. --strict would set:" if limit.catch else "Off. This would fit:")
        notes.append(f"{limit.key} = {fit.value}")
    return Entry(limit.table, fit.place.zone, limit.key, fit.value, notes, fit.is_on, fit.place.host)


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if not isinstance(value, tuple | list):
        return value
    array = tomlkit.array()
    array.extend(each if isinstance(each, int) else str(each) for each in value)
    return array.multiline(len(array.as_string()) > WIDTH - 20)


def _place(document: tomlkit.TOMLDocument, entry: Entry, rules: Rules) -> list[str]:
    """Sets the key, with its notes above it. Returns the notes if its table has no room for comments."""
    if entry.host is not None:
        _place_at_host(cast(Any, document["host"])[entry.host], entry)
        return []
    table: Any = document[entry.table]
    if entry.zone is not None:
        table = table["zone"][entry.zone]
    spelling = next((key for key in table if key.replace("-", "_") == entry.key), None)
    home = table if entry.zone is not None else _headed(document, entry.table)
    if not isinstance(home, Table):
        if entry.is_on:
            table[spelling or entry.key] = entry.value
        return ["", f"{entry.table}.{entry.key}", *entry.notes] if entry.notes else []
    if spelling is None:
        _append(home, entry, getattr(rules, entry.table))
        return []
    if entry.is_on:
        home[spelling] = entry.value
    trivia = next(item for key, item in home.value.body if key and key.key == spelling).trivia
    trivia.indent = _comment(entry.notes, trivia.indent) + trivia.indent
    return []


def _place_at_host(host: Any, entry: Entry) -> None:
    """A new key is dotted, unless the host has braces or a header for its table."""
    own = host.get(entry.table, {})
    spelling = next((key for key in own if key.replace("-", "_") == entry.key), None)
    keys = [(key, item) for key, item in host.value.body if key]
    if (
        spelling
        or not isinstance(host, Table)
        or any(key.key == entry.table and not key.is_dotted() for key, _ in keys)
    ):
        host.setdefault(entry.table, {})[spelling or entry.key] = entry.value
    else:
        line = f"{entry.table}.{tomlkit.dumps({entry.key: entry.value})}"
        next(item for key, item in keys if key.key == "addresses").trivia.trail += line


def _headed(document: tomlkit.TOMLDocument, name: str) -> Table | None:
    """The part of a table that stands under its own [header], rather than in dotted keys or braces."""
    for key, item in document.body:
        if key and key.key == name and isinstance(item, Table) and not item.is_super_table():
            return item
    return None


def _append(table: Table, entry: Entry, section: Section) -> None:
    """After the last key, because the comments that end a table are usually about the next one."""
    keys = [item for key, item in table.value.body if key and not isinstance(item, Table | AoT)]
    last: Item = keys[-1] if keys else table
    meaning = (type(section).model_fields[entry.key].description or "").split(" Default:")[0]
    if not entry.is_on:
        last.trivia.trail += _comment(["", meaning, *entry.notes])
        return
    # What a key means stays true, so that comment is not marked as ours.
    last.trivia.trail += "\n" * bool(entry.notes) + _comment([meaning], mark="#") + _comment(entry.notes)
    last.trivia.trail += tomlkit.dumps({entry.key: entry.value})


def _comment(paragraphs: list[str], indent: str = "", mark: str = MARK) -> str:
    lines = [
        line
        for paragraph in paragraphs
        for line in ([paragraph] if paragraph[:1] in ("", " ") else _wrapped(paragraph))
    ]
    return "".join(f"{indent}{mark} {line}".rstrip() + "\n" for line in lines)


def _wrapped(paragraph: str) -> list[str]:
    return textwrap.wrap(
        paragraph, WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
