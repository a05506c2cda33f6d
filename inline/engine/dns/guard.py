"""Judges UDP packets to and from DNS ports."""

from typing import Any, Final, final

from mypy_extensions import i64, u64

from inline.engine.dns import offload, reasons
from inline.engine.dns.cookies import Cookies
from inline.engine.dns.flood_detector import FloodDetector
from inline.engine.dns.intercept import Interceptor, LimitedQuestion
from inline.engine.dns.known import Resolvers
from inline.engine.dns.offload import Offload, OffloadedQuestion, OffloadedTotal
from inline.engine.dns.policy import WATCHED_SIZE, Allowance, DnsPolicy, Settings, settings_of
from inline.engine.dns.rate_limiter import DnsClient, RateLimiter
from inline.engine.dns.responses import account_category, charge_beyond_bind, charge_category
from inline.engine.dns.surge import Surge, zone_at
from inline.engine.dns.unsolicited import SentQueries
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
from inline.wire.dns import QUERY, SERVFAIL
from inline.wire.packet import CATEGORIES, ERROR, NXDOMAIN, Packet
from inline.wire.slip import amplifies, can_slip, emptied_query, truncated_response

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
        self._by_host = settings_of(context)
        # These two are for the server of the packet that is being judged.
        self._settings = self._by_host.default
        self._host = b""
        capacity = max(16, (rules.dns or DnsRules()).max_table_size // context.workers)
        side_capacity = min(capacity, MAX_SIDE_TABLE)
        self._resolvers = Resolvers(context, side_capacity)
        self._limiter = RateLimiter(context, capacity, self._resolvers)
        self._cookies = Cookies(context, side_capacity)
        self._surge = Surge(context, side_capacity, self._resolvers)
        self._questions = SentQueries(context, side_capacity)
        self._flood_detector = FloodDetector(context.journal)
        self._offload = Offload(context, self._limiter.accounts)
        self._interceptor = Interceptor(context)
        self._intercepts = Action.QUEUE_QUERIES in context.leases.offered
        self.intercepted: i64 = 0
        self._responses = column(len(CATEGORIES))
        self._responses_exceeded = column(len(CATEGORIES))
        self._requests_exceeded: i64 = 0
        self._vouched: i64 = 0
        self._offloaded: i64 = 0

    def apply(self, rules: Rules) -> None:
        self._by_host = settings_of(self.context)
        self._settings, self._host = self._by_host.default, b""
        self._intercepts = Action.QUEUE_QUERIES in self.context.leases.offered
        self.context.leases.withdraw_all(offload.ACTIONS)
        self._interceptor.forget_questions()

    def judge(self, packet: Packet, now: i64) -> Outcome:
        context = self.context
        from_port = self._settings.ports.holds(packet.source_port)
        to_port = self._settings.ports.holds(packet.destination_port)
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
        settings = self._turn_to(packet.source)
        if to_port and settings.drops_unsolicited and context.protects(packet.source, packet.version):
            self._questions.note(packet, now)
        return ACCEPTED

    def replacement(self, packet: Packet) -> bytes:
        return truncated_response(packet) if packet.dns.is_response else b""

    def reply(self, packet: Packet) -> bytes:
        client = self._client(packet.source, self._settings.for_name(packet.dns.name), 0)
        return self._interceptor.slip_for(packet, client)

    def placeholder(self, packet: Packet) -> bytes:
        return emptied_query(packet)

    def tick(self, now: i64) -> None:
        self._flood_detector.tick(now)
        self._surge.tick(now)
        self._interceptor.tick(now)

    def receive(self, update: PeerUpdate, now: i64) -> None:
        if update.topic == PROVEN_CLIENT:
            self._resolvers.prove((u64(update.values[0]), u64(update.values[1])), now)
        else:
            self._surge.receive(update, now)

    def restore(self, saved: Saved, now: i64) -> None:
        """A `dns_flood` needs nothing saved: its accounts are in debt again after one allowance."""
        self._resolvers.restore(saved, now)
        self._surge.restore(saved, now)

    def charge(self, count: Count, subject: Any, now: i64) -> None:
        """Debit what the kernel dropped for an account. An earlier worker's accounts are gone."""
        if isinstance(subject, OffloadedQuestion):
            self._charge_offloaded_question(count, subject, now)
        elif isinstance(subject, OffloadedTotal):
            policy = self._turn_to(subject.server).default
            allowance = policy.requests if count.lease.action is Action.DROP_QUERIES else policy.all
            self._offloaded += count.packets
            self.context.journal.drops.add(subject.server, reasons.OFFLOADED.dropped, count.packets)
            self._flood_detector.count_offloaded(subject.server, count, allowance.reason.name, now)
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

    def _turn_to(self, server: Address) -> Settings:
        if self._by_host.differs:
            host = self.context.hosts.index_of(server)
            self._settings, self._host = self._by_host.at(host), self._by_host.label_at(host)
            if len(self._host) and self.context.journal.explaining:
                self.context.journal.trace(f'the rules of host "{self.context.hosts.names[host]}" apply')
        return self._settings

    def _judge_response(self, packet: Packet, now: i64) -> Outcome:
        message, settings = packet.dns, self._turn_to(packet.source)
        category, policy = account_category(message), settings.for_name(message.name)
        if self._is_exempt(packet.destination, packet.version):
            is_allowed = self.context.allowed.holds(packet.destination, packet.version)
            if packet.size >= WATCHED_SIZE and not is_allowed:
                self._judge_by_twin(packet, category, policy.exempt, now)
            return ACCEPTED
        self._responses[message.category] += 1
        self._surge.note_response(packet, category, settings, policy, self._host, now)
        vouched = settings.exempts_cookies and self._cookies.vouch_for_response(packet, now)
        if vouched and category != ERROR:  # BIND limits errors to such clients too
            self._vouched += 1
            outcome = self._spared("its query had a valid server cookie")
        elif settings.own.holds(packet.destination, packet.version):
            self.context.journal.trace("the client is a protected host, so only large responses count")
            outcome = self._judge_by_twin(packet, category, policy.own, now)
        else:
            outcome = self._judge_by_policy(packet, category, policy, now)
        if outcome is not ACCEPTED:
            self._responses_exceeded[message.category] += 1
        if settings.exempts_cookies and outcome.verdict <= SLIP:
            self._cookies.learn(packet, vouched, now)
        return outcome

    def _judge_by_policy(self, response: Packet, category: i64, policy: DnsPolicy, now: i64) -> Outcome:
        client = self._client(response.destination, policy, now)
        if self._interceptor.take_owed_slip(response, now) and _may_slip(response, category):
            return self._counted(response, category, client, policy.by_category[category].reason.slipped)
        outcome = self._charge_response(client, response, category)
        if outcome.verdict != ACCEPT:
            self._note_limited(client, response, category, outcome)
        elif self._offload.has_questions and not response.dns.malformed:
            self._offload.end_question(response, client)
        wide = policy.wide if outcome is ACCEPTED and _is_large(response) else None
        if wide is not None and not self._resolvers.is_proven(client.address, now):
            return self._judge_by_twin(response, category, wide, now)
        return self._counted(response, category, client, outcome)

    def _judge_by_twin(self, response: Packet, category: i64, twin: DnsPolicy | None, now: i64) -> Outcome:
        if twin is None or not _is_large(response):
            return ACCEPTED
        client = self._client(response.destination, twin, now)
        return self._counted(response, category, client, self._charge_response(client, response, category))

    def _counted(self, response: Packet, category: i64, client: DnsClient, outcome: Outcome) -> Outcome:
        """A surge has a record of its own. A resolver that relays one gets failures as well as denials."""
        message = response.dns
        is_missing = category == NXDOMAIN or (category == ERROR and message.rcode == SERVFAIL)
        zone = self._settings.zone_of(message.name, message.owner) if is_missing else b""
        if outcome is ACCEPTED:
            self._flood_detector.count_passed(response.source, client, zone, response.size)
        elif not (is_missing and self._surge.is_on(self._host, zone)):
            self._flood_detector.count(response.source, client, zone, response.size, outcome, was_asked=True)
        return outcome

    def _judge_query(self, query: Packet, now: i64) -> Outcome:
        message, settings = query.dns, self._turn_to(query.destination)
        if self._is_exempt(query.source, query.version):
            return ACCEPTED
        client = self._client(query.source, settings.for_name(message.name), now)
        secrets = settings.cookie_secrets
        vouched = settings.exempts_cookies and self._cookies.vouch_for_query(query, secrets, now)
        if vouched:
            self._resolvers.prove(query.source, now)
            outcome = self._spared("it has a valid server cookie")
        else:
            outcome = self._charge_total(query.destination, client, query, client.policy.requests, 1)
        is_lookup = message.opcode == QUERY and not message.is_response
        if outcome is not ACCEPTED:
            self._flood_detector.count(query.destination, client, b"", query.size, outcome)
        elif is_lookup:
            outcome = self._surge.judge(query, client.policy, client.host, now)
        if outcome is not ACCEPTED:
            self._requests_exceeded += 1
        elif self._intercepts and not vouched and not settings.own.holds(query.source, query.version):
            outcome = self._intercept(client, query)
        if is_lookup and can_slip(query) and (outcome.verdict == ACCEPT or self.context.drops_arrive):
            self._surge.loads.count_query(query.destination)
        return outcome

    def _intercept(self, client: DnsClient, query: Packet) -> Outcome:
        """If its response is sure to be limited, the query gets that response's charge and verdict."""
        question = self._interceptor.foresee(query, client)
        if question is None:
            return ACCEPTED
        outcome = charge_category(self._limiter, client, query, question.category, question.owner)
        total = self._charge_total(query.destination, client, query, client.policy.all, 1)
        if total is not ACCEPTED:
            outcome = total
        if outcome is ACCEPTED:  # its account has been evicted
            return ACCEPTED
        if outcome.verdict == SLIP and not self._can_build_slip(query):
            self._interceptor.owe_slip(query, client.now)
            return ACCEPTED
        self._count_intercepted(question, 1)
        is_missing = question.category == NXDOMAIN
        zone = self._settings.zone_of(query.dns.name, question.owner) if is_missing else b""
        if is_missing and client.policy.surge.rate:
            self._surge.count_missing(zone_at(client.host, zone), client.policy, query.size, client.now)
        self._flood_detector.count(query.destination, client, zone, question.size, outcome)
        is_due = question.offered_in != question.second and self._settings.offloads_questions
        if is_due and self._offload.is_worthwhile(client, question, question.repeats):
            question.offered_in = question.second
            self._offload.offer_question(query, client, question)
        return outcome

    def _charge_offloaded_question(self, count: Count, asked: OffloadedQuestion, now: i64) -> None:
        """The lease is renewed if the queries are still a flood."""
        query, question = asked.query, self._interceptor.find(u64(asked.key))
        if question is None:
            return
        client = self._client(query.source, self._turn_to(query.destination).for_name(query.dns.name), now)
        charge_category(self._limiter, client, query, question.category, question.owner, count.packets)
        self._count_intercepted(question, count.packets)
        spared = count._replace(size=count.packets * question.size)
        reason = client.policy.by_category[question.category].reason
        self._flood_detector.count_offloaded(query.destination, spared, reason.name, now)
        is_still_limited = question.second >= now // SECOND - 1
        if is_still_limited and self._offload.is_worthwhile(client, question, count.packets):
            self.context.leases.ask(count.lease, now, asked)

    def _count_intercepted(self, question: LimitedQuestion, queries: i64) -> None:
        self.intercepted += queries
        self._responses[question.category] += queries
        self._responses_exceeded[question.category] += queries

    def _note_limited(self, client: DnsClient, response: Packet, category: i64, outcome: Outcome) -> None:
        if not self._settings.may_queue_queries or not _may_slip(response, category):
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
        settings = self._turn_to(packet.destination)
        if not settings.drops_unsolicited or not self.context.protects(packet.destination, packet.version):
            return self._spared("it is not from a protected server")
        if self._is_exempt(packet.source, packet.version):
            return ACCEPTED
        outcome = self._questions.judge(packet, self._settings.default.enforced, now)
        if outcome is not ACCEPTED:
            client = self._client(packet.source, self._settings.default, now)
            self._flood_detector.count(packet.destination, client, b"", packet.size, outcome)
        return outcome

    def _client(self, address: Address, policy: DnsPolicy, now: i64) -> DnsClient:
        return DnsClient(self.context, address, policy, self._host, now)

    def _charge_total(
        self, server: Address, client: DnsClient, packet: Packet, allowance: Allowance, packets: i64
    ) -> Outcome:
        outcome = self._limiter.charge(client, packet, allowance, b"", 0, packets)
        if outcome is allowance.reason.dropped and self._settings.offloads:
            self._offload.consider_total(server, client, allowance, packets)
        return outcome

    def _charge_response(self, client: DnsClient, packet: Packet, category: i64) -> Outcome:
        outcome = charge_category(self._limiter, client, packet, category, packet.dns.owner)
        total = self._charge_total(packet.source, client, packet, client.policy.all, 1)
        if total is not ACCEPTED:
            return total
        if outcome is not ACCEPTED:
            return outcome
        return charge_beyond_bind(self._limiter, client, packet, category, self._settings.wildcards)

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


def _is_large(response: Packet) -> bool:
    """Whether a policy's twins count it. They take only what can slip, so that nobody loses an answer."""
    return amplifies(response) and can_slip(response)


def _may_slip(response: Packet, category: i64) -> bool:
    return category >= 0 and category != ERROR and can_slip(response)
