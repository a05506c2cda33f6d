"""Sets of addresses as spans of numbers, so that a list with holes costs no more than sorting it."""

import heapq
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv6Address, summarize_address_range
from itertools import pairwise
from typing import TypeVar

from inline.rules.values import IPNetwork

Span = tuple[int, int]  # the first number, and the one after the last
IPV6_OFFSET = 1 << 33  # with a gap, so that no span holds both families
Label = TypeVar("Label")


def span_of(network: IPNetwork) -> Span:
    first = int(network.network_address) + (IPV6_OFFSET if network.version == 6 else 0)
    return first, first + network.num_addresses


def bounds_of(span: Span) -> tuple[int, int, int]:
    """Its IP version, and its first and last addresses."""
    version, offset = (4, 0) if span[0] < IPV6_OFFSET else (6, IPV6_OFFSET)
    return version, span[0] - offset, span[1] - 1 - offset


def networks_in(spans: Iterable[Span]) -> Iterator[IPNetwork]:
    for version, first, last in map(bounds_of, spans):
        kind = IPv4Address if version == 4 else IPv6Address
        yield from summarize_address_range(kind(first), kind(last))


def first_matches(entries: list[tuple[Span, Label]]) -> list[tuple[Span, Label]]:
    """Each address with the label of the first entry that holds it, in order and in the fewest spans.

    It walks the spans' edges in order, with a heap of the entries that have begun. Between two edges, the
    earliest entry that has not ended decides.
    """
    waiting = sorted(range(len(entries)), key=lambda place: entries[place][0], reverse=True)
    begun: list[int] = []
    found: list[tuple[Span, Label]] = []
    for edge, following in pairwise(sorted({edge for span, _ in entries for edge in span})):
        while waiting and entries[waiting[-1]][0][0] <= edge:
            heapq.heappush(begun, waiting.pop())
        while begun and entries[begun[0]][0][1] <= edge:
            heapq.heappop(begun)
        if begun:
            label = entries[begun[0]][1]
            goes_on = found and (found[-1][0][1], found[-1][1]) == (edge, label)
            found.append(((found.pop()[0][0] if goes_on else edge, following), label))
    return found
