"""The `[http]` table: the gate, its sites and the log tailer's rules."""

import ipaddress
import re
from collections.abc import Iterator
from enum import Enum, StrEnum
from typing import Annotated, Self

from pydantic import model_validator

from inline.rules.http_values import (
    Host,
    Interval,
    Logs,
    PasswordHash,
    Patterns,
    Regex,
    Secret,
    Syslog,
    UrlPath,
    parse_hash,
)
from inline.rules.section import REQUIRED, Section, key
from inline.rules.site import SiteSection
from inline.rules.values import Endpoint, FilePath, Flag, Listen, Network, Text, one_of, seconds, whole

LOOPBACK = (ipaddress.ip_network("127.0.0.0/8"), ipaddress.ip_network("::1"))
SHORTEST_GOOD_SECRET = 16
HARDEST_KIND_DIFFICULTY = 22
# In a regex, passing over its escapes and its classes.
BEYOND_ASCII = re.compile(r"\\.|\[(?:\\.|[^\\\]])*+]?|([^\0-\x7f])")

Lifetime = Annotated[int, seconds(1, 400 * 86400)]  # browsers keep no cookie for longer
Count = Annotated[int, whole(0, 1_000_000_000)]
Rate = Annotated[int, whole(1, 1_000_000)]


class RuleDecision(StrEnum):
    ALLOW = "allow"
    CHALLENGE = "challenge"
    DENY = "deny"
    BLOCK = "block"


class SiteChallenge(Enum):
    OFF = "off"
    AUTO = "auto"
    BLOCK = "block"
    NO_BLOCK = "no_block"


class UserAgents(Section):
    """Regular expressions, searched for in the User-Agent header. The harshest list that matches wins."""

    allow: tuple[Regex, ...] = key((), "Agents that are never challenged. Any client can claim one.")
    challenge: tuple[Regex, ...] = key((), "Agents that must solve a proof of work.")
    deny: tuple[Regex, ...] = key((), "Agents that get 403.")

    @model_validator(mode="after")
    def _compiles(self) -> Self:
        self.patterns()
        return self

    def patterns(self) -> Patterns | None:
        regexes = (*self.allow, *self.challenge, *self.deny)
        return Patterns(regexes) if regexes else None

    def warnings(self) -> Iterator[str]:
        if self.allow:
            yield "user_agents.allow rests on a header that any client can send; prefer lists of addresses"


class LogRule(Section):
    name: Text = key("", "Shown as the decision's reason and in the ban log. Default: the regex.")
    regex: Regex = key(REQUIRED, "Searched for in `METHOD host METHOD path protocol agent | status`.")
    hits_per_interval: Count = key(0, "Matches that one client may make in an interval; the next one fires.")
    interval: Interval = key(1.0, "Seconds over which matches are counted, on the log's own clock.")
    decision: Annotated[RuleDecision, one_of(RuleDecision)] = key(REQUIRED, "What the client gets.")
    duration: Lifetime | None = key(
        None, "How long that lasts. Default: `block_duration` for a block, else `decision_duration`."
    )
    hosts_to_skip: tuple[Host, ...] = key((), "Hosts whose requests this rule does not count.")

    @property
    def label(self) -> str:
        return self.name or self.regex

    @property
    def pattern(self) -> str:
        """The regex, with each letter beyond ASCII as a log spells it."""
        return BEYOND_ASCII.sub(lambda found: _as_logged(found[1]) if found[1] else found[0], self.regex)


class ChallengeRules(Section):
    difficulty: Annotated[int, whole(1, 28)] = key(16, "Leading zero bits; each one doubles the work.")
    lifetime: Lifetime = key(8 * 3600, "How long a solved challenge lasts.")
    max_requests_per_minute: Count = key(
        3000, "Requests that one solution carries in a minute before another is needed; 0 is no limit."
    )
    max_failures: Count = key(
        100,
        "Wrong passwords, and puzzles sent to programs that are not browsers, allowed in `failure_interval`"
        " before those programs get 403. With 0 nobody is denied or blocked for failing.",
    )
    failure_interval: Interval = key(20.0, "Seconds over which failures are counted.")
    block_requests_per_second: Rate = key(
        100,
        "A client that is refused this often for 10 seconds is blocked in the kernel. Where a visitor has"
        " passed at its address, it takes at least 2,000.",
    )
    exceptions: tuple[UrlPath, ...] = key(
        ("/robots.txt", "/.well-known/"),
        "Paths that no challenge covers, on any site: exact, or prefixes if they end in `/`.",
    )
    auto_requests_per_second: Rate = key(
        100, 'A site with `challenge = "auto"` is challenged after 2 s above this rate, or sooner.'
    )
    auto_hold: Lifetime = key(30, "How long that challenge stays on after the rate has fallen.")
    page: FilePath | None = key(None, "Your own HTML around the solver, which replaces `<!-- inline -->`.")
    bot_score: Flag = key(False, "Fingerprint browsers, for Banjax's `X-Banjax-Bot-*` headers.")

    def warnings(self) -> Iterator[str]:
        if self.difficulty > HARDEST_KIND_DIFFICULTY:
            yield f"http.challenge.difficulty is over {HARDEST_KIND_DIFFICULTY}, so phones may need minutes"


