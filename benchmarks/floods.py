"""What `[floods]` costs, and how it compares with FastNetMon's open edition in the same lab.

Run as root: python -m benchmarks.floods [cpu] [learning] [fastnetmon]
"""

import os
import sys
import time
from ipaddress import ip_network
from pathlib import Path

from benchmarks.offload import cores_used
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.link import Flood
from inline.lab.network import Lab
from inline.lab.stamp import udp
from inline.lab.traffic.generate import flood_packets
from netns.victim import SHIPPED, Honest, flooding, start_servers

SERVICES = 10_000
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


def learning():
    """10,000 services in a /16 answer 100,000 flows, and then random ports fill what room is left."""
    hosts = ip_network(plan.SPARE_SERVERS)
    services = [(str(hosts[1 + 6 * number]), 1000 + number % 7) for number in range(SERVICES)]
    flows = [
        ((f"198.18.{n >> 8 & 255}.{n & 255}", 2000 + (n >> 16)), services[n % SERVICES])
        for n in range(100_000)
    ]
    noise = list(flood_packets("udp-random-ports", 100_000))
    with Lab() as lab:
        for host in (lab.client, lab.server):
            host.iptables("-t raw -A PREROUTING -p udp -j DROP")
        inline = Inline(lab.gateway, f'gateway.servers = ["{hosts}", "{plan.SERVER.v4}"]\n[floods]').start()
        [pid] = (each["pid"] for each in inline.json("status")["workers"])
        with (
            Flood(lab.client, [udp(*ends, bytes(60)) for ends in flows], rate=15_000, seconds=100),
            Flood(lab.server, [udp(*ends[::-1], bytes(60)) for ends in flows], rate=15_000, seconds=100),
        ):
            for title, extra in (("learning", 1), ("learned", 1), ("with noise", 5000), ("and later", 5000)):
                with Flood(lab.client, noise, rate=extra, seconds=20) as flood:
                    began, before = time.monotonic(), seconds_used(pid)
                    flood.wait()
                    share = (seconds_used(pid) - before) / (time.monotonic() - began)
                megabytes = inline.metric("inline_resident_memory_bytes", process="floods-0") / 1e6
                known = len(inline.json("services"))
                print(
                    f"{title:<11} {share:5.1%} of a core (target: 3%), {megabytes:.0f} MB, {known:,} services"
                )
        print(f"attacks: {len(inline.json('attacks'))}")


def seconds_used(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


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
    parts = {each.__name__: each for each in (cpu, learning, fastnetmon)}
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    main()
