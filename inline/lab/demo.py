"""Each attack, played through a real queue with Inline off and then on, with honest clients beside it."""

import heapq
import select
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from ipaddress import ip_address, ip_network
from itertools import cycle, islice
from typing import NamedTuple

import tomli
import tomlkit

from inline.columns import columns
from inline.engine.outcome import ACCEPT
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.host import Host
from inline.lab.link import Flood, addresses, parts
from inline.lab.network import Lab
from inline.lab.player import BYSTANDERS, Playback, play, silent_lab
from inline.lab.script import Script
from inline.lab.traffic.floods import STATUS_PORT, WEB_PORT
from inline.lab.traffic.generate import flood_packets, generate
from inline.lab.traffic.kinds import FLOOD_KINDS, Kind
from inline.wire.packet import UDP

TCP_ATTACKS = (Kind.SYN, Kind.SYN_ACK)
LOOKUPS_PER_SECOND = 100
FLOOD_RATE = 30_000
DISTINCT_SECONDS = 6  # a longer flood repeats itself
BESIDE_FLOODS = {Kind.GAME: 200, Kind.NTP: 10, Kind.UPSTREAM: 50}
FORGED = tuple(map(ip_network, plan.SILENT))
VISITORS = 20
VISITOR_PATIENCE = 10
JOINING_SECONDS = 2
MOVES_PER_SECOND = 50


@dataclass
class Result:
    """One playing of an attack."""

    attack_packets: int = 0
    attack_bytes: int = 0
    server_packets: int = 0
    victim_bytes: int = 0
    honest: int = 0
    honest_served: int = 0


class Comparison(NamedTuple):
    kind: Kind
    off: Result
    on: Result


def compare(kind: Kind, rules_text: str, seconds: float) -> Comparison:
    rules = tomli.loads(rules_text)
    rules.setdefault("gateway", {})["servers"] = list(plan.SERVERS)
    script, forged = Script(tomlkit.dumps(rules)), set()
    for frame, (at, packet) in enumerate(_recorded(kind, seconds), 1):
        script.add(frame, at, packet)
        if any(ip_address(end) in network for end in addresses(packet) for network in FORGED):
            forged.add(frame)
    results = []
    for protected in (False, True):
        with silent_lab(script, protected=protected) as (lab, inline):
            if kind in FLOOD_KINDS:
                results.append(_under_flood(lab, inline, script, kind, seconds))
            elif kind is Kind.UDP_REQUEST:
                results.append(_with_players(lab, script, forged, seconds))
            elif kind in TCP_ATTACKS:
                results.append(_with_visitors(lab, inline, script, forged, seconds))
            else:
                results.append(_count(script, forged, play(lab, inline, script.packets)))
    return Comparison(kind, *results)


def _recorded(kind: Kind, seconds: float) -> Iterator[tuple[int, bytes]]:
    """An attack through the server with lookups mixed in, or the honest traffic that goes beside a flood."""
    if kind in FLOOD_KINDS:
        return heapq.merge(
            *(
                generate(each, rate=rate, seconds=seconds, versions=(4,))
                for each, rate in BESIDE_FLOODS.items()
            )
        )
    return generate(kind, seconds=seconds, mix=0 if kind in TCP_ATTACKS else LOOKUPS_PER_SECOND)


def _under_flood(lab: Lab, inline: Inline | None, script: Script, kind: Kind, seconds: float) -> Result:
    """The flood is too fast to follow packet by packet, so a rule at the server counts it."""
    packets = list(flood_packets(kind, round(FLOOD_RATE * min(seconds, DISTINCT_SECONDS))))
    lab.server.run(f"iptables -w -t raw -I PREROUTING -s {plan.SILENT.v4}")
    with Flood(lab.client, packets, rate=FLOOD_RATE, seconds=seconds) as flood:
        verdicts = play(lab, inline, script.packets).verdicts
        sent = list(islice(cycle(packets), flood.wait()))
    arrived, size = _counted_at(lab.server)
    honest = [
        verdict for packet, verdict in zip(script.packets, verdicts, strict=True) if not packet.from_server
    ]
    return Result(len(sent), sum(map(len, sent)), arrived, size, len(honest), honest.count(ACCEPT))


