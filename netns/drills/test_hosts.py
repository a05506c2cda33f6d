"""A thousand customers behind DNAT and a closed firewall, one of whom only reports."""

import time
from ipaddress import ip_address
from typing import NamedTuple

import pytest

from inline.daemon.control_client import ask
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.link import Flood, send
from inline.lab.stamp import tcp, udp
from netns import forged
from netns.fragments import STATEFUL_FIREWALL, unfinished
from netns.servers import start_bind
from netns.streams import Sink
from netns.xdp import InlineWithoutBpf, InlineWithXdp

BLOCKED = "203.0.113.99"
VICTIM = "198.19.5.0/24"
RATE = 1000
KINDS = (Inline, InlineWithoutBpf)


class Customer(NamedTuple):
    name: str
    inner: str
    public: str  # routed to the gateway


ACME = Customer("acme", "198.51.100.20", "198.51.100.230")
NEIGHBOUR = Customer("neighbour", "198.51.100.21", "198.51.100.231")
BOTH = (ACME, NEIGHBOUR)


def rules(acme="report_only = true", more=""):
    """No two of the other 998 have the same rules."""
    tables = [
        f"name = 'c{n}'\naddresses = ['2001:db8:53:{n:x}::/64']\nfloods.capacity_megabits = {1000 + n}\n"
        f"dns.responses_per_second = {10 + n}\ntcp.max_half_open = {100 + n}"
        for n in range(1, 999)
    ]
    for each, keys in ((ACME, acme), (NEIGHBOUR, "")):
        tables.append(f"name = '{each.name}'\naddresses = ['{each.inner}', '{each.public}']\n{keys}")
    return f"""
        decisions.block = ["{BLOCKED}"]
        floods = {{ packets_per_second = 300, network_packets_per_second = 1200 }}
        dns = {{ responses_per_second = 5, slip = 0 }}
        [tcp]
        ports = [80]
        max_half_open = 32
        {more}
    """ + "".join(f"\n[[host]]\n{table}" for table in tables)


def translate(lab):
    for rule in (*STATEFUL_FIREWALL, "-P INPUT DROP", "-A INPUT -i lo -j ACCEPT"):
        lab.gateway.iptables(rule)
    for each in BOTH:
        lab.gateway.run(f"iptables -w -t nat -A PREROUTING -d {each.public} -j DNAT --to {each.inner}")


def reflection(customer):
    reflectors = (str(ip_address("198.19.0.0") + number) for number in range(5000))
    return [udp((each, 123), (customer.public, 9000), bytes(440)) for each in reflectors]


def reach(lab, sinks, packets):
    """How many more come to each sink, once these have been sent."""
    before = [each.count() for each in sinks]
    send(lab.client, packets, rate=2 * RATE)
    time.sleep(0.3)
    return [each.count() - count for each, count in zip(sinks, before, strict=True)]


def in_turns(make):
    return [packet for pair in zip(*map(make, BOTH), strict=True) for packet in pair]


def attacked(inline):
    return {each["target"].split(":")[0] for each in ask(inline.state_dir, "status")["attacks"]}


