"""What a block of everything spares in replay. A drill sends most of the same packets through the kernel."""

import pytest

from inline.replay.kernel.kernel import SimulatedKernel
from inline.rules import parse_rules
from tests.control_traffic import BLOCKED, SPARED, SPARED_ON_THE_LINK

RULES = 'gateway.servers = ["198.51.100.0/24", "2001:db8:53::/48"]\ndecisions.block = ["0.0.0.0/0", "::/0"]'
CONTROL = SPARED | SPARED_ON_THE_LINK


def reason(packet):
    return SimulatedKernel(parse_rules(RULES)).judge(packet, 0, len(packet), 0).reason


@pytest.mark.parametrize("name", CONTROL)
def test_control_traffic_passes(name):
    assert reason(bytes(CONTROL[name])) is None


@pytest.mark.parametrize("name", BLOCKED)
def test_what_only_resembles_it_is_blocked(name):
    assert reason(bytes(BLOCKED[name])) == "blocked"


def test_control_traffic_that_is_cut_short_causes_no_fault():
    engine = SimulatedKernel(parse_rules(RULES))
    for packet in map(bytes, CONTROL.values()):
        assert {engine.judge(packet, 0, end, 0).reason for end in range(len(packet))} <= {None, "blocked"}
