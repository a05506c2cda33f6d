"""The rules of each site, ready for a request."""

from inline.decisions.model import DecisionType
from inline.decisions.static_lists import for_host
from inline.rules.http import HttpRules, Site, UserAgents
from inline.web.gate.urls import configured_path, path_readings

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
    def __init__(self, rules: Site) -> None:
        self.rules = rules
        self.agents = AgentLists(rules.user_agents)
        self.has_password = bool(rules.protected_paths or rules.password_hash or rules.password_from)
        self._protected = tuple(configured_path(path).rstrip("/").lower() for path in rules.protected_paths)
        self._open = {configured_path(path).rstrip("/") for path in rules.protected_path_exceptions}
        self._unchallenged = tuple(map(configured_path, rules.challenge_exceptions))

    def protects(self, target: str) -> bool:
        """Letter case is ignored, because some origins ignore it."""
        return any(path.lower().startswith(self._protected) for path in path_readings(target))

    def is_password_exception(self, target: str) -> bool:
        return bool(self._open) and all(path.rstrip("/") in self._open for path in path_readings(target))

    def is_challenge_exception(self, target: str) -> bool:
        return bool(self._unchallenged) and all(
            path.startswith(self._unchallenged) for path in path_readings(target)
        )


class Sites:
    def __init__(self, http: HttpRules) -> None:
        self._by_name: dict[str, SitePolicy] = {}
        for site in http.site:
            self._by_name |= dict.fromkeys(site.names, SitePolicy(site))
        self._unlisted = SitePolicy(Site(names=("*",)))
        self._protecting = [site for site in set(self._by_name.values()) if site.rules.protected_paths]
        exceptions = [configured_path(path) for path in http.challenge.exceptions]
        self._exempt_paths = set(exceptions)
        self._exempt_folders = tuple(path for path in exceptions if path.endswith("/"))

    def is_exempt_everywhere(self, target: str) -> bool:
        return all(
            path in self._exempt_paths or path.startswith(self._exempt_folders)
            for path in path_readings(target)
        )

    def get(self, host: str) -> SitePolicy:
        return for_host(self._by_name, host) or self._unlisted

    def may_protect(self, host: str, target: str) -> bool:
        """Whether a request could be for a protected path. An empty host or target is unknown."""
        sites = [self.get(host)] if host else self._protecting
        return any(site.protects(target) if target else site.rules.protected_paths for site in sites)
