"""The BPF program at tc, where it goes unasked. `test_enforcers.py` compares it with the chains."""

import json
import re
from pathlib import Path
from random import Random

import pytest

from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.link import Flood
from inline.lab.stamp import address_in, tcp, udp
from inline.lab.traffic.generate import flood_packets
from netns import forged
from netns.probes import running
from netns.syn_flood import start_server, strangers, visit
from netns.victim import NTP_SERVER, Echoes
from netns.xdp import (
    GATEWAY_MAC,
    HOST_MAC,
    ONE_TAG,
    InlineWithoutBpf,
    at_tc,
    dropped,
    expect_challenges,
    passes,
    tap,
)

UNIT = Path(__file__).parents[2] / "deploy" / "inline.service"
TCP = "[tcp]\nmax_half_open = 128\n"
BLOCKED = "203.0.113.99"
FROM_BLOCKED = udp((BLOCKED, 4000), (plan.SERVER.v4, 9), b"")
THEIR_FILTER = "tc filter add dev wan ingress protocol ip u32 match ip dport 7 0xffff flowid 1:1"
STATIC = 'filter = [{ protocol = "udp", ports = [9], from = "203.0.113.99" }]'


class InlineAsInTheUnit(Inline):
    """With the capabilities that the shipped unit grants, and no others."""

    launcher = (
        "setpriv",
        "--bounding-set=-all,"
        + ",".join(f"+{name.lower()}" for name in re.findall(r"CAP_(\w+)", UNIT.read_text())),
    )


def findings(inline):
    checks = json.loads(inline.cli("doctor", "--json", check=False).stdout)["checks"]
    return [(each["status"], each["detail"]) for each in checks if each["check"] == "fast_path"]


def tc_state(host):
    return host.run("tc qdisc show").stdout + host.run("tc filter show dev wan ingress").stdout


def attach_by_a_flood(lab, inline):
    before = dropped(inline)
    with Flood(lab.client, [FROM_BLOCKED], rate=1000, seconds=30):
        wait_for(lambda: dropped(inline) > before, "the fast path to take the flood")


def test_under_the_units_privileges_it_drops_a_reflection_and_passes_the_hosts_own_answers(lab):
    inline = InlineAsInTheUnit(lab.gateway, "floods.packets_per_second = 500").start()
    assert inline.json("status")["fast_path"]["interfaces"] == []
    with Flood(lab.client, list(flood_packets("ntp-reflection", 10_000)), rate=2000, seconds=60):
        wait_for(lambda: dropped(inline, "flood_filter") > 200, "the fast path to take the flood")
        with Echoes(lab.server, lab.client, NTP_SERVER.v4, 123, every=4) as lookups:
            with running(lookups):
                before = dropped(inline)
                wait_for(lambda: dropped(inline) > before + 1000, "more of it")
            assert lookups.served() == lookups.tried > 0
        assert "wan" in at_tc(inline)


def test_beside_another_filter_it_is_harmless_after_a_crash_and_leaves_no_trace(lab, run_inline):
    lab.gateway.run("tc qdisc add dev wan ingress")
    lab.gateway.run(THEIR_FILTER)
    theirs, inline = tc_state(lab.gateway), run_inline("")
    inline.cli("decisions", "add", BLOCKED, "--duration", "1h")
    assert not passes(lab, BLOCKED) and tc_state(lab.gateway) == theirs
    attach_by_a_flood(lab, inline)
    assert re.search(r"(?s)u32.*bpf.*inline", tc_state(lab.gateway))

    inline.process.kill()
    inline.cli("decisions", "delete", BLOCKED)
    wait_for(lambda: passes(lab, BLOCKED), "the program to lapse", 10)
    assert "inline" in tc_state(lab.gateway)
    inline.cli("firewall", "remove")
    assert tc_state(lab.gateway) == theirs


@pytest.mark.long
def test_a_filter_outlives_a_restart_and_goes_with_the_need_a_new_start_and_a_stop(lab, run_inline):
    lab.gateway.run("tc qdisc add dev wan clsact")
    lab.gateway.run(THEIR_FILTER)
    theirs, inline = tc_state(lab.gateway), run_inline(f'decisions.block = ["{BLOCKED}"]')
    attach_by_a_flood(lab, inline)
    wait_for(lambda: tc_state(lab.gateway) == theirs, "the need to pass")
    attach_by_a_flood(lab, inline)
    inline.process.kill()
    inline.start()
    wait_for(lambda: tc_state(lab.gateway) == theirs, "the dead daemon's filter to go", 5)
    attach_by_a_flood(lab, inline)
    inline.cli("restart")
    attach_by_a_flood(lab, inline)
    assert inline.stop() == 0 and tc_state(lab.gateway) == theirs


