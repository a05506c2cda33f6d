"""A SYN flood that is far too fast for the worker, which `--parser scapy` slows to 2,000 packets a second."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from inline.lab.gateway import Inline
from netns.syn_flood import Arrivals, behind_a_firewall, start_server, strangers, syn_flood, visit
from netns.xdp import InlineWithoutBpf, InlineWithXdp

RULES = "[tcp]\nmax_half_open = 128\n[gateway]\nfail_open = {}\n"
RATE, CLIENTS = 30_000, 100


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def shares_served(lab, kind, fail_open, version, times):
    """Of returning and of first-time clients, within 3 s. Both come from the flood's first moment."""
    start_server(lab.server)
    arrivals = Arrivals(lab.server)
    public, regulars = behind_a_firewall(lab), strangers(CLIENTS, version)
    inline, server = kind(lab.gateway, RULES.format(fail_open)).start("--parser", "scapy"), public.of(version)
    assert visit(lab.client, regulars, over=0.5, patience=20, server=server).within(20) == 1
    with (
        syn_flood(lab, version, rate=RATE, times=times, server=public) as flood,
        ThreadPoolExecutor() as pool,
    ):
        returning, first_time = pool.map(
            lambda clients: visit(lab.client, clients, over=4, patience=3, server=server).within(3),
            (regulars, strangers(CLIENTS, version)),
        )
    print(f"within 3 s: returning {returning:.0%}, first-time {first_time:.0%}")
    assert "defence on" in inline.process.log
    assert arrivals.count() < flood.sent / 100
    return returning, first_time


@pytest.mark.parametrize(
    ("kind", "fail_open", "version", "times"),
    [
        (Inline, "true", 4, 1),
        long(Inline, "false", 6, 1),
        long(Inline, "true", 4, 3),
        long(InlineWithoutBpf, "true", 6, 1),
        long(InlineWithoutBpf, "false", 4, 1),
        long(InlineWithXdp, "true", 4, 3),
    ],
)
def test_clients_of_a_server_without_cookies_still_connect(lab, kind, fail_open, version, times):
    returning, first_time = shares_served(lab, kind, fail_open, version, times)
    assert returning >= 0.99
    assert first_time >= 0.99


@pytest.mark.long
def test_without_bpf_a_flood_that_repeats_leaves_room_for_returning_clients(lab):
    """The chains cannot thin it, so first-time clients are lost with it. docs/benchmarks.md says so."""
    returning, _ = shares_served(lab, InlineWithoutBpf, "false", 4, 3)
    assert returning >= 0.99
