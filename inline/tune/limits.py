"""What tuning watches, which keys it fits, and the arithmetic of a fit."""

import math
from collections import defaultdict
from typing import NamedTuple

from inline.rules import Rules

# Limits are round numbers, so that nobody takes them for exact science.
ROUND_STEPS = (10, 12, 15, 20, 25, 30, 40, 50, 60, 80, 100)


class Limit(NamedTuple):
    """A rate that is watched. With a `floor`, it is also a key that is fitted."""

    table: str
    key: str
    floor: int  # never fitted below this, however quiet the capture
    suspicious: int  # never taken for an attack below this; 0 is never at all
    attack: str  # what a flood of it is called
    unit: str
    scope: str = "account"  # or a total: "prefix", "service", "target" or "everyone"
    catch: str = ""  # why it stays off unless asked for


NEVER_SLIPS = "forged queries could lock a real prefix out"
BYSTANDERS = "it queues every query, and holds up new clients in a flood"
CROWDS = "a crowd behind one NAT could be refused"

HOST_PACKETS = Limit("floods", "packets_per_second", 2000, 2000, "flood", "unsolicited packets", "target")
NETWORK_PACKETS = HOST_PACKETS._replace(key="network_packets_per_second", floor=4000, suspicious=4000)
MEGABITS = Limit("floods", "megabits_per_second", 20, 20, "flood", "unsolicited megabits", "target")
LIMITS = (
    Limit("dns", "responses_per_second", 20, 60, "reflection", "answers"),
    Limit("dns", "nodata_per_second", 20, 60, "empty-answer flood", "empty answers"),
    Limit("dns", "nxdomains_per_second", 20, 60, "random-subdomain flood", "NXDOMAINs"),
    Limit("dns", "referrals_per_second", 20, 60, "referral flood", "referrals"),
    Limit("dns", "errors_per_second", 20, 60, "error flood", "errors"),
    Limit("dns", "same_answer_per_second", 100, 100, "wildcard flood", "answers"),
    Limit("dns", "zone_nodata_per_second", 200, 100, "empty-answer flood", "empty answers"),
    Limit("dns", "bytes_per_second", 200_000, 200_000, "reflection", "bytes", "prefix"),
    Limit("dns", "all_per_second", 200, 200, "query flood", "responses", "prefix", NEVER_SLIPS),
    Limit("dns", "requests_per_second", 200, 200, "query flood", "queries", "prefix", NEVER_SLIPS),
    Limit(
        "dns",
        "nxdomain_surge_per_second",
        200,
        200,
        "random-subdomain flood",
        "NXDOMAINs",
        "everyone",
        BYSTANDERS,
    ),
    Limit("tcp", "max_half_open", 1024, 0, "", "half-open connections", "service"),
    Limit("tcp", "connections_per_second", 100, 200, "connection flood", "connections", "prefix", CROWDS),
    HOST_PACKETS,
    NETWORK_PACKETS,
    MEGABITS,
)
# Floods from so many prefixes that no account fills. No key limits these, but they are not ordinary.
LARGE_ANSWERS = Limit("dns", "large", 0, 200, "reflection", "large answers", "everyone")
ERRORS = Limit("dns", "errors", 0, 200, "error flood", "errors", "everyone")
UNANSWERED = Limit("dns", "unanswered", 0, 200, "query flood", "unanswered queries", "everyone")
UNFINISHED = Limit("tcp", "unfinished", 0, 100, "SYN flood", "unfinished handshakes", "everyone")


class Place(NamedTuple):
    """Where a limit is written: in its table, or in one of the `[[dns.zone]]` or `[[host]]` tables."""

    limit: Limit
    zone: int | None = None
    host: int | None = None

    def written(self, rules: Rules) -> int | None:
        if self.host is not None:
            return rules.host[self.host].changes(self.limit.table).get(self.limit.key)
        table = getattr(rules, self.limit.table)
        section = table if self.zone is None else table.zone[self.zone]
        return getattr(section, self.limit.key) if self.limit.key in section.model_fields_set else None


def places(rules: Rules) -> list[Place]:
    """Every limit of the tables that are on, and each one that a zone or a host sets for itself."""
    limits = [limit for limit in LIMITS if getattr(rules, limit.table)]
    zones = range(len(rules.dns.zone) if rules.dns else 0)
    own = [Place(limit, zone) for zone in zones for limit in limits if limit.table == "dns"]
    own += [Place(limit, host=host) for host in range(len(rules.host)) for limit in limits]
    return [*map(Place, limits), *(place for place in own if place.written(rules))]


def with_values(rules: Rules, values: dict[Place, int]) -> Rules:
    hosts = list(rules.host)
    changes: defaultdict[tuple[str, int | None], dict[str, int]] = defaultdict(dict)
    for (limit, zone, host), value in values.items():
        if host is None:
            changes[limit.table, zone][limit.key] = value
        else:
            hosts[host] = hosts[host].setting(limit.table, **{limit.key: value})
    if rules.dns:
        zones = tuple(zone.but(**changes["dns", index]) for index, zone in enumerate(rules.dns.zone))
        rules = rules.but(dns=rules.dns.but(zone=zones, **changes["dns", None]))
    tables = {
        name: table.but(**changes[name, None])
        for name in ("tcp", "floods")
        if (table := getattr(rules, name))
    }
    return rules.but(host=tuple(hosts), **tables)


def enforcing(rules: Rules) -> Rules:
    """A check under report-only would prove nothing. Blocks stay as they are, since they are not fitted."""
    return rules.reporting_only(False).but(decisions=rules.decisions)


def fitted(peak: int, headroom: float, floor: int) -> int:
    """An account that never spends more than its limit in a second is never in debt, so the peak decides."""
    wanted = math.ceil(peak * headroom)
    if wanted <= floor:
        return floor
    scale: int = 10 ** (len(str(wanted)) - 2)
    return next(step * scale for step in ROUND_STEPS if step * scale >= wanted)
