"""A run-time decision. Times are seconds since 1970."""

import math
import re
from contextlib import suppress
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple
from urllib.parse import unquote

from inline.decisions.prefix import Prefix
from inline.rules.decisions import MAX_SECONDS
from inline.rules.http_values import HOST, MAX_HOST, ascii_host
from inline.text import printable
from inline.units import time_text

MAX_TEXT = 200
LAST_TIME = 32_503_680_000  # the year 3000
ORIGIN = re.compile(r"[a-z_]{1,32}(:[\w.-]{1,64})?", re.ASCII)
ONE_HOST = re.compile(r"([^*/:]+|\[.*\])(:[0-9]{1,5})?")
GATE_ONLY = "*"  # as a site: every site, but not the kernel

# Origins. An imported list may have a name, as in "import:drop", and a feed always has.
MANUAL = "manual"
IMPORT = "import"
FEED = "feed"
LOG = "log"
FAILED_CHALLENGE = "failed_challenge"
BASKERVILLE = "baskerville"
BY_OPERATORS = (MANUAL, IMPORT, FEED)
FEED_PREFIX = f"{FEED}:"


class DecisionType(StrEnum):
    ALLOW = "allow"
    CHALLENGE = "challenge"
    DENY = "deny"
    BLOCK = "block"

    @property
    def severity(self) -> int:
        """From 1 to 4, as Banjax numbers them."""
        return _SEVERITY[self]

    @property
    def refuses(self) -> bool:
        return self is DecisionType.DENY or self is DecisionType.BLOCK


_SEVERITY = {kind: number for number, kind in enumerate(DecisionType, 1)}

# A decision replaces the one with the same address, session, site, type and origin.
Key = tuple[Prefix | None, str, str, DecisionType, str]


class Decision(NamedTuple):
    address: Prefix | None  # None when it is about a session
    type: DecisionType
    expires: int
    origin: str
    reason: str = ""
    site: str = ""  # empty for every site
    session: str = ""
    created: int = 0
    seen_on: str = ""  # the site where it was earned, which need not be where it applies
    gateway: str = ""  # the other gateway that made it; empty for this one

    @classmethod
    def make(
        cls,
        address: Prefix | str | None,
        kind: DecisionType | str,
        *,
        now: float,
        seconds: float,
        origin: str,
        reason: str = "",
        site: str = "",
        session: str = "",
        seen_on: str = "",
    ) -> "Decision":
        """A decision with every part checked and in its one spelling. Raises ValueError."""
        if not 0 < seconds <= MAX_SECONDS:
            raise ValueError("a decision must last more than 0 seconds and at most 10 years")
        return cls(
            Prefix.parse(address) if isinstance(address, str) else address,
            _type(kind),
            math.ceil(now + seconds),
            origin,
            reason,
            site,
            session_id(session),
            int(now),
            seen_on,
        ).checked()

    @classmethod
    def from_json(cls, fields: Any) -> "Decision":
        """Raises ValueError, whatever `fields` is. Unknown keys are ignored."""
        if not isinstance(fields, dict):
            raise ValueError("a decision must be an object")
        address = _text(fields, "address")
        return cls(
            Prefix.parse(address) if address else None,
            _type(_text(fields, "type")),
            _time(fields, "expires"),
            _text(fields, "origin"),
            _text(fields, "reason"),
            _text(fields, "site"),
            _text(fields, "session"),
            _time(fields, "created") if fields.get("created") else 0,
            _text(fields, "seen_on"),
            _text(fields, "gateway"),
        ).checked()

    def to_json(self) -> dict[str, Any]:
        return {
            "address": str(self.address) if self.address else None,
            "type": self.type.value,
            "expires": time_text(self.expires),
            "origin": self.origin,
            "reason": self.reason,
            "site": self.site or None,
            "session": self.session or None,
            "created": time_text(self.created),
            "seen_on": self.seen_on or None,
            "gateway": self.gateway or None,
        }

    def checked(self) -> "Decision":
        address, kind, expires, origin, reason, site, session, created, seen_on, gateway = self
        if (address is None) == (not session):
            raise ValueError("a decision is about either an address or a session")
        if len(session) > MAX_TEXT or not session.isprintable():
            raise ValueError(f"a session id is at most {MAX_TEXT} printable characters")
        if not ORIGIN.fullmatch(origin):
            raise ValueError(f'"{printable(origin, 60)}" is not an origin')
        site = site_name(site)
        reason, seen_on, gateway = _bounded(reason), _bounded(seen_on), _bounded(gateway)
        return Decision(address, kind, expires, origin, reason, site, session, created, seen_on, gateway)

    def shifted(self, seconds: int) -> "Decision":
        """The same decision, by a clock that is so far ahead."""
        if not seconds:
            return self
        expires, created = (min(max(each + seconds, 0), LAST_TIME) for each in (self.expires, self.created))
        return self._replace(expires=expires, created=self.created and created)

    @property
    def key(self) -> Key:
        return self.address, self.session, self.site, self.type, self.origin

    @property
    def subject(self) -> str:
        return str(self.address) if self.address else f"session {self.session}"

    @property
    def automatic(self) -> bool:
        """Whether traffic caused it, and not an operator."""
        return self.origin.partition(":")[0] not in BY_OPERATORS

    @property
    def is_from_feed(self) -> bool:
        return self.origin.startswith(FEED_PREFIX)

    def applies_on(self, site: str) -> bool:
        """At the web gate."""
        return self.site in ("", GATE_ONLY, site)

    @property
    def overrules(self) -> bool:
        """Only an operator's allow beats harsher decisions: a client could earn an automatic one."""
        return self.type is DecisionType.ALLOW and not self.automatic

    @property
    def for_packets(self) -> bool:
        """Whether it belongs in an ipset. The kernel sees neither host names nor cookies."""
        return bool(self.address) and not self.site and (self.type is DecisionType.BLOCK or self.overrules)


