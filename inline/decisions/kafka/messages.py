"""What travels on the three topics. A reader raises ValueError for junk, and nothing else."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from inline.decisions.model import BASKERVILLE, Decision, DecisionType, host_or_nothing
from inline.decisions.prefix import Prefix
from inline.decisions.record import MICROSECONDS, Record
from inline.decisions.static_lists import for_host
from inline.rules.decisions import MAX_SECONDS
from inline.rules.kafka import KafkaRules

FORMAT = 1
FILTER_FORMAT = 2  # see `filters.sharing`; a reader of format 1 alone skips it
MAX_BYTES = 1 << 20
MAX_CLOCK_LEAD = 86400
RESEND_SECONDS = 86400  # so that what is in force outlives the topic's retention
REPORT_KEY = b"some-key"  # Banjax's, which spreads its reports over the partitions all the same

OnFilter = Callable[[Mapping[str, Any]], None]  # raises ValueError

# Each command's decision, and the key that says how long it lasts.
COMMANDS = {
    "challenge_ip": (DecisionType.CHALLENGE, "challenge_ttl"),
    "challenge_session": (DecisionType.CHALLENGE, "challenge_ttl"),
    "block_ip": (DecisionType.DENY, "block_ip_ttl"),
    "block_session": (DecisionType.DENY, "block_session_ttl"),
}


class CommandReader:
    def __init__(self, rules: KafkaRules) -> None:
        self._rules = rules
        self._sites = {name: site for site in rules.site for name in site.names}

    def read(self, payload: bytes | None, at: float) -> Decision | None:
        """The decision that a command given `at` that time asks for; None if it is for other readers."""
        # Old and new Baskerville differ in the case of their keys.
        fields = {name.lower(): value for name, value in _object(payload).items() if isinstance(value, str)}
        if "name" not in fields:
            raise ValueError("it has no name")
        if (name := fields["name"]) not in COMMANDS:
            return None
        kind, ttl_key = COMMANDS[name]
        host = host_or_nothing(fields.get("host", ""))
        by_session = name.endswith("_session")
        return Decision.make(
            None if by_session else _one_address(fields.get("value", "")),
            kind,
            now=at,
            seconds=getattr(for_host(self._sites, host), ttl_key, None) or getattr(self._rules, ttl_key),
            origin=BASKERVILLE,
            reason=f"{name} from {fields['source']}" if fields.get("source") else name,
            session=fields.get("session_id", "") if by_session else "",
            seen_on=host,
        )


def write_report(fields: Mapping[str, Any], gateway: str, now: float) -> bytes:
    """Some readers paste these values into SQL, so only a parsed address and a host name get through."""
    report = {"id": gateway, "name": str(fields.get("name")), "timestamp": int(now)}
    if "value_ip" in fields:
        report["value_ip"] = str(_one_address(str(fields["value_ip"])))
        report["value_site"] = host_or_nothing(str(fields.get("value_site", "")))
    return json.dumps(report).encode()


def write_record(record: Record, gateway: str) -> tuple[bytes, bytes]:
    """The key, by which a compacted topic keeps only the last version, and the message."""
    decision = record.decision
    message = {
        "format": FORMAT,
        "changed": record.changed,
        "keep_until": record.keep_until,
        "removed": record.removed,
        "decision": decision._replace(gateway=decision.gateway or gateway).to_json(),
    }
    key = " ".join((decision.type, decision.origin, decision.site or "*", decision.subject))
    return key.encode(), json.dumps(message, separators=(",", ":")).encode()


def read_record(payload: bytes | None, now: float, on_filter: OnFilter | None = None) -> Record | None:
    """None if it is about a filter, and was handed on."""
    fields = _object(payload)
    if on_filter and fields.get("format") == FILTER_FORMAT:
        on_filter(fields)
        return None
    if fields.get("format") != FORMAT:
        raise ValueError(f"its format is neither {FORMAT} nor {FILTER_FORMAT}")
    decision = Decision.from_json(fields.get("decision"))
    changed, keep_until, removed = fields.get("changed"), fields.get("keep_until"), fields.get("removed")
    if type(changed) is not int or type(keep_until) is not int or type(removed) is not bool:
        raise ValueError("changed, keep_until or removed is missing or of the wrong kind")
    if decision.is_from_feed:
        raise ValueError("it is from a feed, which each gateway follows for itself")
    check_times(changed, decision.expires, keep_until, now)
    return Record(decision, changed, keep_until, removed, local=False)


def check_times(changed: int, expires: int, keep_until: int, now: float, longest: int = MAX_SECONDS) -> None:
    """The latest version wins, so one that is dated far ahead could never be undone."""
    if not 0 < changed <= (now + MAX_CLOCK_LEAD) * MICROSECONDS:
        raise ValueError("its sender's clock is wrong")
    if not 0 <= expires <= keep_until <= now + MAX_CLOCK_LEAD + longest:
        raise ValueError("keep_until is out of range")


def _object(payload: bytes | None) -> dict[str, Any]:
    if payload and len(payload) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(payload or b""), dict):
            return fields
    raise ValueError("it is not a JSON object")


def _one_address(text: str) -> Prefix:
    address = Prefix.parse(text.strip())
    if not address.is_single:
        raise ValueError(f"{address} is a network, not one address")
    return address
