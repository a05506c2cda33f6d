"""Replay's speed beside TShark's on one file, and how its time and memory grow with the input.

python -m benchmarks.replay [PACKETS]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from inline.lab.traffic.generate import generate, write_capture

PACKETS = 5_000_000
RUNS = 3  # of each replay, because the short ones are noisy
LAP_SECONDS = 2
UDP = 17
# Small enough to be full, and evicting, well within a tenth of the packets.
RULES = "[dns]\nresponses_per_second = 20\nmax_table_size = 20000\n"
LAUNCHER = """
import os, sys
_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[2], sys.argv[2:]), 0)
with open(sys.argv[1], "w") as file:
    print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    mebibytes: float
    output: str


def one_lap() -> list[tuple[int, bytes]]:
    """Queries and responses of both families: ordinary ones, with two floods among them."""
    packets = [
        *generate("reflection", rate=1000, seconds=LAP_SECONDS, mix=8000),
        *generate("random-subdomain", rate=3000, seconds=LAP_SECONDS, prefixes=16),
    ]
    return sorted((at, packet) for at, packet in packets if packet[9 if packet[0] >> 4 == 4 else 6] == UDP)


def laps() -> Iterator[tuple[int, bytes]]:
    """The same lap from new prefixes each time, so that accounts keep being made. It is never sent."""
    packets = one_lap()
    period = ((packets[-1][0] - packets[0][0]) // 10**9 + 1) * 10**9
    for lap in count():
        prefix = bytes([240 + lap // 256 % 15, lap % 256])
        for at, packet in packets:
            is_ipv4 = packet[0] >> 4 == 4
            is_response = packet[30 if is_ipv4 else 50] >> 7
            client = 12 + 4 * is_response if is_ipv4 else 12 + 16 * is_response
            yield at + lap * period, packet[:client] + prefix + packet[client + 2 :]


def measure(*command: object) -> Cost:
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.NamedTemporaryFile("r") as usage:
        # A child's peak memory starts at its parent's, so a small process stands between us and it.
        launcher = [sys.executable, "-S", "-c", LAUNCHER, usage.name]
        subprocess.run([*launcher, *map(str, command)], stdout=output, check=True, timeout=1800)
        output.seek(0)
        cpu, kibibytes = map(float, usage.read().split())
        return Cost(time.perf_counter() - started, cpu, kibibytes / 1024, output.read())


def replay(folder: Path, packets: int) -> Cost:
    capture = folder / f"{packets}.pcap"
    write_capture(capture, islice(laps(), packets))
    command = [sys.executable, "-m", "inline", "replay", capture, "--rules", folder / "rules.toml", "--json"]
    cost = min((measure(*command) for _ in range(RUNS)), key=lambda run: run.cpu)
    seen = json.loads(cost.output)["seen"]
    assert seen["dns_queries"] + seen["dns_responses"] == packets, seen
    show("inline replay", packets, cost)
    return cost


def show(name: str, packets: int, cost: Cost) -> None:
    print(
        f"{name:14}{packets:>10,} packets {cost.wall:7.2f} s ({cost.cpu:.2f} s of CPU)"
        f" {packets / cost.cpu:>10,.0f} a second {cost.mebibytes:6.0f} MiB",
        flush=True,
    )


def main(packets: int) -> None:
    subprocess.run([sys.executable, "-m", "inline", "--version"], check=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "rules.toml").write_text(RULES)
        start_up, tenth, whole = (replay(folder, size) for size in (100, packets // 10, packets))
        tshark = measure("tshark", "-n", "-q", "-z", "dns,tree", "-r", folder / f"{packets}.pcap")
    show("tshark", packets, tshark)
    growth = (whole.cpu - start_up.cpu) / (tenth.cpu - start_up.cpu)
    print(f"verdicts: {json.loads(whole.output)['verdicts']}")
    print(f"speed against TShark: {tshark.cpu / whole.cpu:.1f} times (target: 5)")
    print(f"ten times the input: {growth:.1f} times the time after start-up (target: 10)")
    print(f"ten times the input: {whole.mebibytes / tenth.mebibytes:.2f} times the memory (target: 1)")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else PACKETS)