def test_without_the_privileges_the_chains_do_the_work_and_the_doctor_says_why(lab):
    inline = InlineWithoutBpf(lab.gateway, STATIC).start()
    assert not passes(lab, BLOCKED) and dropped(inline) == 0
    [(status, detail)] = findings(inline)
    assert status == "warning" and "CAP_BPF" in detail


def test_it_leaves_alone_what_is_bridged_tagged_or_for_another_host(lab, run_inline):
    """None of these meets the chains. The bridge's own packets do, and so it has the program."""
    inline, for_another = run_inline(STATIC), bytes.fromhex("020000000099") + HOST_MAC
    with tap(lab.gateway, "left") as left, tap(lab.gateway, "right") as right:
        lab.gateway.sysctl("net.bridge.bridge-nf-call-iptables", 0)
        lab.gateway.run(f"ip link add bridge address {plan.GATEWAY_MAC} up type bridge")
        for port in ("left", "right"):
            lab.gateway.run(f"ip link set {port} master bridge")

        def routed():
            for _ in range(20):
                left.send(FROM_BLOCKED)
            return dropped(inline)

        before = wait_for(routed, "the fast path to take the bridge")
        assert at_tc(inline) == ["bridge"]
        right.take()
        left.send(FROM_BLOCKED, macs=for_another)
        assert any(each.endswith(FROM_BLOCKED) for each in right.take())
        lab.gateway.run("ip link set bridge promisc on")
        left.send(FROM_BLOCKED, macs=for_another)
        left.send(FROM_BLOCKED, ONE_TAG, GATEWAY_MAC + HOST_MAC)
        assert dropped(inline) == before


CARPETED = [f"198.51.100.{host}" for host in range(64, 254)]
SPREADS = {
    "carpet": [(host, 80) for host in CARPETED],
    "random-ports": [(plan.SERVER.v4, port) for port in range(1024, 65536)],
}


@pytest.mark.parametrize("spread", ["random-ports", pytest.param("carpet", marks=pytest.mark.long)])
def test_it_takes_a_spread_syn_flood_and_spares_the_service_beside_it(lab, run_inline, spread):
    start_server(lab.server, backlog=1024)  # which all the carpet's addresses share
    inline, random = run_inline(f"{TCP}ports = 'all'"), Random(1)
    assert visit(lab.client, strangers(5, 4)).at_once() == 1
    sources = ((address_in(plan.SILENT.v4, random), random.randrange(1024, 65536)) for _ in range(20_000))
    syns = [tcp(each, random.choice(SPREADS[spread]), "S", random.getrandbits(32)) for each in sources]
    with Flood(lab.client, syns, rate=60_000 if spread == "carpet" else 2000, seconds=60):
        wait_for(lambda: dropped(inline) > 1000, "the fast path to take the flood")
        assert visit(lab.client, strangers(20, 4), over=0.2).at_once() == 1
        if spread == "carpet":
            assert (
                visit(lab.client, strangers(20, 4), over=0.2, server=CARPETED[0], patience=8).within(8) == 1
            )


@pytest.mark.long
def test_its_challenges_are_the_workers_own(lab, run_inline, version):
    start_server(lab.server)
    inline, server = run_inline(TCP), plan.SERVER.of(version)
    assert visit(lab.client, strangers(1, version)).at_once() == 1
    with (
        tap(lab.gateway, "second") as second,
        Flood(lab.client, forged.segments(24_000, server), rate=3000, seconds=60),
    ):
        others = forged.segments(20, server, 443)
        wait_for(lambda: [*map(second.send, others)] and "second" in at_tc(inline), "the fast path")
        expect_challenges(second, forged.segments(100, server, seed=1), b"")
        first_time = visit(lab.client, strangers(40, version), over=0.2)
    assert first_time.within(0.9) >= 0.9 and first_time.within(3) == 1
