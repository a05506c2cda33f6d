from ipaddress import ip_address, ip_network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inline.errors import BadInputError
from inline.importer.convert import convert
from inline.rules.load import parse_rules

TEN = "{\n responses-per-second 10\n}\n"


def converted(text):
    conversion = convert(text, "file")
    return parse_rules(conversion.rules), "\n".join(conversion.warnings)


def allowances(corefile):
    dns = converted(corefile)[0].dns
    zones = {name.rstrip("."): dns.limits_of(zone) for zone in dns.zone for name in zone.names}
    return {name: limits.responses_per_second for name, limits in ({".": dns} | zones).items()}


@pytest.mark.parametrize(
    ("corefile", "expected"),
    [
        (f"rrl {TEN}", {".": 10}),
        (f". {{\n rrl . {TEN}}}", {".": 10}),
        (". { rrl { responses-per-second 10 } }", {".": 10}),
        (f".\n{{\n rrl\n {TEN}}}", {".": 10}),
        (f". {{\n rrl a.test B.test. {TEN}}}", {".": 0, "a.test": 10, "b.test": 10}),
        (f"a.test {{\n rrl {TEN}}}", {".": 0, "a.test": 10}),
        (f"dns://a.test:53 {{\n rrl . {TEN}}}", {".": 0, "a.test": 10}),
        (f"a.test {{\n rrl b.test {TEN}}}", {".": 0}),
        (f"a.test:53\nrrl {TEN}", {".": 0, "a.test": 10}),
        (f". {{\n rrl {TEN}}}\na.test {{\n whoami\n}}", {".": 10, "a.test": 0}),
        (f". {{\n rrl {TEN}}}\na.test:5353 {{\n whoami\n}}", {".": 10}),
    ],
)
def test_only_the_zones_that_coredns_limited_are_limited(corefile, expected):
    assert allowances(corefile) == expected


def test_each_server_keeps_its_own_default_for_slip():
    assert converted(f"rrl {TEN}")[0].dns.slip == 0
    assert converted("rate-limit { responses-per-second 10; };")[0].dns.slip == 2


def test_a_zone_does_not_inherit_from_another_rrl_block():
    root = "rrl . {\n window 5\n errors-per-second 1\n slip-ratio 2\n report-only\n}\n"
    dns = converted(f". {{\n{root} rrl a.test {TEN}}}")[0].dns
    limits = dns.limits_of(dns.zone[0])
    assert (limits.window, limits.errors_per_second, limits.slip, limits.report_only) == (15, 10, 0, False)


@pytest.mark.parametrize(("written", "whole"), [("0.2", 1), ("2.5", 3), ("7.4", 7), ("1e9", 10_000_000)])
def test_an_allowance_is_rounded_with_a_warning_and_never_to_no_limit(written, whole):
    rules, warnings = converted(f"rrl {{\n responses-per-second {written}\n}}")
    assert rules.dns.responses_per_second == whole
    assert f"line 2: responses-per-second: {written} became {whole}" in warnings


def test_a_corefiles_port_is_kept():
    assert converted(f".:1053 {{\n rrl {TEN}}}")[0].dns.ports == (1053,)


def test_of_several_views_the_options_win():
    rules, warnings = converted('view "a" { rate-limit { slip 1; }; };\noptions { rate-limit { slip 3; }; };')
    assert rules.dns.slip == 3
    assert "line 1: rate-limit: not carried over: Inline has no views" in warnings


@pytest.mark.parametrize(
    ("elements", "exempt"),
    [
        ("10/8; !10.1/16;", ["10.0.0.0/8"]),
        ("!10.0/9; 10/8;", ["10.128.0.0/9"]),
        ("! { 10/8; }; 10.1.1.1; ::1;", ["::1/128"]),
        ("localhost;", ["127.0.0.0/8", "::1/128"]),
        ("!any; 10/8;", []),
        ('none; key "transfer";', []),
        ("!128/1; any;", ["0.0.0.0/1", "::/0"]),
    ],
)
def test_the_first_match_among_exempt_clients_decides(elements, exempt):
    rules, _ = converted(f"rate-limit {{ exempt-clients {{ {elements} }}; }};")
    assert [str(network) for network in rules.dns.exempt] == exempt


@pytest.mark.parametrize(("written", "report_only"), [("yes", True), ("no", None)])
def test_log_only_never_overrules_a_report_only_at_the_top(written, report_only):
    rules, _ = converted(f"rate-limit {{ responses-per-second 20; log-only {written}; }};")
    assert rules.dns.report_only is report_only


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 15), st.integers(28, 32)), max_size=8))
def test_exempt_clients_are_those_that_a_walk_down_the_list_lets_in(drawn):
    entries = [
        (lets_in, ip_network((0xC000_0200 + host, length), strict=False)) for lets_in, host, length in drawn
    ]
    elements = "".join(f"{'' if lets_in else '!'}{network};" for lets_in, network in entries)
    exempt = converted(f"rate-limit {{ exempt-clients {{ {elements} }}; }};")[0].dns.exempt
    for client in ip_network("192.0.2.0/27"):
        expected = next((lets_in for lets_in, network in entries if client in network), False)
        assert any(client in network for network in exempt) == expected


def test_thousands_of_holes_are_cut_out():
    holes = [ip_address("198.18.0.0") + 5 * number for number in range(2000)]
    text = f"rate-limit {{ exempt-clients {{ {''.join(f'!{each};' for each in holes)} 198.18/15; }}; }};"
    assert sum(network.num_addresses for network in converted(text)[0].dns.exempt) == 2**17 - len(holes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('options { directory "/var; rate-limit { slip 1; }; };', "line 1: a quote, here or above, is never"),
        ("rate-limit { slip 1 exempt-clients { ::1; }; };", "is a semicolon missing"),
        ("rate-limit { slip { 1; }; };", "is a semicolon missing"),
        ("rate-limit { exempt-clients { ::1 { ::2; }; }; };", "is a semicolon missing"),
        ("rate-limit { exempt-clients ::1; };", "with its clients in braces"),
        ("rate-limit { exempt-clients { ::1; }; exempt-clients { ::2; }; };", "must stand once"),
        ("rrl {\n\x1b[32mwindow 5\n}", "line 2: holds an invisible character"),
        ('. {\nrrl {\nwindow "5\n}\n}', "line 3: a quote"),
    ],
)
def test_what_the_server_itself_would_refuse_is_not_half_read(text, cause):
    with pytest.raises(BadInputError, match=cause):
        converted(text)


def test_a_point_that_may_have_meant_thousands_is_named():
    assert "10.000 is read as 10" in converted("rrl {\n responses-per-second 10.000\n}")[1]
