import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inline.decisions.prefix import Prefix, PrefixSet
from inline.rules.values import parse_network

small_networks = st.builds(
    lambda host, length: f"203.0.113.{host}/{length}", st.integers(0, 31), st.integers(27, 32)
)


@pytest.mark.parametrize(
    ("written", "spelt"),
    [
        ("203.0.113.7/32", "203.0.113.7"),
        ("203.0.113.7/24", "203.0.113.0/24"),
        ("203.0.113.7/255.255.255.0", "203.0.113.0/24"),
        ("::ffff:203.0.113.7", "203.0.113.7"),
        ("2001:DB8:0:0::0001", "2001:db8::1"),
        ("2001:db8::1/64", "2001:db8::/64"),
    ],
)
def test_an_address_has_one_spelling(written, spelt):
    assert str(Prefix.parse(written)) == spelt


@pytest.mark.parametrize(
    "junk",
    [
        "",
        "1.2.3",
        "010.1.1.1",
        "1.2.3.4/33",
        "1.2.3.4/",
        "1.2.3.4/-1",
        "1.2.3.4/\u0663",
        "fe80::1%eth0",
        "1.2.3.4\0",
        "\ud800",
        "1.2.3.4\nflush",
    ],
)
def test_junk_is_refused(junk):
    with pytest.raises(ValueError, match="is not an address or a network"):
        Prefix.parse(junk)


@given(st.ip_addresses(), st.integers(0, 128))
def test_it_reads_what_the_rules_file_reads(address, length):
    text = f"{address}/{min(length, address.max_prefixlen)}"
    try:
        network = parse_network(text)
    except ValueError:
        with pytest.raises(ValueError, match="with that length is all of"):
            Prefix.parse(text)
    else:
        assert Prefix.parse(text).network == network
        assert Prefix.parse(str(Prefix.parse(text))) == Prefix.parse(text)


@given(st.lists(small_networks, max_size=6), small_networks)
def test_ranges_agree_with_a_set_of_addresses(networks, asked):
    held = {address for each in networks for address in ipaddress.ip_network(each, strict=False)}
    wanted = set(ipaddress.ip_network(asked, strict=False))
    ranges = PrefixSet(map(Prefix.parse, networks))
    assert ranges.covers(Prefix.parse(asked)) == (wanted <= held)
    assert ranges.overlaps(Prefix.parse(asked)) == bool(wanted & held)


def test_the_families_never_meet():
    assert not PrefixSet([Prefix.parse("::/0")]).overlaps(Prefix.parse("0.0.0.0/0"))
