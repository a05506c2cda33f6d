"""The `[dns]` rules with every default resolved, in the form that the packet path reads."""

from typing import Final, NamedTuple, final

from mypy_extensions import i64, u64

from inline.engine.address_set import AddressSet
from inline.engine.dns import reasons
from inline.engine.dns.suffixes import Suffixes
from inline.engine.guard import Context, port_map
from inline.engine.outcome import Reason
from inline.rules import Rules
from inline.rules.dns import DnsRules, Limits, SlipBy, SurgeAction, Zone
from inline.wire.hashing import mix, mix_bytes
from inline.wire.names import ROOT, last_labels, name_from_text, parent
from inline.wire.packet import Message

SAME_ANSWER_FACTOR: Final = 5
ZONE_NODATA_FACTOR: Final = 10
TOLERANCE: Final = 10  # times a limit; honest resolvers have been recorded at three times the shipped ones
ACCOUNT_SHAPE: Final = frozenset(["window", "ipv4_prefix_length", "ipv6_prefix_length", "report_only"])
INHERITED_FROM: Final = frozenset(["responses_per_second", "nodata_per_second"])
WIDE_IPV4_LENGTH: Final = 16
WIDE_IPV6_LENGTH: Final = 32
TOTALS: Final = frozenset(["all_per_second", "requests_per_second"])


@final
class Allowance:
    """One kind of account: what it may spend each second, and how deep its debt can go."""

    def __init__(self, reason: Reason, rate: i64, tolerance: i64, window: i64, salt: u64) -> None:
        self.reason = reason
        self.rate = rate  # 0 is no limit
        self.credit = rate * tolerance  # a second; only spending beyond this runs up a debt
        self.window = window
        self.salt = salt  # keeps its accounts apart from those of other allowances
        self.slips = reason.slipped is not reason.dropped and reason is not reasons.ERROR_RATE
        self.tolerated_slip = reason.slipped.tolerated()
        self.tolerated_report = reason.reported.tolerated()


class _Allowances:
    def __init__(self, limits: Limits, zone: Zone | None, seed: u64, wide_share: float | None) -> None:
        self._limits = limits
        self._zone = zone
        self._seed = seed
        self._wide_share = wide_share

    def make(self, reason: Reason, default: int = 0) -> Allowance:
        key = reason.rule.removeprefix("dns.")
        written: int | None = getattr(self._limits, key)
        rate = default if written is None else written
        # A zone shares each account that it does not change, or every zone would multiply the totals.
        changes = {key, *ACCOUNT_SHAPE}
        changes |= INHERITED_FROM if written is None else set()
        changes |= set() if self._wide_share is None else {"wide_factor"}
        owner = self._zone.names[0] if self._zone and self._zone.model_fields_set & changes else ""
        salt = mix_bytes(self._seed, f"{reason.name} {owner}".encode())
        is_tolerant = self._limits.slip_by is SlipBy.CLIENT and self._limits.slip > 0 and key not in TOTALS
        tolerance = TOLERANCE if is_tolerant else 1
        narrow = Allowance(reason, rate, tolerance, self._limits.window, mix(salt, u64(tolerance)))
        if self._wide_share is None:
            return narrow
        # With a window of a second, a pulse leaves no debt for so many clients to pay off.
        wide_rate = int(rate * self._wide_share) if narrow.slips else 0
        return Allowance(reasons.WIDE_RATE, wide_rate, tolerance, 1, mix(narrow.salt, 1))


@final
class Policy:
    """The limits for one zone, or for names in none.

    A flood that is spread over a whole network stays under the limits of each prefix in it. So a policy has a
    `wide` twin, with the same accounts for a /16 or a /32 and larger allowances. Far more real clients share
    those accounts, so their excess always slips, and the limits that only drop have no twin.
    """

    def __init__(self, whole: Rules, zone: Zone | None, context: Context, is_wide: bool = False) -> None:
        rules = whole.dns or DnsRules()
        limits = rules.limits_of(zone) if zone else rules
        self.enforced = not whole.only_reports(limits)
        self.ipv4_length: i64 = min(limits.ipv4_prefix_length, WIDE_IPV4_LENGTH if is_wide else 32)
        self.ipv6_length: i64 = min(limits.ipv6_prefix_length, WIDE_IPV6_LENGTH if is_wide else 128)
        self.slip: i64 = 1 if is_wide else limits.slip
        self.slips_by_client = limits.slip_by is SlipBy.CLIENT and not is_wide
        self.surge_slips = limits.surge_action is SurgeAction.SLIP
        self.wide = Policy(whole, zone, context, True) if limits.wide_factor and not is_wide else None
        # The workers deal out a wide prefix between them. One busy prefix must not fill a worker's share.
        wide_share = max(limits.wide_factor / int(context.workers), min(limits.wide_factor, 2))
        allowances = _Allowances(limits, zone, context.seed, wide_share if is_wide else None)
        usual = limits.responses_per_second
        nodata = usual if limits.nodata_per_second is None else limits.nodata_per_second
        self.by_category = [
            allowances.make(reasons.RESPONSE_RATE),
            allowances.make(reasons.NODATA_RATE, usual),
            allowances.make(reasons.NXDOMAIN_RATE, usual),
            allowances.make(reasons.REFERRAL_RATE, usual),
            allowances.make(reasons.ERROR_RATE, usual),
        ]
        self.all = allowances.make(reasons.ALL_RATE)
        self.requests = allowances.make(reasons.REQUEST_RATE)
        self.wildcard = allowances.make(reasons.WILDCARD_RATE)
        self.same_answer = allowances.make(reasons.SAME_ANSWER_RATE, SAME_ANSWER_FACTOR * usual)
        self.zone_nodata = allowances.make(reasons.ZONE_NODATA_RATE, ZONE_NODATA_FACTOR * nodata)
        self.volume = allowances.make(reasons.BYTE_RATE)
        self.surge = allowances.make(reasons.NXDOMAIN_SURGE)


@final
class Settings:
    """All that a reload replaces: a policy for each zone, and the keys that no zone can set."""

    def __init__(self, whole: Rules, context: Context) -> None:
        rules = whole.dns or DnsRules(ports=())
        self.ports = port_map(rules.ports)
        self.exempt = AddressSet(whole.gateway.nat64().with_translations(rules.exempt))
        self.exempts_cookies = rules.exempt_cookies
        self.cookie_secrets = [bytes.fromhex(secret) for secret in rules.cookie_secrets]
        self.drops_unsolicited = rules.drop_unsolicited
        self.watches_surges = any(table.nxdomain_surge_per_second for table in (rules, *rules.zone))
        self.default = Policy(whole, None, context)
        self._by_zone: dict[bytes, Policy] = {}
        for zone in rules.zone:
            policy = Policy(whole, zone, context)
            self._by_zone.update({name_from_text(name): policy for name in zone.names})
        self._zones = Suffixes(self._by_zone)
        self.wildcards = Suffixes([name_from_text(name) for name in rules.wildcards])
        self.intercepts = rules.offload
        # The kernel cannot read names, so it can only stand in for totals that are the same in every zone.
        self.offloads = rules.offload and not any(
            zone.model_fields_set & (TOTALS | ACCOUNT_SHAPE) for zone in rules.zone
        )

    def zone_of(self, response: Message) -> bytes:
        """The zone of a negative answer. Without an SOA, a listed zone or else the last two labels."""
        if len(response.owner):
            return response.owner
        listed = self._zones.longest(response.name)
        return listed if len(listed) else last_labels(parent(response.name) or ROOT, 2)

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
