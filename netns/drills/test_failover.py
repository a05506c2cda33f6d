"""Two gateways under the shipped keepalived.conf, one of which fails in a flood."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from inline.lab.host import wait_for
from inline.lab.link import Flood, send
from inline.lab.stamp import udp
from netns.failover import cut_power, two_gateways
from netns.harm.scenarios.floods import GAME, RATE, SYSLOG, forged
from netns.lookups import look_up
from netns.probes import Transfer, running
from netns.streams import HONEST, SERVER, Sink, honest, sockets
from netns.syn_flood import Arrivals, start_server, strangers, syn_flood, visit
from netns.victim import SHIPPED, Echoes, start_servers

SSDP = 1900
SECONDS = 20
UNWANTED = [udp(("203.0.113.9", SSDP), (SERVER, 7000), bytes(300))]
FAILURES = {
    "power": cut_power,
    "uplink": lambda lab, member: lab.gateway.run(f"ip link set {member.host.name}-wan down"),
    "planned": lambda lab, member: member.keepalived.terminate(),
    "inline": lambda lab, member: member.inline.process.terminate(),
}


def add_filter(lab, active, standby):
    """Returns what counts the packets that get past it, as they do until it is added."""
    sink = Sink(lab.server, f"-p udp --sport {SSDP} --dport 7000")
    wait_for(lambda: send(lab.client, UNWANTED) and sink.count(), "a packet to cross the gateway")
    active.inline.cli("filters", "add", "--to", SERVER, "--protocol", "udp", "--source-port", SSDP)
    wait_for(lambda: standby.inline.metric("inline_filters", origin="manual"), "the filter to be shared")
    before = sink.count()
    return lambda: sink.count() - before


def test_the_second_gateway_takes_over_in_a_flood_and_has_the_first_ones_filter():
    with two_gateways("[tcp]\nmax_half_open = 32") as (lab, active, standby):
        start_server(lab.server, cookies=True)
        leaked = add_filter(lab, active, standby)
        with syn_flood(lab, 4, rate=500), Flood(lab.client, UNWANTED, rate=200, seconds=60):
            wait_for(
                lambda: "defence on" in active.inline.process.log + standby.inline.process.log, "a defence"
            )
            cut_power(lab, active)
            assert len(visit(lab.client, strangers(20, 4), over=0.5, patience=20).served) == 20
            wait_for(lambda: "defence on" in standby.inline.process.log, "the second defence")
            wait_for(lambda: standby.inline.metric("inline_filtered_packets_total"), "the filter's drops")
        assert leaked() == 0


@pytest.mark.long
def test_one_gateway_forwards_when_inline_is_down_on_both_and_none_takes_the_traffic_back():
    with two_gateways("") as (lab, first, second):
        start_server(lab.server)
        began = time.monotonic()
        first.inline.process.kill()
        wait_for(lambda: second.is_active, "the failover")
        print(f"the second took over {time.monotonic() - began:.1f} s after Inline died")
        first.inline.start()
        wait_for(lambda: first.keepalived.log.count("Script(inline) succeeded") == 2, "the first to be back")
        time.sleep(1)
        assert (first.is_active, second.is_active) == (False, True)
        for each in (first, second):
            each.inline.process.kill()
        for each, count in ((first, 2), (second, 1)):
            wait_for(
                lambda each=each, count=count: each.keepalived.log.count("(inline) failed") == count,
                "its check",
            )
        assert visit(lab.client, strangers(1, 4)).served


@pytest.mark.long
@pytest.mark.parametrize("failure", FAILURES)
def test_a_failover_in_a_flood_loses_under_two_percent(failure):
    """Only TCP sends anything again. The UDP flood copies the two feeds, one of which keeps changing port."""
    with two_gateways(SHIPPED) as (lab, active, standby), ExitStack() as stack:
        start_servers(lab)
        leaked, syns = add_filter(lab, active, standby), Arrivals(lab.server)
        steady, moving = honest(2)
        sinks = [Sink(lab.server, f"-s {each} -p udp --dport {SYSLOG}") for each in (steady, moving)]
        flooded = Sink(lab.server, f"! -s {HONEST} -p udp --dport {SYSLOG}")
        hops = [udp((moving, port), (SERVER, SYSLOG), bytes(16)) for port in range(1024, 65_000)]
        stack.enter_context(Flood(lab.client, UNWANTED, rate=200, seconds=100))
        lookalikes = forged(SYSLOG, count=20 * RATE)
        players = stack.enter_context(Echoes(lab.client, lab.server, SERVER, GAME, flows=20))
        download = Transfer(lab, 8080)
        feeds = [
            stack.enter_context(Flood(lab.client, packets, rate=1000, seconds=100))
            for packets in (sockets([steady], SYSLOG, 16), hops)
        ]
        began = time.monotonic()
        floods = [stack.enter_context(syn_flood(lab, 4, rate=2000, seconds=100))]
        floods.append(stack.enter_context(Flood(lab.client, lookalikes, rate=RATE, seconds=100)))
        with running(players, download), ThreadPoolExecutor() as threads:
            count = 20 * SECONDS
            web = threads.submit(visit, lab.client, strangers(count, 4), over=SECONDS, patience=8)
            dns = threads.submit(look_up, lab.client, strangers(count, 4), "www.example.test", "A", rate=20)
            time.sleep(SECONDS / 4)
            assert active.is_active and not standby.is_active
            FAILURES[failure](lab, active)
            time.sleep(3 * SECONDS / 4)
            sent = [each.stop() for each in (*feeds, *floods)]
            seconds = time.monotonic() - began
        served = {
            "web": (len(web.result().served), count),
            "dns": (dns.result(), count),
            "game": (players.served(), players.tried),
            "steady feed": (sinks[0].count(), sent[0]),
            "moving feed": (sinks[1].count(), sent[1]),
        }
        passed = syns.count() / sent[2], flooded.count() / sent[3]
        print(f"{failure}, over {seconds:.0f} s: {served}; SYNs and UDP that passed: {passed}")
        assert standby.is_active and download.completes()
        assert [name for name, (good, tried) in served.items() if good <= 0.98 * tried] == []
        assert standby.inline.metric("inline_filtered_packets_total", origin="automatic")
        assert leaked() == 0 or failure == "inline"  # a clean stop removes its filters
