"""The record of a flood that a service answers, beside what was sent and what the gateway dropped."""

import pytest

from inline.attacks.merger import Merger
from tests.network import floods, udp
from tests.network.network import Load, Network, steady
from tests.network.search import shipped_rules

RATE, BEGINS, SECONDS = 600, 30, 6


class Recorded(Network):
    def __init__(self):
        super().__init__(shipped_rules(), 1)
        self.merger = Merger()

    def _tick(self):
        self.gateway.tick(self._now)
        self.merger.receive("", self.gateway.engine.journal.take_attack_reports(self._now), self._now)
        super()._tick()


@pytest.mark.parametrize(
    ("flood", "service"),
    [
        (floods.forged_requests, {"capacity": Load(1000, 200, BEGINS + 3)}),
        (floods.OFF_A_SERVICE[0], {"gain": 48}),
    ],
    ids=["a late ration", "a reflection"],
)
def test_the_record_has_all_of_the_flood_and_none_of_the_usual_clients(flood, service):
    network = Recorded()
    game = udp.Service(network, (network.server(2), 27020), **service)
    udp.senders(network, "players", game, steady(80), flows=20)
    floods.start(network, flood, game, Load(0, RATE, BEGINS, end=BEGINS + SECONDS))
    [attack] = network.run(BEGINS + SECONDS + 2).merger.under_way()
    record = attack.to_json()
    assert record["packets"] == pytest.approx(RATE * SECONDS, rel=0.1)
    assert record["peak_packets_per_second"] == pytest.approx(RATE, rel=0.1)
    assert record["dropped"] == pytest.approx(network.limited.total(), rel=0.02)
