"""Rules in the making. A value gets in only if its key would accept it, so the result always loads."""

import math
from functools import cache
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from inline.rules.faults import SECRET_TEXT
from inline.rules.section import Section
from inline.text import printable
from inline.times import THOUSANDS

Table = dict[str, Any]


@cache
def _adapter(section: type[Section], key: str) -> TypeAdapter[Any]:
    field = section.model_fields[key]
    kind: Any = field.annotation
    return TypeAdapter(Annotated[kind, *field.metadata] if field.metadata else kind)


def fault_of(section: type[Section], key: str, value: Any) -> str:
    """Why that key of that table cannot hold the value; empty if it can."""
    try:
        _adapter(section, key).validate_python(value)
    except ValidationError as error:
        return error.errors()[0]["msg"].removeprefix("Value error, ")
    return ""


@cache
def _bounds(section: type[Section], key: str) -> tuple[int, int]:
    schema = _adapter(section, key).json_schema()
    schema = schema.get("anyOf", [schema])[0]
    return schema["minimum"], schema["maximum"]


class Draft:
    def __init__(self) -> None:
        self.tables: Table = {}
        self.warnings: list[str] = []

    def warn(self, where: str, message: str) -> None:
        self.warnings.append(printable(f"{where}: {message}", 500))

    def put(self, table: Table, section: type[Section], key: str, value: Any, where: str) -> bool:
        """Set the key, or warn. Says whether it now has this value."""
        if fault := fault_of(section, key, value):
            self.warn(where, f"not carried over: {key} {fault}")
        elif table.setdefault(key, value) != value:
            self.warn(where, f"not carried over: another entry has already set {key}")
        else:
            return True
        return False

    def extend(self, table: Table, section: type[Section], key: str, values: list[Any], where: str) -> None:
        """Add to a list those members that it can hold."""
        kept = dict.fromkeys(table.get(key, ()))
        for value in values:
            if fault := fault_of(section, key, [value]):
                shown = "an entry" if SECRET_TEXT.search(str(value)) else f'"{printable(str(value), 80)}"'
                self.warn(where, f"{shown} is not carried over: it {fault}")
            else:
                kept[value] = None
        table[key] = list(kept)

    def put_whole(self, table: Table, section: type[Section], key: str, written: Any, where: str) -> None:
        """Set the nearest whole number that the key allows. A small limit never becomes 0, which is none."""
        number = number_in(written)
        if number is None or number < 0:
            self.warn(where, f'not carried over: "{printable(str(written), 40)}" is not a number, 0 or more')
            return
        if THOUSANDS.fullmatch(str(written)):
            self.warn(where, f"{written} is read as {number:g}, with a decimal point")
        low, high = _bounds(section, key)
        if number == 0 < low:
            self.warn(where, f"not carried over: {key} cannot be 0, so it keeps its default")
            return
        nearest = min(max(math.floor(number + 0.5), low, int(number > 0)), high)
        if nearest != number:
            self.warn(where, f"{written} became {nearest}: {key} is a whole number from {low} to {high}")
        self.put(table, section, key, nearest, where)


def number_in(written: Any) -> float | None:
    try:
        number = float(written)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None
