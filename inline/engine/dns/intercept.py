"""Keeps a flood of one question from the server, by giving each query the verdict of its response.

Accounts are credited only at whole seconds. So once a response has been limited, every other response of
its account will be, until the second ends. The same question from the same prefix gets the same response,
and so its query can be charged to that account, and dropped or slipped, before the server builds anything.

Nothing is assumed past the second. In the next one queries reach the server until a response is limited
again, so a debt that is paid or an answer that changes ends this by itself. A question that has not been
seen limited is never intercepted, and so a flood of random names is not: any of them might exist.

Errors are left out too. A forger can cause one for any question, by a fault in the query that the response
does not show, and an error has no slip for the real client to fall back on.

Queries are not queued on an ordinary day. The kernel is asked for those of a prefix while it floods.
"""

from ipaddress import ip_network
from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.dns.rate_limiter import DnsClient
from inline.engine.floods.filter import Match
from inline.engine.guard import Context
from inline.engine.leases import MAX_HELD, Action, Lease
from inline.engine.table import ABSENT, Table
from inline.engine.ttl_set import TtlSet
from inline.metrics import MetricSample, table_metrics
from inline.units import SECOND
from inline.wire.address import Address
from inline.wire.dns import QUERY
from inline.wire.dns_form import flags_of, form_of, has_plain_edns, largest_response
from inline.wire.hashing import mix, mix_address, mix_bytes
from inline.wire.packet import Packet
from inline.wire.slip import can_slip, foreseen_slip, truncated_reply

REPEATS: Final = 64  # limited in one second; fewer cost the server too little to matter
MAX_QUESTIONS: Final = 4096
# A full table takes one new question in this many. Random names then flush it slowly, and a flood gets in.
ADMITTED: Final = 17
QUEUED_SECONDS: Final = 10  # a queued query loses nothing, so a lease may outlast its flood
MAX_OWED_SLIPS: Final = 16_384


@final
class LimitedQuestion:
    """One prefix's question to one server, and its last response, which was limited."""

    def __init__(self) -> None:
        self.second: i64 = 0  # of that response
        self.repeats: i64 = 0  # limited in that second, as queries or as responses
        self.floods_until: i64 = 0  # a second
        self.offered_in: i64 = 0  # the second in which it was last thought of for an offload
        self.category: i64 = 0
        self.owner = b""
        self.flags: i64 = 0
        self.size: i64 = 0
        self.payload_size: i64 = 0

    def is_intercepted(self, second: i64) -> bool:
        return second == self.second and second <= self.floods_until


@final
class Interceptor:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._table = Table(MAX_QUESTIONS)
        self._questions: list[LimitedQuestion] = []  # by slot
        self._refused: i64 = 0
        self._second: i64 = 0
        self._owed_slips = TtlSet("dns_owed_slips", MAX_OWED_SLIPS, SECOND)

    def note_limited(self, response: Packet, client: DnsClient, category: i64) -> bool:
        """Take in a response that its category's account has limited. Returns whether it was foreseen."""
        message, second = response.dns, client.now // SECOND
        if not has_plain_edns(response):
            return False
        question = self._open(question_key(response, client))
        if question is None:
            return False
        self._second = second
        was_foreseen = question.is_intercepted(second)
        if question.second != second:
            question.second, question.repeats = second, 0
        question.category, question.owner, question.flags = category, message.owner, flags_of(response)
        question.size, question.payload_size = response.size, response.payload_size
        self._count(question, client)
        return was_foreseen

    def foresee(self, query: Packet, client: DnsClient) -> LimitedQuestion | None:
        """The query's question, if its response is sure to be limited. It counts as a repeat."""
        if self._table.size == 0 or not _is_plain(query):
            return None
        question = self.find(question_key(query, client))
        if question is None or not question.is_intercepted(client.now // SECOND):
            return None
        if question.payload_size > largest_response(query):
            return None  # the server would send an empty truncated reply instead, and that passes
        self._count(question, client)
        return question

    def slip_for(self, query: Packet, client: DnsClient) -> bytes:
        """It has the flags of the server's own response, if one has been limited in this second."""
        question = self.find(question_key(query, client)) if self._table.size else None
        if question is None or question.second != self._second:
            return truncated_reply(query)
        return foreseen_slip(query, question.flags)

    def find(self, key: u64) -> LimitedQuestion | None:
        slot = self._table.find(key)
        if slot == ABSENT:
            return None
        self._table.touch(slot)
        return self._questions[slot]

    def owe_slip(self, query: Packet, now: i64) -> None:
        """The query has been charged, and goes on only to have its slip made from the response."""
        self._owed_slips.add(self._exchange_key(query, query.source, query.source_port), now)

    def take_owed_slip(self, response: Packet, now: i64) -> bool:
        if self._owed_slips.is_empty():
            return False
        key = self._exchange_key(response, response.destination, response.destination_port)
        is_owed = self._owed_slips.holds(key, now)
        self._owed_slips.forget(key)
        return is_owed

    def forget_questions(self) -> None:
        """New rules may give their responses other accounts."""
        self._table, self._questions = Table(MAX_QUESTIONS), []

    def tick(self, now: i64) -> None:
        self._second = now // SECOND

    def metrics(self) -> list[MetricSample]:
        queued = self._context.leases.count(Action.QUEUE_QUERIES)
        return table_metrics("dns_intercepted_prefixes", queued, MAX_HELD, 0) + self._owed_slips.metrics()

    def _open(self, key: u64) -> LimitedQuestion | None:
        question = self.find(key)
        if question is not None:
            return question
        if self._table.is_full():
            self._refused = (self._refused + 1) % ADMITTED
            if self._refused:
                return None
        slot = self._table.insert(key)
        if slot == len(self._questions):
            self._questions.append(LimitedQuestion())
        question = self._questions[slot]
        question.second = question.floods_until = question.offered_in = -1
        return question

    def _count(self, question: LimitedQuestion, client: DnsClient) -> None:
        question.repeats += 1
        if question.repeats != REPEATS:
            return
        question.floods_until = question.second + 1
        prefix = self._context.nat64.prefix_on_the_wire(client.on_the_wire, client.prefix_length)
        lease = Lease(Action.QUEUE_QUERIES, Match(source=ip_network(prefix)), QUEUED_SECONDS)
        self._context.leases.ask(lease, client.now)

    def _exchange_key(self, packet: Packet, client: Address, port: i64) -> u64:
        key = mix(mix_address(self._context.seed, client), u64(port << 16 | packet.dns.id))
        return mix_bytes(key, packet.dns.name)


def _is_plain(query: Packet) -> bool:
    message = query.dns
    if message.is_response or message.opcode != QUERY or not can_slip(query):
        return False
    return message.records == (1 if message.opt_at else 0) and has_plain_edns(query)


def question_key(packet: Packet, client: DnsClient) -> u64:
    """The same for a query and its response."""
    message = packet.dns
    server: Address = packet.source if message.is_response else packet.destination
    port = packet.source_port if message.is_response else packet.destination_port
    asked = u64(port) << 48 | u64(form_of(packet) << 32 | message.qclass << 16 | message.qtype)
    return mix_bytes(mix(mix_address(client.prefix_key, server), asked), message.name)
