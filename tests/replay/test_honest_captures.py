"""Captures of heavy traffic with no attacker, which a fixed rate of unanswered packets took for floods."""

import pytest

from inline.engine.outcome import ACCEPTED
from inline.replay.judge import Observer
from inline.replay.run import replay
from inline.tune.tuner import Options, tune
from tests.replay.floods import shipped_rules
from tests.shared import shared_path

SERVER = "198.51.100.2"


def capture(name):
    return shared_path("faults") / f"{name}.pcap.gz"


@pytest.mark.parametrize(
    "name", ["vxlan-overlay", "busy-ntp-server", "one-way-rtp", "busy-proxies", "own-quic-download"]
)
def test_nothing_is_dropped_recorded_or_advised(name):
    summary = replay([capture(name)], shipped_rules([SERVER]))
    assert (summary.attacks, summary.reasons, summary.advice) == ([], {}, [])
    assert not [each for each in summary.warnings if "no packet matched" in each]


def test_peers_that_retry_after_five_seconds_get_through_the_flood():
    class Retries(Observer):
        passed = 0

        def judged(self, frame, packet, outcome):
            self.passed += packet.data[packet.start + 13] == 18 and outcome is ACCEPTED

    retries = Retries()
    summary = replay([capture("wireguard-retry")], shipped_rules([SERVER]), observers=[retries])
    assert summary.reasons["flood_filter"] > 0
    assert retries.passed >= 40


@pytest.mark.parametrize("name", ["one-way-rtp", "vxlan-overlay"])
def test_tune_takes_it_for_ordinary_and_sets_the_threshold_above_it(name):
    tuning = tune([capture(name)], shipped_rules([]), Options())
    assert (tuning.attacks, tuning.lost) == ([], 0)
    assert tuning.rules.floods.packets_per_second > 15_000
