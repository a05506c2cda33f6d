"""Tests as packet scripts: each step is a time, a packet and the verdict that it must get."""

from inline.engine.engine import Engine
from inline.rules import parse_rules

ACCEPT = "accept"
SERVERS = 'gateway.servers = ["198.51.100.0/24", "2001:db8:53::/48"]\n'
TICK = 100_000_000


def ms(count):
    return round(count * 1_000_000)


def sec(count):
    return ms(count * 1000)


def drop(reason):
    return f"drop({reason})"


def slip(reason):
    return f"slip({reason})"


def reported(reason):
    return f"accept({reason})"


def rules_of(toml):
    return parse_rules(toml if "gateway" in toml else SERVERS + toml)


class Script:
    """An engine, and a clock that ticks it as the daemon does."""

    def __init__(self, toml, **options):
        self.engine = Engine(rules_of(toml), **options)
        self._ticked = 0

    def wait_until(self, now):
        self._ticked = max(self._ticked, (now - sec(100)) // TICK * TICK)
        while self._ticked + TICK <= now:
            self._ticked += TICK
            self.engine.tick(self._ticked)

    def judge(self, now, packet):
        self.wait_until(now)
        return repr(self.engine.judge(packet, 0, len(packet), now))

    def play(self, *steps):
        seen = [
            f"step {n} at {at / 1e9} s: {self.judge(at, packet)}"
            for n, (at, packet, _) in enumerate(steps, 1)
        ]
        wanted = [f"step {n} at {at / 1e9} s: {verdict}" for n, (at, _, verdict) in enumerate(steps, 1)]
        differences = [
            f"{one}, not {other.split(': ')[1]}"
            for one, other in zip(seen, wanted, strict=True)
            if one != other
        ]
        assert not differences, "\n".join(differences[:10])
        return self

    def metric(self, name, *labels):
        samples = [each for each in self.engine.metrics() if each.metric == name]
        assert samples, f"no metric is named {name}"
        return sum(each.value for each in samples if set(labels) <= set(each.labels))


def play(toml, *steps):
    """Play the steps through both readers."""
    Script(toml, parser="scapy").play(*steps)
    return Script(toml).play(*steps)
