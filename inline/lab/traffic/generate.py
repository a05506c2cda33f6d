"""A kind of traffic as a stream of packets in time order. The same arguments give the same bytes."""

import heapq
from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random

from scapy.data import ETH_P_IP, ETH_P_IPV6
from scapy.layers.l2 import Ether

from inline.capture.writer import CaptureWriter
from inline.errors import BadInputError
from inline.lab import plan
from inline.lab.traffic import floods
from inline.lab.traffic.exchanges import MICROSECONDS_PER_SECOND, Timed
from inline.lab.traffic.kinds import DEFAULTS, MAX_PREFIXES, Kind
from inline.lab.traffic.ordinary import Site

EPOCH = 1_767_225_600 * MICROSECONDS_PER_SECOND  # The first moment of 2026.
MAX_SECONDS = 7 * 86_400
MAX_RATE = 1_000_000
MAX_EXCHANGES = 50_000_000

ATTACKS: dict[Kind, floods.Attack] = {
    Kind.REFLECTION: floods.reflection,
    Kind.RANDOM_SUBDOMAIN: floods.random_subdomain,
    Kind.WILDCARD: floods.wildcard,
    Kind.ERROR: floods.error,
    Kind.REQUEST: floods.request,
    Kind.SYN: floods.syn,
    Kind.SYN_ACK: floods.syn_ack,
}


def generate(
    kind: Kind | str,
    *,
    rate: float | None = None,
    seconds: float | None = None,
    seed: int = 0,
    versions: tuple[int, ...] = (4, 6),
    prefixes: int | None = None,
    mix: float = 0,
    calm: float = 0,
) -> Iterator[tuple[int, bytes]]:
    """Yield each packet's time in nanoseconds, and its bytes from the IP header on.

    An attack forges addresses from `prefixes` prefixes of each family. `mix` is the rate of ordinary
    traffic beside it, which also runs for `calm` seconds before and after.
    """
    kind = Kind(kind)
    rate = DEFAULTS[kind].rate if rate is None else rate
    seconds = DEFAULTS[kind].seconds if seconds is None else seconds
    if kind not in ATTACKS and (mix or calm or prefixes is not None):
        raise BadInputError(f"--mix, --calm and --prefixes are for attacks, and `{kind}` is not one")
    prefixes = DEFAULTS[kind].prefixes if prefixes is None else prefixes
    _check_bounds(rate, seconds, prefixes, mix, calm)

    start = EPOCH + round(calm * MICROSECONDS_PER_SECOND)
    end = start + round(seconds * MICROSECONDS_PER_SECOND)
    site = Site(versions, Random(f"ordinary {seed}"))
    if kind in ATTACKS:
        sources = floods.forged_prefixes(versions, prefixes)
        streams = [floods.flood(ATTACKS[kind], sources, rate, start, end, Random(f"{kind} {seed}"))]
    else:
        streams = [site.traffic(rate, start, end, daily=kind is Kind.DAY)]
    if mix:
        streams.append(site.traffic(mix, EPOCH, end + start - EPOCH, daily=False))
    return ((at * 1000, packet) for at, packet in heapq.merge(*map(_in_time_order, streams)))


def write_capture(path: Path, packets: Iterable[tuple[int, bytes]]) -> int:
    """Write IP packets as Ethernet frames, and return how many there were."""
    headers = {
        version: bytes(Ether(src=plan.HOST_MAC, dst=plan.GATEWAY_MAC, type=kind))
        for version, kind in ((4, ETH_P_IP), (6, ETH_P_IPV6))
    }
    frames = 0
    with CaptureWriter(path, nanoseconds=False) as writer:
        for time, packet in packets:
            writer.write(time, headers[packet[0] >> 4] + packet)
            frames += 1
    return frames


def _check_bounds(rate: float, seconds: float, prefixes: int, mix: float, calm: float) -> None:
    for option, value, least, most in (
        ("rate", rate, 0.001, MAX_RATE),
        ("seconds", seconds, 0.001, MAX_SECONDS),
        ("prefixes", prefixes, 1, MAX_PREFIXES),
        ("mix", mix, 0, MAX_RATE),
        ("calm", calm, 0, MAX_SECONDS),
    ):
        if not least <= value <= most:
            raise BadInputError(f"--{option} must be from {least} to {most:,}, not {value:,.10g}")
    if calm and not mix:
        raise BadInputError("--calm is time with ordinary traffic alone, so it needs --mix")
    exchanges = rate * seconds + mix * (seconds + 2 * calm)
    if exchanges > MAX_EXCHANGES:
        raise BadInputError(
            f"that is {exchanges:,.0f} queries and connections, and the limit is {MAX_EXCHANGES:,};"
            " lower --rate or --seconds"
        )


def _in_time_order(exchanges: Iterable[list[Timed]]) -> Iterator[Timed]:
    """Exchanges start in order, with their earliest packet, but they overlap."""
    waiting: list[Timed] = []
    for exchange in exchanges:
        while waiting and waiting[0][0] <= exchange[0][0]:
            yield heapq.heappop(waiting)
        for packet in exchange:
            heapq.heappush(waiting, packet)
    yield from sorted(waiting)
