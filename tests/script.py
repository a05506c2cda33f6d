"""Tests as packet scripts: each step is a time, a packet and the verdict that it must get."""

from ipaddress import ip_network

from inline.engine.engine import Engine
from inline.engine.floods.filter import Match
from inline.engine.leases import service_match
from inline.kernel.enforcer import offered
from inline.replay.kernel.kernel import SimulatedKernel
from inline.rules import parse_rules
from inline.wire.address import address_of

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


def service(address, port=80, protocol=6):
    return service_match(address_of(address), protocol, port)


def from_prefix(prefix):
    return Match(source=ip_network(prefix))


def to_prefix(prefix):
    return Match(to=ip_network(prefix))


class Script:
    """An engine, and a clock that ticks it as the daemon does.

    The engine stands behind a replay's kernel. A `live` one stands alone, and the test plays the kernel.
    """

    def __init__(self, toml, live=False, **options):
        live = live or options.get("workers", 1) > 1
        if not live:
            options.pop("workers", None)
        self.front = (
            Engine(rules_of(toml), offered, **options) if live else SimulatedKernel(rules_of(toml), **options)
        )
        self.engine = self.front if live else self.front.engine
        self._ticked = 0

    def wait_until(self, now):
        self._ticked = max(self._ticked, (now - sec(100)) // TICK * TICK)
        while self._ticked + TICK <= now:
            self._ticked += TICK
            self.front.tick(self._ticked)

    def judge(self, now, packet, *hook):
        self.wait_until(now)
        # As in a queue's batch or a capture, the packet is not at the start of its buffer.
        return repr(self.front.judge(bytes(7) + packet, 7, 7 + len(packet), now, *hook))

    def explain(self, now, packet):
        """The verdict, and its steps in words."""
        journal = self.engine.journal
        journal.explaining, journal.steps = True, []
        verdict = repr(self.front.judge(packet, 0, len(packet), now))
        journal.explaining = False
        return verdict, journal.steps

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
