"""From a list to decisions, on the operator's terms.

A list may say more than addresses: a type, a lifetime, a site, an origin. That counts only where the
operator has not spoken, so that someone else's list can never loosen, outlast or disown what was asked for.
With no term given at all, the list is the operator's own, and an export is restored as it was.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any

from inline.decisions.lists.addresses import NOT_IN_AN_ADDRESS, Line, could_be_size, in_fields, in_line
from inline.decisions.lists.layouts import Entry, entries_of, too_long
from inline.decisions.model import Decision, DecisionType
from inline.decisions.prefix import Prefix
from inline.decisions.table import MAX_BY_OPERATORS
from inline.errors import BadInputError
from inline.text import counted, printable
from inline.times import parse_duration

MAX_FAULTS = 20_000  # more than there are good entries
TYPES = {kind.value: kind for kind in DecisionType} | {
    "ban": DecisionType.BLOCK,
    "captcha": DecisionType.CHALLENGE,
}
SAYS_ALLOW = re.compile(
    r"(?i:allow|accept|permit|pass|white_?list|trust|except|exclude)(e?d|list|s)?(?![a-z])"
)
SAYS_REFUSE = re.compile(r"(?i:deny|denied|block|black_?list|ban|drop|reject)(n?ed|list)?(?![a-z])")
KIND_OF_ADDRESS = re.compile(r"(ip(v[46])?|cidr|range|network|host)?")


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
    reader = _Reader(source, template, given)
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
    first = reader.found.faults[:3]
    raise BadInputError(
        "\n".join(
            [*first, f"{source}: has over {most_faults:,} bad entries more than good ones; nothing was taken"]
        )
    )


class _Reader:
    def __init__(self, source: str, template: Decision, given: Given) -> None:
        self.found = AddressList()
        self._source = source
        self._template = template
        self._given = given
        self.total = self._restored = self._shortened = self._retyped = 0
        # A number after each address is a score, unless every one of them could be the size of a network.
        self._perhaps_networks: list[tuple[Entry, Line]] = []
        self._has_scores = False
        # Words before the address are a format where most lines have them, and otherwise prose.
        self._worded: list[tuple[Entry, Line]] = []
        self._plain_lines = 0

    def take(self, entry: Entry) -> None:
        try:
            if entry.labels:
                self._check_words(entry.labels)
            if isinstance(entry.content, dict):
                self._take_fields(entry.content)
            elif not NOT_IN_AN_ADDRESS.search(entry.content) and not entry.is_title:  # most lines, quickly
                self._add(self._template, [Prefix.parse(entry.content)])
                self._plain_lines += 1
            elif not entry.is_title:
                for line in in_line(entry.content):
                    self._take_line(entry, line)
            elif not entry.content.lower().startswith("sep="):  # how a spreadsheet names its delimiter
                self.found.notes.append(self._at(entry, f'took "{printable(entry.content, 60)}" for a title'))
        except ValueError as error:
            self.found.faults.append(self._at(entry, error))
        if self.total > MAX_BY_OPERATORS:
            raise too_long()

    def finish(self) -> AddressList:
        for entry, line in self._perhaps_networks:
            if self._has_scores and not line.before:
                self._add_line(line)
            else:
                advice = "may be one address or a network; write a network as 192.0.2.0/24, or add a header"
                self.found.faults.append(self._at(entry, advice))
        for entry, line in self._worded:
            if len(self._worded) > self._plain_lines:
                self.total -= len(line.addresses)
                self._add_line(line)
            else:
                self.found.faults.append(self._at(entry, "has words before its address, unlike the others"))
        if 0 < self._restored < self.total:
            raise ValueError("mixes exported decisions with plain entries; give --name or --type for a list")
        for count, what in ((self._shortened, "a longer life"), (self._retyped, "another type")):
            if count:
                asking = counted(count, "line")
                self.found.notes.append(f"{self._source}: {asking} asked for {what}; yours applies")
        return self.found

    def _take_line(self, entry: Entry, line: Line) -> None:
        if line.before or line.after or line.comment:
            # After a leading address, more than a word or two is a remark.
            self._check_words(line.before + line.after if line.before or len(line.after) <= 2 else ())
            if "!" in line.before:
                raise ValueError('has a "!", so may mean every address but this one')
            address, number = line.addresses[0], (line.after or [line.comment])[0]
            if len(line.addresses) == 1 and address.is_single and number.isdecimal():
                if not could_be_size(address, number):
                    self._has_scores = True
                elif address.first % 256 == 0 and int(number[:12]) != address.length:
                    self._perhaps_networks.append((entry, line))
                    return
        if line.before:
            self._worded.append((entry, line))
            self.total += len(line.addresses)
        else:
            self._plain_lines += 1
            self._add_line(line)

    def _add_line(self, line: Line) -> None:
        like = self._template
        if line.comment and not like.reason:
            like = like._replace(reason=line.comment).checked()
        self._add(like, line.addresses)

    def _take_fields(self, fields: Mapping[str, Any]) -> None:
        exported = Decision.from_json(fields) if fields.get("expires") and fields.get("origin") else None
        if exported and not self._given:
            self._add(exported, [])
            self._restored += 1
            return
        addresses, template = in_fields(fields), self._template
        if len(fields) == 1:
            self._add(template, addresses)
            return
        kind, seconds = self._type(fields), self._seconds(fields, exported)
        if seconds <= 0 or str(fields.get("simulated")).lower() == "true":
            return
        has_own_site = fields.get("site") and not self._given & (Given.SITE | Given.TYPE)
        like = Decision.make(
            addresses[0],
            kind,
            now=template.created,
            seconds=seconds,
            origin=template.origin,
            reason=template.reason or str(fields.get("reason") or fields.get("sblid") or ""),
            site=str(fields["site"]) if has_own_site else template.site,
        )
        self._add(like, addresses)

    def _type(self, fields: Mapping[str, Any]) -> DecisionType | str:
        asked = self._template.type
        written, action = (str(fields.get(name) or "").strip().lower() for name in ("type", "action"))
        if action not in TYPES:
            self._check_words([action])
        own = TYPES.get(written) or TYPES.get(action)
        if own is None:
            # Publishers have types of their own, such as "scanner", which matter only if ours was not given.
            self._check_words([written])
            is_ignored = Given.TYPE in self._given or KIND_OF_ADDRESS.fullmatch(written)
            return asked if is_ignored else written
        if self._given & (Given.NAME | Given.TYPE):
            self._check_words(["deny" if own is DecisionType.CHALLENGE else own.value])
        self._retyped += Given.TYPE in self._given and own is not asked
        return asked if Given.TYPE in self._given else own

    def _seconds(self, fields: Mapping[str, Any], exported: Decision | None) -> float:
        asked = self._template.expires - self._template.created
        own: float = asked
        if exported:
            own = exported.expires - self._template.created
        elif fields.get("duration"):
            own = parse_duration(str(fields["duration"]))
        elif not (left := str(fields.get("expiration") or "0")).isdecimal():
            with suppress(ValueError):  # it may be a date
                own = 0 if left.startswith("-") else parse_duration(left)
        if own > asked and (exported or self._given & (Given.DURATION | Given.TYPE)):
            self._shortened += 1
            return asked
        return own

    def _check_words(self, words: Iterable[str]) -> None:
        """An address that its list allows is never refused for being there, nor the other way round."""
        asked = self._template.type
        for word in words:
            if (SAYS_REFUSE if asked is DecisionType.ALLOW else SAYS_ALLOW).match(word):
                raise ValueError(f'says "{printable(word, 40)}", but this list was asked to {asked}')

    def _add(self, like: Decision, addresses: list[Prefix]) -> None:
        groups = self.found.groups
        self.total += len(addresses) or 1
        if addresses and groups and groups[-1][0] is like:
            groups[-1][1].extend(addresses)
        else:
            groups.append((like, addresses))

    def _at(self, entry: Entry, what: object) -> str:
        return f"{self._source}: {entry.where.removeprefix('.')}: {what}"
