"""What a daemon with the shipped rules costs while no packet comes: CPU time, and programs run."""

import time
from pathlib import Path

from inline.lab.gateway import Inline
from inline.lab.network import Lab
from netns.faults import children, programs_run, wait_for_spare

SHIPPED = Path(__file__).parents[1] / "rules.toml"
SETTLING_SECONDS = 4
SECONDS = 12


def cpu_seconds(pid):
    """Of all its threads, to the nanosecond. The usual figure comes in ticks, which are too coarse here."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def measure(name, rules):
    with Lab() as lab:
        inline = Inline(lab.gateway, rules).start()
        inline.cli("decisions", "add", "203.0.113.99", "--type", "block")
        wait_for_spare(inline)
        time.sleep(SETTLING_SECONDS)
        pids = [inline.process.pid, *children(inline.process.pid)]
        before, programs = [cpu_seconds(pid) for pid in pids], programs_run(pids[0])
        time.sleep(SECONDS)
        shares = [100 * (cpu_seconds(pid) - start) / SECONDS for pid, start in zip(pids, before, strict=True)]
        ran = "ran programs" if programs_run(pids[0]) != programs else "ran no program"
        print(f"{name}: {sum(shares):.2f}% of a core, {shares[0]:.2f}% of it in the supervisor; {ran}")


if __name__ == "__main__":
    measure("the shipped rules", SHIPPED.read_text())
    measure("with [http] too", SHIPPED.read_text() + "\n[http]")
