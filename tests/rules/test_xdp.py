import pytest

from inline.errors import BadInputError
from inline.rules import parse_rules


def test_an_interface_that_is_listed_twice_counts_once():
    rules = parse_rules('xdp.interfaces = ["eth0", "bond0.7", "eth0"]', "rules")
    assert rules.xdp.interfaces == ("eth0", "bond0.7")


@pytest.mark.parametrize(
    "table", ["", 'interfaces = "eth0"', 'interfaces = ["eth0:1"]', 'interfaces = ["eth 0"]']
)
def test_a_fault_names_the_key(table):
    with pytest.raises(BadInputError, match=r"xdp\.interfaces"):
        parse_rules(f"[xdp]\n{table}", "rules")
