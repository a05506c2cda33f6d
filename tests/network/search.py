"""The search for harm: seeded networks, each played with Inline and without.

A network has a few services on one or two hosts. The first is busy, near or far over the thresholds, and half
of the networks have a flood. Honest clients must do as well as on a bare gateway, and with no flood, traffic
that its servers answer must not be recorded as an attack.

Some honest traffic cannot be told from an attack by what crosses the gateway. Each `Limit` below is such a
case. Its losses are printed and counted like any other, but do not fail the search while they keep within it.

    python -m tests.network.search [--first SEED] [--count N] [--scale N]

At a `scale` of 1 the rules are the shipped ones. At 10, the thresholds and the heavy rates are a tenth.
"""

import argparse
import math
import sys
import tomllib
from collections import Counter
from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple

from inline.engine.floods.victim import POLLS_AT_MOST
from inline.rules import Rules
from netns.harm.scenario import TOLERANCE
from tests.network import floods, lookups, tcp, udp
from tests.network.network import Load, Network, steady

SECONDS = 9
POLLS = 100  # new flows a second from one prefix; more, with long answers, cannot be told from a reflection
SERVERS = ["198.51.100.0/24", "2001:db8:53::/48"]
SHIPPED = Path(__file__).parents[2] / "rules.toml"
THRESHOLDS = ("packets_per_second", "network_packets_per_second", "megabits_per_second")


class Limit(NamedTuple):
    words: str
    seconds: float = math.inf  # of the clients' traffic, that it may cost


LOOK_FORGED = Limit("they send once from each port, and the gateway sees no answer")
LOOK_REFLECTED = Limit("one prefix opens many flows for long answers, too fast or with no prompt retry")
TRIED_AS_REFLECTED = Limit("one prefix opens many flows for long answers, and had to prove itself", 1)
BEGAN_AS_REFUSED = Limit("their silent service was closed as they began", 1.5)
BEGAN_AS_SLOWED = Limit("they rose as a service beside them slowed down by itself", 3)
UNEXPLAINED = "no known limit explains it"


