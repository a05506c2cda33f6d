"""Floods that a protected host sends. Each is named with the filter that would stop it, and never dropped.

The sample is of what leaves in flows that nobody has answered, so a download or a backup is not in it. It is
added up for each host and the network that it goes to. Such a stream may still be wanted: the far end may
send back in other flows, as a tunnel's does, or take it in silence, as a feed's does. So it is a flood only
if next to nothing comes back, and its packets are pings, or copies, or belong to flows that do not go on.
"""

from collections import Counter, deque
from collections.abc import Hashable
from typing import Final, NamedTuple, TypeVar, final

from mypy_extensions import i64, u64

from inline.engine.alarm import FOREVER, LONG_AGO, Alarm
from inline.engine.attack_counter import AttackCounter
from inline.engine.events import Event
from inline.engine.floods import vectors
from inline.engine.floods.policy import Policy
from inline.engine.floods.rates import FAR_ABOVE, Rate, Trend
from inline.engine.floods.records import Records
from inline.engine.floods.sampling import ABSENT, BACK, SAMPLED_BYTES, Sample
from inline.engine.floods.targets import subnet_length
from inline.engine.hosts import ByHost
from inline.engine.journal import Journal
from inline.metrics import MetricSample
from inline.units import SECOND
from inline.wire.address import Address, address_text, prefix_of, prefix_text
from inline.wire.hashing import mix_address
from inline.wire.packet import Packet

KIND: Final = "outgoing_flood"
MAX_STREAMS: Final = 4096
MAX_HEAVY: Final = 64
RECENT_SAMPLES: Final = 4096
MOST: Final = 0.9
ANSWER_COVERS: Final = 20  # packets; a victim that answers fewer is still flooded
# Silence must last a round trip, and be long enough for so many answers to have been sampled.
ROUND_TRIP: Final = 2 * SECOND // 5
MISSED_SAMPLES: Final = 16
MAX_UNANSWERED: Final = 1 << 17
PACKETS_IN_A_FLOW: Final = 3  # a second; even the shortest connection has so many
MOST_FLOWS: Final = 20_000  # that one host keeps up with one network
AT_THE_START: Final = SECOND // 5
FIRST_SECONDS: Final = 3 * SECOND  # until the usual rate has been learned
NOTICE_AFTER: Final = 2 * SECOND
NOTICES_APART: Final = 3600 * SECOND
THOUSANDTHS: Final = 1000

Value = TypeVar("Value", bound=Hashable)


@final
class Stream:
    """From one host to one network."""

    def __init__(self, host: Address, now: i64) -> None:
        self.host = host
        self.since = now
        self.rate = Rate()
        self.usual = Trend(now)
        self.alarm = Alarm()
        self.unanswered: i64 = 0  # packets that no answer has covered
        self.answered_at = now  # when there were last none
        self.sent_at = now
        self.heavy_since = now
        self.review_at: i64 = LONG_AGO
        self.noticed_at: i64 = LONG_AGO


class Sent(NamedTuple):
    stream: Stream
    sample: Sample
    content: bytes  # from after the ports; empty if the copy has too little of it


