"""The packaged XDP program, under the unit's sandbox, where conntrack is a module."""

from pathlib import Path

from inline.lab import plan
from inline.lab.link import Flood
from inline.lab.traffic.generate import flood_packets
from netns.xdp import XDP, program_on
from vm.machine import answered, ask, install, run, wait_for, write_rules

BLOCKED = "203.0.113.99"
DROP_IN = Path("/etc/systemd/system/inline.service.d/override.conf")


def xdp():
    return ask("status")["xdp"]


def test_the_unit_lets_it_attach_and_drop(gateway):
    install("current")
    write_rules(f'[floods]\npackets_per_second = 50\n[decisions]\nblock = ["{BLOCKED}"]{XDP}')
    run("modprobe nf_conntrack && systemctl start inline")
    wait_for(lambda: program_on(gateway.gateway), "the program")
    assert answered(gateway, plan.SERVER.v4, source=BLOCKED, count=1) == 0
    assert answered(gateway, plan.SERVER.v4, count=1) == 1
    assert (xdp()["dropped"]["blocked"], xdp()["asks_conntrack"]) == (1, False)


def test_with_the_drop_in_it_asks_conntrack_and_takes_a_reflection(gateway):
    DROP_IN.parent.mkdir()
    DROP_IN.write_text("[Service]\nCapabilityBoundingSet=CAP_SYS_ADMIN\n")
    run("systemctl daemon-reload && systemctl restart inline")
    assert xdp()["asks_conntrack"]
    with Flood(gateway.client, list(flood_packets("ntp-reflection", 2000)), rate=150, seconds=300):
        wait_for(lambda: xdp()["dropped"]["flood_filter"] > 100, "the program to take the flood")
    run("systemctl stop inline")
    assert not program_on(gateway.gateway)
