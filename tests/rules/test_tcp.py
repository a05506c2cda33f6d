import pytest

from inline.errors import BadInputError
from inline.rules import parse_rules
from inline.rules.tcp import Mode, Timeouts


@pytest.mark.parametrize(
    ("written", "mode"),
    [("0", Mode.OFF), ('"auto"', Mode.AUTO), ("2", Mode.TRIGGERED), ('"Always"', Mode.ALWAYS)],
)
def test_modes_by_number_or_name(written, mode):
    assert parse_rules(f"tcp.drop-packet = {written}").tcp.drop_packet is mode


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("syn_retry = 4", '3 or "always"'),
        ("syn_proxy = true", '0 or "off"'),
        ('ports = "every"', "'every' is neither"),
        ("ports = [80, 0]", "0 is no port"),
        ("ports = [80, 65536]", "65536 is neither"),
        ("ports = [true]", "True is neither"),
        ('ports = ["90-80"]', "the lower number comes first"),
        ("max_half_open = 0", "from 1 to"),
        ("calm_half_open = 2000", "above max_half_open = 1024"),
        ("timeouts.timeout_synrecv = 5", "synrecv"),
    ],
)
def test_bad_values_say_what_is_allowed(line, said):
    with pytest.raises(BadInputError, match=said):
        parse_rules(f"[tcp]\n{line}")


def test_all_twelve_timeouts_are_taken_and_the_four_that_do_nothing_warn():
    rules = parse_rules("[tcp.timeouts]\n" + "".join(f'{name} = "2m"\n' for name in Timeouts.model_fields))
    assert [seconds for _, seconds in rules.tcp.timeouts] == [120] * 12
    assert [warning.split()[0] for warning in rules.all_warnings()] == [
        "tcp.timeouts.lastack",
        "tcp.timeouts.listen",
        "tcp.timeouts.udp",
        "tcp.timeouts.icmp",
    ]


@pytest.mark.parametrize("lines", ["amemthresh = 300000", "drop_packet = 3\nam_droprate = 1"])
def test_settings_that_would_refuse_real_clients_warn(lines):
    assert len(parse_rules(f"[tcp]\n{lines}").all_warnings()) == 1


@pytest.mark.parametrize(
    ("written", "count", "again"),
    [
        ('"all"', 65535, "all"),
        ('[80, " All"]', 65535, "all"),
        ('[443, "27000-27100", "27050 - 27200", 80, 81, 80]', 204, [80, 81, 443, "27000-27200"]),
        ("[]", 0, []),
    ],
)
def test_ports_are_all_or_a_list_with_ranges(written, count, again):
    tcp = parse_rules(f"tcp.ports = {written}").tcp
    assert (len(tcp.ports), tcp.model_dump()["ports"]) == (count, again)