class LoginRules(Section):
    lifetime: Lifetime = key(4 * 86400, "How long a login lasts.")
    max_guesses: Annotated[int, whole(1, 1_000_000)] = key(
        5, "Passwords that one client may try in `guess_interval`."
    )
    guess_interval: Interval = key(60.0, "Seconds over which guesses are counted.")
    page: FilePath | None = key(None, "Your own HTML around the form, which replaces `<!-- inline -->`.")


class SessionRules(Section):
    enabled: Flag = key(True, "Give each visitor a `deflect_session` cookie, which decisions can name.")
    lifetime: Lifetime = key(3600, "How long a session lasts. Use renews it after half of that.")
    verify: Flag = key(True, "Replace a session cookie that was not signed for this client and host.")


class Site(SiteSection):
    challenge: Annotated[SiteChallenge, one_of(SiteChallenge)] = key(
        SiteChallenge.OFF,
        'Challenge every visitor: under "auto" only in a flood, and otherwise always. Under "no_block",'
        " failing it is never punished.",
    )
    auto_requests_per_second: Rate | None = key(None, "Overrides `http.challenge.auto_requests_per_second`.")
    challenge_exceptions: tuple[UrlPath, ...] = key(
        (), "Path prefixes spared from the site-wide challenge and from run-time challenges."
    )
    protected_paths: tuple[UrlPath, ...] = key(
        (),
        "Path prefixes that need the password, in any letter case. They also hold with or without `www.`, for"
        " a wildcard's hosts that have a site of their own, and for hosts that no site names. Writing `[]`"
        " keeps other sites' paths off this one.",
    )
    protected_path_exceptions: tuple[UrlPath, ...] = key(
        (), "Exact paths that need neither the password nor the site-wide challenge."
    )
    password_hash: PasswordHash | None = key(
        None, "From `inline password`. Without one, the paths stay closed."
    )
    password_from: Host | None = key(None, "A parent domain whose password and logins work here as well.")
    login_lifetime: Lifetime | None = key(None, "Overrides `http.login.lifetime`.")
    bind_to_user_agent: Flag = key(False, "Bind solved challenges to the User-Agent instead of the address.")
    ignore_baskerville: Flag = key(False, "Disregard decisions that came from Baskerville.")
    disable_logging: Flag = key(False, "Write this site's bans to `ban_log_temp` instead of `ban_log`.")
    user_agents: UserAgents = key(UserAgents(), "This site's User-Agent lists.")
    rule: tuple[LogRule, ...] = key((), "This site's log rules, as `[[http.site.rule]]` tables.")

    @model_validator(mode="after")
    def _paths_are_not_hosts(self) -> Self:
        hosts = {name.removeprefix("www.") for name in self.names}
        for path in self.protected_paths:
            if path[1:].partition("/")[0].lower().removeprefix("www.") in hosts:
                raise ValueError(f"protected_paths has {path}; leave out the host, which is in names")
        return self

    @property
    def has_password(self) -> bool:
        return bool(self.protected_paths or self.password_hash or self.password_from)

    @property
    def is_public(self) -> bool:
        return "protected_paths" in self.model_fields_set and not self.protected_paths

    def warnings(self) -> Iterator[str]:
        name = self.names[0]
        for path in self.protected_paths:
            if " " in path:
                yield f'site {name} protects the one path "{path}"; if that is meant, write the space as %20'
        if self.protected_paths and not (self.password_hash or self.password_from):
            yield f"site {name} has no password_hash, so its protected paths are closed to everyone"
        if self.password_hash and not parse_hash(self.password_hash).salt:
            yield f"site {name} has an unsalted password_hash; make a stronger one with `inline password`"
        if self.bind_to_user_agent:
            yield f"site {name} binds challenges to the User-Agent, so bots can share one solution"


