from ipaddress import ip_network

import pytest

from inline.engine.floods.filter import Filter, Match, filter_of
from inline.errors import BadInputError
from inline.rules import Rules, parse_rules
from inline.rules.filters import FilterRules


def read(keys):
    return filter_of(parse_rules(f"[[filter]]\n{keys}").filter[0], "static")


def test_a_table_becomes_a_filter():
    keys = 'to = "198.51.100.50"\nprotocol = "udp"\nsource_ports = [123, 1900]\nlimit = 10\nreason = "NTP"'
    match = Match(to=ip_network("198.51.100.50"), protocol=17, source_ports=((123, 123), (1900, 1900)))
    assert read(keys) == Filter(match, 10, "static", "NTP")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("source-ports = 123", 'source_ports = ["123"]'),
        ('ports = [82, "80-81", 81, " 90 - 99 "]', 'ports = ["80-82", "90-99"]'),
        ('protocol = "UDP"', "protocol = 17"),
        ('tcp_flags = ["SYN", "!ack", "syn"]', 'protocol = "tcp"\ntcp_flags = ["!ack", "syn"]'),
        ('from = "192.0.2.7/24"', 'from = "::ffff:192.0.2.0/120"'),
    ],
)
def test_spellings_of_one_match_are_equal(one, other):
    assert read(one) == read(other)


def test_every_field_survives_being_written_and_read():
    keys = 'to = "2001:db8::1"\nfrom = "2001:db8:1::/48"\nports = [1, "5-9"]\n'
    keys += 'length = "60-90"\ntcp_flags = "!ack"'
    rules = parse_rules(f"[[filter]]\n{keys}")
    assert Rules.model_validate(rules.model_dump(mode="json", exclude_unset=True)) == rules
    assert filter_of(FilterRules.model_validate(read(keys).match.to_json()), "static") == read(keys)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ('to = "example.org"', 'filter[1].to = "example.org": must be an address'),
        ('from = "192.0.2.300"', "filter[1].from = "),
        ('form = "192.0.2.3"', "did you mean from?"),
        ("source_port = 123", "did you mean source_ports?"),
        ('protocol = "quic"', 'protocol = "quic": must be icmp, tcp, udp'),
        ("protocol = 0", "leave it out"),
        ("ports = [80, 70000]", "ports[2] = 70000: must be 0 to 65535"),
        ("ports = [true]", "ports[1] = true"),
        ('length = "90-60"', "the lower number comes first"),
        ('tcp_flags = ["sin"]', "tcp_flags[1]"),
        ('tcp_flags = ["syn", "!syn"]', "both syn and !syn"),
        ('protocol = "udp"\ntcp_flags = ["syn"]', "has tcp_flags, so its protocol must be tcp"),
        ('protocol = "icmp"\nports = [80]', "has ports, so its protocol must be tcp or udp"),
        ("icmp_types = [8]", "has icmp_types, so its protocol must be icmp or icmpv6"),
        ('to = "2001:db8::1"\nprotocol = "icmp"', 'write "icmpv6"'),
        ('to = "2001:db8::1"\nfrom = "192.0.2.1"', "different address families"),
        ("fragments = true\nsource_ports = [53]", "both fragments and source_ports"),
        ('to = "192.0.2.1"\nports = []', "empty list in ports"),
        (f"ports = {list(range(33))}", "over 32 values in ports"),
        ('protocol = "udp"\nlimit = -1', "limit = -1"),
        ("limit = 5", "would match every packet"),
        ("[[filter]]\n" * 256, "has 257 tables, and the most is 256"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_filter_is_refused_by_the_name_of_its_field(keys, complaint):
    with pytest.raises(BadInputError) as raised:
        read(keys)
    assert complaint in str(raised.value)


@pytest.mark.parametrize(
    ("blocked", "is_warned"),
    [
        ("198.51.100.7", True),
        ("198.51.100.0/24", True),
        ("0.0.0.0/0", False),
        ("198.51.101.7", False),
        ("::1", False),
    ],
)
def test_a_static_block_of_a_protected_address_names_the_filter_that_would_work(blocked, is_warned):
    rules = parse_rules(f"gateway.servers = ['198.51.100.0/24']\ndecisions.block = ['{blocked}']")
    assert any(f"inline filters add --to {blocked}" in each for each in rules.all_warnings()) == is_warned
