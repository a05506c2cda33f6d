"""Cuts a list into entries: the lines of plain text, the rows under a header, or the members of JSON."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from inline.decisions.lists import addresses
from inline.decisions.lists.addresses import ADDRESS_COLUMNS, COMMENT, HINT_OF_ADDRESS, is_address
from inline.decisions.table import MAX_BY_OPERATORS
from inline.text import printable

MAX_LINES = 4 * MAX_BY_OPERATORS
MAX_JSON_VALUES = 12 * MAX_BY_OPERATORS  # an export has ten for each decision
MAX_JSON_CONTAINERS = 3 * MAX_BY_OPERATORS
MOST_TITLES = 10
MOST_LINES_IN_ROW = 100
LONGEST_HEADER = 10_000
DELIMITERS = ",;\t|"
TYPE_COLUMNS = ("type", "action")
DURATION_COLUMNS = ("duration", "expiration")
BARE_ADDRESS = re.compile(r"[0-9a-f.:/]{2,43}")
JSON_DOCUMENT = re.compile(r"\s*[\[{]")
# A host name or a mistyped address is a bad entry, even at the top.
NOT_A_TITLE = re.compile(r"[<{]|\W*$|[\w-]*[.:]\w\S*$|\d+\.\d+\.|[0-9a-fA-F]{1,4}:[0-9a-fA-F]")

Fields = dict[str, Any]


class Entry(NamedTuple):
    where: str
    content: str | Fields  # a line, or named fields
    labels: tuple[str, ...] = ()  # the keys that lead to it in JSON, and the types named on the way
    is_title: bool = False


def entries_of(text: str) -> Iterator[Entry]:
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


def _text_entries(lines: list[str]) -> Iterator[Entry]:
    filled = (
        (number, line)
        for number, line in enumerate(lines, 1)
        if (stripped := line.strip()).strip(",\t|});") and not COMMENT.match(stripped)
    )
    top = list(islice(filled, MOST_TITLES + 2))
    above, delimiter, names = _header([line.strip() for _, line in top])
    if names and delimiter == "\t":  # only here can a line begin with an empty cell that looks like space
        names = _names(top[above][1], delimiter)
    yield from (Entry(f"line {number}", line.strip(), is_title=True) for number, line in top[:above])
    row_end = 0
    for number, line in chain(top[above + bool(names) :], filled):
        if number <= row_end:
            continue
        where = f"line {number}"
        if names:
            row_end = number - 1 + _lines_in_row(lines, number - 1, delimiter)
            row = " ".join(part.rstrip("\r") for part in lines[number - 1 : row_end])
            yield Entry(where, dict(zip(names, _cells(row, delimiter, len(names)), strict=False)))
        elif line.lstrip().startswith("{"):
            yield from _json_line(where, line)
        else:
            yield Entry(where, line.strip())


def _lines_in_row(lines: list[str], start: int, delimiter: str) -> int:
    """A cell in quotes may hold line breaks. A quote that is never properly closed ends with its line."""
    if delimiter == " " or lines[start].count('"') % 2 == 0:
        return 1
    following = lines[start : start + MOST_LINES_IN_ROW]
    rows = csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        next(rows)
    except csv.Error:
        return 1
    return rows.line_num


def _header(top: list[str]) -> tuple[int, str, list[str]]:
    """How many titles there are, and the delimiter and the names of the header under them, if any."""
    titles = next((at for at, line in enumerate(top) if _has_address(line) or NOT_A_TITLE.match(line)), 0)
    best: tuple[int, str, list[str]] = (titles, "", [])
    most = 0
    for at, line in enumerate(top[: MOST_TITLES + 1]):
        if is_address(line.strip("\"'")) or line.startswith("{") or len(line) > LONGEST_HEADER:
            break
        if _has_address(line):
            continue
        delimiter = max(DELIMITERS, key=line.count)
        names = _names(line, delimiter)
        if len(names) == 1 and _known(words := _names(line, " ")) > 1 and names[0] not in ADDRESS_COLUMNS:
            delimiter, names = " ", words
        if len(names) == 1 and names[0] not in ADDRESS_COLUMNS:
            continue
        fits_rows = at + 1 == titles and len(names) == len(_cells(top[titles], delimiter)) and all(names)
        if (known := _known(names) + fits_rows) >= max(most, 1) and (at < titles or _known(names)):
            best, most = (at, delimiter, names), known
    return best


def _has_address(line: str) -> bool:
    return bool(HINT_OF_ADDRESS.search(line)) and bool(addresses.STARTS_LIKE_ADDRESS.search(line[:1000]))


def _known(names: list[str]) -> int:
    ends = all(any(map(end.match, names)) for end in (addresses.FIRST_COLUMN, addresses.LAST_COLUMN))
    lengths = any(map(addresses.is_length_column, names))
    return len({*ADDRESS_COLUMNS, *TYPE_COLUMNS, *DURATION_COLUMNS} & set(names)) + 2 * ends + lengths


def _names(line: str, delimiter: str) -> list[str]:
    return [_name(cell) for cell in _cells(line, delimiter)]


def _name(written: str) -> str:
    return written.lower().replace(" ", "_").replace("-", "_")


def _cells(line: str, delimiter: str, most: int = 0) -> list[str]:
    if delimiter == " ":
        return line.strip().split(None, most - 1)
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return [line]


def _is_json_lines(text: str) -> bool:
    """Whether an object ends with the first line, and more follows."""
    first, _, rest = text.lstrip().partition("\n")
    return first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip()[:1] not in ("", *"]},")


def _json_line(where: str, line: str) -> Iterator[Entry]:
    try:
        fields = _parse(line)
        if fields.get("type") != "metadata":
            yield from _search(fields, where, (), is_member=True)[0] or [Entry(where, fields)]
    except (ValueError, RecursionError):
        yield Entry(where, {"address": line})


def _json_entries(text: str) -> Iterator[Entry]:
    try:
        document = _parse(text)
        if isinstance(document, dict):
            return iter(_search(document, "", (), is_member=False)[0])
    except RecursionError:
        raise ValueError("starts like JSON, but is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"starts like JSON, but is not: {printable(str(error))}") from None
    return _top_members(document)


def _top_members(members: list[Any]) -> Iterator[Entry]:
    """A member of the outermost list must be an entry, unless it is a group that could hold some."""
    for number, member in enumerate(members, 1):
        where = f"entry {number}"
        if found := _search(member, where, (), is_member=True)[0]:
            yield from found
        elif not isinstance(member, dict):
            yield Entry(where, {"address": member})
        elif not any(isinstance(value, list) for value in member.values()):
            yield Entry(where, member)


def _parse(text: str) -> Any:
    if text.count(",") > MAX_JSON_VALUES or text.count("[") + text.count("{") > MAX_JSON_CONTAINERS:
        raise ValueError("is JSON with more values than the longest list could have")
    return json.loads(text)


def _search(value: Any, where: str, labels: tuple[str, ...], *, is_member: bool) -> tuple[list[Entry], bool]:
    """The entries at any depth of a value, and whether they stand in a list.

    Where some do, the rest are taken for remarks about that list, such as the address of who asked for it.
    """
    if isinstance(value, list):
        return _search_list(value, where, labels, is_member), True
    if not isinstance(value, dict):
        return [Entry(where, {"address": value}, labels)] if is_address(value) else [], False
    if any(map(is_address, islice(value, 3))):
        return [Entry(f"{where}.{printable(key, 60)}", {"address": key}, labels) for key in value], True
    fields = {_name(key): each for key, each in value.items()}
    is_named = any(is_address(fields.get(name)) for name in ADDRESS_COLUMNS)
    if is_named and is_member:
        return [Entry(where, fields, labels)], False
    types = tuple(each for name in TYPE_COLUMNS if isinstance(each := fields.get(name), str))
    inner = [
        _search(each, f"{where}.{printable(key, 60)}", (*labels, *types, key), is_member=False)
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
        return [Entry(where or "line 1", fields, labels)], False
    return [entry for entries, _ in inner for entry in entries], False


def _search_list(members: list[Any], where: str, labels: tuple[str, ...], is_member: bool) -> list[Entry]:
    if not any(isinstance(each, dict | list) for each in members):
        if not HINT_OF_ADDRESS.search(" ".join(each for each in members if isinstance(each, str))):
            return []
        if is_member:  # a row of a table
            return [Entry(where, " ".join(map(str, members)), labels)]
    if len(members) > MAX_BY_OPERATORS:
        raise too_long()
    found: list[Entry] = []
    junk: list[Entry] = []
    for at, member in enumerate(members):
        entries = _search(member, f"{where}[{at}]", labels, is_member=True)[0]
        found += entries
        if isinstance(member, str) and not entries:
            junk.append(Entry(f"{where}[{at}]", {"address": member}, labels))
    return found and found + junk
