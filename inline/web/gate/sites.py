"""The rules of each site, ready for a request.

The gate cannot see which names lead to the same pages, so protected paths add up where other keys do not. A
host has those of its own site, of its name with or without `www.`, and of each wildcard above it. A host that
no site names could lead to any of them, and has them all. `protected_paths = []` ends the adding.
"""

from collections.abc import Iterator

from inline.decisions.model import DecisionType
from inline.decisions.static_lists import for_host
from inline.rules.http import HttpRules, Site, UserAgents
from inline.web.gate.urls import certain_path, configured_path, folded, is_among

# A visitor chooses the User-Agent anyway, and must not also choose how long the search takes.
MAX_AGENT_LENGTH = 512


class AgentLists:
    def __init__(self, lists: UserAgents) -> None:
        self._patterns = lists.patterns()
        self._types = {
            regex: kind
            for kind in (DecisionType.ALLOW, DecisionType.CHALLENGE, DecisionType.DENY)
            for regex in getattr(lists, kind)
        }

    def entry_for(self, agent: str) -> tuple[DecisionType, str] | None:
        """The harshest list that matches, and the pattern in it."""
        if not self._patterns:
            return None
        found = self._patterns.found_in(agent[:MAX_AGENT_LENGTH].encode("latin-1").decode(errors="replace"))
        return max(
            ((self._types[each], each) for each in found), key=lambda each: each[0].severity, default=None
        )


class SitePolicy:
    def __init__(self, rules: Site, agents: AgentLists) -> None:
        self.rules = rules
        self.agents = agents
        self.has_password = rules.has_password
        self._protected = protected_prefixes(rules)
        self._open = password_exceptions(rules)
        self._unchallenged = tuple(map(configured_path, rules.challenge_exceptions))

    def protects(self, target: str) -> bool:
        return is_among(target, self._protected)

    def is_password_exception(self, target: str) -> bool:
        path = certain_path(target) if self._open else ""
        return bool(path) and path.rstrip("/") in self._open

    def is_challenge_exception(self, target: str) -> bool:
        return bool(self._unchallenged) and certain_path(target).startswith(self._unchallenged)


class Sites:
    def __init__(self, http: HttpRules) -> None:
        sites = sites_by_name(http)
        agents = {lists: AgentLists(lists) for lists in {site.user_agents for site in sites.values()}}
        self._by_name = {name: SitePolicy(site, agents[site.user_agents]) for name, site in sites.items()}
        self._protecting = [site for site in self._by_name.values() if site.rules.protected_paths]
        exceptions = [configured_path(path) for path in http.challenge.exceptions]
        self._exempt_paths = set(exceptions)
        self._exempt_folders = tuple(path for path in exceptions if path.endswith("/"))

    def is_exempt_everywhere(self, target: str) -> bool:
        path = certain_path(target)
        return path in self._exempt_paths or path.startswith(self._exempt_folders)

    def get(self, host: str) -> SitePolicy:
        return for_host(self._by_name, host) or self._by_name["*"]

    def may_protect(self, host: str, target: str) -> bool:
        """Whether a request could be for a protected path. An empty host or target is unknown."""
        sites = [self.get(host)] if host else self._protecting
        return any(site.protects(target) if target else site.rules.protected_paths for site in sites)


def protected_prefixes(site: Site) -> tuple[str, ...]:
    return tuple(sorted({folded(configured_path(path).rstrip("/")) for path in site.protected_paths}))


def password_exceptions(site: Site) -> set[str]:
    return {configured_path(path).rstrip("/") for path in site.protected_path_exceptions}


def sites_by_name(http: HttpRules) -> dict[str, Site]:
    """Each name, its twin and `*`, with all the protected paths that hold there."""
    listed = {name: site for site in http.site for name in site.names}
    sites = {}
    for name in {*listed, *map(twin, listed)} - {"*"}:
        own = for_host(listed, name) or listed[twin(name)]
        covering = [*_covering(listed, name), *([] if name in listed else _covering(listed, twin(name)))]
        keeper = next((each for each in covering if each.has_password), own)
        sites[name] = _protected_by(own, covering, keeper)
    rest = sites["*"] = listed.get("*") or Site(names=("*",))
    protecting = [site for site in http.site if site.protected_paths]
    if protecting and not (rest.protected_paths or rest.is_public):
        # One site's password must not open another's pages.
        keeper = protecting[0] if len(protecting) == 1 else Site(names=("*",))
        sites["*"] = _protected_by(rest, protecting, keeper)
    return sites


def twin(name: str) -> str:
    """The same name, with or without `www.`."""
    if name.startswith(("*", "[")):
        return name
    return name.removeprefix("www.") if name.startswith("www.") else f"www.{name}"


def _covering(listed: dict[str, Site], name: str) -> Iterator[Site]:
    """The sites whose protected paths hold for a name, the nearest first."""
    labels = name.split(".")
    wildcards = [".".join(["*", *labels[start:]]) for start in range(1, len(labels) + 1)]
    names = [name, twin(name), *wildcards]
    for each in names:
        if site := listed.get(each):
            yield site
            if site.is_public and (each == name or each in wildcards):
                return


def _protected_by(own: Site, covering: list[Site], keeper: Site) -> Site:
    """`keeper` is the one whose password opens the paths."""
    return own.but(
        protected_paths=tuple(path for site in covering for path in site.protected_paths),
        protected_path_exceptions=own.protected_path_exceptions + keeper.protected_path_exceptions,
        password_hash=keeper.password_hash,
        password_from=keeper.password_from,
        login_lifetime=own.login_lifetime or keeper.login_lifetime,
    )
