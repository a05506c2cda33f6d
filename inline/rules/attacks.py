"""The `[attacks]` and `[[notify]]` tables."""

import re
from enum import Enum
from importlib.util import find_spec
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import model_validator

from inline.rules.section import Section, key
from inline.rules.values import STRING, Kind, one_of, seconds, whole
from inline.times import DAY

MAX_RECEIVERS = 16
MOST_DAYS = 3650
ANY_AGE = seconds(60, MOST_DAYS * DAY)


def _age(value: Any) -> int:
    """Whoever writes 90 or "6m" here may mean days or months, and the shorter reading erases the history.

    Whole half hours, such as 3600 or "30m", are plain.
    """
    age = int(ANY_AGE.read(value))
    if age % 1800 and (found := re.fullmatch(r"([\d.]+)\s*(m?)", str(value).strip())):
        number, unit = float(found[1]), found[2]
        if unit and number * 30 <= MOST_DAYS:
            raise ValueError("m could be minutes or months; write min or mo")
        if not unit and number <= MOST_DAYS:
            raise ValueError(f'that could be seconds or days; write "{number:g}s" or "{number:g}d"')
    return age


class AttackRules(Section):
    keep: Annotated[int, Kind('a duration from "1min" to "10y", such as "90d"', _age, ANY_AGE.schema)] = key(
        365 * DAY, "How long the records of attacks and of drops are kept after their last change."
    )
    quota_mib: Annotated[int, whole(1, 1000)] = key(
        20, "MiB that each of the two may fill; the oldest make room."
    )


class NotifyEvent(Enum):
    ATTACK_STARTED = "attack_started"
    ATTACK_CHANGED = "attack_changed"
    ATTACK_ENDED = "attack_ended"
    FAULT = "fault"


def _word(value: Any) -> str:
    if isinstance(value, str) and "\0" not in value:
        return value
    raise ValueError


def _url(value: Any) -> str:
    if isinstance(value, str) and "://" in value and value.strip().isprintable():
        return value.strip()
    raise ValueError


def _web_url(value: Any) -> str:
    url = _url(value)
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # its message would quote the URL
        is_usable = False
    if not is_usable:
        raise ValueError
    if " " in url or not url.isascii():
        raise ValueError("write spaces and accents with % escapes")
    return url


Word = Annotated[str, Kind("text in quotes", _word, STRING)]
WebUrl = Annotated[str, Kind("an http:// or https:// URL", _web_url, STRING)]
AppriseUrl = Annotated[str, Kind('an Apprise URL, such as "ntfy://example.org/ops"', _url, STRING)]


class NotifyRules(Section):
    command: tuple[Word, ...] = key(
        (), "A program and its arguments, run with no shell. It reads the event as JSON on standard input."
    )
    webhook: WebUrl | None = key(None, "The event is posted here, as JSON.")
    url: AppriseUrl | None = key(None, "Chat, mail or a pager, through Apprise. Needs the `notify` extra.")
    events: tuple[Annotated[NotifyEvent, one_of(NotifyEvent)], ...] = key(
        (NotifyEvent.ATTACK_STARTED, NotifyEvent.ATTACK_ENDED, NotifyEvent.FAULT), "The events to send."
    )
    min_packets_per_second: Annotated[int, whole(0, 10**9)] = key(
        0, "Send an attack only once its peak reaches this, or `min_megabits_per_second`; 0 is not set."
    )
    min_megabits_per_second: Annotated[int, whole(0, 10**7)] = key(0, "The same, in megabits.")
    max_per_hour: Annotated[int, whole(0, 100_000)] = key(
        10, "Attacks to send in an hour, each with its end; 0 is no limit."
    )
    timeout: Annotated[int, seconds(1, 300)] = key(10, "How long one attempt may take.")

    @model_validator(mode="after")
    def _has_one_destination(self) -> Self:
        if sum(map(bool, (self.command, self.webhook, self.url))) != 1:
            raise ValueError("needs exactly one of command, webhook and url; give each its own [[notify]]")
        if self.command and not self.command[0]:
            raise ValueError("command must begin with a program")
        if not self.events:
            raise ValueError("events lists nothing to send")
        if self.url and find_spec("apprise") is None:
            raise ValueError("url needs Apprise; install inline-gateway[notify], or use webhook or command")
        return self

    @property
    def method(self) -> str:
        return "command" if self.command else "webhook" if self.webhook else "url"
