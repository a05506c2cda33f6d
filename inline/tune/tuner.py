"""Find the servers, measure, leave attacks out, fit, and check the result by replay."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from inline.decisions.prefix import Prefix, PrefixSet
from inline.engine.dns.reasons import WIDE_RATE
from inline.engine.outcome import BLOCKED
from inline.metrics import TABLE_ENTRIES
from inline.replay.summary import Summary
from inline.rules import Rules
from inline.rules.dns import MAX_ACCOUNTS, MAX_BYTE_RATE, MAX_RATE, MAX_WIDE_FACTOR, DnsRules, SlipBy
from inline.rules.floods import MAX_MEGABITS, FloodRules
from inline.rules.tcp import EVERY_PORT, TcpRules, spans_of
from inline.rules.values import IPNetwork
from inline.tune.attack_filter import AttackFilter, Trial
from inline.tune.capture_passes import Passes, Progress
from inline.tune.hosts import heavy_servers, name_for, with_tables
from inline.tune.limits import HOST_PACKETS, LIMITS, MEGABITS, Limit, Place, enforcing, fitted, with_values
from inline.tune.peaks import Peak, Peaks
from inline.tune.recursion import Recursion, RecursionFinder
from inline.tune.services import Discovery, Found, choose
from inline.tune.survey import Survey
from inline.tune.suspects import SuspectedAttack, attacks_of
from inline.wire.address import Address, address_of

NEAREST = 3
MAX_PORT_RANGES = 15  # with more, "all" is easier to read
WIDENING = 4  # each step of `dns.wide_factor` takes another pass
ENOUGH_RESPONSES = 1000
ENOUGH_CONNECTIONS = 100


@dataclass(frozen=True)
class Options:
    # A burst that the capture's seconds cut in two can fall within one of the gateway's. That takes 2.
    headroom: float = 3
    strict: bool = False
    fit_all: bool = False
    servers: tuple[IPNetwork, ...] = ()
    attacks: Sequence[Path] = ()


class Fit(NamedTuple):
    place: Place
    peak: int
    value: int
    is_on: bool  # or only suggested
    nearest: list[Peak]


class Defence(NamedTuple):
    """What the rules do to one capture of an attack."""

    path: Path
    attacks: list[SuspectedAttack]  # empty if none stood out, and then the whole file was taken for one
    trial: Trial
    strict: Trial | None  # with the suggested limits on too


@dataclass(frozen=True)
class Tuning:
    rules: Rules
    found: Found
    recursion: Recursion
    settings: dict[tuple[str, str], Any]  # keys besides the limits that were set, by table and key
    fits: list[Fit]
    spared: list[Place]  # new limits that are kept away from a zone or a host which had none
    capture: Summary
    ordinary: Survey
    attacks: list[SuspectedAttack]
    check: Summary  # of the ordinary traffic under `rules`
    defences: list[Defence]

    @property
    def thin(self) -> list[str]:
        """The tables that had too little traffic to judge by."""
        enough = {
            "dns": self.ordinary.responses >= ENOUGH_RESPONSES,
            "tcp": self.ordinary.finished >= ENOUGH_CONNECTIONS,
        }
        return [table for table in enough if getattr(self.rules, table) and not enough[table]]

    @property
    def limited(self) -> dict[str, int]:
        """Ordinary frames that the rules limit, by reason. The block list is meant to."""
        return {reason: count for reason, count in self.check.reasons.items() if reason != BLOCKED.name}

    @property
    def lost(self) -> int:
        return sum(self.limited.values()) - self.check.delayed


def tune(paths: Sequence[Path], base: Rules, options: Options, progress: Progress | None = None) -> Tuning:
    passes = Passes(paths, progress)
    attacks = {path: Passes([path], progress, "attack pass") for path in options.attacks}
    if options.servers:
        base = base.with_servers(options.servers)
    discovery = Discovery(base.dns.ports if base.dns else DnsRules().ports)
    finder = RecursionFinder(base)
    found = choose(discovery, passes.replay(Rules(), [discovery, finder]).targets, base)
    recursion = finder.among(found.servers)
    settings, spared = _settings(base, found, options), _spared(base)
    rules = _with_settings(base.but(floods=base.floods or FloodRules()), settings)
    rules = with_values(rules, dict.fromkeys(spared, 0))
    resolvers = [address_of(each) for each in recursion.resolvers]
    if found.name_servers.difference(resolvers):
        rules = _with_resolvers(rules, resolvers, recursion)
    elif added := _unlisted(recursion.exempt, base.dns.exempt if base.dns else ()):
        settings["dns", "exempt"] = (*(base.dns.exempt if base.dns else ()), *added)
        rules = _with_settings(rules, settings)

    survey = Survey(rules)
    capture = passes.survey(survey)
    survey, suspects = (survey, []) if options.fit_all else passes.separate(rules, survey, recursion.fitted)
    unsolicited = next(each for each in survey.fitted if each.place == Place(HOST_PACKETS))
    if heavy := heavy_servers(rules, unsolicited, options.headroom):
        for server in heavy:
            rules, hosts = with_tables(rules, [server], name_for(server))
            rules = _with_own_limits(rules, hosts, [HOST_PACKETS, MEGABITS])
        survey = Survey(rules)
        passes.survey(survey, suspects)
    fits = [_fit(peaks, survey, rules, base, options) for peaks in survey.fitted]
    settings |= _table_size(survey, rules, options)
    rules = with_values(_with_settings(rules, settings), {fit.place: fit.value for fit in fits if fit.is_on})
    check = passes.replay(enforcing(rules), [], suspects)
    while rules.dns and WIDE_RATE.name in check.reasons and 0 < rules.dns.wide_factor < MAX_WIDE_FACTOR:
        settings["dns", "wide_factor"] = min(WIDENING * rules.dns.wide_factor, MAX_WIDE_FACTOR)
        rules = _with_settings(rules, settings)
        check = passes.replay(enforcing(rules), [], suspects)
    return Tuning(
        rules=rules,
        found=found,
        recursion=recursion,
        settings=settings,
        fits=fits,
        spared=spared,
        capture=capture,
        ordinary=survey,
        attacks=attacks_of(suspects),
        check=check,
        defences=[_defend(path, attack, rules, fits) for path, attack in attacks.items()],
    )


def _settings(base: Rules, found: Found, options: Options) -> dict[tuple[str, str], Any]:
    """What was found, wherever the user has not chosen. With nothing found, DNS gets its floors."""
    settings: dict[tuple[str, str], Any] = {}
    if options.servers or (found.servers and not base.gateway.servers):
        listed = [network for host in base.host for network in host.addresses]
        settings["gateway", "servers"] = options.servers or (*listed, *_unlisted(found.servers, listed))
    # A DNS port changes how its packets are read, so a list that the user wrote is left alone.
    if found.dns_ports and not (base.dns and "ports" in base.dns.model_fields_set):
        settings["dns", "ports"] = tuple(sorted({*found.dns_ports, *(base.dns.ports if base.dns else ())}))
    ports = set(base.tcp.ports if base.tcp else ())
    if not ports.issuperset(found.tcp_ports):
        ports.update(found.tcp_ports)
        is_short = len(spans_of(ports)) <= MAX_PORT_RANGES
        settings["tcp", "ports"] = tuple(sorted(ports) if is_short else range(1, EVERY_PORT.last + 1))
    if not (base.dns or base.tcp or found.dns_ports or found.tcp_ports):
        settings["dns", "ports"] = DnsRules().ports
    if not base.dns and ("dns", "ports") in settings:
        settings["dns", "slip_by"] = SlipBy.CLIENT  # no real client in a flooded prefix is starved of slips
    return settings


def _unlisted(networks: Sequence[IPNetwork], listed: Sequence[IPNetwork]) -> list[IPNetwork]:
    ranges = PrefixSet(map(Prefix.of, listed))
    return [each for each in networks if not ranges.covers(Prefix.of(each))]


def _with_resolvers(rules: Rules, resolvers: list[Address], recursion: Recursion) -> Rules:
    """Beside an authoritative server, what a resolver's clients need is for the resolver alone."""
    if not rules.dns or not (recursion.fitted or _unlisted(recursion.exempt, rules.dns.exempt)):
        return rules
    usual = rules.dns.exempt
    rules, places = with_tables(rules, resolvers, "resolver")
    hosts = list(rules.host)
    for place in places:
        listed = hosts[place].changes("dns").get("exempt", usual)
        if added := _unlisted(recursion.exempt, listed):
            hosts[place] = hosts[place].setting("dns", exempt=(*listed, *added))
    limits = [
        each for each in LIMITS if each.table == "dns" and not each.catch and Place(each).written(rules) != 0
    ]
    return _with_own_limits(rules.but(host=tuple(hosts)), places, limits if recursion.fitted else [])


