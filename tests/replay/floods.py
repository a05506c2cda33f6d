"""A generated flood beside honest traffic, replayed under the shipped rules and scored packet by packet."""

import tomlkit

from inline.capture.writer import CaptureWriter
from inline.engine.address_set import AddressSet
from inline.engine.outcome import ACCEPT
from inline.lab import plan
from inline.lab.link import addresses
from inline.lab.traffic.generate import EPOCH, generate
from inline.replay.judge import Observer
from inline.replay.run import replay
from inline.rules import parse_rules
from inline.rules.values import parse_network
from inline.units import SECOND
from tests.replay.files import RAW, TOP

# Nothing here is sent. The lab's own ranges are so narrow that a filter on the source would stop everything.
ANYWHERE = plan.Pair("0.0.0.0/1", "2400::/6")
ATTACKERS = AddressSet(map(parse_network, ANYWHERE))
CALM = 1
SNAP_LENGTH = 160  # of the flood, which would otherwise fill a disk
STEPS_PER_SECOND = 10


def shipped_rules(servers=plan.SERVERS, **tables):
    """`tables` give keys to change, or None to take a table out."""
    rules = tomlkit.parse((TOP / "rules.toml").read_text()).unwrap()
    rules["gateway"]["servers"] = list(servers)
    for name, keys in tables.items():
        rules[name] = keys and rules.get(name, {}) | keys
    return parse_rules(tomlkit.dumps({name: table for name, table in rules.items() if table is not None}))


def write(path, packets):
    with CaptureWriter(path, RAW) as writer:
        for at, packet in packets:
            first = addresses(packet)[0][0]
            is_flood = first < 128 if packet[0] >> 4 == 4 else first > 0x20
            writer.write(at, packet[:SNAP_LENGTH] if is_flood else packet, len(packet))
    return path


class Scored(Observer):
    def __init__(self, folder, kind, rules, *, seed, version, rate, seconds):
        self.flood = [[0, 0] for _ in range(seconds * STEPS_PER_SECOND + 1)]  # packets, and those stopped
        self.honest = self.honest_limited = 0
        options = {"seed": seed, "versions": (version,), "sources": ANYWHERE, "calm": CALM, "mix": 100}
        packets = generate(kind, rate=rate, seconds=seconds, beside=("game", "ntp", "upstream"), **options)
        path = write(folder / "flood.pcap", packets)
        self.summary = replay([path], rules, observers=[self])
        path.unlink()

    def judged(self, frame, packet, outcome):
        if ATTACKERS.holds(packet.source, packet.version):
            step = self.flood[(frame.now - EPOCH * 1000 - CALM * SECOND) * STEPS_PER_SECOND // SECOND]
            step[0] += frame.pieces
            step[1] += frame.pieces * (outcome.verdict != ACCEPT)
        else:
            self.honest += 1
            self.honest_limited += outcome.verdict != ACCEPT

    @property
    def honest_lost(self):
        """A real client sends a dropped SYN again."""
        return self.honest_limited - self.summary.delayed

    def filtered_after(self):
        """Seconds until the end of the first step in which most of the flood is stopped."""
        steps = (index for index, (seen, stopped) in enumerate(self.flood, 1) if 2 * stopped > seen)
        return next(steps, len(self.flood)) / STEPS_PER_SECOND

    def stopped(self, since, until=None):
        steps = self.flood[round(since * STEPS_PER_SECOND) : until and round(until * STEPS_PER_SECOND)]
        return sum(stopped for _, stopped in steps) / sum(seen for seen, _ in steps)
