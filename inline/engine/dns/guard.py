"""Judges UDP packets to and from DNS ports."""

from typing import Any, Final, final

from mypy_extensions import i64, u64

from inline.engine.dns import offload
from inline.engine.dns.cookies import Cookies
from inline.engine.dns.flood_detector import FloodDetector
from inline.engine.dns.intercept import Interceptor, Question
from inline.engine.dns.offload import Offload, OffloadedQuestion, OffloadedTotal
from inline.engine.dns.policy import Allowance, Policy, Settings
from inline.engine.dns.rate_limiter import Client, RateLimiter
from inline.engine.dns.resolvers import Resolvers
from inline.engine.dns.responses import (
    account_category,
    amplifies,
    charge_beyond_bind,
    charge_category,
)
from inline.engine.dns.surge import Surge
from inline.engine.dns.unsolicited import Questions
from inline.engine.events import PROVEN_CLIENT, PeerUpdate, Saved
from inline.engine.guard import Context, Guard
from inline.engine.leases import Action, Count
from inline.engine.outcome import ACCEPT, ACCEPTED, SLIP, Outcome
from inline.engine.table import column
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.rules.dns import DnsRules
from inline.units import SECOND
from inline.wire.address import Address
from inline.wire.dns import QUERY
from inline.wire.packet import CATEGORIES, ERROR, NXDOMAIN, Packet
from inline.wire.slip import can_slip, emptied_query, foreseen_slip, truncated_reply, truncated_response

RESPONSES: Final = counter(
    "inline_dns_responses_total",
    "Responses from protected servers, with those of intercepted queries.",
    "category",
)
RESPONSES_EXCEEDED: Final = counter(
    "inline_dns_responses_exceeded_total", "Responses over a limit, enforced or not.", "category"
)
REQUESTS_EXCEEDED: Final = counter(
    "inline_dns_requests_exceeded_total", "Queries over a limit, enforced or not."
)
VOUCHED: Final = counter("inline_dns_cookie_exemptions_total", "Responses spared for a valid server cookie.")
INTERCEPTED: Final = counter(
    "inline_dns_intercepted_queries_total",
    "Queries that got their response's verdict, and reached no server.",
)
OFFLOADED: Final = counter(
    "inline_dns_offloaded_packets_total", "Packets that the kernel dropped for an account."
)
OFFLOADS: Final = gauge("inline_dns_offloaded_prefixes", "Prefixes lately handed to the kernel.")
MAX_SIDE_TABLE: Final = 131_072  # allocated at first use, which must not pause the loop for long