def _with_own_limits(rules: Rules, hosts: list[int], limits: list[Limit]) -> Rules:
    """A host is measured apart for each limit that it sets. The value stands in until it is fitted."""
    own = [Place(limit, host=host) for host in hosts for limit in limits]
    return with_values(rules, {place: MAX_RATE for place in own if place.written(rules) is None})


def _with_settings(rules: Rules, settings: dict[tuple[str, str], Any]) -> Rules:
    for (name, key), value in settings.items():
        table = getattr(rules, name) or {"dns": DnsRules, "tcp": TcpRules}[name]()
        rules = rules.but(**{name: table.but(**{key: value})})
    return rules


def _spared(base: Rules) -> list[Place]:
    """A zone's or host's `responses_per_second = 0` lifts the limits that default to it, and no others."""
    new = [each for each in LIMITS if each.table == "dns" and not each.catch]
    tables = [Place(LIMITS[0], zone) for zone in range(len(base.dns.zone) if base.dns else 0)]
    tables += [Place(LIMITS[0], host=host) for host in range(len(base.host))]
    places = [table._replace(limit=limit) for table in tables if table.written(base) == 0 for limit in new]
    return [each for each in places if Place(each.limit).written(base) is None and each.written(base) is None]


def _fit(peaks: Peaks, survey: Survey, rules: Rules, base: Rules, options: Options) -> Fit:
    place, limit = peaks.place, peaks.place.limit
    if limit.key == "requests_per_second":
        # A capture can lack queries, but each response shows that there was one.
        responses = [each for each in survey.fitted if each.place.limit.key == "all_per_second"]
        peaks = max([peaks, *(each for each in responses if each.place.host == place.host)], key=Peaks.peak)
    highest = {"bytes": MAX_BYTE_RATE, MEGABITS.unit: MAX_MEGABITS}.get(limit.unit, MAX_RATE)
    written = place.written(rules)
    # The server's backlog decides how many may be half-open, and the user knows that better than we do.
    floor = (written or limit.floor) if limit.scope == "service" else limit.floor
    value = min(fitted(peaks.peak(), options.headroom, floor), highest)
    # What a customer was given stays, unless its ordinary traffic would be limited.
    given = place.written(base) if place.host is not None and place.host < len(base.host) else None
    value = given if given and peaks.peak() <= given else value
    return Fit(place, peaks.peak(), value, _is_on(limit, written, options), peaks.leaders()[:NEAREST])


