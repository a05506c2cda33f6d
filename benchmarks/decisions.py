"""How long 100,000 blocks take to reach the kernel, what a full store costs, and how a block crosses a fleet.

Run as root: python -m benchmarks.decisions [loading] [full] [fleet]
"""

import statistics
import sys
import time
from pathlib import Path

from inline.lab.gateway import Inline
from inline.lab.host import wait_for
from inline.lab.network import Lab
from netns.blocks import timeouts, write_list
from netns.fleet import fleet_around, seconds_until_dropped

COUNT = 100_000
LOAD_TARGET_SECONDS = 5
FLEET_TARGET_SECONDS = 2
FULL_COUNT = 499_000
ADD_TARGET_SECONDS = 1
SCRAPERS = 20


def timed(action):
    started = time.monotonic()
    action()
    return time.monotonic() - started


def resident_mib(inline):
    status = Path(f"/proc/{inline.process.pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024


def wait_until_loaded(inline):
    log = inline.process
    wait_for(lambda: "still being loaded" not in log.log or "are loaded" in log.log, "the list", seconds=120)


def is_blocked(lab, address):
    time.sleep(0.2)  # so that asking costs little of the processor
    return lab.gateway.run("ipset", "test", "inline-block6", address, check=False).returncode == 0


def measure_loading():
    with Lab() as lab:
        inline, listed = Inline(lab.gateway, ""), write_list(lab, COUNT)
        empty_start = timed(inline.start)
        empty_mib = resident_mib(inline)
        loads = {"import, until in the kernel": timed(lambda: inline.cli("decisions", "import", listed))}
        assert len(timeouts(lab, "block")) == COUNT
        saved = lab.gateway.run("ipset save").stdout
        inline.process.kill()
        inline.process.wait()
        lab.gateway.run("ipset flush")
        floor = timed(lambda: lab.gateway.run("ipset -exist restore", input=saved))
        lab.gateway.run("ipset flush")
        loads["restart, until in the kernel"] = timed(lambda: wait_until_loaded(inline.start()))
        assert len(timeouts(lab, "block")) == COUNT
        grown = resident_mib(inline) - empty_mib
        one_more = timed(lambda: inline.cli("decisions", "add", "203.0.113.7"))
    print(f"{COUNT:,} blocks; `ipset restore` takes {floor:.2f} s, an empty start {empty_start:.2f} s")
    for name, seconds in loads.items():
        ratio = seconds / floor
        print(f"  {name:<28} {seconds:5.2f} s, {ratio:4.1f} times ipset (target {LOAD_TARGET_SECONDS} s)")
    print(f"  {'one more `decisions add`':<28} {one_more:5.2f} s")
    print(f"  {'supervisor memory':<28} {grown:5.0f} MiB more")
    return max(loads.values()) < LOAD_TARGET_SECONDS


def measure_full_store():
    with Lab() as lab:
        inline = Inline(lab.gateway, "dns.responses_per_second = 5")

        def add(network, kind):
            return timed(lambda: inline.cli("decisions", "add", network, "--type", kind))

        def changes(third):
            return add(f"198.18.{third}.0/24", "block"), add(f"240.0.{third}.0/24", "allow")

        empty = (timed(inline.start), *changes(1))
        inline.stop()
        inline.cli("decisions", "import", listed := write_list(lab, FULL_COUNT))
        last = max(listed.read_text().split(), key=lambda address: (":" in address, address))
        start = timed(inline.start)
        blocked = start + timed(lambda: wait_for(lambda: is_blocked(lab, last), "the blocks", seconds=120))
        loaded = blocked + timed(lambda: wait_until_loaded(inline))
        full = (start, *changes(2))
        mib = resident_mib(inline)
        inline.process.kill()
    print(f"With {FULL_COUNT:,} blocks stored, and with none")
    names = ("start, until ready", "block a /24", "allow a /24, lifting 128")
    targets = (LOAD_TARGET_SECONDS, ADD_TARGET_SECONDS, ADD_TARGET_SECONDS)
    for name, seconds, floor, target in zip(names, full, empty, targets, strict=True):
        print(
            f"  {name:<28} {seconds:5.2f} s, {seconds / floor:4.1f} times {floor:.2f} s (target {target} s)"
        )
    print(f"  {'start, until blocking':<28} {blocked:5.2f} s")
    print(f"  {'start, until all is loaded':<28} {loaded:5.2f} s, and {mib:.0f} MiB")
    return all(seconds < target for seconds, target in zip(full, targets, strict=True))


def measure_fleet():
    with Lab() as lab, fleet_around(lab, block_seconds=600) as fleet:
        delays = [seconds_until_dropped(fleet, f"198.18.0.{host + 1}") for host in range(SCRAPERS)]
    print(f"From a request to the drop, for {SCRAPERS} scrapers (target {FLEET_TARGET_SECONDS} s)")
    for name, seconds in zip(("its own gateway", "a second gateway"), zip(*delays, strict=True), strict=True):
        print(f"  {name:<28} median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")
    return max(map(max, delays)) < FLEET_TARGET_SECONDS


PARTS = {"loading": measure_loading, "full": measure_full_store, "fleet": measure_fleet}

if __name__ == "__main__":
    results = [PARTS[name]() for name in sys.argv[1:] or PARTS]
    sys.exit(0 if all(results) else "a target was missed")
