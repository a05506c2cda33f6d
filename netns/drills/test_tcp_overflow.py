"""A SYN flood that is far too fast for the worker, which `--parser scapy` slows to 2,000 packets a second."""

import time

import pytest

from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from netns.syn_flood import Arrivals, behind_a_firewall, start_server, strangers, syn_flood, visit
from netns.xdp import InlineWithXdp

RULES = "[tcp]\nmax_half_open = 128\n[gateway]\nfail_open = {}\n"
RATE, CLIENTS = 30_000, 100


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("kind", "fail_open", "version", "rate", "times"),
    [
        (Inline, "true", 4, 10_000, 1),
        long(Inline, "true", 4, RATE, 1),
        long(Inline, "true", 6, RATE, 1),
        long(Inline, "false", 4, RATE, 1),
        long(Inline, "false", 4, RATE, 3),
        long(InlineWithXdp, "true", 4, RATE, 1),
        long(InlineWithXdp, "false", 6, RATE, 1),
        long(InlineWithXdp, "true", 4, RATE, 3),
    ],
)
def test_clients_of_a_server_without_cookies_still_connect(lab, kind, fail_open, version, rate, times):
    start_server(lab.server)
    arrivals = Arrivals(lab.server)
    public, regulars = behind_a_firewall(lab), strangers(CLIENTS, version)
    inline, server = kind(lab.gateway, RULES.format(fail_open)).start("--parser", "scapy"), public.of(version)
    assert visit(lab.client, regulars, over=0.5, patience=20, server=server).within(20) == 1
    with syn_flood(lab, version, rate=rate, times=times, server=public) as flood:
        wait_for(lambda: "defence on" in inline.process.log, "the defence")
        time.sleep(1)
        returning = visit(lab.client, regulars, over=2, patience=20, server=server)
        first_time = visit(lab.client, strangers(CLIENTS, version), over=2, patience=4, server=server)
    print(f"within 3 s: returning {returning.within(3):.0%}, first-time {first_time.within(3):.0%}")
    assert returning.within(20) >= 0.99
    assert kind is Inline or first_time.within(4) >= 0.99
    assert arrivals.count() < flood.sent / 50
