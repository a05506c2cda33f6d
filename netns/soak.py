"""A long mixed flood, to show that memory stays flat: `python -m netns.soak [MINUTES]`, as root."""

import asyncio
import contextlib
import sys
import time
from pathlib import Path

from inline.daemon.control_client import ask
from inline.daemon.saved_state import MAX_ENTRIES, SavedState
from inline.engine.events import Saved
from inline.lab import plan
from inline.lab.gateway import Inline
from inline.lab.link import Flood
from inline.lab.network import Lab
from netns import faults, forged
from netns.servers import dig, start_bind, start_nginx

# The tables are small enough to be full, and evicting, well inside the warm-up.
RULES = """
    [dns]
    responses_per_second = 20
    bytes_per_second = 100000
    requests_per_second = 500
    nxdomain_surge_per_second = 500
    max_table_size = 10000
    [tcp]
    max_table_size = 16384
"""
ROUND_SECONDS = 30
ATTACK_SECONDS = 15  # then a lull, so that attacks and defences end and start again
WARM_UP = 0.3
MAX_GROWTH_MIB = 4
COUNT = 15_000


def attacks(seed):
    """One round's packets. Each round has new sources and new names."""
    kinds = [
        forged.queries(COUNT, "large.example.test", "TXT", sources=f"198.19.{seed % 256}.0/24", seed=seed)
    ]
    for server in plan.SERVER:
        kinds += [
            forged.queries(COUNT // 2, "??????????.example.test", server=server, seed=seed),
            forged.queries(COUNT // 2, "????????.wild.example.test", server=server, seed=seed + 1000),
            forged.segments(COUNT, server, seed=seed),
            forged.segments(COUNT // 5, server, flags="SA", seed=seed),
        ]
    mixed = [(index / len(kind), packet) for kind in kinds for index, packet in enumerate(kind)]
    return [packet for _, packet in sorted(mixed)]


def fill_saved_state(state_dir):
    """What the workers save has a fixed cap, which these floods would take hours to reach."""
    state_dir.mkdir(exist_ok=True)
    state = SavedState(state_dir)
    for topic in ("dns_names", "dns_familiar_clients"):
        state.save("dns", (Saved(topic, (key,), 86_400) for key in range(MAX_ENTRIES)), time.monotonic())
    asyncio.run(state.write())


def is_served(lab):
    """An honest lookup and an honest request, each with a client's usual patience."""
    with contextlib.suppress(OSError), lab.client.connect(plan.SERVER.v4, 80, timeout=10) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return b"200 OK" in connection.recv(4096) and "NOERROR" in dig(
            lab.client, "www.example.test", "+tries=3"
        )
    return False


def footprint(inline):
    """MiB resident and descriptors open, for each process."""
    pids = {"supervisor": inline.process.pid, **faults.worker_pids(inline)}
    return {
        name: (
            inline.metric("inline_resident_memory_bytes", process=name) / 2**20,
            len(list(Path(f"/proc/{pid}/fd").iterdir())),
        )
        for name, pid in pids.items()
    }


def one_round(lab, inline, number):
    """Flood, and meanwhile do all that an operator and a monitor do. Returns whether clients were served."""
    ends = time.monotonic() + ROUND_SECONDS
    packets, served = attacks(number), []
    with Flood(lab.client, packets, rate=len(packets) / ATTACK_SECONDS, seconds=ATTACK_SECONDS):
        ask(inline.state_dir, "reload")
        while time.monotonic() < ends:
            served.append(is_served(lab))
            inline.scrape()
            ask(inline.state_dir, "sample")
            ask(inline.state_dir, "why", address=f"198.19.{number % 256}.1")
            time.sleep(1)
    return served


def main(minutes="10"):
    rounds = max(4, round(float(minutes) * 60 / ROUND_SECONDS))
    footprints, served = [], []
    with Lab() as lab:
        start_bind(lab.server)
        start_nginx(lab.server)
        inline = Inline(lab.gateway, RULES)
        fill_saved_state(inline.state_dir)
        inline.start()
        for number in range(rounds):
            served += one_round(lab, inline, number)
            footprints.append(footprint(inline))
            sizes = "  ".join(
                f"{name} {mib:.1f} MiB, {fds} fds" for name, (mib, fds) in footprints[-1].items()
            )
            print(f"{(number + 1) * ROUND_SECONDS:4} s  {sizes}", flush=True)
        status, log_lines = faults.status(inline), inline.process.log.count("\n")
    settled, last = footprints[int(rounds * WARM_UP) - 1], footprints[-1]
    growth = {name: round(last[name][0] - settled[name][0], 1) for name in last}
    restarts = sum(worker["restarts"] for worker in status["workers"])
    print(f"Verdicts {status['verdicts']}, unjudged {status['unjudged']}, worker restarts {restarts}")
    print(f"Honest clients served {sum(served)} of {len(served)} times; {log_lines} lines of log")
    print(f"Growth after the warm-up, in MiB: {growth}")
    is_flat = max(growth.values()) <= MAX_GROWTH_MIB and not restarts and status["verdicts"]["drop"] > 0
    print(
        "Memory is flat." if is_flat else "FAILED: memory grew, a worker restarted, or nothing was dropped."
    )
    return 0 if is_flat else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:2]))
