"""For when we are the victim of someone else's reflection: only answers that were asked for get in."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.dns.reasons import UNSOLICITED
from inline.engine.guard import Context
from inline.engine.outcome import ACCEPTED, Outcome
from inline.engine.ttl_set import TtlSet
from inline.metrics import MetricSample
from inline.units import SECOND
from inline.wire.address import Address, full_length
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import Packet

PATIENCE_SECONDS: Final = 30


@final
class SentQueries:
    """The queries that protected hosts have sent out."""

    def __init__(self, context: Context, capacity: i64) -> None:
        self._context = context
        self._seed = context.seed
        self._journal = context.journal
        self._asked = TtlSet("dns_questions", capacity, PATIENCE_SECONDS * SECOND)

    def note(self, query: Packet, now: i64) -> None:
        self._asked.add(self._key(query.source, query.source_port, query.destination, query.dns.id), now)

    def judge(self, response: Packet, enforced: bool, now: i64) -> Outcome:
        sender = response.source
        key = self._key(response.destination, response.destination_port, sender, response.dns.id)
        if self._asked.holds(key, now):
            return ACCEPTED
        outcome = UNSOLICITED.dropped if enforced else UNSOLICITED.reported
        sender = self._context.nat64.client(sender)
        episode = mix_address(self._seed, sender)
        self._journal.history.note(episode, sender, full_length(sender), outcome, "", 0, 0, now)
        if self._journal.explaining:
            self._journal.trace(f"no query with these addresses, port and ID left in {PATIENCE_SECONDS} s")
        return outcome

    def metrics(self) -> list[MetricSample]:
        return self._asked.metrics()

    def _key(self, host: Address, port: i64, remote: Address, identifier: i64) -> u64:
        return mix(mix_address(mix_address(self._seed, host), remote), u64(port << 16 | identifier))