@pytest.mark.parametrize("kind", [Inline, pytest.param(InlineWithXdp, marks=pytest.mark.long)])
def test_a_flood_passes_at_the_one_that_only_reports_until_a_reload(lab, kind):
    translate(lab)
    inline = kind(lab.gateway, rules()).start()
    sinks = [Sink(lab.server, f"-d {each.inner} -p udp") for each in BOTH]
    assert reach(lab, sinks, [udp((BLOCKED, 9), (each.public, 9), b"") for each in BOTH]) == [1, 0]
    assert [inline.metric("inline_blocked_packets_total", action=each) for each in ("report", "drop")] == [
        1,
        1,
    ]

    flood = in_turns(reflection)
    with Flood(lab.client, flood, rate=2 * RATE, seconds=100) as sender:
        wait_for(lambda: attacked(inline) == {ACME.inner, NEIGHBOUR.inner}, "both attacks")
        wait_for(lambda: inline.metric("inline_filtered_packets_total", action="drop"), "the filter")
    passed, stopped = (each.count() for each in sinks)
    assert passed - 1 == (sender.sent + 1) // 2 > stopped
    passed, stopped = reach(lab, sinks, flood[:1000])
    print(f"of 500 each, {passed} and {stopped} passed")
    assert passed == 500 and stopped < 25
    records = {each["target"]: each for each in inline.json("attacks")}
    assert [records[each.inner]["vector"] for each in BOTH] == ["NTP reflection"] * 2
    assert records[ACME.inner]["dropped"] == 0 < records[NEIGHBOUR.inner]["dropped"]

    inline.write_rules(rules(acme="") + f"\n[[host]]\nname = 'late'\naddresses = ['{ACME.inner}']")
    refused = inline.cli("reload", check=False)
    assert refused.returncode and f'"late": lists {ACME.inner} as host "acme" does' in refused.stderr
    inline.write_rules(rules(acme=""))
    with Flood(lab.client, flood, rate=2 * RATE, seconds=100):
        began = time.monotonic()
        ask(inline.state_dir, "reload")
        print(f"the reload took {time.monotonic() - began:.2f} s")
        wait_for(lambda: reach(lab, sinks, []) == [0, 0], "both to be filtered")
    assert reach(lab, sinks, [udp((BLOCKED, 9), (ACME.public, 9), b"")]) == [0, 0]


# The SYN proxy cannot work behind DNAT, and no fragment of a datagram that never completes crosses it.
FLOODS = {
    "syn": (True, "", lambda to: forged.segments(5000, to)),
    "dns": (True, "", lambda to: forged.queries(5000, "www.example.test", server=to, sources=VICTIM)),
    "syn_proxy": (False, "syn_proxy = 'auto'", lambda to: forged.segments(5000, to)),
    "syn_proxy_always": (False, "syn_proxy = 'always'", lambda to: forged.segments(5000, to)),
    "fragments": (False, "", lambda to: unfinished(5000, plan.Pair(to, ""))),
}


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", FLOODS)
def test_each_defence_spares_the_one_that_only_reports(lab, kind, name):
    has_nat, keys, make = FLOODS[name]
    if has_nat:
        translate(lab)
    if name == "dns":
        for each in BOTH:
            lab.server.run(f"ip address add {each.inner} dev lo")
        start_bind(lab.server)
        lab.client.iptables("-t raw -F")
        sinks = [Sink(lab.client, f"-s {each.public}") for each in BOTH]
    else:
        sinks = [Sink(lab.server, f"-d {each.inner}") for each in BOTH]
    inline = kind(lab.gateway, rules(more=keys)).start()
    flood = in_turns(lambda each: make(each.public if has_nat else each.inner))
    first, _ = reach(lab, sinks, flood[:-2000])
    passed, stopped = reach(lab, sinks, flood[-2000:])
    print(f"{name}: of 1,000 each, {passed} and {stopped} passed")
    assert (first, passed) == (4000, 1000) and stopped < 50
    assert any(each["would_drop"] for each in inline.json("attacks"))


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_a_carpet_is_stopped_all_around_the_one_that_only_reports(lab, kind, protocol):
    def packet(number):
        source, to = str(ip_address("198.19.0.0") + number), f"198.51.100.{10 + number % 200}"
        return (
            tcp((source, 4000), (to, 80), "S", number)
            if protocol == "tcp"
            else udp((source, 123), (to, 9), bytes(440))
        )

    sinks = [Sink(lab.server, f"{negation} -d {ACME.inner} -p {protocol}") for negation in ("", "!")]
    kind(lab.gateway, rules()).start()
    flood = [packet(number) for number in range(14_000)]
    first, _ = reach(lab, sinks, flood[:-2000])
    passed, stopped = reach(lab, sinks, flood[-2000:])
    print(f"{protocol} carpet: {passed} of 10 and {stopped} of 1,990 passed")
    assert (first, passed) == (60, 10) and stopped < 100
