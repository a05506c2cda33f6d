"""The whole rules file."""

from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any, TypeVar

from pydantic import ValidationInfo, field_validator

from inline.rules.attacks import MAX_RECEIVERS, AttackRules, NotifyRules
from inline.rules.dashboard import DashboardRules
from inline.rules.decisions import DecisionRules, allow_is_for_clients
from inline.rules.dns import DnsRules
from inline.rules.evidence import EvidenceRules
from inline.rules.filters import MAX_FILTERS, FilterRules, filter_instead_of_block
from inline.rules.floods import FloodRules
from inline.rules.gateway import GatewayRules, MetricsRules
from inline.rules.host import MAX_HOSTS, TABLES, HostRules, outside, overlaps
from inline.rules.http import HttpRules
from inline.rules.kafka import KafkaRules
from inline.rules.section import Section, key
from inline.rules.tcp import TcpRules
from inline.rules.values import Flag, IPNetwork, first_inside
from inline.rules.xdp import XdpRules

Answer = TypeVar("Answer")


class Rules(Section):
    report_only: Flag = key(False, "Count, and let everything pass. Each table may override it.")
    gateway: GatewayRules = key(GatewayRules(), "What is protected, and how packets are queued.")
    metrics: MetricsRules | None = key(None, "Prometheus metrics; off when absent.", restart=True)
    dashboard: DashboardRules | None = key(None, "A live page, read-only; off when absent.")
    dns: DnsRules | None = key(None, "DNS response rate limiting; off when absent.")
    tcp: TcpRules | None = key(None, "TCP flood defences; off when absent.")
    floods: FloodRules | None = key(None, "Floods of any kind at a protected host; off when absent.")
    host: tuple[HostRules, ...] = key((), "Keys that differ for some of the servers.")
    filter: tuple[FilterRules, ...] = key((), "A static filter, which the kernel enforces.")
    xdp: XdpRules | None = key(None, "Run the BPF program in these interfaces' drivers, and not at tc.")
    decisions: DecisionRules = key(DecisionRules(), "Static decisions about addresses.")
    http: HttpRules | None = key(None, "The web gate and the log tailer; off when absent.")
    kafka: KafkaRules | None = key(None, "Decisions shared across a fleet; off when absent.", restart=True)
    evidence: EvidenceRules = key(EvidenceRules(), "Captures saved when an attack starts.")
    attacks: AttackRules = key(AttackRules(), "The history that `inline attacks` lists.")
    notify: tuple[NotifyRules, ...] = key((), "Somebody to tell of attacks and faults.")

    @field_validator("filter", "notify", "host", mode="before")
    @classmethod
    def _tables_are_few(cls, tables: Any, field: ValidationInfo) -> Any:
        most = {"filter": MAX_FILTERS, "notify": MAX_RECEIVERS, "host": MAX_HOSTS}[field.field_name or ""]
        if isinstance(tables, list) and len(tables) > most:
            raise ValueError(f"has {len(tables):,} tables, and the most is {most}")
        return tables

    def host_faults(self) -> Iterator[str]:
        """What is wrong with the `[[host]]` tables, in the light of each other and of the other tables."""
        yield from overlaps(self.host)
        if self.gateway.servers:
            yield from outside(self.host, self.gateway.servers)
        for host in self.host:
            for name in TABLES:
                if getattr(host, name) and not getattr(self, name):
                    yield f'host "{host.name}": {name}: overrides nothing, because the rules have no [{name}]'
            try:
                if self.tcp and host.tcp:
                    self.tcp.overridden(host.changes("tcp"))
            except ValueError as error:
                yield f'host "{host.name}": {error}'

    def with_servers(self, servers: Iterable[IPNetwork]) -> "Rules":
        return self.but(gateway=self.gateway.but(servers=tuple(servers)))

    def for_host(self, host: HostRules, names: Iterable[str] = TABLES) -> "Rules":
        """The rules, with those tables as they are at that host."""
        tables = {name: getattr(self, name) for name in names}
        changed = {name: table.overridden(host.changes(name)) for name, table in tables.items() if table}
        return self.but(host=(), **changed)

    def variants(self, name: str) -> list["Rules"]:
        """These rules, and then each way in which hosts change that table."""
        hosts = {frozenset(host.changes(name).items()): host for host in self.host}
        return [self, *(self.for_host(host, [name]) for changes, host in hosts.items() if changes)]

    def hosts_with(self, *, report_only: bool) -> list[str]:
        """The names of those that set this themselves, for any table that is on."""
        tables = [name for name in (*TABLES, "decisions") if getattr(self, name)]
        return [
            host.name
            for host in self.host
            if any(host.changes(table).get("report_only") is report_only for table in tables)
        ]

    def only_reports(self, section: Section | None) -> bool:
        """Whether a table counts without dropping: its own `report_only`, or else the top-level one."""
        own: bool | None = getattr(section, "report_only", None)
        return self.report_only if own is None else own

    def tables_that_only_report(self) -> list[str]:
        return [name for name, table in self if hasattr(table, "report_only") and self.only_reports(table)]

    def reporting_only(self, value: bool = True) -> "Rules":
        """These rules with every override cleared, so that nothing is dropped; or, with False, spared."""
        tables = {
            name: table.but(report_only=value)
            for name, table in self
            if isinstance(table, Section) and "report_only" in type(table).model_fields
        }
        if self.dns:
            zones = tuple(zone.but(report_only=value) for zone in self.dns.zone)
            tables["dns"] = self.dns.but(report_only=value, zone=zones)
        hosts = tuple(host.without_report_only() for host in self.host)
        return self.but(report_only=value, host=hosts, **tables)

    def warnings(self) -> Iterator[str]:
        if blocked := first_inside(self.decisions.block, self.gateway.servers):
            yield f"decisions.block lists {blocked}, but {filter_instead_of_block(blocked)}"
        if allowed := first_inside(self.decisions.allow, self.gateway.servers):
            yield f"decisions.allow: {allow_is_for_clients(allowed)}"
        if not self.gateway.fail_open and (watched := self.hosts_with(report_only=True)):
            yield f'host "{watched[0]}" only reports, but fail_open = false drops what no worker can judge'
        if not self.report_only:
            return
        for name in self.hosts_with(report_only=False):
            yield f'report_only is true, but host "{name}" sets it to false and so will drop packets'
        zones = self.dns.zone if self.dns else ()
        tables = [(f"[{name}]", table) for name, table in self]
        for name, table in (*tables, *((f"the zone {zone.names[0]}", zone) for zone in zones)):
            if isinstance(table, Section) and not self.only_reports(table):
                yield f"report_only is true, but {name} sets it to false and so will drop packets"
        if not self.gateway.fail_open:
            yield "report_only is true, but fail_open = false drops what no worker can judge"

    def all_warnings(self) -> list[str]:
        return [warning for section in self.sections() for warning in section.warnings()]


def remembered(work_out: Callable[[Rules], Answer]) -> Callable[[Rules], Answer]:
    """Keeps the answer for the latest rules. Unlike `functools.cache`, it need not hash every host."""
    latest: list[tuple[Rules, Answer]] = []

    @wraps(work_out)
    def answer(rules: Rules) -> Answer:
        known = next((each for each in latest if each[0] is rules), None) or (rules, work_out(rules))
        latest[:] = [known]
        return known[1]

    return answer
