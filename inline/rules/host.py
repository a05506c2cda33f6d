"""The `[[host]]` tables, which override keys for some of `gateway.servers`."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import create_model, model_validator

from inline.rules.dns import DnsRules
from inline.rules.floods import FloodRules
from inline.rules.section import REQUIRED, Section, key
from inline.rules.spans import Span, first_matches, span_of
from inline.rules.tcp import Mode, TcpRules
from inline.rules.values import Flag, IPNetwork, Network, matching, network_text

MAX_HOSTS = 10_000
TABLES = ("floods", "dns", "tcp")
# Every other key of those tables can differ by host.
SHARED_KEYS = {
    "all hosts share the table that it sizes": "max_table_size syn_retry_table_size known_good_size",
    "all hosts share the table of connections": (
        "amemthresh am_droprate drop_entry drop_packet secure_tcp timeouts"
    ),
    "a client that one host has proven is known-good at all": "known_good_timeout known_good_budget",
    "it limits what the gateway itself sends": "challenges_per_second",
    "one set of the kernel's rules serves all hosts": (
        "ports symmetric syn_proxy syn_proxy_mss syn_proxy_window_scale"
    ),
    "a zone's limits hold at every host": "zone",
}
CAUSES = {name: cause for cause, names in SHARED_KEYS.items() for name in names.split()}

HostName = Annotated[
    str,
    matching(
        'up to 64 ASCII letters, digits, ".", "-" and "_", with a letter among them',
        r"(?=.*[A-Za-z])\w[\w.-]{0,63}",
    ),
]


class Overrides(Section):
    """The keys of one table that can differ by host. One that is left out is None."""

    shared: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _can_differ(cls, table: Any) -> Any:
        for written in table if isinstance(table, dict) else ():
            if (name := written.replace("-", "_")) in cls.shared:
                raise ValueError(f"{name} cannot differ by host, because {CAUSES[name]}")
        return table


def _overrides_of(table: type[Section], name: str) -> type[Overrides]:
    keys: dict[str, Any] = {
        each: (field.rebuild_annotation() | None, key(None, field.description or ""))
        for each, field in table.model_fields.items()
        if each not in CAUSES
    }
    overrides = create_model(name, __base__=Overrides, __module__=__name__, **keys)
    overrides.shared = frozenset(table.model_fields.keys() & CAUSES)
    return overrides


if TYPE_CHECKING:
    from inline.rules.host import Overrides as HostDns
    from inline.rules.host import Overrides as HostFloods
    from inline.rules.host import Overrides as HostTcp
else:
    HostFloods = _overrides_of(FloodRules, "HostFloods")
    HostDns = _overrides_of(DnsRules, "HostDns")
    HostTcp = _overrides_of(TcpRules, "HostTcp")


class HostRules(Section):
    name: HostName = key(REQUIRED, "What `why`, `attacks --target` and the metrics call it.")
    addresses: tuple[Network, ...] = key(REQUIRED, "Its part of `gateway.servers`; the narrowest entry wins.")
    report_only: Flag | None = key(None, "Overrides that key of the three tables below, and for blocks.")
    floods: HostFloods | None = key(None, "What differs from `[floods]`.")
    dns: HostDns | None = key(None, "What differs from `[dns]`.")
    tcp: HostTcp | None = key(None, "What differs from `[tcp]`.")

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if not self.addresses:
            raise ValueError("addresses must list at least one address or network")
        if Mode.TRIGGERED in [each for each in self.changes("tcp").values() if isinstance(each, Mode)]:
            raise ValueError("mode 2 starts a defence at every host, so it belongs in [tcp]")
        return self

    def changes(self, table: str) -> dict[str, Any]:
        """The keys that it sets in one of TABLES, or in `decisions`, which takes only its `report_only`."""
        own = getattr(self, table, None)
        written = {name: getattr(own, name) for name in own.model_fields_set} if own else {}
        if written.get("report_only") is None:
            written["report_only"] = self.report_only
        return {name: value for name, value in written.items() if value is not None}

    def setting(self, table: str, **changes: Any) -> Self:
        """A copy that sets these keys of one of TABLES too."""
        own = getattr(self, table) or {"floods": HostFloods, "dns": HostDns, "tcp": HostTcp}[table]()
        return self.but(**{table: own.but(**changes)})

    def without_report_only(self) -> Self:
        tables = {name: table.but(report_only=None) for name, table in self if isinstance(table, Overrides)}
        return self.but(report_only=None, **tables)


def host_spans(hosts: Sequence[HostRules]) -> list[tuple[Span, int]]:
    """The addresses at which each host wins, with its place among the tables. The narrowest entry wins."""
    entries = [(span_of(network), index) for index, host in enumerate(hosts) for network in host.addresses]
    return first_matches(sorted(entries, key=lambda entry: entry[0][1] - entry[0][0]))


def overlaps(hosts: Sequence[HostRules]) -> Iterator[str]:
    names: set[str] = set()
    owners: dict[IPNetwork, HostRules] = {}
    for host in hosts:
        if host.name.lower() in names:
            yield f'host "{host.name}": two tables have this name; join them, or rename one'
        names.add(host.name.lower())
        for network in host.addresses:
            if owner := owners.get(network):
                where = "twice" if owner is host else f'as host "{owner.name}" does'
                yield f'host "{host.name}": lists {network_text(network)} {where}; keep one'
            owners.setdefault(network, host)
    winners = {index for _, index in host_spans(hosts)}
    for index, host in enumerate(hosts):
        if index not in winners and all(owners[network] is host for network in host.addresses):
            yield f'host "{host.name}": would apply to nothing, because narrower entries cover all of it'


def outside(hosts: Sequence[HostRules], servers: Iterable[IPNetwork]) -> Iterator[str]:
    protected = [span for span, _ in first_matches([(span_of(each), True) for each in servers])]
    for host in hosts:
        for network in host.addresses:
            first, end = span_of(network)
            at = bisect_right(protected, first, key=lambda each: each[0])
            if at == 0 or protected[at - 1][1] < end:
                yield f'host "{host.name}": {network_text(network)} is not within gateway.servers'
