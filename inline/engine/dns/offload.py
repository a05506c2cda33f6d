"""Has the kernel give a prefix's packets their verdicts, for as long as its account is sure to stay in debt.

A prefix whose total is n seconds of allowance in debt has every packet dropped for n seconds, even if the
flood stops now. So the kernel can drop them for a little less than that without changing a verdict.

The same holds for the copies of an intercepted query, which the kernel can drop or slip as `intercept` would.
It lets a few a second go on to the server, and the lease ends with the first of their responses that passes.

The kernel's counts are charged back to the account, which keeps the debt true and renews the lease.
"""

from ipaddress import ip_network
from typing import Final, NamedTuple, final

from mypy_extensions import i64

from inline.engine.dns.intercept import LimitedQuestion, question_key
from inline.engine.dns.policy import Allowance
from inline.engine.dns.rate_limiter import Accounts, DnsClient
from inline.engine.floods.filter import Match
from inline.engine.guard import Context
from inline.engine.leases import Action, Answer, Lease, service_match
from inline.rules.values import IPNetwork
from inline.wire.address import Address
from inline.wire.fast import UDP_HEADER
from inline.wire.packet import UDP, Packet
from inline.wire.slip import foreseen_slip

ACTIONS: Final = (Action.DROP_QUERIES, Action.DROP_RESPONSES, Action.ANSWER_QUERIES)
MAX_PREFIXES: Final = 64  # for each action
TOTAL_SECONDS: Final = 3  # at most
QUESTION_SECONDS: Final = 2
LONGEST_QUERY: Final = 128  # bytes of DNS
# Below these, judging the packets is cheaper than asking the kernel.
WORTHWHILE_PACKETS: Final = 256  # in a second
WORTHWHILE_QUERIES: Final = 128  # since the last count, or in this second


class OffloadedTotal(NamedTuple):
    client: Address
    server: Address  # the one that was last flooded


class OffloadedQuestion(NamedTuple):
    query: Packet
    key: int


@final
class Offload:
    def __init__(self, context: Context, accounts: Accounts) -> None:
        self.has_questions = False  # cheap enough to test for each response
        self._accounts = accounts
        self._context = context
        self._leases = context.leases

    def consider_total(self, server: Address, client: DnsClient, allowance: Allowance, cost: i64) -> None:
        """Call after a prefix's total was charged `cost` and found in debt."""
        balance, spent = self._accounts.standing(client.account(allowance))
        # The debt must outlast the lease even if the flood stops now; one second covers the delay.
        seconds = min(-balance // allowance.rate - 1, TOTAL_SECONDS)
        if seconds <= 0 or spent // WORTHWHILE_PACKETS == (spent - cost) // WORTHWHILE_PACKETS:
            return
        if allowance is client.policy.requests:
            lease = Lease(Action.DROP_QUERIES, Match(source=self._prefix_of(client)), seconds)
        else:
            lease = Lease(Action.DROP_RESPONSES, Match(to=self._prefix_of(client)), seconds)
        self._leases.ask(lease, client.now, OffloadedTotal(client.on_the_wire, server), MAX_PREFIXES)

    def is_worthwhile(self, client: DnsClient, question: LimitedQuestion, limited: i64) -> bool:
        """Whether so many queries leave a debt that outlasts a lease, and no other limit counts them."""
        policy = client.policy
        allowance = policy.by_category[question.category]
        is_deep = limited >= (QUESTION_SECONDS + 1) * allowance.credit and allowance.window > QUESTION_SECONDS
        has_totals = policy.all.rate + policy.requests.rate + policy.surge.rate > 0
        return limited >= WORTHWHILE_QUERIES and is_deep and not has_totals

    def offer_question(self, query: Packet, client: DnsClient, question: LimitedQuestion) -> None:
        """A prefix has one question at a time with each server."""
        if Action.ANSWER_QUERIES not in self._leases.offered or len(query.dns.cookie):
            return
        match = service_match(query.destination, UDP, query.destination_port)
        match = match._replace(source=self._prefix_of(client))
        message = query.data[query.transport_at + UDP_HEADER : query.end]
        slip = foreseen_slip(query, question.flags)[query.transport_at - query.start + UDP_HEADER :]
        is_taken = self._leases.holds(Action.ANSWER_QUERIES, match, client.now)
        if is_taken or not len(slip) == len(message) <= LONGEST_QUERY:
            return
        copy, datagram = Packet(), query.data[query.start : query.end]
        self._context.reader.read(copy, datagram, 0, len(datagram))
        self._context.reader.read_dns(copy)
        answer = Answer(message.hex(), slip.hex(), client.policy.slip, client.policy.slips_by_client)
        lease = Lease(Action.ANSWER_QUERIES, match, QUESTION_SECONDS, answer=answer)
        subject = OffloadedQuestion(copy, int(question_key(query, client)))
        self._leases.ask(lease, client.now, subject, MAX_PREFIXES)
        self.has_questions = True

    def end_question(self, response: Packet, client: DnsClient) -> None:
        """Take in a response that has passed. If it is to a leased question, the answer has changed."""
        key, held = int(question_key(response, client)), self._leases.held(Action.ANSWER_QUERIES)
        self.has_questions = len(held) > 0
        for each in held:
            if each.subject.key == key:
                self._leases.withdraw(Action.ANSWER_QUERIES, each.lease.match)

    def _prefix_of(self, client: DnsClient) -> IPNetwork:
        return ip_network(self._context.nat64.prefix_on_the_wire(client.on_the_wire, client.prefix_length))
