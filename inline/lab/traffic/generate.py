"""A kind of traffic as a stream of packets in time order. The same arguments give the same bytes."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from random import Random

from scapy.data import ETH_P_IP, ETH_P_IPV6
from scapy.layers.l2 import Ether

from inline.capture.writer import CaptureWriter
from inline.errors import BadInputError
from inline.lab import plan
from inline.lab.traffic import floods
from inline.lab.traffic.exchanges import MICROSECONDS_PER_SECOND, Timed, evenly
from inline.lab.traffic.flows import FLOWS
from inline.lab.traffic.kinds import ATTACK_KINDS, CARPET_KINDS, DEFAULTS, MAX_PREFIXES, Kind
from inline.lab.traffic.ordinary import OrdinaryTraffic
from inline.lab.traffic.shapes import SHAPES, Attacker

EPOCH = 1_767_225_600 * MICROSECONDS_PER_SECOND  # The first moment of 2026.
MAX_SECONDS = 7 * 86_400
MAX_RATE = 1_000_000
MAX_EXCHANGES = 50_000_000
CARPET = plan.Pair(plan.SERVERS.v4, "2001:db8:53::/64")
IN_BURSTS = (Kind.FORGED_SYN, Kind.FORGED_SYN_ECN)

ATTACKS: dict[Kind, floods.Attack] = {
    Kind.REFLECTION: floods.reflection,
    Kind.RANDOM_SUBDOMAIN: floods.random_subdomain,
    Kind.WILDCARD: floods.wildcard,
    Kind.ERROR: floods.error,
    Kind.REQUEST: floods.request,
    Kind.SYN: floods.syn,
    Kind.SYN_ACK: floods.syn_ack,
    Kind.UDP_REQUEST: floods.udp_request,
    Kind.UDP_AMPLIFICATION: floods.udp_amplification,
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
    beside: Sequence[Kind | str] = (),
    sources: plan.Pair = plan.SILENT,
) -> Iterator[tuple[int, bytes]]:
    """Yield each packet's time in nanoseconds, and its bytes from the IP header on.

    An attack through the server forges addresses from `prefixes` prefixes of each family, and a flood at it
    comes from all over `sources`. `mix` is the rate of ordinary traffic beside an attack, and `beside` adds
    other honest kinds at their own rates. Both also run for `calm` seconds before and after.
    """
    kind = Kind(kind)
    honest = {each: DEFAULTS[each].rate for each in map(Kind, beside)} | ({Kind.ORDINARY: mix} if mix else {})
    rate = DEFAULTS[kind].rate if rate is None else rate
    seconds = DEFAULTS[kind].seconds if seconds is None else seconds
    if kind not in ATTACK_KINDS and (honest or calm or prefixes is not None):
        raise BadInputError(f"--mix, --with, --calm and --prefixes are for attacks, and `{kind}` is not one")
    if kind in SHAPES and prefixes is not None:
        raise BadInputError(f"`{kind}` has sources of its own, so it takes no --prefixes")
    prefixes = DEFAULTS[kind].prefixes if prefixes is None else prefixes
    _check_bounds(rate, seconds, prefixes, honest, calm)

    start = EPOCH + round(calm * MICROSECONDS_PER_SECOND)
    end = start + round(seconds * MICROSECONDS_PER_SECOND)
    main: Iterator[Timed]
    if kind in SHAPES:
        times = _in_bursts(rate, start, end, seed) if kind in IN_BURSTS else evenly(rate, start, end)
        packets = flood_packets(kind, round(rate * seconds), seed=seed, versions=versions, sources=sources)
        main = zip(times, packets, strict=False)
    elif kind in ATTACKS:
        forged = floods.forged_prefixes(versions, prefixes)
        main = _in_time_order(floods.flood(ATTACKS[kind], forged, rate, start, end, Random(f"{kind} {seed}")))
    else:
        main = _honest(kind, rate, start, end, versions, seed)
    others = [
        _honest(each, its_rate, EPOCH, end + start - EPOCH, versions, seed)
        for each, its_rate in honest.items()
    ]
    return ((at * 1000, packet) for at, packet in heapq.merge(main, *others))


def flood_packets(
    kind: Kind | str,
    count: int,
    *,
    seed: int = 0,
    versions: tuple[int, ...] = (4,),
    target: plan.Pair | None = None,
    sources: plan.Pair = plan.SILENT,
) -> Iterator[bytes]:
    """The packets of a flood at `target`, with no times, from each family in turn.

    The target is an address or a network. By default it is the lab's server, or for a carpet its network.
    """
    kind = Kind(kind)
    target = target or (CARPET if kind in CARPET_KINDS else plan.SERVER)
    attackers = [
        Attacker(kind, seed, target.of(each), sources.of(each), count // len(versions)) for each in versions
    ]
    return islice(map(next, cycle(map(SHAPES[kind], attackers))), count)


def _honest(
    kind: Kind, rate: float, start: int, end: int, versions: tuple[int, ...], seed: int
) -> Iterator[Timed]:
    if kind in FLOWS:
        return _in_time_order(FLOWS[kind](evenly(rate, start, end), versions, seed, rate))
    site = OrdinaryTraffic(versions, Random(f"ordinary {seed}"))
    return _in_time_order(site.traffic(rate, start, end, daily=kind is Kind.DAY))


def _in_bursts(rate: float, start: int, end: int, seed: int) -> Iterator[int]:
    """The same packets as at an even rate, squeezed into the first part of each period."""
    random = Random(f"bursts {seed}")
    period, busy = random.randint(200_000, 1_000_000), random.uniform(0.4, 0.8)
    return (at - int((at - start) % period * (1 - busy)) for at in evenly(rate, start, end))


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


def _check_bounds(rate: float, seconds: float, prefixes: int, honest: dict[Kind, float], calm: float) -> None:
    for kind in honest.keys() & ATTACK_KINDS:
        raise BadInputError(f"--with adds honest traffic, and `{kind}` is an attack")
    for option, value, least, most in (
        ("rate", rate, 0.001, MAX_RATE),
        ("seconds", seconds, 0.001, MAX_SECONDS),
        ("prefixes", prefixes, 1, MAX_PREFIXES),
        ("mix", honest.get(Kind.ORDINARY, 0), 0, MAX_RATE),
        ("calm", calm, 0, MAX_SECONDS),
    ):
        if not least <= value <= most:
            raise BadInputError(f"--{option} must be from {least} to {most:,}, not {value:,.10g}")
    if calm and not honest:
        raise BadInputError("--calm is time with honest traffic alone, so it needs --mix or --with")
    exchanges = rate * seconds + sum(honest.values()) * (seconds + 2 * calm)
    if exchanges > MAX_EXCHANGES:
        raise BadInputError(
            f"that is {exchanges:,.0f} packets, queries and connections, and the limit is {MAX_EXCHANGES:,};"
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
