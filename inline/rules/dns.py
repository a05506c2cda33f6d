"""The `[dns]` table and its zones."""

from collections.abc import Iterator
from enum import Enum
from typing import Annotated, Any, Self

from pydantic import model_validator

from inline.rules.section import REQUIRED, Section, key
from inline.rules.values import STRING, Flag, Kind, Network, Port, one_of, seconds, whole
from inline.wire.names import name_from_text, name_text

MAX_RATE = 10_000_000
MAX_BYTE_RATE = 10_000_000_000
MAX_WIDE_FACTOR = 65_536
MAX_ACCOUNTS = 50_000_000
COOKIE_SECRET_BYTES = 16


def _name(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError
    return name_text(name_from_text(value.strip().removeprefix("*.")))


def _secret(value: Any) -> str:
    if not isinstance(value, str) or len(bytes.fromhex(value)) != COOKIE_SECRET_BYTES:
        raise ValueError
    return value


Rate = Annotated[int, whole(0, MAX_RATE)]
Name = Annotated[str, Kind('a domain name, such as "example.org"', _name, STRING)]
CookieSecret = Annotated[str, Kind("32 hexadecimal digits", _secret, STRING)]


class SlipBy(Enum):
    ACCOUNT = "account"
    CLIENT = "client"


class SurgeAction(Enum):
    SLIP = "slip"
    DROP = "drop"


class Limits(Section):
    """The keys that a zone can override. An allowance of 0 is no limit."""

    report_only: Flag | None = key(None, "Overrides the top-level key.")
    window: Annotated[int, seconds(1, 3600)] = key(15, "Seconds of debt that an account can run up.")
    ipv4_prefix_length: Annotated[int, whole(1, 32)] = key(24, "IPv4 clients in one prefix share accounts.")
    ipv6_prefix_length: Annotated[int, whole(1, 128)] = key(56, "IPv6 clients in one prefix share accounts.")
    responses_per_second: Rate = key(0, "Answers for one name and type, to one prefix.")
    nodata_per_second: Rate | None = key(
        None, "Empty answers for one name, to one prefix. Default: `responses_per_second`."
    )
    nxdomains_per_second: Rate | None = key(
        None, "NXDOMAINs from one zone, to one prefix. Default: `responses_per_second`."
    )
    referrals_per_second: Rate | None = key(
        None, "Referrals to one delegation, to one prefix. Default: `responses_per_second`."
    )
    errors_per_second: Rate | None = key(
        None, "Errors to one prefix; a flood of them never slips. Default: `responses_per_second`."
    )
    same_answer_per_second: Rate | None = key(
        None, "Different names with one answer, to one prefix. Default: 5 times `responses_per_second`."
    )
    zone_nodata_per_second: Rate | None = key(
        None, "Empty answers from one zone, to one prefix. Default: 10 times `nodata_per_second`."
    )
    bytes_per_second: Annotated[int, whole(0, MAX_BYTE_RATE)] = key(
        0, "Bytes of whole responses to one prefix, IP header included."
    )
    wide_factor: Annotated[int, whole(0, MAX_WIDE_FACTOR)] = key(
        16, "Large responses to a whole /16 or /32 get this many times each limit; the excess slips."
    )
    all_per_second: Rate = key(0, "Responses of any kind to one prefix; the excess never slips.")
    requests_per_second: Rate = key(0, "UDP queries from one prefix; the excess never reaches the server.")
    slip: Annotated[int, whole(0, 10)] = key(
        2, "One limited response in this many is truncated; 0 drops all."
    )
    slip_by: Annotated[SlipBy, one_of(SlipBy)] = key(
        SlipBy.ACCOUNT,
        "For each account, as BIND does; or for each client, and with no drop up to 10 times a limit.",
    )
    nxdomain_surge_per_second: Rate = key(
        0, "NXDOMAINs from one zone at which unknown names are rationed, even if the server keeps up."
    )
    surge_action: Annotated[SurgeAction, one_of(SurgeAction)] = key(
        SurgeAction.SLIP, "What those queries get: a truncated reply, or nothing."
    )


class Zone(Limits):
    names: tuple[Name, ...] = key(REQUIRED, "The zones that these limits apply to; the longest match wins.")

    @model_validator(mode="after")
    def _named(self) -> Self:
        if not self.names:
            raise ValueError("names must list at least one zone")
        return self


class DnsRules(Limits):
    ports: tuple[Port, ...] = key((53,), "The protected UDP ports.")
    exempt: tuple[Network, ...] = key(
        (), "Clients that no DNS limit applies to, such as a resolver's own. They can still be blocked."
    )
    max_table_size: Annotated[int, whole(16, MAX_ACCOUNTS)] = key(
        100_000, "Accounts kept; the least recently used makes room.", restart=True
    )
    wildcards: tuple[Name, ...] = key((), "Suffixes whose names, at any depth, share one account.")
    exempt_cookies: Flag = key(True, "Spare the answer to a query that carries a valid server cookie.")
    cookie_secrets: tuple[CookieSecret, ...] = key(
        (), "The servers' RFC 9018 secrets. Without one, a cookie must have been seen going to the client."
    )
    drop_unsolicited: Flag = key(False, "Drop responses sent to a protected host that did not ask.")
    offload: Flag = key(
        True,
        "Stop floods early: one question or random names before the server, prefixes in the kernel.",
    )
    zone: tuple[Zone, ...] = key((), "Limits for particular zones, as `[[dns.zone]]` tables.")

    @model_validator(mode="after")
    def _zones_are_distinct(self) -> Self:
        seen = set()
        for name in (name for zone in self.zone for name in zone.names):
            if name in seen:
                raise ValueError(f"lists the zone {name} twice; keep one")
            seen.add(name)
        return self

    def overridden(self, changes: dict[str, Any]) -> Self:
        if changes.get("report_only"):  # which no zone may undo
            changes = changes | {"zone": tuple(zone.but(report_only=True) for zone in self.zone)}
        return self.but(**changes)

    def limits_of(self, zone: Zone) -> Limits:
        """This table's limits, overridden by those that the zone sets."""
        return self.but(**{name: getattr(zone, name) for name in zone.model_fields_set - {"names"}})

    def warnings(self) -> Iterator[str]:
        rates = [name for name in Limits.model_fields if name.endswith("_per_second")]
        if not self.drop_unsolicited and not any(
            getattr(limits, name) for limits in (self, *self.zone) for name in rates
        ):
            yield "[dns] sets no limit, so no DNS packet will be dropped; try responses_per_second = 20"
        if 0 < self.all_per_second < 4 * self.responses_per_second:
            yield "dns.all_per_second is under 4 times responses_per_second, so it will drop before any slip"
        if 0 < self.bytes_per_second < 4096:
            yield "dns.bytes_per_second is smaller than one large response"
