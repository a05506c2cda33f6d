"""Which worker gets which client. A prefix never spans two, or its limits would be multiplied.

The last few bits of the prefix, read backwards, number its bucket, so that neighbouring prefixes part. Each
worker has a run of buckets. A run falls into a few aligned blocks, and all the prefixes of a block end in
the same bits. So an address and a mask match a block, and no extension is needed.
"""

import ipaddress
from collections.abc import Iterator

from inline.engine.guards import GUARDS, guards_in
from inline.kernel.firewall.chains import IPV4, Family, Side
from inline.rules import Rules
from inline.rules.dns import DnsRules
from inline.rules.tcp import TcpRules
from inline.rules.values import IPNetwork
from inline.wire.nat64 import LOCAL_USE, translated_length

QUEUES_PER_GUARD = 100
FIRST_QUEUE = {guard: 5300 + index * QUEUES_PER_GUARD for index, guard in enumerate(GUARDS)}
# It has one worker, which reads a sample from the NFLOG group of that number, and not a queue.
SAMPLING_GUARD = "floods"
# Each TCP worker has a second queue for strangers' SYNs, so that a flood of those overflows no other packet.
STRANGERS_OFFSET = 50
EVERYTHING = {4: ipaddress.ip_network("0.0.0.0/0"), 6: ipaddress.ip_network("::/0")}
BUCKETS_PER_WORKER = 8


def queue_numbers(rules: Rules) -> dict[str, list[int]]:
    """One queue for each worker; none for a table that is off."""
    workers = {guard: 1 if guard == SAMPLING_GUARD else rules.gateway.workers for guard in guards_in(rules)}
    return {guard: list(range(first, first + workers.get(guard, 0))) for guard, first in FIRST_QUEUE.items()}


def is_inline_queue(number: int) -> bool:
    return any(first <= number < first + QUEUES_PER_GUARD for first in FIRST_QUEUE.values())


def first_queue_of(number: int) -> int:
    """The number by which a queue's worker is known."""
    is_second = STRANGERS_OFFSET <= number - FIRST_QUEUE["tcp"] < QUEUES_PER_GUARD
    return number - STRANGERS_OFFSET if is_second else number


def steering_length(rules: Rules, family: Family, guard: str) -> int:
    """The shortest prefix that shares an account. Every longer one lies inside it."""
    key, dns = f"ipv{family.version}_prefix_length", rules.dns or DnsRules()
    # Whatever its own limit uses, the TCP engine also remembers good clients by the default prefix.
    tables = (dns, *map(dns.limits_of, dns.zone)) if guard == "dns" else (TcpRules(), rules.tcp or TcpRules())
    lengths = [getattr(each, key) for each in tables] + [host.changes(guard).get(key) for host in rules.host]
    return int(min(filter(None, lengths)))


def queue_rules(rules: Rules, family: Family, guard: str, client: Side, offset: int = 0) -> Iterator[str]:
    queues = [number + offset for number in queue_numbers(rules)[guard]]
    bypass = " --queue-bypass" if rules.gateway.fail_open else ""
    translated = _translated(rules, guard) if family.version == 6 and len(queues) > 1 else []
    for network, length in (*translated, (EVERYTHING[family.version], steering_length(rules, family, guard))):
        for worker, ending in _endings(length - network.prefixlen, len(queues)):
            yield f"{_match(client, network, length, ending)}-j NFQUEUE --queue-num {queues[worker]}{bypass}"


def _translated(rules: Rules, guard: str) -> list[tuple[IPNetwork, int]]:
    """Each translator's prefix, and where the IPv4 client's own prefix ends under it."""
    layouts = [*((each, each.prefixlen) for each in rules.gateway.nat64().prefixes), (LOCAL_USE, 96)]
    ipv4_length = steering_length(rules, IPV4, guard)
    return [(prefix, translated_length(at, ipv4_length)) for prefix, at in layouts]


def _endings(most_bits: int, workers: int) -> Iterator[tuple[int, str]]:
    """A worker, and the bits in which some of its prefixes end. The first that fits a prefix counts."""
    bits = min((workers * BUCKETS_PER_WORKER).bit_length() - 1, most_bits)
    bucket = 0
    for worker in range(workers - 1):
        end = ((worker + 1) << bits) // workers
        while bucket < end:
            # The largest block that stops short of `end`. It may reach back over buckets already dealt.
            free_bits = (bucket ^ end).bit_length() - 1
            yield worker, f"{bucket:0{bits}b}"[: bits - free_bits][::-1]
            bucket = (bucket >> free_bits) + 1 << free_bits
    yield workers - 1, ""


def _match(client: Side, network: IPNetwork, length: int, ending: str) -> str:
    shift = network.max_prefixlen - length
    address = network.network_address + (int(ending or "0", 2) << shift)
    mask = network.netmask + ((1 << len(ending)) - 1 << shift)
    return f"-{client[0]} {address}/{mask} " if int(mask) else ""
