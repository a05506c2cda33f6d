"""The `[dns]` rules with every default resolved, in the form that the packet path reads."""

from typing import Final, NamedTuple, final

from mypy_extensions import i64, u64

from inline.engine.address_set import AddressSet
from inline.engine.dns import reasons
from inline.engine.dns.suffixes import Suffixes
from inline.engine.guard import port_map
from inline.engine.outcome import Reason
from inline.rules import Rules
from inline.rules.dns import DnsRules, Limits, SlipBy, SurgeAction, Zone
from inline.wire.hashing import mix_bytes
from inline.wire.names import name_from_text

SAME_ANSWER_FACTOR: Final = 5
ZONE_NODATA_FACTOR: Final = 10
ACCOUNT_SHAPE: Final = frozenset(["window", "ipv4_prefix_length", "ipv6_prefix_length", "report_only"])
TOTALS: Final = frozenset(["all_per_second", "requests_per_second"])


@final
class Allowance:
    """One kind of account: what it may spend each second, and how deep its debt can go."""

    def __init__(self, reason: Reason, rate: i64, window: i64, salt: u64) -> None:
        self.reason = reason
        self.rate = rate  # 0 is no limit
        self.window = window
        self.salt = salt  # keeps its accounts apart from those of other allowances


class _Allowances:
    def __init__(self, limits: Limits, zone: Zone | None, seed: u64) -> None:
        self._limits = limits
        self._zone = zone
        self._seed = seed

    def make(self, reason: Reason, default: int = 0) -> Allowance:
        key = reason.rule.removeprefix("dns.")
        rate: int | None = getattr(self._limits, key)
        # A zone shares each account that it does not change, or every zone would multiply the totals.
        owner = ""
        if self._zone and (
            self._zone.model_fields_set & {key, *ACCOUNT_SHAPE} or (rate is None and self._inherits())
        ):
            owner = self._zone.names[0]
        salt = mix_bytes(self._seed, f"{reason.name} {owner}".encode())
        return Allowance(reason, default if rate is None else rate, self._limits.window, salt)

    def _inherits(self) -> bool:
        return self._zone is not None and bool(
            self._zone.model_fields_set & {"responses_per_second", "nodata_per_second"}
        )


@final
class Policy:
    """The limits for one zone, or for names in none."""

    def __init__(self, rules: DnsRules, zone: Zone | None, report_only: bool, seed: u64) -> None:
        limits = rules.limits_of(zone) if zone else rules
        self.enforced = not (report_only if limits.report_only is None else limits.report_only)
        self.ipv4_length: i64 = limits.ipv4_prefix_length
        self.ipv6_length: i64 = limits.ipv6_prefix_length
        self.slip: i64 = limits.slip
        self.slips_by_client = limits.slip_by is SlipBy.CLIENT
        self.surge_slips = limits.surge_action is SurgeAction.SLIP
        allowances = _Allowances(limits, zone, seed)
        usual = limits.responses_per_second
        nodata = allowances.make(reasons.NODATA_RATE, usual)
        self.by_category = [
            allowances.make(reasons.RESPONSE_RATE),
            nodata,
            allowances.make(reasons.NXDOMAIN_RATE, usual),
            allowances.make(reasons.REFERRAL_RATE, usual),
            allowances.make(reasons.ERROR_RATE, usual),
        ]
        self.all = allowances.make(reasons.ALL_RATE)
        self.requests = allowances.make(reasons.REQUEST_RATE)
        self.wildcard = allowances.make(reasons.WILDCARD_RATE)
        self.same_answer = allowances.make(reasons.SAME_ANSWER_RATE, SAME_ANSWER_FACTOR * usual)
        self.zone_nodata = allowances.make(reasons.ZONE_NODATA_RATE, ZONE_NODATA_FACTOR * nodata.rate)
        self.volume = allowances.make(reasons.BYTE_RATE)
        self.surge = allowances.make(reasons.NXDOMAIN_SURGE)


@final
class Settings:
    """All that a reload replaces: a policy for each zone, and the keys that no zone can set."""

    def __init__(self, whole: Rules, seed: u64) -> None:
        rules, report_only = whole.dns or DnsRules(ports=()), whole.report_only
        self.ports = port_map(rules.ports)
        self.exempt = AddressSet(whole.gateway.nat64().with_translations(rules.exempt))
        self.exempts_cookies = rules.exempt_cookies
        self.cookie_secrets = [bytes.fromhex(secret) for secret in rules.cookie_secrets]
        self.drops_unsolicited = rules.drop_unsolicited
        self.watches_surges = any(table.nxdomain_surge_per_second for table in (rules, *rules.zone))
        self.default = Policy(rules, None, report_only, seed)
        self._by_zone: dict[bytes, Policy] = {}
        for zone in rules.zone:
            policy = Policy(rules, zone, report_only, seed)
            self._by_zone.update({name_from_text(name): policy for name in zone.names})
        self._zones = Suffixes(self._by_zone)
        self.wildcards = Suffixes([name_from_text(name) for name in rules.wildcards])
        # The kernel cannot read names, so it can only stand in for totals that are the same in every zone.
        self.offloads = rules.offload and not any(
            zone.model_fields_set & (TOTALS | ACCOUNT_SHAPE) for zone in rules.zone
        )

    def for_name(self, name: bytes) -> Policy:
        if self._zones.is_empty:
            return self.default
        return self._by_zone.get(self._zones.longest(name), self.default)


class TrafficNeeded(NamedTuple):
    """What must be queued besides the protected servers' responses."""

    all_queries: bool
    cookie_queries: bool
    inbound_responses: bool  # and the protected hosts' own queries


def traffic_needed(rules: DnsRules) -> TrafficNeeded:
    tables: list[Limits] = [rules, *rules.zone]
    all_queries = any(table.requests_per_second or table.nxdomain_surge_per_second for table in tables)
    return TrafficNeeded(all_queries, rules.exempt_cookies, rules.drop_unsolicited)
