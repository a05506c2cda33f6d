"""A few seeds of the search for harm, at a tenth of its size. `make harm` runs 2,200."""

import pytest

from inline.rules import Rules
from tests.network.search import document_at, harms

SCALE = 10


@pytest.mark.parametrize("seed", range(12))
def test_no_network_is_worse_off(seed):
    found, story = harms(seed, SCALE)
    assert not found, story


def test_the_search_finds_a_fixed_rate():
    """Seed 4 has a busy time server that answers everybody."""
    rules = Rules.model_validate(document_at(SCALE) | {"filter": [{"protocol": "udp", "limit": 1000}]})
    found, _ = harms(4, SCALE, rules)
    assert found and all("served without Inline" in each for each in found)
