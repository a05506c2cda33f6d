"""Who sends to each host, and since when. Those who were there before a flood are spared by its filters.

A sender is an address and a protocol, whatever the ports: a tunnel, a trunk and a log forwarder use many.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.alarm import LONG_AGO
from inline.engine.events import Saved
from inline.engine.floods.matcher import Prefix
from inline.engine.floods.records import Records
from inline.engine.floods.sampling import ABSENT, AGAIN, FIRST, Sample
from inline.engine.floods.services import REMEMBERED_SECONDS
from inline.engine.journal import Journal
from inline.metrics import MetricSample
from inline.units import SECOND
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import Packet

MAX_SENDERS: Final = 32_768
SAVED_SENDER: Final = "sender"  # by the halves of the host's address and of the sender's, and the protocol
SAVED_EVERY: Final = 3600 * SECOND
STEADY_AFTER: Final = SECOND // 2  # a forged source is not seen again so much later
ANSWERED_FOR: Final = 10 * SECOND
SURGE: Final = 8  # times its mean rate
SURGE_SAMPLES: Final = 4  # in one second, so that one heavy sample is no surge


@final
class Sender:
    def __init__(self, example: Sample) -> None:
        self.example = example  # its latest unsolicited packet
        self.since = example.at
        self.seen_at = example.at
        self.surged_at = example.at
        self.answered_at: i64 = LONG_AGO
        self.saved_at: i64 = LONG_AGO
        self._earlier: i64 = 0  # packets since it surged, and before this second
        self._second_began = example.at
        self._packets: i64 = 0
        self._samples: i64 = 0

    def is_steady(self) -> bool:
        return self.seen_at - self.since >= STEADY_AFTER

    def describe(self, sample: Sample) -> None:
        sample.is_answered = sample.at - self.answered_at < ANSWERED_FOR and sample.port == self.example.port
        if self.is_steady():
            sample.since, sample.surged_at = self.since, self.surged_at
        if sample.is_answered:
            sample.since = LONG_AGO

    def is_at(self, target: Prefix) -> bool:
        """Fragments are filtered by the address before DNAT."""
        return target.holds(self.example.destination) or target.holds(self.example.public)

    def count(self, sample: Sample) -> None:
        now = self.seen_at = sample.at
        if (sample.role == FIRST or sample.role == AGAIN) and not sample.is_fragment:
            self.example = sample
        if now - self._second_began >= SECOND:
            self._earlier += self._packets
            self._second_began, self._packets, self._samples = now, 0, 0
        self._packets += sample.packets
        self._samples += 1
        seconds = (self._second_began - self.surged_at) // SECOND
        if self._samples >= SURGE_SAMPLES and self._packets * seconds > SURGE * self._earlier > 0:
            self.surged_at, self._earlier = now, 0


@final
class Senders:
    def __init__(self, seed: u64, journal: Journal) -> None:
        self._seed = seed
        self._journal = journal
        self._records = Records[Sender]("senders", MAX_SENDERS)

    def note(self, sample: Sample, is_attacked: bool) -> None:
        """Count the sample, and `describe` it. During an attack, only a flow that lasts makes a sender."""
        key, now = self._key(sample), sample.at
        sender, may_be_forged = (
            self._records.find(key),
            is_attacked and (sample.role == FIRST or sample.is_reply),
        )
        if sender is None:
            if may_be_forged:
                return
            sender = self._records.add(key, Sender(sample))
        if sender.is_steady() or not may_be_forged:
            sender.count(sample)
        sender.describe(sample)
        if sender.is_steady() and now - sender.saved_at >= SAVED_EVERY:
            self._records.keep(key)
            self._save(sender, now)

    def count_as_known(self, sample: Sample, since: i64) -> None:
        """For a sender that has shown itself steady only in a flood. Harm may still be traced to it."""
        key = self._key(sample)
        sender = self._records.find(key) or self._records.add(key, Sender(sample))
        sender.since = min(sender.since, since - STEADY_AFTER)

    def describe(self, sample: Sample) -> None:
        """Tell the sample what is known of its sender."""
        sender = self._records.find(self._key(sample))
        if sender is not None:
            sender.describe(sample)

    def note_answer(self, sample: Sample) -> bool:
        """Whether a packet that conntrack takes for no reply answers a sender. It has been turned round.

        It does if it comes from the port that is sent to or, as a tunnel's does, goes to that port. The
        sample is then made to name that port.
        """
        sender = self._records.find(self._key(sample))
        if sender is None or sender.example.port not in (sample.port, sample.source_port):
            return False
        sender.answered_at, sample.port = sample.at, sender.example.port
        return True

    def before(self, time: i64, target: Prefix) -> list[Sender]:
        """Those that were seen before this time, if only once, or that the host answers. The latest first."""
        since = time - REMEMBERED_SECONDS * SECOND
        found = [
            each
            for each in self._records.all()
            if (each.since < time or each.answered_at > time) and each.seen_at > since and each.is_at(target)
        ]
        return sorted(found, key=lambda each: each.seen_at, reverse=True)

    def restore(self, saved: Saved, now: i64) -> None:
        host_high, host_low, high, low, protocol = saved.key
        since, surged_at, source_port, port, length = saved.values
        packet = Packet()
        packet.destination, packet.source = (u64(host_high), u64(host_low)), (u64(high), u64(low))
        packet.ip_protocol, packet.size = protocol, length
        example = Sample(packet, 1, now - (REMEMBERED_SECONDS - saved.seconds) * SECOND)
        example.source_port, example.port = source_port, port
        sender = self._records.add(self._key(example), Sender(example))
        # The clock starts again at a reboot, so a time from before it may seem to lie ahead.
        sender.since = min(since, example.at - STEADY_AFTER)
        sender.surged_at, sender.saved_at = min(surged_at, example.at), example.at
        self._records.keep(self._key(example))

    def metrics(self) -> list[MetricSample]:
        return self._records.metrics()

    def _key(self, sample: Sample) -> u64:
        ends = mix_address(mix_address(self._seed, sample.destination), sample.source)
        return mix(ends, u64(sample.protocol - ABSENT))

    def _save(self, sender: Sender, now: i64) -> None:
        sender.saved_at, example = now, sender.example
        host, source = example.destination, example.source
        key = int(host[0]), int(host[1]), int(source[0]), int(source[1]), int(example.protocol)
        times = int(sender.since), int(sender.surged_at)
        values = (*times, int(example.source_port), int(example.port), int(example.length))
        self._journal.save(Saved(SAVED_SENDER, key, REMEMBERED_SECONDS, values))
