"""Cuts a list into entries: the lines of plain text, the rows under a header, or the members of JSON."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from inline.decisions.lists.addresses import ADDRESS, ADDRESS_COLUMNS, HINT_OF_ADDRESS, is_address
from inline.decisions.table import MAX_BY_OPERATORS
from inline.text import printable

MAX_LINES = 4 * MAX_BY_OPERATORS
MAX_JSON_VALUES = 12 * MAX_BY_OPERATORS  # an export has ten for each decision
MAX_JSON_CONTAINERS = 3 * MAX_BY_OPERATORS
MOST_TITLES = 10
LONGEST_HEADER = 10_000
DELIMITERS = ",;\t|"
BARE_ADDRESS = re.compile(r"[0-9a-f.:/]{2,43}")
WORD_BREAK = re.compile(r"[ -]|(?<=[a-z])(?=[A-Z])")
JSON_DOCUMENT = re.compile(r"\s*(\{|\[(?![0-9a-fA-F]{0,4}:))")
# A host name or a mistyped address is a bad entry, even at the top.
NOT_A_TITLE = re.compile(r"[<{]|\W*$|[\w-]*[.:]\w\S*$|\d+\.\d+\.|[0-9a-fA-F]{1,4}:[0-9a-fA-F]")
SAYS_ALLOW = re.compile(
    r"(?i:allow|accept|permit|pass|white_?list|trust|except|exclude|exempt|nomatch)(?i:e?d|list|s)?(?![a-z])"
)
SAYS_REFUSE = re.compile(r"(?i:deny|denied|block|black_?list|ban|drop|reject)(?i:n?ed|list)?(?![a-z])")

Fields = dict[str, Any]


class ListEntry(NamedTuple):
    where: str
    content: str | Fields  # a line, or named fields
    keys: tuple[str, ...] = ()  # in JSON, those that lead to it, and the verdicts named on the way
    is_title: bool = False


def entries_of(text: str) -> Iterator[ListEntry]:
    """Raises ValueError if the list as a whole cannot be read."""
    if JSON_DOCUMENT.match(text) and not _is_json_lines(text):
        return _json_entries(text)
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"has over {MAX_LINES:,} lines")
    lines = text.split("\n")
    if len(lines) > MAX_BY_OPERATORS and len(set(filter(BARE_ADDRESS.fullmatch, lines))) > MAX_BY_OPERATORS:
        raise too_long()
    return _text_entries(lines)


def too_long() -> ValueError:
    return ValueError(f"holds over {MAX_BY_OPERATORS:,} addresses and networks")


def _text_entries(lines: list[str]) -> Iterator[ListEntry]:
    filled = ((number, line) for number, line in enumerate(lines, 1) if _is_filled(line))
    top = list(islice(filled, MOST_TITLES + 2))
    above, delimiter, names = _header([line for _, line in top])
    yield from (ListEntry(f"line {number}", line.strip(), is_title=True) for number, line in top[:above])
    if names:
        yield from _rows(lines, top[above][0], delimiter, names)
        return
    for number, line in chain(top[above:], filled):
        where = f"line {number}"
        yield from (
            _json_line(where, line) if line.lstrip().startswith("{") else [ListEntry(where, line.strip())]
        )


def _is_filled(line: str) -> bool:
    return bool(line.strip().strip(",\t|});")) and not line.lstrip().startswith(("#", ";", "//"))


def _rows(lines: list[str], header: int, delimiter: str, names: list[str]) -> Iterator[ListEntry]:
    """Strictly, or a quote that is left open would swallow the rows after it."""
    spaced = (line.rstrip() + "\n" for line in lines[header:])
    rows, where = csv.reader(spaced, delimiter=delimiter, skipinitialspace=True, strict=True), header + 1
    try:
        for cells in rows:
            if _is_filled("\t".join(cells)):
                cells += [""] * (len(names) - len(cells))
                yield ListEntry(f"line {where}", _fields(names, (" ".join(cell.split()) for cell in cells)))
            where = header + rows.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {where}: has a quote that does not end with its cell: {error}") from None


def _header(top: list[str]) -> tuple[int, str, list[str]]:
    """How many titles there are, and the delimiter and the names of the header under them, if any.

    A header names the addresses' column, or else stands right above the first row and has as many cells.
    """
    rows = (at for at, line in enumerate(top) if _has_address(line) or NOT_A_TITLE.match(line.strip()))
    titles = next(rows, 0)
    for at, line in enumerate(top[: MOST_TITLES + 1]):
        if is_address(line.strip("\"'")) or line.startswith("{") or len(line) > LONGEST_HEADER:
            break
        delimiter = max(DELIMITERS, key=line.count)
        names = list(map(_name, _cells(line, delimiter)))
        fits_rows = (
            at + 1 == titles and 1 < len(names) == len(_cells(top[titles], delimiter)) and any(names[1:])
        )
        if fits_rows or not (set(names).isdisjoint(ADDRESS_COLUMNS) or _has_address(line)):
            return at, delimiter, names
    return titles, "", []


def _has_address(line: str) -> bool:
    return bool(ADDRESS.search(line[:1000]))


def _name(written: str) -> str:
    return WORD_BREAK.sub("_", written).lower()


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return [line]


def _fields(names: Iterable[str], values: Iterable[Any]) -> Fields:
    """No value is lost: one whose name is missing or taken goes by its number."""
    fields: Fields = {}
    for number, (name, value) in enumerate(zip(chain(names, repeat("")), values, strict=False), 1):
        fields[name if name and name not in fields else f"column {number}"] = value
    return fields


def _is_json_lines(text: str) -> bool:
    """Whether an object ends with the first line, and more follows."""
    first, _, rest = text.lstrip().partition("\n")
    return first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip()[:1] not in ("", *"]},")


def _json_line(where: str, line: str) -> Iterator[ListEntry]:
    try:
        fields = _parse(line)
        if fields.get("type") != "metadata":
            yield from _search(fields, where, (), is_member=True)[0] or [ListEntry(where, fields)]
    except (ValueError, RecursionError):
        yield ListEntry(where, {"address": line})


def _json_entries(text: str) -> Iterator[ListEntry]:
    try:
        document = _parse(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"starts like JSON, but is not: {printable(str(error))}") from None
    if isinstance(document, dict):
        yield from _search(document, "", (), is_member=False)[0]
        return
    # A member of the outermost list must be an entry, unless it is a group that could hold some.
    for number, member in enumerate(document, 1):
        where, fields = f"entry {number}", member if isinstance(member, dict) else {"address": member}
        is_group = fields is member and any(isinstance(value, list) for value in fields.values())
        yield from _search(member, where, (), is_member=True)[0] or (
            [] if is_group else [ListEntry(where, fields)]
        )


def _parse(text: str) -> Any:
    if text.count(",") > MAX_JSON_VALUES or text.count("[") + text.count("{") > MAX_JSON_CONTAINERS:
        raise ValueError("is JSON with more values than the longest list could have")
    return json.loads(text)


def _search(
    value: Any, where: str, keys: tuple[str, ...], *, is_member: bool
) -> tuple[list[ListEntry], bool]:
    """The entries at any depth of a value, and whether they stand in a list.

    Where some do, the rest are taken for remarks about that list, such as the address of who asked for it.
    """
    if isinstance(value, list):
        return _search_list(value, where, keys, is_member), True
    if not isinstance(value, dict):
        return [ListEntry(where, {"address": value}, keys)] if is_address(value) else [], False
    if any(map(is_address, islice(value, 3))):
        return [_keyed(key, each, where, keys) for key, each in value.items()], True
    # The rest of one of CrowdSec's alerts only says why.
    if "scenario" in value and isinstance(value.get("decisions"), list):
        return _search_list(value["decisions"], f"{where}.decisions", keys, is_member=False), True
    fields = _fields(map(_name, value), value.values())
    is_named = any(is_address(fields.get(name)) for name in ADDRESS_COLUMNS)
    if is_named and is_member:
        return [ListEntry(where, fields, keys)], False
    words = {each.lower() for each in value.values() if isinstance(each, str)}
    verdicts = sorted(each for each in words if SAYS_ALLOW.fullmatch(each) or SAYS_REFUSE.fullmatch(each))
    inner = [
        _search(each, f"{where}.{printable(key, 60)}", (*keys, *verdicts, key), is_member=False)
        for key, each in value.items()
        if isinstance(each, dict | list)
    ]
    if listed := [entry for entries, is_listed in inner if is_listed for entry in entries]:
        if is_named and not where:
            raise ValueError(
                "has an address of its own and also a list of them; cut out the one that you mean"
            )
        return listed, True
    if any(map(is_address, fields.values())) or isinstance(fields.get("ip") or fields.get("cidr"), str):
        return [ListEntry(where or "line 1", fields, keys)], False
    return [entry for entries, _ in inner for entry in entries], False


def _keyed(address: str, about: Any, where: str, keys: tuple[str, ...]) -> ListEntry:
    fields = about if isinstance(about, dict) else {"": about}
    content = _fields(["address", *map(_name, fields)], [address, *fields.values()])
    return ListEntry(f"{where}.{printable(address, 60)}", content, keys)


def _search_list(members: list[Any], where: str, keys: tuple[str, ...], is_member: bool) -> list[ListEntry]:
    if not any(isinstance(each, dict | list) for each in members):
        if not HINT_OF_ADDRESS.search(" ".join(each for each in members if isinstance(each, str))):
            return []
        if is_member:  # a row of a table
            return [ListEntry(where, " ".join(map(str, members)), keys)]
    if len(members) > MAX_BY_OPERATORS:
        raise too_long()
    found: list[ListEntry] = []
    junk: list[ListEntry] = []
    for at, member in enumerate(members):
        entries = _search(member, f"{where}[{at}]", keys, is_member=True)[0]
        found += entries
        if isinstance(member, str) and not entries:
            junk.append(ListEntry(f"{where}[{at}]", {"address": member}, keys))
    return found and found + junk
