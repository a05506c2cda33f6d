from ipaddress import ip_network

import pytest

from inline.errors import BadInputError
from inline.rules import parse_rules
from inline.wire.address import address_of, address_text
from inline.wire.nat64 import WELL_KNOWN, Nat64

# RFC 6052, section 2.4: 192.0.2.33 under a prefix of each length. Then its /24, worked out from that.
EXAMPLES = [
    ("2001:db8::/32", "2001:db8:c000:221::", "2001:db8:c000:200::/56"),
    ("2001:db8:100::/40", "2001:db8:1c0:2:21::", "2001:db8:1c0:2::/64"),
    ("2001:db8:122::/48", "2001:db8:122:c000:2:2100::", "2001:db8:122:c000:2::/80"),
    ("2001:db8:122:300::/56", "2001:db8:122:3c0:0:221::", "2001:db8:122:3c0:0:200::/88"),
    ("2001:db8:122:344::/64", "2001:db8:122:344:c0:2:2100:0", "2001:db8:122:344:c0:2::/96"),
    ("2001:db8:122:344::/96", "2001:db8:122:344::192.0.2.33", "2001:db8:122:344::c000:200/120"),
]


def client(nat64, address):
    return address_text(nat64.client(address_of(address)))


@pytest.mark.parametrize(("prefix", "address", "network"), EXAMPLES)
def test_each_layout_is_read_and_written(prefix, address, network):
    nat64 = Nat64([ip_network(prefix)])
    assert client(nat64, address) == "192.0.2.33"
    assert nat64.prefix_on_the_wire(address_of(address), 24) == network
    listed = [ip_network(each) for each in ("192.0.2.33", "192.0.2.0/24", "0.0.0.0/0", "::1")]
    *same, one, many, everyone = nat64.with_translations(listed)
    assert (same, many, everyone) == (listed, ip_network(network), ip_network(prefix))
    assert [client(nat64, end) for end in (one[0], one[-1])] == ["192.0.2.33"] * 2


@pytest.mark.parametrize(
    "address",
    [
        "64:ff9b::192.0.2.33",
        "64:ff9b:1:fffe::192.0.2.33",
        "64:ff9b:1:344:c0:2:2100:0",
        "64:ff9b:1:3c0:0:221::",
        "64:ff9b:1:c000:2:2100::",
    ],
)
def test_the_standard_prefixes_need_no_setting(address):
    assert client(parse_rules("").gateway.nat64(), address) == "192.0.2.33"


@pytest.mark.parametrize("address", ["192.0.2.33", "2001:db8::c000:221", "64:ff9b::1:0:1", "64:ff9b:2::1"])
def test_any_other_address_is_its_own_client(address):
    assert client(Nat64([WELL_KNOWN]), address) == address


@pytest.mark.parametrize("prefix", ["2001:db8::/95", "192.0.2.0/32", "::ffff:0:0/96"])
def test_a_prefix_that_no_translator_can_have_is_refused(prefix):
    with pytest.raises(BadInputError, match="/64 or /96"):
        parse_rules(f"gateway.nat64_prefixes = ['{prefix}']")
