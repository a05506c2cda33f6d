"""The packaged BPF program, under the unit's sandbox, on a kernel that has no tcx links."""

from pathlib import Path

from inline.lab import plan
from inline.lab.link import Flood
from inline.lab.traffic.generate import flood_packets
from netns.xdp import XDP, program_on
from vm.machine import answered, ask, install, main_pid, run, unit, wait_for, write_rules

BLOCKED = "203.0.113.99"
RULES = f'[floods]\npackets_per_second = 50\n[decisions]\nblock = ["{BLOCKED}"]'
REFLECTOR = "198.18.0.123"


def fast_path():
    return ask("status")["fast_path"]


def at_tc():
    return run("tc qdisc show; tc filter show dev wan ingress; tc filter show dev lan egress")


def reflection(gateway):
    return Flood(gateway.client, list(flood_packets("ntp-reflection", 2000)), rate=150, seconds=900)


def wait_until_it_drops():
    before = fast_path()["dropped"]["flood_filter"]
    wait_for(lambda: fast_path()["dropped"]["flood_filter"] > before + 100, "the program to take the flood")


def test_it_goes_to_tc_unasked_and_tells_a_reflection_from_an_answer(gateway):
    install("current")
    write_rules(RULES)
    run("systemctl restart inline")
    assert (fast_path()["interfaces"], fast_path()["problems"]) == ([], [])
    assert "clsact" not in at_tc()
    with (
        reflection(gateway),
        gateway.client.listen(REFLECTOR, 123, udp=True, timeout=30) as time_server,
        gateway.server.connect(REFLECTOR, 123, udp=True, timeout=30) as host,
    ):
        wait_until_it_drops()
        assert "wan" in fast_path()["interfaces"] and not fast_path()["problems"]
        assert "clsact" in at_tc() and "inline" in at_tc()
        host.send(b"what time is it?")
        answer = bytes(440)  # as long as the flood's packets
        time_server.sendto(answer, time_server.recvfrom(512)[1])
        assert host.recv(512) == answer
    wait_for(lambda: "clsact" not in at_tc(), "the program to go with the need")


def test_the_next_daemon_clears_up_after_a_crash_and_a_stop_leaves_nothing(gateway):
    with reflection(gateway):
        wait_until_it_drops()
        crashed = main_pid()
        workers = [Path("/proc", each) for each in run(f"pgrep -P {crashed} inline-").split()]
        run(f"kill -KILL {crashed}")
        # The kernel drops what a dying worker's queue holds, and here it takes long to die.
        wait_for(lambda: not any(each.exists() for each in workers), "the workers to end")
        assert answered(gateway, plan.SERVER.v4, count=1) == 1
        wait_for(
            lambda: unit("MainPID") not in (str(crashed), "0") and unit("ActiveState") == "active", "another"
        )
        wait_until_it_drops()
        run("systemctl stop inline")
    assert "clsact" not in at_tc()


def test_with_xdp_it_is_there_from_the_start(gateway):
    write_rules(RULES + XDP)
    run("systemctl start inline")
    wait_for(lambda: program_on(gateway.gateway), "the program")
    assert answered(gateway, plan.SERVER.v4, source=BLOCKED, count=1) == 0
    assert answered(gateway, plan.SERVER.v4, count=1) == 1
    assert ask("status")["xdp"]["dropped"]["blocked"] == 1
    run("systemctl stop inline")
    assert not program_on(gateway.gateway)
