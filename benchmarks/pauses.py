"""The longest turn of any worker's loop, under flood: `python -m benchmarks.pauses`, as root."""

import time

from inline.daemon.control_client import ask
from inline.lab.gateway import Inline
from inline.lab.link import Flood
from inline.lab.network import Lab
from netns import forged
from netns.servers import start_bind

SECONDS = 5
TARGET_MS = 10
BLOCKS = ", ".join(f'"240.{n >> 16}.{n >> 8 & 255}.{n & 255}"' for n in range(100_000))
ZONES = "".join(
    f'[[dns.zone]]\nnames = ["zone{n}.test"]\nresponses_per_second = {n + 1}\n' for n in range(100)
)
RULES = f"[tcp]\n[dns]\nresponses_per_second = 1\nbytes_per_second = 100000\n{ZONES}"


def main():
    queries = forged.queries(30_000, "????????.wild.example.test")
    with Lab() as lab:
        start_bind(lab.server)
        inline = Inline(lab.gateway, RULES).start()
        with inline.rules_path.open("a") as rules:
            rules.write(f"[decisions]\nblock = [{BLOCKS}]\n")
        chores = {
            "flood alone": lambda: None,
            "and scrapes": inline.scrape,
            "and status": lambda: ask(inline.state_dir, "status"),
            "and why": lambda: ask(inline.state_dir, "why", address="198.19.0.1"),
            "and samples": lambda: ask(inline.state_dir, "sample"),
            "and reloads of 100 zones and 100,000 blocks": lambda: ask(inline.state_dir, "reload"),
        }
        with Flood(lab.client, [*queries, *forged.segments(60_000)], rate=20_000, seconds=90):
            for name, chore in chores.items():
                ends = time.monotonic() + SECONDS
                while time.monotonic() < ends:
                    chore()
                    time.sleep(0.1)
                longest = inline.metric("inline_worker_longest_turn_seconds") * 1000
                print(
                    f"{name:45} {longest:5.1f} ms so far, {longest / TARGET_MS:.2f} of the target", flush=True
                )


if __name__ == "__main__":
    main()
