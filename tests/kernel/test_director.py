"""The plan for an IPVS director. vm/test_3_ipvs.py tries it on a kernel that has IPVS."""

import re

import pytest

from inline.kernel import ipvs
from inline.kernel.firewall.chains import IPV4, IPV6
from inline.kernel.firewall.conntrack import starts_tracking
from inline.kernel.firewall.director import for_director, gaps
from inline.kernel.firewall.plan import lay_out
from inline.kernel.firewall.save_restore import parse, planned, script
from tests.script import rules_of

HEADING = """IP Virtual Server version 1.2.1 (size=4096)
Prot LocalAddress:Port Scheduler Flags
  -> RemoteAddress:Port Forward Weight ActiveConn InActConn
"""
NAT_DNS = """UDP  C0000201:0035 rr
  -> C6336436:0035      Masq    1      0          7
  -> C6336435:0035      Masq    1      0          0
"""
NAT_WEB = (
    "TCP  C0000201:0050 wlc persistent 75000 FFFFFFFF\n  -> C6336435:1F90      Masq    1      3          0\n"
)
DIRECT_DNS = """UDP  [2001:0db8:0001:0000:0000:0000:0000:0001]:0035 rr ops
  -> [2001:0db8:0053:0000:0000:0000:0000:0053]:0035      Route   1      0          0
"""
MARKED = "FWM  0000001F rr\n  -> C6336435:0000      Masq    1      0          0\n"
OTHER_PORT = "UDP  C0000201:0035 rr\n  -> C6336435:14E9      Masq    1      0          0\n"
EVERYTHING = "dns.responses_per_second = 5\n[tcp]\n[floods]"


def services(*listed):
    return ipvs.parse(HEADING + "".join(listed))


def plan_of(listing, toml=EVERYTHING, family=IPV4):
    return lay_out(rules_of(toml), family, may_untrack=False, balanced=services(listing))


def test_traffic_and_weights_do_not_change_the_services():
    assert services() == frozenset()
    assert services(NAT_DNS) == services(NAT_DNS.replace("1      0          7", "0      2          8"))
    assert services(NAT_DNS) != services(NAT_DNS.replace("Masq", "Route", 1))


@pytest.mark.parametrize(
    ("named", "added"),
    [
        ("198.51.100.0/24", ["192.0.2.1/32"]),
        ("2001:db8:53::/48", ["2001:db8:1::1/128"]),
        ("192.0.2.1", []),
        ("203.0.113.9", []),
    ],
)
def test_naming_a_real_server_protects_the_virtual_address(named, added):
    rules = for_director(rules_of(f'gateway.servers = ["{named}"]'), services(NAT_DNS, DIRECT_DNS))
    assert list(map(str, rules.gateway.servers[1:])) == added


@pytest.mark.parametrize(("method", "is_symmetric"), [("Masq", True), ("Route", False), ("Tunnel", False)])
def test_replies_are_not_expected_where_they_cannot_come(method, is_symmetric):
    rules = for_director(rules_of("tcp.symmetric = true"), services(NAT_WEB.replace("Masq", method)))
    assert rules.tcp.symmetric == is_symmetric


@pytest.mark.parametrize("listing", [NAT_WEB, MARKED])
@pytest.mark.parametrize("toml", [EVERYTHING, "[dns]", "[tcp]", "[floods]", ""])
def test_every_rule_leads_to_a_chain_of_its_own_table(listing, toml):
    for chains in planned(plan_of(listing, toml)).values():
        targets = re.findall(r"-[jg] (INLINE-\S+)", " ".join(map(" ".join, chains.values())))
        assert set(targets) <= chains.keys()


def test_queueing_follows_the_operators_rules_and_never_overrules_a_policy():
    found = parse("*mangle\n:INPUT ACCEPT [0:0]\n:POSTROUTING DROP [0:0]\n-A INPUT -s 192.0.2.9 -j DROP\n")
    lines = script(found, planned(plan_of(NAT_WEB))).splitlines()
    assert {"-I INPUT 1 -j INLINE-INPUT", "-A INPUT -j INLINE-LAST-INPUT"} <= set(lines)
    assert "-A POSTROUTING -j INLINE-LAST-POSTROUTING" not in lines


def test_the_set_holds_ports_so_that_the_rest_of_an_address_is_guarded_as_usual():
    listed = {each.name: members for each, members in plan_of(NAT_WEB).listed.items()}
    assert listed["inline-balanced4"] == ["192.0.2.1,tcp:80", "198.51.100.53,tcp:8080"]


def test_dns_alone_does_not_switch_conntrack_on():
    assert not starts_tracking(plan_of(NAT_DNS, "[dns]"))


def test_a_family_without_services_keeps_its_plan():
    assert plan_of(NAT_DNS + MARKED, family=IPV6) == plan_of("", family=IPV6)


@pytest.mark.parametrize(
    ("listing", "toml", "said"),
    [
        (NAT_DNS, "dns.responses_per_second = 5", []),
        (DIRECT_DNS, "dns.responses_per_second = 5", [("set dns.requests_per_second", True)]),
        (DIRECT_DNS, "dns.requests_per_second = 5", []),
        (OTHER_PORT, "[dns]", []),
        (OTHER_PORT, "dns.ports = [5353]", [("add 53 to dns.ports", True)]),
        (NAT_WEB, "tcp = { ports = [8080], drop_strays = false }", [("add 80 to tcp.ports", True)]),
        (NAT_WEB.replace("Masq", "Route"), "tcp.drop_strays = false", [("no handshake is proven", False)]),
        (
            NAT_DNS,
            "[floods]",
            [("conntrack cannot see the flows of the IPVS service udp 192.0.2.1:53,", False)],
        ),
        (NAT_WEB, 'gateway.servers = ["203.0.113.9"]\n[tcp]\n[floods]', []),
        (MARKED, "[dns]", [("the addresses of the IPVS service fwmark 31 are not known", False)]),
    ],
)
def test_what_cannot_work_is_said(listing, toml, said):
    for gap, (words, is_fault) in zip(gaps(rules_of(toml), services(listing)), said, strict=True):
        assert words in str(gap)
        assert gap.is_fault == is_fault
