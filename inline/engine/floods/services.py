"""The services: for each address, protocol and port, what it is asked, and what it answers or refuses.

Any unsolicited packet makes a record. That becomes a service once the host answers from it, or once it has
taken packets for a while and refused none. A flood of random ports cannot push a service out.
"""

import math
from typing import Any, Final, final

from mypy_extensions import i64, u64

from inline.engine.alarm import LONG_AGO
from inline.engine.events import Saved
from inline.engine.floods import vectors
from inline.engine.floods.matcher import Prefix
from inline.engine.floods.rates import USUAL_SECONDS, Trend
from inline.engine.floods.records import Records
from inline.engine.floods.sampling import ABSENT, AGAIN, ANSWER, BACK, FIRST, FORTH, ROLES, Sample
from inline.engine.journal import Journal
from inline.metrics import MetricSample
from inline.units import SECOND
from inline.wire.address import Address, address_text
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import ICMP, ICMPV6, TCP

MAX_SERVICES: Final = 16_384
SAVED_SERVICE: Final = "service"  # by the address's halves, the protocol and the port
REMEMBERED_SECONDS: Final = 86_400
STEADY_SAMPLES: Final = 4  # over a second or more, they make a service of a port that is silent
REFUSING: Final = 5 * SECOND // 4  # Linux tells one sender only once a second
STOPPED: Final = SECOND // 4  # with no answer; a host may refuse some senders and answer others
SHUT_OUT: Final = 60 * SECOND  # with nothing admitted for so long, the gateway's firewall refuses it
FEWEST_MISSING: Final = 4  # answers; some are always on their way
FAILING_UNDER: Final = 0.75  # of its usual answers
ENOUGH_SAMPLES: Final = 16
STATE_LASTS: Final = SECOND


@final
class Service:
    def __init__(self, address: Address, protocol: i64, port: i64, now: i64) -> None:
        self.address = address
        self.protocol = protocol
        self.port = port
        self.is_real = False
        self.is_watched = False
        self.is_unusual = False  # so its rates are not learned
        self.is_rationed = False
        self.pollers: dict[Address, tuple[float, int]] = {}  # proven prefixes, with a rate and a time
        self.opened = Trend(now)  # flows' first packets
        self.repeated = Trend(now)  # the later ones of unanswered flows
        self.asked = Trend(now)  # the later ones of answered flows
        self.answered = Trend(now)  # packets that it sends, or for TCP handshakes that finish
        self.since = now
        self.seen_at = now
        self.samples: i64 = 0
        self.answered_at: i64 = LONG_AGO
        self.refused_at: i64 = LONG_AGO
        self.admitted_at: i64 = LONG_AGO
        self.saved_at = now
        self._state = ""
        self._state_at: i64 = LONG_AGO

    def trends(self) -> list[Trend]:
        return [self.opened, self.repeated, self.asked, self.answered]

    def serves(self, now: i64) -> bool:
        return now - self.answered_at < USUAL_SECONDS * SECOND

    def is_silent(self) -> bool:
        """It has taken steady traffic, and never answered any."""
        return self.is_real and self.answered_at == LONG_AGO

    def refuses(self, now: i64) -> bool:
        return now - self.refused_at < REFUSING and self.refused_at - self.answered_at > STOPPED

    def is_shut_out(self, now: i64) -> bool:
        return now - self.admitted_at > SHUT_OUT

    def show_as(self, state: str, now: i64) -> None:
        self._state, self._state_at = state, now

    def text(self) -> str:
        port = "" if self.port == ABSENT else f" port {self.port}"
        return f"{address_text(self.address)} {vectors.protocol_word(self.protocol)}{port}"

    def load(self, now: i64) -> float:
        return self.opened.rate(now) + self.repeated.rate(now) + self.asked.rate(now)

    def usual_load(self, now: i64) -> float:
        return self.opened.usual(now) + self.repeated.usual(now) + self.asked.usual(now)

    def usual_share(self, now: i64) -> float:
        """Of its requests that it answers; all, until some have been counted."""
        asked, answered = self.usual_load(now), self.answered.usual(now)
        return min(1.0, answered / asked) if min(asked, answered) >= 1 else 1.0

    def to_json(self, now: i64) -> dict[str, Any]:
        usual, rate = self.usual_load(now), self.load(now)
        # A thinly sampled service has many seconds without a sample.
        asked, answered = (rate, self.answered.rate(now)) if rate >= 1 else (usual, self.answered.usual(now))
        has_share = self.answered_at != LONG_AGO and asked > 0
        return {
            "address": address_text(self.address),
            "protocol": vectors.protocol_word(self.protocol),
            "port": None if self.port == ABSENT else int(self.port),
            "usual_packets_per_second": round(usual),
            "packets_per_second": round(rate),
            "answered": round(min(1.0, answered / asked), 2) if has_share else None,
            "state": self._state if now - self._state_at < STATE_LASTS else self._calm_state(now),
        }

    def _calm_state(self, now: i64) -> str:
        return "refusing" if self.refuses(now) else "answering" if self.serves(now) else "silent"