def site_name(text: str) -> str:
    """One spelling for where a decision applies. Raises ValueError."""
    return text if text in ("", GATE_ONLY) else host_name(text)


def host_name(text: str) -> str:
    """One spelling for the name of one site. Raises ValueError."""
    host = ""
    with suppress(ValueError):
        host = ascii_host(text)
    if not ONE_HOST.fullmatch(text.strip()) or len(host) > MAX_HOST or not HOST.fullmatch(host):
        raise ValueError(f'"{printable(text, 60)}" is not the name of one host, such as www.example.org')
    return host


def host_or_nothing(text: str) -> str:
    with suppress(ValueError):
        return host_name(text)
    return ""


def session_id(text: str) -> str:
    """One spelling for a cookie's value, which arrives URL-escaped, plain, or with `+` turned to a space."""
    return unquote(text).replace(" ", "+")


def _bounded(text: str) -> str:
    if text.isprintable():
        return text[:MAX_TEXT]
    return printable(text, MAX_TEXT)[:MAX_TEXT]


def _type(name: str) -> DecisionType:
    try:
        return DecisionType(name)
    except ValueError:
        raise ValueError(f'"{printable(name, 60)}" is not one of {", ".join(DecisionType)}') from None


def _text(fields: dict[str, Any], name: str) -> str:
    value = fields.get(name)
    if value is None or isinstance(value, str):
        return value or ""
    raise ValueError(f"{name} must be text")


def _time(fields: dict[str, Any], name: str) -> int:
    try:
        moment = datetime.fromisoformat(_text(fields, name))
        if moment.tzinfo and 0 <= moment.timestamp() <= LAST_TIME:
            return math.ceil(moment.timestamp())
    except ValueError:
        pass
    raise ValueError(f"{name} must be a time with its zone, such as 2030-01-31T12:00:00Z")
