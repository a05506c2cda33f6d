"""Which worker gets which client. A prefix never spans two, or its limits would be multiplied."""

from collections.abc import Iterator

from inline.engine.guards import GUARDS, guards_in
from inline.kernel.firewall.chains import IPV4, Family, Side
from inline.rules import Rules
from inline.rules.dns import DnsRules
from inline.rules.tcp import TcpRules
from inline.wire.nat64 import LOCAL_USE, translated_length

QUEUES_PER_GUARD = 100
FIRST_QUEUE = {guard: 5300 + index * QUEUES_PER_GUARD for index, guard in enumerate(GUARDS)}
# It has one worker, which reads a sample from the NFLOG group of that number, and not a queue.
SAMPLING_GUARD = "floods"
ADDRESS_OFFSET = {(4, "src"): 12, (4, "dst"): 16, (6, "src"): 8, (6, "dst"): 24}
# The u32 match compares against ten values at most.
BUCKETS_PER_WORKER = 8


def queue_numbers(rules: Rules) -> dict[str, list[int]]:
    """One queue for each worker; none for a table that is off."""
    workers = {guard: 1 if guard == SAMPLING_GUARD else rules.gateway.workers for guard in guards_in(rules)}
    return {guard: list(range(first, first + workers.get(guard, 0))) for guard, first in FIRST_QUEUE.items()}


def is_inline_queue(number: int) -> bool:
    return any(first <= number < first + QUEUES_PER_GUARD for first in FIRST_QUEUE.values())


def steering_length(rules: Rules, family: Family, guard: str) -> int:
    """The shortest prefix that shares an account. Every longer one lies inside it."""
    dns = rules.dns or DnsRules()
    # Whatever its own limit uses, the TCP engine also remembers good clients by the default prefix.
    tables = (dns, *map(dns.limits_of, dns.zone)) if guard == "dns" else (TcpRules(), rules.tcp or TcpRules())
    return min(each.ipv4_prefix_length if family.version == 4 else each.ipv6_prefix_length for each in tables)


def queue_rules(rules: Rules, family: Family, guard: str, client: Side) -> Iterator[str]:
    """One rule for each worker, in the words that iptables-save will use for it."""
    queues = queue_numbers(rules)[guard]
    bypass = " --queue-bypass" if rules.gateway.fail_open else ""
    translated = _translated(rules, guard, client) if family.version == 6 and len(queues) > 1 else []
    for within, length in (*translated, ("", steering_length(rules, family, guard))):
        for match, queue in zip(_shares(family, client, length, len(queues)), queues, strict=False):
            yield f"{within}{match}-j NFQUEUE --queue-num {queue}{bypass}"


def _translated(rules: Rules, guard: str, client: Side) -> list[tuple[str, int]]:
    """A match for each translator's prefix, and where the IPv4 client's own prefix ends under it."""
    layouts = [*((each, each.prefixlen) for each in rules.gateway.nat64().prefixes), (LOCAL_USE, 96)]
    ipv4_length = steering_length(rules, IPV4, guard)
    return [(f"-{client[0]} {prefix} ", translated_length(at, ipv4_length)) for prefix, at in layouts]


def _shares(family: Family, client: Side, length: int, workers: int) -> list[str]:
    """Deal out the values of the prefix's last few bits, so that neighbouring prefixes part."""
    bits = min((workers * BUCKETS_PER_WORKER).bit_length() - 1, length)
    hands = [range(worker, 1 << bits, workers) for worker in range(min(workers, 1 << bits))]
    # u32 loads four bytes. These end with the prefix's last byte, and may start before the address.
    offset = ADDRESS_OFFSET[family.version, client] + (length + 7) // 8 - 4
    value = f"{offset:#x}>>{-length % 8:#x}&{(1 << bits) - 1:#x}"
    # The last worker takes whatever is left, so that one worker needs no match at all.
    return [*(f'-m u32 --u32 "{value}={",".join(map(hex, hand))}" ' for hand in hands[:-1]), ""]
