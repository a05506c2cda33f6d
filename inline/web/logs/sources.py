"""All the logs that `access_log` names, read as one. The supervisor does this, and parses no line."""

from collections import Counter

from inline.rules.http import HttpRules
from inline.rules.http_values import Syslog
from inline.web.clients import trusted_proxies
from inline.web.logs.follow import LogFollower
from inline.web.logs.syslog import SyslogReceiver


class LogSources:
    """`apply` and `read` touch files, so call them in a thread, one at a time."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.by_name: dict[str, LogFollower | SyslogReceiver] = {}

    @property
    def backlog(self) -> int:
        return sum(each.backlog for each in self.by_name.values())

    @property
    def problems(self) -> dict[str, str]:
        return {name: each.problem for name, each in self.by_name.items() if each.problem}

    def apply(self, http: HttpRules) -> None:
        """A log that stays keeps its place."""
        logs, proxies = {str(each): each for each in http.access_log}, trusted_proxies(http)
        for name in self.by_name.keys() - logs.keys():
            self.by_name[name].close()
        sources: dict[str, LogFollower | SyslogReceiver] = {}
        for name, log in logs.items():
            source = self.by_name.get(name)
            if not isinstance(log, Syslog):
                source = source or LogFollower(log)
            elif isinstance(source, SyslogReceiver):
                source.proxies, source.tag = proxies, log.tag.encode()
            else:
                source = SyslogReceiver(log, proxies, self.counts)
            sources[name] = source
        self.by_name = sources

    def read(self, now: float) -> bytes:
        return b"".join(each.read(now) for each in self.by_name.values())

    def close(self) -> None:
        for each in self.by_name.values():
            each.close()
