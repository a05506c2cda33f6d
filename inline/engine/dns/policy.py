"""The `[dns]` rules with every default resolved, in the form that the packet path reads."""

from typing import Final, NamedTuple, final

from mypy_extensions import i64, u64

from inline.engine.address_set import AddressSet
from inline.engine.dns import reasons
from inline.engine.dns.suffixes import Suffixes
from inline.engine.guard import Context
from inline.engine.hosts import ByHost, Hosts
from inline.engine.outcome import Reason
from inline.engine.ports import ports_of
from inline.rules import Rules
from inline.rules.dns import DnsRules, Limits, SlipBy, SurgeAction, Zone
from inline.wire.hashing import mix_bytes
from inline.wire.names import ROOT, last_labels, name_from_text, parent

SAME_ANSWER_FACTOR: Final = 5
ZONE_NODATA_FACTOR: Final = 10
TOLERANCE: Final = 10  # times a limit; honest resolvers have been recorded at three times the shipped ones
ACCOUNT_SHAPE: Final = frozenset(["window", "ipv4_prefix_length", "ipv6_prefix_length", "report_only"])
INHERITED_FROM: Final = frozenset(["responses_per_second", "nodata_per_second"])
WATCHED_SIZE: Final = 400  # bytes; the chains queue no smaller response to an exempt client
SHORTEST_OWN_NETWORK: Final = 8  # a wider entry in `servers` is a catch-all, which holds the clients too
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
        self.slips = _slips(reason)
        self.tolerated_slip = reason.slipped.tolerated()
        self.tolerated_report = reason.reported.tolerated()


class Twin(NamedTuple):
    """How a policy is made over, to keep the accounts that slip a second time with larger allowances."""

    reason: Reason
    factor: float
    ipv4_length: int = 32  # at most
    ipv6_length: int = 128


OWN: Final = Twin(reasons.OWN_HOST_RATE, float(TOLERANCE))
EXEMPT: Final = Twin(reasons.EXEMPT_RATE, float(TOLERANCE))


class _Allowances:
    def __init__(self, limits: Limits, zone: Zone | None, seed: u64, twin: Twin | None) -> None:
        self._limits = limits
        self._zone = zone
        self._seed = seed
        self._twin = twin

    def make(self, reason: Reason, default: int = 0) -> Allowance:
        key, limits, twin = reason.rule.removeprefix("dns."), self._limits, self._twin
        written: int | None = getattr(limits, key)
        rate = default if written is None else written
        is_tolerant = limits.slip_by is SlipBy.CLIENT and limits.slip > 0 and key not in TOTALS
        tolerance = TOLERANCE if is_tolerant and (twin is None or twin.reason is reasons.WIDE_RATE) else 1
        # A zone shares each account that it does not change, or every zone would multiply the totals.
        changes = {key, *ACCOUNT_SHAPE}
        changes |= INHERITED_FROM if written is None else set()
        changes |= set() if twin is None else {"wide_factor"}
        owner = self._zone.names[0] if self._zone and self._zone.model_fields_set & changes else ""
        salt = mix_bytes(self._seed, f"{reason.name} {owner} {tolerance}".encode())
        if twin is None:
            return Allowance(reason, rate, tolerance, limits.window, salt)
        # With a window of a second, a pulse leaves no debt for so many clients to pay off.
        rate = int(rate * twin.factor) if _slips(reason) else 0
        return Allowance(twin.reason, rate, tolerance, 1, mix_bytes(salt, twin.reason.name.encode()))


def _slips(reason: Reason) -> bool:
    """Whether a flood's responses take turns to slip. BIND drops every error."""
    return reason.slipped is not reason.dropped and reason is not reasons.ERROR_RATE


