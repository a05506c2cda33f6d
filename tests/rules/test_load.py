from ipaddress import ip_network
from pathlib import Path

import pytest

from inline.errors import BadInputError
from inline.rules import Rules, load_rules, parse_rules
from inline.rules.schema import json_schema

SHIPPED = Path(__file__).parents[2] / "rules.toml"


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[dns]\nwindow = 0", "dns.window = 0: must be 1 to 3600 whole seconds"),
        ("[dns]\nwindow = '3 moons'", "the units are s, m, h, d, w, mo and y"),
        ("[attacks]\nkeep = '6M'", "M could be minutes or months; write min or mo"),
        ("[attacks]\nkeep = '18m'", "m could be minutes or months; write min or mo"),
        ("[attacks]\nkeep = 365", 'could be seconds or days; write "365s" or "365d"'),
        ("[floods]\npackets_per_second = 10.000", "= 10.000: could be 10 or 10000; write one of those"),
        ("[[http.rule]]\nregex = 'a'\ndecision = 'deny'\ninterval = 3.600", "could be 3.6 or 3600"),
        ("[attacks]\nkeep = 90.0", "could be seconds or days"),
        ("[attacks]\nkeep = '1.5m'", "m could be minutes or months"),
        ("[[http.site]]\nnames = ['a.test']\nprotected_paths = ['www.a.test']", "leave out the host"),
        ("[[http.site]]\nnames = ['a.test']\nprotected_paths = ['\u201c/a\u201d']", "it is plain text"),
        ("[attacks]\nkeep = 3650", "could be seconds or days"),
        ("[http]\nblock_duration = '6M'", "M could be minutes or months"),
        ("[decisions]\nallow = ['2a00:1::1/12']", "all of 2a00::/12"),
        ("[decisions]\nallow = ['192.0.2.10/2']", "all of 192.0.0.0/2; write that, or the address alone"),
        ("[dns]\nexempt = ['2001:db8::1/32']", "all of 2001:db8::/32"),
        ("[[filter]]\nfrom = '::ffff:192.0.2.10/99'", "all of 192.0.0.0/3"),
        ("[dns]\nslip = '2'", 'dns.slip = "2": must be a whole number from 0 to 10 (remove the quotes)'),
        ("[dns]\nslip = true", "dns.slip = true: must be a whole number"),
        ("[dns]\nslip = nan", "dns.slip = NaN: must be a whole number"),
        ("[dns]\nresponses_per_second = 0.5", "dns.responses_per_second = 0.5: must be a whole number"),
        ("[dns]\nrespones-per-second = 1", "unknown key; did you mean responses_per_second?"),
        ("responses_per_second = 1", "unknown key; it belongs in [dns] or [dns.zone]"),
        ("[dnss]", "dnss: unknown key; did you mean dns?"),
        ("[dns]\nslip_by = 'x'", 'must be one of "account", "client"'),
        ("[dns]\nslip-by = 'client'\nslip_by = 'client'", "dns: has both slip-by and slip_by"),
        ("[dns]\nports = 53", "dns.ports = 53: must be a list"),
        ("[dns.zone]\nnames = ['a']", "write [[dns.zone]]"),
        ("[[dns.zone]]\nslip = 1", "dns.zone[1].names: is required"),
        ("[[dns.zone]]\nnames = ['a', 'A.']", "lists the zone a twice"),
        (
            "[gateway]\nservers = ['::1', '10.0.0.256']",
            'gateway.servers[2] = "10.0.0.256": must be an address',
        ),
        ("[metrics]\nlisten = '9153'", "must be an address and a port"),
        ('[dns]\n"\\u001b[2J" = 1', "dns.\\x1b[2J: unknown key"),
        ("[dns]\nwindow = 15s", "line 2, column 12: not valid TOML"),
        ("[dns]\nslip =\u00a02", "line 2, column 7: not valid TOML (it has a no-break space)"),
        ("[dns]\nslip_by = \u201cclient\u201d", "it has a left double quotation mark"),
        ("[dns]\nwindow = '1.000s'", "that point could mark thousands"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("[dns]\nslip = " + "9" * 5000, "thousands of digits"),
    ],
    ids=lambda value: value[:30],
)
def test_a_wrong_file_names_the_cause(toml, message):
    with pytest.raises(BadInputError) as raised:
        parse_rules(toml, "my.toml")
    assert str(raised.value).startswith("my.toml: ")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "toml",
    [
        "[dns]\ncookie_secrets = ['c0ffee']",
        "[dns]\ncookie_secrets = [\n'00c0ffee'\n'11c0ffee'\n]",
        "[[notify]]\ncommand = ['page' '--token', 'c0ffee']",
        "[[notify]]\ncommand = 'page --token c0ffee'",
        "[[notify]]\nevents = 'https://example.org/c0ffee'",
        "[http]\naccess_log = 'syslog:server=10.0.0.1:5140,tag=c0ffee",
        "[http]\naccess_log = 'syslog:server=logs.example.org,tag=c0ffee'",
        "[http]\naccess_log = 'syslog:server=10.0.0.1;tag=c0ffee:514'",
        "[http]\nlisten = 'syslog:server=10.0.0.1:5140,tag=c0ffee'",
        "[[http]]\nsecret = 'c0ffee'",
        "[[kafka]]\nsasl_password = 'c0ffee'",
        "[kafka]\nbrokers = ['edge:c0ffee@kafka.example.org:x']",
        "[[decisions.feed]]\nname = 'a'\nurl = 'htp:/example.org/?key=c0ffee'",
        "[[decisions]]\nfeed = [{url = 'c0ffee'}]",
    ],
)
def test_no_error_shows_a_secret(toml):
    with pytest.raises(BadInputError) as raised:
        parse_rules(toml)
    assert "c0ffee" not in str(raised.value)


