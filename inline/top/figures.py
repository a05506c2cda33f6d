"""The daemon's answers, turned into rates and rankings."""

import base64
from collections import Counter, deque
from ipaddress import IPv6Network
from typing import Any

from inline.attacks.record import Json
from inline.wire.address import Address, is_ipv4, prefix_text
from inline.wire.fast import FastReader
from inline.wire.names import name_text
from inline.wire.nat64 import Nat64
from inline.wire.packet import ACK, NXDOMAIN, SYN, TCP, UDP, Packet

FATES = ("accept", "slip", "drop", "unjudged")
RANKINGS = ("dns_clients", "tcp_clients", "names")
HISTORY = 500  # updates, which is more than a terminal has columns
RECENT_SAMPLES = 5
LISTED = 50


class Figures:
    def __init__(self) -> None:
        self.status: Json = {}
        self.history: dict[str, deque[float]] = {fate: deque(maxlen=HISTORY) for fate in FATES}
        self.reason_rates: dict[str, float] = {}
        self._samples: deque[dict[str, Counter[str]]] = deque(maxlen=RECENT_SAMPLES)
        self._read_at = 0.0

    def update(self, status: Json, sample: Json, now: float) -> None:
        before, seconds = self.status, now - self._read_at
        if before.get("pid") == status["pid"]:
            rates = _rates(totals(before), totals(status), seconds)
            self.reason_rates = _rates(before["reasons"], status["reasons"], seconds)
        else:  # a daemon that is new to us has no earlier count to subtract
            rates, self.reason_rates = status["rates"], {}
        for fate in FATES:
            self.history[fate].append(rates[fate])
        self._samples.append(_tally(sample["packets"], Nat64(map(IPv6Network, sample["nat64_prefixes"]))))
        self.status, self._read_at = status, now

    def shares(self, ranking: str) -> list[tuple[str, float]]:
        """Each protocol is sampled apart, so a share is of that protocol's queued packets."""
        counts = self._counts(ranking)
        total = counts.total()
        least = max(3, total / 100) if self.crowd(ranking) else 0
        return [(name, count / total) for name, count in counts.most_common(LISTED) if count >= least]

    def crowd(self, ranking: str) -> int:
        """Their number, if it is so large that only those who stand out mean anything."""
        return count if (count := len(self._counts(ranking))) > LISTED else 0

    def _counts(self, ranking: str) -> Counter[str]:
        return sum((sample[ranking] for sample in self._samples), Counter[str]())

    def to_json(self) -> Json:
        kept = (
            "mode",
            "verdicts",
            "reasons",
            "unjudged",
            "attacks",
            "defences",
            "heaviest",
            "would_drop",
            "faults",
            "filters",
        )
        return {
            "rates": {fate: round(self.history[fate][-1], 1) for fate in FATES},
            "reason_rates": {reason: round(rate, 1) for reason, rate in self.reason_rates.items()},
            **{key: self.status[key] for key in kept},
            **{name: {who: round(share, 4) for who, share in self.shares(name)} for name in RANKINGS},
        }


def totals(status: Json) -> dict[str, int]:
    return {**status["verdicts"], "unjudged": sum(status["unjudged"].values())}


def _rates(before: dict[str, int], after: dict[str, int], seconds: float) -> dict[str, float]:
    return {name: max(0, count - before.get(name, 0)) / seconds for name, count in after.items()}


def _tally(packets: list[list[Any]], nat64: Nat64) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = {ranking: Counter() for ranking in RANKINGS}
    reader, packet = FastReader(), Packet()
    for _, encoded, _ in packets:
        data = base64.b64decode(encoded)
        reader.read(packet, data, 0, len(data))
        if packet.protocol == TCP and packet.flags & (SYN | ACK) == SYN:
            counts["tcp_clients"][_prefix(nat64.client(packet.source))] += 1
        elif packet.protocol == UDP:
            reader.read_dns(packet)
            message = packet.dns
            client = packet.destination if message.is_response else packet.source
            counts["dns_clients"][_prefix(nat64.client(client))] += 1
            if message.is_response and message.category == NXDOMAIN and message.owner:
                counts["names"][f"*.{name_text(message.owner).lstrip('.')} NXDOMAIN"] += 1
            elif message.name:
                counts["names"][name_text(message.name)] += 1
    return counts


def _prefix(client: Address) -> str:
    return prefix_text(client, 24 if is_ipv4(client) else 56)
