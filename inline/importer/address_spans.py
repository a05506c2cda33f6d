"""Sets of addresses as spans of numbers, so that a list with holes costs no more than sorting it."""

import heapq
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, summarize_address_range
from itertools import pairwise

from inline.rules.values import IPNetwork

Span = tuple[int, int]  # the first number, and the one after the last
IPV6_OFFSET = 1 << 33  # with a gap, so that no span holds both families


def span_of(network: IPNetwork) -> Span:
    first = int(network.network_address) + (IPV6_OFFSET if network.version == 6 else 0)
    return first, first + network.num_addresses


def networks_in(spans: list[Span]) -> Iterator[IPNetwork]:
    for first, end in spans:
        kind, offset = (IPv4Address, 0) if first < IPV6_OFFSET else (IPv6Address, IPV6_OFFSET)
        yield from summarize_address_range(kind(first - offset), kind(end - 1 - offset))


def first_matches(entries: list[tuple[Span, bool]]) -> list[Span]:
    """The addresses for which the first entry that holds them says yes.

    It walks the spans' edges in order, with a heap of the entries that have begun. Between two edges, the
    earliest entry that has not ended decides.
    """
    waiting = sorted(range(len(entries)), key=lambda place: entries[place][0], reverse=True)
    begun: list[int] = []
    found: list[Span] = []
    for edge, following in pairwise(sorted({edge for span, _ in entries for edge in span})):
        while waiting and entries[waiting[-1]][0][0] <= edge:
            heapq.heappush(begun, waiting.pop())
        while begun and entries[begun[0]][0][1] <= edge:
            heapq.heappop(begun)
        if begun and entries[begun[0]][1]:
            first = found.pop()[0] if found and found[-1][1] == edge else edge
            found.append((first, following))
    return found
