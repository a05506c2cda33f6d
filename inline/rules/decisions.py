"""The `[decisions]` table and its sites."""

from collections.abc import Iterator
from itertools import combinations, islice
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import unquote, urlsplit

from pydantic import model_validator

from inline.rules.section import REQUIRED, Section, key
from inline.rules.site import SiteSection
from inline.rules.values import STRING, FilePath, Flag, Kind, Network, matching, seconds, whole
from inline.times import DAY

MAX_SECONDS = 3660 * DAY
MAX_FEEDS = 64
LISTS = ("allow", "challenge", "deny", "block")


def _listed_twice(table: Section, where: str) -> Iterator[str]:
    for milder, harsher in combinations(LISTS, 2):
        others = set(getattr(table, harsher))
        for network in islice((each for each in getattr(table, milder) if each in others), 3):
            yield f"{where} lists {network} under both {milder} and {harsher}; keep one"


class SiteLists(SiteSection):
    allow: tuple[Network, ...] = key((), "Never challenged or denied on these sites.")
    challenge: tuple[Network, ...] = key((), "Must solve a proof of work on these sites.")
    deny: tuple[Network, ...] = key((), "Get 403 on these sites.")
    block: tuple[Network, ...] = key((), "The same as `deny`, because the kernel sees no host name.")

    def warnings(self) -> Iterator[str]:
        return _listed_twice(self, f"[[decisions.site]] for {self.names[0]}")


def _feed_url(value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ValueError
    if not value.startswith("/"):
        try:
            parts = urlsplit(value)
            is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            raise ValueError from None  # its message would quote the URL, which can hold a key
        if not (value.startswith("file:///") or (is_web and value.isascii() and " " not in value)):
            raise ValueError
    return value


FeedName = Annotated[str, matching("up to 64 letters, digits, dots, dashes and underscores", r"[\w.-]{1,64}")]
FeedUrl = Annotated[str, Kind("an https, http or file URL, or a full path", _feed_url, STRING)]
FeedType = Annotated[str, matching(f"one of {', '.join(LISTS)}", "|".join(LISTS))]


class FeedRules(Section):
    name: FeedName = key(REQUIRED, "Its decisions have the origin `feed:NAME`.")
    url: FeedUrl = key(REQUIRED, "Where the list is. No log or message shows it, since it can hold a key.")
    every: Annotated[int, seconds(1, 30 * DAY)] = key(12 * 3600, "How often it is fetched.")
    type: FeedType = key("block", "What every address on it gets, whatever the list says.")
    gate_only: Flag = key(False, "Act only at the web gate, and never on packets.")
    duration: Annotated[int, seconds(2, MAX_SECONDS)] = key(
        90 * DAY, "While downloads fail, the old list lasts from half of this to all of it."
    )
    max_mib: Annotated[int, whole(1, 256)] = key(32, "A larger download is refused.")
    skip_invalid: Flag = key(False, "Take the good lines of a list that has bad ones.")
    tls_ca: FilePath | None = key(
        None, "PEM file of the authority that signed the server. Default: the system's."
    )

    @model_validator(mode="after")
    def _outlasts_its_refresh(self) -> Self:
        if self.duration <= 2 * self.every:
            raise ValueError(
                "duration must be more than twice every, or the list would lapse between downloads"
            )
        return self

    @property
    def path(self) -> Path | None:
        """The file, unless the list is on a server."""
        if self.url.startswith("file:"):
            return Path(unquote(self.url.removeprefix("file://")))
        return Path(self.url) if self.url.startswith("/") else None

    def warnings(self) -> Iterator[str]:
        parts = urlsplit(self.url if not self.path else "")
        if parts.scheme == "http" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
            yield f"[[decisions.feed]] {self.name} comes by plain http, which anyone on the way can change"


class DecisionRules(Section):
    report_only: Flag | None = key(None, "Overrides the top-level key for blocks.")
    allow: tuple[Network, ...] = key((), "Never limited, challenged or blocked.")
    challenge: tuple[Network, ...] = key((), "Must solve a proof of work at the web gate.")
    deny: tuple[Network, ...] = key((), "Get 403 from nginx.")
    block: tuple[Network, ...] = key((), "Denied, and dropped in the kernel as well.")
    max_automatic: Annotated[int, whole(1, 500_000)] = key(
        100_000, "Automatic decisions kept; the oldest makes room. An operator's are never evicted."
    )
    site: tuple[SiteLists, ...] = key((), "Lists for particular sites, as `[[decisions.site]]` tables.")
    feed: tuple[FeedRules, ...] = key((), "Lists that keep themselves fresh, as `[[decisions.feed]]` tables.")

    @model_validator(mode="after")
    def _feeds_are_distinct(self) -> Self:
        names = [feed.name for feed in self.feed]
        if len(names) > MAX_FEEDS:
            raise ValueError(f"has over {MAX_FEEDS} feeds")
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"has two feeds named {twice[0]}; rename one")
        return self

    @model_validator(mode="after")
    def _sites_are_distinct(self) -> Self:
        seen = set()
        for host in (host for site in self.site for host in site.names):
            if host in seen:
                raise ValueError(f"lists the site {host} twice; keep one")
            seen.add(host)
        return self

    def warnings(self) -> Iterator[str]:
        return _listed_twice(self, "[decisions]")


def allow_is_for_clients(server: object) -> str:
    return (
        f"{server} is a protected server, and an allow is for clients, so traffic to it is still limited;"
        " to leave it unprotected, take it out of gateway.servers"
    )
