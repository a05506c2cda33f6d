"""What the TCP guard costs: the longest tick, the time for a SYN, and memory in a very long flood.

python -m benchmarks.tcp_costs [SOURCES]
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.replay import measure
from inline.engine.engine import Engine
from inline.kernel.enforcer import offered
from inline.lab import plan
from inline.lab.stamp import tcp
from inline.lab.traffic.generate import write_capture
from inline.rules import parse_rules

SOURCES = 10_000_000
RATE = 100_000
TICK = 100_000_000
FIRST_SOURCE = 240 << 24


def flood(sources: int) -> Iterator[tuple[int, bytes]]:
    """One SYN from each source. It is never sent, so its checksums are left wrong."""
    syn = tcp((plan.CLIENT.v4, 40_000), (plan.SERVER.v4, 80), "S", 1)
    head, tail = syn[:12], syn[16:]
    for number in range(sources):
        yield number * (10**9 // RATE), head + (FIRST_SOURCE + number).to_bytes(4) + tail


def longest_tick() -> float:
    """Fill the table, and let every entry run out at the same moment while `drop_entry` sweeps."""
    engine = Engine(parse_rules("tcp = { syn_retry = 0, drop_packet = 0, drop_entry = 3 }"), offered=offered)
    for _, syn in flood(262_144):
        engine.judge(syn, 0, len(syn), 0)
    longest = 0.0
    for now in range(0, 150 * TICK, TICK):
        started = time.thread_time()
        engine.tick(now)
        engine.metrics()
        longest = max(longest, time.thread_time() - started)
    return longest


def nanoseconds_per_syn(count: int = 500_000) -> float:
    """Less the cost of the loop and of reading the headers, which an engine with no rules also pays."""
    packets, costs = list(flood(count)), []
    for rules in ("", "[tcp]") * 3:
        judge = Engine(parse_rules(rules), offered=offered).judge
        started = time.thread_time_ns()
        for now, syn in packets:
            judge(syn, 0, len(syn), now)
        costs.append((time.thread_time_ns() - started) / count)
    return min(costs[1::2]) - min(costs[0::2])


def replay_flood(sources: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        rules, capture = Path(folder, "rules.toml"), Path(folder, "flood.pcap")
        rules.write_text("[tcp]")
        write_capture(capture, flood(sources))
        cost = measure(sys.executable, "-m", "inline", "replay", capture, "--rules", rules, "--json")
    assert json.loads(cost.output)["verdicts"]["drop"] > 0.999 * sources - 1024, cost.output
    return cost.mebibytes * 2**20 / 1e6


def main(sources: int) -> None:
    print(f"longest tick, with metrics: {longest_tick() * 1000:.1f} ms (target: 10)")
    print(f"the guard's time for a dropped SYN: {nanoseconds_per_syn():.0f} ns", flush=True)
    print(f"replay of a flood from {sources:,} sources: {replay_flood(sources):.0f} MB at most (target: 250)")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else SOURCES)