@final
class DnsPolicy:
    """The limits for one zone, or for names in none.

    A policy has three twins, which count only responses that amplify, and whose excess is never dropped.

    | Twin     | Is for                                                                       | Its excess |
    |----------|------------------------------------------------------------------------------|------------|
    | `wide`   | a /16 or a /32, since a flood can stay under the limits of each prefix in it | slips      |
    | `own`    | protected hosts, which meet no other limit, although they can be forged      | slips      |
    | `exempt` | the clients in `dns.exempt`, so that a reflection at them is named           | passes     |
    """

    def __init__(
        self, whole: Rules, limits: Limits, zone: Zone | None, context: Context, twin: Twin | None = None
    ) -> None:
        self.is_twin = twin is not None
        is_exempt = twin is not None and twin.reason is reasons.EXEMPT_RATE
        self.enforced = not whole.only_reports(limits) and not is_exempt
        self.ipv4_length: i64 = min(limits.ipv4_prefix_length, twin.ipv4_length if twin else 32)
        self.ipv6_length: i64 = min(limits.ipv6_prefix_length, twin.ipv6_length if twin else 128)
        self.slip: i64 = 1 if twin else limits.slip
        self.slips_by_client = limits.slip_by is SlipBy.CLIENT and not twin
        self.surge_slips = limits.surge_action is SurgeAction.SLIP
        self.wide: DnsPolicy | None = None
        self.own: DnsPolicy | None = None
        self.exempt: DnsPolicy | None = None
        if twin is None:
            # The workers deal out a wide prefix between them. One busy prefix must not fill a worker's share.
            share = max(limits.wide_factor / int(context.workers), float(min(limits.wide_factor, 2)))
            if share:
                self.wide = DnsPolicy(whole, limits, zone, context, Twin(reasons.WIDE_RATE, share, 16, 32))
            self.own = DnsPolicy(whole, limits, zone, context, OWN)
            if whole.dns and whole.dns.exempt:
                self.exempt = DnsPolicy(whole, limits, zone, context, EXEMPT)
        allowances = _Allowances(limits, zone, context.seed, twin)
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

    def __init__(self, whole: Rules, context: Context, usual: "Settings | None" = None) -> None:
        """A host's settings share with the `usual` ones whatever may be large."""
        self._whole, self._context = whole, context
        self._rules = rules = whole.dns or DnsRules(ports=())
        self.ports = ports_of(rules.ports)
        if usual is None:
            servers = whole.gateway.servers
            self.own = AddressSet([each for each in servers if each.prefixlen >= SHORTEST_OWN_NETWORK])
            self._places = {
                name_from_text(name): at for at, zone in enumerate(rules.zone) for name in zone.names
            }
            self._zones = Suffixes(self._places)
        else:
            self.own, self._places, self._zones = usual.own, usual._places, usual._zones
        # The kernel knows only the usual exemptions.
        self.offloads_questions = usual is None or rules.exempt is usual._rules.exempt
        self.exempt: AddressSet = (
            usual.exempt
            if usual is not None and self.offloads_questions
            else AddressSet(whole.gateway.nat64().with_translations(rules.exempt))
        )
        self.exempts_cookies = rules.exempt_cookies
        self.cookie_secrets = [bytes.fromhex(secret) for secret in rules.cookie_secrets]
        self.drops_unsolicited = rules.drop_unsolicited
        self.default = DnsPolicy(whole, rules, None, context)
        self._by_place = {-1: self.default}  # each is made when first needed
        self.wildcards = Suffixes([name_from_text(name) for name in rules.wildcards])
        self.may_queue_queries = rules.offload
        # The kernel cannot read names, so it can only stand in for totals that are the same in every zone.
        self.offloads = (
            usual is None
            and rules.offload
            and not any(zone.model_fields_set & (TOTALS | ACCOUNT_SHAPE) for zone in rules.zone)
        )

    def zone_of(self, name: bytes, owner: bytes) -> bytes:
        """The zone of a negative answer. Without an `owner`, a listed zone or else the last two labels."""
        if len(owner):
            return owner
        listed = self._zones.longest(name)
        return listed if len(listed) else last_labels(parent(name) or ROOT, 2)

    def for_name(self, name: bytes) -> DnsPolicy:
        if self._zones.is_empty:
            return self.default
        place = self._places.get(self._zones.longest(name), -1)
        policy = self._by_place.get(place)
        if policy is None:
            zone = self._rules.zone[place]
            policy = DnsPolicy(self._whole, self._rules.limits_of(zone), zone, self._context)
            self._by_place[place] = policy
        return policy


def settings_of(context: Context) -> "ByHost[Settings]":
    usual = Settings(context.hosts.rules, context)
    return ByHost(context.hosts, ("dns",), lambda rules: Settings(rules, context, usual), usual)


def differing_hosts(hosts: Hosts) -> ByHost[bool]:
    """Those with DNS rules of their own. Each has accounts of its own, which only the workers keep."""
    return ByHost(hosts, ("dns",), lambda rules: True, False)


class TrafficNeeded(NamedTuple):
    """What must be queued besides the protected servers' responses."""

    all_queries: bool
    cookie_queries: bool
    inbound_responses: bool  # and the protected hosts' own queries


def traffic_needed(variants: list[DnsRules]) -> TrafficNeeded:
    """By any of them. They all have the same zones."""
    tables: list[Limits] = [*variants, *variants[0].zone]
    return TrafficNeeded(
        any(table.requests_per_second or table.nxdomain_surge_per_second for table in tables),
        any(each.exempt_cookies for each in variants),
        any(each.drop_unsolicited for each in variants),
    )
