"""How much faster two workers drain a flood than one."""

import multiprocessing
import os
import time
from contextlib import closing
from random import Random
from statistics import median, quantiles
from typing import NamedTuple

from benchmarks.listeners import Floor, InlineLoop, native
from benchmarks.loads import DROPS, Load, few_dozen
from benchmarks.loop import bench_lab, fill
from inline.engine.engine import Engine
from inline.kernel.enforcer import offered
from inline.kernel.firewall.install import Firewall, queue_numbers

PACKETS = 60_000
ROUNDS = 25  # a round lasts a tenth of a second, and one slow core spoils it
FORK = multiprocessing.get_context("fork")


class Drain(NamedTuple):
    rate: float  # by the clock on the wall, from the first worker's start to the last one's end
    cpu_seconds: float


def work(listener, rules, number, gate, results):
    argument = (
        Engine(rules, workers=rules.gateway.workers, offered=offered) if listener is InlineLoop else b"\0"
    )
    with closing(listener(number, True, argument)) as loop:
        gate.wait(30)  # bound
        gate.wait(30)  # filled
        start, spent = time.monotonic(), time.thread_time()
        results.put((start, loop.drain(), time.monotonic(), time.thread_time() - spent))


def drain(lab, listener, workers, packets):
    rules = Load("", 0, f"gateway.workers = {workers}\n{DROPS}", few_dozen).rules
    Firewall(rules).install()
    gate, results = FORK.Barrier(workers + 1), FORK.Queue()
    numbers = queue_numbers(rules)["dns"]
    processes = [FORK.Process(target=work, args=(listener, rules, each, gate, results)) for each in numbers]
    for core, process in zip(sorted(os.sched_getaffinity(0)), processes, strict=False):
        process.start()
        os.sched_setaffinity(process.pid, {core})
    gate.wait(30)
    fill(lab, packets)
    gate.wait(30)
    starts, counts, ends, spent = zip(*(results.get(timeout=30) for _ in processes), strict=True)
    for process in processes:
        process.join()
    return Drain(sum(counts) / (max(ends) - min(starts)), sum(spent))


def row(name, pairs):
    rates = (round(median(each.rate for each in drains), -3) for drains in zip(*pairs, strict=True))
    low, ratio, high = quantiles(two.rate / one.rate for one, two in pairs)
    cpu = median(two.cpu_seconds / one.cpu_seconds for one, two in pairs)
    cells = [name, *map("{:,.0f}".format, rates), f"{ratio:.2f}", f"{low:.2f} to {high:.2f}", f"{cpu:.2f}"]
    return f"| {' | '.join(cells)} |"


def main():
    native()
    random = Random(1)
    packets = [few_dozen(random) for _ in range(PACKETS)]
    listeners = {"Inline": InlineLoop, "Batch floor": Floor}
    pairs = {name: [] for name in listeners}
    with bench_lab(Load("", 0, DROPS, few_dozen).rules) as lab:
        for _ in range(ROUNDS):
            for name, listener in listeners.items():
                pairs[name].append([drain(lab, listener, workers, packets) for workers in (1, 2)])
    print("| 48 victims | One worker | Two | Ratio (target: 1.7) | Middle half | CPU time, two / one |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in listeners:
        print(row(name, pairs[name]))


if __name__ == "__main__":
    main()