@pytest.mark.parametrize(
    ("written", "network"),
    [
        ("[2001:db8::1]", "2001:db8::1/128"),
        ("[2001:db8::]/32", "2001:db8::/32"),
        ("2001:db8:1::7/64", "2001:db8:1::/64"),
        ("127.0.0.1/8", "127.0.0.0/8"),
        ("10.20.0.1/14", "10.20.0.0/14"),
        ("198.18.0.1/15", "198.18.0.0/15"),
        ("2001:db8::1/40", "2001:db8::/40"),
        ("fd00::1/8", "fd00::/8"),
        ("fe80::1/10", "fe80::/10"),
        ("192.0.2.10/255.255.255.0", "192.0.2.0/24"),
    ],
)
def test_a_network_is_read_as_other_programs_show_it(written, network):
    assert parse_rules(f"decisions.allow = ['{written}']").decisions.allow == (ip_network(network),)


@pytest.mark.parametrize(("written", "days"), [("'6mo'", 180), ("'1 year'", 365), ("7776000", 90)])
def test_how_long_history_is_kept(written, days):
    assert parse_rules(f"attacks.keep = {written}").attacks.keep == days * 86400


@pytest.mark.parametrize(
    ("template", "written", "plain"),
    [
        ("attacks.keep = {}", "3600", "'1h'"),
        ("attacks.keep = {}", "'30m'", "'30min'"),
        ("attacks.keep = {}", "'1440m'", "'1d'"),
        ("http.block_duration = {}", "'30M'", "1800"),
        ("dns.window = {}", "'1M'", "60"),
        ("dns.window = {}", "15.000", "15"),
        ("dns.window = {}", "'15.000s'", "15"),
        ("http.challenge.failure_interval = {}", "1.125", "'1.125s'"),
        ("http.user_agents.deny = [{}]", '"\\bcurl\\b"', "'\\bcurl\\b'"),
    ],
)
def test_a_value_with_one_sensible_reading_has_it(template, written, plain):
    assert parse_rules(template.format(written)) == parse_rules(template.format(plain))


@pytest.mark.parametrize(
    "path", ["/a;v=1", "/(auth)", "/wiki/File:A_(b)", "/:f:/r", "/a#top", "index.php/admin", "v1.0/a"]
)
def test_an_odd_path_that_a_browser_can_ask_for_may_be_protected(path):
    (site,) = parse_rules(f"[[http.site]]\nnames = ['a.test']\nprotected_paths = ['{path}']").http.site
    assert site.protected_paths == ("/" + path.lstrip("/"),)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_any_unicode_encoding_is_read(tmp_path, encoding, newline):
    (tmp_path / "r.toml").write_text(SHIPPED.read_text() + "# é\n", encoding, newline=newline)
    assert load_rules(tmp_path / "r.toml") == load_rules(SHIPPED)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n# caf\xe9\n", "line 2: byte 0xe9 is not valid UTF-8"), (b"#" * (17 << 20), "limit of 16 MiB")],
    ids=["Latin-1", "huge"],
)
def test_an_unreadable_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "r.toml").write_bytes(content)
    with pytest.raises(BadInputError, match=message):
        load_rules(tmp_path / "r.toml")


def test_values_are_taken_as_people_write_them():
    rules = parse_rules(
        "gateway.servers = ['198.51.100.53/24', '::ffff:192.0.2.1']\n"
        "[dns]\nwindow = '1m30s'\nresponses-per-second = 10.0\nwildcards = ['*.Wild.Example.']"
    )
    assert rules.gateway.servers == (ip_network("198.51.100.0/24"), ip_network("192.0.2.1"))
    assert (rules.dns.window, rules.dns.responses_per_second, rules.dns.wildcards) == (
        90,
        10,
        ("wild.example",),
    )


def test_an_absent_table_is_off():
    rules = parse_rules("[dns]")
    assert (rules.dns.slip, rules.tcp, rules.http, rules.metrics) == (2, None, None, None)


def test_report_only_from_the_command_line_beats_every_override():
    toml = "".join(
        f"{table}\nreport_only = false\n" for table in ("[dns]", "[[dns.zone]]\nnames = ['a']", "[tcp]")
    )
    rules = parse_rules(toml).reporting_only()
    assert all(
        rules.only_reports(table) for table in (rules.dns, rules.dns.zone[0], rules.tcp, rules.decisions)
    )


def test_keys_that_need_a_restart_are_named():
    old, new = parse_rules("[dns]"), parse_rules("gateway.workers = 2\n[dns]\nslip = 0\nmax_table_size = 99")
    assert old.keys_needing_restart(new) == ["gateway.workers", "dns.max_table_size"]


def test_the_shipped_rules_draw_no_warning_and_survive_json():
    rules = load_rules(SHIPPED)
    assert rules.all_warnings() == []
    assert Rules.model_validate(rules.model_dump(mode="json", exclude_unset=True)) == rules


def test_the_schema_has_both_spellings():
    keys = json_schema()["$defs"]["DnsRules"]["properties"]
    assert keys["responses-per-second"] == keys["responses_per_second"]
    assert keys["slip"]["maximum"] == 10


def test_a_long_list_of_bad_members_is_refused_by_its_beginning():
    with pytest.raises(BadInputError, match=r"(?s)block\[1\] = 0.*and 44 more"):
        parse_rules(f"decisions.block = {[0] * 20_000}")