class HttpRules(Section):
    report_only: Flag | None = key(None, "Overrides the top-level key. Passwords are still required.")
    listen: Listen = key(Endpoint("127.0.0.1", 8081), "Where nginx reaches the gate.", restart=True)
    admin_listen: Listen | None = key(
        None, "Where Banjax's admin routes answer, with no authentication; off when absent.", restart=True
    )
    trusted_proxies: tuple[Network, ...] = key(
        LOOPBACK, "Who may connect to either port, send syslog, or stand between a client and a log's writer."
    )
    user: Text | None = key(
        None,
        "The account of the web process, when Inline runs as root. Default: `inline`, or else `nobody`.",
        restart=True,
    )
    secret: Secret | None = key(
        None, "Signs cookies; give a whole fleet the same one. Default: generated, and kept in `state_dir`."
    )
    access_log: Logs = key(
        (), "The logs that the rules are run on: files, or what `trusted_proxies` send by syslog."
    )
    log_host: Host | None = key(None, "The host of log lines that name none, as in the combined format.")
    ban_log: FilePath | None = key(None, "Where to write Banjax's ban log; off when absent.")
    ban_log_temp: FilePath | None = key(
        None, "For sites with `disable_logging`. Default: `ban_log` + `.tmp`."
    )
    decision_duration: Lifetime = key(300, "How long a rule's allow, challenge or deny lasts.")
    block_duration: Lifetime = key(300, "How long a rule's block, or a penalty for failed challenges, lasts.")
    ipv6_prefix_length: Annotated[int, whole(32, 128)] = key(
        64, "IPv6 addresses in one prefix are one client."
    )
    max_table_size: Annotated[int, whole(16, 10_000_000)] = key(
        100_000, "Counters kept in each table; the least recently used makes room.", restart=True
    )
    config_version: Text = key("", "Any text; the admin route `/info` returns it.")
    user_agents: UserAgents = key(UserAgents(), "User-Agent lists for every site.")
    challenge: ChallengeRules = key(ChallengeRules(), "The proof of work.")
    login: LoginRules = key(LoginRules(), "Logging in to protected paths.")
    session: SessionRules = key(SessionRules(), "The session cookie.")
    rule: tuple[LogRule, ...] = key((), "Log rules for every site, as `[[http.rule]]` tables.")
    site: tuple[Site, ...] = key((), "Settings for particular hosts, as `[[http.site]]` tables.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        named: dict[str, Site] = {}
        for site in self.site:
            for name in site.names:
                if named.setdefault(name, site) is not site:
                    raise ValueError(f"lists the host {name} in two sites; keep one")
        for parent in (site.password_from for site in self.site if site.password_from):
            if "*" in parent or parent not in named or not named[parent].password_hash:
                raise ValueError(f"password_from names {parent}, which is not a site with a password_hash")
        if self.admin_listen and self.admin_listen.port == self.listen.port:
            raise ValueError("admin_listen needs a port of its own, so that nginx cannot reach it")
        self.patterns()
        return self

    def patterns(self) -> Patterns:
        return Patterns(rule.pattern for _, rule in self.every_rule())

    def every_rule(self) -> list[tuple[Site | None, LogRule]]:
        """The log rules in the order that they run, each with its site."""
        own: list[tuple[Site | None, LogRule]] = [(site, rule) for site in self.site for rule in site.rule]
        return own + [(None, rule) for rule in self.rule]

    def duration_of(self, rule: LogRule) -> int:
        usual = self.block_duration if rule.decision is RuleDecision.BLOCK else self.decision_duration
        return rule.duration or usual

    def flood_threshold(self, site: Site) -> int:
        return site.auto_requests_per_second or self.challenge.auto_requests_per_second

    def warnings(self) -> Iterator[str]:
        if not self.session.enabled and any(site.challenge is SiteChallenge.AUTO for site in self.site):
            yield 'http.session is off, so challenge = "auto" cannot spare those who were already browsing'
        if any(site.has_password for site in self.site) and not any(
            site.protected_paths for site in self.site
        ):
            yield 'a password protects nothing without protected_paths; ["/"] is the whole site'
        if self.every_rule() and not self.access_log:
            yield "[http] has log rules but no access_log, so they will run only in `inline replay`"
        for log in self.access_log:
            if isinstance(log, Syslog) and len(log.tag) < SHORTEST_GOOD_SECRET and _is_exposed(log.server):
                yield (
                    f"{log} has no secret tag of {SHORTEST_GOOD_SECRET} characters or more, so whoever"
                    " can forge a trusted proxy's address can have any client banned"
                )
        if self.secret and len(self.secret) < SHORTEST_GOOD_SECRET:
            yield "http.secret signs logins and is short enough to guess; leave it out to have one made"
        if self.admin_listen and _is_exposed(self.admin_listen):
            yield "http.admin_listen is not on loopback, and its routes have no authentication"


def _as_logged(letter: str) -> str:
    """Each of its bytes is `\\xNN` in a path, and `%NN` in a query."""
    spelt = "".join(rf"(?:\\x|%){byte:02X}" for byte in letter.encode())
    return f"(?i:{spelt})"


def _is_exposed(endpoint: Endpoint) -> bool:
    return not ipaddress.ip_address(endpoint.host).is_loopback
