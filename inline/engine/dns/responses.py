"""Which accounts a response is charged to."""

from typing import Final

from mypy_extensions import i64, u64

from inline.engine.dns.rate_limiter import DnsClient, RateLimiter
from inline.engine.dns.suffixes import Suffixes
from inline.engine.outcome import ACCEPTED, Outcome
from inline.wire.dns import BADCOOKIE, BADVERS, NOERROR, QUERY
from inline.wire.packet import ERROR, NODATA, NXDOMAIN, REFERRAL, RESPONSE, Message, Packet

# In place of a category, for what only the per-prefix totals count.
TRUNCATED: Final = -1
SIGNAL: Final = -2
# Success, and the four ways to say that a prerequisite does not hold (RFC 2136), which DHCP meets all day.
ORDINARY_UPDATE_CODES: Final = (NOERROR, 3, 6, 7, 8)


def account_category(message: Message) -> i64:
    if message.malformed:
        return ERROR
    if message.rcode == BADCOOKIE or message.rcode == BADVERS:
        return SIGNAL  # small, and the client cannot go on without it
    if message.opcode != QUERY:  # NOTIFY and UPDATE reuse the sections for other things
        return SIGNAL if message.rcode in ORDINARY_UPDATE_CODES else ERROR
    if message.truncated and _is_empty(message):
        return TRUNCATED  # as small as a slip, and it would read as nodata
    if message.questions != 1:
        is_cookie_probe = message.questions == 0 and message.rcode == NOERROR and len(message.cookie) > 0
        return SIGNAL if is_cookie_probe else ERROR
    return message.category


def charge_category(
    limiter: RateLimiter, client: DnsClient, packet: Packet, category: i64, owner: bytes, responses: i64 = 1
) -> Outcome:
    """BIND's keys. NXDOMAINs and referrals go by zone, or each random name would have its own account.

    The packet may be a query that stands for its response, and `owner` is that of the response's SOA or NS.
    """
    if category < 0:
        return ACCEPTED
    message, allowance = packet.dns, client.policy.by_category[category]
    if category == RESPONSE:
        return limiter.charge(client, packet, allowance, message.name, _class_and_type(message), responses)
    if category == NODATA:
        return limiter.charge(client, packet, allowance, message.name, u64(message.qclass), responses)
    if category == NXDOMAIN:
        return limiter.charge(client, packet, allowance, owner, 0, responses)
    if category == REFERRAL:
        return limiter.charge(client, packet, allowance, owner, u64(message.qclass), responses)
    return limiter.charge(client, packet, allowance)


def charge_beyond_bind(
    limiter: RateLimiter, client: DnsClient, packet: Packet, category: i64, wildcards: Suffixes
) -> Outcome:
    """The accounts that catch floods spread over many names. Only what BIND's accounts pass comes here."""
    message, policy = packet.dns, client.policy
    outcome = ACCEPTED
    if category == RESPONSE or category == NODATA:
        pool = message.wildcard if len(message.wildcard) else wildcards.longest(message.name)
        if len(pool):
            detail = _class_and_type(message) if category == RESPONSE else u64(0)
            outcome = limiter.charge(client, packet, policy.wildcard, pool, detail)
        elif category == NODATA:
            outcome = limiter.charge(client, packet, policy.zone_nodata, message.owner)
        elif message.answer_digest:  # zero if a short capture cut the answer off
            outcome = limiter.charge(client, packet, policy.same_answer, b"", message.answer_digest)
    if outcome is ACCEPTED and category != SIGNAL:
        outcome = limiter.charge(client, packet, policy.volume, b"", 0, packet.size)
    return outcome


def _is_empty(message: Message) -> bool:
    """Some servers leave as many records as fit in a truncated reply, which then amplifies like any other."""
    return message.records <= (1 if message.opt_at else 0) + (1 if message.has_tsig else 0)


def _class_and_type(message: Message) -> u64:
    return u64(message.qclass << 16 | message.qtype)
