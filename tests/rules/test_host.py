import pickle
import random
from ipaddress import ip_address, ip_network

import pytest

from inline.daemon.reload import Overrides, load_rules_file
from inline.engine.hosts import ByHost, Hosts
from inline.errors import BadInputError
from inline.rules import Rules, parse_rules
from inline.rules.host import CAUSES, TABLES
from inline.rules.tcp import Mode
from inline.wire.address import address_of

TABLES_ON = "gateway.servers = ['10.0.0.0/9', '10.128.0.0/9', '2001:db8::/32']\n[dns]\n[tcp]\n[floods]\n"


def host(name, *addresses, keys=""):
    return f"[[host]]\nname = '{name}'\naddresses = {list(addresses)}\n{keys}\n"


def acme(keys=""):
    return host("acme", "10.0.0.1", keys=keys)


def at_acme(toml):
    return Hosts(parse_rules(toml)).rules_of(address_of("10.0.0.1"))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (acme("tcp.max_half_open = 0"), 'host "acme": tcp.max_half_open = 0: must be a whole number from 1'),
        (acme("tcp.max_half_opn = 9"), 'host "acme": tcp.max_half_opn: unknown key; did you mean max_half_o'),
        (acme("max_half_open = 9"), 'host "acme": max_half_open: unknown key; write tcp.max_half_open'),
        (acme("tcp.max-table-size = 99"), "tcp: max_table_size cannot differ by host, because all hosts sha"),
        (acme("tcp.calm_half_open = 2000"), 'host "acme": has calm_half_open = 2000, above max_half_open'),
        (acme("tcp.syn_retry = 2"), 'host "acme": mode 2 starts a defence at every host'),
        (acme("tcp = 3"), 'host "acme": tcp = 3: must be a table'),
        (acme() + host("ACME", "10.0.0.2"), 'host "ACME": two tables have this name'),
        (acme() + host("beta", "10.0.0.1/32"), 'host "beta": lists 10.0.0.1 as host "acme" does; keep one'),
        (host("acme", "10.0.0.0/24", "10.0.0.7/24"), 'host "acme": lists 10.0.0.0/24 twice'),
        (acme() + host("b", "10.0.0.0") + host("c", "10.0.0.0/31"), 'host "c": would apply to nothing'),
        (host("acme", "11.0.0.1"), 'host "acme": 11.0.0.1 is not within gateway.servers'),
        (host("acme", "2001:db8::/31"), 'host "acme": 2001:db8::/31 is not within gateway.servers'),
        (host("acme"), 'host "acme": addresses must list at least one'),
        (host("acme", "10.0.0.300"), 'host "acme": addresses[1] = "10.0.0.300": must be an address'),
        (host("10.0.0.1", "10.0.0.1"), 'host[1].name = "10.0.0.1": must be up to 64 ASCII letters'),
        ("[[host]]\naddresses = ['10.0.0.1']", "host[1].name: is required"),
        ("[host]\nname = 'acme'", "for a list of tables, write [[host]]"),
        pytest.param("[[host]]\n" * 10_001, "has 10,001 tables, and the most is 10000", id="many"),
    ],
)
def test_a_wrong_table_is_named(tables, message):
    with pytest.raises(BadInputError) as error:
        parse_rules(TABLES_ON + tables)
    assert message in str(error.value)


def test_a_host_cannot_switch_a_guard_on():
    with pytest.raises(BadInputError, match=r'host "acme": dns: overrides nothing, because .* no \[dns]'):
        parse_rules(acme("dns.slip = 1"))


def test_a_host_may_span_entries_of_servers():
    assert parse_rules(TABLES_ON + host("acme", "10.0.0.0/8")).host[0].name == "acme"


def test_servers_from_the_command_line_must_hold_the_hosts(tmp_path):
    (file := tmp_path / "rules.toml").write_text(acme())
    assert load_rules_file(file, Overrides((ip_network("10.0.0.0/24"),))).rules.host
    with pytest.raises(BadInputError, match=r'host "acme": 10\.0\.0\.1 is not within'):
        load_rules_file(file, Overrides((ip_network("10.0.1.0/24"),)))


