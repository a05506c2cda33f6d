"""From a list to decisions, on the operator's terms.

A list may say more than addresses: a type, a lifetime, a site, an origin. That counts only where the
operator has not spoken, so that someone else's list can never loosen, outlast or disown what was asked for.
With no term given at all, the list is the operator's own, and an export is restored as it was.

A word or a column that is not understood may say that its address is to be spared. So it makes a bad entry,
unless the operator has given the type of them all. Even then it may not say the opposite, or be a size.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from itertools import filterfalse
from typing import Any, NoReturn

from inline.decisions.lists.addresses import (
    COMMENT,
    SEPARATORS,
    ListLine,
    could_be_size,
    in_fields,
    in_line,
    restates,
)
from inline.decisions.lists.layouts import SAYS_ALLOW, SAYS_REFUSE, ListEntry, entries_of, too_long
from inline.decisions.model import GATE_ONLY, Decision, DecisionType
from inline.decisions.prefix import BITS, Prefix
from inline.decisions.table import MAX_BY_OPERATORS
from inline.errors import BadInputError
from inline.text import counted, printable
from inline.times import parse_duration

MAX_FAULTS = 20_000  # more than there are good entries
TYPES = {kind.value: kind for kind in DecisionType} | {
    "ban": DecisionType.BLOCK,
    "captcha": DecisionType.CHALLENGE,
}
KIND_OF_ADDRESS = re.compile(r"(ip(v[46])?|cidr|range|network|host)?")
NOT_IN_AN_ADDRESS = re.compile(r"[^0-9a-fA-F.:/]|//")
NOWHERE = set(map(Prefix.parse, ("0.0.0.0", "127.0.0.1", "::", "::1")))
OPENING = re.compile(r"[-\d:./TZ ]*|add \S+")  # YAML's dash, a row's number or its date, or ipset's command
HIGHEST_SCORE = 15  # a higher number may well be a prefix length, a port or a duration
TERMS = {"type", "action", "duration", "expiration", "site", "simulated"}
# Columns that only tell where an entry came from.
REMARK = re.compile(
    r"(.*_)?(reason|comment|notes?|remarks?|description|(host)?name|source|origin|scenario|scope|(sbl|uu)?id"
    r"|rir|country|city|region|border_group|service|product|direction|tags|asn?|isp|org|email"
    r"|malware|c2_status|date|time|seen|online|created|reported|updated|port|score|count|attacks)"
    r"(_?(at|utc|code|number))?"
)
# Published rows with no header, whose other cells only describe: RFC 8805's geofeeds, and DShield's.
PUBLISHED_ROW = re.compile(
    r"([^,\s]+),[A-Z]{2},(?:[A-Z]{2}-\w{1,3})?,[^,]*(?:,[^,]*)?|(\S+\t\S+\t24)\t\d+(?:\t[^\t]*){3}"
)
IP_VERSION = re.compile(r"ip(v?[46])?_?|[46]", re.IGNORECASE)
TIME_LEFT = re.compile(r"-?([\d.]+[a-z]+)+")  # as CrowdSec writes an expiration
NO = ("no", "false", "0")
MAY_BE_NETWORK = "may be one address or a network; write a network as 192.0.2.0/24, or add a header"
ADVICE = "add a header such as `ip,type,duration,reason`, or give --type to treat every entry alike"


class Given(Flag):
    """The terms that the operator has set, and not left to the list."""

    NOTHING = 0
    NAME = auto()
    TYPE = auto()
    DURATION = auto()
    SITE = auto()
    ALL = NAME | TYPE | DURATION | SITE


@dataclass
class AddressList:
    groups: list[tuple[Decision, list[Prefix]]] = field(default_factory=list)  # addresses that share the rest
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what was not taken as it was written

    @property
    def decisions(self) -> list[Decision]:
        decisions: list[Decision] = []
        for like, addresses in self.groups:
            rest = like[1:]
            decisions += [Decision(address, *rest) for address in addresses] or [like]
        return decisions


def read_list(
    text: str, source: str, template: Decision, given: Given = Given.NOTHING, most_faults: int = MAX_FAULTS
) -> AddressList:
    """The `template` has all but the address. A line's own comment stands in for a missing reason."""
    reader = _EntryReader(source, template, given)
    try:
        for entry in entries_of(text):
            reader.take(entry)
            if len(reader.found.faults) > most_faults + reader.total:
                break
        else:
            return reader.finish()
    except ValueError as error:
        raise BadInputError(f"{source}: {error}") from None
    except RecursionError:
        raise BadInputError(f"{source}: is nested too deeply") from None
    summary = f"{source}: has over {most_faults:,} bad entries more than good ones; nothing was taken"
    raise BadInputError("\n".join([*reader.found.faults[:3], summary]))


