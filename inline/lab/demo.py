"""Each attack, played through a real queue with Inline off and then on, with honest clients beside it."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from ipaddress import ip_network
from typing import NamedTuple

import tomli
import tomlkit

from inline.columns import columns
from inline.engine.outcome import ACCEPT
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.link import parts
from inline.lab.network import Lab
from inline.lab.player import BYSTANDERS, Playback, play, silent_lab
from inline.lab.script import Script
from inline.lab.traffic.floods import WEB_PORT
from inline.lab.traffic.generate import generate
from inline.lab.traffic.kinds import Kind
from inline.wire.packet import UDP

TCP_ATTACKS = (Kind.SYN, Kind.SYN_ACK)
LOOKUPS_PER_SECOND = 100
VISITORS = 20
VISITOR_PATIENCE = 10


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
    script, forged = _script(kind, rules_text, seconds)
    results = []
    for protected in (False, True):
        with silent_lab(script, protected=protected) as (lab, inline):
            if kind in TCP_ATTACKS:
                results.append(_with_visitors(lab, inline, script, forged, seconds))
            else:
                results.append(_count(script, forged, play(lab, inline, script.packets)))
    return Comparison(kind, *results)


def _script(kind: Kind, rules_text: str, seconds: float) -> tuple[Script, set[int]]:
    """The attack with ordinary lookups mixed in, and the frames that are the attack's."""
    rules = tomli.loads(rules_text)
    rules.setdefault("gateway", {})["servers"] = list(plan.SERVERS)
    script = Script(tomlkit.dumps(rules))
    attack = set(generate(kind, seconds=seconds))
    mixed = generate(kind, seconds=seconds, mix=0 if kind in TCP_ATTACKS else LOOKUPS_PER_SECOND)
    forged = set()
    for frame, timed in enumerate(mixed, 1):
        script.add(frame, *timed)
        if timed in attack:
            forged.add(frame)
    return script, forged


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
    yield from columns((*headings, "Clients served"), rows)
    yield ""
    yield "The victim is whoever holds the addresses that the attacker forged."
    yield "Response limits spare the victim. To keep DNS floods from the server too, set"
    yield "dns.requests_per_second or dns.nxdomain_surge_per_second."