def test_every_key_that_needs_a_restart_is_shared_and_every_shared_key_exists():
    rules = parse_rules(TABLES_ON)
    keys = [each for name in TABLES for each in type(getattr(rules, name)).model_fields.items()]
    assert {name for name, field in keys if field.json_schema_extra} <= set(CAUSES) <= dict(keys).keys()


def test_a_host_keeps_the_keys_that_it_does_not_set():
    rules = at_acme("[tcp]\nhold = 7\ncalm_half_open = 900\n" + acme("tcp.max-half-open = 64"))
    assert (rules.tcp.max_half_open, rules.tcp.calm_half_open, rules.tcp.hold) == (64, None, 7)


@pytest.mark.parametrize(
    ("table", "own", "challenge"),
    [("", "off", Mode.OFF), ("syn_retry = 0", "auto", Mode.AUTO), ("syn_challenge = 3", "off", Mode.ALWAYS)],
)
def test_the_challenge_follows_a_hosts_syn_retry(table, own, challenge):
    assert at_acme(f"[tcp]\n{table}\n" + acme(f"tcp.syn_retry = '{own}'")).tcp.syn_challenge is challenge


def test_a_hosts_report_only_beats_the_tables_and_zones_but_not_its_own_tables():
    toml = "[floods]\nreport_only = false\n[tcp]\n[[dns.zone]]\nnames = ['a.test']\nreport_only = false\n"
    toml += acme("report_only = true\ntcp.report_only = false")
    rules = at_acme(toml)
    assert rules.only_reports(rules.floods) and rules.only_reports(rules.dns.zone[0])
    assert not rules.only_reports(rules.tcp)
    forced = Hosts(parse_rules(toml).reporting_only()).rules_of(address_of("10.0.0.1"))
    assert forced.only_reports(forced.tcp)


def test_the_narrowest_entry_wins():
    chance = random.Random(25)
    for _ in range(40):
        networks = {
            ip_network((first + chance.randrange(64), bits - chance.randrange(7)), strict=False)
            for first, bits in [(0x0A00_0000, 32), (0x2001_0DB8 << 96, 128)] * 6
        }
        owners = {each: f"h{chance.randrange(4)}" for each in sorted(networks, key=str)}
        tables = [
            {"name": name, "addresses": [each for each in owners if owners[each] == name]}
            for name in sorted(set(owners.values()))
        ]
        hosts = Hosts(Rules.model_validate({"host": tables}))
        parts = {name: hosts.networks_of(name.upper()) for name in hosts.names}
        for address in [ip_address(first) + n for first in ("10.0.0.0", "2001:db8::") for n in range(-1, 65)]:
            around = sorted((each for each in owners if address in each), key=lambda each: each.prefixlen)
            wanted = [owners[each] for each in around[-1:]]
            assert hosts.name_of(address_of(address)) == "".join(wanted)
            assert [name for name in parts for each in parts[name] if address in each] == wanted
            lengths = [each.prefixlen for name in wanted for each in parts[name] if address in each]
            assert hosts.own_length(address_of(address)) == min(lengths, default=-1)


def test_a_network_is_kept_whole_and_in_its_own_family():
    hosts = Hosts(parse_rules(host("all", "::/0")))
    assert hosts.networks_of("all") == [ip_network("::/0")]
    assert (hosts.name_of(address_of("10.0.0.1")), hosts.networks_of("other")) == ("", [])


def test_hosts_that_differ_alike_share_what_is_made_of_their_rules():
    tables = [host(f"h{n}", f"10.0.0.{n}", keys=f"tcp.hold = {5 + n % 2}\ndns.slip = 1") for n in range(9)]
    rules = pickle.loads(pickle.dumps(parse_rules(TABLES_ON + "".join(tables) + host("plain", "10.0.0.9"))))
    made = []
    holds = ByHost(Hosts(rules), ("tcp",), lambda rules: made.append(rules.tcp.hold) or rules.tcp.hold)
    assert [holds.of(address_of(f"10.0.0.{n}")) for n in range(6, 11)] == [5, 6, 5, 10, 10]
    assert made == [10, 5, 6]