@final
class Services:
    def __init__(self, seed: u64, journal: Journal) -> None:
        self._seed = seed
        self._journal = journal
        self._records = Records[Service]("services", MAX_SERVICES)
        # By role, decaying sums of the samples' weights and of their squares.
        self._weights = [1.0] * ROLES
        self._squares = [1.0] * ROLES

    def key(self, address: Address, protocol: i64, port: i64) -> u64:
        return mix(mix_address(self._seed, address), u64((port + 1) << 9 | protocol + 1))

    def find(self, key: u64) -> Service | None:
        return self._records.find(key)

    def called_by(self, sample: Sample) -> Service | None:
        return self.find(self.key(sample.destination, sample.protocol, sample.port))

    def open(self, sample: Sample) -> Service:
        """The record that the sample goes to. The sample is told of it."""
        key = sample.service = self.key(sample.destination, sample.protocol, sample.port)
        service = self.find(key)
        if service is None:
            service = self._records.add(
                key, Service(sample.destination, sample.protocol, sample.port, sample.at)
            )
        sample.is_served = service.is_real
        return service

    def weigh(self, sample: Sample) -> None:
        role, weight = sample.role, float(sample.packets)
        self._weights[role] = 0.995 * self._weights[role] + weight
        self._squares[role] = 0.995 * self._squares[role] + weight * weight

    def note_request(self, service: Service, sample: Sample, is_attacked: bool) -> None:
        role, now, is_attacked = sample.role, sample.at, is_attacked or service.is_unusual
        service.seen_at = now
        if role == FIRST or role == AGAIN:
            if role == AGAIN:  # conntrack keeps only what the firewall has let in
                service.admitted_at = now
            (service.opened if role == FIRST else service.repeated).add(sample.packets, is_attacked, now)
            if not service.is_real and self._is_taken(service, sample, is_attacked):
                self._confirm(service)
        else:
            service.asked.add(sample.packets, is_attacked, now)
            self._confirm(service)
        self._save(service, now)

    def note_answer(self, service: Service, sample: Sample, is_attacked: bool) -> None:
        service.answered_at = service.admitted_at = service.seen_at = sample.at
        # Outside TCP, an ANSWER is sampled again among all that the host sends.
        if sample.role != ANSWER or sample.protocol == TCP:
            service.answered.add(sample.packets, is_attacked or service.is_unusual, sample.at)
        self._confirm(service)

    def within(self, target: Prefix, now: i64) -> list[Service]:
        return [each for each in self._real(now) if target.holds(each.address)]

    def is_starved(self, service: Service, healthy: float, now: i64) -> bool:
        """Whether it gives under a `healthy` share of its usual answers, by more than sampling explains.

        Both in number and for each request: the one alone falls when clients leave, and the other with junk.
        """
        usually_asked = service.opened.usual(now) + service.asked.usual(now)
        usual, answered = service.answered.usual(now), service.answered.rate(now)
        if usually_asked <= 0 or answered >= healthy * usual or service.refuses(now):
            return False
        share, opened, asked = (
            min(1.0, usual / usually_asked),
            service.opened.rate(now),
            service.asked.rate(now),
        )
        expected = min(usual, share * (opened + asked))
        variance = share * share * (opened * self._spread(FIRST) + asked * self._spread(FORTH))
        variance += expected * self._spread(ANSWER if service.protocol == TCP else BACK)
        return healthy * expected - answered > FEWEST_MISSING + 2 * math.sqrt(variance)

    def restore(self, saved: Saved, now: i64) -> None:
        high, low, protocol, port = saved.key
        age, has_answered, *usual = saved.values
        address = (u64(high), u64(low))
        service = self._records.add(self.key(address, protocol, port), Service(address, protocol, port, now))
        service.since, service.admitted_at = now - age * SECOND, now
        service.seen_at = now - (REMEMBERED_SECONDS - saved.seconds) * SECOND
        if has_answered:
            service.answered_at = service.seen_at
        for trend, thousandths in zip(service.trends(), usual, strict=True):
            trend.resume(thousandths / 1000, float(min(age, USUAL_SECONDS)))
        self._confirm(service)

    def to_json(self, now: i64) -> list[dict[str, Any]]:
        real = sorted(self._real(now), key=_numbers)
        return [each.to_json(now) for each in real]

    def health(self, most: int, now: i64) -> dict[str, Any]:
        """For the live page: those that fail their clients, and then the busiest."""
        real = self._real(now)
        ranks = [(self.is_failing(each, now), each.load(now), index) for index, each in enumerate(real)]
        # They are shown in an order that does not change with every second's rates.
        chosen = sorted(sorted(ranks)[-most:], key=lambda rank: (not rank[0], _numbers(real[rank[2]])))
        first = [
            {
                **real[index].to_json(now),
                "is_failing": is_failing,
                "is_rough": self._is_rough(real[index], now),
            }
            for is_failing, _, index in chosen
        ]
        return {"count": len(real), "first": first}

    def metrics(self) -> list[MetricSample]:
        return self._records.metrics()

    def _real(self, now: i64) -> list[Service]:
        since = now - REMEMBERED_SECONDS * SECOND
        return [each for each in self._records.all() if each.is_real and each.seen_at > since]

    def is_failing(self, service: Service, now: i64) -> bool:
        return service.serves(now) and (service.refuses(now) or self.is_starved(service, FAILING_UNDER, now))

    def _is_rough(self, service: Service, now: i64) -> bool:
        """Whether its last second had too few samples for a share, as a small one's has in a flood."""
        roles = [FIRST, ANSWER] if service.protocol == TCP else [FIRST, FORTH, BACK]
        return service.load(now) < ENOUGH_SAMPLES * max([self._spread(role) for role in roles])

    def _spread(self, role: i64) -> float:
        """The variance that sampling adds to a count, for each packet in it."""
        return self._squares[role] / self._weights[role] - 1

    def _is_taken(self, service: Service, sample: Sample, is_attacked: bool) -> bool:
        """Whether a port that is silent has now shown itself to be a service."""
        is_ping = sample.protocol == ICMP or sample.protocol == ICMPV6
        # Without ports a flow is an address, and forged ones repeat by chance.
        may_be_forged = is_attacked and (sample.role == FIRST or sample.port == ABSENT)
        if is_ping or sample.is_syn() or sample.is_reply or may_be_forged:
            return False
        service.samples += 1
        is_steady = service.samples >= STEADY_SAMPLES and sample.at - service.since >= SECOND
        return (
            is_steady and sample.at - service.refused_at > 2 * REFUSING and not service.is_shut_out(sample.at)
        )

    def _confirm(self, service: Service) -> None:
        if not service.is_real:
            service.is_real = True
            self._records.keep(self.key(service.address, service.protocol, service.port))

    def _save(self, service: Service, now: i64) -> None:
        """Often while it is young, and its usual rates still move."""
        pause = min(max(3 * (service.saved_at - service.since), 2 * SECOND), USUAL_SECONDS * SECOND)
        if service.is_real and now - service.saved_at >= pause:
            service.saved_at = now
            usual = [round(1000 * each.usual(now)) for each in service.trends()]
            values = (int((now - service.since) // SECOND), int(service.serves(now)), *usual)
            self._journal.save(Saved(SAVED_SERVICE, _numbers(service), REMEMBERED_SECONDS, values))


def _numbers(service: Service) -> tuple[int, int, int, int]:
    return int(service.address[0]), int(service.address[1]), int(service.protocol), int(service.port)
