"""The quick scenario of each kind of harm. `make harm` runs them all."""

import pytest

from inline.lab.gateway import Inline
from netns.harm.scenario import TOLERANCE, Kind, all_scenarios

QUICK = [each for each in all_scenarios() if each.is_quick]


@pytest.mark.parametrize("scenario", QUICK, ids=lambda each: each.name)
def test_honest_clients_are_no_worse_off(scenario):
    with_inline = scenario.run(Inline)
    if with_inline.percent < 100 - TOLERANCE:  # or else no bare gateway can do enough better
        without = scenario.run()
        assert not scenario.is_failed(without, with_inline), (
            f"served {without} without Inline, {with_inline} with"
        )


def test_every_kind_has_a_quick_scenario():
    assert {each.kind for each in QUICK} == set(Kind)
