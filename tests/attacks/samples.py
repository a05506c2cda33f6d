"""Attacks for tests, made by the real counter and merger."""

from inline.attacks.merger import Merger
from inline.engine.attack_counter import AttackCounter
from inline.units import SECOND

NOON = 1_767_268_800


def attack(target="10.0.0.50", *, at=NOON, rate=30_000, seconds=20, public="198.51.100.50", ended=True):
    """NTP reflection, filtered after a second, and joined halfway by SNMP."""
    merger, start = Merger(), at * SECOND
    for name, port, size, begins in (("NTP", 123, 468, 0), ("SNMP", 161, 90, seconds // 2)):
        counter = AttackCounter(f"{name.lower()}_reflection", target, "udp", sees_all=True)
        counter.vector, counter.public_address, counter.detail = (
            f"{name} reflection",
            public,
            "over the threshold",
        )
        match = {"to": target, "protocol": "udp", "source_ports": [port]}
        counter.filters = [match | {"limit": 0, "origin": "automatic", "reason": counter.vector}]
        for second in range(begins, seconds):
            since, until = start + second * SECOND, start + (second + 1) * SECOND - 1
            packets = rate // (3 if begins else 1)
            counter.add(packets, packets * size, since, until)
            if second > begins:
                counter.add_drops(packets, "flood_filter", True, since, until)
            merger.receive("floods", [counter.report(until + 1, ended and second == seconds - 1)], until)
    [record] = merger.under_way()
    if ended:
        merger.tick(start + (seconds + 1) * SECOND)
    return record
