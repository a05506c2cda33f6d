from ipaddress import ip_network

import pytest

from inline.kernel.firewall.save_restore import parse
from inline.kernel.firewall.synproxy import ProxiedServices, obstacles

SERVICES = ProxiedServices([ip_network("198.51.100.0/24")], (80, 443))
REPLIES = "-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"
WEB = "-A FORWARD -d 198.51.100.53/32 -p tcp -m multiport --dports 22,70:90 -j ACCEPT"


def reasons(table, *lines, hooks=("FORWARD",)):
    return list(obstacles(parse("\n".join([f"*{table}", *lines])), SERVICES, set(hooks)))


@pytest.mark.parametrize(
    "lines",
    [
        ["-A FORWARD -j ACCEPT"],
        ["-A FORWARD -s 203.0.113.0/24 -j DROP", "-A FORWARD -p tcp -m tcp --dport 443 -j DROP"],
        [":FORWARD DROP [0:0]", REPLIES, WEB],
        [":INPUT DROP [0:0]", "-A INPUT -m conntrack --ctstate INVALID -j DROP"],
        ["-A FORWARD -p udp -m conntrack --ctstate NEW -j DROP"],
        ["-A FORWARD -d 10.0.0.0/8 -j other", "-A other -m conntrack --ctstate INVALID -j DROP"],
        ["-A FORWARD -j wall", "-A wall -d 198.51.100.0/24 -j RETURN", "-A wall -j DROP"],
        ['-A FORWARD -s 10.0.0.1/32 -m comment --comment "it\'s -m conntrack" -j DROP'],
    ],
)
def test_filters_that_the_proxy_works_behind(lines):
    assert reasons("filter", *lines) == []


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ([":FORWARD DROP [0:0]", REPLIES], "FORWARD would drop every SYN"),
        (["-A FORWARD -j REJECT --reject-with icmp-port-unreachable", WEB], "FORWARD would drop every SYN"),
        ([":OUTPUT DROP [0:0]", "-A OUTPUT -o lo -j ACCEPT"], "OUTPUT would drop its own packets"),
        (
            ["-A FORWARD -s 203.0.113.0/24 -m state --state NEW -j DROP"],
            "bypass, or be stopped by, `-A FORWARD",
        ),
        (["-A FORWARD -p tcp -m connlimit --connlimit-above 9 -j DROP"], "connlimit"),
        (["-A FORWARD -j wall", "-A wall -m conntrack --ctstate INVALID -j DROP"], "`-A wall -m conntrack"),
        (["-A FORWARD -m conntrack ! --ctstate ESTABLISHED -j DROP"], "! --ctstate"),
    ],
)
def test_filters_that_it_does_not(lines, said):
    assert said in reasons("filter", *lines)[0]


def test_a_server_on_this_host_is_reached_through_input():
    assert reasons("filter", ":FORWARD DROP [0:0]", hooks=["INPUT"]) == []
    assert "INPUT would drop" in reasons("filter", ":INPUT DROP [0:0]", hooks=["INPUT"])[0]


@pytest.mark.parametrize(
    ("rule", "is_obstacle"),
    [
        ("-d 192.0.2.1/32 -p tcp -m tcp --dport 8080 -j DNAT --to-destination 198.51.100.53:80", True),
        ("-d 192.0.2.1/32 -j DNAT --to-destination 198.51.100.53", True),
        ("-d 198.51.100.53/32 -p tcp -m tcp --dport 80 -j DNAT --to-destination 10.0.0.1:8080", True),
        ("-p tcp -m tcp --dport 80 -j REDIRECT --to-ports 3128", True),
        ("-d 192.0.2.1/32 -p tcp -m tcp --dport 22 -j DNAT --to-destination 198.51.100.53", False),
        ("-d 192.0.2.1/32 -p udp -m udp --dport 80 -j DNAT --to-destination 198.51.100.53", False),
        ("-d 192.0.2.1/32 -p tcp -m tcp --dport 80 -j DNAT --to-destination 10.0.0.1:80", False),
        ("-o wan -j MASQUERADE", False),
    ],
)
def test_nat_is_an_obstacle_only_where_it_touches_a_service(rule, is_obstacle):
    assert bool(reasons("nat", f"-A PREROUTING {rule}")) == is_obstacle
