"""Six reflection attacks at once, each on a victim prefix of its own, and the bytes that reach each."""

import re
from pathlib import Path
from random import Random
from typing import NamedTuple

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import Flood
from inline.lab.stamp import address_in, udp
from inline.lab.traffic.exchanges import label
from inline.lab.traffic.messages import TXT, A, Question
from inline.rules import load_rules
from netns.servers import start_bind, start_knot, start_nsd
from netns.zones import HOSTS

SHIPPED_RULES = Path(__file__).parent.parent / "rules.toml"
SERVERS = {"BIND": start_bind, "NSD": start_nsd, "Knot": start_knot}
RATE = 2000
ANY = 255
# 4,096 bytes and DNSSEC, please.
GREEDY_OPT = bytes.fromhex("00 0029 1000 0000 8000 0000")


def _mixed_case(name, random):
    return "".join(random.choice((char, char.upper())) for char in name)


def _deep(random):
    return ".".join(label(random, 6) for _ in range(random.randint(1, 3)))


# Each gives the name and the type of the nth query.
ATTACKS = {
    "one large name": lambda zone, n, random: (f"large.{zone}", TXT),
    "ANY": lambda zone, n, random: (zone, ANY),
    "random nxdomain": lambda zone, n, random: (f"{label(random)}.{zone}", A),
    "wildcard": lambda zone, n, random: (f"{_deep(random)}.wild.{zone}", TXT),
    "mixed case": lambda zone, n, random: (_mixed_case(f"large.{zone}", random), TXT),
    "many names": lambda zone, n, random: (f"host{n % HOSTS}.{zone}", TXT),
}


class Result(NamedTuple):
    amplification: float  # bytes at the victim for each byte that the attacker sent
    beyond_allowance: float  # the same, without the bytes that the shipped rules allow a prefix
    answered: float  # responses from the server, as a share of the queries that were due


def victim(attack):
    return f"198.19.{list(ATTACKS).index(attack)}.0/24"


def attack_packets(zone, count, attacks=ATTACKS):
    """`count` queries of each attack, in turn."""
    random = Random(0)
    packets = []
    for number in range(count):
        for attack in attacks:
            query = Question(random.getrandbits(16), *ATTACKS[attack](zone, number, random)).query()
            source = address_in(victim(attack), random), random.randrange(1024, 65536)
            packets.append(udp(source, (plan.SERVER.v4, 53), query[: -len(GREEDY_OPT)] + GREEDY_OPT))
    return packets


def measure(lab, zone, seconds):
    """Run every attack. The hosts' own counters do the measuring, fragments and IP headers included."""
    victims = [victim(attack) for attack in ATTACKS]
    for prefix in victims:
        lab.client.run(f"iptables -w -t raw -I PREROUTING -d {prefix}")
        lab.server.run(f"iptables -w -t raw -I OUTPUT -d {prefix}")
    packets = attack_packets(zone, min(RATE * seconds, 5 * HOSTS))
    sent = Flood(lab.client, packets, rate=RATE * len(ATTACKS), seconds=seconds).wait()
    arrived = _when_quiet(lambda: _counters(lab.client, "PREROUTING"))
    answered = _counters(lab.server, "OUTPUT")
    # The attack begins and ends within seconds of the clock, so it meets one more of them than it lasts.
    results, allowance = {}, load_rules(SHIPPED_RULES).dns.bytes_per_second * (seconds + 1)
    for turn, (attack, prefix) in enumerate(zip(ATTACKS, victims, strict=True)):
        sizes = [len(packets[number % len(packets)]) for number in range(turn, sent, len(ATTACKS))]
        at_victim, share = arrived[prefix][1], answered[prefix][0] / (RATE * seconds)
        results[attack] = Result(at_victim / sum(sizes), (at_victim - allowance) / sum(sizes), share)
    return results


def _counters(host, chain):
    listing = host.run("iptables-save -c -t raw").stdout
    rows = re.findall(rf"\[(\d+):(\d+)\] -A {chain} -d (\S+)$", listing, re.MULTILINE)
    return {prefix: (int(packets), int(size)) for packets, size, prefix in rows}


def _when_quiet(read):
    readings = [read()]

    def unchanged():
        readings.append(read())
        return len(readings) > 5 and readings[-1] == readings[-6]

    wait_for(unchanged, "the last responses")
    return readings[-1]
