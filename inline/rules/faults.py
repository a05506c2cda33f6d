"""Turns a failed validation into lines that name the key, the value, what is allowed and the nearest key."""

import difflib
import json
import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from inline.rules.host import TABLES, HostRules
from inline.rules.section import Section
from inline.rules.values import GroupedNumber
from inline.text import printable

MAX_FAULTS = 20
SHOWN_MEMBERS = 40  # more than fit in a line
# An error shows no value of these keys, and no text that could be a URL, a login or a syslog tag.
SECRET_KEY = re.compile(
    r"secret|password|access_log|^(notify|decisions\.feed)(\[\d+])?($|\.(command|webhook|url))"
)
SECRET_TEXT = re.compile(r"://|@|tag=")
SHAPES = {
    "tuple_type": "must be a list in square brackets",
    "model_type": "must be a table",
    "dict_type": "must be a table",
    "missing": "is required",
}
Location = tuple[int | str, ...]


def describe(error: ValidationError, root: type[Section], source: str, document: Any = None) -> str:
    faults = error.errors(include_url=False)
    lines = [_naming_host(_line(fault, root), fault["loc"], document) for fault in faults[:MAX_FAULTS]]
    return listed(lines, len(faults), source)


def listed(lines: list[str], total: int, source: str) -> str:
    more = [f"and {total - MAX_FAULTS} more"] if total > MAX_FAULTS else []
    return "\n".join(f"{source}: {line}" for line in lines[:MAX_FAULTS] + more)


def _naming_host(line: str, location: Location, document: Any) -> str:
    """Among a thousand tables, a name is easier to find than a number."""
    match location:
        case ("host", int(index), *keys) if document and keys != ["name"]:
            table = document["host"][index]
            if isinstance(table, dict) and isinstance(name := table.get("name"), str):
                return f'host "{printable(name, 64)}": {line.partition("]")[2].lstrip(".: ")}'
    return line


def _line(fault: ErrorDetails, root: type[Section]) -> str:
    where, value = _dotted(fault["loc"]), fault["input"]
    if fault["type"] == "extra_forbidden":
        return f"{where}: unknown key; {_suggestion(fault['loc'], root)}"
    problem = SHAPES.get(fault["type"]) or printable(fault["msg"].removeprefix("Value error, "), 400)
    if fault["type"] == "tuple_type" and isinstance(value, dict):
        problem = f"must be a list; for a list of tables, write [[{where}]]"
    if not _may_be_shown(where, value):
        return f"{where or 'the top level'}: {problem}"
    is_grouped = isinstance(value, GroupedNumber)
    written = repr(value) if is_grouped else json.dumps(value, default=str, ensure_ascii=False)
    return f"{where} = {printable(written, 80)}: {problem}"


def _may_be_shown(where: str, value: Any) -> bool:
    if isinstance(value, list):
        return all(_may_be_shown(where, each) for each in value[:SHOWN_MEMBERS])
    return not (
        isinstance(value, dict | Section) or SECRET_KEY.search(where) or SECRET_TEXT.search(str(value))
    )


def _dotted(location: Location) -> str:
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location)
    return printable("".join(parts).removeprefix("."))


def _suggestion(location: Location, root: type[Section]) -> str:
    table = root
    for part in location[:-1]:
        if isinstance(part, str) and part in table.model_fields:
            table = next(_tables_in(table.model_fields[part].annotation), table)
    written = str(location[-1])[:100].lower()
    homes = [path or "the top level" for path, other in _all_tables(root) if written in other.key_names()]
    if table is HostRules and (keys := [f"{each}.{written}" for each in TABLES if f"[{each}]" in homes]):
        return f"write {' or '.join(keys)}"
    if homes and written not in table.key_names():
        return f"it belongs in {' or '.join(homes)}"
    if nearest := difflib.get_close_matches(written, table.key_names(), n=1):
        return f"did you mean {nearest[0]}?"
    return f"the keys here are {', '.join(table.key_names())}"


def _tables_in(annotation: Any) -> Iterator[type[Section]]:
    arguments = get_args(annotation)
    if not arguments and isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in arguments:
        yield from _tables_in(argument)


def _all_tables(table: type[Section], path: str = "") -> Iterator[tuple[str, type[Section]]]:
    yield path and f"[{path}]", table
    for name, field in table.model_fields.items():
        for inner in _tables_in(field.annotation):
            if inner is not HostRules:  # which repeats the keys of others
                yield from _all_tables(inner, f"{path}.{name}".removeprefix("."))
