"""Judges UDP packets to and from DNS ports."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.dns.cookies import Cookies
from inline.engine.dns.flood_detector import FloodDetector
from inline.engine.dns.offload import Offload
from inline.engine.dns.policy import Allowance, Policies
from inline.engine.dns.rate_limiter import RateLimiter
from inline.engine.dns.resolvers import Resolvers
from inline.engine.dns.responses import account_category, charge_beyond_bind, charge_category
from inline.engine.dns.surge import Surge
from inline.engine.dns.unsolicited import Questions
from inline.engine.events import PROVEN_CLIENT, Action, DropCount, PeerUpdate
from inline.engine.guard import Context, Guard, port_map
from inline.engine.outcome import ACCEPTED, SLIP, Outcome
from inline.engine.table import column
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.rules.dns import DnsRules
from inline.wire.address import Address
from inline.wire.dns import QUERY
from inline.wire.packet import CATEGORIES, ERROR, Packet

RESPONSES: Final = counter("inline_dns_responses_total", "Responses from protected servers.", "category")
RESPONSES_EXCEEDED: Final = counter(
    "inline_dns_responses_exceeded_total", "Responses over a limit, enforced or not.", "category"
)
REQUESTS_EXCEEDED: Final = counter(
    "inline_dns_requests_exceeded_total", "Queries over a limit, enforced or not."
)
VOUCHED: Final = counter("inline_dns_cookie_exemptions_total", "Responses spared for a valid server cookie.")
OFFLOADED: Final = counter(
    "inline_dns_offloaded_packets_total", "Packets that the kernel dropped for an account."
)
OFFLOADS: Final = gauge("inline_dns_offloaded_prefixes", "Prefixes lately handed to the kernel.")
MAX_SIDE_TABLE: Final = 131_072  # allocated at first use, which must not pause the loop for long


@final
class DnsGuard(Guard):
    def __init__(self, context: Context, rules: Rules) -> None:
        super().__init__(context)
        dns = rules.dns or DnsRules()
        capacity = max(16, dns.max_table_size // context.share)
        self._policies = Policies(dns, rules.report_only, context.seed)
        side_capacity = min(capacity, MAX_SIDE_TABLE)
        self._resolvers = Resolvers(context.seed, side_capacity)
        self._limiter = RateLimiter(context, capacity, self._policies.default, self._resolvers)
        self._cookies = Cookies(context, side_capacity)
        self._surge = Surge(context, side_capacity, self._resolvers)
        self._questions = Questions(context, side_capacity)
        self._flood_detector = FloodDetector(context.journal)
        self._offload = Offload(context.journal)
        self._responses = column(len(CATEGORIES))
        self._responses_exceeded = column(len(CATEGORIES))
        self._requests_exceeded: i64 = 0
        self._vouched: i64 = 0
        self._offloaded: i64 = 0
        self._ports = b""
        self._exempts_cookies = False
        self._drops_unsolicited = False
        self._watches_surges = False
        self._offloads = False
        self.apply(rules)

    def apply(self, rules: Rules) -> None:
        dns = rules.dns or DnsRules(ports=())
        self._ports = port_map(dns.ports)
        self._policies = Policies(dns, rules.report_only, self.context.seed)
        self._exempts_cookies = dns.exempt_cookies
        self._cookies.secrets = [bytes.fromhex(secret) for secret in dns.cookie_secrets]
        self._drops_unsolicited = dns.drop_unsolicited
        self._watches_surges = any(table.nxdomain_surge_per_second for table in (dns, *dns.zone))
        self._offloads = self.context.live and dns.offload and self._policies.totals_are_uniform
        self._offload.withdraw()

    def judge(self, packet: Packet, now: i64) -> Outcome:
        context = self.context
        from_port = self._ports[packet.source_port] != 0
        to_port = self._ports[packet.destination_port] != 0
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
        if to_port and self._drops_unsolicited and context.protects(packet.source, packet.version):
            self._questions.note(packet, now)
        return ACCEPTED

    def tick(self, now: i64) -> None:
        self._flood_detector.tick(now)
        self._surge.tick(now)
        self._offload.tick(now)

    def receive(self, news: PeerUpdate, now: i64) -> None:
        if news.topic == PROVEN_CLIENT:
            self._resolvers.prove((u64(news.values[0]), u64(news.values[1])), now)
        elif self._watches_surges:
            self._surge.receive(news, now)

    def charge(self, dropped: DropCount, now: i64) -> None:
        """Debit what the kernel dropped for an account. Another worker's entry is ignored."""
        packets: i64 = dropped.packets
        entry = self._offload.entries.get((dropped.action, dropped.prefix))
        if entry is None or packets <= 0:
            return
        policy = self._policies.default
        self._offloaded += packets
        self._flood_detector.count(packets, now)
        self._limiter.open(policy, entry.client, now)
        allowance = policy.requests if dropped.action is Action.DROP_QUERIES else policy.all
        self._charge_total(Packet(), allowance, packets, now)

    def metrics(self) -> list[MetricSample]:
        samples = [
            REQUESTS_EXCEEDED.sample(self._requests_exceeded),
            VOUCHED.sample(self._vouched),
            OFFLOADED.sample(self._offloaded),
            OFFLOADS.sample(len(self._offload.entries)),
        ]
        for index, category in enumerate(CATEGORIES):
            samples.append(RESPONSES.sample(self._responses[index], category))
            samples.append(RESPONSES_EXCEEDED.sample(self._responses_exceeded[index], category))
        samples += self._limiter.accounts.metrics() + self._cookies.metrics() + self._resolvers.metrics()
        return samples + self._surge.metrics() + self._questions.metrics()

    def _judge_response(self, packet: Packet, now: i64) -> Outcome:
        message, limiter = packet.dns, self._limiter
        if self._is_allowed(packet.destination, packet.version):
            return ACCEPTED
        self._responses[message.category] += 1
        category = account_category(message)
        policy = self._policies.for_name(message.name)
        if policy.surge.rate:
            self._surge.watch(packet, category, policy, now)
        vouched = self._exempts_cookies and self._cookies.vouch_for_response(packet, now)
        if vouched and category != ERROR:  # BIND limits errors to such clients too
            self._vouched += 1
            outcome = self._spared("its query had a valid server cookie")
        else:
            limiter.open(policy, packet.destination, now)
            outcome = charge_category(limiter, packet, category)
            total = self._charge_total(packet, policy.all, 1, now)
            if total is not ACCEPTED:
                outcome = total
            elif outcome is ACCEPTED:
                outcome = charge_beyond_bind(limiter, packet, category, self._policies.wildcards)
        if outcome is not ACCEPTED:
            self._responses_exceeded[message.category] += 1
            self._sound_alarm(packet.source, outcome, now)
        if self._exempts_cookies and outcome.verdict <= SLIP:
            self._cookies.learn(packet, vouched, now)
        return outcome

    def _judge_query(self, packet: Packet, now: i64) -> Outcome:
        message = packet.dns
        if self._is_allowed(packet.source, packet.version):
            return ACCEPTED
        if self._exempts_cookies and self._cookies.vouch_for_query(packet, now):
            self._resolvers.prove(packet.source, now)
            return self._spared("it has a valid server cookie")
        policy = self._policies.for_name(message.name)
        outcome = ACCEPTED
        if policy.requests.rate:
            self._limiter.open(policy, packet.source, now)
            outcome = self._charge_total(packet, policy.requests, 1, now)
        if outcome is not ACCEPTED:
            self._sound_alarm(packet.destination, outcome, now)
        elif policy.surge.rate and message.opcode == QUERY and not message.is_response:
            outcome = self._surge.judge(packet, policy, now)
        if outcome is not ACCEPTED:
            self._requests_exceeded += 1
        return outcome

    def _judge_inbound_response(self, packet: Packet, now: i64) -> Outcome:
        if not self._drops_unsolicited or not self.context.protects(packet.destination, packet.version):
            return self._spared("it is not from a protected server")
        if self._is_allowed(packet.source, packet.version):
            return ACCEPTED
        outcome = self._questions.judge(packet, self._policies.default.enforced, now)
        if outcome is not ACCEPTED:
            self._limiter.open(self._policies.default, packet.source, now)
            self._sound_alarm(packet.destination, outcome, now)
        return outcome

    def _charge_total(self, packet: Packet, allowance: Allowance, packets: i64, now: i64) -> Outcome:
        limiter = self._limiter
        outcome = limiter.charge(packet, allowance, b"", 0, packets)
        if self._offloads and outcome is allowance.reason.dropped:
            self._offload.consider(limiter, allowance, allowance is limiter.policy.requests, packets, now)
        return outcome

    def _is_allowed(self, client: Address, version: i64) -> bool:
        self.matched += 1
        if not self.context.allowed.holds(client, version):
            return False
        self._spared("the client is on the allow list")
        return True

    def _sound_alarm(self, server: Address, outcome: Outcome, now: i64) -> None:
        if self._flood_detector.count(1, now):
            self._flood_detector.start(server, outcome, self._limiter, now)

    def _spared(self, why: str) -> Outcome:
        if self.context.journal.explaining:
            self.context.journal.trace(f"no account is charged: {why}")
        return ACCEPTED
