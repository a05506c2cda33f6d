"""The one record of an attack, from which the log, `status`, `top`, replay and notifications all speak.

Times are seconds since 1970. The fields of these classes are the stored format: see `store`.
"""

import ipaddress
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass, field
from functools import lru_cache
from typing import Any

from inline.engine.floods.record_health import MAX_SERVICES, Health
from inline.rules.values import network_text

Json = dict[str, Any]
Network = ipaddress.IPv4Network | ipaddress.IPv6Network
MAX_ROWS = 360
MAX_SENDERS = 64
LISTED_SENDERS = 10
HEAVY_SENDER = 0.01  # of the attack's packets
TCP_GUARD_KINDS = ("syn_flood", "stray_flood")
ACRONYMS = {"syn", "ack", "rst", "dns", "udp", "tcp", "icmp", "http", "nxdomain"}


@dataclass
class Vector:
    """One kind of flood at one address, network, zone or site."""

    kind: str
    target: str
    protocol: str
    name: str
    started: float
    last_seen: float
    public_address: str | None = None
    detail: str = ""
    ports: list[int] = field(default_factory=list)
    packets: int = 0
    server: str | None = None  # the protected address that it concerns, if the target is no such address

    @property
    def own_end(self) -> str:
        return self.server or self.target


@dataclass
class ServiceHealth:
    """How one service fared in the seconds of an attack in which it was looked at."""

    address: str
    protocol: str
    port: int | None
    usual_answers_per_second: float  # before the attack; for TCP, handshakes that finish
    seconds: int = 0
    failing_seconds: int = 0
    answers: float = 0

    def to_json(self) -> Json:
        missing = self.usual_answers_per_second * self.seconds - self.answers
        return asdict(self) | {"answers": round(self.answers), "missing_answers": max(0, round(missing))}


@dataclass
class Timeline:
    """Packets, bytes, drops and report-only drops, by the second at which each step begins."""

    step: int = 1
    rows: dict[int, list[int]] = field(default_factory=dict)

    def add(self, second: int, counts: Iterable[int]) -> None:
        """The steps double in length whenever there are too many."""
        start = second - second % self.step
        self.rows[start] = [a + b for a, b in zip(self.rows.get(start, [0] * 4), counts, strict=True)]
        if len(self.rows) > MAX_ROWS:
            self.widen(2 * self.step)

    def widen(self, step: int) -> None:
        rows, self.rows, self.step = self.rows, {}, max(step, self.step)
        for second, counts in rows.items():
            self.add(second, counts)

    def totals(self) -> list[int]:
        return [sum(row[column] for row in self.rows.values()) for column in range(4)]