@final
class Outgoing:
    def __init__(self, seed: u64, journal: Journal) -> None:
        self._seed = seed
        self._journal = journal
        self._streams = Records[Stream]("outgoing_streams", MAX_STREAMS)
        self._heavy: list[Stream] = []
        self._recent: deque[Sent] = deque(maxlen=RECENT_SAMPLES)
        self._started_at: i64 = FOREVER
        self._coarsest: i64 = 1  # of the weights that answers have lately had
        self._coarsest_at: i64 = LONG_AGO

    def note_sent(self, sample: Sample, packet: Packet, policy: Policy) -> None:
        key, now = self._key(sample.source, sample.destination), sample.at
        stream = self._streams.find(key) or self._streams.add(key, Stream(sample.source, now))
        stream.rate.add(sample)
        stream.usual.add(sample.packets, stream.alarm.counter is not None, now)
        if stream.unanswered == 0:
            stream.answered_at = now
        stream.sent_at = now
        stream.unanswered = min(stream.unanswered + sample.packets, MAX_UNANSWERED)
        self._recent.append(Sent(stream, sample, _content_of(packet)))
        if stream.alarm.counter is not None:
            stream.alarm.counter.add(sample.packets, sample.size, now, now)
        elif (
            self._is_unanswered(stream)
            and len(self._heavy) < MAX_HEAVY
            and stream not in self._heavy
            and policy.is_over(stream.rate.load(now), False)
        ):
            stream.heavy_since = now
            self._heavy.append(stream)
            self._streams.keep(key)

    def note_heard(self, sample: Sample) -> None:
        """Of a packet to a host that shows a conversation, as a reset or an ICMP error does not."""
        if sample.role == BACK and (
            sample.packets >= self._coarsest or sample.at - self._coarsest_at > SECOND
        ):
            self._coarsest, self._coarsest_at = sample.packets, sample.at
        stream = self._streams.find(self._key(sample.destination, sample.source))
        if stream is not None:
            stream.unanswered = max(0, stream.unanswered - ANSWER_COVERS * sample.packets)

    def tick(self, policies: ByHost[Policy], now: i64) -> None:
        self._started_at = min(self._started_at, now)
        self._heavy = [each for each in self._heavy if self._review(each, policies.of(each.host), now)]

    def metrics(self) -> list[MetricSample]:
        return self._streams.metrics()

    def _key(self, host: Address, peer: Address) -> u64:
        return mix_address(mix_address(self._seed, host), prefix_of(peer, subnet_length(peer)))

    def _is_unanswered(self, stream: Stream) -> bool:
        silence = stream.sent_at - stream.answered_at
        return silence >= ROUND_TRIP and stream.unanswered >= MISSED_SAMPLES * self._coarsest

    def _review(self, stream: Stream, policy: Policy, now: i64) -> bool:
        """Returns whether it is still to be watched."""
        level, alarm = policy.level_at(stream.rate.load(now), False) if policy.is_on else 0.0, stream.alarm
        is_unanswered = self._is_unanswered(stream)
        if alarm.counter is not None:
            alarm.measure(int(THOUSANDTHS * level) if is_unanswered else 0, THOUSANDTHS, now)
            if not alarm.is_held(policy.hold, now):
                alarm.end("the host has stopped sending it", self._journal, now)
        elif level >= 1 and is_unanswered and now >= stream.review_at:
            stream.review_at = now + SECOND
            self._judge(stream, policy, now)
        return alarm.counter is not None or (is_unanswered and level >= 1 / 2)

    def _judge(self, stream: Stream, policy: Policy, now: i64) -> None:
        sent = [each for each in self._recent if each.stream is stream and now - each.sample.at < SECOND]
        if not sent:
            return
        samples, rate = [each.sample for each in sent], stream.rate.load(now).packets
        host, victim, why = address_text(stream.host), _victim_of(samples), _why_a_flood(sent, rate)
        remedy = f"To stop it: inline filters add --from {host} --to {victim}{_options_for(samples)}"
        # Logs and metrics may come from a new socket each time, and a proxy's back end may be down.
        is_for_a_service = _shared([int(each.port) for each in samples]) not in (None, ABSENT)
        was_there_first = (
            stream.since - self._started_at < AT_THE_START and now - stream.since < FIRST_SECONDS
        )
        if why and not (
            is_for_a_service and (was_there_first or rate <= FAR_ABOVE * stream.usual.usual(now))
        ):
            vector, own = vectors.vectors_in(samples)[0]
            # A target that is no address, so that no script takes either end for a victim to blackhole.
            counter = AttackCounter(
                KIND,
                f"{victim} from {host}",
                vectors.protocol_word(own[0].protocol),
                policy.trickle(False),
                True,
            )
            counter.vector, counter.server = f"outgoing {vector}", host
            for sample in samples:
                counter.add(sample.packets, sample.size, sample.at, sample.at)
            detail = f"nobody answers it, and {why}; NOT STOPPED, because it is your own host's. {remedy}"
            stream.alarm.busy_at = now
            stream.alarm.start(counter, detail, self._journal, now)
        elif now - stream.heavy_since >= NOTICE_AFTER and now - stream.noticed_at >= NOTICES_APART:
            stream.noticed_at = now
            detail = f"{rate:,.0f} packets a second go unanswered to {victim}, as a feed's would. {remedy}"
            self._journal.record(Event(now, "notice", "outgoing_traffic", host, detail))


def _content_of(packet: Packet) -> bytes:
    start, end = packet.header_at + 4, min(packet.end, packet.start + SAMPLED_BYTES)
    is_cut_short = end - packet.start < min(packet.size, SAMPLED_BYTES)
    return b"" if is_cut_short else packet.data[start:end]


def _why_a_flood(sent: list[Sent], rate: float) -> str:
    """Empty if it may be a feed, whose few flows go on, and whose packets are numbered or differ."""
    samples = [each.sample for each in sent]
    if _shared([each.vector for each in samples]) == vectors.PING_FLOOD:
        return "it is pings"
    if _flows_in(samples) > min(rate / PACKETS_IN_A_FLOW, float(MOST_FLOWS)):
        return "its flows do not go on"
    contents = Counter([each.content for each in sent if each.content])
    is_copies = sum([count for count in contents.values() if count > 1]) >= MOST * len(sent)
    return "its packets are copies" if is_copies else ""


def _flows_in(samples: list[Sample]) -> float:
    """Among n flows, one pair of samples in n is of one flow. A few more are allowed, for chance."""
    flows = Counter([(each.destination, each.protocol, each.source_port, each.port) for each in samples])
    pairs = sum([count * (count - 1) // 2 for count in flows.values()])
    return len(samples) * (len(samples) - 1) / 2 / (pairs + 3)


def _victim_of(samples: list[Sample]) -> str:
    first = samples[0].destination
    address = _shared([address_text(each.destination) for each in samples])
    return address or prefix_text(first, subnet_length(first))


def _options_for(samples: list[Sample]) -> str:
    protocol = _shared([vectors.family_of(each.protocol) for each in samples])
    port = _shared([int(each.port) for each in samples])
    options = "" if protocol is None else f" --protocol {vectors.PROTOCOL_NAMES[protocol].lower()}"
    return options if port in (None, ABSENT) else f"{options} --port {port}"


def _shared(values: list[Value]) -> Value | None:
    """The value that nearly all of them have."""
    value, count = Counter(values).most_common(1)[0]
    return value if count >= MOST * len(values) else None
