"""TCP conversations for packet scripts."""

from collections import Counter
from ipaddress import ip_address
from itertools import count
from zlib import crc32

import pytest

from inline.lab.stamp import tcp
from tests.packets import CLIENT, server_for
from tests.script import ACCEPT, Script, drop, ms, sec

RETRY = drop("tcp_syn_retry")
ABANDONED = drop("tcp_abandoned")
ATTACK = ["defence_on syn_retry", "attack_started syn_flood"]
CALM = ["attack_ended syn_flood", "defence_off syn_retry"]
both_modes = pytest.mark.parametrize("live", [True, False], ids=["live", "replay"])
SMALL = {"max_table_size": 4096, "syn_retry_table_size": 65536, "known_good_size": 4096, "max_half_open": 16}
CHALLENGE = drop("tcp_syn_challenge")


class Call:
    """The packets of one connection, with the numbers that real hosts would use."""

    def __init__(self, client=CLIENT, port=40000, *, server_port=80, first=None, answer=5_000_000):
        self.client, self.server = (client, port), (server_for(client), server_port)
        self.first, self.answer = crc32(repr(self.client).encode()) if first is None else first, answer

    def to_server(self, flags, sent=0, received=0, payload=b""):
        acknowledged = self.answer + 1 + received if "A" in flags else 0
        return tcp(self.client, self.server, flags, self.first + 1 + sent, acknowledged, payload)

    def to_client(self, flags, sent=0, received=0, payload=b""):
        acknowledged = self.first + 1 + received if "A" in flags else 0
        return tcp(self.server, self.client, flags, self.answer + 1 + sent, acknowledged, payload)

    def syn(self, flags="S", payload=b""):
        return self.to_server(flags, -1, payload=payload)

    def syn_ack(self, received=0):
        return self.to_client("SA", -1, received)

    def ack(self):
        return self.to_server("A")

    def blind(self, flags):
        """From somebody who knows the addresses and the ports, but neither number."""
        return self.to_server(flags, 900_000_000, 900_000_000)

    def blind_ack(self):
        """From whoever forged the SYN, and never saw the answer."""
        return self.to_server("A", received=900_000_000)


class Gateway(Script):
    """An engine with small tables and, unless they are asked for, no challenges or spares."""

    def __init__(self, more="", *, live=True, workers=1, parser="fast", **keys):
        lines = "".join(
            f"{name} = {value}\n"
            for name, value in (SMALL | {"syn_challenge": 0, "spare_syns_per_second": 0} | keys).items()
        )
        super().__init__(f"[tcp]\n{lines}{more}", live, parser=parser, workers=workers)
        self.now = 0
        self._events = []
        self._serials = count(1)

    def wait(self, seconds):
        self.now += sec(seconds)
        self.wait_until(self.now)

    def send(self, packet, *hook):
        return self.judge(self.now, packet, *hook)

    def passes(self, *packets):
        assert [self.send(packet) for packet in packets] == [ACCEPT] * len(packets)

    def connect(self, call):
        self.passes(call.syn(), call.syn_ack(), call.ack())

    def befriend(self, *calls):
        """Connect each, after the one repeat that a defence asks for."""
        for call in calls:
            self.send(call.syn())
            self.wait(1)
            self.connect(call)

    def strangers(self, number, version=4, **options):
        """Calls from addresses that this gateway has never seen."""
        base = ip_address("198.18.0.0" if version == 4 else "2001:db8:8000::")
        step = 1 if version == 4 else 1 << 64
        return [Call(str(base + step * next(self._serials)), **options) for _ in range(number)]

    def offer(self, calls, *, finish=False):
        """Send each SYN. The server answers those that pass. Returns how many got each verdict."""
        verdicts = Counter()
        for call in calls:
            verdicts[verdict := self.send(call.syn())] += 1
            if verdict.startswith(ACCEPT) and finish:
                self.passes(call.syn_ack(), call.ack())
            elif verdict.startswith(ACCEPT):
                assert self.send(call.syn_ack()) in (ACCEPT, ABANDONED)
        return verdicts

    def flood(self, seconds, rate=100, **options):
        verdicts = Counter()
        for _ in range(round(seconds * 10)):
            verdicts += self.offer(self.strangers(rate // 10, **options))
            self.now += ms(100)
        return verdicts

    def states(self):
        samples = self.engine.metrics()
        return {
            each.labels[0]: each.value
            for each in samples
            if each.metric == "inline_tcp_entries" and each.value
        }

    def mode(self, defence):
        return self.metric("inline_tcp_defence_mode", defence)

    def log(self):
        self._events += self.engine.journal.take_events()
        return [f"{event.what} {event.kind}" for event in self._events]

    def actions(self):
        return {lease.action for lease in self.engine.leases.take_unsent()}