def _count(script: Script, forged: set[int], playback: Playback) -> Result:
    result = Result()
    # A real server would not have sent the recorded answer to a packet that never reached it.
    stopped = set()
    for packet, verdict, size in zip(script.packets, playback.verdicts, playback.sizes, strict=True):
        protocol, ends, _ = parts(packet.data)
        if not packet.from_server and verdict != ACCEPT:
            stopped.add(ends)
        if packet.frame not in forged:
            if packet.from_server and protocol == UDP:
                result.honest += 1
                result.honest_served += verdict == ACCEPT and ends not in stopped
        elif packet.from_server:
            result.victim_bytes += 0 if ends in stopped else size
        else:
            result.attack_packets += 1
            result.attack_bytes += len(packet.data)
            result.server_packets += verdict == ACCEPT
            result.victim_bytes += 0 if verdict == ACCEPT else size
    return result


def _with_visitors(
    lab: Lab, inline: Inline | None, script: Script, forged: set[int], seconds: float
) -> Result:
    """A recorded client cannot repeat a dropped SYN, so these are real sockets."""

    def visit(number: int) -> bool:
        time.sleep(1 + (seconds - 1) * number / VISITORS)  # The flood starts within a second.
        source = str(ip_network(BYSTANDERS)[number + 1])
        with (
            suppress(OSError),
            lab.client.connect(plan.SERVER.v4, WEB_PORT, source=source, timeout=VISITOR_PATIENCE),
        ):
            return True
        return False

    with lab.server.listen(plan.SERVER.v4, WEB_PORT), ThreadPoolExecutor(VISITORS) as visitors:
        visits = visitors.map(visit, range(VISITORS))
        result = _count(script, forged, play(lab, inline, script.packets))
        result.honest, result.honest_served = VISITORS, sum(visits)
    return result


def _with_players(lab: Lab, script: Script, forged: set[int], seconds: float) -> Result:
    """A recorded service cannot catch up when it is asked less, so this one is real, as are its players."""
    requests = [each.data for each in script.packets if each.frame in forged and not each.from_server]
    requests = [each for each in requests if each[0] >> 4 == 4]
    rate, result = len(requests) / seconds, Result(len(requests), sum(map(len, requests)))
    capacity = (
        f"-m hashlimit --hashlimit-above {round(rate / 4)}/s --hashlimit-burst 30 --hashlimit-name room"
    )
    lab.server.run(f"iptables -w -t raw -I PREROUTING ! -s {BYSTANDERS} -j ACCEPT")
    lab.server.run(f"iptables -w -A INPUT -p udp --dport {STATUS_PORT} {capacity} -j DROP")
    with ExitStack() as sockets:
        service = sockets.enter_context(lab.server.listen(plan.SERVER.v4, STATUS_PORT, udp=True))
        connect = partial(lab.client.connect, plan.SERVER.v4, STATUS_PORT, udp=True)
        sources = islice(ip_network(BYSTANDERS).hosts(), VISITORS)
        players = [sockets.enter_context(connect(source=str(each))) for each in sources]
        _play_game(service, players, JOINING_SECONDS, Result())
        with Flood(lab.client, requests, rate=rate, seconds=seconds) as flood:
            _play_game(service, players, seconds, result)
            flood.wait()
    result.server_packets, result.victim_bytes = _counted_at(lab.server)
    return result


def _play_game(service: socket.socket, players: list[socket.socket], seconds: float, result: Result) -> None:
    """The players take turns, and the service echoes whatever it gets."""
    for player in islice(cycle(players), round(seconds * MOVES_PER_SECOND)):
        player.send(result.honest.to_bytes(4))
        result.honest += 1
        due = time.monotonic() + 1 / MOVES_PER_SECOND
        while (left := due - time.monotonic()) > 0:
            for sock in select.select([service, *players], [], [], left)[0]:
                datagram, sender = sock.recvfrom(2048)
                if sock is service:
                    sock.sendto(datagram, sender)
                else:
                    result.honest_served += 1


def _counted_at(host: Host) -> tuple[int, int]:
    """The packets and bytes of its first rule."""
    packets, size = host.run("iptables -w -t raw -nvxL PREROUTING 1").stdout.split()[:2]
    return int(packets), int(size)


def render(comparisons: list[Comparison]) -> Iterator[str]:
    headings = ("Attack", "Inline", "Packets at the server", "Bytes at the victim", "Per byte sent")
    rows = [
        (
            name,
            state,
            result.server_packets,
            result.victim_bytes,
            Decimal(f"{result.victim_bytes / result.attack_bytes:.2f}"),
            f"{result.honest_served:,} of {result.honest:,}",
        )
        for kind, off, on in comparisons
        for name, state, result in ((kind.value, "off", off), ("", "on", on))
    ]
    yield from columns((*headings, "Honest served"), rows)
    yield ""
    yield "A flood's victim is the server. An attack through the server hits the addresses that it forges."
    yield "Response limits spare the victim. Random names are kept from a server once it falls behind."