@final
class DnsGuard(Guard):
    def __init__(self, context: Context, rules: Rules) -> None:
        super().__init__(context)
        self._settings = Settings(rules, context)
        capacity = max(16, (rules.dns or DnsRules()).max_table_size // context.workers)
        side_capacity = min(capacity, MAX_SIDE_TABLE)
        self._resolvers = Resolvers(context, side_capacity)
        self._limiter = RateLimiter(context, capacity, self._resolvers)
        self._cookies = Cookies(context, side_capacity)
        self._surge = Surge(context, side_capacity, self._resolvers)
        self._questions = Questions(context, side_capacity)
        self._flood_detector = FloodDetector(context.journal)
        self._offload = Offload(context, self._limiter.accounts)
        self._interceptor = Interceptor(context)
        self._intercepts = Action.QUEUE_QUERIES in context.leases.offered
        self._foreseen: Question | None = None  # the last query's, if it was intercepted
        self.intercepted: i64 = 0
        self._responses = column(len(CATEGORIES))
        self._responses_exceeded = column(len(CATEGORIES))
        self._requests_exceeded: i64 = 0
        self._vouched: i64 = 0
        self._offloaded: i64 = 0

    def apply(self, rules: Rules) -> None:
        self._settings = Settings(rules, self.context)
        self._intercepts = Action.QUEUE_QUERIES in self.context.leases.offered
        self.context.leases.withdraw_all(offload.ACTIONS)
        self._interceptor.forget_questions()

    def judge(self, packet: Packet, now: i64) -> Outcome:
        context = self.context
        from_port = self._settings.ports[packet.source_port] != 0
        to_port = self._settings.ports[packet.destination_port] != 0
        if not (from_port or to_port):
            return ACCEPTED
        context.reader.read_dns(packet)
        # The QR bit, not the port, tells a server's response from a resolver's query.
        if packet.dns.is_response and from_port:
            if context.protects(packet.source, packet.version):
                return self._judge_response(packet, now)
            return self._judge_inbound_response(packet, now)
        if to_port and context.protects(packet.destination, packet.version):
            return self._judge_query(packet, now)
        if to_port and self._settings.drops_unsolicited and context.protects(packet.source, packet.version):
            self._questions.note(packet, now)
        return ACCEPTED

    def replacement(self, packet: Packet) -> bytes:
        return truncated_response(packet) if packet.dns.is_response else b""

    def reply(self, packet: Packet) -> bytes:
        foreseen = self._foreseen
        return truncated_reply(packet) if foreseen is None else foreseen_slip(packet, foreseen.flags)

    def placeholder(self, packet: Packet) -> bytes:
        return emptied_query(packet)

    def tick(self, now: i64) -> None:
        self._flood_detector.tick(now)
        self._surge.tick(now)

    def receive(self, update: PeerUpdate, now: i64) -> None:
        if update.topic == PROVEN_CLIENT:
            self._resolvers.prove((u64(update.values[0]), u64(update.values[1])), now)
        elif self._settings.watches_surges:
            self._surge.receive(update, now)

    def restore(self, saved: Saved, now: i64) -> None:
        """A `dns_flood` needs nothing saved: its accounts are in debt again after one allowance."""
        self._resolvers.restore(saved, now)
        if self._settings.watches_surges:
            self._surge.restore(saved, now)

    def charge(self, count: Count, subject: Any, since: i64, now: i64) -> None:
        """Debit what the kernel dropped for an account. An earlier worker's accounts are gone."""
        if isinstance(subject, OffloadedQuestion):
            self._charge_offloaded_question(count, subject, since, now)
        elif isinstance(subject, OffloadedTotal):
            policy = self._settings.default
            allowance = policy.requests if count.lease.action is Action.DROP_QUERIES else policy.all
            self._offloaded += count.packets
            self._flood_detector.count_offloaded(subject.server, count, allowance.reason.name, since, now)
            client = self._client(subject.client, policy, now)
            self._charge_total(subject.server, client, Packet(), allowance, count.packets)

    def metrics(self) -> list[MetricSample]:
        leases = self.context.leases
        samples = [
            REQUESTS_EXCEEDED.sample(self._requests_exceeded),
            VOUCHED.sample(self._vouched),
            INTERCEPTED.sample(self.intercepted),
            OFFLOADED.sample(self._offloaded),
            OFFLOADS.sample(leases.count(Action.DROP_QUERIES) + leases.count(Action.DROP_RESPONSES)),
        ]
        for index, category in enumerate(CATEGORIES):
            samples.append(RESPONSES.sample(self._responses[index], category))
            samples.append(RESPONSES_EXCEEDED.sample(self._responses_exceeded[index], category))
        samples += self._limiter.accounts.metrics() + self._cookies.metrics() + self._resolvers.metrics()
        return samples + self._surge.metrics() + self._questions.metrics() + self._interceptor.metrics()

    def _judge_response(self, packet: Packet, now: i64) -> Outcome:
        message = packet.dns
        if self._is_exempt(packet.destination, packet.version):
            return ACCEPTED
        self._responses[message.category] += 1
        category = account_category(message)
        policy = self._settings.for_name(message.name)
        if policy.surge.rate:
            self._surge.note_response(packet, category, self._settings, policy, now)
        vouched = self._settings.exempts_cookies and self._cookies.vouch_for_response(packet, now)
        client = self._client(packet.destination, policy, now)
        if vouched and category != ERROR:  # BIND limits errors to such clients too
            self._vouched += 1
            outcome = self._spared("its query had a valid server cookie")
        elif self._interceptor.take_owed_slip(packet, now) and _may_slip(packet, category):
            outcome = policy.by_category[category].reason.slipped
        else:
            outcome = self._charge_response(client, packet, category)
            if self._offload.has_questions and outcome.verdict == ACCEPT and not message.malformed:
                self._offload.end_question(packet, client)
            if outcome.verdict != ACCEPT:
                self._note_limited(client, packet, category, outcome)
            elif outcome is ACCEPTED and policy.wide and self._counts_widely(client, packet):
                client = self._client(client.address, policy.wide, now)
                outcome = self._charge_response(client, packet, category)
        if outcome is not ACCEPTED:
            self._responses_exceeded[message.category] += 1
            self._flood_detector.count(packet.source, client, packet.size, outcome)
        if self._settings.exempts_cookies and outcome.verdict <= SLIP:
            self._cookies.learn(packet, vouched, now)
        return outcome

    def _judge_query(self, packet: Packet, now: i64) -> Outcome:
        message, settings = packet.dns, self._settings
        self._foreseen = None
        if self._is_exempt(packet.source, packet.version):
            return ACCEPTED
        if settings.exempts_cookies and self._cookies.vouch_for_query(packet, settings.cookie_secrets, now):
            self._resolvers.prove(packet.source, now)
            return self._spared("it has a valid server cookie")
        policy = self._settings.for_name(message.name)
        client = self._client(packet.source, policy, now)
        outcome = self._charge_total(packet.destination, client, packet, policy.requests, 1)
        if outcome is not ACCEPTED:
            self._flood_detector.count(packet.destination, client, packet.size, outcome)
        elif policy.surge.rate and message.opcode == QUERY and not message.is_response:
            outcome = self._surge.judge(packet, policy, now)
        if outcome is not ACCEPTED:
            self._requests_exceeded += 1
            return outcome
        question = self._interceptor.foresee(packet, client) if self._intercepts else None
        return ACCEPTED if question is None else self._intercept(client, packet, question)

    def _intercept(self, client: Client, query: Packet, question: Question) -> Outcome:
        """Charge a query as its response would be charged, and give it that verdict."""
        query.dns.owner = question.owner  # all that the accounts need of the response
        if question.category == NXDOMAIN and client.policy.surge.rate:
            self._surge.note_response(query, NXDOMAIN, self._settings, client.policy, client.now)
        outcome = charge_category(self._limiter, client, query, question.category)
        total = self._charge_total(query.destination, client, query, client.policy.all, 1)
        if total is not ACCEPTED:
            outcome = total
        if outcome is ACCEPTED:  # its account has been evicted
            return ACCEPTED
        if outcome.verdict == SLIP and not self._can_build_slip(query):
            self._interceptor.owe_slip(query, client.now)
            return ACCEPTED
        self._foreseen = question
        self._count_intercepted(question, 1)
        self._flood_detector.count(query.destination, client, question.size, outcome)
        is_due = question.offered_in != question.second
        if is_due and self._offload.is_worthwhile(client, question, question.repeats):
            question.offered_in = question.second
            self._offload.offer_question(query, client, question)
        return outcome

    def _charge_offloaded_question(
        self, count: Count, asked: OffloadedQuestion, since: i64, now: i64
    ) -> None:
        """The lease is renewed if the queries are still a flood."""
        query, question = asked.query, self._interceptor.find(u64(asked.key))
        if question is None:
            return
        client = self._client(query.source, self._settings.for_name(query.dns.name), now)
        query.dns.owner = question.owner
        charge_category(self._limiter, client, query, question.category, count.packets)
        self._count_intercepted(question, count.packets)
        spared = count._replace(size=count.packets * question.size)
        reason = client.policy.by_category[question.category].reason
        self._flood_detector.count_offloaded(query.destination, spared, reason.name, since, now)
        is_still_limited = question.second >= now // SECOND - 1
        if is_still_limited and self._offload.is_worthwhile(client, question, count.packets):
            self.context.leases.ask(count.lease, now, asked)

    def _count_intercepted(self, question: Question, queries: i64) -> None:
        self.intercepted += queries
        self._responses[question.category] += queries
        self._responses_exceeded[question.category] += queries

    def _note_limited(self, client: Client, response: Packet, category: i64, outcome: Outcome) -> None:
        if not self._settings.intercepts or not _may_slip(response, category):
            return
        reason = client.policy.by_category[category].reason
        if outcome is not reason.dropped and outcome is not reason.slipped:
            return
        was_foreseen = self._interceptor.note_limited(response, client, category)
        needed_server = outcome.verdict == SLIP and not self._can_build_slip(response)
        if was_foreseen and not needed_server and not self._intercepts:
            self.intercepted += 1
            self.context.journal.trace("on a gateway its query gets this, and never reaches the server")

    def _can_build_slip(self, packet: Packet) -> bool:
        """A client that sends a cookie needs the server's own in return."""
        return self.context.can_reply and len(packet.dns.cookie) == 0

    def _judge_inbound_response(self, packet: Packet, now: i64) -> Outcome:
        if not self._settings.drops_unsolicited or not self.context.protects(
            packet.destination, packet.version
        ):
            return self._spared("it is not from a protected server")
        if self._is_exempt(packet.source, packet.version):
            return ACCEPTED
        outcome = self._questions.judge(packet, self._settings.default.enforced, now)
        if outcome is not ACCEPTED:
            client = self._client(packet.source, self._settings.default, now)
            self._flood_detector.count(packet.destination, client, packet.size, outcome)
        return outcome

    def _client(self, address: Address, policy: Policy, now: i64) -> Client:
        return Client(self.context, address, policy, now)

    def _charge_total(
        self, server: Address, client: Client, packet: Packet, allowance: Allowance, packets: i64
    ) -> Outcome:
        outcome = self._limiter.charge(client, packet, allowance, b"", 0, packets)
        if outcome is allowance.reason.dropped and self._settings.offloads:
            self._offload.consider_total(server, client, allowance, packets)
        return outcome

    def _charge_response(self, client: Client, packet: Packet, category: i64) -> Outcome:
        outcome = charge_category(self._limiter, client, packet, category)
        total = self._charge_total(packet.source, client, packet, client.policy.all, 1)
        if total is not ACCEPTED:
            return total
        if outcome is not ACCEPTED:
            return outcome
        return charge_beyond_bind(self._limiter, client, packet, category, self._settings.wildcards)

    def _counts_widely(self, client: Client, packet: Packet) -> bool:
        """Only what can slip, and not for a proven client, so that nobody real loses an answer by it."""
        return (
            amplifies(packet)
            and can_slip(packet)
            and not self._resolvers.is_proven(client.address, client.now)
        )

    def _is_exempt(self, client: Address, version: i64) -> bool:
        self.matched += 1
        if self.context.allowed.holds(client, version):
            self._spared("the client is on the allow list")
        elif self._settings.exempt.holds(client, version):
            self._spared("the client is in dns.exempt")
        else:
            return False
        return True

    def _spared(self, why: str) -> Outcome:
        if self.context.journal.explaining:
            self.context.journal.trace(f"no account is charged: {why}")
        return ACCEPTED


def _may_slip(response: Packet, category: i64) -> bool:
    return category >= 0 and category != ERROR and can_slip(response)
