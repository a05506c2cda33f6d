"""The part of `why` that comes from the records on disk, and so is the same with the daemon down.

It tells of the addresses that were asked about, and of no others. Where one count or one attack covers other
addresses too, it is named without its network or its figures.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from ipaddress import ip_network
from typing import NamedTuple

from inline.attacks import words
from inline.attacks.drops import Hour, latest_of_each
from inline.attacks.record import Attack, Json, Network, Vector, is_within, network_of
from inline.engine.hosts import Hosts
from inline.errors import BadInputError
from inline.rules import Rules
from inline.rules.values import network_text, parse_network
from inline.text import printable
from inline.wire.address import address_of, ip_of

USUAL_SECONDS = 7 * 86400  # how far back it looks, unless it is told
MAX_EPISODES = 50
MAX_ATTACKS = 20
# What the kernel drops for these reasons leaves no episode.
UNRECORDED = {
    *("filter", "flood_filter", "unfinished_fragment", "unjudged", "dns_offloaded"),
    *("tcp_stray", "tcp_syn_retry", "tcp_syn_challenge", "tcp_syn_proxy"),
}


class Subject(NamedTuple):
    """An address, a network or a `[[host]]`."""

    text: str
    networks: list[Network]
    is_host: bool = False

    @classmethod
    def parse(cls, text: str, rules: Rules) -> "Subject":
        text = text.strip()
        try:
            network = parse_network(text)
        except ValueError as error:
            if name := next((each.name for each in rules.host if each.name.lower() == text.lower()), None):
                return cls(name, Hosts(rules).networks_of(name), is_host=True)
            cause = str(error) or "is not an IP address, a network or the name of a [[host]]"
            raise BadInputError(f"{printable(text)}: {cause}") from None
        return cls(network_text(network), [network])

    def holds(self, target: str | Network) -> bool:
        inner = network_of(target) if isinstance(target, str) else target
        return inner is not None and any(
            each.version == inner.version and each.prefixlen <= inner.prefixlen and each.overlaps(inner)
            for each in self.networks
        )

    def touches(self, target: str | None) -> bool:
        return target is not None and any(is_within(target, each) for each in self.networks)

    def is_aimed_at_by(self, attack: Attack) -> bool:
        return any(map(self.is_an_end_of, attack.vectors))

    def is_an_end_of(self, vector: Vector) -> bool:
        return self.touches(vector.own_end) or self.touches(vector.public_address)


def recorded(
    subject: Subject,
    rules: Rules,
    since: float,
    attacks: Iterable[Attack],
    hours: dict[int, Hour],
    episodes: Iterable[Json] = (),
) -> Json:
    """`episodes` are the subject's that the workers still hold."""
    aimed_here = sorted(filter(subject.is_aimed_at_by, attacks), key=lambda each: -each.last_seen)
    servers = rules.gateway.servers
    is_protected = subject.is_host or any(subject.touches(str(each)) for each in servers)
    own, shared, unrecorded = _sort_counts(subject, hours, bool(servers) and all(map(subject.holds, servers)))
    is_server = is_protected or bool(own or aimed_here)
    first = ip_network(ip_of(rules.gateway.nat64().client(address_of(subject.networks[0][0]))))
    stored = (each for hour in hours.values() for each in hour.episodes)
    limited = latest_of_each(
        [*episodes, *(each for each in stored if not subject.is_host and is_within(each["network"], first))]
    )
    limited = sorted((each for each in limited if each["last"] >= since), key=lambda each: -each["last"])
    return {
        "address": subject.text,
        "host": subject.text if subject.is_host else None,
        "protected": is_protected,
        "since": since,
        "drops": [_drops_json(*key) | {"packets": packets} for key, packets in sorted(own.items())],
        "shared_drops": [_drops_json(*key) for key in sorted(shared if is_server else unrecorded)],
        "limited": [each | _explained(each["reason"]) for each in limited[:MAX_EPISODES]],
        "attacks": [_part_of(each, subject) for each in aimed_here[:MAX_ATTACKS]],
    }


Row = tuple[int, str, str]  # an hour, a verdict and a reason


def _sort_counts(
    subject: Subject, hours: dict[int, Hour], is_everything: bool
) -> tuple[Counter[Row], set[Row], set[Row]]:
    """The subject's own counts, those that it shares, and those that name no client."""
    own, shared, unrecorded = Counter[Row](), set[Row](), set[Row]()
    for start, hour in hours.items():
        for (server, verdict, reason), packets in hour.counts.items():
            if subject.holds(server) or (is_everything and not server):
                own[start, verdict, reason] += packets
            elif not server or subject.touches(server):
                shared.add((start, verdict, reason))
            if verdict != "accept" and reason in UNRECORDED:
                unrecorded.add((start, verdict, reason))
    return own, shared, unrecorded


def _drops_json(hour: int, verdict: str, reason: str) -> Json:
    return {"hour": hour, "verdict": verdict, "reason": reason, **_explained(reason)}


def _explained(reason: str) -> Json:
    return {"meaning": words.meaning(reason), "effect": words.effect(reason)}


def _part_of(attack: Attack, subject: Subject) -> Json:
    if all(
        subject.holds(each.own_end) or subject.holds(each.public_address or "") for each in attack.vectors
    ):
        return attack.to_json() | {"is_shared": False}
    target = network_text(subject.networks[0])
    vectors = [
        each
        if subject.holds(each.own_end)
        else replace(each, target=target, server=None, public_address=None, detail="", ports=[], packets=0)
        for each in filter(subject.is_an_end_of, attack.vectors)
    ]
    started, last_seen = min(each.started for each in vectors), max(each.last_seen for each in vectors)
    part = Attack(
        attack.id, target, started, last_seen, attack.detected, attack.ended and last_seen, vectors=vectors
    )
    return part.to_json() | {"is_shared": True}