class _EntryReader:
    def __init__(self, source: str, template: Decision, given: Given) -> None:
        self.found = AddressList()
        self._source = source
        self._template = template
        self._given = given
        is_allow = template.type is DecisionType.ALLOW
        self._agrees, self._opposes = (SAYS_ALLOW, SAYS_REFUSE) if is_allow else (SAYS_REFUSE, SAYS_ALLOW)
        self.total = self._restored = self._shortened = self._retyped = 0
        self._first_key = ""

    def take(self, entry: ListEntry) -> None:
        try:
            if entry.keys:
                self._check_keys(entry.keys)
            if isinstance(entry.content, dict):
                self._take_fields(entry.content)
            elif entry.is_title:
                self._check_words(SEPARATORS.split(entry.content))
                if not entry.content.lower().startswith("sep="):  # how a spreadsheet names its delimiter
                    self.found.notes.append(
                        self._at(entry, f'took "{printable(entry.content, 60)}" for a title')
                    )
            elif not NOT_IN_AN_ADDRESS.search(entry.content):  # most lines, quickly
                self._add(self._template, [Prefix.parse(entry.content)])
            elif row := PUBLISHED_ROW.fullmatch(entry.content):
                self._take_line(row[1] or row[2])
            else:
                self._take_line(*COMMENT.split(entry.content, maxsplit=1))
        except ValueError as error:
            self.found.faults.append(self._at(entry, error))
        if self.total > MAX_BY_OPERATORS:
            raise too_long()

    def finish(self) -> AddressList:
        if 0 < self._restored < self.total:
            raise ValueError("mixes exported decisions with plain entries; give --name or --type for a list")
        for count, what in ((self._shortened, "a longer life"), (self._retyped, "another type")):
            if count:
                asking = counted(count, "line")
                self.found.notes.append(f"{self._source}: {asking} asked for {what}; yours applies")
        return self.found

    def _take_line(self, written: str, comment: str = "") -> None:
        line, comment, like = in_line(written), comment.strip("# \t"), self._template
        self._check_words(comment.split(None, 1)[:1])
        self._check_line(line._replace(after=[*line.after, comment]) if comment.isdecimal() else line)
        if comment and not like.reason:
            like = like._replace(reason=comment).checked()
        self._add(like, line.addresses)

    def _check_line(self, line: ListLine) -> None:
        address = line.addresses[0]
        self._check_words(line.before + line.after)
        if address in NOWHERE and any("." in word for word in line.after):
            raise ValueError(
                "lists a host by its name, as a hosts file does, and only addresses can be listed"
            )
        if not OPENING.fullmatch(opening := " ".join(filterfalse(self._agrees.fullmatch, line.before))):
            raise ValueError(f'has "{printable(opening, 40)}" before its address; put the address first')
        unknown = list(filterfalse(self._agrees.fullmatch, line.after))
        if unknown and line.named > 1:
            raise ValueError("has two addresses among other words; add a header that names one `ip`")
        for word in unknown:
            number = int(word[:12]) if word.isdecimal() else -1
            if (
                could_be_size(address, word)
                or HIGHEST_SCORE < number < address.length == BITS[address.version]
            ):
                raise ValueError(MAY_BE_NETWORK)
            if not 0 <= number <= HIGHEST_SCORE:
                self._not_understood(f'"{printable(word, 40)}"')

    def _take_fields(self, fields: Mapping[str, Any]) -> None:
        exported = Decision.from_json(fields) if fields.get("expires") and fields.get("origin") else None
        if exported and not self._given:
            self._add(exported, [])
            self._restored += 1
            return
        (addresses, read), template = in_fields(fields), self._template
        self._check_words(read)
        if len(fields) == len(read):
            self._add(template, addresses)
            return
        for name, value in fields.items():
            if name not in TERMS and name not in read and not (exported and name in Decision._fields):
                self._check_field(name, "" if value is None else str(value), addresses[0])
        kind, seconds = self._type(fields), self._seconds(fields, exported)
        if seconds <= 0 or str(fields.get("simulated")).lower() == "true":
            return
        like = Decision.make(
            addresses[0],
            kind,
            now=template.created,
            seconds=seconds,
            origin=template.origin,
            reason=template.reason or str(fields.get("reason") or fields.get("sblid") or ""),
            site=self._site(str(fields.get("site") or "")),
        )
        self._add(like, addresses)

    def _check_field(self, name: str, text: str, address: Prefix) -> None:
        is_no = text.lower() in NO
        if text and (self._agrees if is_no else self._opposes).search(name):
            self._refuse(f"{name}: {text}")
        if REMARK.fullmatch(name) or (name == "column 1" and text.isdecimal()):  # or the row's number
            self._check_words(filter(self._opposes.fullmatch, text.split("'")))  # JSON's lists have quotes
        elif text and not (self._agrees.fullmatch(text) or restates(address, text)):
            self._check_words(re.findall(r"\w+", text))
            if could_be_size(address, text):
                raise ValueError(MAY_BE_NETWORK)
            self._not_understood(f'"{printable(text, 40)}" under "{printable(name, 40)}"')

    def _check_keys(self, keys: tuple[str, ...]) -> None:
        """Lists under different keys of one document may be of the good and of the bad."""
        self._check_words(keys)
        last = IP_VERSION.sub("", keys[-1]) or "ip"
        self._first_key = self._first_key or last
        if last != self._first_key and not self._agrees.match(last):
            self._not_understood(f'a second list, "{printable(keys[-1], 40)}"')

    def _type(self, fields: Mapping[str, Any]) -> DecisionType:
        asked = self._template.type
        written = [str(fields.get(name) or "").strip().lower() for name in ("type", "action")]
        if not any(written) and ("type" in fields or "action" in fields) and Given.TYPE not in self._given:
            raise ValueError("has an empty type; fill it in, or give --type to treat every entry alike")
        own = {TYPES[word] for word in written if word in TYPES}
        for word in written:
            # Publishers have types of their own, such as "scanner".
            if word not in TYPES and not (KIND_OF_ADDRESS.fullmatch(word) or self._agrees.fullmatch(word)):
                self._check_words([word])
                self._not_understood(f'the type "{printable(word, 40)}"')
        if len(own) > 1:
            raise ValueError("has a type and an action that differ")
        kind = own.pop() if own else asked
        if self._given & (Given.NAME | Given.TYPE) and DecisionType.ALLOW in {kind} ^ {asked}:
            self._refuse(kind)
        self._retyped += Given.TYPE in self._given and kind is not asked
        return asked if Given.TYPE in self._given else kind

    def _seconds(self, fields: Mapping[str, Any], exported: Decision | None) -> float:
        asked = self._template.expires - self._template.created
        own: float = asked
        if exported:
            own = exported.expires - self._template.created
        elif fields.get("duration"):
            own = parse_duration(str(fields["duration"]))
        elif left := str(fields.get("expiration") or ""):
            if TIME_LEFT.fullmatch(left):
                own = 0 if left.startswith("-") else parse_duration(left)
            else:
                self._not_understood(f'the expiration "{printable(left, 40)}"')
        if own > asked and (exported or self._given & (Given.DURATION | Given.TYPE)):
            self._shortened += 1
            return asked
        return own

    def _site(self, own: str) -> str:
        if not own or self._given & (Given.SITE | Given.TYPE):
            return self._template.site
        if "." not in own and own != GATE_ONLY:
            raise ValueError(f'has the site "{printable(own, 40)}"; name a host, or leave it empty for all')
        return own

    def _check_words(self, words: Iterable[str]) -> None:
        """An address that its list allows is never refused for being there, nor the other way round."""
        for word in filter(self._opposes.match, words):
            self._refuse(word)

    def _refuse(self, said: str) -> NoReturn:
        raise ValueError(f'says "{printable(said, 40)}", but this list was asked to {self._template.type}')

    def _not_understood(self, what: str) -> None:
        if Given.TYPE not in self._given:
            raise ValueError(f"has {what}, which Inline does not understand; {ADVICE}")

    def _add(self, like: Decision, addresses: list[Prefix]) -> None:
        groups = self.found.groups
        self.total += len(addresses) or 1
        if addresses and groups and groups[-1][0] is like:
            groups[-1][1].extend(addresses)
        else:
            groups.append((like, addresses))

    def _at(self, entry: ListEntry, what: object) -> str:
        return f"{self._source}: {entry.where.removeprefix('.')}: {what}"