def document_at(scale):
    document = tomllib.loads(SHIPPED.read_text(encoding="utf-8"))
    document["gateway"]["servers"] = SERVERS
    document["floods"] |= {key: document["floods"][key] // scale for key in THRESHOLDS}
    if scale > 1:  # these take longer to allocate than a small network takes to play
        document["tcp"] |= {"max_table_size": 65536, "syn_retry_table_size": 131072, "known_good_size": 16384}
        document["dns"] |= {"max_table_size": 32768}
    return document


@cache
def shipped_rules(scale=1):
    return Rules.model_validate(document_at(scale))


class Case:
    """One seed's network, on a gateway with these rules or none."""

    def __init__(self, seed, scale, rules):
        self._random = random = Random(seed)
        self._scale = scale
        self.network = network = Network(rules, seed, random.choice([4, 4, 4, 6]))
        self.story = [f"IPv{network.version}"]
        self.is_quiet = True  # no flood, and every server answers all that it is asked
        self.limits = {}  # by the name of the clients
        self.peaks = {}
        self._feeds = {}  # the hosts of those that rise
        self._slowing = set()
        kinds = [self._udp] * 5 + [self._tcp] * 2 + [self._dns]
        targets = [random.choice(kinds)(f"clients {n}", n) for n in range(random.randint(1, 4))]
        if random.random() < 0.5:
            self._flood(*random.choice(targets))
        self.limits |= {name: BEGAN_AS_SLOWED for name, host in self._feeds.items() if host in self._slowing}

    def _load(self, peak):
        start, before = self._random.uniform(1, 4), peak * self._random.choice([0, 0.1, 0.6])
        shapes = [steady(peak), Load(before, peak, round(start, 1)), Load(before, peak, round(start, 1), 4)]
        return self._random.choice(shapes)

    def _peak(self, place, heavy):
        return self._random.choice(heavy) / self._scale if place == 0 else self._random.choice([40, 100, 300])

    def _host(self, place):
        return self.network.server(2 + place * self._random.randrange(2))

    def _udp(self, name, place):
        random, network = self._random, self.network
        peak = self._peak(place, [3000, 9000, 12_000, 16_000])
        load, conduct = self._load(peak), random.choice(["answers"] * 3 + ["silent", "silent", "tunnel"])
        troubles = {
            "": {},
            ", which restarts": {"down": (3, 6)},
            ", which hangs": {"down": (3, 6), "is_mute": True},
            ", which slows down": {"capacity": Load(4 * peak, 0.7 * peak, 4)},
            ", with a fixed capacity": {"capacity": steady(1.5 * peak)},
            ", with replies around the gateway": {"is_one_way": True},
        }
        trouble = random.choice(["", "", *troubles])
        self.is_quiet &= conduct != "silent" and trouble in ("", ", with a fixed capacity")
        end = (
            self._host(place),
            [123, 514, 4789, 5060, 27015, 51820, 443, 5004][2 * place + random.randrange(2)],
        )
        options, traits = troubles[trouble], network.random(f"{name} traits")
        if conduct == "answers" and not trouble and traits.random() < 0.3:
            trouble, options = ", which has room for half", {"capacity": steady(peak / 2)}
            self.is_quiet = False
        service = udp.Service(network, end, conduct, **options)
        is_talkative = conduct == "answers" and traits.random() < 0.4
        if conduct == "answers" and random.random() < 0.6:
            hosts, retries = random.choice([4, 200, 5000, 10**7]), random.choice(list(udp.RETRIES))
            udp.callers(network, name, service, load, hosts=hosts, retries=retries)
            who = f"{hosts:,} hosts that retry {retries}"
            if retries == "never" and options.get("is_one_way"):
                self.limits[name] = LOOK_FORGED
            elif is_talkative and peak / hosts >= POLLS:
                is_provable = len(udp.RETRIES[retries]) > 1 and peak / hosts <= 0.9 * POLLS_AT_MOST
                self.limits[name] = TRIED_AS_REFLECTED if is_provable else LOOK_REFLECTED
        elif conduct == "silent" and random.random() < 0.25:
            udp.callers(network, name, service, load, hosts=200, size=150)
            who = "200 hosts that use a new port each time"
            self.limits[name] = LOOK_FORGED
        else:
            flows = max(1, min(random.choice([1, 20, 200, 3000]), round(peak / 5)))
            hosts, size = (
                1 if conduct == "tunnel" else random.choice([flows, 2]),
                random.choice([100, 200, 1300]),
            )
            udp.senders(network, name, service, load, flows=flows, hosts=hosts, size=size)
            who = f"{flows} flows of {size} bytes from {hosts} hosts"
            is_rising = (conduct == "silent" or options.get("is_one_way")) and load.before < peak
            if is_talkative and flows / hosts >= POLLS:
                self.limits[name] = LOOK_REFLECTED
            elif is_rising and "down" in options:
                self.limits[name] = BEGAN_AS_REFUSED
            elif is_rising:
                self._feeds[name] = end[0]
        self.peaks[name] = peak
        if trouble == ", which slows down":
            self._slowing.add(end[0])
        if is_talkative:
            service.gain, service.packets = 30, traits.choice([1, 3])
            trouble += f", which sends 30 times the bytes, in {service.packets}"
        self.story.append(f"{name}: {who}, {load}, at {_text(end)} ({conduct}{trouble})")
        return service, floods.AT_UDP

    def _tcp(self, name, place):
        random, network = self._random, self.network
        peak = self._peak(place, [400, 3000, 12_000])
        load, backlog, is_one_way = self._load(peak), random.choice([None, None, 4096]), random.random() < 0.2
        hosts, middlebox = random.choice([20, 10**7]), random.choice(tcp.MIDDLEBOXES)
        server = tcp.Server(network, (self._host(place), 80 + place), backlog=backlog, is_one_way=is_one_way)
        tcp.clients(network, name, server, load, hosts=hosts, middlebox=middlebox)
        kind = f"a backlog of {backlog}" if backlog else "cookies"
        route = ", with replies around the gateway" * is_one_way
        self.story.append(
            f"{name}: {hosts:,} hosts behind {middlebox}, {load}, at TCP {_text(server.end)} ({kind}{route})"
        )
        return server, floods.AT_TCP

    def _dns(self, name, place):
        random, network = self._random, self.network
        load, size = self._load(random.choice([60, 200, 400])), random.choice([60, 640])
        crowds = {
            "50 resolvers in one prefix": [network.client(512 * (place + 1) + n) for n in range(50)],
            "500 resolvers": [network.client(10_000 + 263 * n) for n in range(500)],
            "a protected mail server": [network.server(25)],
        }
        crowd, retries = random.choice(list(crowds)), random.choice(list(lookups.RETRIES))
        names, missing = random.choice([200, 100_000]), random.choice([0, 0.1, 0.5])
        server = lookups.NameServer(network, network.server(53 + place), answer_size=size)
        lookups.resolvers(
            network,
            name,
            server,
            load,
            addresses=crowds[crowd],
            names=names,
            missing=missing,
            retries=retries,
        )
        asked = f"{names:,} names of {size} bytes, {missing:.0%} missing"
        self.story.append(
            f"{name}: {crowd} that retry {retries}, {load}, for {asked}, at {_text(server.end)}"
        )
        return server, floods.AT_DNS

    def _flood(self, target, own_floods):
        random = self._random
        flood = random.choice(random.choice([floods.AT_A_HOST, own_floods]))
        rate, start = random.choice([2000, 15_000, 25_000]) / self._scale, round(random.uniform(1, 5), 1)
        if flood in (*floods.AT_TCP, *floods.AT_DNS):  # what starts their defences does not scale
            rate = min(max(rate, 700), 4000)
        load = Load(0, rate, start, end=start + random.choice([0.2, 2, 30, 30]))
        floods.start(self.network, flood, target, load)
        self.story.append(f"flood: {flood.__name__}, {load}, at {_text(target.end)}")
        self.is_quiet = False


def _text(end):
    return f"host {end[0][-1]} port {end[1]}"


def harms(seed, scale=1, rules=None):
    """What went wrong in this seed's network, each with its `Limit` or None, and the network in words."""
    case = Case(seed, scale, rules or shipped_rules(scale))
    shielded = case.network.run(SECONDS)
    mistaken = next(
        (each for each in (LOOK_REFLECTED, TRIED_AS_REFLECTED) if each in case.limits.values()), None
    )
    found = {f"{attack} is recorded": mistaken for attack in shielded.attacks() if case.is_quiet}
    if shielded.limited:  # or else the two runs are one
        bare = Case(seed, scale, None).network.run(SECONDS)
        for name, tried in bare.tried.items():
            without, within = bare.share(name), shielded.share(name)
            # Where a bare gateway loses some too, which ones is chance.
            chance = 3 * math.sqrt(2 * without * (1 - without) / tried)
            if within < without - TOLERANCE / 100 - chance:
                reasons = ", ".join(sorted(shielded.limited))
                loss = f"{name}: {without:.1%} served without Inline, {within:.1%} with ({reasons})"
                limit, lost = case.limits.get(name), bare.served[name] - shielded.served[name]
                found[loss] = limit if limit and lost <= limit.seconds * case.peaks[name] else None
    return found, case.story


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.network.search", description=__doc__)
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--count", type=int, default=2000, metavar="N")
    parser.add_argument("--scale", type=int, default=1, metavar="N")
    options, harmed = parser.parse_args(), Counter()
    for seed in range(options.first, options.first + options.count):
        found, story = harms(seed, options.scale)
        if found:
            cause = UNEXPLAINED if None in found.values() else next(iter(found.values())).words
            harmed[cause] += 1
            print(f"seed {seed}: {'; '.join(found)}", cause, *story, sep="\n    ", flush=True)
    print(f"{harmed.total():,} of {options.count:,} networks were worse off")
    for cause, count in harmed.most_common():
        print(f"{count:5,} where {cause}")
    sys.exit(UNEXPLAINED in harmed)


if __name__ == "__main__":
    main()