@dataclass
class Attack:
    id: str
    target: str
    started: float
    last_seen: float
    detected: float
    ended: float | None = None
    cut_short: bool = False  # Inline stopped, or the capture ended, before it was seen to be over
    merged_into: str | None = None  # the attack that it turned out to be a part of
    pulses: int = 1
    longest_pause: float = 0
    peak_packets_per_second: int = 0
    peak_bits_per_second: int = 0
    vectors: list[Vector] = field(default_factory=list)  # the heaviest first
    stopped_by: dict[str, int] = field(default_factory=dict)
    filters: list[Json] = field(default_factory=list)  # each says whether it is still `in_force`
    evidence: list[str] = field(default_factory=list)
    timeline: Timeline = field(default_factory=Timeline)
    host: str | None = None  # the `[[host]]` that holds all of its target
    senders: dict[str, int] = field(default_factory=dict)  # packets, of the steady ones
    services: list[ServiceHealth] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.named_vectors()[0].kind

    @property
    def network(self) -> Network | None:
        return network_of(self.target)

    def own_networks(self) -> list[Network]:
        return [network for each in self.vectors if (network := network_of(each.own_end))]

    def add_senders(self, senders: dict[str, int]) -> None:
        if senders:
            self.senders = dict((Counter(self.senders) + Counter(senders)).most_common(MAX_SENDERS))

    def add_health(self, health: Health) -> None:
        """Take in one second of one service."""
        known = next((each for each in self.services if astuple(each)[:3] == health[:3]), None)
        if known is None:
            if len(self.services) >= MAX_SERVICES * (2 if health.is_failing else 1):
                return
            self.services.append(known := ServiceHealth(*health[:3], round(health.usual, 2)))
        known.seconds += 1
        known.failing_seconds += health.is_failing
        known.answers = round(known.answers + health.answers, 2)

    def named_vectors(self) -> list[Vector]:
        """The TCP guard knows only that packets are strays. The flood guard may have a better name."""
        is_named = any(each.protocol == "tcp" and each.kind not in TCP_GUARD_KINDS for each in self.vectors)
        return [each for each in self.vectors if not (is_named and each.kind == "stray_flood")]

    def to_json(self, *, with_timeline: bool = False) -> Json:
        packets, size, dropped, would_drop = self.timeline.totals()
        network, vectors = self.network, self.named_vectors()
        publics = (network_of(each.public_address) for each in self.vectors if each.public_address)
        public = covering([each for each in publics if each]) or network
        rows = [[second, *counts] for second, counts in sorted(self.timeline.rows.items())]
        # An attack this short fills no whole second, so its average is nearer to its peak.
        seconds = max(self.last_seen - self.started, 0.25)
        average = (round(packets / seconds), round(8 * size / seconds)) if seconds < 2 else (0, 0)
        return {
            "id": self.id,
            "kind": vectors[0].kind,
            "vector": ", ".join(dict.fromkeys(each.name for each in vectors)),
            "target": self.target,
            "address": network and network_text(network),
            "public_address": public and network_text(public),
            "detail": vectors[0].detail,
            "started": self.started,
            "ended": self.ended,
            "last_seen": self.last_seen,
            "detected": self.detected,
            "cut_short": self.cut_short,
            "merged_into": self.merged_into,
            "pulses": self.pulses,
            "peak_packets_per_second": max(self.peak_packets_per_second, average[0]),
            "peak_bits_per_second": max(self.peak_bits_per_second, average[1]),
            "packets": packets,
            "bytes": size,
            "dropped": dropped,
            "would_drop": would_drop,
            "stopped_by": dict(sorted(self.stopped_by.items(), key=lambda item: -item[1])),
            "vectors": [asdict(each) for each in vectors],
            "filters": [dict(each) for each in self.filters],
            "evidence": list(self.evidence),
            "host": self.host,
            "senders": [
                {"address": address, "packets": count}
                for address, count in Counter(self.senders).most_common(LISTED_SENDERS)
                if count >= HEAVY_SENDER * packets
            ],
            "services": [each.to_json() for each in self.services],
            **({"timeline": {"step": self.timeline.step, "rows": rows}} if with_timeline else {}),
        }

    def end(self, *, cut_short: bool = False) -> None:
        self.ended, self.cut_short = self.last_seen, cut_short
        for each in self.filters:
            each["in_force"] = False


def name_of(kind: str) -> str:
    """Such as "SYN flood", for "syn_flood"."""
    return " ".join(word.upper() if word in ACRONYMS else word for word in kind.split("_"))


@lru_cache(maxsize=4096)
def split_target(target: str) -> tuple[Network | None, int | None]:
    """The addresses and the port that a target names. A zone or a site has neither."""
    has_port = target.startswith("[") or target.count(":") == 1
    host, _, port = target.rpartition(":") if has_port else (target, "", "")
    try:
        return ipaddress.ip_network(host.strip("[]")), int(port) if port else None
    except ValueError:
        return None, None


def network_of(target: str) -> Network | None:
    return split_target(target)[0]


def is_within(target: str, network: Network) -> bool:
    """Whether a target shares an address with the network."""
    named = network_of(target)
    return named is not None and named.version == network.version and named.overlaps(network)


def covering(networks: list[Network]) -> Network | None:
    """The smallest network that holds all that are of the first one's family."""
    if not networks:
        return None
    family = [each for each in networks if each.version == networks[0].version]
    low = min(int(each.network_address) for each in family)
    high = max(int(each.broadcast_address) for each in family)
    return type(family[0])((low, family[0].max_prefixlen - (low ^ high).bit_length()), strict=False)
