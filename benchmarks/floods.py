"""What `[floods]` costs, and how it compares with FastNetMon's open edition in the same lab.

Run as root: python -m benchmarks.floods [forwarding] [cpu] [fastnetmon]
"""

import statistics
import sys
import time

from benchmarks.offload import cores_used
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.link import Flood, send
from inline.lab.network import Lab
from inline.lab.stamp import udp
from inline.lab.traffic.generate import flood_packets
from netns.chains import install
from netns.victim import SHIPPED, Honest, flooding, start_servers, transfer

ROUNDS, TURN_SECONDS = 21, 0.15
FLOWS = 2000
RATE, SECONDS = 30_000, 8
FULL_RATE = 10_000_000
# Debian's settings, but for Inline's threshold, the lab's link, and nothing that talks to the outside.
FASTNETMON = """
disable_usage_report = on
enable_ban = on
process_incoming_traffic = on
process_outgoing_traffic = on
ban_for_pps = on
threshold_pps = 10000
ban_time = 1900
mirror_afpacket = on
interfaces = wan
average_calculation_time = {averaging}
speed_calculation_delay = 1
check_period = 1
monitor_local_ip_addresses = off
networks_list_path = {folder}/networks
notify_script_path = {folder}/blackhole
cli_stats_file_path = {folder}/stats
cli_stats_ipv6_file_path = {folder}/stats6
"""
BLACKHOLE = """#!/bin/sh
[ "$4" = ban ] || exit 0
date +%s.%N >> {folder}/detected
ip route replace blackhole "$1"
cat > /dev/null
"""


def forwarding():
    """Each setting has a lab of its own, and they take turns, so that a slow moment hits them alike."""
    guards = "[dns]\n[tcp]\nports = 'all'\n"
    settings = {"no Inline": "", "[dns] and [tcp]": guards, "and [floods]": f"{guards}[floods]"}
    results = {name: [] for name in settings}
    with Lab() as bare, Lab() as without, Lab() as shipped:
        labs = dict(zip(settings, (bare, without, shipped), strict=True))
        for name, lab in labs.items():
            if settings[name]:
                install(lab, settings[name])
            moves = answered_moves(lab)
        for _ in range(ROUNDS):
            for name, lab in labs.items():
                bulk = transfer(lab.client, lab.server, plan.SERVER.v4, TURN_SECONDS)
                results[name].append((8 * bulk / 1e9, packets_per_second(lab, moves)))
    for name, rounds in results.items():
        gigabits, packets = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:<24} {gigabits:5.1f} Gbit/s of TCP   {packets:9,.0f} small answered packets a second")
    _, without, shipped = results.values()
    for index, kind in enumerate(("TCP", "small packets")):
        ratio = statistics.median(on[index] / off[index] for on, off in zip(shipped, without, strict=True))
        print(f"with [floods] / without, {kind}: {ratio:.3f} (target: 0.95)")


def answered_moves(lab):
    """One packet of each of many flows, which the server has answered. The hosts drop them unread."""
    players = [(plan.CLIENT.v4, 10_000 + number) for number in range(FLOWS)]
    moves = [udp(player, (plan.SERVER.v4, 9000), bytes(18)) for player in players]
    for host in (lab.client, lab.server):
        host.iptables("-t raw -A PREROUTING -p udp -j DROP")
    send(lab.client, moves)
    send(lab.server, [udp((plan.SERVER.v4, 9000), player, b"") for player in players])
    return moves


def packets_per_second(lab, packets):
    """The sender's core also does the gateway's work, inside each send."""
    return Flood(lab.client, packets, rate=FULL_RATE, seconds=TURN_SECONDS).wait() / TURN_SECONDS


def cpu():
    with Lab() as lab:
        inline = Inline(lab.gateway, SHIPPED).start()
        packets, began = list(flood_packets("snmp-reflection", 20_000)), time.monotonic()
        with Flood(lab.client, packets, rate=FULL_RATE, seconds=60) as flood:
            cores = cores_used(inline)
        rate = flood.sent / (time.monotonic() - began)
        share = inline.metric("inline_filtered_packets_total") / flood.sent
        print(inline.host.run(sys.executable, "-m", "inline", "--version").stdout.strip())
    print(f"{rate:,.0f} packets a second, {share:.1%} filtered: {cores:.1%} of a core (target: under 10%)")


def start_fastnetmon(lab, averaging):
    """Its open edition calls a script, and the usual script blackholes the victim."""
    folder = lab.folder
    (folder / "networks").write_text(f"{plan.SERVERS.v4}\n")
    (folder / "blackhole").write_text(BLACKHOLE.format(folder=folder))
    (folder / "blackhole").chmod(0o755)
    (folder / "fastnetmon.conf").write_text(FASTNETMON.format(folder=folder, averaging=averaging))
    options = f"--configuration_file {folder}/fastnetmon.conf --log_to_console --disable_pid_logic"
    # It writes its reports under /var/log whatever it is told.
    process = lab.gateway.start(
        "unshare", "--mount", "sh", "-c", f"mount -t tmpfs lab /var/log && exec fastnetmon {options}"
    )
    process.wait_until(lambda: "wan" in process.log, "FastNetMon to listen")
    time.sleep(1.5)
    return lambda: float((folder / "detected").read_text().split()[0])


def start_inline(lab):
    inline = Inline(lab.gateway, SHIPPED).start()
    return lambda: inline.json("attacks")[0]["detected"]


def fastnetmon():
    defences = {
        "Inline": start_inline,
        "FastNetMon": lambda lab: start_fastnetmon(lab, averaging=5),
        "FastNetMon, 1 s average": lambda lab: start_fastnetmon(lab, averaging=1),
    }
    packets = list(flood_packets("ntp-reflection", RATE))
    for name, start in defences.items():
        with Lab() as lab:
            start_servers(lab)
            detected = start(lab)
            honest = Honest(lab, 4, 27015)
            with flooding(lab, packets, RATE, SECONDS) as course:
                served, tried = honest.run(SECONDS - 1)
            print(
                f"{name:<24} detected after {detected() - course.began():.2f} s,"
                f" cut off after {course.filtered_after():.2f} s,"
                f" honest traffic kept: {served.total() / tried.total():.1%}"
            )


def main():
    parts = {each.__name__: each for each in (forwarding, cpu, fastnetmon)}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