def _is_on(limit: Limit, written: int | None, options: Options) -> bool:
    if limit.catch:
        return bool(written) or options.strict
    return written != 0 or limit is LIMITS[0]  # a 0 was a choice, unless it leaves nothing to tune


def _table_size(survey: Survey, rules: Rules, options: Options) -> dict[tuple[str, str], Any]:
    """Idle accounts are reused before the table grows, so its size is the most that were ever in use."""
    if not rules.dns or survey.engine is None:
        return {}
    entries = {
        each.labels: each.value for each in survey.engine.metrics() if each.metric == TABLE_ENTRIES.name
    }
    size = fitted(int(entries["dns_accounts",]), options.headroom, rules.dns.max_table_size)
    return {("dns", "max_table_size"): min(size, MAX_ACCOUNTS)} if size > rules.dns.max_table_size else {}


def _defend(path: Path, passes: Passes, rules: Rules, fits: list[Fit]) -> Defence:
    survey = Survey(rules)
    passes.survey(survey)
    suspects = passes.separate(rules, survey)[1]

    def trial(tried: Rules) -> Trial:
        observer = Trial(AttackFilter(suspects, tried), tried)
        passes.replay(enforcing(tried), [observer])
        return observer

    suggested = {fit.place: fit.value for fit in fits if not fit.is_on and fit.place.limit.catch}
    strict = trial(with_values(rules, suggested)) if suggested else None
    return Defence(path, attacks_of(suspects), trial(rules), strict)
