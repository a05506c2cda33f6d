"""Which filters the BPF program takes."""

from ipaddress import ip_network

import pytest

from inline.engine.floods.filter import Filter, Match, Spared
from inline.engine.leases import filter_lease
from inline.kernel.enforcer import Held
from inline.kernel.firewall.conntrack import Outlook
from inline.kernel.xdp.filter_rows import rows_for
from inline.kernel.xdp.layout import RowAction
from inline.rules import parse_rules

RULES = parse_rules('gateway.servers = ["198.51.100.0/24", "2001:db8:53::/48"]', "rules")
SERVER, PUBLIC, SOURCE = map(ip_network, ("198.51.100.53", "192.0.2.1", "203.0.113.0/24"))
ROUTER, UNTRACKED = Outlook(False, False, True), Outlook(False, False, False)
SNAT, NAT = Outlook(True, False, True), Outlook(True, True, True)
NTP, GAME = ((123, 123),), ((27015, 27015),)
NOBODY = Spared()
PASS, DROP, UNSOLICITED = RowAction


def rows(host, origin, *, limit=0, only_reports=False, public=None, spared=NOBODY, **fields):
    each = Held(
        filter_lease(Filter(Match(**fields), limit, origin, "", 0, spared), 0, public), None, only_reports
    )
    return [row for _, row in rows_for([each], RULES, host)]


@pytest.mark.parametrize(
    ("host", "origin", "fields", "action"),
    [
        (ROUTER, "static", {"to": SERVER, "ports": GAME}, DROP),
        (UNTRACKED, "manual", {"source": SOURCE}, DROP),
        (ROUTER, "static", {"to": SERVER, "limit": 10}, PASS),
        (ROUTER, "static", {"to": SERVER, "only_reports": True}, PASS),
        (NAT, "static", {"to": PUBLIC, "source_ports": NTP}, UNSOLICITED),
        (SNAT, "static", {"to": SERVER, "ports": GAME}, UNSOLICITED),
        (NAT, "static", {"to": SERVER, "ports": GAME}, PASS),
        (NAT, "static", {"to": PUBLIC, "protocol": 17}, UNSOLICITED),
        (NAT, "static", {"source_ports": GAME}, PASS),
        (NAT, "static", {"to": PUBLIC, "ports": GAME}, PASS),
        (NAT, "static", {"source": SOURCE, "ports": GAME}, PASS),
        (ROUTER, "automatic", {"to": SERVER, "protocol": 17}, UNSOLICITED),
        (UNTRACKED, "automatic", {"to": SERVER, "source_ports": NTP}, PASS),
        (NAT, "automatic", {"to": SERVER, "source_ports": NTP}, UNSOLICITED),
        (NAT, "automatic", {"to": PUBLIC, "protocol": 17}, PASS),
        (NAT, "automatic", {"to": SERVER, "source_ports": GAME}, PASS),
        (SNAT, "automatic", {"to": SERVER, "source_ports": GAME}, UNSOLICITED),
        (NAT, "automatic", {"to": SERVER, "source": SOURCE}, PASS),
        (NAT, "automatic", {"to": SERVER, "protocol": 6, "flags_set": 0x12}, UNSOLICITED),
        (NAT, "automatic", {"to": SERVER, "protocol": 1, "icmp_types": (3,)}, UNSOLICITED),
        (NAT, "automatic", {"to": SERVER, "protocol": 1, "icmp_types": (8,)}, PASS),
        (ROUTER, "automatic", {"to": SERVER, "spared": Spared(ports=(("198.51.100.53", 53),))}, PASS),
    ],
)
def test_it_drops_nothing_that_the_chains_might_pass(host, origin, fields, action):
    assert rows(host, origin, **fields)[-1].action is action


@pytest.mark.parametrize("fields", [{"protocol": 47}, {"fragments": True}])
def test_what_it_does_not_read_gets_no_row(fields):
    assert rows(ROUTER, "static", to=SERVER, **fields) == []


def test_a_filter_with_no_address_is_for_the_servers_and_each_range_has_a_row():
    found = rows(ROUTER, "static", protocol=17, source_ports=((19, 19), (123, 123)))
    assert [(str(row.to), row.source_ports[0]) for row in found] == [
        (network, port) for network in ("198.51.100.0/24", "2001:db8:53::/48") for port in (19, 123)
    ]


def test_dhcp_passes_an_automatic_filter_which_also_covers_the_public_address():
    found = rows(NAT, "automatic", to=SERVER, protocol=17, source_ports=((1, 1023),), public=PUBLIC)
    assert [(row.to, row.action, row.ports[0]) for row in found] == [
        (to, *rest) for to in (SERVER, PUBLIC) for rest in ((PASS, 68), (UNSOLICITED, 0))
    ]


def test_a_few_spared_senders_pass_first_and_many_leave_the_filter_to_the_chains():
    senders = tuple(str(each) for each in SOURCE)
    few, many = (
        rows(ROUTER, "automatic", to=SERVER, protocol=6, spared=Spared(each))
        for each in (senders[:1], senders)
    )
    assert [(row.action, str(row.source)) for row in few] == [
        (PASS, "203.0.113.0/32"),
        (UNSOLICITED, "0.0.0.0/0"),
    ]
    assert [row.action for row in many] == [PASS]


def test_an_automatic_filter_for_a_network_leaves_its_unprotected_addresses_alone():
    wide = ip_network("198.51.100.0/23")
    assert {row.to for row in rows(ROUTER, "automatic", to=wide, source_ports=NTP)} == {
        RULES.gateway.servers[0]
    }
    assert {row.to for row in rows(ROUTER, "manual", to=wide, source_ports=NTP)} == {wide}
