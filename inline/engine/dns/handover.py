"""Hands an intercepted question to the XDP program, for as long as its account is sure to stay in debt.

The program then drops or slips each copy of that query from the prefix, as `intercept` would. It lets a few a
second go on to the server, and the lease ends with the first of their responses that is not limited. Its
count is charged back to the account, which keeps the debt true.
"""

from typing import Final, NamedTuple, final

from mypy_extensions import i64

from inline.engine.dns.intercept import Question, question_key
from inline.engine.dns.rate_limiter import Client
from inline.engine.events import Action, Interception, SetUpdate
from inline.engine.guard import Context
from inline.units import SECOND
from inline.wire.address import address_text
from inline.wire.fast import UDP_HEADER
from inline.wire.packet import Packet
from inline.wire.slip import foreseen_slip

MAX_PREFIXES: Final = 64  # with one question each
LONGEST_QUERY: Final = 128  # bytes of DNS
LEASE_SECONDS: Final = 2
WORTH_IT: Final = 128  # queries since the last lease, or in this second


class Lease(NamedTuple):
    query: Packet
    key: int  # of the question
    update: SetUpdate
    asked: int


@final
class Handover:
    def __init__(self, context: Context) -> None:
        self.leases: dict[str, Lease] = {}  # by prefix
        self._context = context

    def is_worthwhile(self, client: Client, question: Question, limited: i64) -> bool:
        """Whether so many queries leave a debt that outlasts a lease, and no other limit counts them."""
        policy = client.policy
        allowance = policy.by_category[question.category]
        is_deep = limited >= (LEASE_SECONDS + 1) * allowance.rate and allowance.window > LEASE_SECONDS
        return (
            limited >= WORTH_IT
            and is_deep
            and policy.all.rate + policy.requests.rate + policy.surge.rate == 0
        )

    def offer(self, query: Packet, client: Client, question: Question) -> None:
        prefix = self._context.nat64.prefix_on_the_wire(client.on_the_wire, client.prefix_length)
        if prefix not in self.leases and len(self.leases) < MAX_PREFIXES and not len(query.dns.cookie):
            copy, datagram = Packet(), query.data[query.start : query.end]
            self._context.reader.read(copy, datagram, 0, len(datagram))
            self._context.reader.read_dns(copy)
            self.lease(prefix, copy, client, question)

    def lease(self, prefix: str, query: Packet, client: Client, question: Question) -> None:
        message = query.data[query.transport_at + UDP_HEADER : query.end]
        slip = foreseen_slip(query, question.flags)[query.transport_at + UDP_HEADER :]
        if len(slip) == len(message) <= LONGEST_QUERY:
            server, policy = address_text(query.destination), client.policy
            what = Interception(server, message.hex(), slip.hex(), policy.slip, policy.slips_by_client)
            update = SetUpdate(Action.XDP_QUESTION, prefix, LEASE_SECONDS, query.destination_port, what)
            self.leases[prefix] = Lease(query, int(question_key(query, client)), update, client.now)
            self._context.journal.update_set(update)

    def end(self, response: Packet, client: Client) -> None:
        """Take in a response that has passed. If it is to a leased question, the answer has changed."""
        key = int(question_key(response, client))
        for prefix in [prefix for prefix, each in self.leases.items() if each.key == key]:
            self._context.journal.update_set(self.leases.pop(prefix).update._replace(seconds=0))

    def tick(self, now: i64) -> None:
        if self.leases:
            oldest = now - LEASE_SECONDS * SECOND
            self.leases = {prefix: each for prefix, each in self.leases.items() if each.asked > oldest}

    def withdraw(self) -> None:
        for each in self.leases.values():
            self._context.journal.update_set(each.update._replace(seconds=0))
        self.leases = {}
