"""Reads lists of addresses as publishers ship them, and what `inline decisions export` writes."""

import csv
import ipaddress
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from inline.decisions.model import Decision
from inline.decisions.prefix import Prefix
from inline.errors import BadInputError
from inline.rules.values import parse_duration
from inline.text import printable

COMMENT = re.compile(r"#|;|//")
SEPARATORS = re.compile(r"""[\s,|"']+""")
NOT_IN_AN_ADDRESS = re.compile(r"[^0-9a-fA-F.:/]|//")
DASH = re.compile(r"\s*[-\u2013]\s*")
LOOKS_LIKE_ADDRESS = re.compile(r"\d+(\.\d+){3}|[0-9a-fA-F:]{0,40}::|([0-9a-fA-F]+:){7}")
ADDRESS_COLUMNS = ("address", "ip", "ip_address", "cidr", "network", "range", "value", "dst_ip")
CROWDSEC_TYPES = {"ban": "block", "captcha": "challenge"}

Entries = Iterator[tuple[str, str | dict[str, Any]]]  # where each is, and its line or its fields


@dataclass
class AddressList:
    decisions: list[Decision] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def read_list(text: str, source: str, template: Decision) -> AddressList:
    """The `template` has all but the address. A line's own comment stands in for a missing reason."""
    found = AddressList()
    for where, entry in _entries(text, source):
        try:
            found.decisions += (
                _from_line(entry, template) if isinstance(entry, str) else _from_fields(entry, template)
            )
        except ValueError as error:
            found.faults.append(f"{source}: {where}: {error}")
    return found


def _entries(text: str, source: str) -> Entries:
    if text.lstrip().startswith("["):
        yield from _json_array(text, source)
        return
    columns: list[str] = []
    delimiter, is_first = ",", True
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line.strip(",\t") or COMMENT.match(line):
            continue
        if is_first:
            is_first = False
            delimiter = max(",;\t|", key=line.count)
            names = [cell.lower().replace(" ", "_") for cell in _cells(line, delimiter)]
            if set(names) & set(ADDRESS_COLUMNS):
                columns = names
                continue
        if columns:
            yield f"line {number}", dict(zip(columns, _cells(line, delimiter), strict=False))
        else:
            yield f"line {number}", line


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return [line]


def _json_array(text: str, source: str) -> Entries:
    try:
        items = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{source}: starts like JSON, but is not: {printable(str(error))}") from None
    for number, item in enumerate(items, 1):
        yield f"entry {number}", item if isinstance(item, dict) else {"address": item}


def _from_line(line: str, template: Decision) -> list[Decision]:
    if line.startswith("{"):
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            raise ValueError("is neither an address nor a whole JSON object") from None
        return [] if fields.get("type") == "metadata" else _from_fields(fields, template)
    if not NOT_IN_AN_ADDRESS.search(line):
        return [Decision(Prefix.parse(line), *template[1:])]
    written, *comment = COMMENT.split(line, 1)
    if comment and LOOKS_LIKE_ADDRESS.match(comment[0]) and line[len(written)] == ";":
        written, comment = line.partition("#")[0].replace(";", ","), []
    addresses = _addresses(written)
    if comment and not template.reason:
        template = template._replace(address=addresses[0], reason=comment[0].strip()).checked()
    return [Decision(address, *template[1:]) for address in addresses]


def _from_fields(fields: dict[str, Any], template: Decision) -> list[Decision]:
    if fields.get("expires") and fields.get("origin"):
        return [Decision.from_json(fields)]
    written = next((fields[name] for name in ADDRESS_COLUMNS if fields.get(name)), None)
    if not isinstance(written, str):
        raise ValueError("has no address")
    kind = str(fields.get("type") or template.type).lower()
    duration = fields.get("duration")
    return [
        Decision.make(
            address,
            CROWDSEC_TYPES.get(kind, kind),
            now=template.created,
            seconds=parse_duration(str(duration)) if duration else template.expires - template.created,
            origin=template.origin,
            reason=template.reason or str(fields.get("reason") or fields.get("sblid") or ""),
            site=str(fields.get("site") or template.site),
        )
        for address in _addresses(written)
    ]


def _addresses(written: str) -> list[Prefix]:
    """One or more addresses, networks or ranges. Other columns, such as scores, may follow."""
    try:
        return [Prefix.parse(written.strip())]
    except ValueError:
        first, *rest = [word for word in SEPARATORS.split(DASH.sub("-", written)) if word] or [""]
    others = [word for word in rest if LOOKS_LIKE_ADDRESS.match(word)]
    if len(others) == 1 and others[0].startswith("255."):
        return [Prefix.parse(f"{first}/{others[0]}")]
    if len(others) == 1 and len(rest) > 1 and rest[0] == others[0] and rest[1].isdecimal():
        return _range(f"{first}-{rest[0]}")  # DShield's columns: first, last and prefix length
    if len(others) < len(rest):
        if rest[0] in others:
            raise ValueError(
                "starts with two addresses among other columns; add a header that names one `ip`"
            )
        others = []  # an address among other columns is a remark, such as who reported it
    return [prefix for word in (first, *others) for prefix in _range(word)]


def _range(word: str) -> list[Prefix]:
    first, dash, last = word.partition("-")
    if not dash or not LOOKS_LIKE_ADDRESS.match(first):
        return [Prefix.parse(word)]
    low, high = Prefix.parse(first), Prefix.parse(last)
    if low.version != high.version or low.first > high.first:
        raise ValueError(f'"{printable(word, 90)}" is not a range from a lower address to a higher one')
    networks = ipaddress.summarize_address_range(low.network.network_address, high.network.broadcast_address)
    return [Prefix.of(network) for network in networks]
